"""Whom a stuck process is waiting for: its connections to others, and where it sleeps."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.system import linux, processes
from mpilaunch.system.processes import Process

_ON_FILES = ("read", "write", "pipe", "sock", "sk_wait", "unix_", "inet_", "locks_", "flock", "wait_woken")


class Connection(NamedTuple):
    process: Process
    address: str
    port: int
    holder: str  # who listens there, if it is a process that we may look at

    @property
    def text(self) -> str:
        return f"{self.process.name} -> {self.address}:{self.port}, held by {self.holder or 'an unknown process'}"


def connections(group: Iterable[Process]) -> list[Connection]:
    """The group's outgoing TCP connections to anything outside it."""
    import psutil  # only a job that has hung pays for this import

    members = {process.pid: process for process in group}
    with suppress(psutil.Error, OSError):
        table = psutil.net_connections("tcp")
        listeners = {
            socket.laddr[1]: socket.pid for socket in table if socket.status == psutil.CONN_LISTEN and socket.laddr
        }
        return [
            Connection(
                members[connection.pid],
                connection.raddr[0],
                connection.raddr[1],
                _describe(listeners.get(connection.raddr[1])),
            )
            for connection in table
            if connection.pid in members and connection.raddr and connection.laddr
            if connection.laddr[1] not in listeners and listeners.get(connection.raddr[1]) not in members
        ]
    return []


def _describe(pid: int | None) -> str:
    process = processes.read(pid) if pid else None
    return process.label if process else ""


def kernel_function(process: Process) -> str:
    return linux.read(f"/proc/{process.pid}/wchan").decode().strip("0")


def sleeping_place(process: Process) -> str:
    """The kernel function that it sleeps in, and the file that the system call is about, if any."""
    function = kernel_function(process)
    call = linux.read(f"/proc/{process.pid}/syscall").split()
    is_on_file = any(word in function for word in _ON_FILES)  # elsewhere the first argument is no descriptor
    file = linux.read_link(f"/proc/{process.pid}/fd/{int(call[1], 16)}") if len(call) > 3 and is_on_file else ""
    where = f" in {function}" if function else ""
    return f"{process.label} is in state {process.state}{where}" + (f", on {file}" if file else "")
