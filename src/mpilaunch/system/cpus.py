"""The CPUs that this process may use, from the kernel alone."""

from __future__ import annotations

import os
from contextlib import suppress

from mpilaunch import units
from mpilaunch.model.machine import Cpus
from mpilaunch.system import cgroups, linux

SYSFS = "/sys/devices/system/cpu"


def read_list(path: str) -> frozenset[int]:
    return units.parse_ranges(linux.read(path).decode())


def distinct(name: str) -> int:
    """How many different values a topology file has over all CPUs."""
    return len({linux.read(f"{SYSFS}/cpu{cpu}/topology/{name}") for cpu in read_list(f"{SYSFS}/online")} - {b""})


def gather(*, is_rank: bool, count_cores: bool) -> Cpus:
    own = pool = frozenset(os.sched_getaffinity(0))
    if is_rank:
        with suppress(OSError):  # a launcher binds its ranks within its own CPUs, or within the job's cpuset
            theirs = os.sched_getaffinity(os.getppid())
            pool = own | (units.parse_ranges(cgroups.cpu_list()) or frozenset(theirs)) & theirs
    return Cpus(own, len(pool), cgroups.cpu_quota(), distinct("thread_siblings_list") if count_cores else 0)
