"""A profile's additions to lists such as PATH, and the difference between its defaults and the user's choices.

A default that a modulefile has exported, or that has travelled with sbatch, looks like a value that the user has
set, and would beat the profile of the partition in which the job then runs. So MPILAUNCH_DEFAULTS lists those
variables, each with a digest of its value. One that still has that value gives way to a profile that names it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping

from mpilaunch import masking, text
from mpilaunch.integrations import mpi
from mpilaunch.model.enums import Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Draft
from mpilaunch.model.profile import DEFAULT_ORIGIN, Profile
from mpilaunch.plan import hwloc
from mpilaunch.state import marker

_PREPENDED = "+"  # after a variable's name in the marker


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
    keys |= {name: by_origin[each.origin] for name, each in blank.changes.items() if each.origin in by_origin}
    if profile.settings["hwloc.exclude"].origin != DEFAULT_ORIGIN:
        keys[hwloc.COMPONENTS] = "hwloc.exclude"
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


def mark(plan: Draft, facts: Facts, profile: Profile) -> None:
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
