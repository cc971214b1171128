"""An ordinary user's jobs under Yama's mode 1, on a kernel that keeps no status of a reaped process."""

import re
import signal
from pathlib import Path

import psutil
import pytest

from cluster import Cluster
from harness import Job, becomes_clean, clean, files, kill, leftovers, named, run, until, write

# The trial of MPI's start-up has a time limit that an emulated machine may miss.
WRAP = "mpilaunch --verify never --set watch.silence=10s"
MPIRUN = "mpirun --oversubscribe -n 2"  # the emulated CPUs may count as one core
TORCHRUN = "torchrun --standalone --nproc-per-node 2"
IN_C = "rank 0 is in Barrier (deadlock.c:15); rank 1 is in Recv (deadlock.c:6)"
# Rank 1 waits for a lock that it has itself.
FAULTY_C = """#include <mpi.h>
#include <pthread.h>
int main(int argc, char **argv) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    pthread_mutex_lock(&lock);
    if (rank == 1) pthread_mutex_lock(&lock);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
"""


def told(job, rule):
    """Return the job's first warning, which must be of that rule."""
    until(lambda: re.search(r"\[[a-z-]+\]\n", job.err) or job.status is not None, job)
    warning = re.search(r"mpilaunch: warning: (.*) \[([a-z-]+)\]\n", job.err)
    assert warning and warning[2] == rule, job
    return warning[1]


def is_shown(stack, words):
    """An emulated agent may be busy for longer than ps waits, and one look may miss an emulated rank's call."""
    looks = []

    def shows_words():
        looks.append(run("mpilaunch ps --stacks", stack, "alice").succeeds().out)
        return words in looks[-1]

    until(shows_words, lambda: looks[-1])
    assert "cannot be read" not in looks[-1], looks[-1]


def is_told_and_shown(job, stack, rule, words):
    assert words in told(job, rule), job
    is_shown(stack, words)


def is_clean_but_for_torchruns_logs():
    until(lambda: all(left.startswith("/tmp/torchelastic_") for left in leftovers()), leftovers)


def rank_1():
    ranks = named("python", "python3", "program", "pt_main_thread")
    variables = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "RANK")
    (found,) = (rank for rank in ranks if "1" in map(rank.environ().get, variables))
    return found


def names_crash_and_cleans_up(job):
    rank_1().send_signal(signal.SIGSEGV)
    assert re.search(r"rank 1 on head died first: .*SIGSEGV.*\[rank-failed\]", job.wait().err), job
    becomes_clean()


@pytest.mark.parametrize(
    ("stack", "compiler", "launcher"),
    [("ompi4", "mpicc.openmpi", MPIRUN), ("mpich", "env MPICH_CC=gcc mpicc", "mpiexec -n 2")],
    ids=["openmpi", "mpich"],
)
def test_a_deadlock_in_c(stack, compiler, launcher):
    run(f"{compiler} -g -o program $JOBS/deadlock.c", stack).succeeds()
    job = Job(f"{WRAP} {launcher} ./program", stack, "alice")
    assert IN_C in told(job, "deadlock"), job
    is_shown(stack, "fetch (deadlock.c:6)")
    names_crash_and_cleans_up(job)


def test_a_stuck_rank_in_c_whose_agent_is_no_ancestor():
    """With libfabric, MPICH admits no tracer itself."""
    write("faulty.c", FAULTY_C)
    run("env MPICH_CC=gcc mpicc -g -o program faulty.c", "mpich").succeeds()
    job = Job(f"mpiexec -n 2 {WRAP} ./program", "mpich", "alice", {"MPIR_CVAR_CH4_NETMOD": "ofi"})
    warning = told(job, "rank-stuck")
    assert "rank 1 on head holds up the job: it waits on a lock" in warning and "(faulty.c:9)" in warning, job
    is_shown("mpich", "main (faulty.c:10)")


def test_a_question_from_another_node_gets_the_stacks():
    run("env MPICH_CC=gcc mpicc -g -o program $JOBS/deadlock.c", "mpich").succeeds()
    line = f"{WRAP} mpiexec -hosts n1,n2 -n 2 ./program"
    job = Cluster(None).start_sshd().on("n1", line, "alice", "mpich", {"MPIR_CVAR_CH4_NETMOD": "ofi"})
    # An emulated node may miss the time limit of a question, and is then asked again.
    until(lambda: "[deadlock]" in job.err and "fix:" in job.err.partition("[deadlock]")[2], job)
    assert IN_C in job.err and "rank 1 on n2\n" in job.err, job


@pytest.mark.parametrize(
    ("stack", "command", "rule", "words"),
    [
        ("ompi5", f"{MPIRUN} python $JOBS/faults.py deadlock", "deadlock", "rank 1 is in Recv (faults.py:"),
        ("mpich", "mpiexec -n 2 python $JOBS/stuck.py mpi lock", "rank-stuck", "a lock or queue in lock (stuck.py:"),
    ],
    ids=["deadlock", "stuck"],
)
def test_a_hang_in_mpi4py(stack, command, rule, words):
    job = Job(f"{WRAP} {command}", stack, "alice")
    is_told_and_shown(job, stack, rule, words)
    names_crash_and_cleans_up(job)


@pytest.mark.parametrize(
    ("script", "rule", "words"),
    [
        ("faults.py deadlock torch", "deadlock", "rank 1 is in recv (faults.py:"),
        ("stuck.py gloo lock", "rank-stuck", "a lock or queue in lock (stuck.py:"),
    ],
    ids=["deadlock", "stuck"],
)
def test_a_hang_in_gloo(script, rule, words):
    job = Job(f"{WRAP} {TORCHRUN} $JOBS/{script}", "torch", "alice", {"TIMEOUT": "9999"})
    is_told_and_shown(job, "torch", rule, words)
    rank_1().send_signal(signal.SIGSEGV)
    # If torchrun reaps both ranks while the watch is reading stacks, nothing is left to tell which was first.
    assert set(re.findall(r"rank (\d) on head died first", job.wait().err)) <= {"1"}, job
    is_clean_but_for_torchruns_logs()


def test_an_exception_in_gloo_is_named():
    job = run(f"{WRAP} {TORCHRUN} $JOBS/faults.py raise torch", "torch", "alice")
    assert re.search(r"rank 1 on head \w+ first: ValueError: bad .* at faults.py:.*\[rank-failed\]", job.err), job
    is_clean_but_for_torchruns_logs()


def test_what_yama_forbids_is_told_with_the_way_to_allow_it():
    """Behind a script a rank has no hook, and so admits nobody but its ancestors."""
    write("run.sh", f"#!/bin/sh\n{TORCHRUN} /mnt/jobs/faults.py deadlock torch\nexit $?\n")
    job = Job(f"{WRAP} ./run.sh", "torch", "alice")
    assert "all 2 are in wait" in told(job, "deadlock"), job
    until(lambda: "fix:" in job.err, job)
    assert "Python frames cannot be read under Yama's mode 1" in job.err and "ptrace_scope=0" in job.err, job


def test_where_yama_forbids_all_tracing_the_watch_says_so():
    run("mpicc.openmpi -g -o program $JOBS/deadlock.c").succeeds()
    scope = Path("/proc/sys/kernel/yama/ptrace_scope")
    scope.write_text("2")
    try:
        job = Job(f"{WRAP} {MPIRUN} ./program", user="alice")
        told(job, "watch-incomplete")
        until(lambda: "fix:" in job.err, job)
    finally:
        scope.write_text("1")
    assert "Yama's mode 2; have root set kernel.yama.ptrace_scope=1" in job.err, job


def test_an_exception_is_named_and_a_killed_job_is_cleaned_up_after():
    job = Job(f"{WRAP} {MPIRUN} python $JOBS/faults.py raise", "ompi4", "alice")
    assert re.match(r"rank 1 on head failed first: ValueError: bad .* at faults.py:", told(job, "rank-failed")), job
    # With the agent and its daemon gone too, only `clean` is left to do it.
    ranks = named("python")
    kill([process for process in psutil.Process().children(recursive=True) if process not in ranks])
    kill(named("mpl-watcher"))
    assert any(Path(path).name.startswith("vader_segment") for path in files()), leftovers()
    until(lambda: clean(user="alice") is not None and not leftovers(), leftovers)
