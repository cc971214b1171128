"""What a launch does not do. How long the rest takes is for scripts/benchmark to say."""

import os
import re

from harness import Job, run, until
from sandbox import STACKS

SECOND_LOOK = """
import os, subprocess, time
from mpilaunch.processes.snapshot import ProcessSnapshot

time.monotonic = lambda: now
now, first = 0, ProcessSnapshot()
known = first.processes
soon, delayed = ProcessSnapshot(first), ProcessSnapshot(first)
newcomer = subprocess.Popen(["sleep", "999"])
print(newcomer.pid in soon.processes)
print(*(soon.processes[pid] is known[pid] for pid in ({sleeper}, {launcher}, os.getpid())))
now = 1
print(delayed.processes[{sleeper}] is known[{sleeper}])
newcomer.kill()
"""


def loaded_by(line):
    """Once the caches are filled."""
    for _ in range(3):
        job = run(f"{STACKS}/product/bin/python -X importtime -m {line}")
    return set(re.findall(r"\| +(\S+)$", job.err, re.MULTILINE))


def test_a_launch_whose_answers_are_cached_loads_no_parser():
    loaded = loaded_by("mpilaunch --exec true")
    assert "mpilaunch.plan.planner" in loaded
    assert loaded.isdisjoint(("psutil", "socket", "subprocess", "tokenize", "yaml"))


def test_the_rest_is_loaded_while_the_job_runs():
    job = Job(f"{STACKS}/product/bin/python -X importtime -m mpilaunch sleep 999")
    until(lambda: "mpilaunch.explain.logs" in job.err and "tokenize" in job.err, job)


def test_a_second_look_a_moment_later_reads_all_but_the_sleeping_bystanders():
    os.symlink("/bin/sleep", "mpirun")
    sleeper, launcher = Job("sleep 999"), Job("./mpirun 999")
    until(lambda: run(f"cat /proc/{sleeper.pid}/stat /proc/{launcher.pid}/stat").out.count(") S ") == 2)
    program = SECOND_LOOK.format(sleeper=sleeper.pid, launcher=launcher.pid)
    job = run([f"{STACKS}/product/bin/python", "-c", program])
    assert job.quietly_succeeds().out == "True\nTrue False False\nFalse\n"
