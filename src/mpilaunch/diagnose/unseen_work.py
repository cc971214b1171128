"""Work that no counter of a process shows, since it is done on a GPU or on another machine. That is doubt."""

from __future__ import annotations

import re

from mpilaunch.clean import kinds
from mpilaunch.integrations import gpus, launchers, prefixes, schedulers
from mpilaunch.system import processes
from mpilaunch.system.processes import Process

_REMOTE_LAUNCHERS = tuple(
    command.split()[0] for launcher in launchers.ALL if launcher.is_remote for command in launcher.commands
)
_CLIENTS = (*schedulers.SUBMIT_COMMANDS, *prefixes.REMOTE_SHELLS, *prefixes.REMOTE_CLIENTS, *prefixes.CONTAINER_CLIENTS)
_GPU_DEVICES = tuple(device for vendor in gpus.ALL for device in vendor.devices)
_GPU_DRIVERS = re.compile("|".join(re.escape(f"/{vendor.driver}") for vendor in gpus.ALL).encode())


def on_gpu(process: Process) -> str:
    """Return a sentence if the process may be waiting for its GPU, and else nothing."""
    has_device = any(target.startswith(_GPU_DEVICES) for target in processes.descriptors(process.pid).values())
    if has_device or _GPU_DRIVERS.search(processes.maps(process.pid)):
        return f"{process.label} may be waiting for its GPU"
    return ""


def elsewhere(process: Process, *, sees_ranks: bool) -> str:
    """Return a sentence if the process stands for work in another place, and else nothing.

    Where the ranks of all nodes are seen, a launcher hides nothing, and neither does the ssh that carries its daemon.
    """
    if process.name in _CLIENTS:
        carries_daemon = any(name in word for word in processes.argv(process.pid) for name in kinds.DAEMONS)
        is_hidden = not (sees_ranks and carries_daemon)
    else:
        is_hidden = process.name in _REMOTE_LAUNCHERS and not sees_ranks
    return f"{process.label} may be waiting for work elsewhere" if is_hidden else ""
