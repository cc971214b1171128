"""A terminal's stop must not come while mpilaunch holds a rank's thread, which would then stand still too."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from harness import Job, environment, run, until, write
from sandbox import STACKS

pytestmark = pytest.mark.slow
# It holds a rank for microseconds. Here it stays until a stop has been sent, and has had time to take effect.
LINGERING = """
import os, sys, time
from mpilaunch.system import threads
real = threads._stack
def lingering(pid, *arguments):
    if threads.status(pid).is_traced and not os.path.exists("sent"):
        with open("held", "w") as file:
            print(pid, file=file)
        while not os.path.exists("sent"):
            time.sleep(0.01)
        time.sleep(0.3)
    return real(pid, *arguments)
threads._stack = lingering
from mpilaunch.cli import main
main()
"""
JOB = "mpirun -n 2 python $JOBS/faults.py deadlock"


def stop_while_it_looks(words, number):
    """As a shell's job: in a process group of its own, whose parent is in the same session."""
    write("lingering.py", LINGERING)
    argv = [f"{STACKS}/product/bin/python", "lingering.py", *words]
    pid = os.posix_spawn(argv[0], argv, environment(), setpgroup=0)
    rank = psutil.Process(int(until(lambda: Path("held").exists() and Path("held").read_text())))
    assert rank.status() == psutil.STATUS_TRACING_STOP
    os.killpg(pid, number)
    write("sent", "")
    assert os.WIFSTOPPED(os.waitpid(pid, os.WUNTRACED)[1])
    assert rank.status() not in (psutil.STATUS_TRACING_STOP, psutil.STATUS_STOPPED)


@pytest.mark.sample(1)
@pytest.mark.parametrize("number", [signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU])
def test_stopping_ps_leaves_the_ranks_running(number):
    job = Job(JOB)
    until(lambda: "wait" in run("mpilaunch ps --stacks").out, job)
    stop_while_it_looks(["ps", "--stacks"], number)


def test_stopping_a_watching_mpilaunch_leaves_the_ranks_running():
    # The script stops with its group. Its launcher has another, as after `setsid` or in a shell with job control.
    stop_while_it_looks(["--set", "watch.silence=1s", "sh", "-c", f"setsid {JOB} & wait"], signal.SIGTSTP)
