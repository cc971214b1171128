"""Telling a deadlock or a stall from work, at next to no cost to a healthy job.

There are three levels. A glance at counters on this node shows that most jobs move. After silence, a look
at where its ranks run shows that most of the rest compute. Only then are stacks read and other nodes asked,
twice, since a verdict needs the same picture at two times.

Ranks that wait for one which has failed, or has left early, are told of sooner than a deadlock. So the first looks
come early too. Each one that finds work doubles the silence that the next takes.
"""

from __future__ import annotations

import math
import time
from typing import NamedTuple

from mpilaunch.checks import preflight
from mpilaunch.errors import TIME_LIMIT
from mpilaunch.model.finding import Finding
from mpilaunch.model.request import Profile
from mpilaunch.model.watch import Bond, Failure, RankView
from mpilaunch.watch import judging, stacks
from mpilaunch.watch.judging import Look
from mpilaunch.watch.progress import Glance
from mpilaunch.watch.verdicts import mode_of
from mpilaunch.watch.view import ClusterView

_SHORTEST_PAUSE, _LONGEST_PAUSE = 0.25, 15
_SHORTEST_SILENCE = 1  # a healthy job's ranks may all wait for a moment
_LONGEST_BACK_OFF = 10  # times the limit
_FREE_QUESTIONS, _RATIONED_SECONDS = 200, 600  # each question is a job step in the scheduler's accounting
_STARTING_SECONDS, _STARTING_PAUSE = 30, 1.0  # how long, and how often, a launch is asked whether it has formed
_STARTED = (Bond.JOINED, Bond.ALONE)  # ranks that are alone to MPI may have met through PyTorch
_FAILURE_SECONDS = 10  # for so long, ranks must have waited for one that has failed
_USUAL_PACE = 60  # in place of a limit, where only failures are looked for
_YOUNG_SHARE = 0.05  # of its age, a young launch may go between two glances
_LOST_SECONDS = 5  # after a longer pause we were stopped or starved, and the job may have been too
_CHILD_MOVES = "a child of a rank still reads or writes, so the job is not ended"


class Verdict(NamedTuple):
    finding: Finding
    status: int | None  # to end the job with
    launches: list[str]  # that stand still; empty if that cannot be told
    failure: Failure | None = None  # of the rank that the others wait for


class Silence:
    def __init__(self, view: ClusterView, profile: Profile, stall_timeout: float | None) -> None:
        self._view = view
        self._stall_limit = stall_timeout or math.inf
        self._has_stall_timeout = self._stall_limit < math.inf
        self._on_deadlock, self._on_failure = mode_of(profile, "deadlock"), mode_of(profile, "rank-failed")
        self._silence_limit = math.inf
        if self._on_deadlock != "off" and profile["watch.silence"]:
            self._silence_limit = max(profile["watch.silence"], _SHORTEST_SILENCE)
        self._failure_limit = math.inf if self._on_failure == "off" else min(self._silence_limit, _FAILURE_SECONDS)
        self._limit = min(self._silence_limit, self._stall_limit)
        self._is_off = self._limit == self._failure_limit == math.inf
        if self._limit == math.inf:
            self._limit = _USUAL_PACE
        self._pause = min(max(self._limit / 4, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        # How long a silence must be for a look. It grows from the first of these to the second.
        self._quiet_for_look = self._failure_limit / 2
        self._usual_quiet = self._limit / (4 if self._has_stall_timeout else 2)
        # A warning may come one glance early, but silence must not end a job early.
        self._glance = Glance(stops_early=not self._has_stall_timeout and self._on_deadlock != "end")
        self._own_glance = Glance(stops_early=True)  # at the ranks without their children
        self._own_look: Look | None = None
        self._ranks_moved = self._next_own_look = time.monotonic()
        self._own_pause = self._failure_limit / 2
        self._next_glance = time.monotonic() + min(self._pause, 1)
        self._remote_pause = 1.0
        self._launchers, self._launched = frozenset[int](), time.monotonic()
        self._remote_counters: dict[tuple[str, int], str] = {}
        self._has_warned = self._has_resumed = self._has_warned_of_ptrace = self._has_warned_of_doubt = False
        self.remote_ranks: list[RankView] = []  # as last seen, where this node has none
        self.samples = 0  # how often it has looked at ranks for progress
        self._start_again()

    def _start_again(self) -> None:
        self._moved = self._next_look = time.monotonic()
        self._back_off = self._limit / 2
        self._first_look: Look | None = None
        self._has_resumed |= self._has_warned
        self._has_warned = False

    def paused_for(self, seconds: float) -> None:
        if seconds > _LOST_SECONDS:
            self._start_again()

    def has_resumed(self) -> bool:
        """True once, when a job that was warned of has moved again."""
        answer, self._has_resumed = self._has_resumed, False
        return answer

    def step(self) -> Verdict | None:
        self._notice_launches()
        if self._is_off or time.monotonic() < self._next_glance:
            return None
        local = self._view.local_ranks
        has_moved = self._glance.sees_movement(local, self._view.members) if local else self._has_moved_elsewhere()
        self._next_glance = time.monotonic() + (self._local_pause() if local else self._remote_pause)
        self.samples += bool(local or self.remote_ranks)
        if has_moved:
            self._start_again()
            return self._failure_behind_children(local)
        quiet = time.monotonic() - self._moved
        if quiet < min(self._quiet_for_look, self._usual_quiet) or time.monotonic() < self._next_look:
            return None
        ranks = local or self.remote_ranks
        if not self._has_stall_timeout and not any(rank.bond in _STARTED for rank in ranks):
            return None
        if not stacks.may_all_wait([rank.pid for rank in local]):
            self._first_look = None
            return None
        return self._judge(self._view.look([rank.launch for rank in ranks]), quiet)

    def _failure_behind_children(self, local: list[RankView]) -> Verdict | None:
        """A rank's child, such as a logger's service, may write for ever. That forbids ending, but not telling."""
        pids, now = [rank.pid for rank in local], time.monotonic()
        if self._on_failure == "off" or not any(member.process.ppid in pids for member in self._view.members):
            return None
        if self._own_glance.sees_movement(local, ()):
            self._ranks_moved, self._own_look = now, None
        if now < max(self._ranks_moved + self._failure_limit / 2, self._next_own_look):
            return None
        earlier, self._own_look = self._own_look, None
        if not (any(rank.bond in _STARTED for rank in local) and stacks.may_all_wait(pids)):
            return None
        look = self._view.look([rank.launch for rank in local])
        if not earlier and any(judging.all_wait(look, launch) for launch in look.launches):
            self._own_look, self._next_own_look = look, now + self._failure_limit / 2
            return None
        self._own_pause = min(2 * self._own_pause, _LONGEST_BACK_OFF * self._limit)
        self._next_own_look = now + self._own_pause
        if not (earlier and (failure := judging.failure_behind_children(earlier, look))):
            return None
        found, _ = judging.halted(look, failure.launch, now - self._ranks_moved)
        return Verdict(found._replace(evidence=(*found.evidence, _CHILD_MOVES)), None, [], failure)

    def _local_pause(self) -> float:
        """Most failures come soon after the start, and a week's job must not pay for that."""
        age = time.monotonic() - self._launched
        return min(self._pause, max(self._failure_limit / 4, _YOUNG_SHARE * age, _SHORTEST_PAUSE))

    def _notice_launches(self) -> None:
        """A script may start its launcher at any time. One that starts thousands is not asked about each."""
        running_now = self._view.running_launchers
        if running_now - self._launchers and self._view.questions < _FREE_QUESTIONS / 2:
            self._launched, self._remote_pause = time.monotonic(), _STARTING_PAUSE / 2
            self._next_glance = min(self._next_glance, self._launched + _STARTING_PAUSE)
            self._quiet_for_look = self._failure_limit / 2
        self._launchers = running_now

    def _has_moved_elsewhere(self) -> bool:
        before = self._remote_counters
        self._remote_counters = {(rank.host, rank.pid): rank.traffic for rank in self._glance_elsewhere()}
        return not self._remote_counters or self._remote_counters != before

    def _glance_elsewhere(self) -> list[RankView]:
        """Without a rank on this node, even a glance is a question. So they come ever less often."""
        if not self._view.has_other_nodes:
            self._remote_pause = min(self._pause, 1)
            return []
        self.remote_ranks = self._view.glance_elsewhere()
        is_costly = self._view.asks_scheduler and not self._has_stall_timeout
        self._remote_pause = min(2 * self._remote_pause, _LONGEST_BACK_OFF * self._limit if is_costly else self._pause)
        has_started = self.remote_ranks and all(rank.bond in _STARTED for rank in self.remote_ranks)
        if not has_started and time.monotonic() < self._launched + _STARTING_SECONDS:
            self._remote_pause = min(self._remote_pause, _STARTING_PAUSE)
        return self.remote_ranks

    def _judge(self, look: Look, quiet: float) -> Verdict | None:
        """`quiet` is how long the glances have seen no movement. Without a verdict, set the time of the next look."""
        first = self._first_look or look
        waiting = judging.deadlocked(first, look)
        is_idle = self._has_stall_timeout and judging.stays_idle(first, look)
        if not (waiting or is_idle):
            self._first_look = None
            if quiet < self._usual_quiet:
                self._quiet_for_look = 2 * quiet
            else:
                self._next_look = time.monotonic() + self._longer_pause()
            return self._warn_without_ptrace(look) if quiet >= self._silence_limit else None
        self._first_look = first
        stood = look.time - first.time
        # Equal looks must span half of a deadlock's time. For the other half, silent glances are enough.
        deadlocked = min(quiet, 2 * stood) if waiting else 0
        is_open_ended = any(judging.is_open_ended(look, launch) for launch in look.launches)
        is_all_waiting = waiting == list(look.launches) and deadlocked >= self._stall_limit
        is_stalled = is_all_waiting or (is_idle and stood >= self._stall_limit)
        if is_stalled and not (is_open_ended or look.unseen_work or judging.awaits_restart(look)):
            if is_all_waiting:
                return self._halted(look, waiting[0], deadlocked)._replace(status=TIME_LIMIT, launches=waiting)
            return Verdict(judging.stalled(look, self._stall_limit), TIME_LIMIT, list(look.launches))
        with_failure = [
            launch for launch in waiting if self._on_failure != "off" and judging.awaited_failure(look, launch)
        ]
        warning_limit = self._failure_limit if with_failure else self._silence_limit
        if deadlocked >= warning_limit and not self._has_warned:
            self._has_warned = True
            return self._halted(look, (with_failure or waiting)[0], deadlocked)
        if is_stalled and look.unseen_work and stood >= self._silence_limit and not self._has_warned_of_doubt:
            self._has_warned_of_doubt = True
            return Verdict(judging.unseen_stall(stood, look.unseen_work), None, [])
        # Look again when the next verdict could be due.
        waits = [self._stall_limit - stood] if is_idle else []
        if waiting:
            limits = [self._stall_limit] if self._has_warned else [self._stall_limit, warning_limit]
            waits += [max(limit - quiet, limit / 2 - stood) for limit in limits]
        is_settled = is_open_ended and (self._has_warned or self._silence_limit == math.inf)
        # An overdue verdict is held up by another launch, perhaps for days. Looking at once would flood the scheduler.
        pause = min(waits) if min(waits) > 0 else self._longer_pause()
        self._next_look = time.monotonic() + (math.inf if is_settled else pause)
        return None

    def _longer_pause(self) -> float:
        """Each look that proves nothing doubles the pause before the next."""
        self._back_off = min(2 * self._back_off, _LONGEST_BACK_OFF * self._limit)
        if self._view.questions > _FREE_QUESTIONS and not self._has_stall_timeout:
            return _RATIONED_SECONDS
        return min(self._back_off, self._stall_limit / 2)

    def _warn_without_ptrace(self, look: Look) -> Verdict | None:
        if self._has_warned_of_ptrace or not any(answer.lacks_ptrace for answer in look.answers):
            return None
        self._has_warned_of_ptrace = True
        found = preflight.own_trouble("tell whether this silent job works or is deadlocked", "")
        return Verdict(found._replace(evidence=tuple(judging.picture(look))), None, [])

    def _halted(self, look: Look, launch: str, seconds: float) -> Verdict:
        """For a launch whose ranks all wait. It has a status if the profile has such a launch ended."""
        if self._on_failure == "off":
            found, failure = judging.deadlock(look, launch, seconds), None
        else:
            found, failure = judging.halted(look, launch, seconds)
        if failure and self._on_failure == "end" and judging.is_doomed(look, failure):
            return Verdict(found, judging.exit_status(failure), [launch], failure)
        is_doubtful = judging.may_go_on(look, launch) or look.unseen_work or judging.awaits_restart(look)
        ends = self._on_deadlock == "end" and not is_doubtful
        return Verdict(found, TIME_LIMIT if ends else None, [launch], failure)
