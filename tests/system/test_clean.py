"""`clean`, `ps` and the sweep, among real jobs."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from cluster import Cluster
from harness import (
    MPIS,
    ONE,
    OPEN_MPIS,
    TWO,
    Job,
    alive,
    clean,
    files,
    hanging_on_6006,
    kill,
    leftovers,
    named,
    run,
    silent_listener,
    until,
    worlds,
    write,
)

pytestmark = pytest.mark.slow
HOLD = "python $JOBS/hold.py go"
ELSEWHERE = "unshare --pid --net --fork --mount-proc sh -c 'ip link set lo up; {}'"


def hung_singletons(count):
    """Needs the silent listener. Returns their orphaned daemons."""
    before = hanging_on_6006()
    jobs = [Job("python $JOBS/hello.py") for _ in range(count)]
    until(lambda: len(hanging_on_6006() - before) == count)
    kill([psutil.Process(job.pid) for job in jobs])
    return hanging_on_6006() - before


def killed(line, stack, ranks):
    job = Job(line, stack)
    job.ranks(ranks)
    job.kill_tree()


def test_everything_dead_goes_and_every_live_job_finishes():
    live = [
        (Job(HOLD), ONE),
        (Job(HOLD, "ompi5"), ONE),
        (Job(f"mpirun -n 2 {HOLD}"), TWO),
        (Job(f"mpirun -n 2 {HOLD}", "ompi5"), TWO),
        *((Job(ELSEWHERE.format(f"mpirun -n 2 {HOLD}"), stack), TWO) for stack in MPIS),
    ]
    for job, world in live:
        job.ranks(len(world))
    stopped = [psutil.Process(live[1][0].pid), *psutil.Process(live[2][0].pid).children()]
    for process in stopped:
        process.suspend()
    before = leftovers()
    with silent_listener():
        daemons = hung_singletons(5)
        for stack in MPIS:
            killed(f"env HWLOC_COMPONENTS=-gl mpirun -n 2 {HOLD}", stack, 2)
            killed(f"env HWLOC_COMPONENTS=-gl {HOLD}", stack, 1)
        littered = leftovers()
        assert len(littered) > len(before) + 20

        assert not [item for item in clean("") if item["verdict"] == "removed"]  # all of it is young
        predicted = clean("--older-than 0 --dry-run")
        assert leftovers() == littered
        items = clean()
    assert {item["pid"] for item in items if item["verdict"] == "removed"} == {None, *daemons}
    assert {(i["name"], i["verdict"]) for i in predicted} == {(i["name"], i["verdict"]) for i in items}
    assert {"owner gone", "mapped by a live process"} <= {item["reason"] for item in items}
    assert sum(item["bytes"] for item in items if item["verdict"] == "removed") > 2**20
    # What is left of a killed Open MPI 4 singleton is empty and names no owner, so an older job could have made it.
    assert [each for each in leftovers() if each not in before and not re.search(r"/jf\.[1-9]", each)] == []
    assert set(before) <= set(leftovers())

    for process in stopped:
        process.resume()
    write("go", "exit")
    for job, world in live:
        assert worlds(job.quietly_succeeds()) == world
    until(lambda: not named("orted"))
    clean()
    assert leftovers() == []


@pytest.mark.parametrize("stack", MPIS)
def test_from_inside_a_namespace_the_hosts_jobs_survive(stack):
    jobs = [Job(f"{start} {HOLD}", stack) for start in ("mpirun -n 2", "", "mpilaunch mpirun -n 2", "mpilaunch --exec")]
    for job, size in zip(jobs, (2, 1, 2, 1)):
        job.ranks(size)
    kill(named("mpl-watcher"))  # so that the last job's lock is free
    write(f"/dev/shm/torch_{os.getpid() + 9999}_1_0", "x")
    os.utime(f"/dev/shm/torch_{os.getpid() + 9999}_1_0", (1, 1))
    before = leftovers()
    run(ELSEWHERE.format("mpilaunch clean --older-than 0 && mpilaunch true"), stack).quietly_succeeds()
    assert leftovers() == before
    write("go", "exit")
    assert [worlds(job.quietly_succeeds()) for job in jobs] == [TWO, ONE, TWO, ONE]


@pytest.mark.parametrize("stack", MPIS)
@pytest.mark.parametrize("finisher", ["true", "clean"])
def test_a_wrapped_job_that_died_with_its_watcher_is_finished_later(stack, finisher):
    # Two ranks hold segments; the other two would never notice that their launcher has died.
    job = Job(f"mpilaunch sh -c 'mpirun -n 2 sleep 600 & mpirun -n 2 {HOLD}'", stack)
    job.ranks(2)
    ranks = until(lambda: len(named("sleep")) == 2 and named("sleep"))
    kill([p for p in (psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)) if p not in ranks])
    (listed,) = run("mpilaunch ps --json").json["jobs"]
    assert (listed["state"], listed["wrapped"], listed["ranks"]) == ("orphaned", True, 2)
    assert files()
    run(f"mpilaunch {finisher}").quietly_succeeds()
    assert leftovers() == []


def test_a_wrapped_job_in_a_dead_inner_namespace_is_finished():
    killed(ELSEWHERE.format(f"mpilaunch mpirun -n 2 {HOLD}"), "ompi4", 2)
    clean("")
    assert leftovers() == []


def test_a_launch_sweeps_orphaned_daemons_but_no_hung_jobs():
    with silent_listener():
        orphans = hung_singletons(2)
        Job("python $JOBS/hello.py")
        until(lambda: len(hanging_on_6006()) == 3)
        run("mpilaunch true").quietly_succeeds()
        assert not any(map(alive, orphans)) and len(hanging_on_6006()) == 1


def test_a_dvm_stays():
    run("prte --daemonize", "ompi5", env={"PRTE_ALLOW_RUN_AS_ROOT": "1", "PRTE_ALLOW_RUN_AS_ROOT_CONFIRM": "1"})
    until(lambda: any("pmix.head.tool" in path for path in files()))
    items = clean()
    assert items and all(item["verdict"] == "kept" for item in items)
    assert any("DVM" in item["reason"] for item in items)


@pytest.mark.parametrize("stack", MPIS)
def test_a_remote_daemon_goes_only_when_its_launcher_is_dead(stack):
    cluster = Cluster(None).start_sshd()
    job = Job("mpirun -host n1 -n 1 sleep 600", stack, user="alice")
    (rank,) = until(lambda: [each for each in cluster.processes("n1") if each.name() == "sleep"], job)
    daemon = rank.parent()
    daemon.suspend()
    kill([rank])

    def reasons():
        inside = int(Path(f"/proc/{daemon.pid}/status").read_text().partition("NSpid:")[2].split()[1])
        items = cluster.on("n1", "mpilaunch clean --json --older-than 0", "alice").succeeds().json["items"]
        return [item["reason"] for item in items if item["pid"] == inside]

    assert reasons() == ["its owner is alive"]
    kill([psutil.Process(job.pid)])
    until(lambda: " 08 " in Path(f"/proc/{daemon.pid}/net/tcp").read_text())  # CLOSE_WAIT
    assert reasons() == ["owner gone"]
    cluster.becomes_clean()


def test_an_unwrapped_jobs_orphaned_rank_is_listed_and_kept():
    job = Job("mpirun -n 1 sleep 600")
    (rank,) = until(lambda: named("sleep"))
    kill([psutil.Process(job.pid)])
    assert [item["verdict"] for item in clean() if item["pid"] == rank.pid] == ["kept"]


@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_ps_lists_wrapped_and_unwrapped_jobs(stack):
    assert run("mpilaunch ps").quietly_succeeds().out == "No MPI jobs.\n"
    for line, size in ((f"mpirun -n 2 {HOLD}", 2), (HOLD, 1), (f"mpilaunch mpirun -n 2 mpilaunch {HOLD}", 2)):
        Job(line, stack).ranks(size)
    Job(HOLD, stack, user="bob").ranks(1)
    jobs = run("mpilaunch ps --json").quietly_succeeds().json["jobs"]
    assert [(job["wrapped"], job["ranks"], job["daemons"], job["state"]) for job in jobs] == [
        (False, 2, 0, "live"),
        (False, 1, int(stack == "ompi4"), "live"),
        (True, 2, 0, "live"),
    ]
    assert jobs[0]["segment_bytes"] >= 8 * 2**20 and jobs[0]["memory_bytes"] > 10 * 2**20
    assert len(run("mpilaunch ps").out.splitlines()) == 4


def test_ps_names_what_a_stuck_job_waits_on():
    server = "import socket, time; s = socket.create_server(('127.0.0.1', 6006)); print('up', flush=True); s.accept"
    write("tensorboard", f"#!/usr/bin/python3\n{server}; time.sleep(600)")
    Job("./tensorboard").says("up")
    job = Job("python $JOBS/hello.py")
    until(hanging_on_6006)
    text = run("mpilaunch ps").succeeds().out
    assert re.search(r"orted -> (::ffff:)?127.0.0.1:6006, held by tensorboard", text) and "[hwloc-gl]" in text
    os.kill(job.pid, signal.SIGKILL)
    job.wait()
    assert [each["state"] for each in run("mpilaunch ps --json").json["jobs"]] == ["orphaned"]
