"""A job does the same with the watch as without it."""

import json
import re
from pathlib import Path

import pytest

from cluster import Cluster
from harness import OPEN_MPIS, run, shell, write

pytestmark = pytest.mark.slow
ENDING = "mpilaunch --set watch.rank_failure=end --report report.json"
START = "import atexit, ctypes, faulthandler, os, sys, time\nfrom mpi4py import MPI\nworld = MPI.COMM_WORLD\n"
# Like Java's, this handler makes good a fault. It is needed once more after Python has finished.
RECOVERING = r"""
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
static char *page;
static void allow(int number) { mprotect(page, 1, PROT_WRITE); }
void touch(void) { mprotect(page, 1, PROT_NONE); *(volatile char *)page = 1; }
void install(void) {
    page = mmap(0, 1, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    signal(SIGSEGV, allow);
    atexit(touch);
}
"""


def test_a_program_cannot_tell_that_notes_are_kept():
    bare, wrapped = (run(f"{wrap} mpiexec -n 2 python $JOBS/habits.py", "mpich").succeeds() for wrap in ("", ENDING))
    assert "the end" in bare.out and (wrapped.out, wrapped.err) == (bare.out, bare.err)


@pytest.mark.parametrize("order", ["{install}; {mpi}", "{mpi}; {install}"], ids=["before", "after"])
def test_a_handler_that_recovers_from_faults_stays_in_place(order):
    write("own.c", RECOVERING)
    shell("gcc -shared -fPIC own.c -o own.so").succeeds()
    steps = order.format(install="own.install()", mpi="from mpi4py import MPI")
    write("job.py", f"import ctypes; own = ctypes.CDLL('./own.so'); {steps}; own.touch()")
    for wrap in ("", "mpilaunch"):
        run(f"{wrap} mpiexec -n 2 python job.py", "mpich").quietly_succeeds()


@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_open_mpi_still_prints_its_backtrace(stack):
    for wrap in ("", "mpilaunch"):
        job = run(f"{wrap} mpirun -n 2 python $JOBS/faults.py SIGSEGV", stack)
        assert job.status == 139 and "Process received signal" in job.err and "_ctypes" in job.err, job
    assert "died first: SIGSEGV" in job.err, job


def test_a_program_that_enables_faulthandler_gets_its_dump():
    write("job.py", START + "if not faulthandler.is_enabled(): faulthandler.enable()\nctypes.string_at(0)")
    job = run("mpilaunch mpiexec -n 1 python job.py", "mpich")
    assert "Fatal Python error: Segmentation fault" in job.err, job


def test_exits_that_come_to_nothing_are_no_failures():
    """Ranks 1 to 4 wait in MPI_Finalize while rank 0 works on."""
    script = """
if world.rank == 0:
    time.sleep(5)
if world.rank == 4:
    sys.exit(256)
try:
    sys.exit(2)
except SystemExit as error:
    kept = error
    if world.rank == 1:
        sys.exit(0)
    if world.rank == 2:
        del kept
        raise SystemExit(0)
"""
    write("job.py", START + script)
    write("run.sh", "#!/bin/sh\nmpirun --oversubscribe -n 5 python job.py && exit 7\n")
    job = run(f"{ENDING} ./run.sh")
    assert (job.status, job.err) == (7, ""), job
    assert json.loads(Path("report.json").read_text())["first_failure"] is None


@pytest.mark.parametrize("launch", [f"{ENDING} srun --mpi=pmi2 -N2", f"srun --mpi=pmi2 -N2 {ENDING}"])
def test_an_error_after_finalize_lets_the_others_finish(freezer, launch):
    write("job.py", START + "rank = world.rank; time.sleep(1); MPI.Finalize()\nif rank: sys.exit(3)\n")
    with open("job.py", "a") as file:
        file.write("time.sleep(4); print('saved')")
    job = Cluster(freezer).start_slurm().on("n1", f"{launch} python job.py", "alice", "mpich").wait()
    assert (job.status, job.out) == (3, "saved\n") and not re.search("mpilaunch: error", job.err), job


def test_a_rank_may_leave_early_with_status_0(freezer):
    write("job.py", START + "time.sleep(1)\nif world.rank: sys.exit(0)\ntime.sleep(4); print('saved')")
    line = f"{ENDING} srun --mpi=pmi2 -N2 python job.py"
    assert Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").quietly_succeeds().out == "saved\n"
