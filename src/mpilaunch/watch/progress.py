"""Counters of a job's processes, and signs of work that no counter shows."""

from __future__ import annotations

import mmap
import os
import re
import time
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

from mpilaunch import text
from mpilaunch.facts import node
from mpilaunch.integrations import gpus, launchers, mpi, prefixes, schedulers
from mpilaunch.model.watch import Counters, RankView, Task
from mpilaunch.processes import memory_use, roles
from mpilaunch.processes.roles import Member
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import blockers, linux, memory, processes, sockets, threads, traffic
from mpilaunch.system.processes import Process

_SAMPLED_RANKS = 2
_REMOTE_LAUNCHERS = tuple(
    command.split()[0] for launcher in launchers.ALL if launcher.is_remote for command in launcher.commands
)
_CLIENTS = (*schedulers.SUBMIT_COMMANDS, *prefixes.REMOTE_SHELLS, *prefixes.REMOTE_CLIENTS, *prefixes.CONTAINER_CLIENTS)
_DAEMON = re.compile(rf"\b(?:{'|'.join(map(re.escape, launchers.DAEMON_NAMES))})\b")  # "sorted" has "orted" in it
_SSH_PORT = 22
_RDMA_DEVICES = "/dev/infiniband/uverbs"
_GPU_DEVICES = tuple(device for vendor in gpus.ALL for device in vendor.devices)
_GPU_DRIVERS = re.compile("|".join(re.escape(f"/{vendor.driver}") for vendor in gpus.ALL).encode())
_MONITORS = ("wandb-core", "wandb-service", "wandb-xpu", "gpu_stats", "nvidia-smi", "rocm-smi")  # they never rest


class OtherProcesses(NamedTuple):
    """The job's processes that belong to no rank. Ranks may be waiting for them."""

    cpu: float
    traffic: str
    has_partners: bool


def measure(ranks: Sequence[RankView], *, thorough: bool) -> list[RankView]:
    """Return the ranks with their counters. Unless it is thorough, only a sample of the shared memory is read."""
    seen_pages: set[tuple[str, int]] = set()
    connections = tcp_connections() if ranks else None
    measured = []
    for index, rank in enumerate(ranks):
        process = processes.read(rank.pid)
        is_read = thorough or index < _SAMPLED_RANKS
        checksums = segment_checksums(rank.pid, seen_pages, thorough=thorough) if is_read else ()
        counters = Counters(
            cpu=process.cpu / processes.TICKS if process else 0,
            transferred=transferred(rank.pid),
            tcp=tcp_bytes(rank.pid, connections),
            segments=zlib.crc32(repr(list(checksums)).encode()),
            memory=int((linux.read(f"/proc/{rank.pid}/statm") or b"0 0").split()[1]) * mmap.PAGESIZE,
            peak_memory=memory_use.peak_of(rank.pid),
            has_rdma=thorough and _has_rdma(rank.pid),
        )
        measured.append(rank._replace(counters=counters))
    return measured


def _has_rdma(pid: int) -> bool:
    return any(path.startswith(_RDMA_DEVICES) for path in processes.descriptors(pid).values())


def segment_checksums(pid: int, seen_pages: set[tuple[str, int]], *, thorough: bool) -> Iterator[int]:
    with suppress(OSError):  # without the right to look, no stack is read either
        yield from memory.shared_checksums(pid, seen_pages, thorough=thorough)


def tcp_connections() -> dict[int, int] | None:
    with suppress(OSError):
        return traffic.tcp_bytes()
    return None


def tcp_bytes(pid: int, connections: dict[int, int] | None) -> int | None:
    if connections is None:
        return None
    held = [target for target in processes.descriptors(pid).values() if target.startswith("socket:")]
    return sum(connections.get(int(socket[len("socket:[") : -1]), 0) for socket in held)


def fabric_bytes() -> int | None:
    counted = traffic.rdma_bytes()
    is_uncounted = counted is None and node.gather_hardware(LocalMachine({}), list_gpus=False).has_fabric
    return None if is_uncounted else counted or 0


def transferred(pid: int, thread: int = 0) -> int:
    """Return the bytes that it has read and written. The numbers of calls also grow while a library polls."""
    return sum(map(int, linux.read(f"/proc/{pid}/task/{thread}/io" if thread else f"/proc/{pid}/io").split()[1:4:2]))


def of_thread(pid: int, thread: int, name: str) -> Task:
    cpu = sum(threads.ticks(thread)) / processes.TICKS
    return Task(thread, name, cpu, threads.status(thread).sleeps, wait=blockers.wait_of(pid, thread))


def of_process(pid: int) -> Task | None:
    process = processes.read(pid)
    if not (process and process.alive):
        return None
    return of_thread(pid, pid, process.name)._replace(
        cpu=process.cpu / processes.TICKS, transferred=transferred(pid), is_fork=process.is_fork
    )


def of_tree(pid: int) -> Task | None:
    """Return that process, with the counters of all those below it added to its own."""
    tasks = list(filter(None, map(of_process, processes.descendants(pid))))
    cpu, wakeups = sum(task.cpu for task in tasks), sum(task.wakeups for task in tasks)
    moved = sum(task.transferred for task in tasks)
    return next((task._replace(cpu=cpu, wakeups=wakeups, transferred=moved) for task in tasks if task.id == pid), None)


def workers_of(ranks: Sequence[RankView], members: Iterable[Member]) -> dict[int, list[int]]:
    """Return the pids of the processes below each rank, by its own. A rank may be another's parent."""
    rank_pids = {rank.pid for rank in ranks}
    children: dict[int, list[int]] = {}
    for process in (member.process for member in members):
        if process.pid not in rank_pids and _may_work(process):
            children.setdefault(process.ppid, []).append(process.pid)
    workers = {pid: sorted(children.pop(pid, ())) for pid in rank_pids}
    for found in workers.values():
        for pid in found:  # it grows as we go, so grandchildren are reached too
            found += sorted(children.pop(pid, ()))
    return workers


def _may_work(process: Process) -> bool:
    return process.pid != os.getpid() and process.name not in (*_MONITORS, *roles.HELPER_NAMES)


def of_others(ranks: Sequence[RankView], members: Sequence[Member]) -> OtherProcesses:
    counted = {pid for rank, workers in workers_of(ranks, members).items() for pid in (rank, *workers)}
    programs = [member.process for member in members if roles.is_program(member.process)]
    programs = [process for process in programs if _may_work(process) and not process.name.startswith(roles.CARRIERS)]
    rank_pids = {rank.pid for rank in ranks}
    maps = (processes.maps(process.pid) for process in programs if process.pid not in rank_pids and not process.is_fork)
    has_partners = any(mpi.mapped(mapped).name and mpi.is_initialised(mapped) for mapped in maps)
    others = filter(None, (processes.read(process.pid) for process in programs if process.pid not in counted))
    counters = sorted((process.pid, transferred(process.pid), process.cpu) for process in others)
    bytes_moved = text.digest(repr([(pid, count) for pid, count, _ in counters]))
    return OtherProcesses(sum(cpu for _, _, cpu in counters) / processes.TICKS, bytes_moved, has_partners)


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
