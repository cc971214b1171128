"""Submitting jobs to the test cluster as an ordinary user, and reading what they report."""

import json
import os
import time
from pathlib import Path

from harness import printed_to, run, until, write
from sandbox import STACKS

SLURMD = {"HWLOC_COMPONENTS": "-gl"}
PLUGINS = {"ompi4": "pmix", "ompi5": "pmix", "mpich": "pmi2"}


def program(stack="ompi4", order="go"):
    """By absolute paths, since ssh gives a rank another PATH and working directory."""
    return f"{STACKS}/{stack}/bin/python /mnt/jobs/report.py /mnt/work/{order}"


def reports(order="go", count=4, context=""):
    until(lambda: len(list(Path().glob(f"{order}.*.json"))) == count, context)
    return [json.loads(path.read_text()) for path in sorted(Path().glob(f"{order}.*.json"))]


def forget(order="go"):
    for path in Path().glob(f"{order}*"):
        path.unlink()


def submit(script, stack="ompi4", options="-N 2 --ntasks-per-node 2", user="alice", **arguments):
    path = write(f"job-{os.urandom(3).hex()}.sh", f"#!/bin/bash\n{script}\n")
    return run(f"sbatch --parsable -o %j.out {options} {path}", stack, user, **arguments).succeeds().out.strip()


def output(number):
    return printed_to(f"{number}.out")


def prints(number, text, times=1):
    until(lambda: output(number).count(text) >= times, lambda: output(number))
    return output(number)


def ended(number):
    until(lambda: not run(f"squeue -h -j {number}").out, lambda: output(number))
    return run(f"scontrol -o show job {number}").out.partition("JobState=")[2].split()[0]


def completes(number):
    assert ended(number) == "COMPLETED", output(number)
    return output(number)


def requeue(number):
    run(f"scontrol requeue {number}").succeeds()
    until(lambda: run(f"squeue -h -j {number} -o %T").out == "PENDING\n")


def start_again(number):
    """Without the two minutes that Slurm makes a requeued job wait."""
    # slurmd refuses a credential from the same second in which it has revoked the first run's.
    revoked = int(time.time())
    until(lambda: int(time.time()) > revoked)
    run(f"scontrol update JobId={number} StartTime=now").succeeds()
