"""`clean` against planted traps. The leftovers here are made up, with the names that real ones have."""

import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness import (
    Job,
    alive,
    clean,
    files,
    hanging_on_6006,
    kill,
    leftovers,
    named,
    run,
    shell,
    silent_listener,
    until,
    write,
)
from mpilaunch.clean import remove, walk
from mpilaunch.system import processes
from sandbox import USERS, mount

DEAD = 4000000
ALL = "--older-than 0 --all-users"


def own(user, *paths):
    subprocess.run(["chown", "-hR", f"{USERS[user]}:{USERS[user]}", *paths], check=True)


def session(user="alice"):
    path = Path(f"/tmp/ompi.head.{USERS[user]}/pid.{DEAD}")
    write(path / "hwloc.sm", "topology")
    own(user, path.parent)
    return path


def segment(name, user="root", age=3600, data="data"):
    path = write(f"/dev/shm/{name}", data, 0o600)
    os.utime(path, (time.time() - age,) * 2)
    if user != "root":
        own(user, path)
    return path


def precious():
    path = write("/mnt/work/precious/data", "data", 0o666)
    own("alice", path.parent)
    return path


def verdicts(items):
    return {os.path.basename(item["name"]): item["verdict"] for item in items}


def dead_job(user="root"):
    """A real record and real directories, with everything killed."""
    job = Job("mpilaunch --set tmpdir.mode=private --set tmpdir.keep=never sleep 600", user=user)
    until(lambda: named("sleep"))
    job.kill_tree()
    return next(Path(path) for path in files() if path.endswith(".job"))


def rewrite(record, **fields):
    lines = [json.loads(line) for line in record.read_text().splitlines()]
    record.write_text("".join(json.dumps(line | fields) + "\n" for line in lines))


def test_each_kind_of_segment():
    removable = [
        *("vader_segment.head.0.1a0001.0", "sm_segment.head.0.1a0001.1", "osc_rdma.head.1a0001.3.77", "nccl-aB3dE9"),
        *("mpich_shm_1f_0", "mpich_shar_tmpAb12Cd", "Intel_MPI_Ab12Cd", "ucx_shm_posix_1f2e", "psm2_shm.0abc1"),
        *("psm3_shm.0.ab.1", f"torch_{DEAD}_77_0", f"sem.loky-{DEAD}-x", f"__KMP_REGISTERED_LIB_{DEAD}_0"),
    ]
    kept = ["psm_0a1b2c3d", "sem.mp-abc", f"torch_{os.getpid()}_77_0", "nccl-opened"]
    for name in (*removable, *kept, "results.npy", "psm2_hfi_affinity_shm.1"):
        segment(name)
    segment(f"torch_{DEAD}_78_0", age=0)
    write("/dev/shm/nccl-empty0", "")
    folder = write(f"/dev/shm/joblib_memmapping_folder_{DEAD}_ab/array.pkl", "x").parent
    os.utime(folder, (1, 1))
    with open("/dev/shm/nccl-opened"):
        found = verdicts(clean())
    kept += [f"torch_{DEAD}_78_0", "nccl-empty0"]
    assert found == dict.fromkeys([*removable, folder.name], "removed") | dict.fromkeys(kept, "kept")
    assert set(os.listdir("/dev/shm")) == {*kept, "results.npy", "psm2_hfi_affinity_shm.1"}


def test_a_profile_adds_patterns_but_cannot_lift_a_never():
    for name in ("mylib.1", f"theirs_12_{DEAD}_x", "theirs_12_1_x", "psm_0a1b2c3d"):
        segment(name)
    write("p.yaml", "cleanup:\n  held_segments: [mylib.*, psm_*]\n  owned_segments: ['theirs_12_{pid}_*']")
    clean("-p p.yaml")
    assert sorted(os.listdir("/dev/shm")) == ["psm_0a1b2c3d", "theirs_12_1_x"]


def test_lookalikes_of_session_directories_stay():
    write(f"/tmp/ompi.{DEAD}/README", "my checkout")
    write(f"/tmp/ompi.other.0/pid.{DEAD}/hwloc.sm", "another host's")
    write(f"/tmp/ompi.head.0/pid.{DEAD}/0/output-mpirun.txt", "debug log")
    write(f"/tmp/ompi.head.0/notes/{DEAD}", "text")
    before = files()
    assert set(verdicts(clean()).values()) == {"kept"}
    assert files() == before


@pytest.mark.slow
def test_other_users_things_need_all_users():
    with silent_listener():
        daemons = {}
        dead_job("bob")
        for user in USERS:
            job = Job("python $JOBS/hello.py", user=user)
            (daemons[user],) = until(lambda: hanging_on_6006() - set(daemons.values()))
            kill([psutil.Process(job.pid)])
            session(user), segment(f"nccl-aB{USERS[user] % 10}dE9", user)
        before = leftovers()
        assert clean() == [] and leftovers() == before
        refused = run("mpilaunch clean --all-users", user="alice")
        assert refused.status == 2 and "for root" in refused.err
        assert {item["uid"] for item in clean(user="alice")} == {USERS["alice"]}
        assert (alive(daemons["alice"]), alive(daemons["bob"])) == (False, True)
        assert [path for path in before if "aB2dE9" in path or "2002" in path] == files()
        assert {item["uid"] for item in clean(ALL)} == {USERS["bob"]}
        assert leftovers() == []


@pytest.mark.parametrize(("user", "options"), [("alice", "--older-than 0"), ("root", ALL)])
def test_links_and_fifos_lead_nowhere(user, options):
    target, tree = precious(), session()
    (tree / "to-directory").symlink_to(target.parent)
    (tree / "to-file").symlink_to(target)
    os.link(write("/tmp/roots", "data"), tree / "hard")
    os.mkfifo(tree / "contact.txt")
    (tree.parent / f"pid.{DEAD + 1}").symlink_to(target.parent)
    Path(f"/tmp/ompi.{DEAD}").symlink_to(target.parent)
    Path("/dev/shm/nccl-symlnk").symlink_to(target)
    Path(f"/dev/shm/joblib_memmapping_folder_{DEAD}_a").symlink_to(target.parent)
    os.link(segment("mine", "alice"), "/dev/shm/nccl-hardln")
    os.mkfifo("/dev/shm/nccl-afifo0")
    own(
        "alice", tree / "contact.txt", tree.parent / f"pid.{DEAD + 1}", f"/tmp/ompi.{DEAD}", *Path("/dev/shm").iterdir()
    )
    found = verdicts(clean(options, user=user))
    assert [name for name, verdict in found.items() if verdict == "removed"] == [tree.name]
    assert not tree.exists()
    assert [Path(path).read_text() for path in (target, "/tmp/roots", "/dev/shm/mine")] == ["data"] * 3


@pytest.mark.parametrize("where", ["inside", "top"])
def test_a_bind_mount_is_not_crossed(where):
    """It is from the same file system, so that st_dev cannot tell."""
    target, tree = write("/tmp/precious/data", "data"), session()
    own("alice", target.parent)
    point = tree / "0" if where == "inside" else tree
    point.mkdir(exist_ok=True)
    mount("--bind", target.parent, point)
    assert [item["reason"] for item in clean(ALL)] == ["something is mounted there"]
    assert target.exists()


def test_a_bind_mount_in_a_jobs_own_directory_is_not_crossed():
    target = write("/tmp/precious/data", "data")
    run("mpilaunch --set tmpdir.mode=private sh -c 'mkdir $TMPDIR/m; mount --bind /tmp/precious $TMPDIR/m'").succeeds()
    clean()
    assert target.exists()


@pytest.mark.parametrize("trick", ["swap", "move"])
def test_a_directory_changed_in_mid_walk(trick):
    target, tree = precious(), session()
    for name in "ab":
        write(tree / name / "data", "junk")
    visited = []
    with walk.parent_of(str(tree), tree.lstat()) as (parent, top), pytest.MonkeyPatch.context() as patch:
        lstat = os.lstat

        def meddle(name, dir_fd):
            found = lstat(name, dir_fd=dir_fd)
            if trick == "swap" and name in "ab":  # between the look at a directory and the step into it
                (tree / name).rename(f"/tmp/old-{name}")
                (tree / name).symlink_to(target.parent)
            if trick == "move" and name == "data":  # so that ".." is no longer the way back
                Path(os.readlink(f"/proc/self/fd/{dir_fd}")).rename("/tmp/moved")
            return found

        status = tree.lstat()
        patch.setattr(os, "lstat", meddle)
        with pytest.raises(OSError, match=r"replaced meanwhile|Not a directory"):
            for fd, _, _ in walk.below(parent, top, status, float("inf")):
                visited.append(os.readlink(f"/proc/self/fd/{fd}"))
    assert set(visited) <= {str(tree), "/tmp/moved"}


def test_a_racing_swapper_never_wins():
    target, tree = precious(), session()
    swapper = f"""
import os
while True:
    try:
        os.makedirs("{tree}/d/e", exist_ok=True); open("{tree}/hwloc.sm", "w").write("x")
        os.rename("{tree}/d", "{tree}/away"); os.symlink("{target.parent}", "{tree}/d")
        os.unlink("{tree}/d"); os.rename("{tree}/away", "{tree}/d")
    except OSError:
        os.system("rm -rf {tree}")
"""
    Job(["python", "-c", swapper], user="alice")
    for _ in range(15):
        clean(ALL)
    assert target.read_text() == "data"


def test_deep_and_read_only_trees():
    tree = session()
    fd = os.open(tree, os.O_RDONLY)
    for _ in range(3000):
        os.mkdir("d", dir_fd=fd)
        fd, above = os.open("d", os.O_RDONLY, dir_fd=fd), fd
        os.close(above)
    os.close(fd)
    write(tree / "locked/inner/file", "x", 0o400)
    own("alice", tree)
    for path in (tree / "locked/inner", tree / "locked", tree):
        path.chmod(0o500)
    shell("ulimit -n 64; mpilaunch clean --older-than 0", user="alice").quietly_succeeds()
    closed = "mkdir -p $TMPDIR/a/b; chmod 0 $TMPDIR/a/b $TMPDIR/a"
    run(f"mpilaunch --set tmpdir.mode=private sh -c '{closed}'", user="alice").quietly_succeeds()
    assert files() == []


def test_control_characters_are_escaped():
    segment("psm2_shm.\x1b[2J\r\udcff", data="\0" * 4096)
    out = run("mpilaunch clean").quietly_succeeds().out
    assert r"psm2_shm.\x1b[2J\r\xff" in out and "\x1b" not in out
    assert out.splitlines()[-1] == "Removed 1 (4 KiB), kept 0."


@pytest.mark.slow
def test_with_hidepid():
    mount("-o", "remount,hidepid=2", "/proc")
    live = Job("mpilaunch mpirun -n 2 python $JOBS/hold.py go", user="alice")
    live.ranks(2)
    before = leftovers()
    dead = Job("mpilaunch mpirun -n 1 sleep 600", user="alice")
    until(lambda: named("sleep"))
    kill([psutil.Process(dead.pid), *psutil.Process(dead.pid).children()])
    session()
    clean(user="alice")
    assert [each for each in leftovers() if each != "/tmp/ompi.head.2001"] == before
    assert len(run("mpilaunch ps --json", user="alice").json["jobs"]) == 1
    write("go", "exit")
    live.quietly_succeeds()


def test_a_reused_pid_is_never_signalled():
    record = dead_job()
    pid = json.loads(record.read_text().splitlines()[1])["pid"]

    def with_that_pid():
        """The number is not free while a zombie still has it as its group's or its session's."""
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))
        started = Job("sleep 601")
        return started if started.pid == pid else started.kill_tree()

    innocent = until(with_that_pid)
    remove.send(pid, processes.read(pid).start - 1, 9)
    clean()
    assert files() == [] and innocent.status is None


@pytest.mark.parametrize("damage", ["half", "garbage", "newer", "host", "types"])
def test_a_record_that_proves_nothing_removes_nothing(damage):
    record = dead_job()
    if damage in ("half", "garbage"):
        record.write_bytes(record.read_bytes()[:200] if damage == "half" else b"\xff[" * 9999)
    else:
        fields = {"newer": {"version": 2}, "host": {"boot": "x", "hostname": "n9"}, "types": {"directories": [1]}}
        rewrite(record, **fields[damage])
    before = files()
    run("mpilaunch true").quietly_succeeds()
    assert verdicts(clean()) == {record.name: "kept"}
    run("mpilaunch ps").quietly_succeeds()
    assert files() == before


def test_a_record_from_an_earlier_boot_ends_no_process():
    record = dead_job()
    rewrite(record, boot="earlier", processes="all")
    shell("sleep 601 &", env={"MPILAUNCH_JOB": record.stem}).succeeds()
    (marked,) = until(lambda: named("sleep"))
    clean()
    assert alive(marked.pid)
    kill([marked])
    clean()
    assert files() == []


def test_root_distrusts_a_record():
    target, record = precious(), dead_job("alice")
    bobs = Path(f"/tmp/mpilaunch-2002/{record.stem}.tmp")
    write(bobs / "data", "data")
    own("bob", bobs.parent)
    shell("sleep 601 &", env={"MPILAUNCH_JOB": record.stem}).succeeds()
    (roots,) = until(lambda: named("sleep"))
    link = record.with_suffix(".link")
    link.symlink_to(target.parent)
    own("alice", link)
    paths = [str(target.parent), str(bobs), str(link), f"{record.parent}/../../etc"]
    rewrite(record, directories=paths, processes="all", tmpdir="/etc")
    clean(ALL)
    assert target.exists() and (bobs / "data").exists() and alive(roots.pid) and not link.is_symlink()


def test_a_job_that_inherited_the_marker_keeps_the_directories_and_its_life():
    """As a job submitted from inside the first one would, where it lands on the same node."""
    first = Job("mpilaunch -p ci sh -c 'env -0; echo listed; until [ -e go ]; do sleep 0.02; done'").says("listed")
    inherited = dict(entry.split("=", 1) for entry in first.out.split("\0")[:-1])
    started = shell("sleep 601 & echo $!", env={**inherited, "SLURM_JOB_ID": "2"}).succeeds()
    second = psutil.Process(int(started.out))
    until(lambda: second.name() == "sleep")
    write("go", "")
    first.quietly_succeeds()
    clean()
    assert alive(second.pid) and os.path.isdir(inherited["TMPDIR"])
    kill([second])
    until(lambda: not leftovers())


def test_a_bound_socket_keeps_a_dead_jobs_directory():
    path = dead_job().with_suffix(".tmp") / "agent"
    with socket.socket(socket.AF_UNIX) as server:
        server.bind(str(path))
        clean()
        assert path.exists()
    clean()
    assert files() == []


def test_a_directory_that_open_mpi_made_again_goes_with_clean():
    running = Job([sys.executable, "-c", "import time; time.sleep(600)"], env={"MPILAUNCH_JOB": "b" * 12})
    for name in "ab":
        os.makedirs(f"/tmp/mpilaunch-0/{name * 12}.session/ompi.head.0")
    assert verdicts(clean()) == {"a" * 12 + ".session": "removed", "b" * 12 + ".session": "kept"}
    assert running.status is None
