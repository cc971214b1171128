"""Which of this node's ranks rest, and since when. This runs all through a healthy job, so it reads no frames.

A rank rests if its main thread stays in one sleep, only naps, or spins in a library that may be waiting. That is a
reason to look at its stack, and no more. What shows that it does not rest, the cheapest first:

1. Its shared memory has changed, or TCP has carried a lot. A hung job's other threads can cause that too, so now and
   then this is passed over.
2. Its main thread has woken from a long sleep, or is at work and has read or written.
3. It is caught in other code.
4. A call that an earlier snapshot has found it in has returned. One that is made again and again may take nearly all of
   the time, so its anchor is read many times a second until that is seen.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mpilaunch.model.watch import Activity, RankView, Wait
from mpilaunch.system import blockers, processes, threads
from mpilaunch.system.memory import AddressSpace
from mpilaunch.watch import catching, progress
from mpilaunch.watch.interval import is_bulk, is_busy
from mpilaunch.watch.stacks import Anchor

_FIRST_RANKS = 4  # if most of these work, the rest are not asked
_HINTING_RANKS = 2
_MOST_ANCHORS = 32  # for each rank
_SPINNING_SHARE = 0.5
_PEEK_SECONDS, _PEEKS = 0.01, 3000
_MOST_MISSES = 10  # in a row, of a rank that polls


class _Reading(NamedTuple):
    time: float
    cpu: float  # of its main thread
    workers_cpu: float
    transferred: int  # by its main thread
    wakeups: int


class _Pulse:
    """What is known of one rank."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.since: float | None = None  # it has rested since then
        self.visits_since: float | None = None  # it has often been caught where it may wait, as a loop that polls is
        self.has_woken = False  # from a long sleep, since the last time
        self.wait = Wait()
        self._misses, self._moved = 0, 0.0
        self.anchors: deque[Anchor] = deque(maxlen=_MOST_ANCHORS)
        self.watched: tuple[Anchor, bytes] | None = None
        self._reading: _Reading | None = None
        self._space: AddressSpace | None = None
        self.is_blocked = self._is_idle = False

    def moves(self) -> None:
        self.since = self.visits_since = self.watched = None
        self._moved = time.monotonic()

    def has_returned(self) -> bool:
        return self.watched is not None and self.watched[0].read() != self.watched[1]

    def needs_catching(self, workers: Iterable[int], *, heeds_hints: bool) -> bool:
        """Judge it by its counters, or return that they do not tell."""
        pid, old, was_idle, was_blocked = self.pid, self._reading, self._is_idle, self.is_blocked
        new = self._reading = _Reading(
            time.monotonic(),
            sum(threads.ticks(pid)) / processes.TICKS,
            sum(worker.cpu for worker in map(processes.read, workers) if worker) / processes.TICKS,
            progress.transferred(pid, pid),
            threads.status(pid).sleeps,
        )
        wait = self.wait = blockers.wait_of(pid, pid)
        self.is_blocked = not wait.is_restless
        if not old:
            return False
        seconds, cpu, moved = new.time - old.time, new.cpu - old.cpu, new.transferred - old.transferred
        self._is_idle = not is_busy(cpu, seconds)
        self.has_woken = was_blocked and new.wakeups != old.wakeups
        if self.has_woken or (was_idle and cpu > _SPINNING_SHARE * seconds):
            self.moves()
        if self.is_blocked:
            self._rests(new.wakeups == old.wakeups, max(old.time, self._moved))
        elif self._is_idle and wait.is_short:
            self._rests(not is_busy(new.workers_cpu - old.workers_cpu, seconds), new.time)
        elif not self._is_idle and (is_bulk(moved, seconds) or (moved and heeds_hints)):
            self.moves()
        else:
            return not self.watched
        return False

    def space(self) -> AddressSpace:
        """A rank that has only just come to rest may have loaded libraries since the last time."""
        if not self._space or self.since is None:
            self._space = AddressSpace(self.pid)
        return self._space

    def note(self, caught: catching.Caught) -> None:
        is_elsewhere = (
            not caught.only_spins and not self._is_idle if caught.sample else caught.activity is Activity.WORKING
        )
        self._misses = self._misses + 1 if is_elsewhere else 0
        visits_since = self.visits_since if self._misses < _MOST_MISSES else None
        self._rests(not is_elsewhere, time.monotonic())
        self.visits_since = visits_since or self.since
        if self.since is not None and caught.sample and not self.watched:
            anchor = next((anchor for anchor in self.anchors if anchor.fits(caught.sample)), None)
            self.watched = anchor and (anchor, caught.sample.contents(anchor.start, anchor.size))

    def _rests(self, does: bool, since: float) -> None:
        if not does:
            self.moves()
        elif self.since is None:
            self.since = since


class Pulses:
    def __init__(self, hint_seconds: float) -> None:
        """For so long at most, traffic is taken for progress without a look at the ranks."""
        self._hint_seconds = hint_seconds
        self._pulses: dict[int, _Pulse] = {}
        self._counters: dict[object, tuple[float, int]] = {}
        self._trusted_until = time.monotonic() + hint_seconds
        self.has_traffic = False
        self.quiet_since = time.monotonic()  # when the ranks were last seen to communicate

    def since(self, rank: RankView) -> float | None:
        pulse = self._pulses.get(rank.pid)
        if not pulse:
            return None
        return pulse.visits_since if rank.polls and pulse.visits_since else pulse.since

    def wait(self, pid: int) -> Wait:
        return self._pulses[pid].wait

    def rest_since(self, share: float) -> float:
        """Return since when at least that share of the ranks has rested. It is infinite if fewer do."""
        times = sorted(math.inf if pulse.since is None else pulse.since for pulse in self._pulses.values())
        return times[math.ceil(share * len(times)) - 1] if times else math.inf

    @property
    def peek_pause(self) -> float:
        """How long the next `peek` can wait. It is their number that counts, so a long wait gets them less often."""
        watched = self._spinning[:1]
        waited = time.monotonic() - (watched[0].since or 0) if watched else math.inf
        return max(_PEEK_SECONDS, waited / _PEEKS)

    @property
    def _spinning(self) -> list[_Pulse]:
        """Those with an anchor, except the ones whose waking shows by itself."""
        return [pulse for pulse in self._pulses.values() if pulse.watched and not pulse.is_blocked]

    def start_again(self) -> None:
        """The ranks themselves have been seen to move, so their traffic can be trusted again."""
        self._all_move()
        self._trusted_until = self.quiet_since + self._hint_seconds

    def _all_move(self) -> None:
        for pulse in self._pulses.values():
            pulse.moves()
        self.quiet_since = time.monotonic()

    def take(self, ranks: Sequence[RankView], workers: Mapping[int, Sequence[int]]) -> None:
        if self._pulses.keys() != {rank.pid for rank in ranks}:
            self._pulses = {rank.pid: self._pulses.get(rank.pid) or _Pulse(rank.pid) for rank in ranks}
            self.start_again()
        pulses = list(self._pulses.values())
        heeds_hints = time.monotonic() < self._trusted_until
        self.has_traffic = self._sees_traffic(list(self._pulses)[:_HINTING_RANKS])
        if self.has_traffic and heeds_hints:
            self._all_move()
            return
        for part in (pulses[:_FIRST_RANKS], pulses[_FIRST_RANKS:]):
            unclear = [
                pulse for pulse in part if pulse.needs_catching(workers.get(pulse.pid, ()), heeds_hints=heeds_hints)
            ]
            # A process that works alone waits for nobody, so there is no reason to stop it.
            caught = catching.catch({pulse.pid: pulse.space() for pulse in unclear if ranks[0].size != 1})
            for pulse in unclear:
                pulse.note(caught[pulse.pid]) if pulse.pid in caught else pulse.moves()
            if not _most_rest(pulses[:_FIRST_RANKS]):
                for pulse in pulses[_FIRST_RANKS:]:
                    pulse.moves()
                break
        if self.has_traffic and not _most_rest(pulses):
            self.start_again()
        elif any(pulse.has_woken for pulse in pulses[:_FIRST_RANKS]) and not _most_rest(pulses):
            self.quiet_since = time.monotonic()
        self.peek(every=True)

    def peek(self, *, every: bool = False) -> bool:
        """Return whether a call has returned. Between samples one rank is enough, since the others wait with it."""
        watched = [pulse for pulse in self._pulses.values() if pulse.watched]
        has_returned = any(pulse.has_returned() for pulse in (watched if every else self._spinning[:1]))
        if has_returned:
            self.start_again()
        return has_returned

    def learn(self, anchors: Iterable[Anchor]) -> None:
        """A snapshot has just found the ranks in those calls."""
        for anchor in anchors:
            if pulse := self._pulses.get(anchor.pid):
                if anchor not in pulse.anchors:
                    pulse.anchors.append(anchor)
                if pulse.since is not None and not pulse.watched:
                    pulse.watched = (anchor, anchor.read())

    def _sees_traffic(self, pids: Sequence[int]) -> bool:
        """It stops at the first counter that has changed, so that a busy job costs little."""
        now, seen_pages = time.monotonic(), set[tuple[str, int]]()
        before, self._counters = self._counters, {}
        for pid in pids:
            for index, checksum in enumerate(progress.segment_checksums(pid, seen_pages, thorough=False)):
                self._counters[pid, index] = (now, checksum)
                if checksum != before.get((pid, index), (now, checksum))[1]:
                    return True
        connections = progress.tcp_connections() if pids else None
        total = sum(progress.tcp_bytes(pid, connections) or 0 for pid in pids)
        self._counters["tcp"] = (now, total)
        then, earlier = before.get("tcp", (now, total))
        return is_bulk(total - earlier, now - then)


def _most_rest(pulses: Sequence[_Pulse]) -> bool:
    return 2 * sum(pulse.since is not None for pulse in pulses) >= len(pulses)
