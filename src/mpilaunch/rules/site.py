"""Checks that only `doctor` makes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from mpilaunch import units
from mpilaunch.integrations import schedulers
from mpilaunch.model.enums import ItemKind, Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import SHM, Node
from mpilaunch.model.outcome import Item
from mpilaunch.model.site import Services, Space, Topology

_EXAMPLES = 5


def check(services: Services, node: Node, topology: Topology, environ: Mapping[str, str]) -> Iterator[Finding]:
    if topology.hangs:
        yield _hang(topology.culprit, services)
    elif services.x_listeners and services.has_gl_plugin and "-gl" in environ.get("HWLOC_COMPONENTS", ""):
        message = "without mpilaunch, MPI hangs here unless that is a real X server"
        yield finding("hwloc-gl", Severity.INFO, message, *services.x_listeners, fix="export HWLOC_COMPONENTS=-gl")
    if services.has_gl_plugin:
        yield from _exposed_daemons(services)
    if services.removes_ipc:
        yield finding("remove-ipc", Severity.INFO, "your last logout will remove your running jobs' shared memory")
    if node.cma_denied:
        message = f"{node.cma_denied} forbids single-copy transfers; mpilaunch turns them off"
        yield finding("cma-denied", Severity.INFO, message)


def _exposed_daemons(services: Services) -> Iterator[Finding]:
    for name, daemon in services.exposed_daemons.items():
        scheduler = schedulers.get(name)
        message = f"with PMIx, {scheduler.node_daemon}'s steps hang while anyone listens on ports 6000-6009"
        evidence = (f"{daemon} lacks HWLOC_COMPONENTS=-gl", *services.x_listeners)
        fix = f"add HWLOC_COMPONENTS=-gl to {scheduler.node_daemon_settings}, and restart {scheduler.node_daemon}"
        yield finding("hwloc-gl", Severity.WARNING, message, *evidence, fix=fix)


def _hang(component: str, services: Services) -> Finding:
    if not component:
        return finding("startup-hang", Severity.ERROR, "hwloc hangs, whichever component is left out")
    message = f"hwloc hangs in its {component} component"
    fix = f"add {component} to hwloc.exclude: --set hwloc.exclude={','.join(dict.fromkeys(['gl', component]))}"
    if component == "gl":
        return finding("hwloc-gl", Severity.ERROR, message, *services.x_listeners, fix=fix)
    return finding("startup-hang", Severity.ERROR, message, fix=fix)


def full_disks(spaces: Sequence[Space], *, is_root: bool) -> Iterator[Finding]:
    """One that is only small is not full. A user may be in a container that is read-only on purpose."""
    for each in spaces:
        evidence = f"{units.format_size(each.free)} of {units.format_size(each.size)} are free"
        if each.is_read_only and is_root:
            message, evidence = f"{each.path} is read-only", ""
        elif each.lacks_inodes and not each.is_read_only:
            message, evidence = f"{each.path} is full", "it has no free inode"
        elif each.free < min(each.wanted, each.size / 10) and not each.is_read_only:
            message = f"{each.path} is full"
        else:
            continue
        rule = "shm-too-small" if each.path == SHM else "tmpdir-unusable"
        fix = f"run `mpilaunch clean{' --all-users' if is_root else ''}`, then see what else is in {each.path}"
        fix = "mount it for writing" if each.is_read_only else fix
        yield finding(rule, Severity.ERROR if each.is_needed else Severity.WARNING, message, evidence, fix=fix)


def everyones_leftovers(dead: Sequence[Item], users: Mapping[int, str]) -> Iterator[Finding]:
    # Plain `clean` spares young files, which are counted here; 0 would take failed jobs' TMPDIRs too.
    fix = "run `mpilaunch clean --all-users --older-than 1s`"
    orphans = [item for item in dead if item.kind is ItemKind.PROCESS]
    if orphans:
        evidence = (f"{users[each.uid]}'s {each.name} (pid {each.pid}): {each.reason}" for each in orphans[:_EXAMPLES])
        yield finding(
            "orphan-processes", Severity.WARNING, "processes of dead jobs are still running", *evidence, fix=fix
        )
    sizes: Counter[str] = Counter()
    for item in dead:
        sizes[users[item.uid]] += item.bytes
    if any(sizes.values()):
        message = f"dead jobs' files take up {units.format_size(sum(sizes.values()))}"
        evidence = (f"{user}: {units.format_size(size)}" for user, size in sizes.most_common(_EXAMPLES) if size)
        yield finding("shm-leftovers", Severity.WARNING, message, *evidence, fix=fix)
