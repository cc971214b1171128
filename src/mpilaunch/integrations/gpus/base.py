"""The interface of a GPU vendor. No driver is ever opened, so that the job finds its GPUs uninitialised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mpilaunch import units
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.machine import Gpu
from mpilaunch.text import whole_number

# Each pair is a directory, and how the name of an entry in it begins that shows such hardware.
Signs = tuple[tuple[str, str], ...]


class GpuVendor:
    hardware = ""  # how `doctor` names it
    signs: Signs = ()
    devices: tuple[str, ...] = ()  # how the paths begin that a process holds open while it uses such a GPU
    driver = ""  # how the name of the library begins through which it does so
    visible_variable = ""  # limits a process to some of the GPUs
    other_variables: tuple[str, ...] = ()  # so do these

    def is_present(self, machine: Machine) -> bool:
        return shows(machine, self.signs)

    def visible(self, machine: Machine) -> tuple[Gpu, ...]:
        """The GPUs as the job will see them."""
        raise NotImplementedError

    def has_uncounted(self, machine: Machine) -> bool:
        """Whether the job may be able to use a GPU that `visible` cannot know of."""
        return False

    def showing(self, gpus: Sequence[Gpu], environ: Mapping[str, str]) -> dict[str, str]:
        """The variables with which a process sees just these, in this order."""
        return {self.visible_variable: ",".join(gpu.name for gpu in gpus)}


def shows(machine: Machine, signs: Signs) -> bool:
    return any(name.startswith(start) for directory, start in signs for name in machine.entries(directory))


def cpus_near(bus: str, machine: Machine) -> frozenset[int]:
    return units.parse_ranges(machine.text(f"/sys/bus/pci/devices/{bus.lower()}/local_cpulist"))


def select(present: Sequence[Gpu], listed: str | None) -> list[Gpu]:
    """Those that a list of indices and UUIDs names. It ends at the first entry that names none."""
    if listed is None:
        return list(present)
    found = []
    for name in map(str.strip, listed.split(",")):
        index = whole_number(name.removeprefix("+"))
        matches = [
            gpu
            for at, gpu in enumerate(present)
            if at == index or (name.startswith("GPU-") and gpu.uuid.startswith(name))
        ]
        if not matches:
            break
        found.append(matches[0])
    return found
