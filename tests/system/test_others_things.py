"""Whatever is wrong with one user's things costs only that item."""

import json
import os
import random
from pathlib import Path

import pytest

from harness import Job, clean, files, run, shell, write
from sandbox import STACKS, USERS

SEGMENT = "/dev/shm/nccl-aB3dE9"
ODD_TEXTS = ("", "a\0b", "\ud800", "\udcff", "\n", "/", "../..", "-1", "x" * 5000, "/proc/self/fd/0", "hook", "\u0663")
ODD_NUMBERS = (0, -1, 1, 2**31, 2**63, 2**64 - 1, 10**400, 1e308, float("nan"), float("inf"), True)
ODD_VALUES = (*ODD_TEXTS, *ODD_NUMBERS, None, [], {}, [[]], [None], list(ODD_TEXTS), ["/" + "x" * 5000], [2**64])
# It stands for any bug: the function named first raises for whatever has the second word among its arguments.
CHOKING = """
import importlib, sys
(module, path), word = sys.argv[1].split(":"), sys.argv[2]
owner, *inner, name = importlib.import_module("mpilaunch." + module), *path.split(".")
owner = getattr(owner, inner[0]) if inner else owner
real = getattr(owner, name)
def choking(*arguments, **named):
    if word in repr([getattr(argument, "path", argument) for argument in arguments]):
        raise ZeroDivisionError("choked")
    return real(*arguments, **named)
setattr(owner, name, choking)
del sys.argv[1:3]
from mpilaunch.cli import main
main()
"""
EPILOG = {"SLURM_JOB_ID": "7", "SLURM_JOB_UID": "2001", "SLURM_SCRIPT_CONTEXT": "epilog_slurmd"}


def dead_jobs(user, count=1):
    run(f"python $JOBS/dead_jobs.py {count}", user=user, env={"SLURM_JOB_ID": "7"}).succeeds()
    return sorted(Path(f"/tmp/mpilaunch-{USERS[user]}").glob("*.job"))


def events_in(record):
    """With the usual TMPDIR, in which cleaning looks for the session directories of the record's host."""
    launch, *others = map(json.loads, record.read_text().splitlines())
    return [launch | {"tmpdir": "/tmp"}, *others]


def plant(model, number, events):
    """Another record of Alice's, with a session directory."""
    path = model.with_stem(f"{number:012x}")
    write(path, "".join(json.dumps(event).replace(model.stem, path.stem) + "\n" for event in events), 0o600)
    path.with_suffix(".session").mkdir()
    for made in (path, path.with_suffix(".session")):
        os.chown(made, USERS["alice"], USERS["alice"])
    return path


def works_for_the_others():
    """Alice comes before Bob."""
    assert run("mpilaunch ps --all-users").quietly_succeeds().out.count("bob") == 1
    assert run("mpilaunch ps --all-users --json").quietly_succeeds().json["jobs"]
    metrics = run("mpilaunch doctor --all-users --format prometheus -- true")
    assert 'mpilaunch_leftovers{kind="job-dir",user="bob"}' in metrics.out, metrics
    items = clean("--all-users --older-than 0")
    assert not [path for path in files() if "mpilaunch-2002" in path]
    return items


def test_a_record_with_a_nul_is_damaged():
    dead_jobs("bob")
    [path] = dead_jobs("alice")
    assert run("mpilaunch clean --all-users --dry-run").succeeds().out.count("would remove") >= 2
    launch, *others = events_in(path)
    planted = plant(path, 0, [launch | {"hostname": "a\0b"}, *others])
    [kept] = [item for item in works_for_the_others() if item["verdict"] == "kept"]
    assert kept["name"] == str(planted) and "damaged" in kept["reason"]


@pytest.mark.slow
def test_no_value_of_any_field_costs_more_than_its_record():
    dead_jobs("bob")
    [path] = dead_jobs("alice")
    events = events_in(path)
    events += [
        {"version": 1, "event": "part", "id": "7", "is_running": False},
        {"version": 1, "event": "keep", "wish": "never"},
        {"version": 1, "event": "verdict", "waits": False},
    ]
    changes = [(at, name, value) for at, event in enumerate(events) for name in event for value in ODD_VALUES]
    # A value of the right type gets furthest, so each of those is tried, and a sample of the pairs of any.
    fitting = [[(at, name, value)] for at, name, value in changes if type(value) is type(events[at][name])]
    chance = random.Random(1)
    for number, some in enumerate(fitting + [chance.sample(changes, 2) for _ in range(150)]):
        changed = [dict(event) for event in events]
        for at, name, value in some:
            changed[at][name] = value
        plant(path, number, changed)
    for name in ("nccl-\udcff\n\x1bAb", f"torch_{'9' * 200}_1_1", "vader_segment.\n.1.1"):
        run(["touch", f"/dev/shm/{name}"], user="alice").succeeds()
    works_for_the_others()
    run("mpilaunch true", user="alice").quietly_succeeds()


@pytest.mark.parametrize(
    ("command", "user"),
    [("clean --all-users --log log", "root"), ("slurm epilog --log log", "root"), ("true", "alice")],
    ids=["clean", "epilog", "sweep"],
)
def test_an_error_over_one_record_leaves_the_next_to_be_cleaned(command, user):
    first, second = dead_jobs("alice", 2)
    write("choking.py", CHOKING)
    choking = f"{STACKS}/product/bin/python choking.py clean.job:finish {first.stem}"
    job = run(f"{choking} {command}", user=user, env=EPILOG if "epilog" in command else {}).quietly_succeeds()
    assert first.exists() and not second.exists()
    if user == "root":
        assert "choked" in job.out + Path("log").read_text() and "failure" not in Path("log").read_text()


def test_an_error_over_one_file_or_process_leaves_the_rest():
    write("choking.py", CHOKING)
    choking = f"{STACKS}/product/bin/python choking.py"
    for user, path in (("alice", "/dev/shm/nccl-Zx8Yw7"), ("bob", SEGMENT)):
        shell(f"head -c 64 /dev/zero >{path}", user=user).succeeds()
    job = run(f"{choking} clean.survey_files:Surveyor.segment Zx8Yw7 clean --all-users --older-than 0")
    assert "choked" in job.quietly_succeeds().out and files() == ["/dev/shm/nccl-Zx8Yw7"]

    os.symlink("/bin/sh", "mpirun")
    jobs = [Job("./mpirun -c 'echo ready; sleep 999; :'", user=user).says("ready") for user in ("alice", "bob")]
    listed = run(f"{choking} ps.overview:_view pid={jobs[0].pid}, ps --all-users --json").quietly_succeeds().json
    assert [job["user"] for job in listed["jobs"]] == ["bob"]
    assert [found["rule"] for found in listed["findings"]] == ["own-trouble"]
