"""The judge: from a timeline of looks at a job, whether each launch gets on, and if not, who waits for whom.

A rank gets on if its own program moves. Waiting ranks spin, and other threads send heartbeats, so CPU time and bytes
are only hints. They make a hang into a hold-up, which is told of later, and they forbid ending it. They hide nothing.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.model.enums import Word
from mpilaunch.model.watch import Activity, Blocker, Bond, Failure, Look, RankView, Task
from mpilaunch.watch import calls, judging

_BUSY_SHARE, _IDLE_SHARE = 0.1, 0.02  # of one core
_TICK = 0.02  # the kernel counts CPU time no finer than this
_HEARTBEAT_RATE, _BULK_RATE = 2**10, 2**18  # bytes a second; logs are far below the second
_POLLING_LINES = 6
_MAY_WAKE = "a thread of the program may yet wake a rank"
_QUEUES = (Blocker.LOCK, Blocker.PIPE)  # another thread or process of the job may yet end such a wait
_FREEZING = (*_QUEUES, Blocker.STOP, Blocker.FILE_LOCK, Blocker.FILE)
_NEVER_MEANT = (Blocker.FILE, Blocker.FILE_LOCK, Blocker.CHILD)  # a server may well sleep on a lock for ever


class RankState(Word):
    GETS_ON = "gets on"  # it has left a call, or entered one
    WAITS = "waits"  # in one call, for other ranks or its GPU
    POLLS = "polls"  # in the same few lines
    FROZEN = "frozen"  # stopped, on a lock or queue, on a file, or waiting for a worker that is
    SLEEPS = "sleeps"  # on something that may yet come
    COMPUTES = "computes"  # or its thread or worker does
    UNSEEN = "unseen"


class State(Word):
    FAILED = "failed"  # its ranks wait for one that has failed or left
    DEADLOCKED = "deadlocked"
    STUCK = "stuck"  # its ranks wait for one that is frozen
    HELD_UP = "held up"  # they wait for something that may yet come
    UNSEEN = "unseen"  # those that are seen wait, and a part of the job is not seen


class Judged(NamedTuple):
    rank: RankView
    state: RankState
    cause: Task | None = None  # the thread or worker that it depends on


class Standstill(NamedTuple):
    """A launch that does not get on."""

    state: State
    launch: str
    seconds: float  # for which it has stood
    span: float  # the part of that between equal looks
    waiting: Sequence[RankView]
    culprits: Sequence[Judged] = ()
    failure: Failure | None = None
    doubts: Sequence[str] = ()  # work that may be going on, for which nothing may end it
    may_pass: Sequence[str] = ()  # why it could yet go on by itself; only a time limit ends it then


def is_busy(cpu: float, seconds: float) -> bool:
    return cpu > max(_TICK, _BUSY_SHARE * seconds)


def is_bulk(count: int, seconds: float) -> bool:
    return count > _BULK_RATE * max(seconds, 1)


class _Interval:
    """From one look to a later one."""

    def __init__(self, looks: Sequence[Look], seconds: float) -> None:
        """It begins with the latest look that is so much older than the last, or else with the first."""
        self.looks, self.after = looks, looks[-1]
        self.before = next((look for look in reversed(looks[:-1]) if look.time <= self.after.time - seconds), looks[0])
        self.seconds = self.after.time - self.before.time
        self._by_look = [
            {(rank.host, rank.pid): rank for answer in look.answers for rank in answer.ranks} for look in looks
        ]
        self._members = [
            {launch: hash(frozenset((rank.host, rank.pid) for rank in own)) for launch, own in look.launches.items()}
            for look in looks
        ]
        self._first = next(index for index, look in enumerate(looks) if look is self.before)
        self._answers = {answer.host: answer for answer in self.before.answers}

    def history(self, rank: RankView) -> list[RankView | None]:
        return [ranks.get((rank.host, rank.pid)) for ranks in self._by_look[self._first :]]

    def earlier(self, rank: RankView) -> RankView:
        return self._by_look[self._first].get((rank.host, rank.pid), rank)

    def stood(self, rank: RankView) -> float:
        """Return for how long the looks have found it exactly where it is, or polling there, among the same ranks."""
        since, latest = self.after.time, self._members[-1].get(rank.launch)
        for look, ranks, members in zip(reversed(self.looks), reversed(self._by_look), reversed(self._members)):
            old = ranks.get((rank.host, rank.pid))
            if (
                not old
                or members.get(rank.launch) != latest
                or not (_position(old) == _position(rank) or _polls_nearby(old, rank))
            ):
                break
            since = look.time
        return self.after.time - since

    def tasks(self, old: Sequence[Task], new: Sequence[Task]) -> Iterator[tuple[Task, Task]]:
        """Yield each as it was and as it is. One that is new has done all that it has done since."""
        earlier = {task.id: task for task in old}
        for task in new:
            yield earlier.get(task.id) or Task(task.id, task.name, wakeups=-1), task

    def computes(self, old: Task, new: Task) -> bool:
        return not (old.only_spins or new.only_spins) and (
            is_busy(new.cpu - old.cpu, self.seconds) or old.wait.on is new.wait.on is Blocker.NONE
        )

    def is_other_process_busy(self) -> bool:
        used = (
            abs(answer.other_cpu - self._answers.get(answer.host, answer).other_cpu) for answer in self.after.answers
        )
        return any(seconds > 2 * max(_TICK, _IDLE_SHARE * self.seconds) for seconds in used)

    def has_other_traffic(self) -> bool:
        return any(
            answer.other_traffic != self._answers.get(answer.host, answer).other_traffic
            for answer in self.after.answers
        )

    def fabric_doubts(self) -> Iterator[str]:
        for answer in self.after.answers:
            earlier = self._answers.get(answer.host, answer).fabric_bytes
            if answer.fabric_bytes is None or earlier is None:
                yield f"the fabric of {answer.host} has no counters, so a long transfer would not show"
            elif is_bulk(answer.fabric_bytes - earlier, self.seconds):
                rate = units.format_size((answer.fabric_bytes - earlier) / max(self.seconds, 1))
                yield f"the fabric of {answer.host} carries {rate} a second, which may be this job's"


def _position(rank: RankView) -> tuple[object, ...]:
    return (
        rank.activity,
        rank.call,
        [frame for frame in rank.frames if frame.line and not frame.is_library],
        rank.mark,
        rank.still_since,
    )


def _polls_nearby(old: RankView, new: RankView) -> bool:
    (old_file, _, old_line), (file, _, line) = old.where.rpartition(":"), new.where.rpartition(":")
    if not (old.polls and new.polls and file == old_file):
        return False
    # Without its lines, a compiled program is known by its functions. A library's own loop is not the program's.
    is_compiled = not any(frame.is_library for frame in new.frames)
    return abs(int(line) - int(old_line)) < _POLLING_LINES if file else is_compiled and old.frames == new.frames


def judge(looks: Sequence[Look], seconds: float) -> list[Standstill]:
    """Return one for each launch that has not got on in about that many last seconds."""
    interval = _Interval(looks, seconds)
    ranks = {launch: _of_ranks(interval, own) for launch, own in interval.after.launches.items()}
    # Launches that have joined may be waiting for each other, as a manager and the workers that it has spawned do.
    at_work = {
        launch
        for launch, own in ranks.items()
        if any(
            judged.rank.bond is Bond.JOINED and judged.rank.size != 1 and judged.state is not RankState.WAITS
            for judged in own
        )
    }
    found = (_of_launch(interval, launch, own, has_partner=bool(at_work - {launch})) for launch, own in ranks.items())
    return list(filter(None, found))


def _of_ranks(interval: _Interval, ranks: Sequence[RankView]) -> list[Judged]:
    helpers = _helpers(ranks)
    return [_of_rank(interval, rank, helpers) for rank in ranks]


def _helpers(ranks: Sequence[RankView]) -> set[tuple[str, ...]]:
    """A thread that is in the same place in every rank does not explain why the ranks are in different ones."""
    common = set.intersection(*({_place(thread) for thread in rank.threads} for rank in ranks))
    return common if common and len({rank.frames for rank in ranks}) > 1 else set()


def _place(thread: Task) -> tuple[str, ...]:
    return thread.name, *(f"{frame.function} {frame.file}" for frame in thread.frames)


def _of_rank(interval: _Interval, rank: RankView, helpers: set[tuple[str, ...]]) -> Judged:
    history, old = interval.history(rank), interval.earlier(rank)
    if rank.activity is Activity.UNKNOWN:
        return Judged(rank, RankState.UNSEEN)
    if all(seen and _polls_nearby(seen, rank) for seen in history):
        return Judged(rank, RankState.GETS_ON if _has_traffic(interval, rank) else RankState.POLLS)
    is_still = all(seen and _position(seen) == _position(rank) for seen in history)
    is_waiting = _is_waiting(rank)
    if not is_still and (is_waiting or any(seen and _is_waiting(seen) for seen in history)):
        return Judged(rank, RankState.GETS_ON)
    if rank.activity is Activity.WORKING or (rank.activity is Activity.WAITING and not is_waiting):
        return Judged(rank, RankState.COMPUTES)
    if is_waiting or rank.wait.on in (*_QUEUES, Blocker.OTHER):
        if fed := _feeding_thread(interval, old, rank, helpers):
            return fed
        if is_waiting:
            return Judged(rank, RankState.WAITS)
    if rank.wait.on in (*_QUEUES, Blocker.CHILD) and (held := _by_workers(interval, old, rank)):
        return held if is_still or held.state is not RankState.FROZEN else held._replace(state=RankState.SLEEPS)
    if _is_lock_in_use(interval, old, rank):
        return Judged(rank, RankState.SLEEPS)
    return Judged(rank, RankState.FROZEN if is_still and rank.wait.on in _FREEZING else RankState.SLEEPS)


def _is_lock_in_use(interval: _Interval, old: RankView, rank: RankView) -> bool:
    if not (old.holder and rank.holder):
        return False
    return interval.computes(old.holder, rank.holder) or rank.holder.transferred != old.holder.transferred


def _is_waiting(rank: RankView) -> bool:
    """One that has joined nobody can only be waiting for its own kernels."""
    return rank.activity is Activity.WAITING and (not rank.is_on_gpu or (rank.bond is Bond.JOINED and rank.size != 1))


def _will_wake(old: Task, new: Task) -> bool:
    """Return whether it has been in one sleep all the time, from which it may wake to do what is waited for."""
    return new.runs_program and new.wait.on not in (Blocker.NONE, Blocker.LOCK) and new.wakeups == old.wakeups


def _feeding_thread(interval: _Interval, old: RankView, rank: RankView, helpers: set[tuple[str, ...]]) -> Judged | None:
    """A thread that wakes from a timer again and again, and has changed nothing by that, is none."""
    pairs = [pair for pair in interval.tasks(old.threads, rank.threads) if _place(pair[1]) not in helpers]
    if busy := next((new for before, new in pairs if interval.computes(before, new)), None):
        return Judged(rank, RankState.COMPUTES, busy)
    receives = (rank.counters.tcp or 0) - (old.counters.tcp or 0) > _HEARTBEAT_RATE * max(interval.seconds, 1)
    for before, new in pairs if interval.seconds else ():
        fetches = new.wait.on in (Blocker.FILE, Blocker.CHILD) or (new.wait.on is Blocker.SOCKET and receives)
        if _will_wake(before, new) or (new.runs_program and fetches):
            return Judged(rank, RankState.SLEEPS, new)
    return None


def _by_workers(interval: _Interval, old: RankView, rank: RankView) -> Judged | None:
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
        return Judged(rank, RankState.COMPUTES if busy else RankState.SLEEPS, (busy or tasked)[0])
    if rank.wait.on in _QUEUES:
        return None
    state = RankState.FROZEN if frozen and not _is_lock_in_use(interval, old, rank) else RankState.SLEEPS
    return Judged(rank, state, next(iter(loaders or frozen), None))


def _is_frozen(old: Task, new: Task) -> bool:
    is_blocked = new.wait.on is Blocker.STOP or (new.runs_program and new.wait.on in _FREEZING)
    return is_blocked and old.wait.on is new.wait.on and (new.wait.is_short or new.wakeups == old.wakeups)


def _of_launch(interval: _Interval, launch: str, ranks: Sequence[Judged], *, has_partner: bool) -> Standstill | None:
    look = interval.after
    if _stay_in_calls(ranks) and judging.is_whole(look, launch) and not judging.is_ending(look, launch):
        is_fed = (
            has_partner
            or _has_busy_neighbour(interval)
            or any(_has_busy_part(interval, judged.rank) for judged in ranks)
        )
        if not is_fed and (failure := judging.awaited_failure(look, launch)):
            return _standstill(interval, State.FAILED, launch, [judged.rank for judged in ranks])._replace(
                failure=failure
            )
    waiting, behind = _sides(ranks)
    states = {judged.state for judged in behind}
    if RankState.GETS_ON in states:
        return None
    if states == {RankState.UNSEEN} or (waiting and RankState.UNSEEN in states):
        return _standstill(interval, State.UNSEEN, launch, waiting or [judged.rank for judged in behind])
    if not waiting:
        return _without_waiters(interval, launch, ranks)
    if not behind:
        has_feeder = any(judged.cause for judged in ranks)
        return _all_waiting(interval, launch, waiting, may_be_fed=has_partner or has_feeder)
    if len(waiting) < len(behind) and states != {RankState.FROZEN}:
        return None  # the few that wait may be a manager, or have nothing to do
    culprits = _without_followers(behind)
    is_stuck = states == {RankState.FROZEN} and all(map(_is_waiting, waiting)) and not _may_be_fed(interval, culprits)
    return _standstill(interval, State.STUCK if is_stuck else State.HELD_UP, launch, waiting, culprits)


def _sides(ranks: Sequence[Judged]) -> tuple[list[RankView], list[Judged]]:
    """Return the ranks that wait, and the others. A rank's threads explain a wait only if every rank is in a call."""
    in_calls = [_is_waiting(judged.rank) and judged.state is not RankState.GETS_ON for judged in ranks]
    plainly, polling = ([judged.state is state for judged in ranks] for state in (RankState.WAITS, RankState.POLLS))
    waits = plainly if all(in_calls) and any(plainly) else in_calls if any(in_calls) else polling
    return [judged.rank for judged, does in zip(ranks, waits) if does], [
        judged for judged, does in zip(ranks, waits) if not does
    ]


def _stay_in_calls(ranks: Sequence[Judged]) -> bool:
    """Whether all of them do, even if one has a thread that sleeps."""
    return all(_is_waiting(judged.rank) and judged.state in (RankState.WAITS, RankState.SLEEPS) for judged in ranks)


def _has_busy_neighbour(interval: _Interval) -> bool:
    """Return whether a process of the job that is no rank is at work, or may be communicating with the ranks."""
    return interval.is_other_process_busy() or any(answer.has_partners for answer in interval.after.answers)


def stays_waiting(before: Look, after: Look, launch: str) -> bool:
    """Return whether every rank has waited for another from one look to the other, and nothing of theirs has moved."""
    interval, ranks = _Interval([before, after], 0), after.launches.get(launch, [])
    if not (judging.all_wait(before, launch) and judging.all_wait(after, launch)) or any(
        rank.is_on_gpu for rank in ranks
    ):
        return False
    has_work = any(_has_traffic(interval, rank) or any(_work_of(interval, rank, has_heartbeat=False)) for rank in ranks)
    return _stay_in_calls(_of_ranks(interval, ranks)) and not has_work


def frozen_survivors(before: Look, after: Look, launch: str) -> Standstill | None:
    """For a launch that has lost a rank: its standstill, if some of the others are frozen and the rest wait."""
    interval = _Interval([before, after], 0)
    ranks = _of_ranks(interval, after.launches[launch]) if launch in after.launches else []
    frozen = [judged for judged in ranks if judged.state is RankState.FROZEN]
    waiting = [judged.rank for judged in ranks if judged.state is RankState.WAITS]
    if not frozen or len(frozen) + len(waiting) < len(ranks) or _may_be_fed(interval, frozen):
        return None
    return _standstill(interval, State.STUCK, launch, waiting, _without_followers(frozen))


def _may_be_fed(interval: _Interval, culprits: Sequence[Judged]) -> bool:
    """Return whether other work of the job goes on, which may put something into a culprit's queue."""
    ranks = interval.after.launches[culprits[0].rank.launch]
    has_work = interval.is_other_process_busy() or any(_has_traffic(interval, rank) for rank in ranks)
    return has_work and any(judged.rank.wait.on in _QUEUES for judged in culprits)


def _without_followers(behind: Sequence[Judged]) -> list[Judged]:
    """One that waits for a lock which another of them has is no culprit. The frozen ones come first."""
    pids = {(judged.rank.host, judged.rank.pid) for judged in behind}
    own = [judged for judged in behind if (judged.rank.host, judged.rank.wait.holder) not in pids] or list(behind)
    polling = [judged for judged in own if judged.state is RankState.POLLS]
    own = [judged for judged in own if judged.state is not RankState.POLLS] or polling
    return sorted(own, key=lambda judged: (judged.state is not RankState.FROZEN, judged.rank.rank))


def _without_waiters(interval: _Interval, launch: str, ranks: Sequence[Judged]) -> Standstill | None:
    """With nobody waiting for it, a rank is told of only for a file, a file's lock or a worker that it waits for."""
    frozen = [judged for judged in ranks if judged.state is RankState.FROZEN and judged.rank.wait.on in _NEVER_MEANT]
    if not frozen or any(judged.state is RankState.COMPUTES for judged in ranks):
        return None
    # Jobs take turns at a lock on purpose.
    may_be_meant = all(judged.rank.wait.on is Blocker.FILE_LOCK for judged in frozen) and len(ranks) == 1
    is_stuck = len(frozen) == len(ranks) and not may_be_meant
    return _standstill(interval, State.STUCK if is_stuck else State.HELD_UP, launch, [], _without_followers(frozen))


def _all_waiting(
    interval: _Interval, launch: str, waiting: Sequence[RankView], *, may_be_fed: bool
) -> Standstill | None:
    look, counts, earlier_counts = interval.after, interval.after.collectives, interval.before.collectives
    if judging.is_ending(look, launch) or (counts and earlier_counts and counts != earlier_counts):
        return None
    if look.unknown_hosts or not judging.is_whole(look, launch):
        return _standstill(interval, State.UNSEEN, launch, waiting)
    is_fed = may_be_fed or _has_busy_neighbour(interval) or any(_has_busy_part(interval, rank) for rank in waiting)
    if is_fed or not all(map(_is_waiting, waiting)):
        return _standstill(interval, State.HELD_UP, launch, waiting)
    # Ranks that wait for their GPUs on one line may all be running a long kernel.
    are_alike = all(rank.is_on_gpu for rank in waiting) and len({rank.frames for rank in waiting}) == 1
    may_compute = are_alike and not (counts and counts.are_uneven)
    return _standstill(interval, State.HELD_UP if may_compute else State.DEADLOCKED, launch, waiting)


def _has_traffic(interval: _Interval, rank: RankView) -> bool:
    old, new = interval.earlier(rank).counters, rank.counters
    return new.segments != old.segments or is_bulk((new.tcp or 0) - (old.tcp or 0), interval.seconds)


def _has_busy_part(interval: _Interval, rank: RankView) -> bool:
    """Return whether its data still moves, or one of its workers computes."""
    workers = interval.tasks(interval.earlier(rank).workers, rank.workers)
    return _has_traffic(interval, rank) or any(interval.computes(*pair) for pair in workers)


def _standstill(
    interval: _Interval, state: State, launch: str, waiting: Sequence[RankView], culprits: Sequence[Judged] = ()
) -> Standstill:
    look, frozen = interval.after, [judged.rank for judged in culprits if judged.state is RankState.FROZEN]
    still = [*waiting, *frozen] if state is State.STUCK else waiting or frozen
    span = min(map(interval.stood, still))
    # Where the leading agent has seen its ranks rest, equal looks need to span only a part of the time.
    rested = [look.time - rank.still_since for rank in still if rank.still_since is not None]
    found = Standstill(state, launch, max(span, min(rested, default=0)), span, waiting, culprits)
    if state in (State.HELD_UP, State.UNSEEN):
        return found
    doubts, may_pass = dict.fromkeys(_doubts(interval, found)), dict.fromkeys(_reasons_to_go_on(interval, found))
    return found._replace(doubts=list(doubts), may_pass=list(may_pass))


def _doubts(interval: _Interval, found: Standstill) -> Iterator[str]:
    look, ranks = interval.after, interval.after.launches[found.launch]
    counts = look.collectives
    is_proven = found.state is State.STUCK or bool(
        counts and counts.are_uneven and counts == interval.before.collectives
    )
    if look.lacks_nodes or not judging.is_whole(look, found.launch):
        yield "not every rank has been seen"
    if judging.is_open_ended(look, found.launch):
        yield "a rank waits for a client or a server"
    if judging.awaits_restart(look):
        yield "its launcher will start the ranks again"
    if found.state is not State.FAILED:
        yield from (sentence for answer in look.answers for sentence in answer.unseen_work)
    if found.state is State.DEADLOCKED and not is_proven and any(rank.is_on_gpu for rank in ranks):
        yield "a wait for a GPU may be a long kernel, and NCCL's counts do not show a rank to be behind"
    if not is_proven and len({rank.host for rank in ranks}) > 1:
        yield from interval.fabric_doubts()
    on_queues = [judged.rank for judged in found.culprits if judged.rank.wait.on in _QUEUES]
    helpers = _helpers(ranks)
    if any(
        judging.may_wake(rank._replace(threads=tuple(own for own in rank.threads if _place(own) not in helpers)))
        for rank in on_queues
    ):
        yield _MAY_WAKE
    if (on_queues and interval.has_other_traffic()) or interval.is_other_process_busy():
        yield "another process of the job is at work"
    for rank in ranks:
        yield from _work_of(interval, rank, has_heartbeat=is_proven or rank.is_on_gpu)


def _work_of(interval: _Interval, rank: RankView, *, has_heartbeat: bool) -> Iterator[str]:
    old = interval.earlier(rank)
    if rank.counters.tcp is None or old.counters.tcp is None:
        if not has_heartbeat:
            yield f"the kernel of {rank.host} does not tell what its connections carry"
    elif is_bulk(sent := rank.counters.tcp - old.counters.tcp, interval.seconds) or (sent and not has_heartbeat):
        yield "a rank still sends or receives"
    if rank.counters.segments != old.counters.segments:
        yield "a rank still sends or receives"
    if is_bulk(rank.counters.transferred - old.counters.transferred, interval.seconds):
        yield "a rank still reads or writes"
    if any(interval.computes(*pair) for pair in interval.tasks(old.threads, rank.threads)):
        yield "a thread of a rank is at work"
    for before, worker in interval.tasks(old.workers, rank.workers):
        if interval.computes(before, worker) or worker.transferred != before.transferred:
            yield "a child of a rank is still at work"


def _reasons_to_go_on(interval: _Interval, found: Standstill) -> Iterator[str]:
    for rank in interval.after.launches[found.launch]:
        if judging.may_wake(rank):
            yield _MAY_WAKE
    for rank, _, cause in found.culprits:
        wait, old = (cause or rank).wait, interval.earlier(rank).holder
        is_holder_asleep = old and rank.holder and old.wakeups == rank.holder.wakeups
        if wait.on is Blocker.FILE_LOCK and (wait.is_short or not is_holder_asleep):
            yield "the lock may yet be released, or be given up on"
    if found.state is State.DEADLOCKED and any(map(judging.is_in_slow_call, found.waiting)):
        yield "a large job may take long in such a call"


def idle_seconds(looks: Sequence[Look]) -> float:
    """Return for how long no process of the job has done anything, on any node. A waiting rank may spin."""
    idle = 0.0
    for first in range(len(looks) - 2, -1, -1):
        interval = _Interval(looks[first:], looks[-1].time - looks[first].time)
        if not _is_idle(interval):
            break
        idle = interval.seconds
    return idle


def _is_idle(interval: _Interval) -> bool:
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


def _rank_is_idle(interval: _Interval, rank: RankView) -> bool:
    old, allowed = interval.history(rank)[0], max(_TICK, _IDLE_SHARE * interval.seconds)
    if not old or {worker.id for worker in old.workers} != {worker.id for worker in rank.workers}:
        return False
    if {Blocker.STOP, Blocker.DEBUGGER} & {rank.wait.on, *(worker.wait.on for worker in rank.workers)}:
        return False
    workers = list(interval.tasks(old.workers, rank.workers))
    if rank.activity is Activity.WAITING:
        threads = interval.tasks(old.threads, rank.threads)
        used = sum(new.cpu - before.cpu for before, new in threads if not new.only_spins)
        if _position(old) != _position(rank):
            return False
    else:
        used = rank.counters.cpu - old.counters.cpu
    used += sum(new.cpu - before.cpu for before, new in workers)
    has_moved_data = any(new.transferred != before.transferred for before, new in workers) or (
        old.counters._replace(cpu=0, memory=0) != rank.counters._replace(cpu=0, memory=0)
    )
    return used <= allowed and not has_moved_data
