"""Finding segments and session directories, and the evidence of whether anything still uses them."""

from __future__ import annotations

import fcntl
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

from mpilaunch.clean import kinds, walk
from mpilaunch.clean.snapshot import ProcessSnapshot
from mpilaunch.state import state_dirs
from mpilaunch.system import disks, linux


class Found(NamedTuple):
    """A name that matches a known pattern."""

    path: str
    stat: os.stat_result
    segment: kinds.Segment | None = None
    shape: str = ""  # of a session directory: "owned", "terse", "singleton" or "shared"
    pid: int | None = None
    other_host: bool = False


class Contents(NamedTuple):
    bytes: int = 0
    held: bool | None = False  # whether any file in it is open or mapped; None if that is unknown
    obstacle: str = ""
    files: int = 0
    names: frozenset[str] = frozenset()  # how its non-empty files' names begin, of those that say something
    foreign: bool = False  # it holds something that only another user has
    pid: int | None = None


class Evidence(NamedTuple):
    found: Found
    contents: Contents
    age: float
    owner: str = ""  # a live process that is, or may be, its owner
    sees_all: bool = False  # no process that can reach it is hidden from us
    ours: bool = False  # it is known to be the ended job's


def _entries(directory: str) -> list[str]:
    try:
        return os.listdir(directory)
    except OSError:
        return []


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def segments(directory: str, known: Iterable[kinds.Segment]) -> list[Found]:
    names = _entries(directory)
    if not names:
        return []
    table = list(known)
    match = re.compile("|".join(f"(?P<k{i}>{kind.pattern})" for i, kind in enumerate(table)), re.ASCII).fullmatch
    found = []
    for name in filter(match, names):
        hit, path = match(name), os.path.join(directory, name)
        status = _lstat(path)
        if hit and hit.lastgroup and hit.lastindex and status:
            kind = table[int(hit.lastgroup[1:])]
            pid = int(hit[hit.lastindex + 1]) if kind.proof == kinds.OWNED else None
            found.append(Found(path, status, kind, pid=pid))
    return found


def _directories(directory: str, names: Iterable[str]) -> Iterator[tuple[str, Found]]:
    for name in names:
        path = os.path.join(directory, name)
        status = _lstat(path)
        if status and stat.S_ISDIR(status.st_mode):
            yield name, Found(path, status)


def sessions(base: str, names: Iterable[str] | None = None) -> list[Found]:
    """Inner directories come before the shared ones that hold them."""
    hostname = os.uname().nodename
    found = []
    listed = [name for name in _entries(base) if name.startswith(kinds.SESSION_PREFIXES)] if names is None else names
    for name, each in _directories(base, listed):
        patterns = {"shared": kinds.SHARED_SESSION, "owned": kinds.SESSION, "terse": kinds.TERSE_SESSION}
        for shape, pattern in patterns.items():
            hit = re.fullmatch(pattern.replace("{uid}", str(each.stat.st_uid)), name, re.ASCII)
            if hit:
                parts = hit.groupdict()
                other = parts.get("host", hostname).partition(".")[0] != hostname.partition(".")[0]
                top = each._replace(shape=shape, pid=int(parts.get("pid", 0)) or None, other_host=other)
                found += [*_inner(top), top] if shape == "shared" and not other else [top]
                break
    return found


def _inner(top: Found) -> Iterator[Found]:
    for name, each in _directories(top.path, _entries(top.path)):
        hit = re.fullmatch(kinds.INNER_SESSION, name, re.ASCII)
        if not hit or each.stat.st_uid != top.stat.st_uid:
            continue
        if name == kinds.SINGLETONS:
            numbers = [entry for entry in _entries(each.path) if entry.isascii() and entry.isdigit()]
            jobs = [job for _, job in _directories(each.path, numbers) if job.stat.st_uid == top.stat.st_uid]
            yield from (job._replace(shape="singleton") for job in jobs)
            yield each._replace(shape="shared")
        else:
            yield each._replace(shape="owned", pid=int(hit["pid"] or 0) or None)


class Surveyor:
    """Gathers evidence for files that were listed before it was made."""

    def __init__(self, deadline: float = float("inf")) -> None:
        self.snapshot = ProcessSnapshot()
        self.deadline = deadline
        self._sees_all: dict[str, bool] = {}

    @cached_property
    def _sockets(self) -> list[str]:
        return disks.bound_sockets()

    @cached_property
    def _mounts(self) -> list[disks.Mount]:
        return disks.mounts()

    def sees_all(self, directory: str) -> bool:
        if directory not in self._sees_all:
            self._sees_all[directory] = disks.sees_all_users(directory, self._mounts)
        return self._sees_all[directory]

    def contents(self, path: str, status: os.stat_result) -> Contents:
        try:
            if stat.S_ISREG(status.st_mode):
                with walk.opened(None, path, status) as fd:
                    return Contents(status.st_blocks * 512, linux.is_held(fd), files=1)
            if stat.S_ISDIR(status.st_mode):
                with walk.parent_of(path, status) as (parent, name):
                    return self._tree(path, walk.below(parent, name, status, self.deadline), status.st_uid)
        except OSError as error:
            return Contents(held=None, obstacle=(error.strerror or "unreadable").lower())
        return Contents()

    def _tree(self, path: str, entries: Iterable[walk.Entry], uid: int) -> Contents:
        size, files, foreign, pid = 0, 0, False, None
        holds: set[bool | None] = set()
        names: set[str] = set()
        for fd, name, status in entries:
            is_directory = stat.S_ISDIR(status.st_mode)
            files += not is_directory
            foreign |= (
                status.st_uid != uid and (is_directory or status.st_nlink == 1) and not stat.S_ISLNK(status.st_mode)
            )
            if stat.S_ISSOCK(status.st_mode):
                holds.add(any(s.startswith(path + "/") and s.endswith("/" + name) for s in self._sockets))
            # A file with another link loses nothing when this one goes.
            if not stat.S_ISREG(status.st_mode) or status.st_nlink > 1:
                continue
            size += status.st_blocks * 512
            if status.st_size:
                names.update(each for each in (*kinds.SESSION_FILES, kinds.OUTPUT_FILES) if name.startswith(each))
            try:
                with walk.opened(fd, name, status) as file:
                    holds.add(linux.is_held(file))
                    if name == kinds.CONTACT_FILE:
                        with suppress(IndexError, ValueError):
                            pid = int(os.read(file, 4096).splitlines()[1])
            except FileNotFoundError:
                continue
            except OSError:
                holds.add(None)
        held = True if True in holds else None if None in holds else False
        return Contents(size, held, "", files, frozenset(names), foreign, pid)

    def segment(self, found: Found) -> Evidence:
        evidence = Evidence(found, self.contents(found.path, found.stat), time.time() - found.stat.st_mtime)
        if found.pid is None:
            return evidence
        # Our own /proc may hide other users' processes, but they are not the owner of this user's file.
        owners = self.snapshot.known_as(found.pid)
        return evidence._replace(
            owner=owners[0].label if owners else "", sees_all=self.sees_all(os.path.dirname(found.path))
        )

    def session(self, found: Found) -> Evidence:
        age = time.time() - found.stat.st_mtime
        if found.other_host:
            return Evidence(found, Contents(), age)
        if found.shape == "shared":
            contents = Contents(files=len(_entries(found.path)))
        else:
            contents = self.contents(found.path, found.stat)
        if contents.held or (found.shape == "shared" and contents.files):
            return Evidence(found, contents, age)
        live, pid = self.snapshot.open_mpi(found.stat.st_uid), found.pid or contents.pid
        if pid:
            owners = [each for each in self.snapshot.known_as(pid) if each in live or each.age > age - 1]
        else:
            # Only a process that is older can have made it; but any may be about to use a shared one.
            owners = [each for each in live if found.shape == "shared" or each.age > age - 1]
        owner = owners[0].label if owners else ""
        return Evidence(found, contents, age, owner, self.sees_all(os.path.dirname(found.path)))


@contextmanager
def alone(uid: int) -> Iterator[None]:
    """Take turns with other cleaners, whose open descriptors would make a dead file look held."""
    fd = -1
    try:
        with suppress(IndexError, OSError):
            fd = os.open(state_dirs.state_homes(uid)[0], os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            linux.lock(fd, fcntl.LOCK_EX, patience=1)
        yield
    finally:
        if fd >= 0:
            os.close(fd)
