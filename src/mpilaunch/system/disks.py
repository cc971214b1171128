"""Directories and the file systems under them."""

from __future__ import annotations

import errno
import os
import stat
import time

from mpilaunch.model.machine import Disk
from mpilaunch.system import linux, mounts, processes

_FIRST_PID_NAMESPACE = "pid:[4026531836]"


def gather(path: str) -> Disk:
    if not mounts.answers(path):
        return Disk(path, problem="it does not answer", shared=True, stalled=True)
    try:
        path = nearest = os.path.abspath(path)
        missing = 0
        while not os.path.lexists(nearest):
            nearest, missing = os.path.dirname(nearest), missing + 1
        found = os.stat(nearest)
        if not stat.S_ISDIR(found.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "not a directory")
        shared = mounts.mount_of(nearest).shared
        disk = Disk(path, missing, "", 0, shared, found.st_uid)
        space = os.statvfs(nearest)
    except OSError as error:
        return Disk(path, problem=_reason(error))
    # A tmpfs without a size limit, and ramfs, report no blocks at all.
    free = (space.f_bfree if os.geteuid() == 0 else space.f_bavail) * space.f_frsize if space.f_blocks else 2**62
    try:
        _try_writing(nearest)
    except OSError as error:
        return disk._replace(problem=_reason(error), free=free)
    return disk._replace(free=free)


def holds_files(path: str) -> bool:
    """Return whether a job could find anything there. A directory that can be entered but not listed may hold it."""
    try:
        with os.scandir(path) as entries:
            return any(entry.name != "lost+found" and not entry.name.startswith("mpilaunch-") for entry in entries)
    except OSError:
        return os.path.isdir(path) and os.access(path, os.X_OK)


def _reason(error: OSError) -> str:
    return (error.strerror or "unusable").lower()


def _try_writing(directory: str) -> None:
    """Mode bits do not tell of quotas, inodes or read-only mounts; only a write does."""
    try:
        fd = os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o600)
    except (AttributeError, OSError):
        path = os.path.join(directory, f".mpilaunch-{os.urandom(6).hex()}")
        fd = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600)
        os.unlink(path)
    try:
        os.write(fd, b"\0")
    except OSError as error:
        if error.errno != errno.EFBIG:  # `ulimit -f 0` is no fault of the directory
            raise
    finally:
        os.close(fd)


def sees_all_users(path: str) -> bool:
    """Whether every process that can reach path shows in our /proc.

    That holds in the host's PID namespace. In any other, it holds for a tmpfs that was made inside it.
    """
    if linux.read_link("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE:
        return True
    mount, first = mounts.mount_of(path), processes.read(1)
    if mount.type != "tmpfs" or mount.root != "/" or mount.propagates or not first:
        return False
    born = linux.birth_time(mount.point)
    return born is not None and born >= time.time() - first.age - 0.01  # file times lag by a tick


def bound_sockets() -> list[str]:
    lines = os.fsdecode(linux.read("/proc/net/unix")).split("\n")
    return [line[line.index(" /") + 1 :] for line in lines if " /" in line]
