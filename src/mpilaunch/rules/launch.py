"""All that can be said of a launch from its facts and its plan."""

from __future__ import annotations

from collections.abc import Iterable

from mpilaunch.model.enums import Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.plan import Plan
from mpilaunch.rules import node, startup

_OWN_TROUBLE = "own-trouble"


def check(facts: Facts, plan: Plan) -> list[Finding]:
    found = [*stalled(facts.stalled), *plan.findings, *startup.check(facts, plan.environ)]
    if facts.trouble:
        trouble = own_trouble("inspect all of this launch, and goes on with what it knows", facts.trouble)
        found.append(trouble._replace(severity=Severity.ERROR) if facts.expect else trouble)
    if facts.node:
        found += node.check(facts, facts.node, plan)
    return found


def located(findings: Iterable[Finding], facts: Facts) -> list[Finding]:
    """Give them this host, and this rank. Of several troubles of our own, the first is warning enough."""
    ranks = (facts.rank.info.rank,) if facts.is_rank else ()
    found = [
        each if each.hosts else each._replace(hosts=(facts.host.name,), ranks=ranks) for each in dict.fromkeys(findings)
    ]
    later = [each for each in found if each.rule == _OWN_TROUBLE and each.severity is not Severity.ERROR][1:]
    return [each for each in found if each not in later]


def stalled(paths: Iterable[str]) -> list[Finding]:
    listed = ", ".join(paths)
    message = f"the file system of {listed} does not answer; mpilaunch does without it"
    return [finding("filesystem-stalled", Severity.WARNING, message)] if listed else []


def own_trouble(could_not: str, why: str) -> Finding:
    return finding(_OWN_TROUBLE, Severity.WARNING, f"mpilaunch could not {could_not}", why)
