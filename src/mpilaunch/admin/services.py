"""How a node's services are set up. Only `doctor` looks at these."""

from __future__ import annotations

import glob
import os
import pwd
import re
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.diagnose import waits
from mpilaunch.system import linux, processes, sockets

_LOGIND = ("/usr/lib/systemd/logind.conf", "/etc/systemd/logind.conf")
_GL_PLUGINS = ("/usr/lib*/hwloc/hwloc_gl.so", "/usr/lib/*/hwloc/hwloc_gl.so", "/usr/local/lib*/hwloc/hwloc_gl.so")
_FIRST_USER = 1000


class Site(NamedTuple):
    has_gl_plugin: bool = False
    x_listeners: tuple[str, ...] = ()
    exposed_slurmd: str = ""  # a slurmd whose environment leaves hwloc's gl component on
    removes_ipc: bool = False


def gather(uid: int) -> Site:
    ports = sorted({s.port for s in sockets.table() if s.state == sockets.LISTEN and s.port in sockets.X_PORTS})
    return Site(
        has_gl_plugin=any(map(glob.glob, _GL_PLUGINS)),
        x_listeners=tuple(f"port {port} is held by {waits.listener(port) or 'an unknown process'}" for port in ports),
        exposed_slurmd=_exposed_slurmd(),
        removes_ipc=uid >= _FIRST_USER and _removes_ipc(uid),
    )


def _exposed_slurmd() -> str:
    for process in processes.table().values():
        environ = processes.environ(process.pid) if process.name == "slurmd" else {}  # only root can read it
        excluded = "-gl" in environ.get("HWLOC_COMPONENTS", "").split(",")
        if environ and not excluded and "hwloc_gl" not in environ.get("HWLOC_PLUGINS_BLACKLIST", ""):
            return process.label
    return ""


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
