"""A job's record and its lock. docs/architecture.md describes the format.

Each agent of the job holds a shared flock on it, and agents and ranks append JSON lines.
Whoever gets the lock exclusively is alone with a job that has ended.
"""

from __future__ import annotations

import fcntl
import json
import os
import stat
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, NamedTuple

from mpilaunch.model.enums import DirectoryKind, Position
from mpilaunch.state import marker, state_dirs
from mpilaunch.system import deadline, linux

VERSION = 1
RUNNING = ".job"
KEPT = ".kept"
_LOCK_SECONDS = 10
_MAX_BYTES = 16 * 2**20
_LINE_START = b'{"version": '  # a string's own quotes are escaped, so this occurs nowhere else


class Launch(NamedTuple):
    """One mpilaunch process's part in a job."""

    hostname: str
    boot: str
    pid_namespace: str
    allocation: str
    pid: int
    start: int  # clock ticks since boot; with the pid it names one process for good
    ancestors: list[int]
    time: float
    program: str
    position: str
    stderr: str
    directories: list[str]
    tmpdir: str
    keep: str
    processes: str
    grace: float
    # A field that was added later needs a default, since earlier versions' records lack it.
    global_job: str = ""  # the job's id on all of its nodes
    is_keep_chosen: bool = False  # `keep` was asked for, and is not just the default


_TYPES: dict[str, Any] = dict.fromkeys(Launch._fields, str) | {
    "is_keep_chosen": bool,
    "pid": int,
    "start": int,
    "ancestors": list,
    "directories": list,
    "time": (int, float),
    "grace": (int, float),
}


class Job(NamedTuple):
    id: str
    uid: int
    launches: list[Launch]
    commands: dict[int, tuple[int, int]]  # pid and start, by the pid of its launch
    unended: list[tuple[int, int]]  # the launches and ranks that have not said that they are done
    succeeded: bool
    is_deadlocked: bool = False  # by the watch's last verdict
    running_parts: frozenset[str] = frozenset()  # the components of a batch job that have had no epilog here
    inner_wishes: frozenset[str] = frozenset()  # why launches inside it want its TMPDIR kept
    was_killed: bool = False  # a command of it has died of a signal
    plans: tuple[str, ...] = ()  # the names of its node's plans
    orders: dict[str, int] = {}  # noqa: RUF012 (for each launch that was ended, the first status given; never changed)

    @property
    def global_id(self) -> str:
        """The id under which all of the job's nodes know it."""
        return next((launch.global_job for launch in self.launches if marker.is_job_id(launch.global_job)), self.id)

    @property
    def first_start(self) -> int:
        """No process of the job has started before this tick. Under the hooks, a task is older than its prolog."""
        return min((0 if launch.position == Position.HOOK else launch.start for launch in self.launches), default=0)

    @property
    def directories(self) -> list[str]:
        """Only the job's own names in the user's own state directories, whatever the record claims."""
        names = [f"{self.id}.{kind}" for kind in DirectoryKind if kind is not DirectoryKind.LASTING]
        paths = sorted({path for launch in self.launches for path in launch.directories})
        return [
            path
            for path in paths
            if os.path.isabs(path)
            and os.path.basename(path) in names
            and state_dirs.is_state_dir(os.path.dirname(path), self.uid)
        ]


class Unreadable(Exception):
    """The record proves nothing, so everything that it may name stays."""


class Damaged(Unreadable):
    """No version of mpilaunch could read it."""


class Record:
    """An open record. Without a path it lives in memory, for a node that has nowhere to keep one."""

    def __init__(self, job_id: str, uid: int, path: str = "", fd: int = -1) -> None:
        self.id, self.uid, self.path, self.fd = job_id, uid, path, fd
        self._lines = b""

    @classmethod
    def join(cls, state_dir: str, job_id: str) -> Record:
        """Create the record, or share it with the job's other ranks."""
        if not state_dir:
            return cls(job_id, os.geteuid())
        path = os.path.join(state_dir, job_id + RUNNING)
        while True:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW, 0o600)
            os.fchmod(fd, 0o600)
            with deadline.extended(_LOCK_SECONDS):
                is_locked = linux.lock(fd, fcntl.LOCK_SH, _LOCK_SECONDS)
            if not is_locked:
                os.close(fd)
                raise FileExistsError(0, "it is locked", path)
            record = cls(job_id, os.geteuid(), path, fd)
            if record._is_current():
                return record
            record.close()  # a cleaner removed it while we waited

    @classmethod
    def open(cls, path: str, uid: int) -> Record | None:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        except OSError:
            return None
        found = os.fstat(fd)
        if stat.S_ISREG(found.st_mode) and found.st_uid == uid and found.st_nlink == 1:
            return cls(os.path.basename(path).partition(".")[0], uid, path, fd)
        os.close(fd)
        return None

    def add(self, event: str, **fields: object) -> None:
        line = _line(event, fields)
        self._lines += line
        if self.fd >= 0 and os.write(self.fd, line) < len(line):
            raise OSError(0, "the disk is full", self.path)
        if event == "launch":
            self.reserve_room()

    def reserve_room(self) -> None:
        """The job may fill the disk. What a launch or a rank adds later is no more than twice what it began with."""
        if self.path:
            linux.reserve(self.fd, 3 * os.fstat(self.fd).st_size)

    def make_shareable(self) -> None:
        """Move one that lives in memory to a file there, which a fork shares."""
        if self.fd < 0:
            self.fd = linux.memory_file()
            fcntl.fcntl(self.fd, fcntl.F_SETFL, os.O_APPEND)
            os.write(self.fd, self._lines)

    def events_from(self, offset: int) -> tuple[list[Any], int]:
        """Return the events in the whole lines from there on, and where those end."""
        data = os.pread(self.fd, max(os.fstat(self.fd).st_size - offset, 0), offset)
        whole = data[: data.rfind(b"\n") + 1]
        return [event for line in whole.splitlines() for event in _events(line)], offset + len(whole)

    def note(self, event: str, **fields: object) -> None:
        """Like add, for use once the job runs: a missing line only makes cleaning more careful."""
        with suppress(OSError):
            self.add(event, **fields)

    def take(self) -> bool:
        """Give up our share and try to be the only holder."""
        if not self.path:
            return True
        self.release()
        return linux.lock(self.fd, fcntl.LOCK_EX) and self._is_current()

    def release(self) -> None:
        if self.path:
            fcntl.flock(self.fd, fcntl.LOCK_UN)

    def share(self) -> None:
        if self.path:
            linux.lock(self.fd, fcntl.LOCK_SH, _LOCK_SECONDS)

    def _is_current(self) -> bool:
        try:
            return os.path.samestat(os.lstat(self.path), os.fstat(self.fd))
        except OSError:
            return False

    def read(self) -> Job:
        data = os.pread(self.fd, min(os.fstat(self.fd).st_size, _MAX_BYTES), 0) if self.fd >= 0 else self._lines
        try:
            job = self._parse([event for line in data.splitlines() for event in _events(line)])
        except (KeyError, OverflowError, RecursionError, TypeError, ValueError):
            job = None
        if not job or (data and not job.launches):
            raise Damaged("its record is damaged; `mpilaunch clean --discard-damaged` removes it and its directories")
        return job

    def _parse(self, events: list[Any]) -> Job:
        if any(event["version"] != VERSION for event in events):
            raise Unreadable("its record is from another version of mpilaunch")
        launches = [_launch(event) for event in events if event["event"] == "launch"]
        commands = {e["parent"]: (int(e["pid"]), int(e["start"])) for e in events if e["event"] == "command"}
        ranks = [(int(event["pid"]), int(event["start"])) for event in events if event["event"] == "rank"]
        members = list(dict.fromkeys([*((launch.pid, launch.start) for launch in launches), *ranks]))
        if not all(0 <= number < 2**64 for pair in (*commands.values(), *members) for number in pair):
            raise ValueError
        ends = {e["pid"]: e["success"] is True for e in events if e["event"] == "end"}
        unended = [(pid, start) for pid, start in members if pid not in ends]
        verdicts = [False, *(event["waits"] is True for event in events if event["event"] == "verdict")]
        succeeded = all(ends.get(pid) for pid, _ in members)
        parts = {str(e["id"]): e["is_running"] is True for e in events if e["event"] == "part"}
        running = frozenset(part for part, is_running in parts.items() if is_running)
        wishes = frozenset(str(event["wish"]) for event in events if event["event"] == "keep")
        killed = any(event.get("killed") is True for event in events) or any(pid in commands for pid, _ in unended)
        plans = tuple(str(event["name"]) for event in events if event["event"] == "plan")
        orders = [(str(event["launch"]), int(event["status"])) for event in events if event["event"] == "order"]
        return Job(
            id=self.id,
            uid=self.uid,
            launches=launches,
            commands=commands,
            unended=unended,
            succeeded=succeeded,
            is_deadlocked=verdicts[-1],
            running_parts=running,
            inner_wishes=wishes,
            was_killed=killed,
            plans=plans,
            orders=dict(reversed(orders)),
        )

    def close(self) -> None:
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1


def _line(event: str, fields: dict[str, object]) -> bytes:
    return json.dumps({"version": VERSION, "event": event, **fields}).encode() + b"\n"


def append(path: str, event: str, **fields: object) -> None:
    """Like Record.note, for a record that exists and that another may hold. The caller must have its owner's uid."""
    with suppress(OSError):
        fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
        try:
            if stat.S_ISREG(os.fstat(fd).st_mode):
                os.write(fd, _line(event, fields))
        finally:
            os.close(fd)


def _events(line: bytes) -> list[Any]:
    """A full disk or a crash cuts a line short, and the next writer goes on where it ends. The torn part is dropped.

    That is safe: a launch whose own line is torn creates nothing, and without an `end` a job counts as failed.
    """
    with suppress(ValueError):
        return [json.loads(line)]
    first, *rest = line.strip(b"\0").split(_LINE_START)  # after a crash, what was not yet written reads as zeros
    if not _LINE_START.startswith(first):
        raise ValueError
    whole = []
    for part in rest:
        with suppress(ValueError):
            whole.append(json.JSONDecoder().raw_decode((_LINE_START + part).decode())[0])
    return whole


def _launch(event: dict[str, Any]) -> Launch:
    launch = Launch(**{name: event[name] for name in Launch._fields if name in event})
    if not all(isinstance(getattr(launch, name), kind) for name, kind in _TYPES.items()):
        raise TypeError
    for text in (*(field for field in launch if isinstance(field, str)), *launch.directories):
        if b"\0" in os.fsencode(text):
            raise ValueError
    if not all(isinstance(pid, int) for pid in launch.ancestors):
        raise ValueError
    if not (0 <= launch.time < 2**40 and launch.grace >= 0):
        raise ValueError
    return launch


def each(directories: list[str], uid: int, suffixes: tuple[str, ...] = (RUNNING,)) -> Iterator[Record]:
    """Open every record in these state directories in turn; each is closed, and so unlocked, before the next."""
    for state_dir in directories:
        try:
            names = sorted(os.listdir(state_dir))
        except OSError:
            continue
        for name in names:
            job_id, suffix = os.path.splitext(name)
            if suffix in suffixes and marker.is_job_id(job_id):
                record = Record.open(os.path.join(state_dir, name), uid)
                if record:
                    try:
                        yield record
                    finally:
                        record.close()


def path_of(job_id: str) -> str:
    """Return the path of this user's record of that job, if it has one on this node."""
    paths = (os.path.join(state_dir, job_id + RUNNING) for state_dir in state_dirs.of_user(os.geteuid()))
    return next(filter(os.path.exists, paths), "")


def find(job_id: str) -> Job | None:
    """This user's job of that id on this node, if it has not been cleaned up."""
    record = Record.open(path_of(job_id), os.geteuid())
    if record:
        with closing(record), suppress(Unreadable):
            return record.read()
    return None


def is_batch_tmpdir(path: str, allocation: str) -> bool:
    """Whether the hooks have made that directory on this node, for that batch job."""
    job = find(os.path.basename(path).partition(".")[0]) if allocation and state_dirs.is_job_path(path) else None
    if not job or path not in job.directories:
        return False
    return any((launch.position, launch.allocation) == (Position.HOOK, allocation) for launch in job.launches)
