"""Asking the history: the list of earlier runs, and one run's summary."""

from __future__ import annotations

import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import chain
from typing import NamedTuple

from mpilaunch import masking, units
from mpilaunch.errors import Error
from mpilaunch.explain.logs import Scanner
from mpilaunch.history import changes, controller, logs
from mpilaunch.history.store import Entry, Store
from mpilaunch.model.enums import Position, Severity
from mpilaunch.model.finding import Finding
from mpilaunch.model.history import Run, RunResult
from mpilaunch.model.request import Profile
from mpilaunch.system import host, processes
from mpilaunch.text import plural

LAST = "last"
COLUMNS = ("STARTED", "JOB", "ID", "RANKS", "TIME", "OUTCOME")
_LISTING_SECONDS = 0.4  # for all the questions that a list puts to the scheduler
_MOST_DOUBTED = 10  # of a batch job's successes on one node; each costs a question to the scheduler
_SHORTEST_PREFIX = 6  # of our own id; a shorter word may be a scheduler's id that is not in the history
_ENDINGS = {
    RunResult.SUCCEEDED: "it succeeded after {time}",
    RunResult.FAILED: "it failed after {time}, with {status}",
    RunResult.HUNG: "it stood still, and ended after {time} with {status}",
    RunResult.TIMED_OUT: "it met its time limit after {time}",
    RunResult.INTERRUPTED: "it was told to end after {time}, and did with {status}",
    RunResult.REFUSED: "mpilaunch refused to start it",
    RunResult.ENDED: "it ended after {time}; its status is unknown, since mpilaunch was not its parent",
}


class RunSummary(NamedTuple):
    ending: str
    findings: list[Finding]
    remarks: list[str]


class History:
    def __init__(self, profile: Profile, environ: Mapping[str, str]) -> None:
        self._store, self._environ, self._here = Store(profile, environ), environ, host.gather()
        self._is_off = not profile["history.keep"]
        if not self._store.directory:
            raise Error("the history has no directory, since HOME or a variable in history.dir is not set")
        try:
            self.entries = list(self._store.read(self._store.names()))  # the newest first
        except OSError as error:
            raise Error(f"cannot read the history in {self._store.directory}: {error.strerror}") from None

    @property
    def why_empty(self) -> str:
        if self._is_off:
            return "the history is switched off, since history.keep is 0"
        return f"no run has left an entry in {self._store.directory}"

    def find(self, name: str) -> Entry:
        """Of several runs in one batch job, return the last that did not succeed."""
        if not self.entries:
            raise Error(self.why_empty, "to explain a job's log, write: mpilaunch explain LOG")
        found = self.named(name)
        if not found:
            raise Error(
                f"no run in {self._store.directory} has the id '{name}'",
                "`mpilaunch ps --past` lists them; to explain a job's log, write: mpilaunch explain LOG",
            )
        failed = (entry for entry in found if entry.run.outcome is not RunResult.SUCCEEDED)
        doubted = found[:_MOST_DOUBTED] if found[1:] else []
        failed_elsewhere = (entry for entry in doubted if controller.proof_of_failure(entry.run, self._environ))
        return next(chain(failed, failed_elsewhere), found[0])

    def named(self, name: str) -> list[Entry]:
        if name == LAST:
            return self.entries[:1]
        exact = [entry for entry in self.entries if name and name in _names(entry.run)]
        begun = [entry for entry in self.entries if len(name) >= _SHORTEST_PREFIX and entry.run.job.startswith(name)]
        job, dot, step = name.partition(".")  # a step's entry has only its job's id
        return exact or begun or (self.named(job) if dot and step.isalnum() and job != LAST else [])

    def _is_alive(self, run: Run) -> bool | None:
        """Return whether the mpilaunch that keeps its entry is. None if this node cannot tell."""
        origin, here = run.run, self._here
        if origin.host == here.name and origin.boot and here.boot and origin.boot != here.boot:
            return False  # this node has gone down since
        if (origin.host, origin.boot, origin.pid_namespace) != (here.name, here.boot, here.pid_namespace):
            return None
        return processes.is_alive(origin.pid, origin.pid_start)

    def rows(self, entries: Sequence[Entry]) -> list[list[str]]:
        until = time.monotonic() + _LISTING_SECONDS
        return [self._row(entry.run, until - time.monotonic()) for entry in entries]

    def _row(self, run: Run, seconds_left: float) -> list[str]:
        outcome, duration = str(run.outcome), _duration(run)
        if run.outcome is RunResult.UNFINISHED:
            is_alive = self._is_alive(run)
            if is_alive is None and seconds_left > 0 and controller.proof_of_end(run, self._environ, seconds_left):
                is_alive = False
            outcome = {True: "running", False: "killed", None: outcome}[is_alive]
            outcome += f" ({run.standstill.rule})" if run.standstill else ""
            # Its entry may be an hour old.
            duration = units.format_duration(time.time() - run.run.started) if is_alive else f">{duration}"
        elif changes.is_one_nodes_success(run):
            outcome += f" (on {run.run.host})"
        elif run.outcome is RunResult.FAILED:
            outcome += f" ({_signal_name(run.signal) if run.signal else run.status})"
        return [
            _moment(run.run.started),
            run.name if run.run.allocation else "-",
            run.job,
            str(_size(run) or "-"),
            duration,
            outcome,
        ]

    def summarize(self, run: Run) -> RunSummary:
        findings = [found for found in run.findings if found.severity is not Severity.INFO]
        if run.standstill and all(found.rule != run.standstill.rule for found in findings):
            findings.insert(0, run.standstill)
        remarks: list[str] = []
        failure_elsewhere = controller.proof_of_failure(run, self._environ)
        if run.outcome is not RunResult.SUCCEEDED or failure_elsewhere:
            told = {found.rule for found in findings}
            findings += [found for found in self._in_logs(run, remarks) if found.rule not in (*told, changes.RULE)]
        ending, is_over = self._ending(run, failure_elsewhere)
        if run.outcome.is_fault or (run.outcome is RunResult.UNFINISHED and (is_over or run.standstill)):
            findings += self._changes(run._replace(findings=tuple(findings)), remarks)
        findings.sort(key=lambda found: found.rule == changes.RULE)
        return RunSummary(ending, findings, remarks)

    def _ending(self, run: Run, failure_elsewhere: str) -> tuple[str, bool]:
        """Also return whether it is known to be over."""
        if changes.is_one_nodes_success(run):
            others = failure_elsewhere or "how those on other nodes ended is not recorded"
            return f"its ranks on {run.run.host} succeeded after {_duration(run)}; {others}", True
        if run.outcome is not RunResult.UNFINISHED:
            status = _signal_name(run.signal) if run.signal else f"status {run.status}"
            ending = _ENDINGS[run.outcome].format(time=_duration(run), status=status)
            was_ended = run.outcome in (RunResult.HUNG, RunResult.INTERRUPTED, RunResult.TIMED_OUT)
            return "; ".join(
                filter(None, [ending, controller.proof_of_end(run, self._environ) if was_ended else ""])
            ), True
        is_alive = self._is_alive(run)
        if is_alive:
            return "it is still running", False
        heard = f"it was last heard of at {_moment(run.run.updated)}, after {_duration(run)}"
        if word := controller.proof_of_end(run, self._environ):
            return f"{heard}, and its end was not recorded; {word}", True
        if is_alive is None:
            return f"{heard}; it is still running, or mpilaunch went down with it", False
        return f"{heard}, and mpilaunch was killed, or could not write to the history", True

    def _in_logs(self, run: Run, remarks: list[str]) -> list[Finding]:
        later = [entry.run for entry in self.entries if entry.run.run.started > run.run.started]
        scanner = Scanner(own=True)
        for log in logs.of(run):
            try:
                if logs.is_intact(log, later):
                    scanner.read(log.path, logs.blocks(log, run, later))
                    remarks.append(f"its log is {log.path}")
                else:
                    remarks.append(f"its log, {log.path}, is not here or has been overwritten")
            except OSError as error:
                remarks.append(f"its log, {log.path}, cannot be read: {error.strerror}")
        return scanner.explain().findings

    def _changes(self, run: Run, remarks: list[str]) -> list[Finding]:
        """What the run said itself stays, since the successes that it knew may have been pruned."""
        if any(found.rule == changes.RULE for found in run.findings):
            return []
        recorded = self._store.successes(run.setup.program, run.run.started)
        successes = list(controller.without_failed(recorded, self._environ))
        found = changes.since_success(run, successes) if successes else None
        if successes and not found:
            last = successes[0]
            differences = changes.between(last, run)
            pointer = f"--against {last.job} shows {plural(len(differences), 'difference')}"
            remarks.append(f"{changes.last_success(last)}; {pointer if differences else 'nothing recorded differs'}")
        return [found] if found else []


def heading(run: Run, ending: str) -> list[str]:
    """Return the lines that come before a summary's findings."""
    size, nodes = _size(run), ",".join(run.setup.nodes)
    where = (f" with {plural(size, 'rank')}" if size else "") + (f" on {nodes}" if nodes else f" from {run.run.host}")
    lines = [f"started {_moment(run.run.started)}{where}, in {run.run.directory}", ending]
    if blamed := run.culprit or run.first_failure:
        how = blamed.cause or (_signal_name(blamed.signal) if blamed.signal else f"status {blamed.status}")
        place = f" at {blamed.where}" if blamed.where and blamed.where not in how else ""
        title = "the culprit" if run.culprit else "the first to fail"
        lines.append(f"{title} is rank {blamed.rank} on {blamed.host}: {how}{place}")
    if largest := max(run.ranks, key=lambda rank: rank.peak_bytes, default=None):
        peak = units.format_size(largest.peak_bytes)
        most = f"the most memory that a rank was seen with is {peak} (rank {largest.rank} on {largest.host})"
        lines.append(
            most + (f"; only {len(run.ranks)} of {size} could be measured" if len(run.ranks) < (size or 0) else "")
        )
    return [f"{title_of(run)}: {masking.command_line(run.command)}", *(f"  {line}" for line in lines)]


def title_of(run: Run) -> str:
    return f"job {run.name}" + ("" if run.name == run.job else f" ({run.job})")


def others_remark(name: str, found: Sequence[Entry]) -> list[str]:
    return [f"{len(found)} runs have the id {name}; `mpilaunch ps --past --job {name}` lists them"] if found[1:] else []


def _names(run: Run) -> tuple[str, ...]:
    """An array's id stands for all of its elements, and PBS's ids may be given without their server."""
    origin = run.run
    return run.job, origin.allocation, origin.allocation.partition(".")[0], origin.element, origin.element.split("_")[0]


def _size(run: Run) -> int | None:
    return run.setup.size or (1 if run.position == Position.SINGLETON and len(run.setup.nodes) == 1 else None)


def _moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M", time.localtime(seconds))


def _duration(run: Run) -> str:
    return units.format_duration(run.run.updated - run.run.started)


def _signal_name(number: int) -> str:
    with suppress(ValueError):
        return signal.Signals(number).name
    return f"signal {number}"
