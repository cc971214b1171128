"""A worker that still works is not left over. One that can never go on is."""

import re
import socket
from pathlib import Path

import pytest

from harness import MODES, Job, alive, becomes_clean, kill, named, run, until, write

ORPHANS = "python $JOBS/orphans.py"
ENDINGS = pytest.mark.parametrize("ending", ["exit", "kill"])
METHODS = pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])


def workers(job):
    return [int(pid) for pid in re.findall(r"worker (\d+)", job.out)]


@pytest.mark.sample(8)
@MODES
@ENDINGS
@METHODS
@pytest.mark.parametrize(
    "work", ["sleeps", "waits_with_limit", "waits_for_server", "waits_for_child", "has_busy_thread", "is_fed,feeds"]
)
def test_a_worker_at_work_finishes(mode, ending, method, work):
    server = socket.create_server(("127.0.0.1", 7700))
    for wrapper in ("", f"mpilaunch {mode} --grace 0.2"):
        job = run(f"{wrapper} {ORPHANS} {work} {method} {ending}")
        if wrapper:
            run("mpilaunch clean --older-than 0").succeeds()
        assert all(map(alive, workers(job))) and "[orphan-processes]" not in job.err, job
        write("go", "")
        if work == "waits_for_server":
            server.accept()[0].send(b"!")
        until(lambda: Path("done").exists() and Path("done").read_text() == "whole", job)
        if not wrapper:
            kill(named("python"))
            Path("go").unlink(), Path("done").unlink()
    # The worker that was fed now waits for good, and the clean-up daemon has to notice that.
    until(lambda: not named("python", "mpl-watcher"), job)


def test_a_worker_that_waits_for_its_alarm_finishes():
    for wrapper in ("", "mpilaunch"):
        job = run(f"{wrapper} {ORPHANS} waits_for_alarm fork exit").quietly_succeeds()
        write("go", "")
        until(lambda: Path("done").exists() and not named("python"), job)
        Path("go").unlink(), Path("done").unlink()


@MODES
def test_a_worker_keeps_the_jobs_directories_until_it_is_done(mode):
    script = f"export STAGED=$TMPDIR/checkpoint; echo weights >$STAGED; exec {ORPHANS} sleeps fork exit"
    private = ["--set", "tmpdir.mode=private", "--set", "tmpdir.keep=never"]
    run(["mpilaunch", *mode.split(), *private, "sh", "-c", script]).quietly_succeeds()
    write("go", "")
    becomes_clean()
    assert Path("done").read_text() == "weights\n"


@pytest.mark.sample(3)
@MODES
@METHODS
def test_workers_that_wait_on_their_dead_parents_queue_are_ended(mode, method):
    line = f"{ORPHANS} starves,starves,starves {method} exit"
    assert all(map(alive, workers(run(line))))
    kill(named("python"))
    for path in Path("/dev/shm").iterdir():
        path.unlink()
    job = Job(f"mpilaunch {mode} {line}").succeeds()
    until(lambda: not named("python", "mpl-watcher"), job)
