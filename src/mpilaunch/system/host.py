"""Which machine this is."""

from __future__ import annotations

import os
import pwd
import resource
import sys
from collections.abc import Iterable, Mapping
from contextlib import suppress

from mpilaunch.errors import Error
from mpilaunch.model import machine
from mpilaunch.model.machine import Host
from mpilaunch.model.plan import Limit
from mpilaunch.system import linux, processes

_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/.singularity.d", "/run/systemd/container", "/ch/environment")
_CONTAINER_VARIABLES = (
    "container",
    "APPTAINER_CONTAINER",
    "SINGULARITY_CONTAINER",
    "KUBERNETES_SERVICE_HOST",
    "SHIFTER_RUNTIME",
)
LIMITS: dict[str, int] = {name: getattr(resource, f"RLIMIT_{name.upper()}") for name in machine.LIMITS}


def gather() -> Host:
    return Host(
        name=os.uname().nodename,
        boot=linux.read("/proc/sys/kernel/random/boot_id").decode().strip(),
        pid_namespace=linux.read_link("/proc/self/ns/pid"),
        uid=os.geteuid(),
        supervised=sys.platform == "linux" and processes.visible(),
        limits={name: resource.getrlimit(which) for name, which in LIMITS.items()},
    )


def by_number(limits: Iterable[Limit]) -> list[tuple[int, int]]:
    return [(LIMITS[limit.name], limit.value) for limit in limits]


def supervised(command: str) -> Host:
    here = gather()
    if not here.supervised:
        raise Error(f"{command} needs Linux, with this PID namespace's own /proc mounted")
    return here


def home(environ: Mapping[str, str]) -> str:
    with suppress(KeyError):
        return environ.get("HOME") or pwd.getpwuid(os.getuid()).pw_dir
    return "/"  # container runtimes give this to a uid that has no passwd entry


def in_container(environ: Mapping[str, str]) -> bool:
    return any(map(os.path.exists, _CONTAINER_FILES)) or any(map(environ.get, _CONTAINER_VARIABLES))
