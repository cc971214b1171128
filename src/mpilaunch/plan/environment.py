"""The first and the last step of a plan: undoing what was inherited, and marking what is ours.

A default that a modulefile has exported, or that has travelled with sbatch, looks like a value that the user has
set, and would beat the profile of the partition in which the job then runs. So MPILAUNCH_DEFAULTS lists those
variables, each with a digest of its value. One that still has that value gives way to a profile that names it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from mpilaunch import masking, text
from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.enums import Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.plan import Draft
from mpilaunch.model.request import DEFAULT_ORIGIN, Profile
from mpilaunch.plan import own_defaults, places, python, tuning
from mpilaunch.state import marker

_UNDONE_FOR_SCRIPT = ("TMPDIR", "RAY_TMPDIR", "HWLOC_", "OMP_NUM_THREADS")
_PREPENDED = "+"  # after a variable's name in the marker


def begin(facts: Facts, profile: Profile) -> Draft:
    """This needs only the facts about the job's identity. The others are gathered in the environment that it gives."""
    plan = Draft(facts.command.argv, facts.environ)
    plan.left_alone = own_defaults.names(facts, profile)
    _match_first_task(plan, facts)
    for name in (*facts.undone, *_hiding_own_defaults(plan, facts)):
        plan.set(name, facts.inherited[name][1], "it held only for the job that set it", marker.JOB)
    python.withdraw(plan, facts)
    _remove_stale_rank(plan, facts)
    _remove_lost_connection(plan, facts)
    forget_earlier_defaults(plan, facts, profile)
    apply_profile(plan, profile)
    return plan


def _hiding_own_defaults(plan: Draft, facts: Facts) -> list[str]:
    """Return what an outer launch has set, not knowing of this script's default. Its directories may hold data."""
    names = [name for name in (*facts.own_defaults, tuning.HWLOC_COMPONENTS) if name in plan.left_alone]
    added = {name: ours for name, (ours, theirs) in facts.inherited.items() if ours and theirs is None}
    if any(marker.is_job_id(part.partition(".")[0]) for part in added.get("TMPDIR", "").split("/")):
        del added["TMPDIR"]
    return [name for name in names if name in added and name.startswith(_UNDONE_FOR_SCRIPT)]


def _match_first_task(plan: Draft, facts: Facts) -> None:
    """A node's ranks must agree on their TMPDIR, and the one that has the default cannot tell it from a choice."""
    default = launchers.get(facts.rank.launcher).first_task_tmpdir
    is_free = not (
        places.chosen(facts.environ) or "TMPDIR" in plan.left_alone or own_defaults.is_tmpdir_disputed(facts)
    )
    if default and facts.rank.info.local_size != 1 and is_free:
        plan.set("TMPDIR", default, "the launcher gives it to the node's first task", "mpilaunch")


def _remove_stale_rank(plan: Draft, facts: Facts) -> None:
    """Remove rank variables that are not the command's own."""
    if facts.command.launcher:
        # A training launcher's workers may well read the variables of the mpirun or srun around it.
        if not launchers.of(facts).starts_mpi:
            return
        rule, reason, stale = "nested-mpi-env", "left by the MPI job around this launcher", []
    elif facts.rank.stale:
        rule, reason = facts.rank.stale, facts.rank.evidence
        stale = [name for launcher in launchers.ALL for name in launcher.task_variables]
    else:
        return
    if any(sign in plan.environ for launcher in launchers.ALL for sign in launcher.identity_signs):
        stale += filter(launchers.is_identity, plan.environ)
    for name in stale:
        plan.set(name, None, reason, rule)


def _remove_lost_connection(plan: Draft, facts: Facts) -> None:
    """The only rank of a job may as well be a singleton. One of several may not, and keeps its failure."""
    if not (facts.is_rank and facts.rank.is_disconnected):
        return
    name, info = launchers.CONNECTION_VARIABLE, facts.rank.info
    if info.size == 1:
        plan.set(name, None, "the descriptor that it names was not inherited", "pmi-fd-closed")
    elif facts.uses_mpi:
        message = f"this rank of {info.size} has {name}, but a process above it has closed that descriptor"
        plan.findings.append(finding("pmi-fd-closed", Severity.WARNING, message))


def apply_profile(plan: Draft, profile: Profile) -> None:
    for name in profile["env.unset"]:
        plan.set(name, None, "the profile removes it", profile.origin("env.unset"))
    for name, value in profile.table("env.default").items():
        plan.default(name, value, "the profile's default", profile.origin(f"env.default.{name}"))
    for name, value in profile.table("env.set").items():
        plan.set(name, value, "the profile sets it", profile.origin(f"env.set.{name}"))
    extend_lists(plan, profile)


def mark(plan: Draft, facts: Facts) -> None:
    # A value that was undone and then set again is no change, but it is still not the user's.
    replaced = {name: pair for name, pair in facts.inherited.items() if plan.environ.get(name) == pair[0]}
    for change in plan.changes.values():
        if change.local:
            theirs = facts.inherited[change.name][1] if change.name in facts.inherited else change.previous
            replaced[change.name] = (change.value, theirs)
    chain = ":".join(dict.fromkeys([*facts.outer, facts.job]))
    plan.set(marker.JOB, chain, "tells this job's processes from others", "mpilaunch")
    encoded = marker.encode(replaced) if replaced else None
    plan.set(marker.REPLACED, encoded, "lets another job undo node-local values", "mpilaunch")


def _entry(name: str, value: str) -> str:
    return f"{name}.{text.digest(value)}"


def _entries(environ: Mapping[str, str]) -> list[str]:
    return [entry for entry in environ.get(marker.DEFAULTS, "").split(":") if entry]


def _is_ours(name: str, environ: Mapping[str, str]) -> bool:
    return name in environ and _entry(name, environ[name]) in _entries(environ)


def _governed(facts: Facts, profile: Profile) -> dict[str, str]:
    """The variables for which the profile has a default, each with the key that gives it."""
    keys = {name: f"env.default.{name}" for name in profile.table("env.default")}
    # Only a library knows how it spells a parameter, so it is asked to set them in an empty environment.
    blank = Draft((), {})
    if profile.table("mca"):
        for library in mpi.ALL:
            library.apply_profile(blank, facts._replace(environ={}, parameters={}), profile)
    by_origin = {profile.origin(f"mca.{name}"): f"mca.{name}" for name in profile.table("mca")}
    keys |= {name: by_origin[change.origin] for name, change in blank.changes.items() if change.origin in by_origin}
    if profile.settings["hwloc.exclude"].origin != DEFAULT_ORIGIN:
        keys[tuning.HWLOC_COMPONENTS] = "hwloc.exclude"
    return keys


def forget_earlier_defaults(plan: Draft, facts: Facts, profile: Profile) -> None:
    if marker.DEFAULTS not in plan.environ:
        return
    for name, key in _governed(facts, profile).items():
        if _is_ours(name, plan.environ):
            plan.set(name, None, "it was only another profile's default", profile.origin(key))


def extend_lists(plan: Draft, profile: Profile) -> None:
    """Applying a profile again changes nothing, and what the job has put in front since then stays there."""
    for table in ("env.prepend", "env.append"):
        for name, value in profile.table(table).items():
            added = [item for item in value.split(":") if item]
            current = plan.environ.get(name, os.defpath if name == "PATH" else "")
            items = current.split(":") if current else []
            missing = [item for item in added if item not in items]
            if table == "env.append":
                items += missing
            elif missing or _entry(name + _PREPENDED, value) not in _entries(plan.environ):
                items = added + [item for item in items if item not in added]
            if added:
                plan.set(name, ":".join(items), "the profile adds to it", profile.origin(f"{table}.{name}"))


def with_lists(environ: dict[str, str], profile: Profile) -> dict[str, str]:
    """For looking a command up as the job will."""
    plan = Draft((), environ)
    extend_lists(plan, profile)
    return plan.environ


def mark_defaults(plan: Draft, facts: Facts, profile: Profile) -> None:
    """What the user has asked for on the command line is a choice, and so is a named profile within its own job."""
    is_for_later = facts.position is Position.HOOK or facts.command.submits or facts.may_submit
    governed = _governed(facts, profile) if is_for_later or not profile.is_named else {}
    # Another job undoes a node-local value anyway.
    names = [
        name
        for name, key in governed.items()
        if not profile.settings[key].origin.startswith("--") and not (name in plan.changes and plan.changes[name].local)
    ]
    value = listed(names, facts.environ, plan.environ, profile)
    plan.set(marker.DEFAULTS, value or None, "tells a later profile what the user did not choose", "mpilaunch")


def listed(names: Iterable[str], before: Mapping[str, str], after: Mapping[str, str], profile: Profile) -> str:
    """The marker's value, once a profile has given those variables their defaults."""
    own = [name for name in names if name not in before or _is_ours(name, before)]
    earlier = [
        name
        for name in before
        if marker.DEFAULTS in before and _is_ours(name, before) and after.get(name) == before[name]
    ]
    # The digest of a short secret could be guessed.
    marked = [name for name in (*earlier, *own) if name in after and ":" not in name and not masking.is_secret(name)]
    entries = [_entry(name, after[name]) for name in marked]
    entries += [entry for entry in _entries(before) if entry.rpartition(".")[0].endswith(_PREPENDED)]
    entries += [_entry(name + _PREPENDED, value) for name, value in profile.table("env.prepend").items()]
    return ":".join(sorted(set(entries)))
