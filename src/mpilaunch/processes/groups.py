"""Which processes are the ranks of a program that starts its own. This file is pure; own_ranks.py reads /proc for it.

No launcher's variables mark these ranks, and what a process puts into os.environ does not show in /proc. So they are
found in three ways, the surest first:

1. Lightning gives its children their numbers, and their parent is the node's first rank.
2. A shell loop gives each process RANK and WORLD_SIZE.
3. Processes that have torch.distributed's threads and are connected to each other are one group, numbered in the
   order of their start, which is the index that `spawn` gives them. Until all have met, siblings like them count too.

Numbers by order would shift when a rank dies, so a place is settled once its group has met, and is then kept.
In doubt a group's size is unknown, since a job is ended only if all of its ranks have been found.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from mpilaunch.model.rank import Place
from mpilaunch.text import digest, whole_number

_LIGHTNING_VARIABLES = ("LOCAL_RANK", "NODE_RANK", "WORLD_SIZE", "MASTER_PORT")
_MEETING_VARIABLES = ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


class Stage(IntEnum):
    """How far a process has come in init_process_group."""

    NONE = 0
    SERVING = 1  # it serves the store at which the ranks meet, as rank 0 or a launcher does
    JOINING = 2
    JOINED = 3


class Candidate(NamedTuple):
    pid: int
    ppid: int
    start: int
    environ: Mapping[str, str] = {}
    argv: tuple[str, ...] = ()
    stage: Stage = Stage.NONE
    has_store: bool = False
    is_fork: bool = False
    is_worker: bool = False  # multiprocessing has started it
    is_manager: bool = False
    queues: frozenset[str] = frozenset()  # the semaphores that it shares with its parent
    # Of its TCP connections. Each end is an address with a port.
    own_ends: frozenset[str] = frozenset()
    far_ends: frozenset[str] = frozenset()
    settled: Place | None = None


class LauncherTask(NamedTuple):
    """The launcher's rank below which the candidates run. The default stands for no launcher."""

    launch: str = ""
    rank: int = 0
    size: int = 1


class _Group(NamedTuple):
    ranks: dict[int, Candidate]  # by their number within the task
    size: int | None = None  # as variables give it
    node: int | None = 0  # how many equal groups come before it; None if only the launcher's task can tell


def places(
    candidates: Sequence[Candidate], task: LauncherTask, host: str, *, is_own_rank: bool = False
) -> dict[int, Place]:
    """Return the place of each rank among one task's processes, by pid.

    If the task communicates as its launcher's rank, only variables can make ranks of its children.
    """
    everyone = sorted(_with_store_clients(candidates), key=_start_order)
    found = {process.pid: process.settled for process in everyone if process.settled}
    groups = list(_of_lightning(everyone))
    groups += _of_variables(_outside(groups, everyone))
    if not is_own_rank:
        groups += _of_connections(_outside(groups, everyone), everyone)
    for group in groups:
        own = {process.pid for process in group.ranks.values()}
        is_id_free = all(place.launch != task.launch for pid, place in found.items() if pid not in own)
        found |= _placed(group, everyone, task, host, is_id_free=is_id_free)
    return found


def _with_store_clients(candidates: Sequence[Candidate]) -> Iterator[Candidate]:
    """A rank connects to its sibling's store before it has any thread to show."""
    stores = [process for process in candidates if process.has_store]
    for process in candidates:
        is_client = any(store.ppid == process.ppid and store.own_ends & process.far_ends for store in stores)
        yield process._replace(stage=Stage.JOINING) if is_client and not process.stage else process


def _outside(groups: Sequence[_Group], everyone: Sequence[Candidate]) -> list[Candidate]:
    """Return those that are neither ranks of these groups nor their children."""
    taken = {process.pid for group in groups for process in group.ranks.values()}
    return [process for process in everyone if taken.isdisjoint((process.pid, process.ppid))]


def _start_order(process: Candidate) -> tuple[int, int]:
    return process.start, process.pid


def _number(process: Candidate, variable: str) -> int | None:
    return whole_number(process.environ.get(variable))


def _of_lightning(rest: Sequence[Candidate]) -> Iterator[_Group]:
    for parent in rest:
        children = [
            child
            for child in rest
            if child.ppid == parent.pid and not (child.is_fork or child.is_worker)
            if all(_number(child, name) is not None for name in _LIGHTNING_VARIABLES)
            if child.environ.get("RANK") == parent.environ.get("RANK")
        ]
        # Whatever else a rank starts has that rank's own number.
        others = [child for child in children if _number(child, "LOCAL_RANK") not in (0, _number(parent, "LOCAL_RANK"))]
        # A launcher of the user's own starts the first rank too.
        if others and all(child in others or child.argv != others[0].argv for child in children):
            ranks = {0: parent} | {_number(child, "LOCAL_RANK") or 0: child for child in others}
            yield _Group(ranks, _number(others[0], "WORLD_SIZE"), _number(others[0], "NODE_RANK"))


def _of_variables(rest: Sequence[Candidate]) -> Iterator[_Group]:
    meetings: dict[tuple[str, ...], dict[int, list[Candidate]]] = {}
    for process in rest:
        number, size = _number(process, "RANK"), _number(process, "WORLD_SIZE")
        if number is not None and size and number < size:
            meeting = tuple(process.environ.get(name, "") for name in _MEETING_VARIABLES)
            meetings.setdefault(meeting, {}).setdefault(number, []).append(process)
    for (size_text, address, _), holders in meetings.items():
        counts = [sum(process.stage > Stage.NONE for process in same) for same in holders.values()]
        # One number alone was only inherited. A task farm may use these variables too, but has nowhere to meet.
        if len(holders) > 1 and max(counts) <= 1 and (address or any(counts)):
            yield _Group({number: max(same, key=_likeliest) for number, same in holders.items()}, int(size_text))


def _likeliest(process: Candidate) -> tuple[object, ...]:
    """Among those with one rank's variables, such as `timeout` above it and its workers below."""
    is_python = any("python" in word for word in process.argv[:1])
    return bool(process.settled), process.stage, not (process.is_worker or process.is_fork), is_python


def _of_connections(rest: Sequence[Candidate], everyone: Sequence[Candidate]) -> Iterator[_Group]:
    parents = {process.ppid for process in everyone if process.stage}
    # A parent that only serves the store is its children's launcher.
    active = [p for p in rest if p.settled or p.stage > Stage.SERVING or (p.stage and p.pid not in parents)]
    idle = [process for process in rest if not (process.stage or process.settled)]
    for members in _connected_sets(active):
        if _has_grown(members):
            members = [process._replace(settled=None) for process in members]
        if not _has_met(members):
            late = _late_siblings(members, idle, everyone)
            idle = [process for process in idle if process not in late]
            members = sorted([*members, *late], key=_start_order)
        kept = {process.settled.local_rank: process for process in members if process.settled}
        free = (number for number in itertools.count() if number not in kept)
        if len(members) > 1:
            yield _Group(kept | {next(free): process for process in members if not process.settled}, node=None)


def _connected_sets(active: Sequence[Candidate]) -> list[list[Candidate]]:
    sets: list[list[Candidate]] = []
    for process in active:
        joined = [members for members in sets if any(_belong_together(process, other) for other in members)]
        merged = sorted([process, *itertools.chain(*joined)], key=_start_order)
        sets = [*(members for members in sets if members not in joined), merged]
    return sets


def _belong_together(one: Candidate, other: Candidate) -> bool:
    if one.settled and other.settled:
        return one.settled.launch == other.settled.launch
    if one.far_ends & other.own_ends or other.far_ends & one.own_ends:
        return True
    # Siblings may meet at a store elsewhere. Without any connection, they meet through a file, or wait for rank 0.
    have_no_connection = not (one.far_ends or other.far_ends or one.settled or other.settled)
    return one.ppid == other.ppid and (bool(one.far_ends & other.far_ends) or have_no_connection)


def _has_met(members: Sequence[Candidate]) -> bool:
    return all(process.settled or process.stage is Stage.JOINED for process in members)


def _has_grown(members: Sequence[Candidate]) -> bool:
    """Return whether ranks have come and none has gone. With NCCL, only rank 0 waits for all before it has joined."""
    settled = [process.settled for process in members if process.settled]
    return bool(settled) and settled[0].local_size == len(settled) < len(members)


def _late_siblings(
    members: Sequence[Candidate], idle: Sequence[Candidate], everyone: Sequence[Candidate]
) -> list[Candidate]:
    """Return the siblings that the members are likely to wait for. A pool's workers have queues of their own."""
    first = members[0]
    if not first.is_worker or any(process.settled for process in members):
        return []
    siblings = [process for process in everyone if process.ppid == first.ppid and process.is_worker]
    alike = [
        process
        for process in siblings
        if process in idle and process.is_fork == first.is_fork and process.queues <= first.queues
        if not process.is_manager
    ]
    at = siblings.index(first)
    # Another store is the next group's.
    following = itertools.takewhile(lambda process: process in members or not process.has_store, siblings[at:])
    later = [process for process in following if process in alike]
    earlier = [process for process in siblings[:at] if process in alike]
    if any(process.has_store for process in members):  # that is rank 0, which was started first
        return later
    if first.is_fork:  # it has inherited the queues of an earlier pool, so only rank 0 is known to be missing
        earlier = [] if first.far_ends else earlier[-1:]
    return earlier + later


def _placed(
    group: _Group, everyone: Sequence[Candidate], task: LauncherTask, host: str, *, is_id_free: bool
) -> dict[int, Place]:
    members, count = list(group.ranks.values()), max(group.ranks) + 1
    has_met = _has_met(members)
    if known := next((process.settled for process in members if process.settled), None):
        launch, first, count = known.launch, known.rank - known.local_rank, max(count, known.local_size)
        size = group.size or (known.size if count == known.local_size else None)
    else:
        spans_tasks = task.size > 1 and (group.size > count if group.size else _may_have_more(members, everyone))
        # All nodes know the launcher's id. A second group in the same tasks needs another.
        shared_id = task.launch if is_id_free else digest(f"{task.launch} again")
        oldest = min(members, key=_start_order)
        launch = shared_id if spans_tasks else digest(f"{host} {oldest.pid}@{oldest.start}")
        first = count * (group.node if group.node is not None else task.rank if spans_tasks else 0)
        size = group.size or (count * task.size if spans_tasks else _counted_size(members, everyone))
    return {
        process.pid: Place(
            launch, first + number, size, number, count, task.launch, task.rank, is_settled=has_met or bool(known)
        )
        for number, process in group.ranks.items()
    }


def _has_outside_connection(members: Sequence[Candidate], everyone: Sequence[Candidate]) -> bool:
    """Return whether one leads to another host, or to a process that we have not been given."""
    known = {end for process in everyone for end in process.own_ends}
    return any(not process.far_ends <= known for process in members)


def _may_have_more(members: Sequence[Candidate], everyone: Sequence[Candidate]) -> bool:
    return _has_outside_connection(members, everyone) or not _has_met(members)


def _counted_size(members: Sequence[Candidate], everyone: Sequence[Candidate]) -> int | None:
    """Return the number of members, unless there may be more ranks."""
    if _has_met(members):
        is_whole = all(process.far_ends for process in members)
    else:  # if none of them is late, they wait for another
        is_whole = any(process.stage is Stage.NONE for process in members)
    return len(members) if is_whole and not _has_outside_connection(members, everyone) else None
