"""NVIDIA's GPUs, from the driver's files in /proc, or from nvidia-smi where there are none, as under WSL.

A GPU is named by its index, since vLLM and DeepSpeed cannot read a UUID. An index is that of the order of the buses,
which is also CUDA's own order where all GPUs are of one model.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from mpilaunch.integrations.gpus.base import GpuVendor, cpus_near, select
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.machine import Gpu

_DRIVER = "/proc/driver/nvidia/gpus"
_WSL_SMI = "/usr/lib/wsl/lib/nvidia-smi"
_ORDER, _BY_BUS = "CUDA_DEVICE_ORDER", "PCI_BUS_ID"


class Nvidia(GpuVendor):
    hardware = "NVIDIA GPU"
    signs = (("/dev", "nvidia"), ("/dev", "dxg"), ("/sys/module", "nvidia"))
    devices = ("/dev/nvidia", "/dev/dxg")
    driver = "libcuda.so"
    visible_variable = "CUDA_VISIBLE_DEVICES"

    def visible(self, machine: Machine) -> tuple[Gpu, ...]:
        listed = machine.environ.get(self.visible_variable)
        if listed and listed.startswith("MIG-"):  # the parts of a GPU have no index
            return tuple(Gpu(name.strip()) for name in listed.split(",") if name.strip().startswith("MIG-"))
        found = select(_present(machine), listed)
        if len(set(found)) < len(found):  # CUDA finds no device at all if one is named twice
            return ()
        # In an order of the user's choice, an index might be that of a GPU which is not theirs.
        if listed and not _has_indices(listed) and machine.environ.get(_ORDER, _BY_BUS) != _BY_BUS:
            return tuple(gpu._replace(name=gpu.uuid) for gpu in found)
        return tuple(found)

    def has_uncounted(self, machine: Machine) -> bool:
        is_hidden = machine.environ.get(self.visible_variable, "0").strip() in ("", "-1", "NoDevFiles")
        return not is_hidden and _lacks_files(machine) and not _present(machine)

    def showing(self, gpus: Sequence[Gpu], environ: Mapping[str, str]) -> dict[str, str]:
        variables = super().showing(gpus, environ)
        # Indices that the user or a scheduler gave are meant in the order that was in force.
        if _ORDER not in environ and not _has_indices(environ.get(self.visible_variable, "")):
            variables[_ORDER] = _BY_BUS
        return variables


def _has_indices(listed: str) -> bool:
    return listed.strip().removeprefix("+")[:1].isdigit()


def _lacks_files(machine: Machine) -> bool:
    """Whether a GPU's device is there without the driver's files. Some containers hide those too."""
    devices = [name for name in machine.entries("/dev") if re.fullmatch(r"dxg|nvidia\d+", name)]
    return not machine.entries(_DRIVER) and any(machine.is_readable(f"/dev/{name}") for name in devices)


def _listed_by_smi(machine: Machine) -> list[Gpu]:
    smi = machine.which("nvidia-smi") or machine.which(_WSL_SMI)
    listing = machine.output([smi, "--list-gpus"], depends_on=None) if smi else ""
    found = re.findall(r"^GPU (\d+): .*\(UUID: (\S+)\)", listing, re.MULTILINE)
    return [Gpu(index, uuid=uuid) for index, uuid in found]


def _present(machine: Machine) -> list[Gpu]:
    if _lacks_files(machine):
        return _listed_by_smi(machine)
    present: list[Gpu] = []
    for bus in machine.entries(_DRIVER):
        lines = (line.partition(":") for line in machine.text(f"{_DRIVER}/{bus}/information").splitlines())
        fields = {name: value.strip() for name, _, value in lines}
        # This also asks the device cgroup, through which a scheduler hides other jobs' GPUs.
        if machine.is_readable(f"/dev/nvidia{fields.get('Device Minor')}"):
            present.append(Gpu(str(len(present)), cpus_near(bus, machine), fields.get("GPU UUID", "")))
    return present
