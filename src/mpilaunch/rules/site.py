"""Checks that only `doctor` makes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from mpilaunch.integrations import schedulers
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import Node
from mpilaunch.model.site import Services, Topology


def check(services: Services, node: Node, topology: Topology, environ: Mapping[str, str]) -> Iterator[Finding]:
    if topology.hangs:
        yield _hang(topology.culprit, services)
    elif services.x_listeners and services.has_gl_plugin and "-gl" in environ.get("HWLOC_COMPONENTS", ""):
        message = "without mpilaunch, MPI hangs here unless that is a real X server"
        yield finding("hwloc-gl", Severity.INFO, message, *services.x_listeners, fix="export HWLOC_COMPONENTS=-gl")
    for name, daemon in services.exposed_daemons.items() if services.has_gl_plugin else ():
        scheduler = schedulers.get(name)
        message = f"with PMIx, {scheduler.node_daemon}'s steps hang while anyone listens on ports 6000-6009"
        evidence = (f"{daemon} lacks HWLOC_COMPONENTS=-gl", *services.x_listeners)
        fix = f"add HWLOC_COMPONENTS=-gl to {scheduler.node_daemon_settings}, and restart {scheduler.node_daemon}"
        yield finding("hwloc-gl", Severity.WARNING, message, *evidence, fix=fix)
    if services.removes_ipc:
        yield finding("remove-ipc", Severity.INFO, "your last logout will remove your running jobs' shared memory")
    if node.cma_denied:
        message = f"{node.cma_denied} forbids single-copy transfers; mpilaunch turns them off"
        yield finding("cma-denied", Severity.INFO, message)


def _hang(component: str, services: Services) -> Finding:
    if not component:
        return finding("startup-hang", Severity.ERROR, "hwloc hangs, whichever component is left out")
    message = f"hwloc hangs in its {component} component"
    fix = f"add {component} to hwloc.exclude: --set hwloc.exclude={','.join(dict.fromkeys(['gl', component]))}"
    if component == "gl":
        return finding("hwloc-gl", Severity.ERROR, message, *services.x_listeners, fix=fix)
    return finding("startup-hang", Severity.ERROR, message, fix=fix)
