"""Acting on what the watch has found: saying it, and ending the job."""

from __future__ import annotations

from collections.abc import Sequence

from mpilaunch.cluster.view import ClusterView
from mpilaunch.model.enums import Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, weigh
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.model.request import Request
from mpilaunch.output import messages
from mpilaunch.rules import launch as launch_rules
from mpilaunch.supervise.watch.leadership import Leadership

_KEYS_THAT_END = {"deadlock": "watch.deadlock", "rank-failed": "watch.rank_failure"}


def _is_skipped(profile: Profile, rule: str) -> bool:
    return profile.table("rules").get(rule) == "off"


def mode_of(profile: Profile, rule: str) -> str:
    """warn, end or off. A rule that is skipped must not end the job."""
    return "off" if _is_skipped(profile, rule) else str(profile[_KEYS_THAT_END[rule]])


class Verdicts:
    def __init__(self, request: Request, facts: Facts, plan: Plan, view: ClusterView, leadership: Leadership) -> None:
        self._request, self._facts, self._plan, self._view, self._leadership = request, facts, plan, view, leadership
        self.findings: list[Finding] = []
        self.end_with: int | None = None  # an order to the parent: end the job, and exit with this status
        self.is_too_late = False  # the job has ended by itself

    def act(
        self, found: Finding | None, status: int | None, launches: Sequence[str], *, before_job: bool = False
    ) -> None:
        """With a status, end the job. The reason for that is said even if its rule is skipped."""
        if self.is_too_late:
            return
        if found:
            if status is None and _is_skipped(self._request.profile, found.rule):
                return
            told = self._with_way_to_end(found) if status is None else found._replace(severity=Severity.ERROR)
            self.say(told, before_job=before_job)
        if status is None:
            return
        grace = self._request.profile["cleanup.grace"]
        if self._facts.position in (Position.RANK, Position.DAEMON):
            self._view.end(launches, status, grace)
            return
        self.end_with = status
        if self._leadership.is_one_of_several:
            self._view.end_elsewhere(launches, status, grace)

    def _with_way_to_end(self, found: Finding) -> Finding:
        key = _KEYS_THAT_END.get(found.rule)
        if not key or self._request.profile[key] == "end":
            return found
        return found._replace(fix=f"{found.fix}. With --set {key}=end, such a job is ended")

    def say(self, found: Finding, *, before_job: bool = False) -> None:
        """A finding that may also have been made before the job is printed only once."""
        levels = {} if found.severity is Severity.ERROR else self._request.profile.table("rules")
        weighed = weigh(launch_rules.located([found], self._facts), levels)
        self.findings += weighed
        with self._view.stderr_for_findings():
            messages.findings(
                weighed, self._facts, self._plan.state_dir, self._request.verbosity, afterwards=not before_job
            )
