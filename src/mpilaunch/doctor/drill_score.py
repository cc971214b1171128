"""What mpilaunch saw of a planted fault, from that job's output and report.

Whether it told of the fault is read from the output, by the rule's id: the report lacks the findings that were
printed on another node, or under srun.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpilaunch.text import shortened

CULPRIT = 1  # the rank that is stuck, or crashes
_MARK = re.compile(r"(?:#|/\*) (\w+): rank (\d)")
_OWN_LINE = re.compile(r"mpilaunch: (.*)")
_HEADING = re.compile(r"(?:warning|error): (?P<message>.* \[(?P<rule>[a-z-]+)\])")
_BLIND_SPOTS = ("watch-incomplete", "own-trouble", "nodes-unwrapped")
Report = Mapping[str, Any]


class Fault(NamedTuple):
    name: str
    rule: str  # of the finding that must tell of it
    field: str  # of the report, which must name the culprit; a deadlock has none


FAULTS = (
    Fault("deadlock", "deadlock", ""),
    Fault("stuck", "rank-stuck", "culprit"),
    Fault("crash", "rank-failed", "first_failure"),
)


class Seen(NamedTuple):
    """None stands for a question that this fault does not raise."""

    told: bool
    right_rank: bool | None = None
    right_line: bool | None = None
    reason: str = ""  # for what was missed

    @property
    def is_complete(self) -> bool:
        return self.told and False not in (self.right_rank, self.right_line)


def marked_places(name: str, source: str, fault: Fault) -> dict[int, set[str]]:
    """Return, for each rank, the places in a drill program at which it may be found."""
    places: dict[int, set[str]] = {}
    for number, line in enumerate(source.splitlines(), 1):
        if (mark := _MARK.search(line)) and mark[1] == fault.name:
            places.setdefault(int(mark[2]), set()).add(f"{name}:{number}")
    return places


def score(fault: Fault, places: Mapping[int, set[str]], output: str, report: Report) -> Seen:
    told = _printed(output).get(fault.rule)
    if not told:
        return Seen(told=False, reason=obstacle(output) or "mpilaunch said nothing of it")
    if fault.field:
        blamed = report.get(fault.field) or {}
        right_rank, shown = blamed.get("rank") == CULPRIT, blamed.get("where") or ""
    else:  # no field has each rank's line
        right_rank, shown = None, " ".join(told)
    named = set(re.findall(r"[\w.]+:\d+", shown))
    seen = Seen(True, right_rank, all(own & named for own in places.values()) if places else None)
    if seen.is_complete:
        return seen
    lack = f"the report has no {fault.field}; " if fault.field and not report.get(fault.field) else ""
    return seen._replace(reason=f"{lack}mpilaunch said: {shortened(told[0])}")


def obstacle(output: str) -> str:
    """Return the finding that best says why the job did not start, or why the watch could not see it."""
    printed = _printed(output)
    printed.pop("time-limit", None)  # the drill's own
    rules = sorted(printed, key=lambda rule: rule not in _BLIND_SPOTS)
    return shortened("; ".join(printed[rules[0]][:2])) if rules else ""


def _printed(output: str) -> dict[str, list[str]]:
    """Return the lines of each rule's first finding."""
    findings: dict[str, list[str]] = {}
    lines: list[str] = []
    for text in _OWN_LINE.findall(output):
        if heading := _HEADING.fullmatch(text):
            lines = [heading["message"]]
            findings.setdefault(heading["rule"], lines)
        elif text.startswith(" "):
            lines.append(text.strip())
    return findings
