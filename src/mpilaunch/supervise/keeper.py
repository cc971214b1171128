"""The first rank's clean-up daemon looks after the node's further ranks, so that they need load next to no code.

It gives each its plan, holds the job's record for it, and follows its processes. A further rank stays as the parent of
its command, since only a parent learns every status and can delay the end of a Slurm step. When there is something to
tell, that parent loads the rest of mpilaunch and goes on like a first rank (launch/further_rank.py). Where a launcher
allows no parent, the rank is the command itself, and the keeper does the telling.
"""

from __future__ import annotations

import math
import os
import resource
import select
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from mpilaunch import text
from mpilaunch.clean import job
from mpilaunch.clean.remove import Remover
from mpilaunch.diagnose.tracker import Tracker
from mpilaunch.integrations import launchers
from mpilaunch.output import messages
from mpilaunch.state.cache import Cache
from mpilaunch.supervise import inheritance, launch_end, lent_code, seat
from mpilaunch.supervise.prepared import Admission, Offer
from mpilaunch.supervise.seat import Channel
from mpilaunch.supervise.watch.load import make_watch
from mpilaunch.supervise.watch.thread import Watch
from mpilaunch.system import linux, mounts, processes

_POLL_SECONDS = 0.25  # only where there is no pidfd
_BUSY_SHARE = 0.05  # of one core, while many ranks are starting
_LAUNCH_SECONDS = 2  # a launcher inside a rank that lasts this long needs a watch


class _Rank:
    def __init__(self, admission: Admission, channel: Channel) -> None:
        self.admission = admission
        self.channel: Channel | None = channel
        self.record, self.launch = admission.prepared.record, admission.prepared.launch
        self.pidfd = linux.open_pidfd(self.launch.pid)
        self.command = 0
        self.is_awake = False
        self.watch: Watch | None = None  # only for a rank without a parent


class Keeper:
    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._tracker = Tracker(os.getpid(), offer.question, Cache(offer.state_dir))
        self._ranks: dict[int, _Rank] = {}
        self._events = select.epoll()
        self._handlers: dict[int, Callable[[], None]] = {}
        self._closing, self._close = os.pipe()
        self._code = _code_to_lend()
        self._next_look = 0.0
        self._thread = threading.Thread(target=self._run)
        self._endings: list[threading.Thread] = []
        self.pids: list[int] = []  # of all the ranks that it has had, and of their commands

    def start(self) -> None:
        # Each rank takes about eight descriptors here.
        inheritance.set_soft_limits([(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1])])
        self._listen(self._offer.seat, self._admit)
        self._listen(self._closing, self._stop_admitting)
        self._thread.start()

    def finish(self) -> None:
        """Admit no more ranks, and wait until all have ended."""
        os.write(self._close, b"!")
        self._thread.join()
        for ending in self._endings:
            ending.join()

    def _listen(self, fd: int, handler: Callable[[], None]) -> None:
        self._handlers[fd] = handler
        self._events.register(fd, select.EPOLLIN)

    def _ignore(self, fd: int | None) -> None:
        if fd in self._handlers:
            del self._handlers[fd]
            self._events.unregister(fd)

    def _run(self) -> None:
        try:
            while self._ranks or self._closing in self._handlers:
                self._step()
        except Exception:
            # Without a connection, each rank that has a parent goes on by itself.
            seat.give_up()
            for rank in self._ranks.values():
                rank.record.release()
                self._hang_up(rank)

    def _step(self) -> None:
        polled = [each for each in self._ranks.values() if each.pidfd is None and not each.channel]
        if self._ranks:
            # Once the first rank has ended, the launcher may be waiting for us alone.
            longest = _POLL_SECONDS if polled and self._closing not in self._handlers else math.inf
            self._tracker.wait(self._events.fileno(), at_least=self._next_look - time.monotonic(), at_most=longest)
        self._tracker.note_ends()
        # One at a time, since a handler may close the descriptor of another event.
        while events := self._events.poll(0 if self._ranks else -1, 1):
            self._handlers[events[0][0]]()
            if not self._ranks:
                return
        for rank in polled:
            if not processes.is_alive(rank.launch.pid, rank.launch.start):
                self._has_gone(rank)
        if time.monotonic() >= self._next_look:
            began = time.thread_time()
            self._look()
            self._next_look = time.monotonic() + (time.thread_time() - began) / _BUSY_SHARE

    def _admit(self) -> None:
        channel = seat.accept()
        admission = None
        with suppress(Exception):  # it will plan for itself, and say what is wrong
            if (pid := channel.peer) and (peer := processes.read(pid)):
                admission = self._offer.admit(peer)
        if not admission:
            channel.close()
            return
        rank = _Rank(admission, channel)
        self._ranks[rank.launch.pid] = rank
        self.pids.append(rank.launch.pid)
        if admission.facts.is_watched:
            self._tracker.add_root(rank.launch.pid)
        self._listen(channel.fd, lambda: self._hear(rank))
        if rank.pidfd is not None:
            self._listen(rank.pidfd, lambda: self._has_gone(rank))
        channel.send_file(self._code)
        channel.send(admission.orders)

    def _stop_admitting(self) -> None:
        self._ignore(self._closing)
        self._ignore(self._offer.seat)
        seat.give_up()

    def _hear(self, rank: _Rank) -> None:
        channel = rank.channel
        assert channel
        message: Any = channel.receive(1) or (None, None)
        word, value = message
        if word == seat.STARTED:
            self._has_started(rank, *value)
        elif word == seat.ENDED:
            self._command_has_ended(rank, value)
            channel.send([])
        elif word == seat.JOINED:
            self._tracker.awaited.discard(rank.command)
            rank.record.release()
            channel.send([])
        elif word == seat.DONE:
            self._command_has_ended(rank, value)
            # It is sent ready to print, since by now the rank may be unable to load any more code.
            channel.send(text.for_stderr(self._clean_if_last(rank, success=value == 0)))
            self._forget(rank)
            rank.record.close()
        elif word == seat.LEFT:  # if its record were still held here, it could not clean up as the last one out
            self._forget(rank)
            rank.record.close()
        else:
            self._hang_up(rank)

    def _has_started(self, rank: _Rank, pid: int, start: int) -> None:
        rank.command = pid
        self.pids.append(pid)
        self._tracker.awaited.add(pid)
        rank.record.note("command", parent=rank.launch.pid, pid=pid, start=start)

    def _command_has_ended(self, rank: _Rank, status: int) -> None:
        self._tracker.awaited.discard(rank.command)
        self._tracker.note_ends({rank.command: status})

    def _clean_if_last(self, rank: _Rank, *, success: bool) -> list[str]:
        """Return what the rank is to print. What cannot be cleaned yet is left to the daemon's main thread."""
        prepared, remover = rank.admission.prepared, Remover()
        rank.record.note("end", pid=rank.launch.pid, success=success)
        if rank.record.take():
            mounts.refresh()
            job.finish(rank.record, remover, prepared.host, prepared.segments, pids=self.pids)
        return messages.cleaned_lines(remover.items, rank.admission.request.verbosity)

    def _hang_up(self, rank: _Rank) -> None:
        if rank.channel:
            self._ignore(rank.channel.fd)
            rank.channel.close()
            rank.channel = None

    def _forget(self, rank: _Rank) -> None:
        del self._ranks[rank.launch.pid]
        self._tracker.awaited.discard(rank.command)
        self._tracker.remove_root(rank.launch.pid)
        self._hang_up(rank)
        self._ignore(rank.pidfd)
        if rank.pidfd is not None:
            os.close(rank.pidfd)

    def _has_gone(self, rank: _Rank) -> None:
        status = launch_end.wait(rank.launch.pid, rank.launch.start, rank.pidfd)
        self._tracker.note_ends({} if status is None else {rank.launch.pid: status})
        self._forget(rank)
        if rank.admission.has_parent or status or rank.watch:
            # This can take a while, and all of a node's ranks may have been killed at once.
            self._endings.append(threading.Thread(target=self._conclude, args=(rank, status)))
            self._endings[-1].start()
        else:
            rank.record.note("end", pid=rank.launch.pid, success=status == 0)
            rank.record.close()

    def _conclude(self, rank: _Rank, status: int | None) -> None:
        with suppress(Exception):  # the cleaning matters more
            if rank.admission.facts.is_watched and not rank.admission.has_parent:
                watch = rank.watch or _watch_of(rank)
                watch.stop()
                watch.conclude_for_execed_rank(status)
        launch_end.close(rank.record, rank.launch, status)
        rank.record.close()

    def _look(self) -> None:
        """Find the ranks that need a watch of their own: one that has failed and lives on, or runs a launcher."""
        self._tracker.step()
        pids = [each.pid for each in self._tracker.failures if each.is_alive and each.status != 0]
        for member in self._tracker.members.values():
            if member.process.name.startswith(launchers.PROCESS_NAMES) and member.process.age > _LAUNCH_SECONDS:
                pids.append(member.process.pid)
        for pid in pids:
            family = [pid, *(each.pid for each in processes.ancestors(pid))]
            for rank in [self._ranks[each] for each in family if each in self._ranks]:
                self._wake(rank)

    def _wake(self, rank: _Rank) -> None:
        if rank.is_awake:
            return
        rank.is_awake = True
        if not rank.admission.has_parent:
            rank.watch = _watch_of(rank)
            rank.watch.start()
        elif rank.channel:
            rank.channel.send(seat.WAKE)


def _code_to_lend() -> int | None:
    """A file in memory. Without one, as under `ulimit -f`, each rank reads the install."""
    with suppress(Exception), open(linux.memory_file(), "wb") as file:
        file.write(lent_code.collect())
        file.flush()
        return os.dup(file.fileno())
    return None


def _watch_of(rank: _Rank) -> Watch:
    admission = rank.admission
    return make_watch(admission.request, admission.facts, admission.plan, rank.record, rank.launch.pid)
