"""mpilaunch's own words during a run."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress

from mpilaunch import units
from mpilaunch.clean.remove import Item
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import NORMAL, QUIET, VERBOSE
from mpilaunch.state import state_dirs
from mpilaunch.system import linux
from mpilaunch.text import say, shell_line

_SHOWN = {QUIET: ("error",), NORMAL: ("error", "warning"), VERBOSE: ("error", "warning", "info")}
_REMEMBERED = 256


def plan_lines(facts: Facts, plan: Plan, profile_name: str) -> list[str]:
    lines = [
        f"command: {shell_line(plan.argv)}",
        f"profile: {profile_name}",
        f"position: {facts.position}",
    ]
    for each in plan.directories:
        what = f"link {each.path} -> {each.target}" if each.target else f"create {each.path}"
        lines.append(f"{what}  # {each.reason} ({each.origin})")
    for change in plan.changes.values():
        value = "..." if change.name == "MPILAUNCH_REPLACED" else shell_line([change.value or ""])
        what = f"unset {change.name}" if change.value is None else f"set {change.name}={value}"
        lines.append(f"{what}  # {change.reason} ({change.origin})")
    for limit in plan.limits:
        value = "unlimited" if limit.value < 0 else str(limit.value)
        lines.append(f"limit {limit.name} {limit.previous} -> {value}  # {limit.reason} ({limit.origin})")
    return lines


def findings(found: Iterable[Finding], facts: Facts, home: str, verbosity: int, *, afterwards: bool = False) -> None:
    shown = [each for each in found if each.severity in _SHOWN[verbosity]]
    if verbosity != VERBOSE and not afterwards:  # warnings about a job that will not run would only bury the error
        shown = [each for each in shown if each.severity == "error"] or shown
    # Wrapped twice, the outer launch has the same warnings.
    sharers = facts.outer[0] if facts.outer else facts.job
    if shown and home:
        with suppress(OSError):
            _once(shown, sharers + "." * afterwards, home)
            return
    if facts.position != "rank" or not facts.place.info.local_rank:
        say(*(line for each in shown for line in each.lines()))


def _once(shown: list[Finding], job_id: str, home: str) -> None:
    """The first rank on the node speaks, under the lock, so that no other can end the job before it has."""
    state_dirs.make(home)
    fd = os.open(os.path.join(home, "said"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        linux.lock(fd, fcntl.LOCK_EX, patience=5)
        said = os.read(fd, 2**16).split()
        fresh = {f"{job_id}:{each.rule}:{each.severity}".encode(): each for each in shown}
        fresh = {key: each for key, each in fresh.items() if key not in said}
        text = b"\n".join([*said, *fresh][-_REMEMBERED:])
        with suppress(OSError):  # the finding may be that this very disk is full
            os.pwrite(fd, text, 0)
            os.ftruncate(fd, len(text))
        say(*(line for each in fresh.values() for line in each.lines()))
    finally:
        os.close(fd)


def cleaned(items: Iterable[Item], verbosity: int, *, earlier: bool = False) -> None:
    """Ended processes and kept files are always named; routine removals only with -v."""
    for item in items:
        if verbosity == VERBOSE:
            size = f", {units.format_size(item.bytes)}" if item.bytes else ""
            name = f"{item.name} (pid {item.pid})" if item.pid else item.name
            say(f"{'removed' if item.removed else 'kept'} {name}: {item.reason}{size}")
        elif verbosity == QUIET or earlier:
            continue
        elif item.kind == "process":
            verb = "ended" if item.removed else "left"
            say(f"{verb} {item.name} (pid {item.pid}): {item.reason} [orphan-processes]")
        elif item.kind == "job-dir" and item.reason.startswith("kept"):
            say(f"TMPDIR {item.name} is {item.reason}")
