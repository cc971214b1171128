"""The interface of a GPU vendor. No driver is ever opened, so that the job finds its GPUs uninitialised."""

from __future__ import annotations

from mpilaunch.integrations.machine import Machine
from mpilaunch.model.machine import Gpu

# Each pair is a directory, and how the name of an entry in it begins that shows such hardware.
Signs = tuple[tuple[str, str], ...]


class GpuVendor:
    hardware = ""  # how `doctor` names it
    signs: Signs = ()
    visible_variable = ""  # limits a process to some of the GPUs

    def visible(self, machine: Machine) -> tuple[Gpu, ...] | None:
        """The GPUs as the job will see them; None if they cannot be listed."""
        return None


def shows(machine: Machine, signs: Signs) -> bool:
    return any(name.startswith(start) for directory, start in signs for name in machine.entries(directory))
