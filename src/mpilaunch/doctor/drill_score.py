"""What mpilaunch saw of a planted fault, from the report of that job."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from mpilaunch.text import shortened

CULPRIT = 1  # the rank that is stuck, or crashes
_MARK = re.compile(r"(?:#|/\*) (\w+): rank (\d)")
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


def score(fault: Fault, places: Mapping[int, set[str]], report: Report) -> Seen:
    told = [finding for finding in report["findings"] if finding["rule"] == fault.rule]
    if not told:
        return Seen(told=False, reason=obstacle(report) or "mpilaunch said nothing of it")
    if fault.field:
        blamed = report.get(fault.field) or {}
        right_rank, shown = blamed.get("rank") == CULPRIT, blamed.get("where") or ""
    else:  # no field has each rank's line
        right_rank, shown = None, " ".join([told[0]["message"], *told[0]["evidence"]])
    named = set(re.findall(r"[\w.]+:\d+", shown))
    seen = Seen(True, right_rank, all(own & named for own in places.values()) if places else None)
    return seen if seen.is_complete else seen._replace(reason=f"it said: {_words(told[0])}")


def obstacle(report: Report) -> str:
    """Return the finding that best says why the job did not start, or why the watch could not see it."""
    findings = [finding for finding in report["findings"] if finding["rule"] != "time-limit"]
    blind = [finding for finding in findings if finding["rule"] in _BLIND_SPOTS]
    grave = [finding for finding in findings if finding["severity"] != "info"]
    return next(map(_words, blind + grave), "")


def _words(finding: Mapping[str, Any]) -> str:
    return f"{shortened('; '.join([finding['message'], *finding['evidence'][:1]]))} [{finding['rule']}]"
