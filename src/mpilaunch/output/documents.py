"""The JSON of a plan and of a run, and the file that --report writes."""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from mpilaunch import masking
from mpilaunch.model.enums import Position
from mpilaunch.model.exit_status import as_shell_reports
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.outcome import Item, Outcome
from mpilaunch.model.plan import Change, Plan
from mpilaunch.model.request import Profile
from mpilaunch.model.watch import Failure
from mpilaunch.state import marker
from mpilaunch.system import files, linux
from mpilaunch.text import say

HANG_RULES = ("deadlock", "rank-stuck", "stalled", "watch-incomplete")  # only one agent of a job sees these
_LOCK_SECONDS = 5
_REPORT_BYTES = 2**24
_DESCRIPTOR = r"(?:/dev|/proc/self)/fd/([0-9]{1,9})"


def of_plan(facts: Facts, plan: Plan, profile_name: str, findings: Iterable[Finding]) -> dict[str, Any]:
    return {
        "command": masking.masked_words(plan.argv),
        "job": facts.global_job,
        "profile": profile_name,
        "position": facts.position,
        "changes": list(map(_of_change, plan.changes)),
        "directories": [directory._asdict() for directory in plan.directories],
        "limits": [limit._asdict() for limit in plan.limits],
        "findings": [finding._asdict() for finding in findings],
    }


def of_run(facts: Facts, plan: Plan, profile: Profile, findings: Iterable[Finding]) -> dict[str, Any]:
    """A report gets passed around. Its changes have no value that the user or a profile's `env` gave a variable.

    Its command is left empty, since it is the user's and not the plan's.
    """
    fields = of_plan(facts, plan._replace(argv=()), profile.name, findings)
    private = [name for table in ("set", "default", "prepend", "append") for name in profile.table(f"env.{table}")]
    for change in fields["changes"]:
        del change["previous"]
        if change["value"] is not None and change["name"] in (*private, marker.REPLACED, marker.DEFAULTS):
            change["value"] = masking.HIDDEN
    return fields


def of_record(value: Any) -> Any:
    """With every field by its name, even those that have their defaults."""
    if hasattr(value, "_fields"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: of_record(part) for name, part in value.items()}
    return list(map(of_record, value)) if isinstance(value, (list, tuple)) else value


def _of_change(change: Change) -> dict[str, object]:
    values = {"value": change.value, "previous": change.previous}
    return change._asdict() | {key: value and masking.masked_value(change.name, value) for key, value in values.items()}


def of_item(item: Item) -> dict[str, object]:
    fields = item._asdict()
    del fields["is_spared"], fields["is_trouble"]  # its reason says so
    return {"verdict": "removed" if fields.pop("removed") else "kept", **fields}


def of_outcome(outcome: Outcome) -> dict[str, Any]:
    return {
        **_of_status(outcome.status if outcome.is_status_known else None),
        "first_failure": outcome.first_failure and _of_failure(outcome.first_failure),
        "culprit": outcome.culprit and _of_failure(outcome.culprit),
        "watch_samples": outcome.samples,
        "cleanup": list(map(of_item, outcome.items)),
    }


def _of_status(status: int | None) -> dict[str, int | None]:
    """A negative one stands for a signal, and is given as a shell would report it."""
    if status is not None and status < 0:
        return {"status": as_shell_reports(status), "signal": -status}
    return {"status": status, "signal": None}


def _of_failure(failure: Failure) -> dict[str, Any]:
    return {
        "rank": failure.rank,
        "host": failure.host,
        "pid": failure.pid,
        **_of_status(failure.status),
        "where": failure.where or None,
        "cause": failure.cause or None,
        "time": failure.time,
    }


def _with_earlier(fields: dict[str, Any], text: str, *, is_rank: bool) -> dict[str, Any]:
    """Another rank of this job may have written the same file, since it failed first or its agent saw a hang."""
    with suppress(KeyError, TypeError, ValueError):
        theirs = json.loads(text)
        if theirs["job"] != fields["job"]:
            return fields
        earliest = {
            name: min(filter(None, [fields[name], theirs[name]]), key=lambda rank: rank["time"], default=None)
            for name in ("first_failure", "culprit")
        }
        base, other = (
            (theirs, fields) if is_rank and earliest["first_failure"] != fields["first_failure"] else (fields, theirs)
        )
        rules = {finding["rule"] for finding in base["findings"]}
        hangs = [finding for finding in other["findings"] if finding["rule"] in set(HANG_RULES) - rules]
        return {**base, **earliest, "findings": [*hangs, *base["findings"]]}
    return fields


def write(path: str, fields: dict[str, Any]) -> None:
    """The fields must have been masked."""
    fd = report_descriptor(path)
    try:
        is_file = fd is None and (os.path.isfile(path) or not os.path.lexists(path))
        target = path if fd is None else os.dup(fd)
        with open(target, "a+" if is_file else "w", errors="replace", opener=_open_private) as file:
            if is_file:
                with suppress(OSError):  # not every shared file system has locks
                    linux.lock(file.fileno(), fcntl.LOCK_EX, _LOCK_SECONDS)
                file.seek(0)
                fields = _with_earlier(fields, file.read(_REPORT_BYTES), is_rank=fields["position"] == Position.RANK)
                file.truncate(0)
            json.dump(fields, file, indent=2)
            file.write("\n")
    except OSError as error:
        say(f"--report: cannot write {path}: {error.strerror}")


def _open_private(path: str, flags: int) -> int:
    """A secret that has neither a telling name nor a known shape is still in the report."""
    return os.open(path, flags, 0o600)


def choose_report_path(text: str, argv: Iterable[str]) -> str:
    """An absolute path, or /dev/fd/N for an inherited stream: opening that again would empty the job's log."""
    if text == "-":
        raise ValueError("name a file; /dev/stdout puts the report after the job's output")
    path = os.path.abspath(text)
    named = re.fullmatch(_DESCRIPTOR, path)
    for fd in [int(named[1])] if named else [1, 2]:
        with suppress(OSError):
            if _is(path, os.fstat(fd)) and fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                return f"/dev/fd/{fd}"
    writable = os.access(path if os.path.exists(path) else f"{os.path.dirname(path)}/.", os.W_OK)
    if named or os.path.isdir(path) or not writable:
        raise ValueError(f"cannot write {path}; name a file in a directory that exists and is writable")
    # "mpilaunch --report ./app" would overwrite the program, so refuse programs and inputs.
    start = files.head(path, 4)
    if start.startswith((b"#!", b"\x7fELF")) or (start and any(_is(word, os.stat(path)) for word in argv)):
        raise ValueError(f"{path} is a program or the command's input; name another file: --report report.json")
    return path


def report_descriptor(chosen: str) -> int | None:
    named = re.fullmatch(_DESCRIPTOR, chosen)
    return int(named[1]) if named else None


def _is(path: str, status: os.stat_result) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.stat(path), status)
    return False
