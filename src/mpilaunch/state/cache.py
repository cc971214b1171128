"""Node-local answers that cost a subprocess, each kept until a file that it depends on changes."""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from mpilaunch import text
from mpilaunch.state import state_dirs
from mpilaunch.system import deadline, linux, mounts

_BRIEFLY = 60
_LIST_BYTES = 2**20


def _stamp(path: str) -> list[int]:
    if not mounts.answers(path):
        return []
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return []
    return [found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns]


class Cache:
    def __init__(self, state_dir: str, name: str = "cache", entries: int = 200, *, writable: bool = True) -> None:
        self._state_dir, self._directory, self._most_entries = state_dir, f"{state_dir}/{name}", entries
        self._writable = writable and bool(state_dir)

    @classmethod
    def existing(cls, *, writable: bool = True) -> Cache:
        """For use before a launch has judged the disks. It keeps nothing until a state directory exists."""
        return cls(state_dirs.own(), writable=writable)

    def _path(self, key: object) -> str:
        return f"{self._directory}/{text.digest(json.dumps(key))}"

    def get(self, key: object) -> Any:
        if not state_dirs.is_state_dir(self._state_dir, os.geteuid()):
            return None
        with suppress(KeyError, TypeError, ValueError):
            entry = json.loads(linux.read(self._path(key)))
            fresh = entry["until"] is None or time.time() < entry["until"]
            if fresh and entry["key"] == json.dumps(key) and all(_stamp(p) == s for p, s in entry["files"]):
                return entry["value"]
        return None

    def put(self, key: object, value: object, files: Iterable[str] | None, seconds: float = _BRIEFLY) -> None:
        """Without files to depend on, it is kept for that time: by default, enough for a job's other ranks."""
        stamps = [[path, _stamp(path)] for path in dict.fromkeys(files or ())]
        until = time.time() + seconds if files is None else None
        with suppress(OSError):
            if self._open():
                self.prune()
                # A torn entry reads as a miss, so there is no temporary file that a kill could leave.
                with open(self._path(key), "w") as file:
                    json.dump({"key": json.dumps(key), "value": value, "files": stamps, "until": until}, file)

    def append(self, key: object, value: object) -> None:
        """Add to a list, which many may do at once without taking turns. A full list starts again."""
        with suppress(OSError):
            if self._open():
                with open(self._path(key), "ab", buffering=0) as file:
                    size = file.tell()
                    if size > _LIST_BYTES:
                        file.truncate(0)
                    file.write(json.dumps(value).encode() + b"\n")
                if not size:
                    self.prune()

    def appended(self, key: object) -> list[Any]:
        values = []
        if state_dirs.is_state_dir(self._state_dir, os.geteuid()):
            for line in linux.read(self._path(key)).splitlines():
                with suppress(ValueError):
                    values.append(json.loads(line))
        return values

    def mark(self, key: object) -> None:
        """Note that something has happened, in a way that works on a full disk. Raises OSError if even that fails."""
        if self._open():
            os.close(os.open(self._path(key), os.O_RDONLY | os.O_CREAT, 0o600))

    def is_marked(self, key: object) -> bool:
        return os.path.lexists(self._path(key))

    def ask(self, key: object, work: Callable[[], tuple[Any, Iterable[str] | None]], timeout: float) -> Any:
        """Of many ranks that ask at once, one does the work."""
        value = self.get(key)
        if value is not None:
            return value
        with self.turn(key, timeout):
            value = self.get(key)
            if value is None:
                value, files = work()
                self.put(key, value, files)
            return value

    @contextmanager
    def turn(self, key: object, timeout: float) -> Iterator[None]:
        fd = -1
        try:
            with suppress(OSError):
                if self._open():
                    fd = os.open(self._path(key), os.O_RDONLY | os.O_CREAT, 0o600)
                    with deadline.extended(timeout):
                        linux.lock(fd, fcntl.LOCK_EX, timeout)
            yield
        finally:
            if fd >= 0:
                os.close(fd)

    def _open(self) -> bool:
        if self._writable:
            state_dirs.make(self._state_dir)
            state_dirs.make_private(self._directory)
        return self._writable

    def prune(self) -> None:
        entries = [entry for entry in os.scandir(self._directory) if entry.is_file()]
        if len(entries) > self._most_entries:
            for entry in sorted(entries, key=lambda entry: entry.stat().st_mtime)[: self._most_entries // 2]:
                os.unlink(entry.path)
