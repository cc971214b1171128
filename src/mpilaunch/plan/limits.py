"""Resource limits: only ever raised, and only as far as the hard limit."""

from __future__ import annotations

from resource import RLIM_INFINITY

from mpilaunch.model.catalogue import RULES
from mpilaunch.model.enums import Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.plan import Draft, Limit
from mpilaunch.model.profile import Profile

# Programs that close every possible descriptor stall for minutes under a limit near 2**30.
_MAXIMA = {"nofile": 2**20}


def _size(limit: int) -> float:
    return float("inf") if limit == RLIM_INFINITY else limit


def lift(plan: Draft, facts: Facts, profile: Profile) -> None:
    for name, (soft, hard) in facts.host.limits.items():
        asked = profile[f"limits.{name}"]
        if asked is None:
            continue
        value = min(_MAXIMA.get(name, hard) if asked == "max" else min(asked, 2**63 - 1), hard, key=_size)
        if _size(value) > _size(soft):
            plan.limits.append(Limit(name, value, soft, "the profile raises it", profile.origin(f"limits.{name}")))
        if asked != "max" and asked > _size(hard) and f"{name}-low" in RULES:
            message = f"the profile asks for a {name} limit of {asked}, but the hard limit is {hard}"
            plan.findings.append(finding(f"{name}-low", Severity.INFO, message))
