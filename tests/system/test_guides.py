"""The guides' commands are run as an ordinary user in examples/, and must print what the guides show."""

import shutil

import pytest

from cluster import Cluster
from harness import shell, until
from sandbox import REPOSITORY, STACKS, WORK
from transcripts import KEEPING_STATE, commands, pattern

GUIDES = sorted((REPOSITORY / "docs/guides").glob("*.md"))
OTHER_STACKS = {"ddp-under-slurm": "torch", "notebooks": "ompi4", "job-hangs": "ompi4"}


@pytest.mark.slow
@pytest.mark.parametrize("guide", GUIDES, ids=lambda path: path.stem)
def test_a_guide_prints_what_it_shows(freezer, guide):
    steps = commands(guide.read_text())
    assert steps
    stack = OTHER_STACKS.get(guide.stem, "ompi5")
    cluster = Cluster(freezer).start_slurm()
    shutil.copytree("/mnt/examples", WORK, dirs_exist_ok=True)
    shell(f"chmod a+rwx .; mkdir /mnt/home/alice/bin; ln -s {STACKS}/torch/bin/uv /mnt/home/alice/bin/").succeeds()
    variables = {"VIRTUAL_ENV": str(STACKS / stack)}

    def output(command):
        script = "PATH=$PATH:~/bin; " + KEEPING_STATE.format(command=command)
        return cluster.on("n1", script, "alice", stack, variables).wait().out

    for command, shown in steps:
        if command.startswith("mpilaunch ps"):  # the job may still be starting
            until(lambda: pattern(shown).match(output(command)), lambda: output(command))  # noqa: B023
        else:
            printed = output(command)
            assert pattern(shown).match(printed), f"$ {command}\n{printed}"
            assert "command not found" not in printed and "mpilaunch: usage" not in printed, printed
