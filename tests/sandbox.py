"""A throw-away machine for each test: its own processes, mounts, network, /tmp and /dev/shm.

Whatever a test starts dies with it, and nothing that it kills or deletes is the real machine's.
"""

import ctypes
import errno
import os
import shutil
import signal
import struct
import subprocess
import sys
import traceback
from pathlib import Path

STACKS = Path(os.environ.get("MPILAUNCH_TEST_STACKS", "/opt/mpilaunch-tests"))
# The prefix of another Slurm than the system's, if the tests are to use one.
OTHER_SLURM = os.environ.get("MPILAUNCH_TEST_SLURM")
IS_OLD_KERNEL = bool(os.environ.get("MPILAUNCH_TEST_OLD_KERNEL"))
# Every wait may take so many times as long, as on an emulated machine.
SLOWDOWN = int(os.environ.get("MPILAUNCH_TEST_SLOWDOWN", "1"))
REPOSITORY = Path(__file__).parent.parent
JOBS = Path("/mnt/jobs")
WORK = Path("/mnt/work")
USERS = {"alice": 2001, "bob": 2002}
_SYSTEM_IDS = {*range(1000), 65534}  # the last is nobody
_NAMESPACES = 0x00020000 | 0x04000000 | 0x08000000 | 0x20000000 | 0x40000000  # mount, UTS, IPC, PID, net
_libc = ctypes.CDLL(None, use_errno=True)


def call(function, seconds=300 * SLOWDOWN):
    """Run function inside a new machine. Return the text of its failure, if it fails."""
    reader, writer = os.pipe()
    sys.stdout.flush()
    outside = _fork(writer, lambda: _enter(writer, function, seconds))
    os.close(writer)
    with os.fdopen(reader, errors="replace") as pipe:
        failure = pipe.read()
    status = os.waitpid(outside, 0)[1]
    return failure or (f"the sandbox ended with wait status {status}" if status else None)


def _fork(writer, work):
    pid = os.fork()
    if pid:
        return pid
    status = 1
    try:
        _libc.prctl(1, signal.SIGKILL)  # die with the parent
        status = work() or 0
    except BaseException:
        os.write(writer, traceback.format_exc().encode(errors="replace"))
    finally:
        sys.stdout.flush()
        os._exit(status)


def _enter(writer, function, seconds):
    if _libc.unshare(_NAMESPACES):
        raise OSError(ctypes.get_errno(), "cannot make namespaces; run the tests as root")
    return bool(os.waitpid(_fork(writer, lambda: _init(writer, function, seconds)), 0)[1])


def _init(writer, function, seconds):
    def out_of_time(*_):
        raise TimeoutError(f"over {seconds} s:\n" + subprocess.getoutput("ps -eo pid,ppid,stat,wchan,args"))

    os.setsid()
    _furnish()
    if IS_OLD_KERNEL:
        forget_exit_statuses()
    # A process with the name of pid 1 passes for its worker in a container, and not for an orphan.
    # That is right for the test's own process, and would be wrong for a job's Python.
    Path("/proc/self/comm").write_text("sandbox")
    test = _fork(writer, function)
    signal.signal(signal.SIGALRM, out_of_time)
    signal.alarm(seconds)
    while (ended := os.wait())[0] != test:
        pass
    return bool(ended[1])


def mount(*arguments):
    subprocess.run(["mount", "--no-mtab", *map(str, arguments)], check=True)


def tmpfs(path, options=""):
    Path(path).mkdir(parents=True, exist_ok=True)
    mount("-t", "tmpfs", "-o", f"mode=1777,{options}", "tmpfs", path)


def _furnish():
    mount("--make-rprivate", "/")
    mount("-t", "proc", "proc", "/proc")
    os.umask(0o022)
    os.chdir(REPOSITORY)  # it may be under a directory that is about to be hidden
    for path in ("/mnt", "/tmp", "/var/tmp", "/dev/shm", "/run"):
        tmpfs(path)
    shutil.copytree("tests/jobs", JOBS)
    for name in ("examples", "configs"):
        shutil.copytree(name, f"/mnt/{name}")
    subprocess.run(["chmod", "-R", "a+rX", JOBS], check=True)
    WORK.mkdir()
    WORK.chmod(0o1777)
    os.chdir(WORK)
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    _libc.sethostname(b"head", 4)
    replace("/etc/hosts", "127.0.0.1 localhost head\n")
    replace_accounts()
    for name, uid in {"root": 0, **USERS}.items():
        Path(f"/mnt/home/{name}").mkdir(parents=True)
        os.chown(f"/mnt/home/{name}", uid, uid)
    # pytest may itself have been started in the background, with these ignored.
    for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU):
        signal.signal(number, signal.SIG_DFL)


def forget_exit_statuses():
    """Be like Linux before 6.15, where only a parent learns how a process has ended: PIDFD_GET_INFO fails."""
    load, jump_if_equal, give = 0x20, 0x15, 0x06
    ioctl = {"x86_64": 16, "aarch64": 29}[os.uname().machine]
    program = (
        (load, 0, 0, 0),  # the system call's number
        (jump_if_equal, 0, 3, ioctl),
        (load, 0, 0, 24),  # its second argument
        (jump_if_equal, 0, 1, 0xC040FF0B),
        (give, 0, 0, 0x00050000 | errno.ENOTTY),
        (give, 0, 0, 0x7FFF0000),  # allow it
    )
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *instruction) for instruction in program))
    if _libc.prctl(22, 2, struct.pack("HP", len(program), ctypes.addressof(code))):  # PR_SET_SECCOMP, with a filter
        raise OSError(ctypes.get_errno(), "cannot install a seccomp filter")


def replace_accounts():
    """Keep the system's own accounts, which sshd and man need, and put USERS in place of everybody else."""
    users = _system_entries("/etc/passwd")
    # ssh takes the home directory from here, and would write to the real one.
    next(fields for fields in users if fields[0] == "root")[5] = "/mnt/home/root"
    # A group's members are left out, or the real machine's alice would lend her groups to ours.
    groups = [[*fields[:3], ""] for fields in _system_entries("/etc/group")]
    for name, uid in USERS.items():
        users.append([name, "x", str(uid), str(uid), "", f"/mnt/home/{name}", "/bin/bash"])
        groups.append([name, "x", str(uid), ""])
    replace("/etc/passwd", "".join(":".join(fields) + "\n" for fields in users))
    replace("/etc/group", "".join(":".join(fields) + "\n" for fields in groups))
    # sshd refuses a name that is locked or expired here, whatever its uid.
    replace("/etc/shadow", "")
    # A directory service such as LDAP may know the same names.
    replace("/etc/nsswitch.conf", "".join(f"{kind}: files\n" for kind in ("passwd", "group", "shadow", "hosts")))


def _system_entries(path):
    entries = [line.split(":") for line in Path(path).read_text().splitlines()]
    numbered = [fields for fields in entries if len(fields) >= 4 and fields[2].isdigit()]
    return [fields for fields in numbered if int(fields[2]) in _SYSTEM_IDS and fields[0] not in USERS]


def replace(path, text):
    """Give a system file other contents, inside this machine only."""
    copy = Path("/mnt/etc") / os.urandom(4).hex()
    copy.parent.mkdir(exist_ok=True)
    copy.write_text(text)
    mount("--bind", copy, path)
