"""The CPUs that this process may use, from the kernel alone."""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.system import cgroups, linux

SYSFS = "/sys/devices/system/cpu"


class Cpus(NamedTuple):
    own: frozenset[int] = frozenset()
    pool: int = 0  # how many a node's ranks have between them
    quota: float | None = None
    cores: int = 0  # of the whole machine; 0 if unknown


def parse_list(text: str) -> frozenset[int]:
    spans = (span.partition("-") for span in text.strip().split(",") if span)
    return frozenset(cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1))


def format_list(cpus: Iterable[int]) -> str:
    members = set(cpus)
    firsts, lasts = (sorted(cpu for cpu in members if cpu + step not in members) for step in (-1, 1))
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))


def read_list(path: str) -> frozenset[int]:
    return parse_list(linux.read(path).decode())


def distinct(name: str) -> int:
    """How many different values a topology file has over all CPUs."""
    return len({linux.read(f"{SYSFS}/cpu{cpu}/topology/{name}") for cpu in read_list(f"{SYSFS}/online")} - {b""})


def gather(*, is_rank: bool, count_cores: bool) -> Cpus:
    own = pool = frozenset(os.sched_getaffinity(0))
    if is_rank:
        with suppress(OSError):  # a launcher binds its ranks within its own CPUs, or within the job's cpuset
            theirs = os.sched_getaffinity(os.getppid())
            pool = own | (parse_list(cgroups.cpu_list()) or frozenset(theirs)) & theirs
    return Cpus(own, len(pool), cgroups.cpu_quota(), distinct("thread_siblings_list") if count_cores else 0)
