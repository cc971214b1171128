"""From a request to its facts, its plan and its findings. Nothing is changed here but the cache."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from mpilaunch.checks import preflight
from mpilaunch.errors import Error
from mpilaunch.facts import execute, gather
from mpilaunch.model import finding
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.plan import planner


class Judged(NamedTuple):
    facts: Facts
    plan: Plan
    findings: list[Finding]

    @property
    def refused(self) -> bool:
        return bool(finding.errors(self.findings))

    def adding(self, request: Request, more: Iterable[Finding]) -> Judged:
        found = preflight.located([*self.findings, *more], self.facts)
        return self._replace(findings=finding.weigh(found, request.profile.table("rules"), strict=request.strict))


def judge(request: Request, *, contested: bool = False) -> Judged:
    """Raises Error if the command cannot be run, or the request makes no sense for it."""
    judged = from_facts(request, gather.facts(request, contested=contested))
    if not judged.facts.stalled:
        execute.locate(request.argv[0], judged.plan.environ)
    if request.stall_timeout and judged.facts.command.submits:
        raise Error("--stall-timeout cannot see a job that is only submitted; put mpilaunch inside the batch script")
    return judged


def from_facts(request: Request, facts: Facts) -> Judged:
    plan = planner.make(facts, request.profile)
    return Judged(facts, plan, []).adding(request, [*request.profile.findings, *preflight.check(facts, plan)])
