"""What the parent notes while the job runs: how full its file systems get, and whether it has stalled."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from mpilaunch.inspection import launchers
from mpilaunch.system import cgroups, linux
from mpilaunch.system.processes import Process

_FILL_RATE = 2**31  # bytes a second; a file system is looked at about as often as it could fill up
_IDLE_SHARE = 0.02  # of one core
_TICKS = os.sysconf("SC_CLK_TCK")
# While one of these runs, the work may be going on where we cannot see it.
_STAND_INS = (*launchers.REMOTE_FAMILIES, *launchers.SUBMITTERS, "docker", "podman")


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
                return found.f_bavail * found.f_frsize if found.f_favail or not found.f_files else 0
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

    def look(self) -> float:
        """Return how long the next look can wait."""
        for space in self.spaces:
            space.look()
        shortest = 0.02 if time.monotonic() - self._since < 30 else 0.2
        return min(2, max(shortest, min((space.last for space in self.spaces), default=2**62) / _FILL_RATE))


class Stall:
    """Any doubt counts as work: a process that comes, goes or is stopped, or a pause of our own."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.pause = seconds, min(max(seconds / 8, 0.1), 15)
        self._state: object = None
        self._cpu = 0
        self._since = self._looked = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._looked + self.pause

    def is_over(self, members: list[Process]) -> bool:
        now = time.monotonic()
        state = {(each.pid, each.start): linux.read(f"/proc/{each.pid}/io") for each in members}
        cpu = sum(each.cpu for each in members)
        unclear = now - self._looked > 2 * self.pause + 1 or any(
            p.state in "Tt" or p.name in _STAND_INS for p in members
        )
        if unclear or state != self._state or cpu - self._cpu > max(2, _IDLE_SHARE * self.seconds * _TICKS):
            self._state, self._cpu, self._since = state, cpu, now
        self._looked = now
        return now - self._since >= self.seconds
