"""Where a launch's ranks will run, from its launcher's rules, and the picture of that.

    n1: 3 ranks, each bound to a core
      NUMA 0   CPU    0    1
               rank [0,2!][ 1 ]

Ranks that are bound alike share one box, which spans their cores. A box with `!` has more ranks than cores.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from mpilaunch import units
from mpilaunch.integrations import launchers
from mpilaunch.integrations.machine import is_this_host
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Profile
from mpilaunch.model.start import Core, Placed, Placement, Policy, Resources, Survey, Unit
from mpilaunch.plan import tuning
from mpilaunch.text import plural, shortened

_DRAWN_ALONE = 4  # further nodes are folded into the first that has as many ranks
MOST_RANKS = 4096  # on one node
_COLUMNS = 80  # for the cores of one row
_NARROWEST, _WIDEST = 5, 16  # of one core
_MOST_REMARKS = 4
_Boxes = dict[frozenset[int], list[Placed]]  # the ranks that may use each set of CPUs


def of_launch(counts: Mapping[str, int], survey: Survey, facts: Facts, profile: Profile) -> list[Placement]:
    policy = launchers.get(facts.command.launcher).binding(facts, facts.environ)
    placements: dict[object, Placement] = {}
    folded: dict[object, list[str]] = {}
    first = 0
    for host, count in counts.items():
        key = host if len(counts) <= _DRAWN_ALONE else count
        if key not in placements and count <= MOST_RANKS:
            resources, remark = _resources(host, survey)
            ranks = on_node(range(first, first + count), resources, policy, facts, profile)
            placements[key] = Placement((), resources, ranks, "; ".join(filter(None, (describe(policy), remark))))
        folded.setdefault(key, []).append(host)
        first += count
    return [placement._replace(hosts=tuple(folded[key])) for key, placement in placements.items()]


def describe(policy: Policy) -> str:
    if policy.unknown:
        return f"{policy.unknown} decides the binding, which is not shown"
    if policy.bound_to is Unit.NONE:
        return "not bound"
    names = {Unit.THREAD: "hardware thread", Unit.NUMA: "NUMA node"}
    return f"each bound to a {names.get(policy.bound_to, policy.bound_to)}"


def _resources(host: str, survey: Survey) -> tuple[Resources, str]:
    if is_this_host(host, survey.hostname):
        return survey.here, ""
    if host in survey.elsewhere:
        return survey.elsewhere[host], ""
    for slots in survey.allocation:
        if slots.host == host:
            cores = tuple(Core(frozenset([cpu])) for cpu in range(slots.cpus))
            return Resources(cores), "only its number of CPUs is known"
    return survey.here, f"drawn like {survey.hostname}"


def on_node(ranks: range, resources: Resources, policy: Policy, facts: Facts, profile: Profile) -> tuple[Placed, ...]:
    places = _units(resources.cores, policy.spread_over)
    bindings = _units(resources.cores, Unit.NONE if policy.unknown else policy.bound_to)
    placed: list[Placed] = []
    for local_rank, rank in enumerate(ranks):
        # A launcher deals the ranks out in turn. Within its place, each takes the next free binding.
        turn, at = divmod(local_rank, len(places))
        inside = [binding for binding in bindings if binding & places[at]]
        cpus = inside[turn % len(inside)]
        placed.append(Placed(rank, cpus, _gpu(local_rank, cpus, placed, resources, facts, profile)))
    return tuple(placed)


def _units(cores: Sequence[Core], unit: Unit) -> list[frozenset[int]]:
    if unit is Unit.THREAD:
        return [frozenset([cpu]) for core in cores for cpu in sorted(core.cpus)]
    grouped: dict[int, frozenset[int]] = {}
    for at, core in enumerate(cores):
        key = {Unit.CORE: at, Unit.NUMA: core.numa, Unit.PACKAGE: core.package}.get(unit, 0)
        grouped[key] = grouped.get(key, frozenset()) | core.cpus
    return list(grouped.values())


def _gpu(
    local_rank: int,
    cpus: frozenset[int],
    earlier: Sequence[Placed],
    resources: Resources,
    facts: Facts,
    profile: Profile,
) -> str:
    """Empty where the program chooses for itself."""
    if not resources.gpus:
        return ""
    if profile["gpus.one_per_rank"] and launchers.get(facts.command.launcher).starts_mpi:
        return tuning.choose_gpu(resources.gpus, cpus, local_rank, [placed.gpu for placed in earlier])
    takes_local_rank = any(program.framework for program in facts.programs)
    return resources.gpus[local_rank % len(resources.gpus)].name if takes_local_rank else ""


def picture(placements: Iterable[Placement]) -> list[str]:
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
