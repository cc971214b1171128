"""Jobs on two nodes, over a real sshd and a real Slurm, with no help from an administrator."""

import json
import os
from pathlib import Path

import pytest

from cluster import Cluster
from harness import MPIS, kill, run, until, write
from sandbox import STACKS

pytestmark = pytest.mark.slow
ALICE = {"user": "alice"}
SLURMD = {"HWLOC_COMPONENTS": "-gl"}
TEXT = "a 'b' \"c\" $(touch pwned) `d` ! \\ ;\ne"
PROFILE = f"env: {{set: {{FROM_PROFILE: {json.dumps(TEXT)}}}}}\nlimits: {{nofile: 4321}}\n"
LISTENER = "exec python -c \"import socket, time; s = socket.create_server(('127.0.0.1', 6006)); print(1, flush=True); time.sleep(999)\""
PLUGINS = {"ompi4": "pmix", "ompi5": "pmix", "mpich": "pmi2"}


def program(stack, order="go"):
    return f"{STACKS}/{stack}/bin/python /mnt/jobs/report.py /mnt/work/{order}"


def forms(stack):
    wrap = "mpilaunch -p /mnt/work/p.yaml"
    mpirun = "mpirun --bind-to none -n 4"
    srun = f"srun --mpi={PLUGINS[stack]} -n 4 --ntasks-per-node 2"
    return {
        "ssh": f"{wrap} {mpirun} -host n1:2,n2:2",
        "allocation": f"{wrap} {mpirun}",
        "outside-srun": f"{wrap} {srun}",
        "inside-srun": f"{srun} {wrap}",
    }


def reports(order="go", count=4, context=""):
    until(lambda: len(list(Path().glob(f"{order}.*.json"))) == count, context)
    return [json.loads(path.read_text()) for path in sorted(Path().glob(f"{order}.*.json"))]


def submit(script, stack="ompi4", options="-N 2 --ntasks-per-node 2", **arguments):
    path = write(f"job-{os.urandom(3).hex()}.sh", f"#!/bin/bash\n{script}\n")
    return run(f"sbatch --parsable -o %j.out {options} {path}", stack, **ALICE, **arguments).succeeds().out.strip()


def output(number):
    path = Path(f"{number}.out")
    return path.read_text() if path.exists() else ""


def ended(number):
    until(lambda: not run(f"squeue -h -j {number}").out, lambda: output(number))
    return run(f"scontrol -o show job {number}").out.partition("JobState=")[2].split()[0]


def besides_listener(cluster):
    left = cluster.leftovers()
    left.remove("n2: python")
    return left


@pytest.mark.parametrize("stack", MPIS)
@pytest.mark.parametrize("form", ["ssh", "allocation", "outside-srun", "inside-srun"])
def test_every_node_is_protected_and_cleaned(freezer, stack, form):
    cluster = Cluster(freezer).start_sshd()
    if form != "ssh":
        cluster.start_slurm(slurmd_environment=SLURMD)
    cluster.on("n2", LISTENER, "bob").says("1")
    write("p.yaml", PROFILE)
    line = f"ulimit -Sn 1000; exec {forms(stack)[form]} {program(stack)}"
    for ending in ("exit", "raise", "cancel", "kill"):
        for path in Path().glob("go*"):
            path.unlink()
        job = cluster.on("n1", line, "alice", stack) if form == "ssh" else None
        number = None if job else submit(line, stack)
        found = reports(context=job or (lambda: output(number)))  # noqa: B023
        assert sorted(each["host"] for each in found) == ["n1", "n1", "n2", "n2"]
        for each in found:
            assert (each["size"], each["sum"], each["tmpdir_exists"]) == (4, 4, True)
            assert (each["env"]["FROM_PROFILE"], each["env"]["HWLOC_COMPONENTS"]) == (TEXT, "-gl")
            assert each["nofile"] >= 4321
            assert len(each["segments"]) >= (1 if stack == "mpich" else 2), "no shared memory"
            assert stack == "mpich" or "srun" in form or each["session"].startswith("/tmp/mpilaunch-2001/")
        first = [each for each in cluster.processes("n1") if each.uids().real]
        if ending in ("exit", "raise"):
            write("go", ending)
        elif ending == "kill":
            kill(first)
        elif job:
            next(
                each for each in first if "--forwarded" not in " ".join(each.cmdline()) and each.name() == "mpilaunch"
            ).terminate()
        else:
            run(f"scancel {number}").succeeds()
        succeeded = job.wait().status == 0 if job else ended(number) == "COMPLETED"
        assert succeeded == (ending == "exit") or ending == "cancel", job or output(number)
        assert "mpilaunch:" not in (job.err if job else output(number)) or ending != "exit"
        until(lambda: not [each for each in besides_listener(cluster) if "/" not in each], cluster.leftovers)
        # Where everything was killed at once, by us or by Slurm, the next launch there does the work.
        for name in SWEPT.get((ending, form, stack), SWEPT.get((ending, form), ())):
            cluster.on(name, "mpilaunch true", "alice").quietly_succeeds()
        if besides_listener(cluster):
            print("LEFT", ending, form, stack, [x for x in besides_listener(cluster) if x.count("/") < 4])
            [cluster.on(n, "mpilaunch true", "alice").wait() for n in ("n1", "n2")]
        assert besides_listener(cluster) == [], ending
    assert not os.path.exists("pwned")


SWEPT = {}
