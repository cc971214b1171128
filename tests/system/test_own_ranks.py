"""Ranks that no launcher has started: the program itself has, or a shell loop."""

import json
import re
from pathlib import Path

import pytest

from cluster import Cluster
from harness import PATIENCE, Job, run, shell, until, write
from sandbox import JOBS, STACKS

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
JOINING = """
from mpilaunch.model.watch import Question
from mpilaunch.processes import ranks
from mpilaunch.system import processes
for rank in ranks.of(ranks.members(Question(), processes.descendants({job})), joining=[{waiting}]):
    print(rank.rank, rank.size, rank.pid)
"""
RAISES_IN_PARENT = ("spawn", "fork", "forkserver", "ddp_spawn", "ddp_fork")


def start(wrapper, how, fault):
    write("loop.sh", LOOP)
    return shell(f"exec {wrapper} {STARTS[how]} {fault}", "torch")


def has_started(job):
    """On a busy machine, the ranks' imports alone take a minute."""
    until(lambda: re.search("ready|late", job.out) or job.status is not None, job, 3 * PATIENCE)
    return job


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
    late = int(re.search(r"late (\d+)", job.out)[1])
    until(lambda: seen()[1:] == [(1, 2, late, "able")], seen)


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", ["fork", "spawn"])
def test_a_late_rank_0_is_found_from_the_pid_of_a_rank_that_waits(how):
    job = start(WRAP, how, "late0").says("late").says("joining")
    late, waiting = (int(re.search(rf"{word} (\d+)", job.out)[1]) for word in ("late", "joining"))
    found = run([f"{STACKS}/product/bin/python", "-c", JOINING.format(job=job.pid, waiting=waiting)]).succeeds()
    assert found.out == f"0 2 {late}\n1 2 {waiting}\n"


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
@pytest.mark.parametrize("how", ["spawn", "loop", "ddp_spawn"])
def test_a_deadlock_is_ended(how):
    job = start(f"{WRAP} --set watch.silence=2s --set watch.deadlock=end", how, "deadlock").wait()
    assert job.status == 124 and "rank 1 is in recv" in job.err, job


@pytest.mark.sample(1)
@pytest.mark.parametrize("options", ["-p gpu-node", "--strict --expect 1"])
def test_a_failure_that_the_parent_handles_is_its_own_business(options):
    job = Job(f"mpilaunch {options} {PROGRAM} handled raise", "torch").succeeds()
    assert "mpilaunch:" not in job.err, job


@pytest.mark.sample(1)
@pytest.mark.parametrize(("how", "fault"), [("ddp", "uneven"), ("careless", "raise")])
def test_a_failure_is_named_although_the_job_exits_0(how, fault):
    write("careless.sh", LOOP.replace("&& wait $!", "& wait"))
    line = "bash careless.sh" if how == "careless" else STARTS[how]
    job = shell(f"exec {WRAP} {line} {fault}", "torch").succeeds()
    assert re.search(r"rank 1 on \S+ died first: exit status 1.*; yet the job exits 0", job.err), job
    assert json.loads(Path("report.json").read_text())["first_failure"]["rank"] == 1


@pytest.mark.exhaustive
def test_a_rank_that_fails_since_its_parent_has_ended_another_is_not_told_of():
    source = """import os, time, torch, torch.distributed as dist
def work(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29557", rank=rank, world_size=2)
    while True:
        dist.barrier()
        time.sleep(0.05)
if __name__ == "__main__":
    first, second = torch.multiprocessing.spawn(work, nprocs=2, join=False).processes
    while not os.path.exists("enough"):
        time.sleep(0.05)
    first.terminate()
    second.join()
"""
    job = Job(f"{WRAP} python {write('serve.py', source)}", "torch")
    until(lambda: [rank[-1] for rank in seen()] == ["joined"] * 2, job)
    write("enough", "")
    assert "mpilaunch:" not in job.succeeds().err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize("how", STARTS)
def test_nothing_is_said_of_ranks_that_all_succeed(how):
    job = start(WRAP, how, "none").succeeds()
    assert "mpilaunch:" not in job.err and json.loads(Path("report.json").read_text())["watch_samples"], job


@pytest.mark.exhaustive
def test_a_launchers_only_task_tells_of_its_own_ranks(freezer):
    job = Cluster(freezer).start_slurm().on("n1", f"{WRAP} srun -n1 {PROGRAM} spawn raise", "alice", "torch").wait()
    assert re.search("rank 1 on n. died first: ValueError: bad batch", job.err), job
    assert json.loads(Path("report.json").read_text())["first_failure"]["rank"] == 1


@pytest.mark.exhaustive
def test_two_groups_at_once_are_told_apart():
    job = Job(f"{WRAP} {PROGRAM} two-groups deadlock", "torch").says("ready", 4)
    expected = sorted((int(rank), 2, int(pid), "joined") for rank, pid in re.findall(r"ready (\d+) (\d+)", job.out))
    assert sorted(seen()) == expected


@pytest.mark.exhaustive
def test_a_rank_that_its_parent_replaces_after_a_while_ends_nothing():
    job = Job(f"mpilaunch -p gpu-node {PROGRAM} replaced none", "torch").succeeds()
    assert "mpilaunch:" not in job.err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize("fault", ["deadlock", "raise", "none"])
@pytest.mark.parametrize("how", ["spawn", "ddp"])
def test_the_ranks_below_one_task_on_each_node_are_one_launch(freezer, how, fault):
    line = f"{WRAP} --expect 2 --set watch.silence=4s --set watch.deadlock=end srun -N2 {PROGRAM} {how} {fault}"
    job = has_started(Cluster(freezer).start_slurm().on("n1", line, "alice", "torch"))
    if fault == "none":
        assert "mpilaunch:" not in job.succeeds().err, job
    elif fault == "raise":
        assert re.findall(r"rank (\d) on (\w+) died first", job.wait().err)[:1] == [("3", "n2")], job
    else:
        until(lambda: "rank 3 on n2\n" in job.err and "ranks 0-2 on n[1-2]\n" in job.err, job)
        assert job.wait().status == 124, job


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("how", "fault", "said"),
    [
        *(
            (how, "frozen", "rank 1 on head holds up the job: it waits on a lock")
            for how in ("spawn", "ddp", "accelerate")
        ),
        ("spawn", "late0", "1 of 2 has joined; rank 0 on head is in join (own_ranks.py:"),
        ("spawn", "late1", "1 of 2 has joined; rank 1 on head is in join (own_ranks.py:"),
    ],
)
def test_a_frozen_rank_is_named(how, fault, said):
    job = has_started(start(f"{WRAP} --set watch.silence=2s --set watch.patience=0", how, fault))
    until(lambda: "[rank-stuck]" in job.err, job)
    assert said in job.err, job
