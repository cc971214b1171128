"""What a check reports, and how profiles and options change its severity."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mpilaunch.model.catalogue import RULES

SEVERITIES = ("error", "warning", "info")


class Finding(NamedTuple):
    rule: str
    severity: str
    message: str
    fix: str
    evidence: tuple[str, ...]

    def lines(self) -> list[str]:
        return [
            f"{self.severity}: {self.message} [{self.rule}]",
            *(f"  {line}" for line in self.evidence),
            f"  fix: {self.fix}",
        ]


def finding(rule: str, severity: str, message: str, *evidence: str, fix: str = "") -> Finding:
    return Finding(rule, severity, message, fix or RULES[rule].fix, evidence)


def weigh(findings: Iterable[Finding], levels: Mapping[str, str], *, strict: bool = False) -> list[Finding]:
    """Apply the chosen levels, drop what is switched off, and put the gravest first."""
    weighed = []
    for each in dict.fromkeys(findings):
        severity = levels.get(each.rule, each.severity)
        if severity != "off":
            weighed.append(each._replace(severity="error" if strict and severity == "warning" else severity))
    return sorted(weighed, key=lambda each: SEVERITIES.index(each.severity))
