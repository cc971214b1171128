"""GPUs and fabrics, from /dev, /proc and /sys. No driver is opened, so CUDA stays uninitialised."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from mpilaunch.system import cpus, linux

VISIBLE = "CUDA_VISIBLE_DEVICES"
_DRIVER = "/proc/driver/nvidia/gpus"
RDMA = "InfiniBand, RoCE or EFA"
# kind: directories, each with how the name of an entry that shows such hardware begins
_SIGNS: dict[str, dict[str, str | tuple[str, ...]]] = {
    RDMA: {"/sys/class/infiniband": "", "/sys/class/infiniband_verbs": "uverbs", "/dev/infiniband": ""},
    "Omni-Path or TrueScale": {"/dev": ("hfi1", "ipath")},
    "Slingshot": {"/sys/class/cxi": "", "/dev": "cxi"},
    "Aries": {"/dev": "kgni"},
    "usNIC": {"/sys/class/usnic_verbs": ""},
    "BXI": {"/dev": "bxi"},
    "NVIDIA GPU": {"/dev": ("nvidia", "dxg"), "/sys/module": "nvidia"},
    "AMD GPU": {"/dev": "kfd", "/sys/module": "amdgpu"},
    "another GPU or accelerator": {"/dev/dri": "render", "/dev/accel": "", "/dev": ("neuron", "accel", "hl")},
    "KNEM or XPMEM": {"/dev": ("knem", "xpmem")},
}
FABRICS = tuple(_SIGNS)[:6]
GPUS = ("NVIDIA GPU", "AMD GPU")
UNKNOWN = "unknown hardware"


class Gpu(NamedTuple):
    name: str  # as CUDA_VISIBLE_DEVICES takes it
    near: frozenset[int] = frozenset()  # CPUs


def _entries(directory: str) -> list[str]:
    try:
        return sorted(os.listdir(directory))
    except OSError:
        return []


def hardware() -> tuple[str, ...]:
    """Without sysfs nothing is provably absent."""
    listed = {path: _entries(path) for path in {path for signs in _SIGNS.values() for path in signs}}
    found = [
        kind
        for kind, signs in _SIGNS.items()
        if any(name.startswith(start) for path, start in signs.items() for name in listed[path])
    ]
    return tuple(found if os.path.isdir("/sys/class/net") else [*found, UNKNOWN])


def gpus(environ: Mapping[str, str]) -> tuple[Gpu, ...]:
    """NVIDIA's, as the job will see them. access() also asks the device cgroup, as Slurm sets it up."""
    present: list[Gpu] = []
    for bus in _entries(_DRIVER):
        lines = (line.partition(":") for line in os.fsdecode(linux.read(f"{_DRIVER}/{bus}/information")).splitlines())
        fields = {name: value.strip() for name, _, value in lines}
        if os.access(f"/dev/nvidia{fields.get('Device Minor')}", os.R_OK):
            uuid = fields.get("GPU UUID", "?")
            near = cpus.read_list(f"/sys/bus/pci/devices/{bus.lower()}/local_cpulist")
            present.append(Gpu(str(len(present)) if "?" in uuid else uuid, near))
    return visible(present, environ.get(VISIBLE))


def visible(present: list[Gpu], listed: str | None) -> tuple[Gpu, ...]:
    """CUDA stops at the first entry that names no GPU. Like GPUs are numbered in the order of their buses."""
    if listed is None:
        return tuple(present)
    found = []
    for name in map(str.strip, listed.split(",")):
        matches = [
            gpu
            for index, gpu in enumerate(present)
            if name == str(index) or (name[:4] == "GPU-" and gpu.name.startswith(name))
        ]
        if not matches and not name.startswith("MIG-"):
            break
        found.append(Gpu(name, matches[0].near if matches else frozenset()))
    return tuple(found)
