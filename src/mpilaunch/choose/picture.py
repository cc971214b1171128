"""A picture of a node's ranks over its cores, NUMA nodes and GPUs.

    n1: 3 ranks, each bound to a core
      NUMA 0   CPU    0    1
               rank [0,2!][ 1 ]

Ranks that are bound alike share one box, which spans their cores. A box with `!` has more ranks than cores.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

from mpilaunch import units
from mpilaunch.model.start import Core, Placed, Placement
from mpilaunch.text import plural, shortened

_COLUMNS = 80  # for the cores of one row
_NARROWEST, _WIDEST = 5, 16  # of one core
_MOST_REMARKS = 4
_Boxes = dict[frozenset[int], list[Placed]]  # the ranks that may use each set of CPUs


def lines(placements: Iterable[Placement]) -> list[str]:
    return [line for placement in placements for line in _node(placement)]


def document(placement: Placement) -> dict[str, object]:
    ranks = [
        {"rank": placed.rank, "cpus": units.format_ranges(placed.cpus), "gpu": placed.gpu or None}
        for placed in placement.ranks
    ]
    return {"hosts": placement.hosts, "ranks": ranks, "remark": placement.remark}


def _node(placement: Placement) -> Iterator[str]:
    (host, *alike), cores = placement.hosts, placement.resources.cores
    others = f" (as many on each of {shortened(','.join(alike), 40)})" if alike else ""
    count = plural(len(placement.ranks), "rank") if placement.ranks else "no ranks"
    yield f"{host}: {count}{others}, {placement.remark}"
    boxes: _Boxes = {}
    for placed in placement.ranks:
        boxes.setdefault(placed.cpus, []).append(placed)
    crowded = {cpus: text for cpus in boxes if (text := _crowding(cpus, boxes, cores))}
    labels = {cpus: _label(ranks) + ("!" if cpus in crowded else "") for cpus, ranks in boxes.items()}
    needed = [math.ceil((len(label) + 2) / max(1, _count(cpus, cores))) for cpus, label in labels.items()]
    width = min(max([_NARROWEST, *needed]), _WIDEST)
    undrawn = list(placement.resources.gpus)
    for numa, members in groupby(cores, key=lambda core: core.numa):
        own, step = list(members), _COLUMNS // width
        for at in range(0, len(own), step):
            yield from _rows("" if at else f"NUMA {numa}", own[at : at + step], labels, width)
        near = [gpu for gpu in undrawn if any(gpu.near & core.cpus for core in own)]
        undrawn = [gpu for gpu in undrawn if gpu not in near]
        yield from _gpus([gpu.name for gpu in near], placement.ranks)
    yield from _gpus([gpu.name for gpu in undrawn], placement.ranks)
    yield from list(dict.fromkeys(crowded.values()))[:_MOST_REMARKS]


def _label(ranks: Sequence[Placed]) -> str:
    by_job = groupby(sorted(ranks, key=lambda placed: placed.job), key=lambda placed: placed.job)
    return "+".join(job + units.format_ranges(placed.rank for placed in own) for job, own in by_job)


def _count(cpus: frozenset[int], cores: Sequence[Core]) -> int:
    return sum(bool(core.cpus & cpus) for core in cores)


def _crowding(cpus: frozenset[int], boxes: _Boxes, cores: Sequence[Core]) -> str:
    """Two ranks on the two threads of one core share that core too."""
    touched = [core.cpus for core in cores if core.cpus & cpus]
    whole = frozenset[int]().union(*touched)
    inside = [rank for other, ranks in boxes.items() if other <= whole for rank in ranks]
    if len(inside) <= len(touched):
        return ""
    return f"  ! ranks {shortened(_label(inside), 40)} share {plural(len(touched), 'core')}"


def _rows(title: str, cores: Sequence[Core], labels: dict[frozenset[int], str], width: int) -> Iterator[str]:
    yield f"  {title:8} CPU  " + "".join(f"{min(core.cpus):^{width}}" for core in cores).rstrip()
    if not labels:
        return
    layers = [[" " * width] * len(cores)]
    for cpus, label in labels.items():
        used = [bool(core.cpus & cpus) for core in cores]
        for is_used, run in groupby(range(len(cores)), key=used.__getitem__):
            if is_used:
                _draw(layers, list(run), label, width)
    for layer in layers:
        yield f"  {'':8} rank {''.join(layer)}".rstrip()


def _draw(layers: list[list[str]], columns: Sequence[int], label: str, width: int) -> None:
    """Into the first layer in which those columns are free."""
    layer = next((layer for layer in layers if all(layer[at].isspace() for at in columns)), None)
    if layer is None:
        layer = [" " * width] * len(layers[0])
        layers.append(layer)
    room = width * len(columns) - 2
    text = label if len(label) <= room else f"{label[: room - 2]}.{label[-1] if label.endswith('!') else '.'}"
    for at in columns:
        layer[at] = ""
    layer[columns[0]] = f"[{text:^{room}}]"


def _gpus(names: Sequence[str], ranks: Sequence[Placed]) -> Iterator[str]:
    cells = []
    for name in names:
        users = [placed for placed in ranks if placed.gpu == name]
        cells.append(f"{name} [{_label(users) or ' '}{'!' if len(users) > 1 else ''}]")
    if cells:
        yield f"  {'':8} GPU  {'  '.join(cells)}"
