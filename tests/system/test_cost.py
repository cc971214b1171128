"""What a launch does not do. How long the rest takes is for scripts/benchmark to say."""

import re

from harness import Job, run, until
from sandbox import STACKS

EXTENDED = """
import os, subprocess, time
from mpilaunch.clean.snapshot import ProcessSnapshot

time.monotonic = lambda: now
now, first = 0, ProcessSnapshot()
sleeper = first.processes[{sleeper}]
newcomer = subprocess.Popen(["sleep", "999"])
soon = first.extended().processes
print(newcomer.pid in soon, soon[sleeper.pid] is sleeper, soon[os.getpid()] is first.processes[os.getpid()])
now = 1
print(first.extended().processes[sleeper.pid] is sleeper)
newcomer.kill()
"""


def test_a_launch_whose_answers_are_cached_loads_no_parser():
    for _ in range(3):
        job = run("mpilaunch --exec true", env={"PYTHONPROFILEIMPORTTIME": "1"}).succeeds()
    loaded = set(re.findall(r"\| +(\S+)$", job.err, re.MULTILINE))
    assert "mpilaunch.plan.planner" in loaded
    assert loaded.isdisjoint(("ast", "psutil", "socket", "subprocess", "yaml"))


def test_a_second_look_a_moment_later_reads_all_but_the_sleeping_processes():
    sleeper = Job("sleep 999")
    until(lambda: "(sleep) S" in run(f"cat /proc/{sleeper.pid}/stat").out)
    job = run([f"{STACKS}/product/bin/python", "-c", EXTENDED.format(sleeper=sleeper.pid)])
    assert job.quietly_succeeds().out == "True True False\nFalse\n"
