"""Finding segments and session directories, and the evidence of whether anything still uses them.

A segment's name counts only where it has fields that nobody would type, such as the owner's uid beside a long number.
Any other file must have been made the way that all these libraries make a segment: with mode 0600, as a
block of zeros into which they write counters and pointers. Neither sign is enough alone, since a person's
umask may be 077 and a person's array may be full of zeros.

A person can also hit on a telling name, such as `nccl-dec024`. So lines of text never count as a segment.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import NamedTuple

from mpilaunch.clean import kinds, walk
from mpilaunch.clean.survey_readers import Reader, ReaderSearch
from mpilaunch.model.leftovers import Proof, Segment, Sessions, Shape
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.state import state_dirs
from mpilaunch.system import disks, files, hidden, linux
from mpilaunch.system.processes import Process

_HEAD_BYTES = 4096
_PADDING = bytes(32)  # counters are kept a cache line apart
_CONTROL = re.compile(rb"[\x00-\x06\x0e-\x1a]")  # bytes that no text has, not even a coloured log
_SIGNATURE = re.compile(rb"[A-Za-z]{2}")  # as at the start of zip, tar, NumPy, HDF5 and ELF files


class FoundFile(NamedTuple):
    """A name that matches a known pattern."""

    path: str
    stat: os.stat_result
    segment: Segment | None = None
    layout: Sessions | None = None  # of a session directory
    shape: Shape | None = None
    pid: int | None = None
    other_host: bool = False


class Contents(NamedTuple):
    bytes: int = 0
    held: bool | None = False  # whether any file in it is open or mapped; None if that is unknown
    obstacle: str = ""
    files: int = 0
    has_session_files: bool = False  # it has non-empty files that only a session directory would have
    has_held_files: bool = False  # some of those are of a kind that the owner keeps open
    has_output: bool = False  # debugging output, which the library itself would keep
    foreign: bool = False  # it holds something that only another user has
    pid: int | None = None


class Evidence(NamedTuple):
    found: FoundFile
    contents: Contents
    age: float
    owner: str = ""  # a live process that is, or may be, its owner
    sees_all: bool = False  # no process that can reach it is hidden from us
    ours: bool = False  # it is known to be the ended job's
    is_lookalike: bool = False  # nothing but a name that anyone could have chosen says that it is a segment
    reader: Reader = Reader()  # a live process that may open it although its owner is dead


def _lstat(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except OSError:
        return None


def segments(known: Iterable[Segment]) -> list[FoundFile]:
    by_directory: dict[str, list[Segment]] = {}
    for kind in known:
        by_directory.setdefault(kind.directory, []).append(kind)
    return [found for directory, table in by_directory.items() for found in _segments_in(directory, table)]


def _segments_in(directory: str, table: list[Segment]) -> Iterator[FoundFile]:
    names = files.entries(directory)
    if not names:
        return
    # One pattern for all kinds, since a directory may hold tens of thousands of files.
    pattern = re.compile("|".join(f"(?P<k{index}>{kind.pattern})" for index, kind in enumerate(table)), re.ASCII)
    for hit in filter(None, map(pattern.fullmatch, names)):
        path = os.path.join(directory, hit.string)
        status = _lstat(path)
        if hit.lastgroup and hit.lastindex and status:
            kind = table[int(hit.lastgroup[1:])]
            pid = int(hit[hit.lastindex + 1]) if kind.proof is Proof.OWNED else None
            yield FoundFile(path, status, kind, pid=pid)


def _directories(directory: str, names: Iterable[str], layout: Sessions) -> Iterator[tuple[str, FoundFile]]:
    for name in names:
        path = os.path.join(directory, name)
        status = _lstat(path)
        if status and stat.S_ISDIR(status.st_mode):
            yield name, FoundFile(path, status, layout=layout)


def sessions(base: str) -> list[FoundFile]:
    """Inner directories come before the shared ones that hold them."""
    names = files.entries(base)
    return [
        found
        for layout in kinds.SESSIONS
        for found in _sessions(base, [name for name in names if name.startswith(layout.prefixes)], layout)
    ]


def shared_sessions(base: str, hostname: str, uid: int) -> list[FoundFile]:
    """Only the one directory for all of a user's jobs, and what is in it. This needs no listing of the base."""
    hosts = {hostname, hostname.partition(".")[0]} if files.exists(base) else set()
    return [
        found
        for layout in kinds.SESSIONS
        for found in _sessions(base, [layout.shared_name.format(host=host, uid=uid) for host in hosts], layout)
    ]


def _sessions(base: str, names: Iterable[str], layout: Sessions) -> Iterator[FoundFile]:
    hostname = os.uname().nodename
    patterns = {Shape.SHARED: layout.shared, Shape.OWNED: layout.owned, Shape.TERSE: layout.terse}
    for name, file in _directories(base, names, layout):
        for shape, pattern in patterns.items():
            hit = re.fullmatch(pattern.replace("{uid}", str(file.stat.st_uid)), name, re.ASCII)
            if hit:
                parts = hit.groupdict()
                other = parts.get("host", hostname).partition(".")[0] != hostname.partition(".")[0]
                top = file._replace(shape=shape, pid=int(parts.get("pid", 0)) or None, other_host=other)
                if shape is Shape.SHARED and not other:
                    yield from _inner(top, layout)
                yield top
                break


def _inner(top: FoundFile, layout: Sessions) -> Iterator[FoundFile]:
    for name, file in _directories(top.path, files.entries(top.path), layout):
        hit = re.fullmatch(layout.inner, name, re.ASCII)
        if not hit or file.stat.st_uid != top.stat.st_uid:
            continue
        if name == layout.singletons:
            numbers = [entry for entry in files.entries(file.path) if entry.isascii() and entry.isdigit()]
            jobs = [job for _, job in _directories(file.path, numbers, layout) if job.stat.st_uid == top.stat.st_uid]
            yield from (job._replace(shape=Shape.SINGLETON) for job in jobs)
            yield file._replace(shape=Shape.SHARED)
        else:
            yield file._replace(shape=Shape.OWNED, pid=int(hit["pid"] or 0) or None)


class Surveyor:
    """Gathers evidence for files that were listed before it was made."""

    def __init__(self, deadline: float = float("inf"), earlier: ProcessSnapshot | None = None) -> None:
        self.snapshot = ProcessSnapshot(earlier)
        self.deadline = deadline
        self._readers = ReaderSearch(self.snapshot)
        self._sees_all: dict[str, bool] = {}

    @cached_property
    def _sockets(self) -> list[str]:
        return disks.bound_sockets()

    def sees_all(self, directory: str) -> bool:
        if directory not in self._sees_all:
            self._sees_all[directory] = disks.sees_all_users(directory)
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
        size, count, foreign, pid = 0, 0, False, None
        holds: set[bool | None] = set()
        names: set[str] = set()
        for fd, name, status in entries:
            is_directory = stat.S_ISDIR(status.st_mode)
            count += 0 if is_directory else 1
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
                names.add(name)
            try:
                with walk.opened(fd, name, status) as file:
                    holds.add(linux.is_held(file))
                    if any(name == layout.contact_file for layout in kinds.SESSIONS):
                        with suppress(IndexError, ValueError):
                            pid = int(os.read(file, 4096).splitlines()[1])
            except FileNotFoundError:
                continue
            except OSError:
                holds.add(None)

        def has(starts: Callable[[Sessions], tuple[str, ...] | str]) -> bool:
            return any(name.startswith(starts(layout)) for layout in kinds.SESSIONS for name in names)

        has_held_files = has(lambda layout: layout.held_files)
        has_other_files = any(re.fullmatch(layout.other_files, name) for layout in kinds.SESSIONS for name in names)
        return Contents(
            bytes=size,
            held=next((answer for answer in (True, None) if answer in holds), False),
            files=count,
            has_session_files=has_held_files or has_other_files or pid is not None,
            has_held_files=has_held_files,
            has_output=has(lambda layout: layout.output_files),
            foreign=foreign,
            pid=pid,
        )

    def segment(self, found: FoundFile) -> Evidence:
        assert found.segment
        evidence = Evidence(found, self.contents(found.path, found.stat), time.time() - found.stat.st_mtime)
        if evidence.contents.held is False:
            evidence = evidence._replace(is_lookalike=not is_segment(found.path, found.stat, found.segment))
        if found.pid is None:
            return evidence
        owner = _owner(found.pid, self.snapshot.known_as(found.pid))
        if not (owner or evidence.contents.held):
            evidence = evidence._replace(reader=self._readers.reader(found.path, found.stat, found.segment))
        return evidence._replace(owner=owner, sees_all=self.sees_all(os.path.dirname(found.path)))

    def session(self, found: FoundFile, *, ours: bool = False) -> Evidence:
        """A directory that is known to be the ended job's needs no search for its owner."""
        assert found.layout
        age = time.time() - found.stat.st_mtime
        if found.other_host:
            return Evidence(found, Contents(), age)
        if found.shape is Shape.SHARED:
            contents = Contents(files=len(files.entries(found.path)))
        else:
            contents = self.contents(found.path, found.stat)
        is_shared = found.shape is Shape.SHARED
        if ours or contents.held or (is_shared and contents.files):
            return Evidence(found, contents, age, ours=ours)
        # A process that seems younger than the directory may still have made it: clocks and file times get set.
        uid, pid = found.stat.st_uid, found.pid or contents.pid
        if pid:
            owner = _owner(
                pid, [process for process in self.snapshot.known_as(pid) if self.snapshot.uid(process.pid) == uid]
            )
        # An empty shared directory matters only to a process that is starting MPI, or has done so and has its threads.
        elif users := self.snapshot.running(found.layout.runtime_libraries, uid, only_awake=is_shared):
            owner = users[0].label
        elif not is_shared and not contents.has_held_files and hidden.may_exist():
            owner = "a process that /proc hides"
        else:
            owner = ""
        if not owner and (visitors := self.snapshot.working_in([found.path], uid)):
            owner = visitors[0].label
        return Evidence(found, contents, age, owner, self.sees_all(os.path.dirname(found.path)))


def _owner(pid: int, visible: list[Process]) -> str:
    if visible:
        return visible[0].label
    return f"pid {pid}, which /proc hides" if hidden.exists(pid) else ""


@contextmanager
def cleaners_turn(uid: int) -> Iterator[None]:
    """Take turns with other cleaners, whose open descriptors would make a dead file look held."""
    fd = -1
    try:
        with suppress(IndexError, OSError):
            fd = os.open(state_dirs.of_user(uid)[0], os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            linux.lock(fd, fcntl.LOCK_EX, timeout=1)
        yield
    finally:
        if fd >= 0:
            os.close(fd)


def is_segment(path: str, status: os.stat_result, kind: Segment) -> bool:
    if kind.is_trusted:
        return True
    try:
        head = _head(path, status)
    except OSError:
        return False
    if _is_text(head):
        return False
    return _has_telling_name(os.path.basename(path), status.st_uid, kind) or _is_made_like_one(head, status)


def _head(path: str, status: os.stat_result) -> bytes:
    if not stat.S_ISREG(status.st_mode):
        return b""
    with walk.opened(None, path, status) as fd:
        return os.read(fd, _HEAD_BYTES)


def _is_text(head: bytes) -> bool:
    """XML is left out, since a launcher shares the node's topology with its ranks in that form."""
    return b"\n" in head and not _CONTROL.search(head) and not head.startswith(b"<?xml")


def _has_telling_name(name: str, uid: int, kind: Segment) -> bool:
    if not kind.telling:
        return True
    hit = re.fullmatch(kind.telling.replace("{uid}", str(uid)), name, re.ASCII)
    if hit and "random" in hit.groupdict():
        return _looks_generated(hit["random"])
    return bool(hit)


def _looks_generated(text: str) -> bool:
    """A jumble of both cases, or a hexadecimal number. Words, `run001`, `8xH100` and dates are neither."""
    classes = [(char.islower(), char.isupper()) for char in text]
    changes = sum(first != second for first, second in zip(classes, classes[1:]))
    is_jumble = changes >= 4 and text not in (text.lower(), text.upper())
    is_hexadecimal = not text.strip("0123456789abcdef") and sum(map(str.isalpha, text)) >= 3
    return is_jumble or is_hexadecimal


def _is_made_like_one(head: bytes, status: os.stat_result) -> bool:
    return stat.S_IMODE(status.st_mode) == 0o600 and _PADDING in head and not _SIGNATURE.search(head[:4])
