"""This process's control groups, version 1 or 2, at their usual mount points."""

from __future__ import annotations

import os

from mpilaunch.system import linux

_ROOT = "/sys/fs/cgroup"


def _values(controller: str, name: str) -> list[list[str]]:
    """The words of that file in our group and each one above it, innermost first.

    A container often has its own group mounted as the root, so paths that do not exist are passed over.
    """
    found = []
    for line in os.fsdecode(linux.read("/proc/self/cgroup")).splitlines():
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(",") or not controllers:
            parts = [part for part in path.split("/") if part]
            paths = ("/".join([_ROOT, controllers, *parts[:depth], name]) for depth in range(len(parts), -1, -1))
            found += [words for path in paths if (words := linux.read(path).decode().split())]
    return found


def cpu_quota() -> float | None:
    """In CPUs."""
    old = zip(_values("cpu", "cpu.cfs_quota_us"), _values("cpu", "cpu.cfs_period_us"))
    pairs = _values("cpu", "cpu.max") + [quota + period for quota, period in old]
    return min((int(quota) / int(period) for quota, period in pairs if quota.isdigit()), default=None)


def cpu_list() -> str:
    found = _values("cpuset", "cpuset.cpus.effective") or _values("cpuset", "cpuset.effective_cpus")
    return found[0][0] if found else ""


def memory_limit() -> int | None:
    found = _values("memory", "memory.max") + _values("memory", "memory.limit_in_bytes")
    return min((int(words[0]) for words in found if words[0].isdigit() and int(words[0]) < 2**62), default=None)


def oom_kills() -> int:
    for words in _values("memory", "memory.events")[:1] or _values("memory", "memory.oom_control")[:1]:
        return int(dict(zip(words[::2], words[1::2])).get("oom_kill", 0))
    return 0
