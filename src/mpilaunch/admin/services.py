"""How a node's services are set up. Only `doctor` looks at these."""

from __future__ import annotations

import glob
import os
import pwd
import re
from contextlib import suppress

import psutil

from mpilaunch.integrations import schedulers
from mpilaunch.model.site import Services
from mpilaunch.system import linux, sockets

_LOGIND = ("/usr/lib/systemd/logind.conf", "/etc/systemd/logind.conf")
_GL_PLUGINS = ("/usr/lib*/hwloc/hwloc_gl.so", "/usr/lib/*/hwloc/hwloc_gl.so", "/usr/local/lib*/hwloc/hwloc_gl.so")
_FIRST_USER = 1000


def gather(uid: int) -> Services:
    ports = sorted({s.port for s in sockets.table() if s.state == sockets.LISTEN and s.port in sockets.X_PORTS})
    return Services(
        has_gl_plugin=any(map(glob.glob, _GL_PLUGINS)),
        x_listeners=tuple(f"port {port} is held by {sockets.listener(port) or 'an unknown process'}" for port in ports),
        exposed_daemons=_exposed_daemons(),
        removes_ipc=uid >= _FIRST_USER and _removes_ipc(uid),
    )


def _exposed_daemons() -> dict[str, str]:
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
