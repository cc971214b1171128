"""What `doctor` has found, for a node health check and for Prometheus."""

from __future__ import annotations

import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from mpilaunch import masking
from mpilaunch.model.enums import ItemKind, Severity
from mpilaunch.model.finding import Finding, errors
from mpilaunch.text import printable

_LINE_LENGTH = 400
_HOOKS = ("prolog", "task-prolog", "epilog")
_METRICS = {
    "healthy": ("gauge", "1 if doctor found no error."),
    "findings": ("gauge", "What doctor found, by rule and severity."),
    "leftovers": ("gauge", "Things that dead jobs have left, and that clean would remove."),
    "leftover_bytes": ("gauge", "The space that those things take up."),
    "orphan_processes": ("gauge", "Processes of dead jobs that are still running."),
    "free_bytes": ("gauge", "The space that users have left in a temporary directory."),
    "hook_failures_total": ("counter", "Failures of the Slurm hooks since the node started."),
    "last_check_timestamp_seconds": ("gauge", "When doctor wrote these metrics."),
}
_Sample = tuple[str, dict[str, str], float]


def health_line(findings: Sequence[Finding], summary: str = "") -> str:
    """NHC passes a failed check's text to `eval` in single quotes, so only harmless characters are left in it."""
    faults = [finding for finding in findings if finding.severity is not Severity.INFO]
    state = "ERROR" if errors(faults) else "WARNING" if faults else "OK"
    text = (
        summary or "; ".join(f"{finding.message} [{finding.rule}]" for finding in faults) or "mpilaunch found no fault"
    )
    line = re.sub(r"[^A-Za-z0-9 .,:;/_=+()\[\]-]", "_", f"{state}: {masking.masked(text)}".replace("'", ""))
    return line if len(line) <= _LINE_LENGTH else line[: _LINE_LENGTH - 3] + "..."


def metrics(nodes: Mapping[str, Mapping[str, Any]], findings: Iterable[Finding], *, label_nodes: bool) -> list[str]:
    """The text format, from each node's JSON. A node that did not answer has an empty one."""
    samples: list[_Sample] = [("last_check_timestamp_seconds", {}, int(time.time()))]
    findings = list(findings)
    for host, fields in nodes.items():
        own = [finding for finding in findings if host in finding.hosts or not label_nodes]
        node = {"node": host} if label_nodes else {}
        samples += [(name, node | labels, value) for name, labels, value in _samples(fields, own)]
    lines = []
    for name, (kind, meaning) in _METRICS.items():
        lines += [f"# HELP mpilaunch_{name} {meaning}", f"# TYPE mpilaunch_{name} {kind}"]
        lines += [f"mpilaunch_{name}{_labels(labels)} {value}" for metric, labels, value in samples if metric == name]
    return lines


def _samples(fields: Mapping[str, Any], findings: list[Finding]) -> Iterator[_Sample]:
    yield "healthy", {}, int(not errors(findings))
    for (rule, severity), count in Counter((finding.rule, finding.severity) for finding in findings).items():
        yield "findings", {"rule": rule, "severity": severity}, count
    if not fields:
        return
    sizes: dict[tuple[str, str], list[int]] = {}
    for item in fields["leftovers"]:
        sizes.setdefault((item["kind"], item["user"]), []).append(item["bytes"])
    for (kind, user), own in sizes.items():
        yield "leftovers", {"kind": kind, "user": user}, len(own)
        yield "leftover_bytes", {"kind": kind, "user": user}, sum(own)
    yield "orphan_processes", {}, sum(item["kind"] == ItemKind.PROCESS for item in fields["leftovers"])
    for disk in fields["disks"]:
        yield "free_bytes", {"path": disk["path"]}, disk["free"]
    for hook in _HOOKS:
        yield "hook_failures_total", {"hook": hook}, fields["hook_failures"].get(hook, 0)


def _labels(labels: Mapping[str, str]) -> str:
    escaped = {name: re.sub(r'["\\]', r"\\\g<0>", printable(str(value))) for name, value in labels.items()}
    return "{" + ",".join(f'{name}="{value}"' for name, value in escaped.items()) + "}" if labels else ""
