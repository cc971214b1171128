"""The scheduler's daemon on this node, which shows where the scheduler's commands and configuration are.

A timer, a root hook and a shell under sudo may have neither the site's PATH nor the variable that names the file.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from mpilaunch.integrations import schedulers
from mpilaunch.system import linux, processes

_SCHEDULER = schedulers.get(schedulers.WITH_HOOKS)


def _roots(name: str) -> list[processes.Process]:
    """Any user can give a process that name, so only root's count."""
    named = [process for process in processes.table().values() if process.name == name]
    return [process for process in named if processes.identity(process.pid)[0] == 0]


def pids() -> list[int]:
    return [process.pid for process in _roots(_SCHEDULER.node_daemon)]


def older_parents() -> list[str]:
    """The command lines of the tasks' parents that began before the daemon, which restarts to read its file again."""
    since = max((process.start for process in _roots(_SCHEDULER.node_daemon)), default=math.inf)
    return [
        " ".join(processes.argv(process.pid)) for process in _roots(_SCHEDULER.task_parent) if process.start < since
    ]


def with_commands(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment, completed so that the scheduler's commands are found and work."""
    daemons = pids()
    prefixes = [path.partition("/sbin/") for pid in daemons if (path := linux.read_link(f"/proc/{pid}/exe"))]
    beside = [f"{prefix}/bin" for prefix, found, _ in prefixes if found]
    path = ":".join(filter(None, [*beside, environ.get("PATH"), "/usr/local/bin", "/usr/bin", "/bin"]))
    configuration = max(_configurations(daemons), default="")
    named = {_SCHEDULER.configuration_variable: configuration} if configuration else {}
    return {**named, **environ, "PATH": path}


def for_own_cluster(environ: Mapping[str, str]) -> dict[str, str] | None:
    """The same for asking the cluster that runs jobs here, whichever the caller has chosen. None if several do."""
    configurations = _configurations(pids())
    if len(configurations) > 1:
        return None
    own = _SCHEDULER.client_environment(environ)
    if configurations:
        own.pop(_SCHEDULER.configuration_variable, None)
    return with_commands(own)


def _configurations(daemons: list[int]) -> set[str]:
    return {_SCHEDULER.configuration_of_daemon(processes.argv(pid), processes.environ(pid)) for pid in daemons}
