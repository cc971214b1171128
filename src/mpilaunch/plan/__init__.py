"""Planning: a pure function from facts and a profile to changes and findings."""

from __future__ import annotations

from mpilaunch.inspection.rank import Place
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.plan import directories, environment, hwloc, limits, mca, places, python, ranks, tmpdir


def make(facts: Facts, profile: Profile) -> Plan:
    plan = environment.begin(facts.environ, facts.undone, facts.place, facts.command, profile)
    plan.argv = list(facts.command.argv)
    ranks.repair(plan, facts, profile)
    ranks.opt_in(plan, facts, profile)
    mca.from_profile(plan, facts, profile)
    python.inject(plan, facts, profile)
    if facts.node:
        from mpilaunch.plan import remedies

        remedies.apply(plan, facts, facts.node, profile)
    tmpdir.choose(plan, facts, profile)
    if facts.wraps_ranks(on_one_node=profile["gpus.one_per_rank"]) and profile["nodes.wrap"]:
        from mpilaunch.plan import nodes

        nodes.reach(plan, facts, profile)
    directories.session(plan, facts, profile)
    directories.segments(plan, facts, profile)
    plan.home = places.home(facts)
    hwloc.exclude(plan, facts, profile)
    limits.lift(plan, facts, profile)
    environment.mark(plan, facts)
    return plan


def portable(facts: Facts, profile: Profile) -> dict[str, str | None]:
    """The variables that depend on no node and no job. None removes one."""

    def planned(given: Facts) -> Plan:
        plan = environment.begin(given.environ, {}, Place(), given.command, profile)
        for policy in (ranks.opt_in, mca.from_profile, hwloc.exclude):
            policy(plan, given, profile)
        return plan

    actual, blank = planned(facts), planned(facts._replace(environ={}, mca={}))
    # What is in effect already is named too, since the output may be saved for another shell.
    agreed = {name: value for name, value in blank.environ.items() if actual.environ.get(name) == value}
    removed = {name: None for name in profile["env.unset"] if name not in actual.environ}
    return {**removed, **agreed, **{name: change.value for name, change in actual.changes.items()}}
