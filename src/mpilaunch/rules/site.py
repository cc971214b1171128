"""Checks that only `doctor` makes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from mpilaunch.admin.services import Site
from mpilaunch.inspection.node import Node
from mpilaunch.inspection.topology import Topology
from mpilaunch.model.finding import Finding, finding


def check(site: Site, node: Node, topology: Topology, environ: Mapping[str, str]) -> Iterator[Finding]:
    if topology.hangs:
        name = topology.culprit
        message = f"hwloc hangs in its {name} component" if name else "hwloc hangs, whichever component is left out"
        fix = (
            f"add {name} to hwloc.exclude: --set hwloc.exclude={','.join(dict.fromkeys(['gl', name]))}" if name else ""
        )
        evidence = site.x_listeners if name == "gl" else ()
        yield finding("hwloc-gl" if name == "gl" else "startup-hang", "error", message, *evidence, fix=fix)
    elif site.x_listeners and site.has_gl_plugin and "-gl" in environ.get("HWLOC_COMPONENTS", ""):
        message = "without mpilaunch, MPI hangs here unless that is a real X server"
        yield finding("hwloc-gl", "info", message, *site.x_listeners, fix="export HWLOC_COMPONENTS=-gl")
    if site.exposed_slurmd and site.has_gl_plugin:
        message = "with --mpi=pmix, Slurm's steps hang while anyone listens on ports 6000-6009"
        evidence = (f"{site.exposed_slurmd} lacks HWLOC_COMPONENTS=-gl", *site.x_listeners)
        fix = "add HWLOC_COMPONENTS=-gl to /etc/default/slurmd or /etc/sysconfig/slurmd, and restart slurmd"
        yield finding("hwloc-gl", "warning", message, *evidence, fix=fix)
    if site.removes_ipc:
        yield finding("remove-ipc", "info", "your last logout will remove your running jobs' shared memory")
    if node.cma_denied:
        yield finding(
            "cma-denied", "info", f"{node.cma_denied} forbids single-copy transfers; mpilaunch turns them off"
        )
