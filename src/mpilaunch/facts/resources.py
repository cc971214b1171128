"""The cores and GPUs that this process may use."""

from __future__ import annotations

import os
from collections.abc import Mapping

from mpilaunch import units
from mpilaunch.facts import node
from mpilaunch.model.machine import Gpu
from mpilaunch.model.start import Core, Resources
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import cgroups, cpus, files, linux

_NUMA_NODES = "/sys/devices/system/node"


def gather(environ: Mapping[str, str]) -> Resources:
    if not hasattr(os, "sched_getaffinity"):
        return Resources(tuple(Core(frozenset([cpu])) for cpu in range(os.cpu_count() or 1)))
    own = frozenset(os.sched_getaffinity(0))
    allowed = units.parse_ranges(cgroups.cpu_list()) or cpus.read_list(f"{cpus.SYSFS}/online")
    return Resources(cores(own), visible_gpus(environ), cgroups.cpu_quota(), is_narrowed=own < allowed)


def visible_gpus(environ: Mapping[str, str]) -> tuple[Gpu, ...]:
    return node.gather_hardware(LocalMachine(environ), list_gpus=True).gpus or ()


def cores(own: frozenset[int]) -> tuple[Core, ...]:
    numbers = [int(name[4:]) for name in files.entries(_NUMA_NODES) if name[:4] == "node" and name[4:].isdigit()]
    numa = {cpu: number for number in numbers for cpu in cpus.read_list(f"{_NUMA_NODES}/node{number}/cpulist")}
    found: dict[frozenset[int], Core] = {}
    for cpu in sorted(own):
        topology = f"{cpus.SYSFS}/cpu{cpu}/topology"
        threads = own & cpus.read_list(f"{topology}/thread_siblings_list") | {cpu}
        if threads not in found:
            package = int(linux.read(f"{topology}/physical_package_id") or 0)
            found[threads] = Core(threads, numa.get(cpu, 0), package)
    return tuple(sorted(found.values(), key=lambda core: (core.package, core.numa)))
