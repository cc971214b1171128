"""Work that no counter of a process shows, since it is done on a GPU or on another machine. That is doubt."""

from __future__ import annotations

import re
import time
from functools import lru_cache

from mpilaunch.clean import kinds
from mpilaunch.integrations import gpus, launchers, prefixes, schedulers
from mpilaunch.system import processes, sockets
from mpilaunch.system.processes import Process

_REMOTE_LAUNCHERS = tuple(
    command.split()[0] for launcher in launchers.ALL if launcher.is_remote for command in launcher.commands
)
_CLIENTS = (*schedulers.SUBMIT_COMMANDS, *prefixes.REMOTE_SHELLS, *prefixes.REMOTE_CLIENTS, *prefixes.CONTAINER_CLIENTS)
_DAEMON = re.compile(rf"\b(?:{'|'.join(map(re.escape, kinds.DAEMONS))})\b")  # "sorted" has "orted" in it
_SSH_PORT = 22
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
        carries_daemon = any(map(_DAEMON.search, processes.argv(process.pid)))
        is_hidden = not (sees_ranks and carries_daemon)
    else:
        is_hidden = (process.name in _REMOTE_LAUNCHERS and not sees_ranks) or _is_ssh_client(process)
    return f"{process.label} may be waiting for work elsewhere" if is_hidden else ""


def _is_ssh_client(process: Process) -> bool:
    """A program may speak the protocol itself, as with Paramiko, Fabric or AsyncSSH."""
    connections = _ssh_connections(int(time.monotonic()))
    return bool(connections) and not connections.isdisjoint(processes.descriptors(process.pid).values())


@lru_cache(maxsize=1)
def _ssh_connections(_second: int) -> frozenset[str]:
    """The table is slow to read, so the processes of one look share it."""
    connected = (socket for socket in sockets.table() if socket.state == sockets.ESTABLISHED)
    return frozenset(f"socket:[{socket.inode}]" for socket in connected if socket.peer_port == _SSH_PORT)
