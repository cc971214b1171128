"""How a node's services and disks are set up, and what is wrong with that."""

from __future__ import annotations

import glob
import os
import pwd
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import psutil

from mpilaunch import units
from mpilaunch.integrations import schedulers
from mpilaunch.model.enums import ItemKind, Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import SHM, Node
from mpilaunch.model.outcome import Item
from mpilaunch.model.site import Services, Space, Topology
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import linux, sockets

_EXAMPLES = 5
_LOGIND = ("/usr/lib/systemd/logind.conf", "/etc/systemd/logind.conf")
_GL_PLUGINS = ("/usr/lib*/hwloc/hwloc_gl.so", "/usr/lib/*/hwloc/hwloc_gl.so", "/usr/local/lib*/hwloc/hwloc_gl.so")
_FIRST_USER = 1000


def check(services: Services, node: Node, topology: Topology, environ: Mapping[str, str]) -> Iterator[Finding]:
    if topology.hangs:
        yield _hang(topology.culprit, services)
    elif services.x_listeners and services.has_gl_plugin and "-gl" in environ.get("HWLOC_COMPONENTS", ""):
        message = "without mpilaunch, MPI hangs here unless that is a real X server"
        yield finding("hwloc-gl", Severity.INFO, message, *services.x_listeners, fix="export HWLOC_COMPONENTS=-gl")
    if services.has_gl_plugin:
        yield from _exposed_daemons(services)
    yield from services.skipped_epilogs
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
    for space in spaces:
        evidence = f"{units.format_size(space.free)} of {units.format_size(space.size)} are free"
        if space.is_read_only and is_root:
            message, evidence = f"{space.path} is read-only", ""
        elif space.lacks_inodes and not space.is_read_only:
            message, evidence = f"{space.path} is full", "it has no free inode"
        elif space.free < min(space.wanted, space.size / 10) and not space.is_read_only:
            message = f"{space.path} is full"
        else:
            continue
        rule = "shm-too-small" if space.path == SHM else "tmpdir-unusable"
        fix = f"run `mpilaunch clean{' --all-users' if is_root else ''}`, then see what else is in {space.path}"
        fix = "mount it for writing" if space.is_read_only else fix
        yield finding(rule, Severity.ERROR if space.is_needed else Severity.WARNING, message, evidence, fix=fix)


def everyones_leftovers(dead: Sequence[Item], users: Mapping[int, str]) -> Iterator[Finding]:
    # Plain `clean` spares young files, which are counted here; 0 would take failed jobs' TMPDIRs too.
    fix = "run `mpilaunch clean --all-users --older-than 1s`"
    orphans = [item for item in dead if item.kind is ItemKind.PROCESS]
    if orphans:
        evidence = (f"{users[item.uid]}'s {item.name} (pid {item.pid}): {item.reason}" for item in orphans[:_EXAMPLES])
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


def gather_services(uid: int) -> Services:
    ports = sorted({s.port for s in sockets.table() if s.state == sockets.LISTEN and s.port in sockets.X_PORTS})
    machine = LocalMachine({})
    return Services(
        has_gl_plugin=any(map(glob.glob, _GL_PLUGINS)),
        x_listeners=tuple(f"port {port} is held by {sockets.listener(port) or 'an unknown process'}" for port in ports),
        exposed_daemons=_daemons_with_gl(),
        removes_ipc=uid >= _FIRST_USER and _removes_ipc(uid),
        skipped_epilogs=tuple(filter(None, (scheduler.skipped_epilog(machine) for scheduler in schedulers.ALL))),
    )


def _daemons_with_gl() -> dict[str, str]:
    names = {scheduler.node_daemon: scheduler.name for scheduler in schedulers.ALL if scheduler.node_daemon}
    found = {}
    for process in psutil.process_iter(["name"]):
        if process.info["name"] in names:
            with suppress(psutil.Error):  # only root can read its environment
                if _loads_gl(process.environ()):
                    found[names[process.info["name"]]] = f"{process.info['name']} (pid {process.pid})"
    return found


def _loads_gl(environ: dict[str, str]) -> bool:
    is_excluded = "-gl" in environ.get("HWLOC_COMPONENTS", "").split(",")
    return bool(environ) and not is_excluded and "hwloc_gl" not in environ.get("HWLOC_PLUGINS_BLACKLIST", "")


def _removes_ipc(uid: int) -> bool:
    if not os.path.isdir("/run/systemd/seats"):
        return False
    with suppress(KeyError):
        if os.path.exists(f"/var/lib/systemd/linger/{pwd.getpwuid(uid).pw_name}"):
            return False
    added = sorted((path for main in _LOGIND for path in glob.glob(f"{main}.d/*.conf")), key=os.path.basename)
    text = b"\n".join(map(linux.read, [*_LOGIND, *added]))
    # The shipped file shows the built-in default in a comment, and Red Hat's differs.
    values = re.findall(rb"^\s*RemoveIPC\s*=\s*(\w+)", text, re.M) or re.findall(rb"^#RemoveIPC=(\w+)", text, re.M)
    return not values or values[-1].lower() in (b"yes", b"true", b"on", b"1")
