"""The order in which the policies make a plan."""

from __future__ import annotations

from mpilaunch.integrations import launchers, mpi, schedulers
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Draft, Plan
from mpilaunch.model.request import Profile
from mpilaunch.plan import directories, environment, frameworks, nodes, own_defaults, places, python, tmpdir, tuning


def make(facts: Facts, profile: Profile) -> Plan:
    if facts.changes_break_mpi:
        return without_changes(facts)
    plan = environment.begin(facts, profile)
    launchers.of(facts).repair(plan, facts)
    for scheduler in schedulers.ALL:
        scheduler.repair(plan, facts)
    for library in mpi.ALL:
        library.repair(plan, facts)
        library.apply_profile(plan, facts, profile)
    if facts.node:
        tuning.apply_remedies(plan, facts, facts.node, profile)
    frameworks.export(plan, facts, profile)
    tmpdir.choose(plan, facts, profile)
    nodes.reach(plan, facts, own_defaults.for_other_nodes(plan, facts, profile))
    python.inject(plan, facts, profile)
    directories.session(plan, facts, profile)
    directories.segments(plan, facts, profile)
    tuning.exclude_components(plan, facts, profile)
    tuning.lift_limits(plan, facts, profile)
    environment.mark_defaults(plan, facts, profile)
    environment.mark(plan, facts)
    return plan.finish(places.state_dir(facts))


def without_changes(facts: Facts) -> Plan:
    """The job as it would run bare, but marked, so that it can still be cleaned up after."""
    plan = Draft(facts.command.argv, facts.environ)
    environment.mark(plan, facts._replace(undone=()))
    return plan.finish(places.state_dir(facts))


def portable(facts: Facts, profile: Profile) -> dict[str, str | None]:
    """The variables that depend on no node and no job. None removes one."""

    def planned(given: Facts) -> Draft:
        plan = Draft(given.command.argv, given.environ)
        environment.forget_earlier_defaults(plan, given, profile)
        environment.apply_profile(plan, profile)
        for library in mpi.ALL:
            library.apply_profile(plan, given, profile)
        tuning.exclude_components(plan, given, profile)
        return plan

    actual, blank = planned(facts), planned(facts._replace(environ={}, parameters={}))
    # What is in effect already is named too, since the output may be saved for another shell.
    agreed = {name: value for name, value in blank.environ.items() if actual.environ.get(name) == value}
    removed = {name: None for name in profile["env.unset"] if name not in actual.environ}
    return {**removed, **agreed, **{name: change.value for name, change in actual.changes.items()}}
