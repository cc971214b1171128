"""Fitting a job to its node: hwloc's components, limits, threads, GPUs, and fabrics that are not there."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from resource import RLIM_INFINITY

from mpilaunch.integrations import frameworks, gpus, launchers, mpi, schedulers
from mpilaunch.model.catalogue import RULES
from mpilaunch.model.enums import Hint, Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.machine import Cpus, Gpu, Node
from mpilaunch.model.plan import Draft, Limit
from mpilaunch.model.request import Profile
from mpilaunch.text import whole_number

HWLOC_COMPONENTS = "HWLOC_COMPONENTS"
_BLACKLIST = "HWLOC_PLUGINS_BLACKLIST"
# hwloc 2 ignores these once HWLOC_COMPONENTS is set, unless it names their component. In hwloc's own order.
TOPOLOGY_SOURCES = {
    "HWLOC_FSROOT": [],
    "HWLOC_CPUID_PATH": ["x86", "stop"],
    "HWLOC_SYNTHETIC": ["synthetic"],
    "HWLOC_XMLFILE": ["xml"],
}
# Programs that close every possible descriptor stall for minutes under a limit near 2**30.
_MAXIMA = {"nofile": 2**20}
THREADS_ENDING = "_NUM_THREADS"
_THREADS = "OMP_NUM_THREADS"
# libfabric, PSM and UCX also work without a fabric, for those who ask.
_TRANSPORT_VARIABLES = ("FI_", "PSM", "UCX_")


def merge_components(environ: Mapping[str, str], excluded: list[str]) -> str:
    if HWLOC_COMPONENTS in environ:
        items = [item for item in environ[HWLOC_COMPONENTS].split(",") if item]
    else:
        items = next((components for name, components in TOPOLOGY_SOURCES.items() if environ.get(name)), [])
    added = [f"-{name}" for name in dict.fromkeys(excluded) if name not in items and f"-{name}" not in items]
    at = items.index("stop") if "stop" in items else len(items)
    return ",".join(items[:at] + added + items[at:])


def exclude_components(plan: Draft, facts: Facts, profile: Profile) -> None:
    excluded = profile["hwloc.exclude"]
    if not excluded:
        return
    origin = profile.origin("hwloc.exclude")
    reason = "gl hangs on any listener on ports 6000-6009" if excluded == ["gl"] else "the profile excludes them"
    if not plan.must_stay_unset(HWLOC_COMPONENTS):
        plan.set(HWLOC_COMPONENTS, merge_components(plan.environ, excluded), reason, origin, local=True)
    elif not plan.must_stay_unset(_BLACKLIST):
        # A blacklist switches no topology off, though it affects only components that are built as plugins.
        plugins = [*plan.environ.get(_BLACKLIST, "").split(","), *(f"hwloc_{name}" for name in excluded)]
        plan.set(_BLACKLIST, ",".join(dict.fromkeys(filter(None, plugins))), reason, origin, local=True)


def _size(limit: int) -> float:
    return float("inf") if limit == RLIM_INFINITY else limit


def lift_limits(plan: Draft, facts: Facts, profile: Profile) -> None:
    for name, (soft, hard) in facts.host.limits.items():
        asked = profile[f"limits.{name}"]
        if asked is None:
            continue
        value = min(_MAXIMA.get(name, hard) if asked == "max" else min(asked, 2**63 - 1), hard, key=_size)
        if _size(value) > _size(soft):
            plan.limits.append(Limit(name, value, soft, "the profile raises it", profile.origin(f"limits.{name}")))
        if asked != "max" and asked > _size(hard) and f"{name}-low" in RULES:
            message = f"the profile asks for a {name} limit of {asked}, but the hard limit is {hard}"
            plan.findings.append(finding(f"{name}-low", Severity.INFO, message))


def decide_threads(plan: Draft, facts: Facts, cpus: Cpus, profile: Profile) -> None:
    ranks, launcher = facts.local_size, launchers.get(facts.command.launcher)
    # A training launcher has a default of its own.
    is_plain = launcher.is_mpirun if facts.command.launcher else launchers.of(facts).starts_mpi
    if not (ranks and cpus.own and is_plain and facts.stays_here) or launcher.places_ranks(plan, facts):
        return
    schedulers_own = schedulers.get(facts.allocation.scheduler).own_threads(facts.variables(plan.environ))
    if launcher.binds_to_one_core(ranks):
        _unbind_threaded_ranks(plan, facts, cpus, ranks, profile, is_chosen=not schedulers_own)
        if not (schedulers_own and profile["threads.share"]):
            return
    counts = [name for name in plan.environ if THREADS_ENDING in name and not (schedulers_own and name == _THREADS)]
    is_chosen = Hint.SETS_THREADS in facts.hints or bool(counts)
    most = schedulers_own or len(cpus.own)
    # A script may start other ranks, or send the value elsewhere.
    is_opaque = facts.position is Position.SINGLETON and (facts.may_spread or not facts.is_visible)
    threads = share_of_threads(cpus, ranks, is_rank=facts.is_rank)
    may_choose = facts.has_unread_calls or _THREADS in plan.left_alone
    if is_chosen or may_choose or is_opaque or facts.may_submit or threads >= most:
        return
    quota = f" and a quota of {cpus.quota:g}" if cpus.quota else ""
    reason = f"{ranks} {'rank has' if ranks == 1 else 'ranks share'} {cpus.pool} CPUs{quota}"
    if profile["threads.share"]:
        plan.set(_THREADS, str(threads), reason, profile.origin("threads.share"), local=True)
    else:
        message, fix = f"each rank may start {most} threads", f"set {_THREADS}={threads}"
        plan.findings.append(finding("thread-oversubscription", Severity.INFO, message, reason, fix=fix))


def _unbind_threaded_ranks(
    plan: Draft, facts: Facts, cpus: Cpus, ranks: int, profile: Profile, *, is_chosen: bool
) -> None:
    asked = whole_number(facts.variables(plan.environ).get(_THREADS, "").partition(",")[0]) or 1
    if asked <= 1 or len(cpus.own) <= ranks:
        return
    launcher = launchers.of(facts)
    if profile["threads.share"] and not facts.may_submit:
        launcher.unbind(plan, facts, f"{asked} threads need more than one core", profile.origin("threads.share"))
    else:
        message = f"{launcher.title} will bind each rank's {asked} threads to one core"
        severity = Severity.WARNING if is_chosen else Severity.INFO
        plan.findings.append(finding("bound-to-one-core", severity, message, f"{_THREADS}={asked}"))


def share_of_threads(cpus: Cpus, ranks: int, *, is_rank: bool) -> int:
    """A bound rank shares its CPUs only with its part of the others."""
    sharers = math.ceil(ranks * len(cpus.own) / cpus.pool) if is_rank else ranks
    threads = len(cpus.own) // sharers
    return max(1, min(threads, int(cpus.quota / ranks)) if cpus.quota else threads)


def choose_gpu(visible: Sequence[Gpu], own: frozenset[int], local_rank: int, taken: Sequence[str]) -> str:
    """An unused GPU comes before a near one; among equals, the one with the rank's own number."""

    def cost(index: int) -> tuple[int, int, int]:
        gpu = visible[index]
        return taken.count(gpu.name), not gpu.near & own, (index - local_rank) % len(visible)

    return visible[min(range(len(visible)), key=cost)].name


def assign_gpu(plan: Draft, facts: Facts, node: Node, profile: Profile) -> None:
    """A rank's GPU becomes the device that its program will ask for: number 0, or that of its local rank."""
    visible, origin = list(node.gpus or ()), profile.origin("gpus.one_per_rank")
    own = next(gpu for gpu in visible if gpu.name == facts.gpu)
    is_indexed = Hint.GPU_BY_LOCAL_RANK in facts.hints or any(
        frameworks.get(name).asks_for_local_device for name in profile["frameworks.env"]
    )
    if is_indexed and len(visible) > 1:
        index = (facts.rank.info.local_rank or 0) % len(visible)
        shown = [gpu for gpu in visible if gpu != own]
        shown.insert(index, own)
        reason = f"makes the nearest free GPU device {index}"
    else:
        shown, reason = [own], "the nearest free GPU"
        for framework in frameworks.ALL:
            for name, value in framework.one_device_variables.items():
                plan.default(name, value, "its one GPU is device 0", origin, local=True)
    for name, value in gpus.of_variable(node.gpu_variable).showing(shown, plan.environ).items():
        plan.set(name, value, reason, origin, local=True)


def skip_fabrics(plan: Draft, facts: Facts, node: Node, profile: Profile) -> None:
    """Spare MPI its preparations for them, which take most of its start.

    A cluster job that falls back to TCP is far worse than a slow start, so any doubt leaves all as it is.
    """
    libraries = {program.library for program in facts.programs}
    library = libraries.pop() if len(libraries) == 1 else None
    if not (library and profile["mpi.skip_absent"] and facts.uses_mpi):
        return
    if node.hardware or facts.stalled or not _is_confined(facts, node) or _has_chosen(plan, facts):
        return
    reason = "this node has no fabric to prepare for"
    mpi.get(library.vendor).skip_fabrics(plan, facts, library, reason, profile.origin("mpi.skip_absent"))


def _is_confined(facts: Facts, node: Node) -> bool:
    """A rank cannot tell which hosts its launcher has."""
    is_plain = launchers.of(facts).is_mpirun or not facts.command.launcher
    may_leave = facts.may_spread or facts.may_submit or node.can_submit or facts.allocation.id
    return is_plain and facts.stays_here and not facts.is_rank and not may_leave


def _has_chosen(plan: Draft, facts: Facts) -> bool:
    return (
        Hint.SETS_TRANSPORTS in facts.hints
        or facts.has_unread_calls
        or any(name.startswith(_TRANSPORT_VARIABLES) for name in facts.variables(plan.environ))
        or any(library.has_chosen_transports(plan, facts) for library in mpi.ALL)
    )


def apply_remedies(plan: Draft, facts: Facts, node: Node, profile: Profile) -> None:
    decide_threads(plan, facts, node.cpus, profile)
    skip_fabrics(plan, facts, node, profile)
    if facts.gpu:
        assign_gpu(plan, facts, node, profile)
    for library in facts.libraries:
        if mpi.get(library.vendor).needs_home:
            plan.default("HOME", node.home, f"{library.vendor} cannot start without it", "no-home", local=True)
    if node.cma_denied and facts.stays_here and not (facts.may_submit or facts.may_spread):
        for vendor in mpi.ALL:
            vendor.disable_single_copy(plan, facts, f"{node.cma_denied} forbids reading another rank's memory")
