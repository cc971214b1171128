"""The registry of GPU vendors."""

from __future__ import annotations

from mpilaunch.integrations.gpus.amd import Amd
from mpilaunch.integrations.gpus.base import GpuVendor, shows
from mpilaunch.integrations.gpus.nvidia import Nvidia
from mpilaunch.integrations.machine import Machine

ALL: tuple[GpuVendor, ...] = (Nvidia(), Amd())


def present(machine: Machine) -> list[GpuVendor]:
    return [vendor for vendor in ALL if shows(machine, vendor.signs)]
