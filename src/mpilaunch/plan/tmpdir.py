"""TMPDIR: keep what the user chose wherever it can work, and never let it be too long."""

from __future__ import annotations

import os

from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model.enums import DirectoryKind, Hint, Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import STATE_BASES, Disk
from mpilaunch.model.plan import Directory, Draft
from mpilaunch.model.request import Profile
from mpilaunch.plan import own_defaults, places

_RAY_MAX_LENGTH = 39  # Ray adds up to 68 bytes, and a socket's path holds 107
_SHORT_WAY = "a short way to the temporary directory"
_TORCH_CACHE = "TORCHINDUCTOR_CACHE_DIR"
PRIVATE_VARIABLES = ("TMPDIR", _TORCH_CACHE)  # a private TMPDIR sets these together


def choose(plan: Draft, facts: Facts, profile: Profile) -> None:
    variable = places.chosen(plan.environ)
    default = schedulers.get(facts.allocation.scheduler).default_tmpdir
    if not variable and plan.must_stay_unset("TMPDIR"):
        return
    if not variable or (facts.position is Position.HOOK and plan.environ[variable] == default):
        _from_candidates(plan, facts, profile, rejected="")
        return
    chosen = plan.environ[variable]
    disk = facts.disks[chosen]
    problem = places.fault(disk, profile["tmpdir.min_free"])
    if facts.position is Position.HOOK and facts.has_other_nodes:
        # A hook sees one node, and a script may pass the path of a replacement or a link to any other.
        if not problem:
            places.ensure(plan, disk, variable)
        return
    # It may be usable where the job runs. One that does not answer may only be slow, and may hold staged data.
    if problem and not (_runs_unseen(facts) or disk.stalled):
        rejected = f"{variable}={chosen}: {problem}"
        if not (disk.holds_files or plan.must_stay_unset("TMPDIR")):
            _from_candidates(plan, facts, profile, rejected)
            return
        why = "it holds files" if disk.holds_files else "its script has its own default for TMPDIR"
        message = f"the job may be unable to write to its temporary directory, but keeps it, since {why}"
        plan.findings.append(finding("tmpdir-unusable", Severity.WARNING, message, rejected))
    if not problem:
        places.ensure(plan, disk, variable)
    if plan.must_stay_unset("TMPDIR"):
        return
    plan.set("TMPDIR", chosen, f"{variable} names it", variable)
    if not disk.stalled:
        path = chosen if os.path.isabs(chosen) else disk.path + "/" * chosen.endswith("/")
        _shorten(plan, facts, profile, path, shared=disk.shared)


def _runs_unseen(facts: Facts) -> bool:
    """Whether the job may run with our variables where no mpilaunch judges the directories."""
    command = facts.command
    is_unwrapped = not launchers.of(facts).wraps_ranks and (command.is_remote or not facts.is_confined)
    return command.container or command.submits or bool(command.unknown) or is_unwrapped


def _from_candidates(plan: Draft, facts: Facts, profile: Profile, rejected: str) -> None:
    origin = profile.origin("tmpdir.candidates")
    disk, faults = places.first_fit(places.for_tmpdir(profile), facts, plan.environ)
    is_disputed = own_defaults.is_tmpdir_disputed(facts)
    is_elsewhere = facts.command.container or facts.command.submits
    is_tmp_fit = not places.fault(facts.disks["/tmp"], profile["tmpdir.min_free"])
    if (is_elsewhere or (_runs_unseen(facts) and is_tmp_fit)) and not own_defaults.must_spare_tmp(facts):
        plan.set("TMPDIR", "/tmp", "the one directory that exists wherever this runs", "mpilaunch", local=True)
        return
    if is_elsewhere and not rejected and Hint.NEEDS_TMPDIR not in facts.hints:
        return  # a directory of its own may not exist there, and the job can do without
    if not disk:
        evidence = [rejected, *faults] if rejected or faults else ["tmpdir.candidates names no directory"]
        # A directory that does not answer is not known to be unusable.
        severity = Severity.WARNING if facts.stalled else Severity.ERROR
        plan.findings.append(finding("tmpdir-unusable", severity, "there is no usable temporary directory", *evidence))
        return
    is_private = profile["tmpdir.mode"] == "private" and not rejected and places.may_own(facts)
    if is_private and not is_disputed:
        origin = profile.origin("tmpdir.mode")
        _pin_caches(plan, facts, origin)
        path = places.own(plan, facts, disk, DirectoryKind.TMP, "the job's private TMPDIR", origin)
        plan.set("TMPDIR", path, "private to this job", origin, local=True)
    elif is_disputed or _may_empty_it(facts, disk, is_replacement=bool(rejected)):
        path = _expendable(plan, facts, disk, origin)
    else:
        path = disk.path
        places.ensure(plan, disk, origin)
        plan.set("TMPDIR", path, "the first fit candidate", origin, local=True)
    if rejected:
        message = f"the chosen temporary directory is unusable, so the job gets {path}"
        plan.findings.append(finding("tmpdir-unusable", Severity.WARNING, message, rejected))
    elif is_disputed:
        message = f"the job uses $TMPDIR both with and without a default of its own, so it gets {path}"
        plan.findings.append(finding("tmpdir-disputed", Severity.WARNING, message))
    _shorten(plan, facts, profile, path, shared=disk.shared)


def _may_empty_it(facts: Facts, disk: Disk, *, is_replacement: bool) -> bool:
    """Return whether the job may take a directory that everyone uses for its own."""
    may_treat_as_own = is_replacement and (Hint.AVOIDS_TMP in facts.hints or facts.has_unread_calls)
    is_likely = Hint.MAY_EMPTY_TMPDIR in facts.hints or (may_treat_as_own and places.may_own(facts))
    return disk.path in STATE_BASES and is_likely


def _expendable(plan: Draft, facts: Facts, disk: Disk, origin: str) -> str:
    """Give the job a new directory, which it may empty as well as leave its results in. Return its path."""
    reason = "the job's script may empty its TMPDIR"
    if places.may_own(facts):
        _pin_caches(plan, facts, origin)
        path = places.own(plan, facts, disk, DirectoryKind.TMP, reason, origin)
        plan.directories[-1] = plan.directories[-1]._replace(stays_if_used=True)
        plan.set("TMPDIR", path, reason, origin, local=True)
    else:  # to mpilaunch on the job's other nodes it is a chosen one, which they create and clean/job.py removes
        path = places.common_tmpdir(disk.path, facts.global_job)
        plan.directories.append(Directory(DirectoryKind.LASTING, path, reason, origin))
        plan.set("TMPDIR", path, reason, origin)
    return path


def _pin_caches(plan: Draft, facts: Facts, origin: str) -> None:
    """PyTorch keeps compiled kernels under TMPDIR, and would compile them again for every job."""
    tmp = facts.disks["/tmp"]
    if not tmp.problem and not tmp.missing and facts.user:
        path = f"/tmp/torchinductor_{facts.user}"
        plan.default(_TORCH_CACHE, path, "this cache must outlast the job", origin, local=True)


def _shorten(plan: Draft, facts: Facts, profile: Profile, path: str, *, shared: bool) -> None:
    length, limit = len(os.fsencode(path)), profile["tmpdir.max_length"]
    if length <= min(limit, _RAY_MAX_LENGTH):
        return
    base, obstacle = _link_base(facts, limit, shared=shared)
    if not base:
        # Where mpilaunch starts again on each node, the ranks there get a link of their own.
        if length > limit and (shared or not (facts.wrapper and profile["nodes.wrap"])):
            plan.findings.append(_too_long(Severity.WARNING, length, limit, f"no short link: {obstacle}"))
        return
    origin = profile.origin("tmpdir.max_length")
    if length > limit:
        _link(plan, facts, base, path, limit, origin)
    is_long_for_ray = len(os.fsencode(plan.environ["TMPDIR"])) > _RAY_MAX_LENGTH
    if is_long_for_ray and "RAY_TMPDIR" not in plan.environ and "RAY_TMPDIR" not in plan.left_alone:
        link = places.own(plan, facts, base, DirectoryKind.RAY_LINK, _SHORT_WAY, origin, path)
        plan.set("RAY_TMPDIR", link, "Ray's sockets need a shorter path", "tmpdir-too-long", local=True)


def _link(plan: Draft, facts: Facts, base: Disk, path: str, limit: int, origin: str) -> None:
    """cp, mv and tar take a link for the thing itself, so the link is never the path's last component.

    It leads to the parent. If the directory's own name is too long for that, it leads to the directory, and the
    path ends in `/.`. That is the directory too, but has not its name, and cannot be moved or removed.
    """
    length, bare = len(os.fsencode(path)), path.rstrip("/")
    target, name = os.path.split(bare)
    slashes = path[len(bare) :][:1]
    if len(os.fsencode(f"{_link_path(base, facts)}/{name}{slashes}")) > limit:
        target, name = bare, "."
    is_moved = name == "." and facts.hints >= {Hint.NAMES_WHOLE_TMPDIR, Hint.MOVES_FILES}
    is_linked = Hint.LINKS_TO_TMPDIR in facts.hints
    if (is_moved or is_linked) and Hint.MAKES_SOCKETS not in facts.hints and not facts.has_unread_calls:
        why = "no short link: the job copies, moves or links to the directory, and shows no need of sockets"
        plan.findings.append(_too_long(Severity.INFO, length, limit, why))
        return
    if is_linked:
        why = f"the job gets a short path that ends with it; in a symbolic link that is to last, name {bare}"
        plan.findings.append(_too_long(Severity.WARNING, length, limit, why))
    elif is_moved or (name == "." and facts.has_unread_calls):
        why = f"the job gets a link that ends in `/.`; to copy or move the directory itself, name {bare}"
        plan.findings.append(_too_long(Severity.WARNING, length, limit, why))
    link = places.own(plan, facts, base, DirectoryKind.LINK, _SHORT_WAY, origin, target)
    reason = f"its {length} bytes leave no room for a socket's name"
    plan.set("TMPDIR", f"{link}/{name}{slashes}", reason, origin, local=True)


def _too_long(severity: Severity, length: int, limit: int, evidence: str) -> Finding:
    message = f"TMPDIR has {length} bytes, over the {limit} that Unix sockets leave room for"
    return finding("tmpdir-too-long", severity, message, evidence)


def _link_path(base: Disk, facts: Facts) -> str:
    return f"{base.state_dir}/{facts.job}.{DirectoryKind.LINK}"


def _link_base(facts: Facts, limit: int, *, shared: bool) -> tuple[Disk | None, str]:
    if not places.may_own(facts):
        return None, "it would not exist everywhere that this job runs"
    if facts.position is Position.HOOK and facts.has_other_nodes:
        return None, "it would exist on this node alone"
    size, here = facts.rank.info.size, facts.rank.info.local_size
    if shared and (facts.has_other_nodes or (size and here and here < size)):
        return None, "the directory is shared, and other nodes may be told paths in it"
    disk, _ = places.first_fit(places.FOR_LINK, facts, {})
    if not disk or len(os.fsencode(f"{_link_path(disk, facts)}/./")) > limit:
        return None, "there is no writable directory with a name short enough"
    return disk, ""
