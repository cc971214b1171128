"""Candidate directories: expanding their names, and judging whether they are fit."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from mpilaunch import units
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Directory, Plan
from mpilaunch.model.profile import Profile
from mpilaunch.state import state_dirs
from mpilaunch.system.disks import SHM, Disk

CHOOSERS = ("TMPDIR", "TEMP", "TMP")


def chosen(environ: Mapping[str, str]) -> str:
    """The name of the variable by which the user chose a temporary directory, if any."""
    return next((name for name in CHOOSERS if environ.get(name)), "")


def expand(candidate: str, environ: Mapping[str, str]) -> str:
    """Empty if the candidate names a variable that is not set."""
    path = "$HOME" + candidate[1:] if candidate.partition("/")[0] == "~" else candidate
    if path.startswith("$") and path[1:].isidentifier():  # the usual case needs no pattern compiled
        path = environ.get(path[1:], "")
    elif "$" in path:
        parts = re.split(r"\$\{(\w+)\}|\$(\w+)", path)
        values = [environ.get(braced or bare, "") for braced, bare in zip(parts[1::3], parts[2::3])]
        path = "".join(a + b for a, b in zip(parts[::3], [*values, ""])) if all(values) else ""
    return path if os.path.isabs(path) else ""


def wanted(profile: Profile, environ: Mapping[str, str]) -> list[str]:
    """Every path that planning may ask about."""
    named = [*profile["tmpdir.candidates"], *profile["session_dir.candidates"], profile["shm.dir"] or ""]
    paths = [
        environ.get(chosen(environ), ""),
        *(expand(name, environ) for name in named),
        SHM,
        *state_dirs.STATE_BASES,
    ]
    return [path for path in dict.fromkeys(paths) if path]


def fault(disk: Disk, min_free: int) -> str:
    if disk.problem:
        return disk.problem
    if disk.free < min_free:
        return f"{units.format_size(disk.free)} free, {units.format_size(min_free)} needed"
    return ""


def first_fit(
    environ: Mapping[str, str], facts: Facts, candidates: list[str], min_free: int, *, local: bool = False
) -> tuple[Disk | None, list[str]]:
    """The first usable candidate, and what is wrong with each one before it."""
    faults: list[str] = []
    for candidate in candidates:
        disk = facts.disks.get(candidate) or facts.disks.get(expand(candidate, environ))
        if not disk:
            continue
        # /local/$USER is ours to make; a missing /scratch means that this node has no such disk.
        personal = "$" in os.path.basename(candidate.rstrip("/"))
        problem = fault(disk, min_free)
        if disk.missing > (personal and not candidate.startswith("$")):
            problem = "it does not exist"
        elif personal and not disk.missing and disk.owner not in (0, facts.host.uid):
            problem = "it belongs to another user"
        elif local and disk.shared:
            problem = "it is on a shared file system"
        if not problem:
            return disk, faults
        faults.append(f"{disk.path}: {problem}")
    return None, faults


def home(facts: Facts) -> str:
    """Where records and caches go; empty if there is no such place."""
    disk, _ = first_fit({}, facts, list(state_dirs.STATE_BASES), 2**16, local=True)
    return disk.home if disk and facts.host.supervised else ""


def ensure(plan: Plan, disk: Disk, origin: str) -> None:
    if disk.missing and all(each.path != disk.path for each in plan.directories):
        plan.directories.append(Directory("lasting", disk.path, "it does not exist yet", origin))


def own(plan: Plan, facts: Facts, disk: Disk, kind: str, reason: str, origin: str, target: str = "") -> str:
    """Plan a directory, or a link, that belongs to this job and goes with it."""
    ensure(plan, disk, origin)
    path = os.path.join(disk.home, f"{facts.job}.{kind}")
    plan.directories.append(Directory(kind, path, reason, origin, target))
    return path


def may_own(facts: Facts) -> bool:
    return facts.host.supervised and facts.stays_here and not facts.may_submit
