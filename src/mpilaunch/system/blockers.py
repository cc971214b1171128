"""What a sleeping thread is blocked on, down to the file, its mount and the holder of its lock.

Nothing here touches that file: its file system may be the one that has stopped answering.
"""

from __future__ import annotations

import math
import os
from contextlib import suppress

from mpilaunch.model.watch import Blocker, Wait
from mpilaunch.system import linux, memory, mounts, processes, sleepers, threads
from mpilaunch.system.sleepers import Cause

_SHORT_SECONDS = 10
_PATH_BYTES = 4096
_CURRENT_DIRECTORY = 2**32 - 100  # AT_FDCWD
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)


def _numbers(**calls: tuple[int, int | None]) -> set[int | None]:
    """Each call has its number on x86_64 and on aarch64."""
    return set() if _COLUMN is None else {numbers[_COLUMN] for numbers in calls.values()} - {None}


_FOR_CHILD = _numbers(wait4=(61, 260), waitid=(247, 95))
_FOR_EVENTS = _numbers(epoll_wait=(232, None), epoll_pwait=(281, 22))  # the fourth argument has their milliseconds
_FOR_LOCK = _numbers(flock=(73, 32), fcntl=(72, 25))
_FOR_PEER = _numbers(accept=(43, 202), accept4=(288, 242), connect=(42, 203))
_ON_DESCRIPTOR = _FOR_LOCK | _numbers(
    read=(0, 63),
    write=(1, 64),
    close=(3, 57),
    fstat=(5, 80),
    pread64=(17, 67),
    pwrite64=(18, 68),
    readv=(19, 65),
    writev=(20, 66),
    recvfrom=(45, 207),
    recvmsg=(47, 212),
    fsync=(74, 82),
    fdatasync=(75, 83),
    ftruncate=(77, 46),
    getdents64=(217, 61),
    preadv=(295, 69),
    pwritev=(296, 70),
)
_ON_PATH = _numbers(
    open=(2, None),
    stat=(4, None),
    lstat=(6, None),
    access=(21, None),
    chdir=(80, 49),
    rename=(82, None),
    mkdir=(83, None),
    unlink=(87, None),
    readlink=(89, None),
    statfs=(137, 43),
)
_ON_PATH_IN_DIRECTORY = _numbers(
    openat=(257, 56),
    mkdirat=(258, 34),
    newfstatat=(262, 79),
    unlinkat=(263, 35),
    renameat=(264, 38),
    readlinkat=(267, 78),
    faccessat=(269, 48),
    statx=(332, 291),
    faccessat2=(439, 439),
)
_BY_CAUSE = {Cause.TIMER: Blocker.TIMER, Cause.POLL: Blocker.SOCKET, Cause.LOCK: Blocker.LOCK}
_PIPE_FUNCTIONS = (b"pipe", b"fifo", b"wait_for_partner")  # parts of the kernel's names for such waits
_TERMINALS = ("/dev/pts/", "/dev/tty")


def wait_of(pid: int, thread: int) -> Wait:
    status = threads.status(thread)
    if status.is_traced or status.state in "Tt":
        return Wait(Blocker.DEBUGGER if status.is_traced else Blocker.STOP)
    if status.state not in "SDI":
        return Wait()
    words = linux.read(f"/proc/{pid}/task/{thread}/syscall").split()
    number, arguments = (int(words[0]), [int(word, 16) for word in words[1:7]]) if len(words) > 6 else (None, [])
    if number in _FOR_CHILD:
        return Wait(Blocker.CHILD)
    if number in _FOR_PEER:
        return Wait(Blocker.SOCKET)
    if number in _FOR_EVENTS:
        return Wait(Blocker.SOCKET, is_short=arguments[3] % 2**32 < _SHORT_SECONDS * 1000)
    is_on_pipe = any(word in linux.read(f"/proc/{pid}/task/{thread}/wchan") for word in _PIPE_FUNCTIONS)
    if number in _ON_DESCRIPTOR:
        return _on_descriptor(pid, arguments[0], is_lock=number in _FOR_LOCK, is_pipe=is_on_pipe)
    if number in _ON_PATH or number in _ON_PATH_IN_DIRECTORY:
        directory, name = (
            (_CURRENT_DIRECTORY, arguments[0]) if number in _ON_PATH else (arguments[0] % 2**32, arguments[1])
        )
        path = _path(pid, directory, name)
        return Wait(Blocker.PIPE, path=path) if is_on_pipe else _on_file(path)
    if status.state != "S":  # as for a page of a mapped file
        return Wait(Blocker.FILE)
    return _on_timer_or_lock(sleepers.wait_of(pid, thread))


def _on_timer_or_lock(wait: sleepers.Sleep) -> Wait:
    if wait.cause is Cause.RUNNING:
        return Wait()
    blocker = _BY_CAUSE.get(wait.cause, Blocker.OTHER)
    if blocker is Blocker.LOCK and wait.seconds != math.inf:
        blocker = Blocker.TIMED_LOCK
    return Wait(blocker, is_short=wait.seconds is None or wait.seconds < _SHORT_SECONDS)


def _on_descriptor(pid: int, fd: int, *, is_lock: bool, is_pipe: bool) -> Wait:
    target = linux.read_link(f"/proc/{pid}/fd/{fd}")
    if is_lock:
        return Wait(Blocker.FILE_LOCK, path=target, holder=_holder_of_wanted_lock(pid))
    if target.startswith(_TERMINALS) or (fd <= 2 and not target.startswith("/")):
        return Wait(Blocker.TERMINAL)
    if target.startswith("socket:"):
        return Wait(Blocker.SOCKET)
    if is_pipe or target.startswith("pipe:"):
        return Wait(Blocker.PIPE, path=target if target.startswith("/") else "")
    is_file = target.startswith("/") and not target.startswith("/dev/")  # a device may have nothing to say for days
    return _on_file(target) if is_file else Wait(Blocker.OTHER)


def _on_file(path: str) -> Wait:
    mount = mounts.holding(path) if path else None
    return Wait(Blocker.FILE, path=path, mount=f"{mount.point} ({mount.type})" if mount and mount.point != "/" else "")


def _path(pid: int, directory: int, address: int) -> str:
    name = b""
    with suppress(OSError):
        pages = list(memory.resident(pid, address, address + _PATH_BYTES))
        name = b"".join(page for _, page in pages)[address - pages[0][0] :].partition(b"\0")[0] if pages else b""
    base = linux.read_link(f"/proc/{pid}/cwd" if directory == _CURRENT_DIRECTORY else f"/proc/{pid}/fd/{directory}")
    return os.path.normpath(os.path.join(base, os.fsdecode(name))) if base else ""


def _holder_of_wanted_lock(pid: int) -> int:
    """In /proc/locks, those who wait for a lock follow its holder's line, each behind an arrow."""
    holder = 0
    for line in linux.read("/proc/locks").splitlines():
        owner = int(line.split()[-4])
        if b"->" not in line:
            holder = max(owner, 0)
        elif owner == pid:
            return holder
    return 0


def holder_of(path: str) -> int:
    """Return the pid of a process on this node that has locked that file, or 0."""
    holders = {int(line.split()[-4]) for line in linux.read("/proc/locks").splitlines() if b"->" not in line}
    for pid in holders:
        held = [fd for fd, target in processes.descriptors(pid).items() if target == path]
        if any(linux.descriptor_field(pid, fd, b"lock") for fd in held):
            return pid
    return 0
