"""Why a launch that stands still may yet go on. Ending it takes proof, so any one of these forbids that."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mpilaunch import units
from mpilaunch.model.watch import Blocker, RankView
from mpilaunch.watch import calls, judging, rank_states
from mpilaunch.watch.interval import Interval, is_bulk
from mpilaunch.watch.rank_states import QUEUES, JudgedRank

_MAY_WAKE = "a thread of the program may yet wake a rank"


def of_work(interval: Interval, launch: str, culprits: Sequence[JudgedRank], *, has_failed: bool) -> Iterator[str]:
    """Yield the work that may be going on. The culprits are frozen; without any, all ranks wait."""
    snapshot, ranks = interval.after, interval.after.launches[launch]
    counts = snapshot.collectives
    is_proven = bool(culprits or (counts and counts.are_uneven and counts == interval.before.collectives))
    if snapshot.unknown_hosts or not judging.is_whole(snapshot, launch):
        yield "not every rank has been seen"
    if judging.is_open_ended(snapshot, launch):
        yield "a rank waits for a client or a server"
    if judging.awaits_restart(snapshot):
        yield "its launcher will start the ranks again"
    if not has_failed:
        yield from snapshot.unseen_work
    if not (is_proven or has_failed) and any(rank.is_on_gpu for rank in ranks):
        yield "a wait for a GPU may be a long kernel, and NCCL's counts do not show a rank to be behind"
    may_use_fabric = len({rank.host for rank in ranks}) > 1 or any(rank.counters.has_rdma for rank in ranks)
    if not (is_proven or has_failed) and may_use_fabric:
        yield from _of_fabrics(interval)
    on_queues = [judged.rank for judged in culprits if judged.rank.wait.on in QUEUES]
    helpers = rank_states.helper_threads(ranks)
    for rank in on_queues:
        own_threads = tuple(
            thread
            for thread in rank.threads
            if rank_states.place_of(thread) not in helpers or not thread.wait.is_restless
        )
        if judging.may_wake(rank._replace(threads=own_threads)):
            yield _MAY_WAKE
    if interval.is_other_process_busy() or (on_queues and interval.has_other_traffic()):
        yield "another process of the job is at work"
    for rank in ranks:
        yield from of_rank(interval, rank, has_heartbeat=is_proven or rank.is_on_gpu)


def _of_fabrics(interval: Interval) -> Iterator[str]:
    for old, new in interval.answers():
        if old.fabric_bytes is None or new.fabric_bytes is None:
            yield f"the fabric of {new.host} has no counters, so a long transfer would not show"
        elif is_bulk(new.fabric_bytes - old.fabric_bytes, interval.seconds):
            rate = units.format_size((new.fabric_bytes - old.fabric_bytes) / max(interval.seconds, 1))
            yield f"the fabric of {new.host} carries {rate} a second, which may be this job's"


def of_rank(interval: Interval, rank: RankView, *, has_heartbeat: bool) -> Iterator[str]:
    old = interval.earlier(rank)
    if rank.counters.tcp is None and not has_heartbeat:
        yield f"the kernel of {rank.host} does not tell what its connections carry"
    if interval.has_traffic(rank) or (interval.tcp_bytes(rank) and not has_heartbeat):
        yield "a rank still sends or receives"
    if is_bulk(rank.counters.transferred - old.counters.transferred, interval.seconds):
        yield "a rank still reads or writes"
    if any(interval.computes(*pair) for pair in interval.tasks(old.threads, rank.threads)):
        yield "a thread of a rank is at work"
    for before, worker in interval.tasks(old.workers, rank.workers):
        if interval.computes(before, worker) or worker.transferred != before.transferred:
            yield "a child of a rank is still at work"


def of_waking(interval: Interval, launch: str, culprits: Sequence[JudgedRank]) -> Iterator[str]:
    """Yield what may end the wait though nothing works now. A user's time limit counts for more than these."""
    ranks = interval.after.launches[launch]
    if any(map(judging.may_wake, ranks)):
        yield _MAY_WAKE
    for rank, _, cause in culprits:
        wait, old_holder = (cause or rank).wait, interval.earlier(rank).holder
        is_holder_asleep = old_holder and rank.holder and old_holder.wakeups == rank.holder.wakeups
        if wait.on is Blocker.FILE_LOCK and (wait.is_short or not is_holder_asleep):
            yield "the lock may yet be released, or be given up on"
        if wait.on is Blocker.PIPE and not calls.is_on_queue((cause or rank).frames):
            yield "a process outside the job may be at the pipe's other end"
    if not culprits and any(map(judging.is_in_slow_call, ranks)):
        yield "a large job may take long in such a call"
