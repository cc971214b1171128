"""Reading a launcher's remote shell from its arguments, and asking through it."""

import pytest

from mpilaunch.model.watch import Question
from mpilaunch.nodes import ask, shells

ORTED = [" PATH=/opt/bin:$PATH ; /opt/bin/orted", "-mca", "orte_hnp_uri", '"1.0;tcp://10.0.0.1:4"']
PROXY = ['"/opt/bin/hydra_pmi_proxy"', "--control-port", "n1:4"]


@pytest.mark.parametrize(
    ("shell", "command", "is_shell"),
    [
        ("ssh -p 2222 -x n2", ORTED, True),
        ("/bin/sh ./agent n2", PROXY, True),
        ("kubectl exec pod -- sh -c", [" ".join(ORTED)], True),
        ("", PROXY, False),
        ("srun -N1", PROXY, False),
        ("/opt/sge/qrsh -inherit n2", ORTED, False),
        ("pkill -x", ["orted"], False),
    ],
)
def test_only_what_starts_a_daemon_elsewhere_is_a_remote_shell(shell, command, is_shell):
    assert shells.words_before_daemon([*shell.split(), *command]) == (tuple(shell.split()) if is_shell else ())


def test_a_node_that_its_shell_does_not_reach_is_unknown():
    nodes = ask.Nodes(shells=(shells.RemoteShell(("/bin/false", "far")),))
    (answer,) = ask.everyone(Question(), nodes, {})
    assert answer.host == "far" and answer.problem
