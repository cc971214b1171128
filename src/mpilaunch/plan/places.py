"""Candidate directories: expanding their names, and judging whether they are fit."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.model.enums import DirectoryKind
from mpilaunch.model.facts import Facts
from mpilaunch.model.machine import SHM, STATE_BASES, Disk
from mpilaunch.model.plan import Directory, Draft
from mpilaunch.model.request import Profile
from mpilaunch.state import marker

CHOOSERS = ("TMPDIR", "TEMP", "TMP")
_VARIABLE = re.compile(r"\$\{(\w+)\}|\$(\w+)")


class Search(NamedTuple):
    """A list of directories, and what the one that is taken must offer."""

    candidates: Sequence[str]
    min_free: int
    local: bool = True


FOR_STATE = Search(STATE_BASES, 2**16)
FOR_LINK = Search(STATE_BASES, 1)


def for_tmpdir(profile: Profile) -> Search:
    return Search(profile["tmpdir.candidates"], profile["tmpdir.min_free"], local=False)


def for_session(profile: Profile) -> Search:
    return Search(profile["session_dir.candidates"], profile["session_dir.min_free"])


def for_segments(profile: Profile) -> Search:
    candidates = [profile["shm.dir"]] if profile["shm.dir"] else profile["session_dir.candidates"]
    return Search(candidates, profile["shm.min_free"])


def searches(profile: Profile, environ: Mapping[str, str], disks: Mapping[str, Disk]) -> Iterator[Search]:
    """Those that planning may make, given /dev/shm and the chosen temporary directory."""
    yield FOR_STATE
    yield for_session(profile)
    tmpdir = environ.get(chosen(environ), "/tmp")
    if tmpdir == "/tmp" or fault(disks[tmpdir], profile["tmpdir.min_free"]):  # a scheduler may have chosen /tmp
        yield for_tmpdir(profile)
    if profile["shm.dir"] or shm_fault(disks[SHM], profile):
        yield for_segments(profile)


def chosen(environ: Mapping[str, str]) -> str:
    """The name of the variable by which the user chose a temporary directory, if any."""
    return next((name for name in CHOOSERS if environ.get(name)), "")


def expand(candidate: str, environ: Mapping[str, str]) -> str:
    """Empty if the candidate names a variable that is not set."""
    template = "$HOME" + candidate[1:] if candidate.partition("/")[0] == "~" else candidate
    if not all(environ.get(braced or bare) for braced, bare in _VARIABLE.findall(template)):
        return ""
    path = _VARIABLE.sub(lambda found: environ[found[1] or found[2]], template)
    return path if os.path.isabs(path) else ""


def _listed(profile: Profile) -> list[str]:
    return [*profile["tmpdir.candidates"], *profile["session_dir.candidates"], profile["shm.dir"] or ""]


def named_variables(profile: Profile) -> set[str]:
    """Return the variables in the profile's directories."""
    return {braced or bare for candidate in _listed(profile) for braced, bare in _VARIABLE.findall(candidate)}


def all_candidates(profile: Profile, environ: Mapping[str, str]) -> list[str]:
    """Every directory that a job may have been given."""
    named = _listed(profile)
    paths = [environ.get(chosen(environ), ""), *(expand(name, environ) for name in named), SHM, *STATE_BASES]
    return [path for path in dict.fromkeys(paths) if path]


def fault(disk: Disk, min_free: int) -> str:
    if disk.problem:
        return disk.problem
    if disk.free < min_free:
        return f"{units.format_size(disk.free)} free, {units.format_size(min_free)} needed"
    return ""


def shm_fault(shm: Disk, profile: Profile) -> str:
    return "it does not exist" if shm.missing else fault(shm, profile["shm.min_free"])


def unfitness(candidate: str, disk: Disk, search: Search, uid: int) -> str:
    """Why a candidate cannot be taken, if it cannot."""
    # /local/$USER is ours to make; a missing /scratch or $SCRATCH means that this node has no such disk.
    is_personal = "$" in os.path.basename(candidate.rstrip("/"))
    may_create = 1 if is_personal and not candidate.startswith("$") else 0
    if disk.missing > may_create:
        return "it does not exist"
    if is_personal and not disk.missing and disk.owner not in (0, uid):
        return "it belongs to another user"
    if search.local and disk.shared and not disk.stalled:
        return "it is on a shared file system"
    return fault(disk, search.min_free)


def first_fit(search: Search, facts: Facts, environ: Mapping[str, str]) -> tuple[Disk | None, list[str]]:
    """The first usable candidate, and what is wrong with each one before it."""
    faults: list[str] = []
    for candidate in search.candidates:
        disk = facts.disks.get(expand(candidate, environ))
        if not disk:
            continue
        problem = unfitness(candidate, disk, search, facts.host.uid)
        if not problem:
            return disk, faults
        faults.append(f"{disk.path}: {problem}")
    return None, faults


def state_dir(facts: Facts) -> str:
    """Where records and caches go; empty if there is no such place."""
    disk, _ = first_fit(FOR_STATE, facts, {})
    return disk.state_dir if disk and facts.host.supervised else ""


def ensure(plan: Draft, disk: Disk, origin: str) -> None:
    # An earlier rank or step may remove a common TMPDIR between our look at it and the job's start.
    may_be_missing = disk.missing or job_of_common_tmpdir(disk.path)
    if may_be_missing and all(directory.path != disk.path for directory in plan.directories):
        reason = "it does not exist yet" if disk.missing else "the job's TMPDIR on all of its nodes"
        plan.directories.append(Directory(DirectoryKind.LASTING, disk.path, reason, origin))


def common_tmpdir(base: str, global_job: str) -> str:
    """Return the path of a TMPDIR that is a job's own and is the same on all of its nodes."""
    return os.path.join(base, f"tmp.{global_job}")


def job_of_common_tmpdir(path: str) -> str:
    """Return the id of the job that it is named for, or nothing if it is another kind of path."""
    prefix, _, job = os.path.basename(path).partition(".")
    return job if os.path.isabs(path) and prefix == "tmp" and marker.is_job_id(job) else ""


def own(plan: Draft, facts: Facts, disk: Disk, kind: DirectoryKind, reason: str, origin: str, target: str = "") -> str:
    """Plan a directory, or a link, that belongs to this job and goes with it."""
    ensure(plan, disk, origin)
    path = os.path.join(disk.state_dir, f"{facts.job}.{kind}")
    plan.directories.append(Directory(kind, path, reason, origin, target))
    return path


def may_own(facts: Facts) -> bool:
    """Whether the job can be given a path that exists only on this node, and only while the command runs."""
    return facts.host.supervised and facts.stays_here and not facts.may_submit
