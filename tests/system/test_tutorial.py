"""The tutorial's commands are run in order, as an ordinary user in examples/, and must print what it shows."""

import shutil
import socket

import pytest

from harness import shell
from sandbox import REPOSITORY, WORK
from transcripts import KEEPING_STATE, commands, pattern

TUTORIAL = (REPOSITORY / "docs/tutorial.md").read_text()


@pytest.mark.slow
@pytest.mark.long
def test_the_tutorial_prints_what_it_shows():
    steps = commands(TUTORIAL.replace("laptop", socket.gethostname()))
    assert steps
    shutil.copytree("/mnt/examples", WORK, dirs_exist_ok=True)
    shell("chmod a+rwx .").succeeds()
    for command, shown in steps:
        # The stack that scripts/quickstart installs: Open MPI's wheel, with mpi4py and NumPy.
        printed = shell(KEEPING_STATE.format(command=command), "ompi5", "alice").wait().out
        assert pattern(shown).fullmatch(printed), f"$ {command}\n{printed}"
