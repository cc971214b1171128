"""What the judge's findings lead to under the user's limits: when each is told of, and when it ends a launch."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from mpilaunch.errors import TIME_LIMIT
from mpilaunch.model.finding import Finding
from mpilaunch.model.watch import Failure, JobSnapshot
from mpilaunch.watch import hang_findings, judging, timeline
from mpilaunch.watch.timeline import HangState, Standstill

_MOST_TOLD = 3  # places, of which one job hears
_FAILURE_SECONDS = 10  # for so long, ranks must have waited for one that has failed
_USUAL_SILENCE = 60  # it sets the pace where no limit does

Place = tuple[object, ...]


class Limits(NamedTuple):
    """In seconds, and infinite for never. The modes are warn, end or off."""

    silence: float = _USUAL_SILENCE
    patience: float = 5 * _USUAL_SILENCE
    stall: float = math.inf
    on_deadlock: str = "warn"
    on_stuck: str = "warn"
    on_failure: str = "warn"

    def of(self, state: HangState) -> float:
        """Return how long a launch must have been in that state to be told of."""
        if state is HangState.FAILED and self.on_failure != "off":
            return min(self.silence, _FAILURE_SECONDS)
        if self.mode(state) == "off":
            return math.inf
        return self.patience if state is HangState.HELD_UP else self.silence

    def mode(self, state: HangState) -> str:
        if state is HangState.FAILED and self.on_failure != "off":
            return self.on_failure
        if state is HangState.UNSEEN:
            return "off" if self.on_deadlock == self.on_stuck == "off" else "warn"
        return self.on_stuck if state in (HangState.STUCK, HangState.HELD_UP) else self.on_deadlock

    @property
    def shortest(self) -> float:
        return min(self.stall, *map(self.of, HangState))

    @property
    def pace(self) -> float:
        """The time by which the watch's pauses are measured."""
        pace = min(self.silence, self.stall, self.patience)
        return _USUAL_SILENCE if pace == math.inf else pace

    def span(self, state: HangState) -> float:
        """Return how much of that time must lie between equal snapshots. For the rest, the ranks' pulses are enough."""
        return min(self.of(state), self.pace) / 2


class HangVerdict(NamedTuple):
    finding: Finding
    status: int | None  # to end the job with
    launches: list[str]  # that stand still; empty if that cannot be told
    place: Place = ()
    failure: Failure | None = None  # of the rank that the others wait for


class Decision(NamedTuple):
    verdict: HangVerdict | None
    pause: float  # until a further snapshot could bring one; infinite if none is in sight


def decide(snapshots: Sequence[JobSnapshot], limits: Limits, told: Collection[Place] = ()) -> Decision:
    """`told` has the places of the verdicts that the job has heard of."""
    pauses = [math.inf]
    for decision in (*_by_stall_timeout(snapshots, limits, told), *_by_profile(snapshots, limits, told)):
        if decision.verdict:
            return decision
        pauses.append(decision.pause)
    return Decision(None, min(pauses))


def _as_wanted(found: Standstill, limits: Limits) -> Standstill:
    """Without the rule for failed ranks, those who wait for one are a deadlock like any other."""
    is_unwanted = found.failure and limits.on_failure == "off"
    return found._replace(state=HangState.DEADLOCKED, failure=None) if is_unwanted else found


def _time_left(found: Standstill, limit: float, span: float) -> float:
    return max(limit - found.seconds, span - found.span)


def _by_profile(snapshots: Sequence[JobSnapshot], limits: Limits, told: Collection[Place]) -> Iterator[Decision]:
    snapshot = snapshots[-1]
    has_failure = any(judging.awaited_failure(snapshot, launch) for launch in snapshot.launches)
    for span in sorted({limits.span(state) for state in HangState if has_failure or state is not HangState.FAILED}):
        for found in timeline.judge(snapshots, span):
            limit = limits.of(found.state)
            if limits.span(found.state) != span or limit == math.inf:
                continue
            if found.failure and any(rank.is_on_gpu for rank in found.waiting):
                limit = limits.pace  # they may be finishing their own work, to save it
            found = _as_wanted(found, limits)
            status, doubts = _ending(snapshot, found, limits)
            place = place_of(found)
            is_news = place not in told and (len(told) < _MOST_TOLD or found.failure)
            if (left := _time_left(found, limit, span)) > 0:
                yield Decision(None, left if is_news or status else math.inf)
            elif is_news or status:
                said = hang_findings.with_doubts(hang_findings.of(snapshot, found), doubts)
                launches = [] if found.state in (HangState.UNSEEN, HangState.HELD_UP) else [found.launch]
                yield Decision(HangVerdict(said, status, launches, place, found.failure), 0)


def _ending(snapshot: JobSnapshot, found: Standstill, limits: Limits) -> tuple[int | None, Sequence[str]]:
    """Return the status if the profile has that launch ended, and else the doubts that keep it from that."""
    if found.state in (HangState.UNSEEN, HangState.HELD_UP):
        return None, ()
    if found.failure and limits.on_failure == "end" and judging.is_doomed(snapshot, found.failure) and not found.doubts:
        return judging.exit_status(found.failure), ()
    if (limits.on_stuck if found.state is HangState.STUCK else limits.on_deadlock) != "end":
        return None, found.doubts if found.failure and limits.on_failure == "end" else ()
    doubts = list(dict.fromkeys([*found.doubts, *found.may_pass, *snapshot.unseen_work]))
    return None if doubts else TIME_LIMIT, doubts


def place_of(found: Standstill) -> Place:
    if found.failure:
        return found.state, found.launch, found.failure.rank, found.failure.pid
    ranks = [judged.rank for judged in found.culprits] if found.state is HangState.STUCK else found.waiting
    return found.state, *sorted({(rank.call, rank.where) for rank in ranks})


def _by_stall_timeout(snapshots: Sequence[JobSnapshot], limits: Limits, told: Collection[Place]) -> Iterator[Decision]:
    """It ends the whole job: once no launch can go on, or once no process has done anything."""
    if limits.stall == math.inf:
        return
    snapshot, limit = snapshots[-1], limits.stall
    halted = [
        found
        for found in timeline.judge(snapshots, limit / 2)
        if found.state not in (HangState.UNSEEN, HangState.HELD_UP)
    ]
    idle = timeline.idle_seconds(snapshots)
    unseen = [*(sentence for answer in snapshot.answers for sentence in answer.gpu_users), *snapshot.unseen_work]
    is_only_idle = idle and not unseen and not any(found.waiting for found in halted)  # nobody waits for a rank
    if halted and len(halted) == len(snapshot.launches) and not is_only_idle:
        left = max(_time_left(found, limit, limit / 2) for found in halted)
        if left > 0:
            yield Decision(None, left)
        elif not (snapshot.unseen_work or any(found.doubts for found in halted)):
            first = _as_wanted(halted[0], limits)
            yield Decision(
                HangVerdict(hang_findings.of(snapshot, first), TIME_LIMIT, list(snapshot.launches), (), first.failure),
                0,
            )

    is_resting = len(snapshots) == 1 or idle
    if (
        not is_resting
        or judging.awaits_restart(snapshot)
        or any(judging.is_open_ended(snapshot, launch) for launch in snapshot.launches)
    ):
        return
    if not unseen:
        verdict = HangVerdict(hang_findings.stalled(snapshot, limit), TIME_LIMIT, list(snapshot.launches))
        yield Decision(verdict, 0) if idle >= limit else Decision(None, limit - idle)
    elif ("idle",) not in told and not halted:
        verdict = HangVerdict(hang_findings.unseen_stall(idle, unseen), None, [], ("idle",))
        left = max(limit, limits.silence) - idle
        yield Decision(None, left) if left > 0 else Decision(verdict, 0)
