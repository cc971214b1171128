"""However a job ends, what it left goes, and nothing else does."""

import lzma
import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from harness import (
    MODES,
    MPIS,
    ONE,
    OPEN_MPIS,
    TWO,
    Job,
    add_interface,
    alive,
    becomes_clean,
    files,
    hanging_on_6006,
    kill,
    leftovers,
    named,
    run,
    shell,
    silent_listener,
    until,
    worlds,
    write,
)

ENDINGS = {
    "exit": lambda job, ranks: write("go", "exit"),
    "exception": lambda job, ranks: write("go", "raise"),
    "abort": lambda job, ranks: write("go", "abort"),
    "ctrl-c": lambda job, ranks: os.killpg(job.pid, signal.SIGINT),
    "term": lambda job, ranks: os.kill(job.pid, signal.SIGTERM),
    "kill rank": lambda job, ranks: os.kill(ranks[-1], signal.SIGKILL),
    "kill command": lambda job, ranks: command_of(job).kill(),
    "kill mpilaunch": lambda job, ranks: os.kill(job.pid, signal.SIGKILL),
    "kill group": lambda job, ranks: os.killpg(job.pid, signal.SIGKILL),
}


def command_of(job):
    top = psutil.Process(job.pid)
    return top if top.name() != "mpilaunch" else next(p for p in top.children() if not p.name().startswith("mpl-"))


@pytest.mark.sample(3)
@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
@pytest.mark.parametrize("ending", ["term", "ctrl-c"])
@pytest.mark.parametrize("size", [1, 2], ids=["singleton", "mpirun"])
def test_a_job_that_is_asked_to_end_has_the_status_that_it_has_bare(stack, ending, size):
    def status(wrapper):
        job = Job(f"{wrapper} {'mpirun -n 2' if size == 2 else ''} python $JOBS/hold.py go", stack)
        ENDINGS[ending](job, job.ranks(size))
        return job.wait().status

    # A launcher's status depends on the order in which it learns of its ranks' ends, so it may have several.
    wrapped, bare = status("mpilaunch"), set()
    until(lambda: bare.add(status("")) or wrapped in bare, lambda: (wrapped, bare))


@pytest.mark.sample(4)
@pytest.mark.slow
@MODES
@pytest.mark.parametrize("stack", MPIS)
@pytest.mark.parametrize("size", [1, 2], ids=["singleton", "mpirun"])
def test_nothing_is_left_and_the_neighbour_is_untouched(mode, stack, size):
    launcher = "mpirun -n 2" if size == 2 else ""
    neighbour = Job("mpirun -n 2 python $JOBS/hold.py later", stack)
    neighbour.ranks(2)
    before = leftovers()

    def extra():
        # While Open MPI runs, a launch may be about to use its empty shared directories.
        return [each for each in leftovers() if each not in before and not each.endswith((".head.0", "/jf.0"))]

    for name, end in ENDINGS.items():
        job = Job(f"mpilaunch {mode} --grace 1 {launcher} python $JOBS/hold.py go", stack)
        end(job, job.ranks(size))
        assert (job.wait().status == 0) == (name == "exit") or name in ("term", "ctrl-c"), (name, job)
        if mode or name in ("kill mpilaunch", "kill group"):
            until(lambda: not extra(), lambda: (name, extra()))  # noqa: B023
        assert extra() == [], name
        Path("go").unlink(missing_ok=True)
    assert set(before) <= set(leftovers())
    write("later", "exit")
    assert worlds(neighbour.quietly_succeeds()) == TWO


@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
def test_bare_jobs_do_leave_things(stack):
    job = Job("mpirun -n 2 python $JOBS/hold.py go", stack)
    job.ranks(2)
    job.process.kill()
    until(lambda: not named("hydra_pmi_proxy") and job.status is not None)
    assert [path for path in files() if path.startswith("/dev/shm/")]
    assert [path for path in files() if path.startswith("/tmp/")]


@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
def test_wrapped_ranks_clean_up_after_an_abort(stack):
    job = Job("mpirun -n 2 mpilaunch python $JOBS/hold.py go", stack)
    job.ranks(2)
    write("go", "abort")
    assert job.wait().status != 0
    becomes_clean()


@pytest.mark.slow
def test_a_healthy_open_mpi_5_singleton_leaks_only_bare():
    run("python $JOBS/hello.py", "ompi5").succeeds()
    assert {path.split(".")[0] for path in files()} == {"/dev/shm/sm_segment", "/tmp/ompi"}
    run("mpilaunch clean --older-than 0").succeeds()
    assert worlds(run("mpilaunch --fail-on-leak python $JOBS/hello.py", "ompi5").quietly_succeeds()) == ONE
    assert leftovers() == []


@pytest.mark.slow
@MODES
def test_a_hung_singletons_daemon_goes(mode):
    with silent_listener():
        job = Job(f"mpilaunch {mode} --verify never --set hwloc.exclude= --grace 0.2 python $JOBS/hello.py")
        until(hanging_on_6006)
        job.process.terminate()
        assert job.wait().status == -signal.SIGTERM
        becomes_clean()
    assert mode or re.search(r"ended orted \(pid \d+\): owner gone \[orphan-processes\]", job.err)


@pytest.mark.slow
@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_a_daemon_that_is_ending_its_spawned_ranks_is_no_leak(stack):
    add_interface()
    run("mpilaunch --fail-on-leak python $JOBS/spawn.py linger", stack, user="alice").quietly_succeeds()
    assert leftovers() == []


def test_a_daemon_that_is_exiting_is_waited_for():
    run("mpilaunch --fail-on-leak python $JOBS/dying.py orted sleep 0.5").quietly_succeeds()
    assert leftovers() == []


def test_the_orphans_of_one_that_dies_during_the_survey_are_found():
    """strace holds the watcher between its list of processes and its look at the parent's environment."""
    parent = "sleep 600 & echo parent $$; wait"
    command = f"sh -c '{parent}' & until [ -e go ]; do sleep 0.01; done"
    job = Job(["mpilaunch", "--exec", "--set", "cleanup.processes=all", "sh", "-c", command]).says("parent")
    pid, (watcher,) = int(job.out.split()[1]), named("mpl-watcher")
    hold = f"-e trace=openat -e inject=openat:signal=STOP:when=1 -P /proc/{pid}/status"
    tracer = Job(f"strace -p {watcher.pid} {hold}")
    until(lambda: "attached" in tracer.err, tracer)
    write("go", "")
    until(lambda: "stopped by SIGSTOP" in tracer.err, tracer)
    kill([psutil.Process(pid)])
    watcher.resume()
    becomes_clean()


def test_a_time_limit_ends_a_process_whose_first_thread_has_ended():
    line = "python $JOBS/dying.py solver; sleep 600"
    assert run(["mpilaunch", "--timeout", "1s", "--grace", "0.1", "sh", "-c", line]).status == 124
    assert leftovers() == []


def test_cleanup_all_spares_the_children_of_an_exiting_stranger():
    own = "sleep 600 & echo ready; until [ -e go ]; do sleep 0.01; done"
    job = Job(f"mpilaunch --exec --set cleanup.processes=all sh -c '{own}'").says("ready")
    run("python $JOBS/dying.py stranger sleep 601").succeeds()
    write("go", "")
    job.succeeds()
    until(lambda: len(named("sleep")) < 2)
    until(lambda: all("poll" in Path(f"/proc/{p.pid}/wchan").read_text() for p in named("mpl-watcher")))
    assert [process.cmdline()[1] for process in named("sleep")] == ["601"]
    kill(named("sleep"))
    becomes_clean()


def test_as_pid_1_nothing_is_left_to_the_watcher():
    """The kernel kills it, and all else in the namespace, when we exit."""
    first = "unshare --pid --fork --mount-proc mpilaunch --set tmpdir.mode=private"
    job = run(f"{first} sh -c 'touch $TMPDIR/staged; sleep 600 &'").succeeds()
    assert leftovers() == []
    assert "mpilaunch: ended " in job.err


@pytest.mark.slow
@MODES
@pytest.mark.parametrize("stack", MPIS)
def test_ranks_that_never_call_mpi_go_but_their_children_stay(mode, stack):
    rank = "nohup sleep 601 >/dev/null 2>&1 & setsid sleep 601 >/dev/null 2>&1 & exec sleep 600"
    job = Job(["mpilaunch", *mode.split(), "mpirun", "-n", "2", "sh", "-c", rank], stack)
    until(lambda: len(named("sleep")) == 6)
    kill([command_of(job), *named("hydra_pmi_proxy")])
    job.wait()
    until(lambda: len(named("sleep")) <= 4)
    until(lambda: all("poll" in Path(f"/proc/{p.pid}/wchan").read_text() for p in named("mpl-watcher")))
    assert [process.cmdline()[1] for process in named("sleep")] == ["601"] * 4
    kill(named("sleep"))
    becomes_clean()


@MODES
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_orphaned_workers_go_but_a_plain_fork_stays(mode, method):
    job = Job(f"mpilaunch {mode} python $JOBS/workers.py {method}").says("worker", 2).says("forked").says("parent")
    pids = {kind: list(map(int, re.findall(kind + r" (\d+)", job.out))) for kind in ("worker", "forked", "parent")}
    os.kill(pids["parent"][0], signal.SIGKILL)
    job.wait()
    until(lambda: not any(map(alive, pids["worker"])))
    assert alive(pids["forked"][0])
    assert mode or all(f"(pid {pid})" in job.err for pid in pids["worker"])


@MODES
def test_nohup_children_live_on_with_their_directories(mode):
    child = "until [ -e go ]; do sleep 0.02; done; cat $TMPDIR/staged >result"
    write("job.sh", f"#!/bin/sh\necho data >$TMPDIR/staged\nnohup sh -c '{child}' >/dev/null 2>&1 &")
    run(f"mpilaunch {mode} --set tmpdir.mode=private --set tmpdir.keep=never ./job.sh").quietly_succeeds()
    run("mpilaunch clean --older-than 0").succeeds()
    write("go", "")
    becomes_clean()
    assert Path("result").read_text() == "data\n"


@pytest.mark.slow
@MODES
@pytest.mark.parametrize("stack", MPIS)
def test_a_sweep_of_background_mpi_jobs_survives(mode, stack):
    lines = "nohup mpirun -n 2 python $JOBS/hold.py go 2>&1 &\nnohup python $JOBS/hold.py go 2>&1 &"
    write("sweep.sh", f"#!/bin/sh\n{lines}\nuntil [ -e started ]; do sleep 0.02; done")
    job = Job(f"mpilaunch {mode} ./sweep.sh", stack).says("ready", 3)
    write("started", "")
    job.quietly_succeeds()
    run("mpilaunch clean --older-than 0").succeeds()
    write("go", "exit")
    becomes_clean()
    assert worlds(job) == sorted(ONE + TWO)
    assert len(job.out.splitlines()) == 6


@MODES
@pytest.mark.parametrize("script", ["exec > >(sleep 0.3; xz >out.xz); exec {} seq 99999", "{} ./job.sh"])
def test_output_filters_finish(mode, script):
    write("job.sh", "#!/bin/bash\nexec > >(sleep 0.3; xz >out.xz); seq 99999")
    options = "--set cleanup.processes=all" if script.startswith("exec") else ""
    shell(script.format(f"mpilaunch {mode} {options}")).quietly_succeeds()
    becomes_clean()
    assert lzma.decompress(Path("out.xz").read_bytes()).endswith(b"\n99999\n")


@MODES
def test_cleanup_all_ends_the_whole_tree_but_no_earlier_child(mode):
    earlier = "sleep 601 & (sleep 601 & until [ -e running ]; do sleep 0.01; done; rm running) &"
    own = "setsid sleep 600 & touch running; while [ -e running ]; do sleep 0.01; done"
    job = shell(f"{earlier} exec mpilaunch {mode} --set cleanup.processes=all sh -c '{own}'").succeeds()
    until(lambda: not files() and not named("mpl-watcher"))
    assert [process.cmdline()[1] for process in named("sleep")] == ["601", "601"], job


def test_a_time_limit_ends_the_whole_tree_with_term_then_kill():
    script = "(trap '' TERM; exec setsid sleep 600) & trap 'echo term; exit' TERM; while :; do sleep 0.05; done"
    job = run(["mpilaunch", "--timeout", "2s", "--grace", "2s", "sh", "-c", script])
    assert (job.status, job.out, leftovers()) == (124, "term\n", [])
    assert "time limit of 2s" in job.err
    run("mpilaunch --timeout 1h true").quietly_succeeds()


def test_fail_on_leak():
    leak = "sh -c 'head -c 64 /dev/zero >/dev/shm/nccl-abc123; exit {}'"
    run("mpilaunch " + leak.format(0)).quietly_succeeds()
    job = run("mpilaunch --fail-on-leak " + leak.format(0))
    assert job.status == 125 and "/dev/shm/nccl-abc123" in job.err
    assert run("mpilaunch --fail-on-leak " + leak.format(3)).status == 3
    assert leftovers() == []


@MODES
def test_only_segments_that_are_provably_the_jobs_own_go(mode):
    old = write("/dev/shm/nccl-bE4f0R", "x")
    os.utime(old, (1, 1))
    ours, theirs = "torch_$$_1_0 nccl-dU3r1G", f"psm_0123abcd unknown torch_{os.getpid()}_1_0"
    script = f"cd /dev/shm; for name in {ours} {theirs}; do head -c 64 /dev/zero >$name; done"
    run(f"mpilaunch {mode} sh -c '{script}'").quietly_succeeds()
    until(lambda: not named("mpl-watcher"))
    assert sorted(os.listdir("/dev/shm")) == sorted([old.name, *theirs.split()])


def test_the_watcher_works_without_pidfds():
    without = "strace -f -o /dev/null -e trace=pidfd_open -e inject=pidfd_open:error=ENOSYS"
    job = Job(f"{without} mpilaunch python $JOBS/workers.py spawn").says("worker", 2).says("forked")
    os.kill(int(re.search(r"forked (\d+)", job.out)[1]), signal.SIGKILL)
    named("mpilaunch")[0].kill()
    becomes_clean()
