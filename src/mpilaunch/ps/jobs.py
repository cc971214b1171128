"""What `ps` prints: jobs and their ranks, as a table and as JSON."""

from __future__ import annotations

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from mpilaunch import masking, units
from mpilaunch.clean import audit
from mpilaunch.model.finding import Finding
from mpilaunch.model.watch import RankView
from mpilaunch.output import render
from mpilaunch.ps.overview import JobView

Entry = dict[str, Any]  # a job as its JSON has it
_COLUMNS = ("PID", "JOB", "STATE", "RANKS", "DAEMONS", "AGE", "MEMORY", "SEGMENTS", "COMMAND")
_COMMAND_WIDTH = 60
_RANK_FIELDS = ("rank", "size", "host", "pid", "launcher", "library", "bond", "activity", "call", "where")


def entry(job: JobView) -> Entry:
    fields = {name: value for name, value in job._asdict().items() if name != "wrappers"}
    return {
        **fields,
        "user": audit.user_name(job.uid),
        "wrapped": bool(job.id),
        "waits": [wait.text for wait in job.waits],
    }


def print_document(
    jobs: list[Entry],
    ranks: Iterable[RankView],
    unknown_hosts: Iterable[str],
    findings: Iterable[Finding],
    outputs: Iterable[str],
) -> None:
    """The outputs are those of other runs of `ps --stacks --json`, for another user or on another node."""
    fields: dict[str, list[Any]] = {
        "ranks": list(map(_rank_entry, ranks)),
        "unknown_hosts": list(unknown_hosts),
        "findings": [finding._asdict() for finding in findings],
    }
    for output in outputs:
        with suppress(LookupError, RecursionError, TypeError, ValueError):
            theirs = json.loads(output)
            fields = {name: own + [value for value in theirs[name] if value not in own] for name, own in fields.items()}
    render.document(jobs=jobs, **fields)


def print_table(jobs: list[Entry], first: Sequence[str]) -> None:
    """`first` names the fields that come before the usual columns."""
    header = (*map(str.upper, first), *_COLUMNS)
    render.table(header, ([*(job[name] for name in first), *_row(job)] for job in jobs))


def print_stacks(outputs: Iterable[str]) -> None:
    """Of other runs of `ps --stacks`, whose table ends at the first empty line."""
    for output in filter(None, outputs):
        render.lines(["", *f"\n{output}".partition("\n\n")[2].splitlines()])


def _rank_entry(rank: RankView) -> dict[str, object]:
    fields = {name: getattr(rank, name) for name in _RANK_FIELDS}
    stack = [{"function": frame.function, "file": frame.file, "line": frame.line} for frame in rank.frames]
    return {**fields, "memory_bytes": rank.counters.memory, "waiting_share": rank.waiting_share, "stack": stack}


def _row(job: Entry) -> list[str]:
    command = masking.masked(" ".join(job["command"]))
    return [
        str(job["pid"] or "-"),
        job["id"] or "unwrapped",
        job["state"],
        str(job["ranks"]),
        str(job["daemons"]),
        units.format_duration(job["age"]),
        units.format_size(job["memory_bytes"]),
        units.format_size(job["segment_bytes"]),
        command if len(command) <= _COMMAND_WIDTH else command[: _COMMAND_WIDTH - 3] + "...",
    ]
