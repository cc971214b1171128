"""Directories and the file systems under them."""

from __future__ import annotations

import errno
import os
import re
import stat
import time
from typing import NamedTuple

from mpilaunch.state import state_dirs
from mpilaunch.system import linux, processes

SHM = "/dev/shm"
_FIRST_PID_NAMESPACE = "pid:[4026531836]"
_SHARED_TYPES = (
    *("9p", "afs", "beegfs", "ceph", "cifs", "dvs", "gfs2", "glusterfs", "gpfs", "lustre", "nfs", "nfs4"),
    *("ocfs2", "panfs", "pvfs2", "smb3", "virtiofs", "wekafs"),
)
_LOCAL_FUSE_TYPES = ("fuse.fuse-overlayfs", "fuse.fuse2fs", "fuseblk")


class Mount(NamedTuple):
    point: str
    root: str
    type: str
    propagates: bool

    @property
    def shared(self) -> bool:
        return self.type in _SHARED_TYPES or (self.type.startswith("fuse") and self.type not in _LOCAL_FUSE_TYPES)


class Disk(NamedTuple):
    """A directory; if it is missing, the other fields describe its nearest existing parent."""

    path: str
    missing: int = 0  # how many levels would have to be created
    problem: str = ""  # why a file cannot be written there
    free: int = 0
    shared: bool = False
    owner: int = 0
    home: str = ""


def mounts() -> list[Mount]:
    return parse_mounts(os.fsdecode(linux.read("/proc/self/mountinfo")))


def parse_mounts(mountinfo: str) -> list[Mount]:
    found = []
    for line in mountinfo.split("\n"):
        head, _, tail = line.partition(" - ")
        if tail:
            _, _, _, root, point, *options = head.split(" ")
            if "\\" in point:
                point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point)
            found.append(Mount(point, root, tail.split(" ")[0], "shared:" in " ".join(options)))
    return found


def mount_of(path: str, table: list[Mount]) -> Mount:
    inside = os.path.realpath(path) + "/"
    # The last match, because a later mount hides whatever was mounted at or below its point.
    above = [mount for mount in table if inside.startswith(mount.point.rstrip("/") + "/")]
    return above[-1] if above else Mount("/", "/", "unknown", False)


def gather(path: str, table: list[Mount], *, contested: bool = False) -> Disk:
    try:
        path = nearest = os.path.abspath(path)
        missing = 0
        while not os.path.lexists(nearest):
            nearest, missing = os.path.dirname(nearest), missing + 1
        found = os.stat(nearest)
        if not stat.S_ISDIR(found.st_mode):
            raise NotADirectoryError(errno.ENOTDIR, "not a directory")
        shared = mount_of(nearest, table).shared
        disk = Disk(path, missing, "", 0, shared, found.st_uid, state_dirs.choose(path, contested=contested))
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


def sees_all_users(path: str, table: list[Mount]) -> bool:
    """Whether every process that can reach path shows in our /proc.

    So it is in the host's PID namespace, and for a tmpfs that was made inside our own.
    """
    if linux.read_link("/proc/self/ns/pid") == _FIRST_PID_NAMESPACE:
        return True
    mount, first = mount_of(path, table), processes.read(1)
    if mount.type != "tmpfs" or mount.root != "/" or mount.propagates or not first:
        return False
    born = linux.birth_time(mount.point)
    return born is not None and born >= time.time() - first.age - 0.01  # file times lag by a tick


def bound_sockets() -> list[str]:
    lines = os.fsdecode(linux.read("/proc/net/unix")).split("\n")
    return [line[line.index(" /") + 1 :] for line in lines if " /" in line]
