"""AMD's GPUs, from the topology that the kernel's driver shows in sysfs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mpilaunch.integrations.gpus.base import GpuVendor, cpus_near, select
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.machine import Gpu

_NODES = "/sys/class/kfd/kfd/topology/nodes"
_HIP_VARIABLES = ("HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")  # it reads the first that is set


class Amd(GpuVendor):
    hardware = "AMD GPU"
    signs = (("/dev", "kfd"), ("/sys/module", "amdgpu"))
    devices = ("/dev/kfd",)
    driver = "libhsa-runtime"
    visible_variable = "ROCR_VISIBLE_DEVICES"
    # These index what that one has left. The last is only OpenCL's.
    other_variables = (*_HIP_VARIABLES, "GPU_DEVICE_ORDINAL")

    def visible(self, machine: Machine) -> tuple[Gpu, ...]:
        environ = machine.environ
        left = list(dict.fromkeys(select(_present(machine), environ.get(self.visible_variable))))
        listed = next((environ[name] for name in _HIP_VARIABLES if name in environ), None)
        return tuple(dict.fromkeys(select(left, listed)))

    def has_uncounted(self, machine: Machine) -> bool:
        """A container may have the device without its part of sysfs."""
        is_hidden = any(machine.environ.get(name) in ("", "-1") for name in (self.visible_variable, *_HIP_VARIABLES))
        return machine.is_readable(self.devices[0]) and not machine.entries(_NODES) and not is_hidden

    def showing(self, gpus: Sequence[Gpu], environ: Mapping[str, str]) -> dict[str, str]:
        in_order = ",".join(map(str, range(len(gpus))))
        return super().showing(gpus, environ) | {name: in_order for name in self.other_variables if name in environ}


def _present(machine: Machine) -> list[Gpu]:
    present: list[Gpu] = []
    for node in sorted(filter(str.isdigit, machine.entries(_NODES)), key=int):
        lines = map(str.split, machine.text(f"{_NODES}/{node}/properties").splitlines())
        fields = {line[0]: int(line[1]) for line in lines if len(line) == 2 and line[1].isdigit()}
        # CPUs are nodes too. A scheduler hides other jobs' GPUs by denying their render devices.
        if fields.get("simd_count") and machine.is_readable(f"/dev/dri/renderD{fields.get('drm_render_minor')}"):
            place = fields.get("location_id", 0)
            # The function's bits are left out: a partitioned GPU keeps the partition's number there.
            bus = f"{fields.get('domain', 0):04x}:{place >> 8:02x}:{place >> 3 & 0x1F:02x}.0"
            present.append(Gpu(str(len(present)), cpus_near(bus, machine), f"GPU-{fields.get('unique_id', 0):016x}"))
    return present
