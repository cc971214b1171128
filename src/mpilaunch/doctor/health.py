"""A node as a whole (its disks, its hooks and every user's leftovers), also for a health check and for Prometheus."""

from __future__ import annotations

import hashlib
import os
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mpilaunch import masking
from mpilaunch.clean import audit, clean_all
from mpilaunch.doctor import site
from mpilaunch.doctor.examination import Report
from mpilaunch.model.enums import ItemKind, Severity
from mpilaunch.model.finding import Finding, errors, weigh
from mpilaunch.model.machine import SHM
from mpilaunch.model.request import Profile
from mpilaunch.model.site import HookFailures, Space
from mpilaunch.plan import places
from mpilaunch.slurm_hooks import hook_failures, hook_status
from mpilaunch.system import files, mounts
from mpilaunch.text import printable

_LEFTOVER_RULES = ("orphan-processes", "shm-leftovers")
_LIBRARY_BYTES = 2**28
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


class Health(NamedTuple):
    report: Report  # with the findings of the rest
    spaces: list[Space]
    hook_failures: dict[str, HookFailures]
    library_digest: str


def examine(report: Report, environ: Mapping[str, str], profile: Profile, *, all_users: bool) -> Health:
    here, spaces, failures = report.facts.host, list(_spaces(profile, environ)), hook_failures.read()
    found = [
        *site.full_disks(spaces, is_root=here.uid == 0),
        *(hook_status.failed_runs(failures) if here.uid == 0 else ()),
    ]
    # A full disk is the cause of what a launch would say about it.
    superseded = {finding.rule for finding in found if finding.rule == "shm-too-small"}
    if all_users:
        scope = clean_all.scope(profile, environ)._replace(older_than=0, all_users=True)
        dead = [item for item in clean_all.clean(here, scope, dry_run=True) if item.removed]
        found += site.everyones_leftovers(dead, {item.uid: audit.user_name(item.uid) for item in dead})
        report, superseded = report._replace(leftovers=dead), {*superseded, *_LEFTOVER_RULES}
    findings = [fault._replace(hosts=(here.name,)) for fault in found]
    findings += [finding for finding in report.findings if finding.rule not in superseded]
    digest = hashlib.sha256(files.head(report.library.path, _LIBRARY_BYTES)).hexdigest() if report.library else ""
    return Health(report._replace(findings=weigh(findings, profile.table("rules"))), spaces, failures, digest)


def _spaces(profile: Profile, environ: Mapping[str, str]) -> Iterator[Space]:
    """A job that never calls mpilaunch needs /tmp and /dev/shm, and any other the first candidate for TMPDIR."""
    named = [places.expand(candidate, environ) for candidate in profile["tmpdir.candidates"]]
    candidates = [path for path in named if path and mounts.is_local(path) and os.path.isdir(path)]
    for path in filter(mounts.answers, dict.fromkeys(["/tmp", SHM, *candidates])):
        with suppress(OSError):
            found = os.statvfs(path)
            # Root may use the blocks that are reserved for it, but users' jobs may not.
            yield Space(
                path,
                size=found.f_blocks * found.f_frsize,
                free=found.f_bavail * found.f_frsize,
                wanted=profile["shm.min_free" if path == SHM else "tmpdir.min_free"],
                lacks_inodes=bool(found.f_files) and not found.f_favail,
                is_read_only=bool(found.f_flag & os.ST_RDONLY),
                is_needed=path in ("/tmp", SHM, *candidates[:1]),
            )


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
