"""Intel's discrete GPUs, from sysfs. Level Zero counts them in the order of their buses, before an integrated one."""

from __future__ import annotations

import os

from mpilaunch import units
from mpilaunch.integrations.gpus.base import GpuVendor
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.machine import Gpu

_DRM = "/sys/class/drm"
_VENDOR = "0x8086"
_INTEGRATED = "0000:00:02.0"
_LIBRARY_DIRECTORIES = ("/usr/lib/x86_64-linux-gnu", "/usr/lib64", "/usr/lib", "/usr/local/lib")


class Intel(GpuVendor):
    hardware = "Intel GPU"
    devices = ("/dev/dri/render",)
    driver = "libze_intel_gpu"
    visible_variable = "ZE_AFFINITY_MASK"

    def is_present(self, machine: Machine) -> bool:
        return bool(_cards(machine))

    def has_uncounted(self, machine: Machine) -> bool:
        """An integrated one computes too, where its driver is installed."""
        return any(machine.exists(f"{directory}/{self.driver}.so.1") for directory in _LIBRARY_DIRECTORIES)

    def visible(self, machine: Machine) -> tuple[Gpu, ...]:
        has_whole_cards = machine.environ.get("ZE_FLAT_DEVICE_HIERARCHY") == "COMPOSITE"
        present: dict[str, Gpu] = {}
        for card in _cards(machine):
            if machine.is_readable(f"/dev/dri/{card}"):
                near = units.parse_ranges(machine.text(f"{_DRM}/{card}/device/local_cpulist"))
                for _ in range(1 if has_whole_cards else _tiles(card, machine)):
                    index = str(len(present))
                    present[index] = Gpu(index, near)
        listed = machine.environ.get(self.visible_variable)
        if not listed or listed == "default":
            return tuple(present.values())
        # Among whole cards, 0.1 names a tile. An entry that names nothing is passed over.
        names = dict.fromkeys(map(str.strip, listed.split(",")))
        indices = {name: name.partition(".")[0] if has_whole_cards else name for name in names}
        return tuple(present[index]._replace(name=name) for name, index in indices.items() if index in present)


def _cards(machine: Machine) -> list[str]:
    """The names of their render devices."""
    names = [name for name in machine.entries(_DRM) if name.startswith("renderD")]
    ours = [name for name in names if machine.text(f"{_DRM}/{name}/device/vendor").strip() == _VENDOR]
    buses = {name: os.path.basename(machine.real_path(f"{_DRM}/{name}/device")) for name in ours}
    return sorted((name for name in ours if buses[name] != _INTEGRATED), key=buses.__getitem__)


def _tiles(card: str, machine: Machine) -> int:
    """The xe driver lists them under the device, and i915 under its card."""
    device = f"{_DRM}/{card}/device"
    tiles = [name for name in machine.entries(device) if name.startswith("tile")]
    for inner in machine.entries(f"{device}/drm"):
        tiles += [name for name in machine.entries(f"{device}/drm/{inner}/gt") if name.removeprefix("gt").isdigit()]
    return len(tiles) or 1
