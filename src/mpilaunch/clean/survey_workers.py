"""Whether a worker whose parent is dead is still at work.

It may be uploading a checkpoint, so a dead parent proves nothing. Neither does a moment without CPU time: it may
sleep between chunks, or wait for a server. A worker is left over only in one of these cases:

- Each of its threads waits, without a time limit, on a lock or on one of multiprocessing's pipes, and whoever else
  has that lock or pipe is stuck in the same way. Nothing can ever wake it.
- It is a data loader's, and waits for the next index.
- Its job was killed, and for the grace period none of its threads has run or was about to. It has no child and no
  network connection, and nothing that works could feed it.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from mpilaunch.model.leftovers import WorkerActivity
from mpilaunch.processes import roles
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.system import linux, memory, processes, sleepers, sockets
from mpilaunch.system.processes import Process
from mpilaunch.system.sleepers import Cause, Sleep

_BETWEEN_SAMPLES = 0.03
_SOON = 60  # seconds; a thread that will wake within them is at work
_IDLE = (WorkerActivity.BLOCKED, WorkerActivity.DORMANT, WorkerActivity.QUIET)
_FELLOWS = "any process of the job"  # stands for what a poll or a socket waits for


class _Sample(NamedTuple):
    waits: list[Sleep]
    quiet_seconds: float  # for which no thread has run
    feeds: set[str]  # the pipes and the shared files through which it could be woken
    is_blocked: bool  # nothing but those can wake it


class WorkerMonitor:
    """Remembers since when each worker has been quiet, from one sample of a job to the next."""

    def __init__(self) -> None:
        self._quiet: dict[tuple[int, int], tuple[list[tuple[int, int]], float]] = {}

    def judge(
        self, snapshot: ProcessSnapshot, workers: Sequence[Process], fellows: Sequence[Process], grace: float | None
    ) -> dict[int, WorkerActivity]:
        """The fellows are the job's processes other than helpers. Without a grace period, the job was not killed."""
        if not workers:
            return {}
        for worker in workers:
            self._watch(worker)
        time.sleep(_BETWEEN_SAMPLES)
        fellow_pids = {fellow.pid for fellow in fellows}
        samples = {worker.pid: self._sample(worker, workers) for worker in workers}
        found = {}
        for worker in workers:
            has_children = any(child.pid in fellow_pids for child in snapshot.children(worker.pid))
            found[worker.pid] = (
                WorkerActivity.WORKING if has_children else _activity(worker, samples[worker.pid], grace)
            )
        return _without_fed(found, samples, snapshot, fellow_pids)

    def _watch(self, worker: Process) -> tuple[list[Sleep], float]:
        """Return its waits, and for how long none of them has been interrupted."""
        waits, now = sleepers.waits(worker.pid), time.monotonic()
        counts = [(wait.thread, wait.switches) for wait in waits]
        earlier, since = self._quiet.get((worker.pid, worker.start), ([], now))
        if counts != earlier or not waits or any(wait.cause is Cause.RUNNING for wait in waits):
            since = now
        self._quiet[worker.pid, worker.start] = (counts, since)
        return waits, now - since

    def _sample(self, worker: Process, workers: Sequence[Process]) -> _Sample:
        waits, quiet_seconds = self._watch(worker)
        feeds: set[str] = set()
        is_blocked = all(wait.seconds == math.inf for wait in waits) and not sleepers.catches_alarm(worker.pid)
        for wait in waits if quiet_seconds else ():
            if wait.cause is Cause.LOCK:
                feeds |= _lock_files(worker.pid, wait.subject)
            elif wait.cause in (Cause.READ, Cause.WRITE) and (pipes := _own_pipes(worker, wait, workers)):
                feeds |= pipes
            elif wait.cause is not Cause.TIMER:
                feeds.add(_FELLOWS)
                is_blocked = False
        return _Sample(waits, quiet_seconds, feeds, is_blocked)


def _activity(worker: Process, sample: _Sample, grace: float | None) -> WorkerActivity:
    if sample.quiet_seconds and sample.is_blocked:
        return WorkerActivity.BLOCKED
    is_loader = worker.name in roles.LOADER_NAMES
    if is_loader and sample.quiet_seconds and sample.waits[0].cause is Cause.POLL:
        return WorkerActivity.BLOCKED
    is_due = any(wait.seconds is not None and wait.seconds < _SOON for wait in sample.waits)
    # One that writes to a full pipe has a reader that is only slow, or it would count as blocked.
    is_writing = _FELLOWS in sample.feeds and any(wait.cause is Cause.WRITE for wait in sample.waits)
    if grace is None or not sample.quiet_seconds or is_due or is_writing or _is_connected(worker):
        return WorkerActivity.LOADING if is_loader else WorkerActivity.WORKING
    if any(wait.seconds is None for wait in sample.waits):
        # Only time can show that it is not about to wake, and only the clean-up daemon has that much.
        return WorkerActivity.DORMANT if sample.quiet_seconds >= max(grace, _SOON) else WorkerActivity.WORKING
    return WorkerActivity.DORMANT if sample.quiet_seconds >= grace else WorkerActivity.QUIET


def _is_connected(worker: Process) -> bool:
    return any(socket.state not in (sockets.LISTEN, sockets.CLOSE_WAIT) for socket in sockets.of(worker.pid))


def _lock_files(pid: int, address: int | None) -> set[str]:
    """Return the shared file that holds the lock. One in private memory can be released only by its own threads."""
    shared = (mapping for mapping in memory.mappings(pid, " rw-s ") if mapping.permissions == "rw-s")
    return {mapping.inode for mapping in shared if address is None or mapping.start <= address < mapping.end}


def _pipes(pid: int, mode: int) -> dict[int, str]:
    """Return the pipes that it has open in that mode, apart from its standard streams."""
    pipes = {fd: target for fd, target in processes.descriptors(pid).items() if fd > 2 and target.startswith("pipe:")}
    flags = {fd: int(linux.descriptor_field(pid, fd, b"flags") or b"0", 8) for fd in pipes}
    return {fd: target for fd, target in pipes.items() if flags[fd] & os.O_ACCMODE == mode}


def _own_pipes(worker: Process, wait: Sleep, workers: Sequence[Process]) -> set[str]:
    """Return the pipes that it may be waiting on, if workers have their other ends, as with a queue.

    The other end of any other pipe may be with a process that we cannot see.
    """
    mode, opposite = (os.O_RDONLY, os.O_WRONLY) if wait.cause is Cause.READ else (os.O_WRONLY, os.O_RDONLY)
    pipes = _pipes(worker.pid, mode)
    if wait.subject is None:  # it may be any of them, or a standard stream
        streams = [linux.read_link(f"/proc/{worker.pid}/fd/{fd}") for fd in ((0,) if mode == os.O_RDONLY else (1, 2))]
        return set() if any(target.startswith("pipe:") for target in streams) else set(pipes.values())
    pipe = pipes.get(wait.subject, "")
    is_a_queue = any(pipe in _pipes(other.pid, opposite).values() for other in (worker, *workers))
    return {pipe} if is_a_queue else set()


def _without_fed(
    found: dict[int, WorkerActivity], samples: dict[int, _Sample], snapshot: ProcessSnapshot, fellows: set[int]
) -> dict[int, WorkerActivity]:
    """Count a worker as working if a process that may work could wake it, and then those that it could wake.

    One that waits with a time limit may feed the others when that is over, unless it is ended together with them.
    """
    found = dict(found)
    idle = {pid for pid, activity in found.items() if activity in _IDLE and samples[pid].feeds}
    idle -= {pid for pid in idle if snapshot.processes[pid].name in roles.LOADER_NAMES}
    if not idle:
        return found
    uid = snapshot.uid(min(idle))
    others = [process.pid for process in snapshot.owned_by(uid or 0) if process.pid != os.getpid()]
    holdings = {pid: _holdings(pid) | ({_FELLOWS} if pid in fellows else set()) for pid in others}
    for state, feeders in (
        (WorkerActivity.WORKING, (WorkerActivity.WORKING, WorkerActivity.LOADING)),
        (WorkerActivity.QUIET, (WorkerActivity.QUIET,)),
    ):
        queue = [pid for pid in others if found.get(pid, WorkerActivity.WORKING) in feeders]
        for feeder in queue:
            fed = [pid for pid in idle if found[pid] is not state and samples[pid].feeds & holdings.get(feeder, set())]
            found |= dict.fromkeys(fed, state)
            idle.difference_update(fed)
            queue += fed
    return found


def _holdings(pid: int) -> set[str]:
    return {*processes.descriptors(pid).values(), *_lock_files(pid, None)}
