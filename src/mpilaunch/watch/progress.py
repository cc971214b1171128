"""Counters that show whether ranks move. Waiting MPI ranks spin, so CPU time alone would say nothing."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache

from mpilaunch import text
from mpilaunch.clean import kinds
from mpilaunch.facts import node
from mpilaunch.integrations import gpus, launchers, mpi, prefixes, schedulers
from mpilaunch.model.watch import RankView
from mpilaunch.processes import roles
from mpilaunch.processes.roles import Member
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import linux, memory, processes, sockets, traffic
from mpilaunch.system.processes import Process

_TICKS = os.sysconf("SC_CLK_TCK")
_GLANCED_RANKS = 2
_REMOTE_LAUNCHERS = tuple(
    command.split()[0] for launcher in launchers.ALL if launcher.is_remote for command in launcher.commands
)
_CLIENTS = (*schedulers.SUBMIT_COMMANDS, *prefixes.REMOTE_SHELLS, *prefixes.REMOTE_CLIENTS, *prefixes.CONTAINER_CLIENTS)
_DAEMON = re.compile(rf"\b(?:{'|'.join(map(re.escape, kinds.DAEMONS))})\b")  # "sorted" has "orted" in it
_SSH_PORT = 22
_GPU_DEVICES = tuple(device for vendor in gpus.ALL for device in vendor.devices)
_GPU_DRIVERS = re.compile("|".join(re.escape(f"/{vendor.driver}") for vendor in gpus.ALL).encode())


class Glance:
    """Whether ranks have moved since the last time. It may miss traffic, so only a thorough look proves silence."""

    def __init__(self, *, stops_early: bool) -> None:
        """If it stops at the first counter that has changed, a busy job costs little even with many ranks.

        The next glance then has nothing to compare the later counters with, and misses a change in those alone.
        """
        self._stops_early = stops_early
        self._counters: list[object] = []

    def sees_movement(self, ranks: Sequence[RankView], members: Iterable[Member]) -> bool:
        before, self._counters = self._counters, []
        reader, families = _CounterReader(thorough=False), _families(ranks, members)
        counters = (counter for family in families.values() for counter in reader.read(family))  # read only on demand
        for index, counter in enumerate(counters):
            self._counters.append(counter)
            if self._stops_early and index < len(before) and counter != before[index]:
                return True
        return not before if self._stops_early else self._counters != before


class _CounterReader:
    """For one look at a node. What the ranks have in common is read once, and only if it is needed."""

    def __init__(self, *, thorough: bool) -> None:
        self._thorough, self._ranks_read = thorough, 0
        self._seen_pages: set[tuple[str, int]] = set()

    def read(self, family: list[int]) -> Iterator[object]:
        """The counters of a rank, which comes first in its family. The cheap ones come first."""
        self._ranks_read += 1
        yield family
        yield from map(_transferred, family)
        yield self._fabric
        if self._thorough or self._ranks_read <= _GLANCED_RANKS:
            with suppress(OSError):  # without the right to look, no stack is read either
                yield from memory.shared_checksums(family[0], self._seen_pages, thorough=self._thorough)
            yield self._tcp_bytes(family[0])

    def _tcp_bytes(self, pid: int) -> float:
        if self._connections is None:
            return _unknown()
        sockets = [target for target in processes.descriptors(pid).values() if target.startswith("socket:")]
        return sum(self._connections.get(int(socket[len("socket:[") : -1]), 0) for socket in sockets)

    @cached_property
    def _connections(self) -> dict[int, int] | None:
        try:
            return traffic.tcp_bytes()
        except OSError:
            return None

    @cached_property
    def _fabric(self) -> object:
        counters = traffic.rdma_counters()
        if not counters and self._thorough and node.gather_hardware(LocalMachine({}), list_gpus=False).has_fabric:
            return _unknown()
        return counters


def measure(ranks: Sequence[RankView], members: Iterable[Member], *, thorough: bool) -> list[RankView]:
    """The ranks with their counters: all that there are, or those of a glance."""
    reader, families = _CounterReader(thorough=thorough), _families(ranks, members)
    measured = []
    for rank in ranks:
        family = families[rank.pid]
        counters = list(reader.read(family))
        main = _cpu(f"/proc/{rank.pid}/task/{rank.pid}/stat")
        cpu = sum(_cpu(f"/proc/{pid}/stat") for pid in family)
        own = [counters[1], *counters[1 + len(family) :]]  # all but the family, and its other members' bytes
        digests = rank._replace(traffic=text.digest(repr(counters)), own_traffic=text.digest(repr(own)))
        measured.append(digests._replace(cpu=cpu, side_cpu=cpu - main))
    return measured


def of_other_processes(ranks: Sequence[RankView], members: Sequence[Member]) -> tuple[float, bool]:
    """Ranks may be waiting for the job's other processes: their CPU time, and whether one has initialised MPI."""
    parallel = [rank for rank in ranks if rank.size != 1]
    families = _families(parallel, members)
    counted = {os.getpid(), *(pid for family in families.values() for pid in family)}
    programs = [member.process for member in members if roles.is_program(member.process)]
    programs = [process for process in programs if not process.name.startswith(roles.CARRIERS)]
    maps = (processes.maps(process.pid) for process in programs if process.pid not in families and not process.is_fork)
    has_partners = any(mpi.mapped(each).name and mpi.is_initialised(each) for each in maps)
    return sum(_cpu(f"/proc/{process.pid}/stat") for process in programs if process.pid not in counted), has_partners


def bytes_moved(members: Iterable[Member]) -> int:
    return sum(int(count) for member in members for count in _transferred(member.process.pid)[1::2])


def _families(ranks: Sequence[RankView], members: Iterable[Member]) -> dict[int, list[int]]:
    """Each rank with its workers, but not the wrappers above it, such as mpilaunch itself."""
    children: dict[int, list[int]] = {}
    for member in members:
        children.setdefault(member.process.ppid, []).append(member.process.pid)
    families = {rank.pid: [rank.pid] for rank in ranks}
    for family in families.values():
        for pid in family:  # it grows as we go, so grandchildren are reached too
            family += sorted(children.pop(pid, ()))
    return families


def _unknown() -> float:
    """A counter that cannot be read must never look as if it stood still."""
    return time.monotonic()


def _transferred(pid: int) -> list[bytes]:
    """The bytes read and written. The numbers of calls also grow while a library polls."""
    return linux.read(f"/proc/{pid}/io").split()[:4]


def _cpu(path: str) -> float:
    """Seconds: utime and stime of a `stat` file in /proc."""
    return sum(map(int, linux.read(path).rpartition(b")")[2].split()[11:13])) / _TICKS


def work_on_gpu(process: Process) -> str:
    """Return a sentence if the process may be waiting for its GPU, and else nothing."""
    has_device = any(target.startswith(_GPU_DEVICES) for target in processes.descriptors(process.pid).values())
    if has_device or _GPU_DRIVERS.search(processes.maps(process.pid)):
        return f"{process.label} may be waiting for its GPU"
    return ""


def work_elsewhere(process: Process, *, sees_ranks: bool) -> str:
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
