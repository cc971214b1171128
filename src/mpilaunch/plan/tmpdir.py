"""TMPDIR: keep what the user chose wherever it can work, and never let it be too long."""

from __future__ import annotations

import os

from mpilaunch.model.facts import HOOK, Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.plan import places
from mpilaunch.state import state_dirs
from mpilaunch.system import host
from mpilaunch.system.disks import Disk

_RAY_MAX_LENGTH = 39  # Ray adds up to 68 bytes, and a socket's path holds 107


def choose(plan: Plan, facts: Facts, profile: Profile) -> None:
    variable = places.chosen(plan.environ)
    if facts.position == HOOK and plan.environ.get(variable) == "/tmp":  # Slurm's own default
        variable = ""
    rejected = []
    if variable:
        disk = facts.disks[plan.environ[variable]]
        problem = places.fault(disk, profile["tmpdir.min_free"])
        # A container or a submitted job may well find it usable where it runs.
        if not problem or facts.command.container or facts.command.submits:
            if not problem:
                places.ensure(plan, disk, variable)
            plan.set("TMPDIR", plan.environ[variable], f"{variable} names it", variable)
            _shorten(plan, facts, profile, disk.path, shared=disk.shared)
            return
        rejected = [f"{variable}={plan.environ[variable]}: {problem}"]
    _from_candidates(plan, facts, profile, rejected)


def _from_candidates(plan: Plan, facts: Facts, profile: Profile, rejected: list[str]) -> None:
    origin = profile.origin("tmpdir.candidates")
    if facts.command.container or facts.command.submits:
        plan.set("TMPDIR", "/tmp", "the one directory that exists wherever this runs", "mpilaunch", local=True)
        return
    disk, faults = places.first_fit(plan.environ, facts, profile["tmpdir.candidates"], profile["tmpdir.min_free"])
    if not disk:
        evidence = rejected + faults or ["tmpdir.candidates names no directory"]
        plan.findings.append(finding("tmpdir-unusable", "error", "there is no usable temporary directory", *evidence))
        return
    path = disk.path
    if rejected:
        message = f"the chosen temporary directory is unusable, so the job gets {path}"
        plan.findings.append(finding("tmpdir-unusable", "warning", message, *rejected))
    if profile["tmpdir.mode"] == "private" and not rejected and places.may_own(facts):
        origin = profile.origin("tmpdir.mode")
        _pin_caches(plan, facts, origin)
        path = places.own(plan, facts, disk, "tmp", "the job's private TMPDIR", origin)
        plan.set("TMPDIR", path, "private to this job", origin, local=True)
    else:
        places.ensure(plan, disk, origin)
        plan.set("TMPDIR", path, "the first fit candidate", origin, local=True)
    _shorten(plan, facts, profile, path, shared=disk.shared)


def _pin_caches(plan: Plan, facts: Facts, origin: str) -> None:
    """PyTorch keeps compiled kernels under TMPDIR, and would compile them again for every job."""
    tmp = facts.disks["/tmp"]
    if not tmp.problem and not tmp.missing and facts.user:
        path = f"/tmp/torchinductor_{facts.user}"
        plan.default("TORCHINDUCTOR_CACHE_DIR", path, "this cache must outlast the job", origin, local=True)


def _shorten(plan: Plan, facts: Facts, profile: Profile, path: str, *, shared: bool) -> None:
    length, limit = len(os.fsencode(path)), profile["tmpdir.max_length"]
    for_ray = length > _RAY_MAX_LENGTH and "RAY_TMPDIR" not in plan.environ
    if length <= limit and not for_ray:
        return
    base, obstacle = _link_base(plan, facts, limit, shared=shared)
    if not base:
        # Under a launcher that spans nodes, each node's ranks get a link of their own.
        if length > limit and (shared or not (facts.wrapper and profile["nodes.wrap"])):
            message = f"TMPDIR has {length} bytes, over the {limit} that Unix sockets leave room for"
            plan.findings.append(finding("tmpdir-too-long", "warning", message, f"no short link: {obstacle}"))
        return
    origin = profile.origin("tmpdir.max_length")
    link = places.own(plan, facts, base, "link", "a short way to the temporary directory", origin, path)
    if length > limit:
        plan.set("TMPDIR", link, f"its {length} bytes leave no room for a socket's name", origin, local=True)
    elif for_ray:
        plan.set("RAY_TMPDIR", link, "Ray's sockets need a shorter path", "tmpdir-too-long", local=True)


def _link_base(plan: Plan, facts: Facts, limit: int, *, shared: bool) -> tuple[Disk | None, str]:
    if not places.may_own(facts):
        return None, "it would not exist everywhere that this job runs"
    size, here = facts.place.info.size, facts.place.info.local_size
    if shared and (host.spans_nodes(facts.environ) or (size and here and here < size)):
        return None, "the directory is shared, and other nodes may be told paths in it"
    disk, _ = places.first_fit(plan.environ, facts, list(state_dirs.STATE_BASES), 1, local=True)
    if not disk or len(os.fsencode(f"{disk.home}/{facts.job}.link")) > limit:
        return None, "there is no writable directory with a name short enough"
    return disk, ""
