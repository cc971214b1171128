"""The judge: from a timeline of snapshots of a job, whether each launch gets on, and if not, who waits for whom.

A rank gets on if its own program moves. Waiting ranks spin, and other threads send heartbeats, so CPU time and bytes
are only hints. They make a hang into a hold-up, which is told of later, and they forbid ending it. They hide nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mpilaunch.model.enums import Word
from mpilaunch.model.watch import Activity, Blocker, Failure, JobSnapshot, JoinState, RankView
from mpilaunch.watch import doubts, judging, rank_states
from mpilaunch.watch.interval import Interval, position
from mpilaunch.watch.rank_states import QUEUES, JudgedRank, RankState, is_waiting_for_others

_NEVER_MEANT = (Blocker.FILE, Blocker.FILE_LOCK, Blocker.CHILD)  # a server may well sleep on a lock for ever


class HangState(Word):
    FAILED = "failed"  # its ranks wait for one that has failed or left
    DEADLOCKED = "deadlocked"
    STUCK = "stuck"  # its ranks wait for one that is frozen
    HELD_UP = "held up"  # they wait for something that may yet come
    UNSEEN = "unseen"  # those that are seen wait, and a part of the job is not seen


class Standstill(NamedTuple):
    """A launch that does not get on."""

    state: HangState
    launch: str
    seconds: float  # for which it has stood
    span: float  # the part of that between equal snapshots
    waiting: Sequence[RankView]
    culprits: Sequence[JudgedRank] = ()
    failure: Failure | None = None
    doubts: Sequence[str] = ()  # work that may be going on, for which nothing may end it
    may_pass: Sequence[str] = ()  # why it could yet go on by itself; only a time limit ends it then


def judge(snapshots: Sequence[JobSnapshot], seconds: float) -> list[Standstill]:
    """Return one for each launch that has not got on in about that many last seconds."""
    interval = Interval(snapshots, seconds)
    ranks = {launch: rank_states.of(interval, own) for launch, own in interval.after.launches.items()}
    # Launches that have joined may be waiting for each other, as a manager and the workers that it has spawned do.
    at_work = {
        launch
        for launch, own in ranks.items()
        if any(
            judged.rank.join_state is JoinState.JOINED and judged.rank.size != 1 and judged.state is not RankState.WAITS
            for judged in own
        )
    }
    found = (_of_launch(interval, launch, own, has_partner=bool(at_work - {launch})) for launch, own in ranks.items())
    return list(filter(None, found))


def _of_launch(interval: Interval, launch: str, ranks: Sequence[JudgedRank], *, has_partner: bool) -> Standstill | None:
    if failure := _awaited_failure(interval, launch, ranks, has_partner=has_partner):
        return _standstill(interval, HangState.FAILED, launch, [judged.rank for judged in ranks])._replace(
            failure=failure
        )
    waiting, behind = _sides(ranks)
    states = {judged.state for judged in behind}
    if RankState.GETS_ON in states:
        return None
    if RankState.UNSEEN in states and (waiting or (len(states) == 1 and ranks[0].rank.size != 1)):
        return _standstill(interval, HangState.UNSEEN, launch, waiting or [judged.rank for judged in behind])
    if not waiting:
        return _without_waiters(interval, launch, ranks)
    if not behind:
        has_feeder = any(judged.cause for judged in ranks)
        return _all_waiting(interval, launch, waiting, may_be_fed=has_partner or has_feeder)
    are_frozen = states == {RankState.FROZEN}
    if len(waiting) < len(behind) and not are_frozen:
        return None  # the few that wait may be a manager, or have nothing to do
    culprits = _without_followers(behind)
    is_stuck = are_frozen and all(map(is_waiting_for_others, waiting)) and not _may_be_fed(interval, culprits)
    return _standstill(interval, HangState.STUCK if is_stuck else HangState.HELD_UP, launch, waiting, culprits)


def _awaited_failure(
    interval: Interval, launch: str, ranks: Sequence[JudgedRank], *, has_partner: bool
) -> Failure | None:
    snapshot = interval.after
    if has_partner or not _stay_in_calls(ranks) or _has_work(interval, [judged.rank for judged in ranks]):
        return None
    is_known = judging.is_whole(snapshot, launch) and not judging.is_ending(snapshot, launch)
    return judging.awaited_failure(snapshot, launch) if is_known else None


def _sides(ranks: Sequence[JudgedRank]) -> tuple[list[RankView], list[JudgedRank]]:
    """Return the ranks that wait, and the others. A rank's threads explain a wait only if every rank is in a call."""
    in_calls = [
        judged for judged in ranks if is_waiting_for_others(judged.rank) and judged.state is not RankState.GETS_ON
    ]
    waiting = in_calls or [judged for judged in ranks if judged.state is RankState.POLLS]
    if len(in_calls) == len(ranks):
        waiting = [judged for judged in ranks if judged.state is RankState.WAITS] or in_calls
    numbers = {judged.rank.rank for judged in waiting}
    return [judged.rank for judged in waiting], [judged for judged in ranks if judged.rank.rank not in numbers]


def _has_work(interval: Interval, ranks: Sequence[RankView]) -> bool:
    """Return whether data still moves, or another process of the job computes or may be communicating with them."""
    if interval.is_other_process_busy() or any(answer.has_partners for answer in interval.after.answers):
        return True
    workers = (pair for rank in ranks for pair in interval.tasks(interval.earlier(rank).workers, rank.workers))
    return any(map(interval.has_traffic, ranks)) or any(interval.computes(*pair) for pair in workers)


def _stay_in_calls(ranks: Sequence[JudgedRank]) -> bool:
    """Whether all of them do, even if one has a thread that sleeps."""
    return all(
        is_waiting_for_others(judged.rank) and judged.state in (RankState.WAITS, RankState.SLEEPS) for judged in ranks
    )


def _may_be_fed(interval: Interval, culprits: Sequence[JudgedRank]) -> bool:
    """Return whether other work of the job goes on, which may put something into a culprit's queue."""
    ranks = interval.after.launches[culprits[0].rank.launch]
    has_work = interval.is_other_process_busy() or any(interval.has_traffic(rank) for rank in ranks)
    return has_work and any(judged.rank.wait.on in QUEUES for judged in culprits)


def _without_followers(behind: Sequence[JudgedRank]) -> list[JudgedRank]:
    """One that waits for a lock which another of them has is no culprit. The frozen ones come first."""
    pids = {(judged.rank.host, judged.rank.pid) for judged in behind}
    own = [judged for judged in behind if (judged.rank.host, judged.rank.wait.holder) not in pids] or list(behind)
    polling = [judged for judged in own if judged.state is RankState.POLLS]
    own = [judged for judged in own if judged.state is not RankState.POLLS] or polling
    return sorted(own, key=lambda judged: (judged.state is not RankState.FROZEN, judged.rank.rank))


def _without_waiters(interval: Interval, launch: str, ranks: Sequence[JudgedRank]) -> Standstill | None:
    """With nobody waiting for it, a rank is told of only for a file, a file's lock or a worker that it waits for."""
    frozen = [judged for judged in ranks if judged.state is RankState.FROZEN and judged.rank.wait.on in _NEVER_MEANT]
    if not frozen or any(judged.state is RankState.COMPUTES for judged in ranks):
        return None
    # Jobs take turns at a lock on purpose.
    may_be_meant = all(judged.rank.wait.on is Blocker.FILE_LOCK for judged in frozen) and len(ranks) == 1
    is_stuck = len(frozen) == len(ranks) and not may_be_meant
    return _standstill(
        interval, HangState.STUCK if is_stuck else HangState.HELD_UP, launch, [], _without_followers(frozen)
    )


def _all_waiting(
    interval: Interval, launch: str, waiting: Sequence[RankView], *, may_be_fed: bool
) -> Standstill | None:
    snapshot, counts, earlier_counts = interval.after, interval.after.collectives, interval.before.collectives
    if judging.is_ending(snapshot, launch) or (counts and earlier_counts and counts != earlier_counts):
        return None
    if snapshot.unknown_hosts or not judging.is_whole(snapshot, launch):
        return _standstill(interval, HangState.UNSEEN, launch, waiting)
    is_fed = may_be_fed or _has_work(interval, waiting)
    if is_fed or not all(map(is_waiting_for_others, waiting)):
        return _standstill(interval, HangState.HELD_UP, launch, waiting)
    # On one line, ranks may all be running a long kernel, or be making one collective again and again over RDMA.
    are_on_gpus = all(rank.is_on_gpu for rank in waiting)
    may_exchange = any(rank.counters.has_rdma for rank in waiting) and interval.has_busy_fabric()
    are_alike = (are_on_gpus or may_exchange) and len({rank.frames for rank in waiting}) == 1
    may_compute = are_alike and not (counts and counts.are_uneven)
    return _standstill(interval, HangState.HELD_UP if may_compute else HangState.DEADLOCKED, launch, waiting)


def _standstill(
    interval: Interval, state: HangState, launch: str, waiting: Sequence[RankView], culprits: Sequence[JudgedRank] = ()
) -> Standstill:
    frozen = [judged.rank for judged in culprits if judged.state is RankState.FROZEN]
    still = [*waiting, *frozen] if state is HangState.STUCK else waiting or frozen
    span = min(map(interval.stood, still))
    # Where the leading agent has seen its ranks rest, equal snapshots need to span only a part of the time.
    rested = [seconds for seconds in map(interval.rested, still) if seconds is not None]
    found = Standstill(state, launch, max(span, min(rested, default=0)), span, waiting, culprits)
    if state in (HangState.HELD_UP, HangState.UNSEEN):
        return found
    work = doubts.of_work(interval, launch, culprits, has_failed=state is HangState.FAILED)
    waking = doubts.of_waking(interval, launch, culprits)
    return found._replace(doubts=list(dict.fromkeys(work)), may_pass=list(dict.fromkeys(waking)))


def stays_waiting(before: JobSnapshot, after: JobSnapshot, launch: str) -> bool:
    """Return whether every rank has waited for another throughout the interval, and nothing of theirs has moved."""
    if not (judging.all_wait(before, launch) and judging.all_wait(after, launch)):
        return False
    interval, ranks = Interval([before, after], 0), after.launches[launch]
    may_work = any(rank.is_on_gpu or any(doubts.of_rank(interval, rank, has_heartbeat=False)) for rank in ranks)
    return _stay_in_calls(rank_states.of(interval, ranks)) and not may_work


def frozen_survivors(before: JobSnapshot, after: JobSnapshot, launch: str) -> Standstill | None:
    """For a launch that has lost a rank: its standstill, if some of the others are frozen and the rest wait."""
    interval = Interval([before, after], 0)
    ranks = rank_states.of(interval, after.launches[launch]) if launch in after.launches else []
    frozen = [judged for judged in ranks if judged.state is RankState.FROZEN]
    waiting = [judged.rank for judged in ranks if judged.state is RankState.WAITS]
    if not frozen or len(frozen) + len(waiting) < len(ranks) or _may_be_fed(interval, frozen):
        return None
    return _standstill(interval, HangState.STUCK, launch, waiting, _without_followers(frozen))


def idle_seconds(snapshots: Sequence[JobSnapshot]) -> float:
    """Return for how long no process of the job has done anything, on any node. A waiting rank may spin."""
    idle = 0.0
    for first in range(len(snapshots) - 2, -1, -1):
        interval = Interval(snapshots[first:], snapshots[-1].time - snapshots[first].time)
        if not _is_idle(interval):
            break
        idle = interval.seconds
    return idle


def _is_idle(interval: Interval) -> bool:
    before, after = interval.before, interval.after
    if before.lacks_nodes or after.lacks_nodes or not after.launches or before.launches.keys() != after.launches.keys():
        return False
    for launch, ranks in after.launches.items():
        has_waiting = any(rank.activity is Activity.WAITING for rank in ranks)
        if not judging.is_whole(after, launch) and (has_waiting or after.may_hide_ranks):
            return False  # a rank that we have not found may be at work, perhaps on a node that we do not know of
        if len(ranks) != len(before.launches[launch]) or not all(_rank_is_idle(interval, rank) for rank in ranks):
            return False
    return not (interval.is_other_process_busy() or interval.has_other_traffic())


def _rank_is_idle(interval: Interval, rank: RankView) -> bool:
    old = interval.history(rank)[0]
    if not old or {worker.id for worker in old.workers} != {worker.id for worker in rank.workers}:
        return False
    if {Blocker.STOP, Blocker.DEBUGGER} & {rank.wait.on, *(worker.wait.on for worker in rank.workers)}:
        return False
    workers = list(interval.tasks(old.workers, rank.workers))
    used = sum(new.cpu - before.cpu for before, new in workers)
    if rank.activity is not Activity.WAITING:
        used += rank.counters.cpu - old.counters.cpu
    elif position(old) == position(rank):
        threads = interval.tasks(old.threads, rank.threads)
        used += sum(new.cpu - before.cpu for before, new in threads if not new.only_spins)
    else:
        return False
    has_own_traffic = old.counters._replace(cpu=0, memory=0) != rank.counters._replace(cpu=0, memory=0)
    has_traffic = has_own_traffic or any(new.transferred != before.transferred for before, new in workers)
    return interval.is_idle(used) and not has_traffic
