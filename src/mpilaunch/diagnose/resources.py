"""What the parent notes while the job runs: how full its file systems get, and whether memory runs out."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from contextlib import suppress

from mpilaunch.system import cgroups, files, linux, processes

_SIBLINGS = 4  # a pipeline's processes are among its shell's latest children
_FILL_RATE = 2**31  # bytes a second; a file system is looked at about as often as it could fill up


class Space:
    """The least free space that a directory had. A failed job frees its files as it exits."""

    def __init__(self, path: str) -> None:
        self.path, self.size = path, 0
        self.least = self.last = self._free()

    def _free(self) -> int:
        with suppress(OSError):
            found = os.statvfs(self.path)
            self.size = found.f_blocks * found.f_frsize
            if self.size:
                has_inodes = found.f_favail or not found.f_files
                return found.f_bavail * found.f_frsize if has_inodes else 0
        return 2**62

    def look(self) -> None:
        self.last = self._free()
        self.least = min(self.least, self.last)

    @property
    def ran_full(self) -> bool:
        return self.least < min(self.size // 50, 2**24)


class ResourceMonitor:
    def __init__(self, paths: list[str]) -> None:
        self.began, self._since = time.time(), time.monotonic()
        self.spaces = [Space(path) for path in dict.fromkeys(paths)]
        self.oom_kills = cgroups.oom_kills()
        streams = ("/proc/self/fd/2", "/proc/self/fd/1")
        self.outputs = {path: os.path.getsize(path) for path in streams if os.path.isfile(path)}
        self.exceptions: int | None = None
        with suppress(OSError):
            self.exceptions = linux.memory_file(
                "mpilaunch-exceptions"
            )  # the hook and diagnose/notes.py find it by its name
        self.copies = _copies(streams)

    def look(self) -> float:
        """Return how long the next look can wait."""
        for space in self.spaces:
            space.look()
        shortest = 0.02 if time.monotonic() - self._since < 30 else 0.2
        return min(2, max(shortest, min((space.last for space in self.spaces), default=2**62) / _FILL_RATE))


def _copies(streams: Iterable[str]) -> dict[str, int]:
    """The files to which a `tee` beside us copies our output, and their present sizes."""
    pipes = {target for target in map(linux.read_link, streams) if target.startswith("pipe:")}
    found: dict[str, int] = {}
    for parent in (os.getppid(), os.getpid()) if pipes else ():
        for pid in linux.read(f"/proc/{parent}/task/{parent}/children").split()[-_SIBLINGS:]:
            process = f"/proc/{int(pid)}"
            if linux.read(f"{process}/comm") == b"tee\n" and linux.read_link(f"{process}/fd/0") in pipes:
                targets = [path for fd, path in processes.descriptors(int(pid)).items() if fd > 2]
                found |= {path: os.path.getsize(path) for path in targets[:1] if files.is_file(path)}
    return found
