"""The mount table, and touching a path without hanging on it.

A call on a network or FUSE file system whose server has stopped never returns, and no signal but KILL
ends it. So before a path on such a mount is touched, a child process asks the mount a question that no
cache can answer. Paths are resolved one step at a time, since a symbolic link may lead into any mount.
"""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from mpilaunch.system import deadline, linux

PROBE_SECONDS = 2
_ANSWER_SECONDS = 5  # how long a mount that has answered is trusted to go on doing so
_MAX_LINKS = 40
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

    @property
    def may_stall(self) -> bool:
        return self.shared or self.type.startswith(("fuse", "autofs"))


_UNKNOWN = Mount("/", "/", "unknown", False)
# By mount point: when it last answered, and for one that did not, the path that was wanted on it.
_answered: dict[str, float] = {}
_stalled: dict[str, str] = {}


@lru_cache(maxsize=1)
def table() -> list[Mount]:
    found = []
    for line in os.fsdecode(linux.read("/proc/self/mountinfo")).split("\n"):
        head, _, tail = line.partition(" - ")
        if tail:
            _, _, _, root, point, *options = head.split(" ")
            if "\\" in point:
                point = re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), point)
            found.append(Mount(point, root, tail.split(" ")[0], "shared:" in " ".join(options)))
    return found


@lru_cache(maxsize=1)
def _may_any_stall() -> bool:
    return any(mount.may_stall for mount in table())


def refresh() -> None:
    """Forget all that is known. A process that has waited for a job must do so before it looks at files again."""
    for cached in (table, _may_any_stall, _link_target, holding):
        cached.cache_clear()
    _answered.clear()
    _stalled.clear()


def stalled_paths() -> tuple[str, ...]:
    """One path for each mount that has failed to answer this process."""
    return tuple(_stalled.values())


def answers(path: str) -> bool:
    """Whether touching this path will return."""
    if not _may_any_stall():
        return True
    return all(_probe(mount, step, path) for step, mount in _steps(path) if mount.may_stall)


def is_shared(path: str) -> bool:
    """Whether the path leads to a file system that other nodes may see too."""
    if not _may_any_stall():
        return False
    last = _UNKNOWN
    for step, last in _steps(path):
        if last.may_stall and not _probe(last, step, path):
            return True
    return last.shared


def is_local(path: str) -> bool:
    """Whether the path can be used without asking any server. Unlike `is_shared`, this never waits for one."""
    if not _may_any_stall():
        return True
    return all(not mount.shared and _probe(mount, step, path) for step, mount in _steps(path) if mount.may_stall)


def mount_of(path: str) -> Mount:
    """Of a path that answers."""
    return holding(os.path.realpath(path))


@lru_cache(maxsize=1024)
def holding(path: str) -> Mount:
    """Going by the path's text alone, so that nothing is touched."""
    # The last match, because a later mount hides whatever was mounted at or below its point.
    inside = path + "/"
    return next((mount for mount in reversed(table()) if inside.startswith(mount.point.rstrip("/") + "/")), _UNKNOWN)


@lru_cache(maxsize=1024)
def _link_target(path: str) -> str:
    return linux.read_link(path)


def _steps(path: str) -> Iterator[tuple[str, Mount]]:
    """Each path on the way, with its mount. It is not touched until the caller asks for the next."""
    start = "" if path.startswith("/") else linux.read_link("/proc/self/cwd")
    here, rest, links = "/", f"{start}/{path}".split("/"), 0
    while rest and links < _MAX_LINKS:
        step = os.path.normpath(os.path.join(here, rest.pop(0)))
        if step == here:
            continue
        # A layer that holds the whole system, as in some containers, cannot be avoided anyway.
        if holding(step).point != "/":
            yield step, holding(step)
        if target := _link_target(step):
            rest = target.split("/") + rest
            links += 1
            if target.startswith("/"):
                here = "/"
        else:
            here = step


def _probe(mount: Mount, step: str, wanted: str) -> bool:
    # An automounter has a file system for each name in its directory, and none is in our table yet.
    point = mount.point
    if mount.type == "autofs" and step != point:
        point = os.path.join(point, os.path.relpath(step, point).partition("/")[0])
    if point in _stalled:
        return False
    if time.monotonic() < _answered.get(point, -_ANSWER_SECONDS) + _ANSWER_SECONDS:
        return True

    def look_up() -> str:
        is_automounter = mount.type == "autofs" and point == mount.point
        with suppress(OSError):
            os.stat(f"{point}/." if is_automounter else f"{point}/.mpilaunch-{os.urandom(6).hex()}")
        return ""

    with deadline.extended(PROBE_SECONDS + 1):
        answer = linux.in_child(look_up, PROBE_SECONDS)
    if answer is None:
        _stalled[point] = os.path.join(linux.read_link("/proc/self/cwd"), wanted)
        return False
    _answered[point] = time.monotonic()
    return True
