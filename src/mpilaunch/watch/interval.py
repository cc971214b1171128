"""What has changed from one snapshot of a job to a later one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mpilaunch.model.watch import Answer, Blocker, JobSnapshot, RankView, Task

_BUSY_SHARE, _IDLE_SHARE = 0.1, 0.02  # of one core
_TICK = 0.02  # the kernel counts CPU time no finer than this
_BULK_RATE = 2**18  # bytes a second; heartbeats and logs are far below it
_POLLING_LINES = 6


def is_busy(cpu: float, seconds: float) -> bool:
    return cpu > max(_TICK, _BUSY_SHARE * seconds)


def is_bulk(count: int, seconds: float) -> bool:
    return count > _BULK_RATE * max(seconds, 1)


def position(rank: RankView) -> tuple[object, ...]:
    """Return all that stays the same for as long as its program does not move."""
    return (
        rank.activity,
        rank.call,
        [frame for frame in rank.frames if frame.line and not frame.is_library],
        rank.mark,
        rank.still_since,
    )


def polls_nearby(old: RankView, new: RankView) -> bool:
    (old_file, _, old_line), (file, _, line) = old.where.rpartition(":"), new.where.rpartition(":")
    if not (old.polls and new.polls and file == old_file):
        return False
    # Without its lines, a compiled program is known by its functions. A library's own loop is not the program's.
    is_compiled = not any(frame.is_library for frame in new.frames)
    return abs(int(line) - int(old_line)) < _POLLING_LINES if file else is_compiled and old.frames == new.frames


class Interval:
    """From one snapshot to a later one."""

    def __init__(self, snapshots: Sequence[JobSnapshot], seconds: float) -> None:
        """It begins with the latest snapshot that is so much older than the last, or else with the first."""
        self.snapshots, self.after = snapshots, snapshots[-1]
        self.before = next(
            (snapshot for snapshot in reversed(snapshots[:-1]) if snapshot.time <= self.after.time - seconds),
            snapshots[0],
        )
        self.seconds = self.after.time - self.before.time
        self._by_snapshot = [
            {(rank.host, rank.pid): rank for answer in snapshot.answers for rank in answer.ranks}
            for snapshot in snapshots
        ]
        self._members = [
            {
                launch: hash(frozenset((rank.host, rank.pid) for rank in own))
                for launch, own in snapshot.launches.items()
            }
            for snapshot in snapshots
        ]
        self._first = next(index for index, snapshot in enumerate(snapshots) if snapshot is self.before)
        self._answers = {answer.host: answer for answer in self.before.answers}

    def history(self, rank: RankView) -> list[RankView | None]:
        return [ranks.get((rank.host, rank.pid)) for ranks in self._by_snapshot[self._first :]]

    def earlier(self, rank: RankView) -> RankView:
        return self._by_snapshot[self._first].get((rank.host, rank.pid), rank)

    def stood(self, rank: RankView) -> float:
        """Return for how long it has been found exactly where it is, or polling there, among the same ranks."""
        since, latest = self.after.time, self._members[-1].get(rank.launch)
        for snapshot, ranks, members in zip(
            reversed(self.snapshots), reversed(self._by_snapshot), reversed(self._members)
        ):
            old = ranks.get((rank.host, rank.pid))
            is_there = old and (position(old) == position(rank) or polls_nearby(old, rank))
            if not is_there or members.get(rank.launch) != latest:
                break
            since = snapshot.time
        return self.after.time - since

    def rested(self, rank: RankView) -> float | None:
        """Return for how long the leading agent has seen it rest, if it samples that rank.

        Its pulses may miss a move. Once a snapshot has found one, only the snapshots count.
        """
        if rank.still_since is None:
            return None
        stood = self.stood(rank)
        has_moved = any(
            rank.still_since < snapshot.time < self.after.time - stood - _TICK for snapshot in self.snapshots
        )
        return stood if has_moved else self.after.time - rank.still_since

    def tasks(self, old: Sequence[Task], new: Sequence[Task]) -> Iterator[tuple[Task, Task]]:
        """Yield each as it was and as it is. One that is new has done all that it has done since."""
        earlier = {task.id: task for task in old}
        for task in new:
            yield earlier.get(task.id) or Task(task.id, task.name, wakeups=-1), task

    def computes(self, old: Task, new: Task) -> bool:
        return not (old.only_spins or new.only_spins) and (
            is_busy(new.cpu - old.cpu, self.seconds) or old.wait.on is new.wait.on is Blocker.NONE
        )

    def is_idle(self, cpu: float) -> bool:
        return cpu <= max(_TICK, _IDLE_SHARE * self.seconds)

    def tcp_bytes(self, rank: RankView) -> int:
        return (rank.counters.tcp or 0) - (self.earlier(rank).counters.tcp or 0)

    def has_traffic(self, rank: RankView) -> bool:
        """Return whether its shared memory has changed, or its connections have carried more than heartbeats."""
        has_changed = rank.counters.segments != self.earlier(rank).counters.segments
        return has_changed or is_bulk(self.tcp_bytes(rank), self.seconds)

    def answers(self) -> Iterator[tuple[Answer, Answer]]:
        """Yield each node's as it was and as it is."""
        for answer in self.after.answers:
            yield self._answers.get(answer.host, answer), answer

    def has_busy_fabric(self) -> bool:
        return any(
            is_bulk(new.fabric_bytes - old.fabric_bytes, self.seconds)
            for old, new in self.answers()
            if old.fabric_bytes is not None and new.fabric_bytes is not None
        )

    def is_other_process_busy(self) -> bool:
        """Of those that belong to no rank. There may be many, so they get twice what one idle process may use."""
        return not all(self.is_idle(abs(new.other_cpu - old.other_cpu) / 2) for old, new in self.answers())

    def has_other_traffic(self) -> bool:
        return any(new.other_traffic != old.other_traffic for old, new in self.answers())
