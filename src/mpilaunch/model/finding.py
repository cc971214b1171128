"""What a check reports, and how profiles and options change its severity."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mpilaunch.model.catalogue import RULES
from mpilaunch.model.enums import Severity


class Finding(NamedTuple):
    rule: str
    severity: Severity
    message: str
    fix: str
    evidence: tuple[str, ...]
    hosts: tuple[str, ...] = ()
    ranks: tuple[int, ...] = ()

    def lines(self) -> list[str]:
        return [
            f"{self.severity}: {self.message} [{self.rule}]",
            *(f"  {line}" for line in self.evidence),
            *([f"  fix: {self.fix}"] if self.fix else []),
        ]


class Misfit(NamedTuple):
    """A setting that does not suit this node, or this version. That need not be why a job fails."""

    names: tuple[str, ...]  # of the variable, and of the parameter that it sets
    finding: Finding
    explains: tuple[str, ...] = ()  # the other rules whose failures it can cause
    can_stop_mpi: bool = True
    is_fatal: bool = False  # MPI cannot have started with it


def finding(rule: str, severity: Severity, message: str, *evidence: str, fix: str = "") -> Finding:
    """Without a fix of its own, a finding gets its rule's, if that is a step to take. Empty evidence is left out."""
    usual = RULES[rule].fix if RULES[rule].is_fix_a_step else ""
    return Finding(rule, severity, message, fix or usual, tuple(line for line in evidence if line))


def weigh(findings: Iterable[Finding], levels: Mapping[str, str], *, strict: bool = False) -> list[Finding]:
    """Apply the chosen levels, drop what is switched off, and put the gravest first."""
    weighed = []
    for found in dict.fromkeys(findings):
        level = levels.get(found.rule, found.severity)
        if level == "off":
            continue
        severity = Severity.ERROR if strict and level == Severity.WARNING else Severity(level)
        weighed.append(found._replace(severity=severity))
    return sorted(weighed, key=lambda finding: list(Severity).index(finding.severity))


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity is Severity.ERROR]
