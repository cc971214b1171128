"""What `ps` prints: jobs and their ranks, as a table and as JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from mpilaunch import masking, units
from mpilaunch.clean import audit
from mpilaunch.facts import command
from mpilaunch.integrations import launchers
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model.finding import Finding
from mpilaunch.model.watch import RankView
from mpilaunch.output import render
from mpilaunch.profile import lookup
from mpilaunch.ps.overview import JobView

Entry = dict[str, Any]  # a job as its JSON has it
_COLUMNS = ("PID", "JOB", "STATE", "RANKS", "DAEMONS", "AGE", "MEMORY", "SEGMENTS", "COMMAND")
_COMMAND_WIDTH = 60
_SCRIPTS = (".py", ".sh", ".jl", ".R", ".ipynb")
_RUNNERS = ("julia", "Rscript", "jupyter", "papermill", "uv", "accelerate", *launchers.COMMANDS)
_RANK_FIELDS = ("rank", "size", "host", "pid", "launcher", "library", "activity", "call", "where")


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
    return {
        **fields,
        "bond": rank.join_state,
        "memory_bytes": rank.counters.memory,
        "waiting_share": rank.waiting_share,
        "stack": stack,
    }


def _row(job: Entry) -> list[str]:
    return [
        str(job["pid"] or "-"),
        job["id"] or "unwrapped",
        job["state"],
        str(job["ranks"]),
        str(job["daemons"]),
        units.format_duration(job["age"]),
        units.format_size(job["memory_bytes"]),
        units.format_size(job["segment_bytes"]),
        short_command(job["command"]),
    ]


def short_command(words: Sequence[str]) -> str:
    """A long one loses its directories, then its launcher's options, and only then its end, but not its script."""
    words = masking.masked_words(words, {})
    if len(" ".join(words)) > _COMMAND_WIDTH:
        words = [os.path.basename(word) or word if word.startswith("/") and " " not in word else word for word in words]
    script = _script_at(words)
    if len(" ".join(words)) > _COMMAND_WIDTH and (start := _program_at(words, script)) > 1:
        words, script = [words[0], "...", *words[start:]], script - start + 2
    line, width = masking.masked(" ".join(words)), max(_COMMAND_WIDTH, len(" ".join(words[: script + 1])) + len(" ..."))
    return line if len(line) <= width else line[: width - 3] + "..."


def _script_at(words: Sequence[str]) -> int:
    """Return where the word stands that says what runs: a script, a module, or else the launcher's program."""
    parsed = command.parse(words, lookup.from_defaults("", {}), {}) if words else None
    program = parsed.programs[0] if parsed and parsed.programs else None
    start = max(program.end - len(program.argv), 0) if program and program.argv else 0
    # To any other program, such a word is only an argument.
    runner = next((at for at in range(start, len(words)) if _runs_scripts(words[at])), len(words))
    named = (at for at in range(runner + 1, len(words)) if words[at].endswith(_SCRIPTS) or words[at - 1] == "-m")
    return next((at for at in named if " " not in words[at]), start)


def _runs_scripts(word: str) -> bool:
    return command.is_python(word) or is_shell(word) or os.path.basename(word) in _RUNNERS


def _program_at(words: Sequence[str], script: int) -> int:
    otherwise = script - 1 if script and words[script - 1] == "-m" else script
    return next((at for at in range(script, 0, -1) if command.is_python(words[at])), otherwise)
