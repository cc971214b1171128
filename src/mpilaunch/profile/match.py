"""A profile's `match`: whether it is meant for this machine."""

from __future__ import annotations

import os
from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from mpilaunch.integrations import gpus, schedulers
from mpilaunch.model.profile import Setting
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import host


class Machine(NamedTuple):
    hostname: str
    partition: str
    gpu: bool
    container: bool


def gather(environ: Mapping[str, str]) -> Machine:
    partition = next(iter(schedulers.queue_variables(environ).values()), "")
    has_gpu = bool(gpus.present(LocalMachine(environ)))
    return Machine(os.uname().nodename, partition, has_gpu, host.in_container(environ))


def fits(settings: Mapping[str, Setting], machine: Machine) -> bool:
    """Every condition must hold, and there must be one."""

    def holds(name: str, wanted: bool | list[str]) -> bool:
        actual = getattr(machine, name)
        if isinstance(wanted, bool):
            return bool(actual == wanted)
        spellings = {actual, actual.partition(".")[0] if name == "hostname" else actual} - {""}
        return any(fnmatchcase(spelling, pattern) for spelling in spellings for pattern in wanted)

    conditions = {key[len("match.") :]: each.value for key, each in settings.items() if key.startswith("match.")}
    return bool(conditions) and all(holds(name, wanted) for name, wanted in conditions.items())
