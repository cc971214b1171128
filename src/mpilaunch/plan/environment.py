"""The first and the last step of a plan: undoing another job's values, and marking our own."""

from __future__ import annotations

from mpilaunch.inspection.command import Command
from mpilaunch.inspection.rank import Place
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.plan import ranks
from mpilaunch.state import marker


def begin(environ: dict[str, str], undone: marker.Replaced, place: Place, command: Command, profile: Profile) -> Plan:
    """The environment that the other facts are gathered in."""
    plan = Plan(environ)
    for name, (_, theirs) in undone.items():
        plan.set(name, theirs, "it held only for the job that set it", marker.JOB)
    ranks.scrub(plan, place, command)
    for name in profile["env.unset"]:
        plan.set(name, None, "the profile removes it", profile.origin("env.unset"))
    for name, value in profile.table("env.default").items():
        plan.default(name, value, "the profile's default", profile.origin(f"env.default.{name}"))
    for name, value in profile.table("env.set").items():
        plan.set(name, value, "the profile sets it", profile.origin(f"env.set.{name}"))
    return plan


def mark(plan: Plan, facts: Facts) -> None:
    earlier = marker.replaced(facts.environ)
    replaced = {name: pair for name, pair in earlier.items() if name not in facts.undone}
    for change in plan.changes.values():
        if change.local:
            theirs = earlier[change.name][1] if change.name in earlier else change.previous
            replaced[change.name] = (change.value, theirs)
    # Undone and then set to the same value again is no change, but the value is still not the user's.
    replaced |= {name: pair for name, pair in facts.undone.items() if plan.environ.get(name) == pair[0]}
    chain = ":".join(dict.fromkeys([*facts.outer, facts.job]))
    plan.set(marker.JOB, chain, "tells this job's processes from others", "mpilaunch")
    encoded = marker.encode(replaced) if replaced else None
    plan.set(marker.REPLACED, encoded, "lets another job undo node-local values", "mpilaunch")
