"""TCP sockets and network interfaces, from /proc. Nothing here connects to anything."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.system import linux, processes

ESTABLISHED, CLOSE_WAIT, LISTEN = 1, 8, 10
X_PORTS = range(6000, 6010)  # what hwloc's gl component tries
_BRIDGES = ("docker", "virbr", "podman", "cni", "lxcbr", "lxdbr")  # these have the same address on every host


class Socket(NamedTuple):
    port: int
    peer_port: int
    state: int
    inode: int
    address: str = ""  # both as /proc writes them
    peer_address: str = ""
    retries: int = 0  # how often in a row it has sent something again


def table(process: int | str = "self") -> list[Socket]:
    """All sockets in that process's network namespace."""
    rows = [
        line.split()
        for name in ("tcp", "tcp6")
        for line in linux.read(f"/proc/{process}/net/{name}").split(b"\n")[1:-1]
    ]
    return [_socket(row) for row in rows]


def _socket(row: list[bytes]) -> Socket:
    address, _, port = row[1].decode().partition(":")
    peer_address, _, peer_port = row[2].decode().partition(":")
    return Socket(
        int(port, 16), int(peer_port, 16), int(row[3], 16), int(row[9]), address, peer_address, int(row[6], 16)
    )


def of(pid: int) -> list[Socket]:
    held = set(processes.descriptors(pid).values())
    return [socket for socket in table(pid) if f"socket:[{socket.inode}]" in held]


def count() -> int:
    """How many IPv4 sockets there are; far cheaper than the table."""
    return int(linux.read("/proc/net/sockstat").partition(b"TCP: inuse ")[2].partition(b" ")[0] or 0)


def listener(port: int) -> str:
    """Who listens on a port, if it is a process that we may look at."""
    import psutil  # only a launch that has found a fault pays for this import

    with suppress(psutil.Error, OSError):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.laddr and connection.laddr[1] == port:
                process = processes.read(connection.pid) if connection.pid else None
                return process.label if process else ""
    return ""


def interface_names() -> tuple[str, ...]:
    rows = os.fsdecode(linux.read("/proc/self/net/dev")).splitlines()[2:]
    return tuple(row.partition(":")[0].strip() for row in rows)


def has_address() -> bool:
    """Whether one is up with an IPv4 address. A loopback that is down has no route."""
    path = "/proc/net/fib_trie"
    return b"LOCAL" in linux.read(path, 2**16) or not os.access(path, os.R_OK)


def private_bridges() -> tuple[str, ...]:
    routes = os.fsdecode(linux.read("/proc/net/route")).splitlines()[1:]
    return tuple(sorted({route.split()[0] for route in routes if route.startswith(_BRIDGES)}))
