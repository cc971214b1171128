"""The machine's layout: from hwloc, in a process of its own, or else from sysfs."""

from __future__ import annotations

import glob
import os
import re
import subprocess
import sys
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from mpilaunch import units
from mpilaunch.facts import library
from mpilaunch.model.site import Device, Topology
from mpilaunch.system import cpus, files, linux
from mpilaunch.text import last

SYSTEM_HWLOC = "libhwloc.so.15"
_PCI_KINDS = {b"0x0302": "gpu", b"0x0300": "gpu", b"0x0380": "gpu", b"0x0200": "nic", b"0x0207": "nic"}
_GPU_VENDORS = (b"0x10de", b"0x1002")  # others' display controllers are a server's console


def gather(hwloc: str, environ: Mapping[str, str], seconds: float) -> Topology:
    output, finished = _load(hwloc, environ, seconds)
    for report in library.reports(output):
        packages, numa_nodes, cores, threads = report["counts"]
        devices = [Device(**fields) for fields in report["devices"]]
        return Topology(hwloc, packages, numa_nodes, cores, threads, report["binding"], devices)
    if finished:
        return _from_sysfs()
    # hwloc says which components it will use, but not which one it is in. So leave out each in turn.
    names = list(dict.fromkeys(re.findall(r"Enabling discovery component `(\w+)'", output)))

    def cures(name: str) -> bool:
        kept = [
            component for component in environ.get("HWLOC_COMPONENTS", "").split(",") if component not in ("", name)
        ]
        return _load(hwloc, {**environ, "HWLOC_COMPONENTS": ",".join([f"-{name}", *kept])}, seconds)[1]

    with ThreadPoolExecutor(len(names) or 1) as pool:
        cured = [name for name, done in zip(names, pool.map(cures, names)) if done]
    return _from_sysfs()._replace(hangs=True, culprit=last(cured))


def _load(hwloc: str, environ: Mapping[str, str], seconds: float) -> tuple[str, bool]:
    argv = [sys.executable, "-IBS", os.path.join(files.INJECTED, "topology.py"), hwloc]
    given = {**environ, "HWLOC_COMPONENTS_VERBOSE": "1"}
    try:
        done = subprocess.run(argv, env=given, stdin=subprocess.DEVNULL, capture_output=True, timeout=seconds)
    except subprocess.TimeoutExpired as expired:
        return os.fsdecode(expired.stderr or b""), False
    return os.fsdecode(done.stdout), True


def _from_sysfs() -> Topology:
    devices = []
    for path in sorted(glob.glob("/sys/bus/pci/devices/*")):
        kind = _PCI_KINDS.get(linux.read(f"{path}/class")[:6])
        if kind == "nic" or (kind and linux.read(f"{path}/vendor").startswith(_GPU_VENDORS)):
            named = [*glob.glob(f"{path}/net/*"), *glob.glob(f"{path}/*/net/*"), *glob.glob(f"{path}/infiniband/*")]
            near, numa = (linux.read(f"{path}/{name}").decode().strip() for name in ("local_cpulist", "numa_node"))
            devices.append(
                Device(kind, "/".join(map(os.path.basename, named or [path])), near, numa.replace("-1", "0"))
            )
    return Topology(
        source="sysfs",
        packages=cpus.distinct("physical_package_id"),
        numa_nodes=len(cpus.read_list("/sys/devices/system/node/online")) or 1,
        cores=cpus.distinct("thread_siblings_list"),
        threads=len(cpus.read_list(f"{cpus.SYSFS}/online")),
        binding=units.format_ranges(os.sched_getaffinity(0)),
        devices=devices,
    )
