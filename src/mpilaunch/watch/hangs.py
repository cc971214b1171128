"""When to look at a job that may be hanging, at next to no cost to a healthy one.

Every few seconds, the pulses of this node's ranks show that most jobs get on (pulse.py). A snapshot reads stacks and
asks the other nodes. One is taken once all of this node's ranks have rested for a while, or once they have not been
seen to communicate for much longer. The snapshots go to the judge (timeline.py), and policy.py says when the next could
bring a verdict. Each snapshot that brings none doubles the pause before the next.

The first snapshot comes early, so that the culprit is known even if a short timeout kills its victims first.
"""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Collection, Sequence

from mpilaunch.model.request import Profile
from mpilaunch.model.watch import Activity, Blocker, Counters, HangRecord, JobSnapshot, JoinState, RankView, Wait
from mpilaunch.watch import hang_findings, judging, policy, progress, timeline
from mpilaunch.watch.interval import is_bulk, position
from mpilaunch.watch.policy import HangVerdict, Limits, Place
from mpilaunch.watch.pulse import Pulses
from mpilaunch.watch.timeline import HangState, Standstill
from mpilaunch.watch.verdicts import mode_of
from mpilaunch.watch.view import ClusterView

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 10  # between two samples
_SHORTEST_SILENCE = 1  # a healthy job's ranks may all wait for a moment
_PATIENCE_FACTOR = 5
_LONGEST_BACK_OFF = 10  # times the pace
_FREE_QUESTIONS, _RATIONED_SECONDS = 200, 600  # each question is a job step in the scheduler's accounting
_STARTING_SECONDS, _STARTING_PAUSE = 30, 1.0  # how long, and how often, a launch is asked whether it has formed
_STARTED = (JoinState.JOINED, JoinState.ALONE)  # ranks that are alone to MPI may have met through PyTorch
_YOUNG_SHARE = 0.05  # of its age, a young launch may go between two samples
_LOST_SECONDS = 5  # after a longer pause we were stopped or starved, and the job may have been too
_NAP = Wait(Blocker.TIMER, is_short=True)
_NO_DECISION = policy.Decision(None, math.inf)
_MOST_SNAPSHOTS = 6  # in the timeline
_KEPT_HANGS = 2  # a job that is dying may stand still in another way first


def limits_of(profile: Profile, stall_timeout: float | None) -> Limits:
    def limit(seconds: float) -> float:
        return max(seconds, _SHORTEST_SILENCE) if seconds else math.inf

    silence, patience = limit(profile["watch.silence"]), profile["watch.patience"]
    return Limits(
        silence=silence,
        patience=_PATIENCE_FACTOR * silence if patience is None else limit(patience),
        stall=stall_timeout or math.inf,
        on_deadlock=mode_of(profile, "deadlock"),
        on_stuck=mode_of(profile, "rank-stuck"),
        on_failure=mode_of(profile, "rank-failed"),
    )


class HangRecords:
    """Where the job has last stood still, whether or not that has been told."""

    def __init__(self, told: Collection[Place]) -> None:
        self._told = told
        self._current: tuple[JobSnapshot, Standstill] | None = None
        self._earlier: deque[HangRecord] = deque(maxlen=_KEPT_HANGS)
        self.changes = 0

    @property
    def current(self) -> Standstill | None:
        return self._current[1] if self._current else None

    def knows_more_than(self, snapshot: JobSnapshot) -> bool:
        """Return whether a hang is known from nodes that this snapshot lacks, and no rank in it has left its wait."""
        if not self._current or not snapshot.lacks_nodes:
            return False
        known, standstill = self._current
        if standstill.state is HangState.UNSEEN or known.seen_hosts <= snapshot.seen_hosts:
            return False
        waits = {(rank.host, rank.pid): position(rank) for rank in standstill.waiting if not rank.polls}
        ranks = [rank for answer in snapshot.answers for rank in answer.ranks if (rank.host, rank.pid) in waits]
        # A rank that is being killed shows no stack.
        return all(position(rank) == waits[rank.host, rank.pid] for rank in ranks if rank.frames)

    def stands(self, snapshot: JobSnapshot, standstill: Standstill, *, is_new: bool) -> None:
        """It is new if the job stands in another way than before."""
        if is_new:
            self.moves()
        self._current = (snapshot, standstill)
        self.changes += 1

    def moves(self) -> None:
        if self._current:
            self._earlier.append(self._described(*self._current)._replace(woke=time.time()))
            self._current = None
            self.changes += 1

    def all(self) -> list[HangRecord]:
        """The latest comes last."""
        return [*self._earlier, self._described(*self._current)] if self._current else list(self._earlier)

    def _described(self, snapshot: JobSnapshot, standstill: Standstill) -> HangRecord:
        began = snapshot.wall_time - standstill.seconds
        finding = hang_findings.of(snapshot, standstill._replace(seconds=time.time() - began))
        finding = finding._replace(fix="") if standstill.state is HangState.HELD_UP else finding
        waiting = tuple((rank.host, rank.pid) for rank in standstill.waiting)
        is_told = policy.place_of(standstill) in self._told
        return HangRecord(finding, hang_findings.culprit(snapshot, standstill), waiting, began, is_told=is_told)


class _Period:
    """A time in which ranks have shown no sign of getting on, and the snapshots that it calls for."""

    def __init__(self, first: float, longest_pause: float) -> None:
        self.first, self._longest_pause = first, longest_pause  # before its first snapshot, and between two
        self.since = self.due = self._pause = math.inf
        self._snapshots = 0

    def note(self, since: float) -> bool:
        """Return whether the period has ended, or another has begun. Without one, `since` is infinite."""
        if since == self.since:
            return False
        self.since, self.due, self._snapshots = since, since + self.first, 0
        return True

    def put_off(self, needed: float, least: float, longest_first: float) -> None:
        """After a snapshot. The next comes when a verdict needs it, or else after a pause that doubles.

        So does the time before the next period's first snapshot, up to a limit, since a healthy job may have many.
        """
        if not self._snapshots:
            self.first = max(self.first, min(2 * self.first, longest_first))
        self._pause = min(2 * self._pause, self._longest_pause) if self._snapshots else max(self.first, least)
        self._snapshots += 1
        self.due = time.monotonic() + min(needed, self._pause)


class HangCheck:
    def __init__(self, view: ClusterView, limits: Limits) -> None:
        self._view, self._limits = view, limits
        self.pace = pace = limits.pace
        self._pulses = Pulses(hint_seconds=_PATIENCE_FACTOR * pace)
        self._remote = _RemoteSampler(view, limits)
        self._launchers, self._launched = frozenset[int](), time.monotonic()
        self._next_sample = self._launched + min(pace / 4, 1)
        self._timelines: dict[frozenset[str], list[JobSnapshot]] = {}  # by the hosts that the snapshots show
        self._told: set[Place] = set()
        self._has_warned = self._has_resumed = self._asks_everywhere = False
        self._early = min(limits.shortest, pace) / 4
        self._all_rest = _Period(self._early, min(_LONGEST_BACK_OFF * pace, limits.stall / 2))
        # While a rank is at work, all that can come of a snapshot is a statement.
        self._before_statement = limits.of(HangState.HELD_UP) - limits.span(HangState.HELD_UP)
        self._most_rest = _Period(self._early if limits.on_stuck != "off" else math.inf, math.inf)
        self._quiet = _Period(self._before_statement, math.inf)
        self._last_rest = (math.inf, math.inf)  # from when to when all ranks have last rested for long
        self.samples = 0  # how often it has looked at ranks for progress
        self.hang_records = HangRecords(self._told)

    @property
    def _next_snapshot(self) -> float:
        return min(self._all_rest.due, self._most_rest.due, self._quiet.due)

    @property
    def remote_ranks(self) -> list[RankView]:
        """As last seen, where this node has none."""
        return self._remote.ranks

    @property
    def pause(self) -> float:
        """How long the next step can wait. One that is overdue is not being asked for."""
        left = min(self._next_sample, self._next_snapshot) - time.monotonic()
        return left if left > 0 else _SHORTEST_PAUSE if left > -_LOST_SECONDS else math.inf

    @property
    def peek_pause(self) -> float:
        """How long the next call of `peek` can wait."""
        return self._pulses.peek_pause

    def peek(self) -> None:
        """Peeking is the costliest way to see progress, so a young job that needs it gets half as many samples."""
        if self._pulses.peek():
            self._next_sample = time.monotonic() + self._pause(2 * _YOUNG_SHARE)
            for period in (self._all_rest, self._most_rest, self._quiet):  # that sample will find them ended
                period.due = max(period.due, self._next_sample)

    def paused_for(self, seconds: float) -> None:
        if seconds > _LOST_SECONDS:
            self._pulses.start_again()
            self._remote.start_again()
            self._timelines = {}

    def rested_before(self, moment: float) -> float:
        """Return for how long all ranks had rested by then. What has happened since may have woken them."""
        began, ended = self._last_rest
        return moment - began if began < moment <= ended + _LOST_SECONDS + self._pause() else 0

    def has_resumed(self) -> bool:
        """True once, when a job that was warned of has moved again."""
        answer, self._has_resumed = self._has_resumed, False
        return answer

    def step(self) -> HangVerdict | None:
        self._notice_launches()
        is_due = time.monotonic() >= min(self._next_sample, self._next_snapshot)
        if self._limits.shortest == math.inf or not is_due:
            return None
        ranks = self._sample()
        self.samples += bool(ranks)
        if time.monotonic() < self._next_snapshot:
            return None
        if self._limits.stall == math.inf and not any(map(self._may_hang, ranks)):
            for period in self._due_periods():
                period.due = time.monotonic() + self.pace / 2
            return None
        return self._take_snapshot(ranks)

    def _due_periods(self) -> list[_Period]:
        return [period for period in (self._all_rest, self._most_rest, self._quiet) if period.due <= time.monotonic()]

    def _may_hang(self, rank: RankView) -> bool:
        """A farm's tasks wait for nobody. A process that works alone can hang only on a file, or with its workers."""
        if rank.size != 1:
            return rank.join_state is not JoinState.UNKNOWN
        wait, workers = self._pulses.wait(rank.pid), progress.workers_of([rank], self._view.members)[rank.pid]
        if wait.on is Blocker.TIMER:
            return wait.is_short  # it may be polling a lock file
        return wait.on in (Blocker.FILE, Blocker.FILE_LOCK) or bool(workers)

    def _notice_launches(self) -> None:
        """A script may start its launcher at any time. One that starts thousands is not asked about each."""
        running_now = self._view.running_launchers
        if running_now - self._launchers and self._view.questions < _FREE_QUESTIONS / 2:
            self._launched = time.monotonic()
            self._remote.notice_launch()
            self._next_sample = min(self._next_sample, self._launched + _STARTING_PAUSE)
            self._all_rest.first = self._early
        if self._launchers and self._launchers.isdisjoint(running_now):
            self._remote.start_again()  # the resting ranks have gone with their launchers
        self._launchers = running_now

    def _sample(self) -> list[RankView]:
        """Take the ranks' pulses, and set the time of the next snapshot by them."""
        ranks = self._view.local_ranks or self._view.lone_ranks
        self._pulses.take(ranks, progress.workers_of(ranks, self._view.members))
        if ranks:
            self._remote.start_again()
            self._next_sample = time.monotonic() + self._pause()
            if ranks[0].size == 1:  # no timeout can come before its verdict, so an early snapshot is of no use
                self._note_periods(self._pulses.rest_since(1), delay=self.pace / 2 - self._all_rest.first)
            else:
                self._note_periods(self._pulses.rest_since(1), self._pulses.rest_since(0.5), self._pulses.quiet_since)
            return ranks
        if time.monotonic() >= self._next_sample:
            self._next_sample = time.monotonic() + self._remote.take()
        self._note_periods(self._remote.rest_since)
        return self._remote.ranks

    def _pause(self, share: float = _YOUNG_SHARE) -> float:
        """Most failures come soon after the start, and a week's job must not pay for that."""
        young = max(self._early / 2, share * (time.monotonic() - self._launched))
        return max(min(young, self.pace / 6, _LONGEST_PAUSE), _SHORTEST_PAUSE)

    def _note_periods(
        self, all_rest: float, most_rest: float = math.inf, quiet: float = math.inf, delay: float = 0
    ) -> None:
        """The times are those since which all ranks have rested, most have, and none has been seen to communicate."""
        one_has_woken, most_have_woken = self._all_rest.note(all_rest), self._most_rest.note(most_rest)
        has_gone_on = self._quiet.note(quiet)
        self._all_rest.due += delay if one_has_woken else 0
        if time.monotonic() - all_rest >= self.pace:
            self._last_rest = (all_rest, time.monotonic())
        stood = self.hang_records.current
        # In a hold-up the slow rank may move as it likes, and so may a rank that polls.
        if not stood or stood.state is not HangState.HELD_UP or quiet == math.inf:
            has_gone_on |= one_has_woken
        elif not any(rank.polls for rank in stood.waiting):
            has_gone_on |= most_have_woken
        if has_gone_on:
            self._timelines, self._asks_everywhere = {}, False
            self._has_resumed, self._has_warned = self._has_resumed or self._has_warned, False
            self.hang_records.moves()

    def _take_snapshot(self, ranks: list[RankView]) -> HangVerdict | None:
        """Other nodes are not asked early, or while there is traffic, until this node alone would bring a verdict."""
        due = self._due_periods()
        is_everywhere = self._asks_everywhere or not (self._pulses.has_traffic or all(map(self._is_early, due)))
        if is_everywhere and (napping := self._snapshot_if_napping(ranks, due)):
            self._plan_next_snapshot(napping, _NO_DECISION, due)
            return None
        snapshot = self._view.snapshot([rank.launch for rank in ranks], is_everywhere=is_everywhere)
        self._pulses.peek(every=True)  # the other nodes may have taken a while
        self._pulses.learn(self._view.anchors)
        snapshot = self._with_rests(snapshot)
        snapshots = self._timeline_with(snapshot)
        decision = policy.decide(snapshots, self._limits, self._told)
        if decision.verdict and snapshot.is_partial and not is_everywhere:
            self._asks_everywhere, decision = True, policy.Decision(None, 0)
        elif self.hang_records.knows_more_than(snapshot):
            decision = _NO_DECISION if self._has_warned else decision  # what has been told still holds
        elif found := timeline.judge(snapshots, self.pace / 2):
            self.hang_records.stands(snapshot, found[0], is_new=len(snapshots) > 1 and not found[0].span)
        else:
            self.hang_records.moves()
        self._plan_next_snapshot(snapshot, decision, due)
        if self._remote.rest_since < math.inf:
            # A sample would be a further question.
            self._next_sample = max(self._next_sample, self._next_snapshot + self.pace)
        if decision.verdict:
            self._told.add(decision.verdict.place)
            self._has_warned = True
        return decision.verdict

    def _timeline_with(self, snapshot: JobSnapshot) -> list[JobSnapshot]:
        """Only snapshots of the same hosts are compared, since a rank that one of them lacks would seem to move."""
        hosts = frozenset(snapshot.seen_hosts)
        self._timelines = {seen: kept for seen, kept in self._timelines.items() if seen >= hosts}
        snapshots = self._timelines.setdefault(hosts, [])
        snapshots.append(snapshot)
        if len(snapshots) > _MOST_SNAPSHOTS:
            del snapshots[1]
        return snapshots

    def _snapshot_if_napping(self, ranks: Sequence[RankView], due: Collection[_Period]) -> JobSnapshot | None:
        """Return this node's snapshot if its ranks only nap in their own code, and asking the others would be a step.

        Such ranks are like those that compute: all that can come of them is a statement, which has its own period.
        """
        may_wait = self._view.asks_scheduler and self._view.local_ranks and self._limits.stall == math.inf
        if not may_wait or self._quiet in due or any(self._pulses.wait(rank.pid) != _NAP for rank in ranks):
            return None
        snapshot = self._view.snapshot([rank.launch for rank in ranks], is_everywhere=False)
        seen = {(rank.activity, rank.wait, rank.polls) for rank in snapshot.answers[0].ranks}
        return snapshot if snapshot.is_partial and seen == {(Activity.SLEEPING, _NAP, False)} else None

    def _with_rests(self, snapshot: JobSnapshot) -> JobSnapshot:
        here = snapshot.answers[0].host

        def still_since(rank: RankView) -> float | None:
            return self._pulses.since(rank) if rank.host == here else self._remote.since(rank)

        answers = (
            answer._replace(ranks=tuple(rank._replace(still_since=still_since(rank)) for rank in answer.ranks))
            for answer in snapshot.answers
        )
        return snapshot._replace(answers=tuple(answers))

    def _plan_next_snapshot(self, snapshot: JobSnapshot, decision: policy.Decision, due: list[_Period]) -> None:
        needed = math.inf if decision.verdict else decision.pause
        ranks = [rank for answer in snapshot.answers for rank in answer.ranks]
        is_starting = any(map(judging.is_joining, ranks))
        is_rationed = self._view.questions > _FREE_QUESTIONS and self._limits.stall == math.inf
        if is_rationed and snapshot.unknown_hosts:
            needed = math.inf  # if other nodes are silent each time, the verdict never comes
        # Where all wait, whatever has kept this snapshot from a verdict may soon be over.
        least = 0 if all(rank.activity is Activity.WAITING for rank in ranks) else self.pace / 2
        for period in due:
            if period is self._all_rest:
                # A job that waits again and again must not be asked about each time.
                longest_first = 0 if is_starting else _RATIONED_SECONDS if is_rationed else self.pace / 2
            elif self._is_early(period):
                longest_first = 0 if is_starting else self._before_statement
            else:
                longest_first = math.inf if decision == _NO_DECISION else 0  # nothing was to be said
            pause = period.since + self._before_statement - time.monotonic() if self._is_early(period) else needed
            period.put_off(pause, _RATIONED_SECONDS if is_rationed else least, longest_first)

    def _is_early(self, period: _Period) -> bool:
        """Return whether a snapshot now could only serve the job's last words."""
        return period is not self._all_rest and time.monotonic() < period.since + self._before_statement


class _RemoteSampler:
    """For a node without a rank. Even a sample is a question there, so they come ever less often."""

    def __init__(self, view: ClusterView, limits: Limits) -> None:
        self._view, self._limits = view, limits
        self._launched = self._taken = time.monotonic()
        self._pause = _STARTING_PAUSE
        self.ranks: list[RankView] = []
        self.rest_since = math.inf

    def notice_launch(self) -> None:
        self._launched, self._pause = time.monotonic(), _STARTING_PAUSE / 2

    def start_again(self) -> None:
        self.rest_since = math.inf

    def since(self, rank: RankView) -> float | None:
        is_known = self.rest_since < math.inf and any(known.launch == rank.launch for known in self.ranks)
        return self.rest_since if is_known else None

    def take(self) -> float:
        """Return how long the next one can wait."""
        usual = max(min(self._limits.pace / 4, _LONGEST_PAUSE), _SHORTEST_PAUSE)
        if not self._view.has_other_nodes:
            self.ranks, self.rest_since = [], math.inf
            return min(usual, _STARTING_PAUSE)
        before = {(rank.host, rank.pid): rank.counters for rank in self.ranks}
        resting = self.ranks if self.rest_since < math.inf else []
        self.ranks, then, self._taken = self._view.sample_elsewhere(resting), self._taken, time.monotonic()
        is_same = bool(before) and before.keys() == {(rank.host, rank.pid) for rank in self.ranks}
        has_moved = not is_same or any(
            _has_moved(before[rank.host, rank.pid], rank.counters, self._taken - then) for rank in self.ranks
        )
        self.rest_since = math.inf if has_moved else min(self.rest_since, self._taken)

        is_costly = self._view.asks_scheduler and self._limits.stall == math.inf
        self._pause = min(2 * self._pause, _LONGEST_BACK_OFF * self._limits.pace if is_costly else usual)
        has_started = self.ranks and all(rank.join_state in _STARTED for rank in self.ranks)
        if not has_started and time.monotonic() < self._launched + _STARTING_SECONDS:
            self._pause = min(self._pause, _STARTING_PAUSE)
        return self._pause


def _has_moved(old: Counters, new: Counters, seconds: float) -> bool:
    moved = new.transferred - old.transferred + (new.tcp or 0) - (old.tcp or 0)
    return new.segments != old.segments or is_bulk(moved, seconds)
