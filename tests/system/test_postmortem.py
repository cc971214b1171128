"""Time limits, stacks, causes after a failure, and --report."""

import json
import re
from pathlib import Path

import pytest

from cluster import Cluster
from harness import MPIS, Job, kill, leftovers, named, run, shell, until, write
from sandbox import STACKS, tmpfs

DEADLOCK = """from mpi4py import MPI
world = MPI.COMM_WORLD
if world.rank == 0:
    world.recv(source=1)
else:
    world.recv(source=0)
"""


@pytest.mark.sample(1)
@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
def test_a_deadlock_shows_the_line_that_each_rank_waits_at(stack):
    write("deadlock.py", DEADLOCK)
    job = run("mpilaunch --timeout 7 mpirun -n 2 python deadlock.py", stack)
    assert job.status == 124
    assert "rank 0 is in Recv (deadlock.py:4); rank 1 is in Recv (deadlock.py:6)" in job.err, job
    assert leftovers() == []


def test_a_stall_is_ended_but_slow_work_is_not():
    idle = Job(["mpilaunch", "--stall-timeout", "2", "sh", "-c", "mkfifo f; cat 0<>f"])
    writes = Job(
        ["mpilaunch", "--stall-timeout", "2", "python", "-uc", "import time\nwhile 1: print(); time.sleep(.3)"]
    )
    spins = Job(["mpilaunch", "--stall-timeout", "2", "python", "-c", "while 1: pass"])
    assert idle.wait().status == 124
    assert re.search(r"\[stalled\](.|\n)*cat \(pid \d+\) waits for /mnt/work/f", idle.err), idle
    writes.says("\n", 14)
    assert (writes.status, spins.status) == (None, None)


def test_a_stall_limit_is_refused_for_a_job_that_is_only_submitted():
    job = run("mpilaunch --stall-timeout 1m sbatch --wait --wrap true")
    assert (job.status, "inside the batch script" in job.err) == (125, True)


@pytest.mark.sample(2)
@pytest.mark.slow
@pytest.mark.parametrize("command", ["mpirun --bind-to none -H n2:2", "mpirun --bind-to none -H n2", "./start.sh"])
def test_a_stall_limit_spares_a_job_whose_work_is_all_on_another_node(freezer, command):
    cluster = Cluster(freezer).start_sshd()
    write("start.sh", '#!/bin/sh\nexec "$(echo mpi)run" --bind-to none -H n2 "$@"\n')
    work = "/usr/bin/python3 -c 'import time\nend = time.time() + 8\nwhile time.time() < end: pass'"
    cluster.on("n1", f"mpilaunch --stall-timeout 3 {command} {work}", "alice").quietly_succeeds()


def test_a_full_disk_is_named_although_it_was_freed():
    tmpfs("/mnt/small", "size=8m")
    script = "cat /dev/zero >$TMPDIR/f 2>/dev/null; sleep 1; rm $TMPDIR/f; exit {}"
    failed, fine = (run(["mpilaunch", "sh", "-c", script.format(n)], env={"TMPDIR": "/mnt/small"}) for n in (1, 0))
    assert "/mnt/small (8 MiB) ran full while the job ran [tmpdir-unusable]" in failed.err
    assert fine.err == ""


def test_without_evidence_nothing_is_said():
    for script in ("exit 3", "kill -TERM $$", "echo Bus error >&2; exit 1"):
        assert "mpilaunch" not in run(["mpilaunch", "sh", "-c", script]).err
    assert "SIGSEGV" in run(["mpilaunch", "sh", "-c", "kill -SEGV $$"]).err
    write("old.log", "AF_UNIX path too long\n")
    shell("mpilaunch false >>old.log 2>&1").wait()
    assert "mpilaunch" not in Path("old.log").read_text(), "an earlier job's words are no evidence"


def test_the_report_is_whole_and_has_no_secret():
    variables = {"HF_TOKEN": "hunter2-a", "PLAIN": "hunter2-b"}
    options = "--report r.json --set env.set.PLAIN=hunter2-c --set tmpdir.mode=private"
    job = shell(f"mpilaunch {options} sh -c 'kill -SEGV $$' $HF_TOKEN https://u:hunter2-d@host", env=variables).wait()
    text = Path("r.json").read_text()
    found = json.loads(text)
    assert "hunter2" not in text
    assert (job.status, found["status"], found["signal"], found["refused"]) in (
        (-11, 139, 11, False),
        (139, 139, 11, False),
    )
    assert [each["rule"] for each in found["findings"]] == ["fatal-signal"]
    assert {each["kind"] for each in found["cleanup"]} == {"job-dir"}
    assert found["timings"]["total"] >= found["timings"]["job"] > 0
    assert "TMPDIR" in [each["name"] for each in found["changes"]]

    assert run("mpilaunch --report r.json --expect 2 true").status == 125
    assert json.loads(Path("r.json").read_text())["refused"]
    job = run("mpilaunch --report /no/such/r.json touch ran")
    assert (job.status, "--report" in job.err, Path("ran").exists()) == (125, True, False)


@pytest.mark.parametrize(
    "line",
    [
        "mpilaunch --report /dev/stdout echo job",
        "mpilaunch --report /dev/stderr echo job 2>&1",
        "mpilaunch --report log echo job",
        "mpilaunch --report /dev/stdout echo job | cat",
        "echo job; mpilaunch --report /dev/fd/7 true 7>&1 >/dev/null | cat",
    ],
)
def test_a_report_to_the_jobs_own_log_comes_after_its_output(line):
    shell(f"{{ echo before; {line}; echo after; }} >log").quietly_succeeds()
    first, second, *report, last = Path("log").read_text().splitlines()
    assert (first, second, json.loads("".join(report))["status"], last) == ("before", "job", 0, "after")


def test_a_report_replaces_no_program_and_no_input():
    wrapper, program = write("wrapper", '#!/bin/sh\nexec "$@"\n'), write("train.py", "print(1)\n", 0o644)
    for name in ("./wrapper", "train.py", "-", "/dev/fd/3"):
        job = run(f"mpilaunch --report {name} python ./train.py")
        assert (job.status, job.out, "--report" in job.err) == (125, "", True), job
    assert (wrapper.read_text(), program.read_text()) == ('#!/bin/sh\nexec "$@"\n', "print(1)\n")


@pytest.mark.slow
def test_a_loader_on_a_small_shm_is_named_and_leaves_nothing():
    shell("mount -o remount,size=64m /dev/shm").succeeds()
    job = shell("set -o pipefail; mpilaunch python $JOBS/loader.py big 2>&1 | cat", "torch").wait()
    assert job.status == 1
    assert "/dev/shm (64 MiB) ran full while the job ran [shm-too-small]" in job.out
    assert leftovers() == []


@pytest.mark.slow
def test_a_worker_that_hangs_is_ended_and_named():
    job = run("mpilaunch --stall-timeout 3 python $JOBS/loader.py hang", "torch")
    assert job.status == 124
    assert re.search(
        r"pt_data_worker \(pid \d+\).*\n(mpilaunch:     .*\n)*mpilaunch:     > __getitem__ \(loader.py:", job.err
    ), job
    assert leftovers() == []


@pytest.mark.slow
def test_workers_and_their_segments_do_not_outlive_a_killed_parent():
    job = Job("mpilaunch python $JOBS/loader.py wait", "torch").says("ready")
    assert len(named("pt_data_worker")) == 2
    assert list(Path("/dev/shm").glob("torch_*"))
    kill(named("python"))
    job.wait()
    assert not named("pt_data_worker")
    until(lambda: not leftovers(), leftovers)


@pytest.mark.slow
@pytest.mark.long
def test_two_torchruns_at_once_give_the_bare_result_without_a_word():
    line = "torchrun --nproc-per-node 2 $JOBS/ddp.py go"
    # The first has the port that torchrun takes by default before version 2.13.
    bare = Job(line.replace("torchrun", "torchrun --master-port 29500"), "torch").says("weights")
    wrapped = Job(f"mpilaunch -p gpu-node {line}", "torch").says("weights")
    write("go", "")
    assert wrapped.succeeds().out == bare.succeeds().out
    assert "mpilaunch:" not in wrapped.err
    until(lambda: not named("pt_elastic"))


@pytest.mark.slow
def test_trials_and_stacks_work_in_a_python_as_conda_builds_it():
    """The lack of these functions is imitated, in mpilaunch's interpreter and the job's."""
    write("old/sitecustomize.py", "import os\nfor name in 'memfd_create', 'pidfd_open': vars(os).pop(name, None)")
    line = f"{STACKS}/product/bin/python -m mpilaunch --verify always --timeout 4 python $JOBS/hold.py go"
    job = run(line, env={"PYTHONPATH": "/mnt/work/old"})
    assert (job.status, "(hold.py:" in job.err) == (124, True), job
