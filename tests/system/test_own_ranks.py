"""Ranks that no launcher has started: the program itself has, or a shell loop."""

import json
import re
from pathlib import Path

import pytest

from cluster import Cluster
from harness import Job, run, shell, until, write
from sandbox import JOBS

pytestmark = pytest.mark.slow
PROGRAM = "python $JOBS/own_ranks.py"
WRAP = "mpilaunch --report report.json"
LOOP = f"""export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29511
RANK=1 {PROGRAM} variables $1 &
RANK=0 {PROGRAM} variables $1 && wait $!"""
STARTS = {
    how: f"{PROGRAM} {how}"
    for how in ("spawn", "fork", "forkserver", "by-hand", "ddp", "ddp_spawn", "ddp_fork", "notebook")
} | {
    "loop": "bash loop.sh",
    "accelerate": "accelerate launch --multi_gpu --num_processes 2 $JOBS/own_ranks.py variables",
}
RAISES_IN_PARENT = ("spawn", "fork", "forkserver", "ddp_spawn", "ddp_fork")


def start(wrapper, how, fault):
    write("loop.sh", LOOP)
    return shell(f"exec {wrapper} {STARTS[how]} {fault}", "torch")


def seen(options=""):
    ranks = run(f"mpilaunch ps --stacks --json {options}").succeeds().json["ranks"]
    return [(rank["rank"], rank["size"], rank["pid"], rank["bond"]) for rank in ranks]


@pytest.mark.sample(1)
@pytest.mark.parametrize("wrapper", [WRAP, ""], ids=["wrapped", "bare"])
@pytest.mark.parametrize("how", STARTS)
def test_ps_finds_the_ranks_and_none_of_their_helpers(how, wrapper):
    pids = start(wrapper, how, "deadlock").ranks(2)
    (job,) = run("mpilaunch ps --json").json["jobs"]
    assert job["ranks"] == 2
    assert seen(f"--job {job['id'] or job['pid']}") == [(rank, 2, pid, "joined") for rank, pid in enumerate(pids)]


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", ["fork", "spawn"])
def test_a_sibling_that_never_joins_is_a_rank(how):
    job = start(WRAP, how, "late1").says("late")
    late = int(job.out.split()[1])
    until(lambda: seen()[1:] == [(1, 2, late, "able")], seen)


@pytest.mark.sample(1)
@pytest.mark.parametrize("fault", ["raise", "SIGKILL"])
@pytest.mark.parametrize("how", STARTS)
def test_the_first_failure_is_named(how, fault):
    job = start(WRAP, how, fault).wait()
    first = json.loads(Path("report.json").read_text())["first_failure"]
    assert first and (first["rank"], first["pid"]) == (1, job.ranks(2)[1]), job
    assert re.search(r"rank 1 on \S+ died first", job.err), job
    if fault == "raise" and how in RAISES_IN_PARENT:
        line = (JOBS / "own_ranks.py").read_text().partition("# fails")[0].count("\n") + 1
        assert f"died first: ValueError: bad batch at own_ranks.py:{line}" in job.err, job


@pytest.mark.sample(1)
@pytest.mark.parametrize("how", ["ddp", "spawn", "loop"])
def test_a_deadlock_is_ended(how):
    job = start(f"{WRAP} --set watch.silence=2s --set watch.deadlock=end", how, "deadlock").wait()
    assert job.status == 124 and "rank 1 is in recv" in job.err, job


@pytest.mark.sample(1)
@pytest.mark.parametrize("options", ["-p gpu-node", "--strict --expect 1", "--expect 2"])
def test_a_failure_that_the_parent_handles_is_its_own_business(options):
    job = Job(f"mpilaunch {options} {PROGRAM} handled raise", "torch").succeeds()
    assert "mpilaunch:" not in job.err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["deadlock", "raise", "none"])
@pytest.mark.parametrize("how", ["spawn", "ddp"])
def test_the_ranks_below_one_task_on_each_node_are_one_launch(freezer, how, fault):
    line = f"{WRAP} --expect 2 --set watch.silence=4s --set watch.deadlock=end srun -N2 {PROGRAM} {how} {fault}"
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "torch").wait(120)
    if fault == "none":
        assert job.status == 0 and "mpilaunch:" not in job.err, job
    elif fault == "raise":
        assert re.findall(r"rank (\d) on (\w+) died first", job.err)[:1] == [("3", "n2")], job
    else:
        assert job.status == 124 and "rank 3 on n2\n" in job.err and "ranks 0-2 on n[1-2]\n" in job.err, job
