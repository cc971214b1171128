"""Which step fails when a launcher cannot start its daemon on a node: the name, the login, the daemon, or the way back.

Each node gets one ssh login. The way back cannot be tried without opening a port, so it is what is left
when a node passes the other steps and still does not report.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping
from typing import NamedTuple

from mpilaunch.integrations.launchers.base import Logins
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.system import commands, deadline, files
from mpilaunch.text import shortened
from mpilaunch.watch import stack_tree

_SECONDS = 8
_FAN_OUT = 64
_MOST_HOSTS = 256
_TAG = "mpilaunch-step"
# One line, and no single quote, so that it passes through any login shell.
_SCRIPT = (
    f'echo {_TAG} login yes; test -x "$1" && echo {_TAG} installed yes; '
    f'echo {_TAG} found $(command -v "$2"); '
    f'echo {_TAG} lacks $(ldd "$1" 2>/dev/null | grep "not found"); '
    f'command -v getent >/dev/null && echo {_TAG} address $(getent hosts "$3" || echo unknown)'
)


class _Fault(NamedTuple):
    rule: str
    step: str
    detail: str
    fix: str = ""


def check(logins: Logins, environ: Mapping[str, str], *, has_failed_to_report: bool) -> list[Finding]:
    """One finding for each step that fails somewhere."""
    ssh, hosts = files.which("ssh", environ), logins.hosts[:_MOST_HOSTS]
    if not ssh:
        return []
    remote = shlex.join(
        ["sh", "-c", _SCRIPT, "sh", logins.daemon, os.path.basename(logins.daemon), os.uname().nodename]
    )

    def log_in(host: str) -> str:
        options = ["-n", "-x", "-oBatchMode=yes", f"-oConnectTimeout={_SECONDS - 3}"]
        return commands.partial_output([ssh, *options, host, remote], environ, _SECONDS)

    from concurrent.futures import ThreadPoolExecutor  # it brings `logging`, a megabyte that no healthy job needs

    with deadline.extended(_SECONDS * (1 + len(hosts) // _FAN_OUT)), ThreadPoolExecutor(_FAN_OUT) as pool:
        outputs = dict(zip(hosts, pool.map(log_in, hosts)))
    faults = {host: fault for host, output in outputs.items() if (fault := _first_fault(output, logins))}
    if has_failed_to_report and not faults:
        faults = {host: _way_back(output) for host, output in outputs.items()}
    by_step: dict[str, list[str]] = {}
    for host, fault in faults.items():
        by_step.setdefault(fault.step, []).append(host)
    return [_finding(faults[own[0]], own) for own in by_step.values()]


def _fields(output: str) -> dict[str, str]:
    return dict(re.findall(rf"^{_TAG} (\w+) ?(.*)$", output, re.MULTILINE))


def _first_fault(output: str, logins: Logins) -> _Fault | None:
    fields, name = _fields(output), os.path.basename(logins.daemon)
    if "login" not in fields:
        said = shortened("".join(output.strip().splitlines()[-1:])) or f"ssh did not get in within {_SECONDS}s"
        if "Could not resolve hostname" in output:
            return _Fault(
                "node-unreachable", "the name does not resolve", said, "correct the name, or add it to /etc/hosts"
            )
        return _Fault("node-unreachable", "the login fails", said)
    if logins.searches_path and fields.get("found"):
        return None
    if "installed" not in fields:
        fix = "install this MPI under the same path on every node"
        return _Fault(
            "remote-daemon-missing", "the login works, but the daemon is missing", f"there is no {logins.daemon}", fix
        )
    if logins.searches_path:
        fix = f"add: --prefix {shlex.quote(os.path.dirname(os.path.dirname(logins.daemon)))}"
        return _Fault(
            "remote-daemon-missing",
            "the login works, but the daemon is not found",
            f"{name} is not on the PATH that ssh gives",
            fix,
        )
    if fields.get("lacks"):
        fix = "install those libraries there, or set LD_LIBRARY_PATH in the remote shell's start-up file"
        return _Fault(
            "remote-daemon-missing", "the login works, but the daemon does not load", f"{name}: {fields['lacks']}", fix
        )
    return None


def _way_back(output: str) -> _Fault:
    here, address = os.uname().nodename, _fields(output).get("address", "").partition(" ")[0]
    detail = f"there, {here} resolves to {address}" if address else ""
    if address == "unknown":
        detail = f"there, the name {here} does not resolve"
    return _Fault(
        "no-way-back", f"the name, the login and the daemon are fine, but the way back to {here} fails", detail
    )


def _finding(fault: _Fault, hosts: list[str]) -> Finding:
    message = f"the launcher cannot start on {stack_tree.folded(hosts)}: {fault.step}"
    return finding(fault.rule, Severity.WARNING, message, fault.detail, fix=fault.fix)._replace(hosts=tuple(hosts))
