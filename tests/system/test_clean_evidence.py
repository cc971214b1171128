"""Evidence that misleads: names that people choose, times that were set, hidden processes and torn records."""

import io
import os
import tarfile
import time
from pathlib import Path

import psutil
import pytest

from harness import (
    MODES,
    ONE,
    OPEN_MPIS,
    Job,
    alive,
    becomes_clean,
    clean,
    files,
    kill,
    leftovers,
    named,
    run,
    shell,
    until,
    worlds,
    write,
)
from sandbox import USERS, mount

HOLD = "python $JOBS/hold.py go"
PRIVATE = "mpilaunch --set tmpdir.mode=private"
OTHER_GROUP = f"setpriv --reuid {USERS['alice']} --regid {USERS['bob']} --clear-groups"
CHOSEN_NAMES = (
    *("nccl-output", "nccl-config", "nccl-run001", "nccl-8xH100", "nccl-241226", "nccl-my_log", "nccl-shm-notes"),
    *("12:30:45", "12:00:45", "12:0:5", "2024:12:26", "Intel_MPI_result", "psm2_shm.notes", "psm3_shm.0"),
    *("open_mpi.2024", "torch_2024_12_26", "torch_20241226_123045", "ucx_shm_posix_bad", "osc_sm.head.1a0001.3.bak"),
)


def plant(name, data, mode):
    path = Path("/dev/shm", name)
    path.write_bytes(data)
    path.chmod(mode)
    return path


def set_times(seconds):
    for path in files():
        os.utime(path, (time.time() + seconds,) * 2, follow_symlinks=False)


def archive():
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("results"))
    return buffer.getvalue()


@MODES
@pytest.mark.parametrize("umask", ["022", "077"])
def test_a_jobs_own_files_stay_whatever_their_names(mode, umask):
    script = f"umask {umask}; cd /dev/shm; for name in {' '.join(CHOSEN_NAMES)}; do echo data >$name; done"
    segment = "umask 077; head -c 4100 /dev/zero >nccl-qwerty"
    run(f"mpilaunch {mode} sh -c '{script}; {segment}'").quietly_succeeds()
    until(lambda: not named("mpl-watcher"))
    assert sorted(os.listdir("/dev/shm")) == sorted(CHOSEN_NAMES)
    set_times(-3600)
    assert {item["verdict"] for item in clean()} == {"kept"}
    assert sorted(os.listdir("/dev/shm")) == sorted(CHOSEN_NAMES)


def test_binary_files_and_directories_with_such_names_stay():
    plant("nccl-buffer", bytes(2**16), 0o644)
    plant("nccl-backup", archive(), 0o600)
    plant("nccl-random", os.urandom(2**16), 0o600)
    write("/dev/shm/torch_4000000_77_0/weights", "data")
    write("/dev/shm/joblib_memmapping_folder_4000000_saved/array", "data")
    set_times(-3600)
    before = files()
    assert {item["verdict"] for item in clean()} == {"kept"}
    assert files() == before


def test_text_stays_even_under_a_name_that_looks_generated():
    names = ("nccl-dec024", "nccl-Run1v2", "open_mpi.0412", "torch_2024_1700000000", "mpich_shar_tmpbackup")
    run(f"mpilaunch sh -c 'cd /dev/shm; for name in {' '.join(names)}; do echo data >$name; done'").quietly_succeeds()
    write("/tmp/hydra_hwloc_xmlfile_backup", "notes\n")
    set_times(-3600)
    before = files()
    assert len(before) == len(names) + 1
    write("/tmp/hydra_hwloc_xmlfile_aB3dE9", '<?xml version="1.0"?>\n<topology/>\n')
    clean()
    assert files() == before


def test_a_persons_directory_is_no_session_directory():
    write("/tmp/pmix-4200/include/pmix.h", "/* a source tree */\n")
    write("/tmp/ompi.417/contact.txt", "Alice\nRoom 12\n")
    before = files()
    write("/tmp/ompi.4000000/pmix.head.tool.4000000", "uri\n")
    write("/tmp/ompi.4000001/contact.txt", "uri\n4000001\n")
    clean()
    assert files() == before


def test_a_session_directory_stays_while_a_process_works_in_it():
    os.mkdir("/tmp/ompi.4000000")
    job = Job("sleep 600", cwd="/tmp/ompi.4000000")
    clean()
    assert files() == ["/tmp/ompi.4000000"]
    job.kill_tree()
    clean()
    assert files() == []


def test_a_file_that_is_made_like_a_segment_goes_under_any_of_those_names():
    older_nccl = ("nccl-shm-send-8a4f0c1d22e3b7a9-0-1-2", "nccl-shm-recv-8a4f0c1d22e3b7a9-0-1")
    names = [name for name in CHOSEN_NAMES if not name.startswith("torch")]
    for name in (*names, *older_nccl):
        plant(name, bytes(4096) + b"\1\0\0\0", 0o600)
    with plant("nccl-shm-recv-77aa-0-1-2", bytes(4096), 0o600).open():
        clean()
    assert os.listdir("/dev/shm") == ["nccl-shm-recv-77aa-0-1-2"]


@pytest.mark.slow
@pytest.mark.parametrize("stack", OPEN_MPIS)
@pytest.mark.parametrize("seconds", [-3600, 3600])
def test_no_file_time_makes_a_live_singletons_directory_look_dead(stack, seconds):
    job = Job(HOLD, stack)
    job.ranks(1)
    set_times(seconds)
    before = files()
    assert [path for path in before if "/jf." in path]
    clean()
    run("unshare --pid --fork --mount-proc mpilaunch clean --older-than 0").quietly_succeeds()
    assert files() == before
    write("go", "exit")
    assert worlds(job.quietly_succeeds()) == ONE


@pytest.mark.slow
@pytest.mark.parametrize("hidepid", [0, 2])
def test_a_live_singleton_of_another_group_keeps_its_directory(hidepid):
    mount("-o", f"remount,hidepid={hidepid}", "/proc")
    job = Job(f"{OTHER_GROUP} {HOLD}", "ompi5", env={"HOME": "/mnt/home/alice"})
    (pid,) = job.ranks(1)
    assert run(f"cat /proc/{pid}/maps", user="alice").status != 0
    shell(f"head -c 1024 /dev/zero >/dev/shm/__KMP_REGISTERED_LIB_{pid}_2001", user="alice").succeeds()
    set_times(-3600)
    before = files()
    clean(user="alice")
    assert files() == before
    write("go", "exit")
    assert worlds(job.quietly_succeeds()) == ONE


@MODES
def test_ps_under_hidepid_and_a_job_of_another_group(mode):
    def states():
        return [job["state"] for job in run("mpilaunch ps --json", user="alice").quietly_succeeds().json["jobs"]]

    mount("-o", "remount,hidepid=2", "/proc")
    script = "sleep 600 & echo ready; until [ -e go ]; do sleep 0.02; done"
    job = Job(f"{OTHER_GROUP} {PRIVATE} {mode} sh -c '{script}'", env={"HOME": "/mnt/home/alice"}).says("ready")
    assert run(f"test -e /proc/{job.pid}", user="alice").status != 0
    assert states() == ["live"]
    write("go", "")
    job.succeeds()
    until(lambda: states() == ["lingering"], states)
    kill(named("mpl-watcher", "sleep"))
    assert states() == ["orphaned"]


def test_a_hidden_job_keeps_its_directories_without_its_watcher():
    mount("-o", "remount,hidepid=2", "/proc")
    Job(f"{OTHER_GROUP} {PRIVATE} --exec sh -c 'echo ready; exec sleep 600'", env={"HOME": "/"}).says("ready")
    kill(named("mpl-watcher"))
    before = files()
    clean(user="alice")
    assert files() == before


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_healthy_pool_is_no_leak(method):
    write("slow_exit.py", "import atexit, time\natexit.register(time.sleep, 0.5)\n")
    line = f"python $JOBS/healthy_pool.py {method}"
    assert run(line).quietly_succeeds().out == "42\n"
    becomes_clean()
    assert run(f"mpilaunch --fail-on-leak {line}").quietly_succeeds().out == "42\n"
    becomes_clean()


@pytest.mark.slow
@pytest.mark.parametrize("status", [0, 1])
def test_many_ranks_that_fill_the_disk(status):
    mount("-o", "remount,size=64m", "/tmp")
    wait = "touch started.$PMI_RANK; until [ -e full ]; do sleep 0.05; done"
    fill = "until [ $(ls started.* | wc -l) = 14 ]; do sleep 0.05; done; cat /dev/zero >/tmp/big 2>fault; touch full"
    write("job.sh", f'#!/bin/sh\ntouch $TMPDIR/data\n[ "$PMI_RANK" != 0 ] || ({fill}) &\n{wait}; exit {status}\n')
    # With --timeout each rank has a parent, which explains a failure.
    job = run(f"mpiexec -disable-auto-cleanup -n 14 {PRIVATE} --timeout 1h ./job.sh", "mpich")
    assert "No space left" in Path("fault").read_text()
    assert job.err.count("[tmpdir-unusable]") == status, job
    until(lambda: not named("mpl-watcher"))
    assert any(path.endswith(".tmp/data") for path in files()) == bool(status)
    clean()
    assert leftovers() == ["/tmp/big"]


def dead_job():
    job = Job(f"{PRIVATE} sh -c 'echo data >$TMPDIR/data; echo ready; exec sleep 600'").says("ready")
    job.kill_tree()
    return next(Path(path) for path in files() if path.endswith(".job"))


@pytest.mark.parametrize("tail", ["{", '{"version": 1, "event": "en', '{"vers{"version": 1, "eve', "\0" * 50])
def test_a_torn_line_does_not_matter(tail):
    record = dead_job()
    record.write_text(record.read_text() + tail)
    assert "kept because its job failed" in {item["reason"] for item in clean("")}
    clean()
    assert files() == []


def test_a_line_that_follows_a_torn_one_counts():
    job = Job(f"{PRIVATE} sh -c 'touch $TMPDIR/data; echo ready; until [ -e go ]; do sleep 0.02; done'").says("ready")
    with open(next(path for path in files() if path.endswith(".job")), "a") as record:
        record.write('{"version": 1, "event": "launch", "hostn')
    write("go", "")
    job.quietly_succeeds()
    assert leftovers() == []


def test_a_damaged_record_is_discarded_on_request_unless_its_job_lives():
    dead = dead_job()
    dead.write_text("garbage\n")
    live = [Job(f"{PRIVATE} {mode} sh -c 'echo $TMPDIR; exec sleep 600'").says(".tmp") for mode in ("", "--exec")]
    kill([each for each in named("mpl-watcher") if each.parent() != psutil.Process(live[0].pid)])
    for job in live:
        Path(job.out.strip()).with_suffix(".job").write_text("garbage\n")
    before = files()
    assert "--discard-damaged" in run("mpilaunch clean --older-than 0").succeeds().out
    clean("--discard-damaged --dry-run")
    assert files() == before
    clean("--discard-damaged")
    assert files() == [path for path in before if dead.stem not in path]
    assert all(alive(job.pid) for job in live)


@pytest.mark.slow
def test_a_failed_jobs_tmpdir_without_files_is_not_kept():
    failing = "python -c 'from mpi4py import MPI; raise SystemExit(3)'"
    os.mkdir("bare")
    assert run(failing, "ompi5", env={"TMPDIR": os.path.abspath("bare")}).status == 3
    assert os.listdir("bare")
    clean()
    job = run(f"{PRIVATE} {failing}", "ompi5")
    assert (job.status, job.err, leftovers()) == (3, "", [])
    job = run(f"{PRIVATE} sh -c 'mkdir -p $TMPDIR/a/b; touch $TMPDIR/a/b/saved; exit 3'")
    assert "kept because its job failed" in job.err
