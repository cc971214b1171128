"""The state of each rank over an interval: whether it gets on, waits for the others, or is what they wait for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from mpilaunch.model.enums import Word
from mpilaunch.model.watch import Activity, Blocker, JoinState, RankView, Task
from mpilaunch.watch import calls
from mpilaunch.watch.interval import Interval, polls_nearby, position

QUEUES = (Blocker.LOCK, Blocker.PIPE)  # another thread or process of the job may yet end such a wait
_FREEZING = (*QUEUES, Blocker.STOP, Blocker.FILE_LOCK, Blocker.FILE)
_HEARTBEAT_RATE = 2**10  # bytes a second

ThreadPlace = tuple[str, ...]


class RankState(Word):
    GETS_ON = "gets on"  # it has left a call, or entered one
    WAITS = "waits"  # in one call, for other ranks or its GPU
    POLLS = "polls"  # in the same few lines
    FROZEN = "frozen"  # stopped, on a lock or queue, on a file, or waiting for a worker that is
    SLEEPS = "sleeps"  # on something that may yet come
    COMPUTES = "computes"  # or its thread or worker does
    UNSEEN = "unseen"


class JudgedRank(NamedTuple):
    rank: RankView
    state: RankState
    cause: Task | None = None  # the thread or worker that it depends on


def of(interval: Interval, ranks: Sequence[RankView]) -> list[JudgedRank]:
    helpers = helper_threads(ranks)
    return [_of_rank(interval, rank, helpers) for rank in ranks]


def helper_threads(ranks: Sequence[RankView]) -> set[ThreadPlace]:
    """A thread that is in the same place in every rank does not explain why the ranks are in different ones."""
    common = set.intersection(*({place_of(thread) for thread in rank.threads} for rank in ranks))
    return common if common and len({rank.frames for rank in ranks}) > 1 else set()


def place_of(thread: Task) -> ThreadPlace:
    """A prefetching thread is in the same function whether it makes a batch or waits to hand one over."""
    doing = "restless" if thread.wait.is_restless else thread.wait.on.value
    return thread.name, doing, *(f"{frame.function} {frame.file}" for frame in thread.frames)


def is_waiting_for_others(rank: RankView) -> bool:
    """One that has joined nobody can only be waiting for its own kernels."""
    return rank.activity is Activity.WAITING and (
        not rank.is_on_gpu or (rank.join_state is JoinState.JOINED and rank.size != 1)
    )


def _of_rank(interval: Interval, rank: RankView, helpers: set[ThreadPlace]) -> JudgedRank:
    history, old = interval.history(rank), interval.earlier(rank)
    if rank.activity is Activity.UNKNOWN:
        # A rank that is starting or dying cannot be read either.
        stays_unseen = all(seen and seen.activity is Activity.UNKNOWN for seen in history)
        return JudgedRank(rank, RankState.UNSEEN if stays_unseen else RankState.GETS_ON)
    if all(seen and polls_nearby(seen, rank) for seen in history):
        return JudgedRank(rank, RankState.GETS_ON if interval.has_traffic(rank) else RankState.POLLS)
    is_still = all(seen and position(seen) == position(rank) for seen in history)
    is_waiting = is_waiting_for_others(rank)
    if not is_still and (is_waiting or any(seen and is_waiting_for_others(seen) for seen in history)):
        return JudgedRank(rank, RankState.GETS_ON)
    if rank.activity is Activity.WORKING or (rank.activity is Activity.WAITING and not is_waiting):
        return JudgedRank(rank, RankState.COMPUTES)
    if is_waiting or rank.wait.on in (*QUEUES, Blocker.OTHER):
        if fed := _feeding_thread(interval, old, rank, helpers):
            return fed
        if is_waiting:
            return JudgedRank(rank, RankState.WAITS)
    if rank.wait.on in (*QUEUES, Blocker.CHILD) and (held := _by_workers(interval, old, rank)):
        return held if is_still or held.state is not RankState.FROZEN else held._replace(state=RankState.SLEEPS)
    if _is_lock_in_use(interval, old, rank):
        return JudgedRank(rank, RankState.SLEEPS)
    return JudgedRank(rank, RankState.FROZEN if is_still and rank.wait.on in _FREEZING else RankState.SLEEPS)


def _is_lock_in_use(interval: Interval, old: RankView, rank: RankView) -> bool:
    if not (old.holder and rank.holder):
        return False
    return interval.computes(old.holder, rank.holder) or rank.holder.transferred != old.holder.transferred


def _will_wake(old: Task, new: Task) -> bool:
    """Return whether it has been in one sleep all the time, from which it may wake to do what is waited for."""
    return new.runs_program and new.wait.on not in (Blocker.NONE, Blocker.LOCK) and new.wakeups == old.wakeups


def _feeding_thread(interval: Interval, old: RankView, rank: RankView, helpers: set[ThreadPlace]) -> JudgedRank | None:
    """A thread that wakes from a timer again and again, and has changed nothing by that, is none."""
    pairs = [pair for pair in interval.tasks(old.threads, rank.threads) if place_of(pair[1]) not in helpers]
    if busy := next((new for before, new in pairs if interval.computes(before, new)), None):
        return JudgedRank(rank, RankState.COMPUTES, busy)
    receives = interval.tcp_bytes(rank) > _HEARTBEAT_RATE * max(interval.seconds, 1)
    for before, new in pairs if interval.seconds else ():
        fetches = new.wait.on in (Blocker.FILE, Blocker.CHILD) or (new.wait.on is Blocker.SOCKET and receives)
        if _will_wake(before, new) or (new.runs_program and fetches):
            return JudgedRank(rank, RankState.SLEEPS, new)
    return None


def _by_workers(interval: Interval, old: RankView, rank: RankView) -> JudgedRank | None:
    """Nothing shows which of them it waits for, so all that have a task must be frozen.

    A loader hands out its batches in order, so one frozen worker is enough there.
    """
    pairs = list(interval.tasks(old.workers, rank.workers))
    frozen = [new for before, new in pairs if _is_frozen(before, new)]
    loaders = [worker for worker in frozen if calls.is_in_loader(worker.frames) and calls.is_in_loader(rank.frames)]
    busy = [new for before, new in pairs if interval.computes(before, new)]
    tasked = [new for _, new in pairs if new.runs_program and new not in frozen and new.wait.on is not Blocker.CHILD]
    if loaders:
        busy, tasked = ([worker for worker in some if worker.name == loaders[0].name] for some in (busy, tasked))
    if busy or tasked:
        return JudgedRank(rank, RankState.COMPUTES if busy else RankState.SLEEPS, (busy or tasked)[0])
    if rank.wait.on in QUEUES:
        return None
    state = RankState.FROZEN if frozen and not _is_lock_in_use(interval, old, rank) else RankState.SLEEPS
    return JudgedRank(rank, state, next(iter(loaders or frozen), None))


def _is_frozen(old: Task, new: Task) -> bool:
    is_blocked = new.wait.on is Blocker.STOP or (new.runs_program and new.wait.on in _FREEZING)
    return is_blocked and old.wait.on is new.wait.on and (new.wait.is_short or new.wakeups == old.wakeups)
