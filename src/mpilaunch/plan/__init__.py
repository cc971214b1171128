"""Planning: a pure function from facts and a profile to changes and findings."""

from __future__ import annotations

from mpilaunch.facts.model import Facts
from mpilaunch.plan import directories, environment, hwloc, limits, mca, nodes, places, python, ranks, tmpdir
from mpilaunch.plan.draft import Plan
from mpilaunch.profile.model import Profile


def make(facts: Facts, profile: Profile) -> Plan:
    plan = environment.begin(facts.environ, facts.undone, facts.place, facts.command, profile)
    plan.argv = list(facts.command.argv)
    ranks.repair(plan, facts, profile)
    mca.from_profile(plan, facts, profile)
    python.inject(plan, facts, profile)
    if facts.node:
        from mpilaunch.plan import remedies

        remedies.apply(plan, facts, facts.node, profile)
    tmpdir.choose(plan, facts, profile)
    nodes.reach(plan, facts, profile)
    directories.session(plan, facts, profile)
    directories.segments(plan, facts, profile)
    plan.home = places.home(facts)
    hwloc.exclude(plan, facts, profile)
    limits.lift(plan, facts, profile)
    environment.mark(plan, facts)
    return plan
