"""`doctor --drill`."""

import os
import signal

import psutil
import pytest

from cluster import Cluster
from harness import Job, becomes_clean, run, until, write
from sandbox import STACKS

DRILL = "mpilaunch doctor --drill"
SECONDS = 120


def seen(job):
    """Return the stacks and the numbers of nodes, of a drill that has missed nothing."""
    rows = job.wait(SECONDS).succeeds().json["drills"]
    assert [row["fault"] for row in rows] == ["deadlock", "stuck", "crash"] * (len(rows) // 3)
    return {(row["stack"], row["nodes"]) for row in rows}


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", ["mpich", "ompi4", "ompi5", "impi", "torch"])
def test_every_fault_is_seen_and_nothing_is_left(stack):
    names = ["MPI in C", "PyTorch, gloo"] if stack == "torch" else ["mpi4py"]
    assert seen(Job(f"{DRILL} --json", stack, "alice")) == {(name, 1) for name in names}
    becomes_clean()


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("stack", ["ompi4", "torch"])
@pytest.mark.parametrize("line", [f"{DRILL} --json --nodes n1,n2", f"salloc -Q -N 2 {DRILL} --json"])
def test_on_two_nodes(freezer, line, stack):
    cluster = Cluster(freezer)
    cluster.start_sshd()
    cluster.start_slurm()
    assert {nodes for _, nodes in seen(cluster.on("n1", line, "alice", stack))} == {2}
    assert not [name for name in os.listdir() if "drill" in name]
    cluster.becomes_clean()


@pytest.mark.slow
def test_ctrl_c_leaves_nothing():
    job = Job(DRILL, "mpich", "alice")

    def ranks():
        commands = (process.info["cmdline"] or [""] for process in psutil.process_iter(["cmdline"]))
        return [words for words in commands if words[0].endswith("python") and words[-1] == "deadlock"]

    until(lambda: len(ranks()) >= 2)
    job.process.send_signal(signal.SIGINT)
    assert (job.wait().status, job.out, job.err) == (-signal.SIGINT, "", "")
    becomes_clean()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_job_that_cannot_start_is_a_miss_with_its_reason():
    write("site.yaml", "launcher: {command: no-such-mpirun}\n")
    job = run(f"{DRILL} --profile ./site.yaml", "mpich")
    assert (job.status, job.out.count("no-such-mpirun is not found")) == (1, 3)


def test_with_nothing_to_drill_with():
    job = run(DRILL, env={"PATH": f"{STACKS}/bin"})
    assert (job.status, job.out) == (2, "")
    assert "nothing to drill with" in job.err and "no mpicc in PATH" in job.err
    becomes_clean()
