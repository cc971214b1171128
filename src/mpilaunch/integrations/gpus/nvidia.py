"""NVIDIA's GPUs, from the driver's files in /proc."""

from __future__ import annotations

from mpilaunch import units
from mpilaunch.integrations.gpus.base import GpuVendor
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.machine import Gpu

_DRIVER = "/proc/driver/nvidia/gpus"


class Nvidia(GpuVendor):
    hardware = "NVIDIA GPU"
    signs = (("/dev", "nvidia"), ("/dev", "dxg"), ("/sys/module", "nvidia"))
    visible_variable = "CUDA_VISIBLE_DEVICES"

    def visible(self, machine: Machine) -> tuple[Gpu, ...]:
        present: list[Gpu] = []
        for bus in machine.entries(_DRIVER):
            lines = (line.partition(":") for line in machine.text(f"{_DRIVER}/{bus}/information").splitlines())
            fields = {name: value.strip() for name, _, value in lines}
            # This also asks the device cgroup, through which a scheduler hides other jobs' GPUs.
            if machine.is_readable(f"/dev/nvidia{fields.get('Device Minor')}"):
                uuid = fields.get("GPU UUID", "?")
                near = units.parse_ranges(machine.text(f"/sys/bus/pci/devices/{bus.lower()}/local_cpulist"))
                present.append(Gpu(str(len(present)) if "?" in uuid else uuid, near))
        return select(present, machine.environ.get(self.visible_variable))


def select(present: list[Gpu], listed: str | None) -> tuple[Gpu, ...]:
    """CUDA stops at the first entry that names no GPU. It numbers GPUs of one model in the order of their buses."""
    if listed is None:
        return tuple(present)
    found = []
    for name in map(str.strip, listed.split(",")):
        matches = [
            gpu
            for index, gpu in enumerate(present)
            if name == str(index) or (name.startswith("GPU-") and gpu.name.startswith(name))
        ]
        if not matches and not name.startswith("MIG-"):
            break
        found.append(Gpu(name, matches[0].near if matches else frozenset()))
    return tuple(found)
