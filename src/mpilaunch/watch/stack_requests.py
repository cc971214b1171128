"""Having a job's agent read stacks for a process that may not.

Under Yama's mode 1 the agent may trace its ranks, as their ancestor or because they name it. `ps --stacks` and a
question from another node may not. Letting ranks admit every process would undo Yama for the job, so those ask the
agent instead, and get no more than it would print.

They meet in the agent's own descriptors, which only its user can open through /proc. So nothing listens, and nothing
is left behind. One file in memory lists the job's processes, another takes a request and then its reply, and a pipe
wakes the agent.
"""

from __future__ import annotations

import fcntl
import json
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from mpilaunch.front import own_process
from mpilaunch.model import codec
from mpilaunch.model.watch import Offer, RankView, StackExchange
from mpilaunch.processes import ranks
from mpilaunch.system import linux, processes
from mpilaunch.system.processes import Process
from mpilaunch.watch import stacks
from mpilaunch.watch.stacks import Stacks

_OFFER_NAME = "mpilaunch-processes"
_AGENT_NAMES = ("mpilaunch", own_process.AGENT_NAME)
_TURN_SECONDS = 10  # an agent that is busy or stopped gets so long to take a request up
_READING_SECONDS = 60
_POLL_SECONDS = 0.02
_UNREADABLE = (AttributeError, KeyError, TypeError, ValueError)


def _put(fd: int, record: Offer | StackExchange) -> None:
    os.ftruncate(fd, 0)
    os.pwrite(fd, json.dumps(codec.encode(record)).encode(), 0)


def _get(fd: int) -> StackExchange | None:
    """Return None while it is being written, or if it is another version's."""
    with suppress(*_UNREADABLE):
        return codec.decode(StackExchange, json.loads(os.pread(fd, os.fstat(fd).st_size, 0)))
    return None


class Server:
    """The agent's side."""

    def __init__(self) -> None:
        self._offer, self._exchange = linux.memory_file(_OFFER_NAME), linux.memory_file()
        self.woken, self._wake = os.pipe2(os.O_CLOEXEC | os.O_NONBLOCK)
        self._pids: tuple[int, ...] = ()

    def step(self, members: Iterable[int]) -> None:
        """Offer the job's processes, and answer a request if there is one."""
        with suppress(OSError):  # there is none, or `ulimit -f` is tiny
            if (pids := tuple(members)) != self._pids:
                self._pids = pids
                _put(self._offer, Offer(pids, self._exchange, self._wake))
            os.read(self.woken, 2**12)
            request = _get(self._exchange)
            if request and not request.is_taken:
                self._answer(request)

    def _answer(self, request: StackExchange) -> None:
        _put(self._exchange, StackExchange(request.request_id, (), is_taken=True))
        wanted = [rank for rank in request.ranks if rank.pid in self._pids]
        below = processes.descendants(*(rank.pid for rank in wanted))
        workers = {
            rank.pid: [pid for pid in pids if pid in below] for rank, pids in zip(request.ranks, request.workers)
        }
        read = stacks.read(wanted, workers)
        reply = StackExchange(request.request_id, (), is_taken=True, is_answered=True)
        if not read.is_forbidden:
            reply = reply._replace(ranks=tuple(read.ranks), remarks=tuple(read.remarks))
        current = _get(self._exchange)
        if current and current.request_id == request.request_id:
            _put(self._exchange, reply)


def read(found: Sequence[RankView], workers: Mapping[int, Sequence[int]]) -> Stacks:
    """Like `stacks.read`, but with the help of the ranks' agents if this process may not trace them."""
    own = stacks.read(found, workers)
    if not own.is_forbidden:
        return own
    told: dict[int, RankView] = {}
    remarks: list[str] = []
    silent: list[str] = []
    for agent, offer in _offers():
        wanted = tuple(rank for rank in found if rank.pid in offer.pids and rank.pid not in told)
        request = StackExchange(os.urandom(8).hex(), wanted, tuple(tuple(workers.get(rank.pid, ())) for rank in wanted))
        if not wanted:
            continue
        if reply := _ask(agent, offer, request):
            told |= {rank.pid: rank for rank in reply.ranks}
            remarks += reply.remarks
        else:
            silent.append(f"only {agent.label} may read the stacks, and it has not answered in time; try again")
    if len(told) < len(found):
        remarks += silent or own.remarks
    return Stacks([told.get(rank.pid, rank) for rank in own.ranks], own.anchors, list(dict.fromkeys(remarks)))


def _offers() -> Iterator[tuple[Process, Offer]]:
    """Yield those of the user's other agents, the youngest first: one inside the ranks has the right to them."""
    agents = [process for process in processes.table().values() if process.name in _AGENT_NAMES]
    for agent in sorted(agents, key=lambda process: -process.start):
        if agent.pid == os.getpid() or not ranks.is_ours(agent):
            continue
        with suppress(*_UNREADABLE):
            yield agent, codec.decode(Offer, json.loads(processes.read_memory_file(agent.pid, _OFFER_NAME)))


def _ask(agent: Process, offer: Offer, request: StackExchange) -> StackExchange | None:
    opened = []
    try:
        for fd in (offer.exchange, offer.wake):
            opened.append(os.open(f"/proc/{agent.pid}/fd/{fd}", os.O_RDWR | os.O_NONBLOCK))
        exchange, wake = opened
        # If its pid has gone to another process meanwhile, those are that one's files.
        if not processes.is_alive(agent.pid, agent.start) or not linux.lock(exchange, fcntl.LOCK_EX, _TURN_SECONDS):
            return None
        _put(exchange, request)
        os.write(wake, b"!")
        return _await_reply(agent, exchange, request.request_id)
    except OSError:
        return None
    finally:
        for fd in opened:
            os.close(fd)


def _await_reply(agent: Process, exchange: int, request_id: str) -> StackExchange | None:
    began, limit = time.monotonic(), _TURN_SECONDS
    while time.monotonic() < began + limit and processes.is_alive(agent.pid, agent.start):
        time.sleep(_POLL_SECONDS)
        reply = _get(exchange)
        if reply and reply.request_id == request_id and reply.is_taken:
            if reply.is_answered:
                return reply
            limit = _READING_SECONDS
    return None
