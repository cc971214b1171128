"""mpilaunch's own words during a run."""

from __future__ import annotations

import fcntl
import os
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from mpilaunch import masking, units
from mpilaunch.front import rank as front
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import ItemKind, Severity, Verbosity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, errors
from mpilaunch.model.outcome import Item
from mpilaunch.model.plan import Plan
from mpilaunch.state import marker, state_dirs
from mpilaunch.state.cache import Cache
from mpilaunch.system import linux
from mpilaunch.text import digest, say

_SHOWN = {
    Verbosity.QUIET: {Severity.ERROR},
    Verbosity.NORMAL: {Severity.ERROR, Severity.WARNING},
    Verbosity.VERBOSE: set(Severity),
}
_REMEMBERED = 256
_told_troubles: set[tuple[str, ...]] = set()  # by their evidence


def plan_lines(facts: Facts, plan: Plan, profile_name: str) -> list[str]:
    heading = [f"command: {masking.command_line(plan.argv)}", f"profile: {profile_name}", f"position: {facts.position}"]
    return heading + change_lines(plan)


def change_lines(plan: Plan) -> list[str]:
    lines = []
    for directory in plan.directories:
        what = f"link {directory.path} -> {directory.target}" if directory.target else f"create {directory.path}"
        lines.append(f"{what}  # {directory.reason} ({directory.origin})")
    for change in plan.changes:
        value = (
            "..."
            if change.name == marker.REPLACED
            else shlex.quote(masking.masked_value(change.name, change.value or ""))
        )
        what = f"unset {change.name}" if change.value is None else f"set {change.name}={value}"
        lines.append(f"{what}  # {change.reason} ({change.origin})")
    for limit in plan.limits:
        value = "unlimited" if limit.value < 0 else str(limit.value)
        lines.append(f"limit {limit.name} {limit.previous} -> {value}  # {limit.reason} ({limit.origin})")
    return lines


def findings(
    found: Iterable[Finding], facts: Facts, state_dir: str, verbosity: Verbosity, *, afterwards: bool = False
) -> None:
    """Print each finding once for all launches of a job on this node."""
    shown = _to_show(found, verbosity)
    # Warnings about a job that will not run would only bury the error.
    if verbosity is not Verbosity.VERBOSE and not afterwards:
        shown = errors(shown) or shown
    # Where a job is wrapped twice, the outer launch has the same warnings.
    job_id = facts.outer[0] if facts.outer else facts.job
    if shown and state_dir:
        with suppress(OSError):
            # A key of its own, so that a warning before the job does not silence the same one after it.
            stage = "." if afterwards else ""
            # The message is no part of the key, since each rank may word the same finding with its own numbers.
            _once(
                [(f"{job_id}{stage}:{finding.rule}:{finding.severity}", finding.lines()) for finding in shown],
                state_dir,
            )
            return
    if not (facts.is_rank and facts.rank.info.local_rank):
        _print(shown)


def plainly(found: Iterable[Finding], verbosity: Verbosity) -> None:
    _print(_to_show(found, verbosity))


def _to_show(found: Iterable[Finding], verbosity: Verbosity) -> list[Finding]:
    """One bug of ours may break several steps, and is worth one warning."""
    shown = []
    for finding in found:
        is_trouble = finding.rule == "own-trouble" and finding.severity is not Severity.ERROR
        if finding.severity in _SHOWN[verbosity] and not (is_trouble and finding.evidence in _told_troubles):
            shown.append(finding)
            if is_trouble:
                _told_troubles.add(finding.evidence)
    return shown


def _print(shown: Iterable[Finding]) -> None:
    if lines := [line for finding in shown for line in finding.lines()]:
        say(*lines)


def summary(sentence: str, verbosity: Verbosity) -> None:
    if verbosity is not Verbosity.QUIET:
        say(f"the job failed: {sentence}")


def once_for_launch(lines: Sequence[str], environ: Mapping[str, str]) -> None:
    """Print an error once for all the ranks that a launcher has started on this node with the same words."""
    launcher = launchers.get(launchers.read_rank(environ).launcher)
    if front.plan_file and launcher.name:
        key = digest(repr([front.plan_file.path, launcher.job_key(environ, None), lines]))
        with suppress(OSError):
            _once([(key, lines)], front.plan_file.state_dir)
            return
    say(*lines)


@contextmanager
def on_stderr_of(pids: Iterable[int]) -> Iterator[None]:
    """For a detached agent: print where the first of those processes does whose stderr can be opened."""
    borrowed = next(filter(None, map(_open_stderr, pids)), None)
    if borrowed is None:
        yield
        return
    own = os.dup(2)
    os.dup2(borrowed, 2)
    try:
        yield
    finally:
        os.dup2(own, 2)
        os.close(own)
        os.close(borrowed)


def _open_stderr(pid: int) -> int | None:
    """Return None if it is ours too. Opening a file again would give it a second position."""
    path = f"/proc/{pid}/fd/2"
    target = linux.read_link(path)
    if target not in (os.devnull, linux.read_link("/proc/self/fd/2")):
        with suppress(OSError):
            return os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY)
    return None


def _once(texts: Sequence[tuple[str, Sequence[str]]], state_dir: str) -> None:
    """Print the texts whose keys are new. That happens under the lock, so that no other rank can end the job first."""
    state_dirs.make(state_dir)
    fd = os.open(os.path.join(state_dir, "said"), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        linux.lock(fd, fcntl.LOCK_EX, timeout=5)
        said = os.read(fd, 2**16).split()
        cache = Cache(state_dir)
        keys = dict.fromkeys(key for key, _ in texts)
        fresh = [key for key in keys if key.encode() not in said and not cache.is_marked(key)]
        # The finding may be that this very disk is full, and an empty file needs no room.
        if not _overwrite(fd, b"\n".join([*said, *map(str.encode, fresh)][-_REMEMBERED:])):
            for key in fresh:
                cache.mark(key)
        distinct = dict.fromkeys((key, tuple(lines)) for key, lines in texts if key in fresh)
        say(*(line for _, lines in distinct for line in lines))
    finally:
        os.close(fd)


def _overwrite(fd: int, text: bytes) -> bool:
    """Return whether it worked. The end is written first, so that a full disk leaves the old text whole."""
    with suppress(OSError):
        if os.pwrite(fd, text[-1:], max(len(text) - 1, 0)) and os.pwrite(fd, text, 0) == len(text):
            os.ftruncate(fd, len(text))
            return True
    return False


def cleaned(items: Iterable[Item], verbosity: Verbosity, *, earlier: bool = False) -> None:
    if verbosity is Verbosity.VERBOSE or not earlier:
        for line in _cleaned_lines(items, verbosity):
            say(line)


def _cleaned_lines(items: Iterable[Item], verbosity: Verbosity) -> list[str]:
    """Ended processes and kept files are always named; routine removals only with -v."""
    lines = []
    for item in items:
        if verbosity is Verbosity.VERBOSE:
            size = f", {units.format_size(item.bytes)}" if item.bytes else ""
            name = f"{item.name} (pid {item.pid})" if item.pid else item.name
            lines.append(f"{'removed' if item.removed else 'kept'} {name}: {item.reason}{size}")
        elif verbosity is Verbosity.QUIET:
            continue
        elif item.is_trouble:
            lines.append(f"kept {item.name}: {item.reason}")
        elif item.kind is ItemKind.PROCESS:
            verb = "ended" if item.removed else "left"
            lines.append(f"{verb} {item.name} (pid {item.pid}): {item.reason} [orphan-processes]")
        elif item.is_spared:
            lines.append(f"TMPDIR {item.name} is {item.reason}")
    return lines
