"""The CPUs that this process may use, from the kernel alone."""

from __future__ import annotations

import os
from contextlib import suppress

from mpilaunch import units
from mpilaunch.model.machine import Cpus
from mpilaunch.system import cgroups, linux

SYSFS = "/sys/devices/system/cpu"

_EXTENSIONS = {"avx": "AVX", "avx2": "AVX2", "avx512f": "AVX-512"}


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


def processor() -> str:
    """Return its model, with the first of the usual vector extensions that it lacks. Empty if the kernel names none."""
    lines = (line.partition(":") for line in linux.read("/proc/cpuinfo", 2**14).decode(errors="replace").splitlines())
    fields = {name.strip(): " ".join(value.split()) for name, _, value in lines}
    flags, model = fields.get("flags", "").split(), fields.get("model name", "")
    lacked = [name for flag, name in _EXTENSIONS.items() if flags and flag not in flags]
    return f"{model}, which has no {lacked[0]}" if model and lacked else model
