"""Where a launch's ranks will run, from its launcher's rules."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mpilaunch.integrations import launchers
from mpilaunch.integrations.machine import is_this_host
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Profile
from mpilaunch.model.start import Core, Placed, Placement, Policy, Resources, Survey, Unit
from mpilaunch.plan import tuning

_DRAWN_ALONE = 4  # further nodes are folded into the first that has as many ranks
MOST_RANKS = 4096  # on one node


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
    return [each._replace(hosts=tuple(folded[key])) for key, each in placements.items()]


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
