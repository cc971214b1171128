"""Before Linux 6.15, where only its launcher learns how a rank has ended: the right rank is named, or none."""

import os
import re
import signal

import psutil
import pytest

from cluster import Cluster
from harness import Job, alive, until, write
from sandbox import STACKS, forget_exit_statuses

pytestmark = pytest.mark.slow
# The last rank holds the others up until the watch has told of that, and so has seen them all.
START = """\
import ctypes, os, sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
is_last = world.rank == world.size - 1
while is_last and not os.path.exists("go"):
    time.sleep(0.1)
world.Barrier()
"""
WATCHED = "mpilaunch --set watch.silence=1s --set watch.patience=1s"
CRASH = "if is_last: ctypes.string_at(0)\nworld.Barrier()"
CRASH_AFTER_FINALIZE = "MPI.Finalize()\nif is_last: time.sleep(1); ctypes.string_at(0)"
ABORT = "if is_last: world.Abort(11)\nworld.Barrier()"
STUCK = "$JOBS/stuck.py gloo lock"
LAUNCHES = {
    "hydra-1": ("mpich", "mpiexec -n 3", 2),
    "hydra-2": ("mpich", "mpiexec -hosts n1,n2 -n 2", 1),
    "intel-1": ("impi", "mpiexec -n 3", 2),
    "ompi4-1": ("ompi4", "mpirun --oversubscribe -n 3", 2),
    "ompi4-2": ("ompi4", "mpirun --bind-to none -H n1,n2", 1),
    "ompi5-2": ("ompi5", "mpirun --bind-to none -H n1,n2", 1),
}


def released(job):
    until(lambda: "[rank-stuck]" in job.err, job)
    write("go", "")
    return job


def blamed(freezer, name, script):
    """Return the ranks that are named, the one that is at fault, and the job."""
    stack, launcher, last = LAUNCHES[name]
    forget_exit_statuses()
    write("job.py", START + script)
    line = f"{STACKS}/bin/{WATCHED} {launcher} {STACKS}/{stack}/bin/python job.py"
    job = released(Cluster(freezer).start_sshd().on("n1", line, "alice", stack)).wait()
    assert job.status, job
    return {int(rank) for rank in re.findall(r"rank (\d+) on \w+ \w+ first", job.err)}, last, job


@pytest.mark.sample(1)
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_crashed_rank_is_named(freezer, name):
    named, last, job = blamed(freezer, name, CRASH)
    assert named == {last}, job


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LAUNCHES)
@pytest.mark.parametrize("script", [CRASH_AFTER_FINALIZE, ABORT], ids=["after-finalize", "abort"])
def test_the_first_rank_to_go_is_not_blamed_for_that(freezer, name, script):
    named, last, job = blamed(freezer, name, script)
    assert named <= {last}, job


@pytest.mark.exhaustive
def test_the_others_are_seen_to_wait_for_a_rank_that_is_gone():
    forget_exit_statuses()
    write("job.py", START + "if is_last: os._exit(3)\nworld.recv(source=1)")
    job = released(Job(f"{WATCHED} mpiexec -disable-auto-cleanup -n 2 python job.py", "mpich"))
    until(lambda: re.search(r"rank 1 (is gone|on head died first: exit status 3)", job.err), job)


@pytest.mark.exhaustive
def test_a_healthy_job_that_never_finalizes_is_not_taken_for_a_failed_one():
    forget_exit_statuses()
    write("job.py", START + "os._exit(0)")
    job = released(Job(f"{WATCHED} mpiexec -disable-auto-cleanup -n 2 python job.py", "mpich")).wait()
    assert job.status == 0 and set(re.findall(r"\[([a-z-]+)\]", job.err)) == {"rank-stuck"}, job


@pytest.mark.exhaustive
def test_a_rank_that_torchrun_has_reaped_unseen_is_named_by_the_one_that_has_missed_it():
    forget_exit_statuses()
    # torchrun is held too, or its TERM might reach rank 0 before that has raised its exception.
    job = Job("mpilaunch --set watch.silence=1s torchrun --standalone --nproc-per-node 2 " + STUCK, "torch")
    first, second = job.ranks(2)
    until(lambda: "[rank-stuck]" in job.err, job)
    torchrun = psutil.Process(first).parent()
    for pid in (job.pid, torchrun.pid):
        os.kill(pid, signal.SIGSTOP)
    os.kill(second, signal.SIGSEGV)
    until(lambda: not alive(first), job)
    torchrun.resume()
    until(lambda: not alive(torchrun.pid), job)
    os.kill(job.pid, signal.SIGCONT)
    assert "rank 1 on head died first: another rank lost its connection to it" in job.wait().err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize("stack", ["ompi4", "ompi5"])
def test_a_crashed_rank_is_named_though_the_agent_was_too_busy_to_see_the_order_of_the_ends(stack):
    forget_exit_statuses()
    job = Job("mpilaunch --set watch.silence=4s mpirun -n 2 python $JOBS/faults.py deadlock", stack)
    _, second = job.ranks(2)
    until(lambda: "[deadlock]" in job.err, job)
    mpirun = psutil.Process(second).parent()
    os.kill(job.pid, signal.SIGSTOP)
    os.kill(second, signal.SIGSEGV)
    until(lambda: not alive(mpirun.pid), job)
    os.kill(job.pid, signal.SIGCONT)
    assert "rank 1 on head died first: SIGSEGV" in job.wait().err, job
