"""This process's control groups, version 1 or 2, at their usual mount points."""

from __future__ import annotations

import os
from typing import NamedTuple

from mpilaunch.system import linux

_ROOT = "/sys/fs/cgroup"


def _directories(controller: str) -> list[str]:
    """Those of our group and each one above it, innermost first.

    A container often has its own group mounted as the root, so some of them may not exist.
    """
    found = []
    for line in os.fsdecode(linux.read("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            parts = [part for part in path.split("/") if part]
            found += ["/".join([_ROOT, controllers, *parts[:depth]]) for depth in range(len(parts), -1, -1)]
    return found


def _words(directory: str, name: str) -> list[str]:
    return linux.read(f"{directory}/{name}").decode().split()


def _values(controller: str, name: str) -> list[list[str]]:
    """The words of that file in each of those groups that has it."""
    return [words for directory in _directories(controller) if (words := _words(directory, name))]


def _counts(words: list[str]) -> dict[str, int]:
    return dict(zip(words[::2], map(int, words[1::2])))


def cpu_quota() -> float | None:
    """In CPUs."""
    old = zip(_values("cpu", "cpu.cfs_quota_us"), _values("cpu", "cpu.cfs_period_us"))
    pairs = _values("cpu", "cpu.max") + [quota + period for quota, period in old]
    return min((int(quota) / int(period) for quota, period in pairs if quota.isdigit()), default=None)


def cpu_list() -> str:
    found = _values("cpuset", "cpuset.cpus.effective") or _values("cpuset", "cpuset.effective_cpus")
    return found[0][0] if found else ""


class MemoryGroup(NamedTuple):
    limit: int
    directory: str

    def shared(self) -> int:
        """The bytes of shared memory, and of files in a tmpfs, that count against the limit."""
        counts = _counts(_words(self.directory, "memory.stat"))
        return counts.get("total_shmem", counts.get("shmem", 0))  # in version 1, the second leaves inner groups out


def memory_group() -> MemoryGroup | None:
    """The one with the lowest limit, if any has a limit."""
    groups = [
        MemoryGroup(int(word), directory)
        for directory in _directories("memory")
        for word in _words(directory, "memory.max") or _words(directory, "memory.limit_in_bytes")
        if word.isdigit() and int(word) < 2**62
    ]
    return min(groups, default=None)


def memory_limit() -> int | None:
    group = memory_group()
    return group.limit if group else None


def oom_kills() -> int:
    for directory in _directories("memory"):
        if words := _words(directory, "memory.events") or _words(directory, "memory.oom_control"):
            return _counts(words).get("oom_kill", 0)
    return 0
