"""Many ranks' stacks as one tree: equal paths merged, ranks folded, and the smallest group first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.integrations import host_lists
from mpilaunch.model.watch import Activity, Frame, RankView

_BRANCHES = 5  # shown at one fork
_LINES = 36
_RUNS = (_LINES, 12, 6, 3)  # the frames shown between two forks: as many as fit
_WIDTH = 60  # of a list of ranks or hosts
_GROUPS = 4  # named in the sentence
_MOST_WAYS = 16  # different stacks that are compared with each other
_DOING = {
    Activity.WORKING: "working",
    Activity.SLEEPING: "sleeping",
    Activity.STOPPED: "stopped",
    Activity.UNKNOWN: "in an unknown state",
}
_IN_CALLS = {"backward": "waiting for gradients in backward()", "GPU": "waiting for the GPU"}
_OWN_MARK = "> "

_Path = tuple[Frame, ...]


class _Style(NamedTuple):
    run: int  # the most frames that are shown between two forks
    marks_own: bool


def numbered(ranks: Iterable[int]) -> str:
    """Such as "rank 3" and "ranks 0-510"."""
    numbers = set(ranks)
    return f"{'rank' if len(numbers) == 1 else 'ranks'} {_shortened(units.format_ranges(numbers))}"


def folded(hosts: Iterable[str]) -> str:
    return _shortened(host_lists.fold(hosts))


def _shortened(listed: str) -> str:
    return listed if len(listed) <= _WIDTH else listed[:_WIDTH].rpartition(",")[0] + ",..."


def _doing(rank: RankView) -> str:
    if rank.activity is Activity.WAITING:
        return _IN_CALLS.get(rank.call, f"in {rank.call}")
    return "polling" if rank.polls and rank.activity is not Activity.STOPPED else _DOING[rank.activity]


def _places(ranks: Sequence[RankView]) -> dict[tuple[str, _Path], str]:
    """Ranks may come to one line by different ways, as through a helper. Then the line where those part is added."""
    own = {
        (where, frames): [frame.place for frame in reversed(frames) if frame.line and not frame.is_library]
        for where, frames in {(rank.where, rank.frames) for rank in ranks}
    }
    places = {}
    for (where, frames), lines in own.items():
        others = [theirs for (their_where, _), theirs in own.items() if their_where == where]
        parting = (
            line for depth, line in enumerate(lines) if any(theirs[depth : depth + 1] != [line] for theirs in others)
        )
        caller = next(parting, "") if len(own) <= _MOST_WAYS else ""
        places[where, frames] = f"{where}, from {caller}" if caller else where
    return places


def labels(frames: Sequence[Frame]) -> list[str]:
    """Return a line for each, the outermost first."""
    return [_label(frame, marks_own=any(other.is_library for other in frames)) for frame in frames]


def _label(frame: Frame, *, marks_own: bool) -> str:
    """Among a library's frames, the program's own are marked."""
    return _OWN_MARK + frame.label if marks_own and frame.line and not frame.is_library else frame.label


def sentence(ranks: Sequence[RankView]) -> str:
    """Such as "rank 511 is in Recv (io.py:88); the other 511 are in Barrier (main.py:40)"."""
    groups: dict[str, list[int]] = {}
    places = _places(ranks)
    for rank in ranks:
        doing, place = _doing(rank), places[rank.where, rank.frames]
        groups.setdefault(f"{doing} ({place})" if place else doing, []).append(rank.rank)
    ordered = sorted(groups.items(), key=lambda group: (len(group[1]), min(group[1])))
    parts = [f"{numbered(own)} {'is' if len(own) == 1 else 'are'} {doing}" for doing, own in ordered]
    if ordered and len(ordered[-1][1]) > 1:
        doing, most = ordered[-1]
        parts[-1] = f"{'the other' if len(ordered) > 1 else 'all'} {len(most)} are {doing}"
    if len(parts) > _GROUPS:
        between = sum(len(own) for _, own in ordered[_GROUPS - 1 : -1])
        parts[_GROUPS - 1 : -1] = [f"{between} more are elsewhere"]
    return "; ".join(parts)


def lines(ranks: Sequence[RankView]) -> list[str]:
    paths: dict[_Path, list[RankView]] = {}
    for rank in ranks:
        paths.setdefault(rank.frames or (Frame(f"no stack; {_DOING.get(rank.activity, rank.call)}"),), []).append(rank)
    for run in _RUNS:
        drawn = list(_branches(paths, 0, "", _Style(run, any(frame.is_library for path in paths for frame in path))))
        if len(drawn) <= _LINES:
            return drawn
    return [*drawn[: _LINES - 1], f"... and {len(drawn) - _LINES + 1} more lines"]


def _branches(paths: dict[_Path, list[RankView]], depth: int, indent: str, style: _Style) -> Iterator[str]:
    """The paths have their first `depth` frames in common. Only a fork is indented, so that deep stacks stay narrow."""
    forks: dict[_Path, dict[_Path, list[RankView]]] = {}
    for path, own in paths.items():
        forks.setdefault(path[depth : depth + 1], {})[path] = own
    members = {head: [rank for own in below.values() for rank in own] for head, below in forks.items()}
    heads = sorted(forks, key=lambda head: (len(members[head]), min(rank.rank for rank in members[head])))
    hidden = heads[_BRANCHES - 1 : -1]
    for head in heads:
        if hidden and head == hidden[0]:
            yield f"{indent}{len(hidden)} more paths, of {sum(len(members[path]) for path in hidden)} ranks"
        elif head not in hidden:
            own = members[head]
            yield f"{indent}{numbered(rank.rank for rank in own)} on {folded(rank.host for rank in own)}"
            if head:  # else these stacks end here
                yield from _trunk(forks[head], depth, indent + "  ", style)


def _trunk(paths: dict[_Path, list[RankView]], depth: int, indent: str, style: _Style) -> Iterator[str]:
    first, common = next(iter(paths)), []
    while depth < len(first) and all(path[depth : depth + 1] == first[depth : depth + 1] for path in paths):
        common.append(_label(first[depth], marks_own=style.marks_own))
        depth += 1
    if len(common) > style.run:
        own = [line for line in common[: -(style.run - 1)] if line.startswith(_OWN_MARK)]
        common = [*own[-1:], "...", *common[-(style.run - 1) :]]
    yield from (indent + line for line in common)
    if len(paths) > 1:
        yield from _branches(paths, depth, indent, style)
