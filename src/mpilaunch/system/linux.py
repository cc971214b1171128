"""Kernel interfaces that the standard library lacks. Nothing here needs more than Linux 4.18.

conda's Pythons are built against an old libc, and so also lack memfd_create and the pidfd calls.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import re
import select
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from mpilaunch.front import own_process

_STATX_BTIME = 0x800
_SYS_PIDFD_SEND_SIGNAL, _SYS_PIDFD_OPEN, _SYS_PIDFD_GETFD = (
    424,
    434,
    438,
)  # the same on x86, Arm, POWER, RISC-V and s390
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 8

_libc = ctypes.CDLL(None, use_errno=True)


def signal_descriptor(number: int) -> int:
    """Return a descriptor that can be read while that signal, which must be blocked, is pending."""
    mask = (ctypes.c_char * 128)()
    _libc.sigaddset(mask, number)
    return int(_libc.signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK))


def read(path: str, limit: int = -1) -> bytes:
    """A file's bytes, or none if it is gone or forbidden, as /proc's often are."""
    try:
        fd = os.open(path, os.O_RDONLY)  # a file object would double the cost of reading the process table
    except OSError:
        return b""
    try:
        return os.read(fd, limit) if limit >= 0 else b"".join(iter(lambda: os.read(fd, 2**16), b""))
    except OSError:
        return b""
    finally:
        os.close(fd)


def read_link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""


def descriptor_field(process: int | str, fd: int, name: bytes) -> bytes:
    return read(f"/proc/{process}/fdinfo/{fd}").partition(b"\n" + name + b":")[2].partition(b"\n")[0].strip()


def mount_id(fd: int) -> bytes:
    """Which mount a descriptor is on. st_dev would miss bind mounts."""
    found = descriptor_field("self", fd, b"mnt_id")
    if not found:
        raise OSError(0, "cannot tell mounts apart without /proc")
    return found


def birth_time(path: str) -> float | None:
    buffer = ctypes.create_string_buffer(256)
    if not hasattr(_libc, "statx") or _libc.statx(-100, os.fsencode(path), 0, _STATX_BTIME, buffer):
        return None
    if not _number(buffer.raw[:4]) & _STATX_BTIME:
        return None
    return _number(buffer.raw[80:88]) + _number(buffer.raw[88:92]) / 1e9


def _number(raw: bytes) -> int:
    return int.from_bytes(raw, sys.byteorder)


def is_held(fd: int) -> bool | None:
    """Whether anyone else, in any namespace, has this file open or mapped; None if that is unknown.

    If nobody has, the caller holds a write lease until it closes the descriptor.
    """
    try:
        # An opener would send us SIGIO, which kills; SIGURG is ignored by default.
        fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_WRLCK)
    except BlockingIOError:
        return True
    except OSError:
        return None
    return False


def lock(fd: int, mode: int, timeout: float = 0) -> bool:
    """flock with a bound on the wait, because the holder may be stopped."""
    deadline = time.monotonic() + timeout
    pause = 0.0005
    while True:
        try:
            fcntl.flock(fd, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() >= deadline:
                return False
            time.sleep(pause)
            pause = min(pause * 2, 0.05)
        else:
            return True


def reserve(fd: int, size: int) -> None:
    """Set room aside for a file to grow to that size, where the file system can."""
    if hasattr(_libc, "fallocate64"):
        _libc.fallocate64(fd, 1, ctypes.c_int64(0), ctypes.c_int64(size))  # 1 keeps the file's length


def open_pidfd(pid: int) -> int | None:
    """None before Linux 5.3, and where seccomp forbids it."""
    fd = _syscall(_SYS_PIDFD_OPEN, pid, 0)
    return fd if fd >= 0 else None


def signal_pidfd(pidfd: int, number: int) -> None:
    _syscall(_SYS_PIDFD_SEND_SIGNAL, pidfd, number, 0, 0)


def copy_descriptor(pid: int, fd: int) -> int | None:
    """Return a copy of another process's descriptor. None before Linux 5.6, and where we may not trace it."""
    pidfd = open_pidfd(pid)
    if pidfd is None:
        return None
    copy = _syscall(_SYS_PIDFD_GETFD, pidfd, fd, 0)
    os.close(pidfd)
    return copy if copy >= 0 else None


def _syscall(*numbers: int) -> int:
    return int(_libc.syscall(*map(ctypes.c_long, numbers)))


def memory_file(name: str = "mpilaunch") -> int:
    """It needs no directory, and the directories may be what is broken."""
    fd = _libc.memfd_create(name.encode(), 1) if hasattr(_libc, "memfd_create") else -1  # 1 is close-on-exec
    if fd >= 0:
        return int(fd)
    import tempfile  # it brings a dozen modules, which no launch on a usual system needs

    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


def reaped_status(pidfd: int) -> int | None:
    """The wait status of a process that its own parent has reaped (Linux 6.15 and later)."""
    info = bytearray(_PIDFD_INFO_EXIT.to_bytes(8, sys.byteorder) + bytes(56))
    with suppress(OSError):
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, info)
        if _number(bytes(info[:8])) & _PIDFD_INFO_EXIT:
            return _number(bytes(info[60:]))
    return None


def keeps_reaped_statuses() -> bool:
    """Whether `reaped_status` can work. The request is two versions older than that answer, and may be forbidden."""
    version = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    pidfd = open_pidfd(os.getpid()) if version >= (6, 15) else None
    if pidfd is None:
        return False
    try:
        fcntl.ioctl(pidfd, _PIDFD_GET_INFO, bytearray(64))
    except OSError:
        return False
    finally:
        os.close(pidfd)
    return True


@contextmanager
def as_user(uid: int, gid: int) -> Iterator[None]:
    """Let root act with no more rights than a file's owner has."""
    if os.geteuid() == uid:
        yield
        return
    own_uid, own_gid, groups = os.geteuid(), os.getegid(), os.getgroups()
    try:
        os.setgroups([])
        os.setegid(gid)
        os.seteuid(uid)
        # Keeps /proc/self readable. The real uid is still root, so the user cannot trace us.
        own_process.set_dumpable(True)
        yield
    finally:
        os.seteuid(own_uid)
        os.setegid(own_gid)
        os.setgroups(groups)


def become(uid: int, gid: int) -> None:
    """Give up root for good. Only for a child that holds nothing which that user may not see."""
    os.setgid(gid)
    os.setuid(uid)
    own_process.set_dumpable(True)  # keeps /proc/self readable


def in_child(work: Callable[[], str], seconds: int) -> str | None:
    """The answer of something that may hang or be killed; None if it was."""
    reader, writer = os.pipe()
    if not (child := os.fork()):
        try:
            own_process.set_dumpable(False)
            # A child that cannot be killed must hold no lock, and no pipe whose reader waits for its end.
            os.closerange(0, writer)
            os.closerange(writer + 1, 2**16)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
            signal.alarm(seconds)
            os.write(writer, os.fsencode("=" + work()))
        finally:
            os._exit(0)
    os.close(writer)
    ended = select.poll()
    ended.register(reader, select.POLLIN)
    has_ended = bool(ended.poll((seconds + 1) * 1000))
    answer = os.fsdecode(os.read(reader, 2**16)) if has_ended else ""
    os.close(reader)
    with suppress(ChildProcessError):
        os.waitpid(child, 0 if has_ended else os.WNOHANG)
    return answer[1:] if answer else None


def yama_mode() -> int:
    """Return 0 also where the kernel has no Yama."""
    return int(read("/proc/sys/kernel/yama/ptrace_scope") or 0)


def reads_own_memory() -> bool:
    """Whether process_vm_readv is allowed at all. A seccomp filter may kill the caller."""
    byte = ctypes.create_string_buffer(1)
    vector, one = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1), ctypes.c_ulong(1)
    return bool(_libc.process_vm_readv(os.getpid(), vector, one, vector, one, ctypes.c_ulong(0)) == 1)
