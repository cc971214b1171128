"""When to look at a job that may be hanging, at next to no cost to a healthy one.

Every few seconds, the pulses of this node's ranks show that most jobs get on (pulse.py). A look reads stacks and asks
the other nodes. One is taken once all of this node's ranks have rested for a while, or once they have not been seen to
communicate for much longer. The looks go to the judge (timeline.py), and policy.py says when the next could bring a
verdict. Each look that brings none doubles the pause before the next.

The first look comes early, so that the culprit is known even if a short timeout kills its victims first.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from mpilaunch.model.request import Profile
from mpilaunch.model.watch import Bond, Counters, Look, RankView
from mpilaunch.watch import judging, policy, progress, timeline
from mpilaunch.watch.policy import Limits, Place, Verdict
from mpilaunch.watch.pulse import Pulses
from mpilaunch.watch.timeline import Standstill, State
from mpilaunch.watch.verdicts import mode_of
from mpilaunch.watch.view import ClusterView

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.2, 10  # between two glances
_PEEK_SECONDS = 0.01
_SHORTEST_SILENCE = 1  # a healthy job's ranks may all wait for a moment
_PATIENCE_FACTOR = 5
_LONGEST_BACK_OFF = 10  # times the pace
_FREE_QUESTIONS, _RATIONED_SECONDS = 200, 600  # each question is a job step in the scheduler's accounting
_STARTING_SECONDS, _STARTING_PAUSE = 30, 1.0  # how long, and how often, a launch is asked whether it has formed
_STARTED = (Bond.JOINED, Bond.ALONE)  # ranks that are alone to MPI may have met through PyTorch
_YOUNG_SHARE = 0.05  # of its age, a young launch may go between two glances
_LOST_SECONDS = 5  # after a longer pause we were stopped or starved, and the job may have been too
_MOST_LOOKS = 6  # in the timeline


def limits_of(profile: Profile, stall_timeout: float | None) -> Limits:
    silence = max(profile["watch.silence"], _SHORTEST_SILENCE) if profile["watch.silence"] else math.inf
    patience = profile["watch.patience"]
    return Limits(
        silence=silence,
        patience=_PATIENCE_FACTOR * silence
        if patience is None
        else max(patience, _SHORTEST_SILENCE)
        if patience
        else math.inf,
        stall=stall_timeout or math.inf,
        on_deadlock=mode_of(profile, "deadlock"),
        on_stuck=mode_of(profile, "rank-stuck"),
        on_failure=mode_of(profile, "rank-failed"),
    )


class Stood(NamedTuple):
    """Where a launch was last seen to stand, whether or not that has been told."""

    look: Look
    standstill: Standstill
    until: float  # it was still there then
    woke: float = math.inf  # when it was first seen to have moved

    @property
    def seconds(self) -> float:
        return self.standstill.seconds + self.until - self.look.time


class HangCheck:
    def __init__(self, view: ClusterView, limits: Limits) -> None:
        self._view, self._limits = view, limits
        self.pace = pace = limits.pace
        self._pulses = Pulses(hint_seconds=_PATIENCE_FACTOR * pace)
        self._remote = _RemoteGlances(view, limits)
        self._launchers, self._launched = frozenset[int](), time.monotonic()
        self._next_glance = self._launched + min(pace / 4, 1)
        self._looks: list[Look] = []
        self._told: set[Place] = set()
        self._has_warned = self._has_resumed = self._asks_everywhere = False
        # How long all ranks must have rested for a first look, and how long most must have been quiet.
        self._first_rest = self._early_rest = min(limits.shortest, pace) / 4
        self._first_quiet = limits.of(State.HELD_UP) - limits.span(State.HELD_UP)
        self._rest = self._quiet = self._next_look = math.inf
        self._last_rest = (math.inf, math.inf)  # from when to when all ranks have last rested for long
        self._back_off = pace / 2
        self.samples = 0  # how often it has looked at ranks for progress
        self.stood: Stood | None = None

    @property
    def remote_ranks(self) -> list[RankView]:
        """As last seen, where this node has none."""
        return self._remote.ranks

    @property
    def pause(self) -> float:
        """How long the next step can wait. One that is overdue is not being asked for."""
        left = min(self._next_glance, self._next_look) - time.monotonic()
        return left if left > 0 else _SHORTEST_PAUSE if left > -_LOST_SECONDS else math.inf

    @property
    def peek_pause(self) -> float:
        """How long the next call of `peek` can wait."""
        is_settled = self._has_warned and self._limits.stall == math.inf and "end" not in self._limits
        return _PEEK_SECONDS if self._pulses.is_watching and not is_settled else math.inf

    def peek(self) -> None:
        self._pulses.peek()

    def paused_for(self, seconds: float) -> None:
        if seconds > _LOST_SECONDS:
            self._pulses.start_again()
            self._remote.start_again()
            self._looks = []

    def rested_before(self, moment: float) -> float:
        """Return for how long all ranks had rested by then. What has happened since may have woken them."""
        began, ended = self._last_rest
        return moment - began if began < moment <= ended + _LOST_SECONDS + self._pause() else 0

    def has_resumed(self) -> bool:
        """True once, when a job that was warned of has moved again."""
        answer, self._has_resumed = self._has_resumed, False
        return answer

    def step(self) -> Verdict | None:
        self._notice_launches()
        is_due = time.monotonic() >= min(self._next_glance, self._next_look)
        if self._limits.shortest == math.inf or not is_due:
            return None
        ranks = self._glance()
        self.samples += bool(ranks)
        if time.monotonic() < self._next_look:
            return None
        if not (
            self._limits.stall < math.inf or any(rank.bond is not Bond.UNKNOWN or rank.size == 1 for rank in ranks)
        ):
            self._next_look = time.monotonic() + self.pace / 2  # a farm's tasks wait for nobody
            return None
        return self._look(ranks)

    def _notice_launches(self) -> None:
        """A script may start its launcher at any time. One that starts thousands is not asked about each."""
        running_now = self._view.running_launchers
        if running_now - self._launchers and self._view.questions < _FREE_QUESTIONS / 2:
            self._launched = time.monotonic()
            self._remote.notice_launch()
            self._next_glance = min(self._next_glance, self._launched + _STARTING_PAUSE)
            self._first_rest = self._early_rest
        self._launchers = running_now

    def _glance(self) -> list[RankView]:
        """Take the ranks' pulses, and set the time of the next look by them."""
        ranks = self._view.local_ranks or self._view.lone_ranks
        self._pulses.take(ranks, progress.workers_of(ranks, self._view.members))
        if ranks:
            self._next_glance = time.monotonic() + self._pause()
            self._note_periods(self._pulses.all_rest_since, self._pulses.quiet_since, is_alone=ranks[0].size == 1)
            return ranks
        if time.monotonic() >= self._next_glance:
            self._next_glance = time.monotonic() + self._remote.take()
            self._note_periods(self._remote.rest_since, math.inf, is_alone=False)
        if not self._remote.ranks:
            self._next_look = math.inf
        return self._remote.ranks

    def _pause(self) -> float:
        """Most failures come soon after the start, and a week's job must not pay for that."""
        young = max(self._early_rest / 2, _YOUNG_SHARE * (time.monotonic() - self._launched))
        return max(min(young, self.pace / 6, _LONGEST_PAUSE), _SHORTEST_PAUSE)

    def _note_periods(self, rest: float, quiet: float, *, is_alone: bool) -> None:
        """All ranks have rested since the one time, and most have been quiet since the other, or never."""
        quiet = math.inf if is_alone else quiet
        has_woken = quiet != self._quiet or (rest != self._rest and (quiet == math.inf or self._has_stood_at_rest))
        if has_woken:
            self._looks, self._asks_everywhere = [], False
            self.stood = self.stood and self.stood._replace(woke=min(self.stood.woke, time.monotonic()))
            self._has_resumed, self._has_warned = self._has_resumed or self._has_warned, False
            self._next_look = quiet + self._first_quiet
        elif self.stood and self._looks and self.stood.look is self._looks[-1]:
            self.stood = self.stood._replace(until=time.monotonic())
        if has_woken or rest != self._rest:
            self._back_off = self.pace / 2
            self._next_look = min(self._next_look, rest + (self.pace / 4 if is_alone else self._first_rest))
        self._rest, self._quiet = rest, quiet
        if time.monotonic() - rest >= self.pace:
            self._last_rest = (rest, time.monotonic())

    @property
    def _has_stood_at_rest(self) -> bool:
        """Whether the last look has found a hang in which no rank may move at all."""
        return bool(self._looks and self.stood and self.stood.standstill.state is not State.HELD_UP)

    def _look(self, ranks: list[RankView]) -> Verdict | None:
        """While there is traffic, other nodes are asked only once this one's ranks are seen to stand still."""
        is_everywhere = self._asks_everywhere or not self._pulses.has_traffic
        look = self._view.look([rank.launch for rank in ranks], is_everywhere=is_everywhere)
        self._pulses.learn(self._view.anchors)
        look = self._with_rests(look)
        self._looks = [*self._looks, look]
        if len(self._looks) > _MOST_LOOKS:
            del self._looks[1]
        decision = policy.decide(self._looks, self._limits, self._told)
        if decision.verdict and look.is_partial and not is_everywhere:
            self._asks_everywhere, self._looks, decision = True, [], policy.Decision(None, 0)
        elif found := timeline.judge(self._looks, self.pace / 2):
            self.stood = Stood(look, found[0], look.time)
        else:
            self.stood = self.stood and self.stood._replace(woke=min(self.stood.woke, look.time))
        self._next_look = time.monotonic() + self._pause_after(look, decision)
        if decision.verdict:
            self._told.add(decision.verdict.place)
            self._has_warned = True
        return decision.verdict

    def _with_rests(self, look: Look) -> Look:
        here = look.answers[0].host

        def still_since(rank: RankView) -> float | None:
            if rank.host != here:
                return self._remote.since(rank)
            return self._quiet if rank.polls and self._quiet < math.inf else self._pulses.since(rank.pid)

        answers = (
            answer._replace(ranks=tuple(rank._replace(still_since=still_since(rank)) for rank in answer.ranks))
            for answer in look.answers
        )
        return look._replace(answers=tuple(answers))

    def _pause_after(self, look: Look, decision: policy.Decision) -> float:
        limits, is_first = self._limits, len(self._looks) <= 1
        if self._rest == math.inf:  # a rank is at work, so all that can come of it is a statement
            self._first_quiet *= 2 if decision.pause == math.inf else 1
            return min(decision.pause, self._first_quiet) if not decision.verdict else self._first_quiet
        is_starting = any(judging.is_joining(rank) for ranks in look.launches.values() for rank in ranks)
        if is_first and not is_starting:
            self._first_rest = min(2 * self._first_rest, limits.pace / 2)
        if not is_first:
            self._back_off = min(2 * self._back_off, _LONGEST_BACK_OFF * limits.pace)
        is_rationed = self._view.questions > _FREE_QUESTIONS and limits.stall == math.inf
        back_off = _RATIONED_SECONDS if is_rationed else min(self._back_off, limits.stall / 2)
        return min(limits.pace / 2 if decision.verdict else decision.pause, back_off)


class _RemoteGlances:
    """For a node without a rank. Even a glance is a question there, so they come ever less often."""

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
        self.ranks, then, self._taken = self._view.glance_elsewhere(), self._taken, time.monotonic()
        is_same = bool(before) and before.keys() == {(rank.host, rank.pid) for rank in self.ranks}
        has_moved = not is_same or any(
            _has_moved(before[rank.host, rank.pid], rank.counters, self._taken - then) for rank in self.ranks
        )
        self.rest_since = math.inf if has_moved else min(self.rest_since, self._taken)

        is_costly = self._view.asks_scheduler and self._limits.stall == math.inf
        self._pause = min(2 * self._pause, _LONGEST_BACK_OFF * self._limits.pace if is_costly else usual)
        has_started = self.ranks and all(rank.bond in _STARTED for rank in self.ranks)
        if not has_started and time.monotonic() < self._launched + _STARTING_SECONDS:
            self._pause = min(self._pause, _STARTING_PAUSE)
        return self._pause


def _has_moved(old: Counters, new: Counters, seconds: float) -> bool:
    moved = new.transferred - old.transferred + (new.tcp or 0) - (old.tcp or 0)
    return new.segments != old.segments or timeline.is_bulk(moved, seconds)
