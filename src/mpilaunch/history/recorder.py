"""Keeping a run's entry in the history up to date, and writing its report, which is the same document.

The job must not feel any of it. Before the job, not even this module is loaded. While it runs, a thread of its own
looks and writes, since HOME may stall, and the watch must go on then. After it, each step has a deadline, and a file
system that has stalled is not tried again. Trouble with the directory is never told of; a bug is, once.
"""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from mpilaunch import masking, text
from mpilaunch.checks import preflight
from mpilaunch.errors import describe
from mpilaunch.explain import postmortem
from mpilaunch.explain.postmortem import ResourceMonitor
from mpilaunch.facts.judge import Judged
from mpilaunch.history import logs, program, retention
from mpilaunch.history.observer import Observer
from mpilaunch.history.store import Store
from mpilaunch.integrations import schedulers
from mpilaunch.model import codec
from mpilaunch.model.enums import Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, weigh
from mpilaunch.model.history import Log, Origin, Run, RunResult, WatchSummary
from mpilaunch.model.outcome import Outcome
from mpilaunch.model.request import Request
from mpilaunch.output import documents, messages
from mpilaunch.processes import blame
from mpilaunch.state import record
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import deadline, linux, mounts, processes

if TYPE_CHECKING:
    from mpilaunch.watch.thread import Watch

Answer = TypeVar("Answer")
_STEP_SECONDS = 3
_ASKING_SECONDS = 1  # a failed job's exit waits no longer for the scheduler
_FIRST_WRITE_SECONDS = 0.25  # a shorter job's entry is written only once
_STANDSTILLS = ("deadlock", "rank-stuck", "stalled")
_SCHEDULER = "scheduler-ended"
_RECENT_SECONDS = 90  # a job that has got on for longer has not ended of its standstill
_CPU_SHARE, _LONGEST_PAUSE = 0.0002, 30
_FIRST_RETRY_SECONDS, _LAST_RETRY_SECONDS = 5, 3600  # each try at a stalled file system may leave a process stuck in it


def _by_age(age: float, share: float, shortest: float, longest: float) -> float:
    return min(max(age * share, shortest), longest)


class Recorder:
    def __init__(self, request: Request, judged: Judged, began: float, ready: float, directory: str) -> None:
        """The times are those at which mpilaunch began and had the job ready, by the monotonic clock."""
        facts = judged.facts
        self._request, self._judged = request, judged
        self._began, self._ready, self._directory = began, ready, directory
        self._started = time.time() - (time.monotonic() - began)
        self._observer = Observer(facts, judged.plan, request.profile, self._directory)
        self._store = Store(request.profile, request.environ)
        self._has_rank_0 = not facts.rank.launcher or facts.rank.info.rank == 0
        self._summarize: Callable[[], WatchSummary] = WatchSummary
        self._streams: dict[str, int] = {}  # the files that the job prints to, with their sizes at its start
        self._logs: tuple[Log, ...] = ()
        self._clusters: dict[str, str] = {}  # by scheduler
        self._lock, self._news = threading.Lock(), threading.Event()
        self._is_started = self._is_stopped = self._is_stuck = self._has_complained = False
        stalled = {mounts.holding(path) for path in facts.stalled}
        self._stalled_at = self._ready if stalled and mounts.holding(self._store.directory) in stalled else None
        self._retry_seconds: float = _FIRST_RETRY_SECONDS
        self._written, self._written_news, self._written_state = -math.inf, object(), object()
        self._changed: list[Finding] | None = None  # since the last success, once that has been told
        # The hooks' job, which is around every task, does not make a launch an inner one.
        outer = [launch for job in filter(None, map(record.find, facts.outer)) for launch in job.launches]
        self._is_outermost = not request.role and all(launch.position == Position.HOOK for launch in outer)

    @property
    def _keeps_entry(self) -> bool:
        is_wanted = bool(self._request.profile["history.keep"] and self._store.directory)
        return is_wanted and self._is_outermost and self._has_rank_0 and self._judged.facts.host.supervised

    def follow(self, watch: Watch | None, monitor: ResourceMonitor) -> None:
        self._streams = {linux.read_link(path): size for path, size in monitor.outputs.items()} | monitor.copies
        if watch:
            self._summarize, watch.on_news = watch.current_summary, self._news.set

    def follow_unwatched(self, pid: int) -> None:
        """For a job that has taken mpilaunch's own process."""
        self._summarize = partial(WatchSummary, main_pid=0 if self._judged.facts.command.launcher else pid)
        self.start()

    def add_rank(self, rank: int, pid: int) -> None:
        """A rank has joined this agent. The agent that has rank 0 keeps the entry."""
        self._has_rank_0 |= rank == 0
        if rank == 0 and self._summarize is WatchSummary:
            self._summarize = partial(WatchSummary, main_pid=pid)
        self.start()

    def start(self) -> None:
        if self._is_started or not (self._request.report or self._keeps_entry):
            return
        self._is_started = True
        deadline.start_thread(threading.Thread(target=self._run, daemon=True))

    def stop(self) -> None:
        """Return when the thread has nothing under way. A probe of a mount would pass for a process of the job's."""
        self._is_stopped = True
        self._news.set()
        if self._lock.locked():
            self._briefly(lambda: None)

    def conclude(self, outcome: Outcome) -> None:
        """Say what has changed since the last success, and save what is known, in case we are killed while cleaning."""
        if not self._judged.facts.is_rank:
            self.stop()
        if outcome.status and self._keeps_entry:
            self._briefly(partial(self._update, outcome, may_tell=True))

    def finish(self, outcome: Outcome) -> None:
        self.stop()
        if self._keeps_entry:
            self._briefly(partial(self._update, outcome))

    def report(self, facts: Facts, outcome: Outcome) -> None:
        """The facts are those of the rank whose outcome it is."""
        request = self._request
        # Of several ranks, the first to fail writes the report, and else rank 0. A forwarded one only tells of a fault.
        speaks_for_job = not facts.is_rank or (facts.rank.info.rank == 0 and not request.role)
        hangs = any(found.rule in documents.HANG_RULES for found in outcome.findings)
        if request.report and (speaks_for_job or outcome.first_failure or outcome.culprit or hangs):
            seen = self._briefly(self._observe_for_document) or WatchSummary()
            documents.write(
                request.report, self._document(outcome, seen) | {"command": masking.masked_words(request.argv)}
            )

    def _briefly(self, work: Callable[[], Answer]) -> Answer | None:
        def in_turn() -> Answer:
            with self._lock:
                return work()

        try:
            return None if self._is_stuck else deadline.within(_STEP_SECONDS, in_turn)
        except TimeoutError:
            self._is_stuck = True
        except Exception as error:
            self._complain(error)
        return None

    def _complain(self, error: Exception) -> None:
        if not (isinstance(error, OSError) or self._has_complained):
            self._has_complained = True
            self._say([preflight.own_trouble("keep this run's history", describe(error))])

    def _say(self, found: list[Finding]) -> list[Finding]:
        weighed = weigh(found, self._request.profile.table("rules"))
        messages.plainly(weighed, self._request.verbosity)
        return weighed

    def _run(self) -> None:
        pause = 0.02
        while True:
            self._news.wait(pause)
            self._news.clear()
            began, age = time.thread_time(), time.monotonic() - self._ready
            with self._lock:
                if self._is_stopped:
                    return
                try:
                    self._step(age)
                except Exception as error:
                    self._complain(error)
            affordable = min((time.thread_time() - began) / _CPU_SHARE, age / 5, _LONGEST_PAUSE)
            pause = max(_by_age(age, 0.2, 0.02, 5), affordable)

    def _step(self, age: float) -> None:
        """A finding is written at once. Other changes wait a little, and peaks of memory for long."""
        seen = self._observe()
        news = (seen.findings, seen.failures, seen.hang and seen.hang.is_told)
        state, waited = (self._observer.setup, seen.hang), time.monotonic() - self._written
        has_waited_out_stall = (
            self._stalled_at is not None and time.monotonic() > self._stalled_at + self._retry_seconds
        )
        is_due = (
            has_waited_out_stall
            or news != self._written_news
            or (state != self._written_state and waited > _by_age(age, 0.2, 0.5, 60))
            or waited > _by_age(age, 0.25, 60, 3600)
        )
        if not (is_due and age > _FIRST_WRITE_SECONDS and self._keeps_entry):
            return
        if has_waited_out_stall:
            self._stalled_at, self._retry_seconds = None, min(2 * self._retry_seconds, _LAST_RETRY_SECONDS)
            mounts.refresh()
        self._written, self._written_news, self._written_state = time.monotonic(), news, state
        # A rank that computes for long is told of too, but only as a fact, which has no fix.
        is_hanging = bool(seen.hang and seen.hang.is_told and seen.hang.finding.fix)
        self._update(None, may_tell=is_hanging)

    def _observe(self) -> WatchSummary:
        seen = self._summarize()
        with suppress(OSError):  # the job's files may go at any time
            self._observer.observe(seen)
        return seen

    def _observe_for_document(self) -> WatchSummary:
        self._logs = tuple(filter(None, (logs.marked(path, start) for path, start in self._streams.items())))
        return self._observe()

    def _update(self, outcome: Outcome | None, *, may_tell: bool = False) -> None:
        """Write the entry. Without an outcome, the job is running."""
        if self._stalled_at is not None:
            return
        seen = self._observe_for_document()
        fields = self._document(outcome, seen)
        try:
            if may_tell and self._changed is None and (not outcome or fields["outcome"].is_fault):
                self._tell_changes(codec.decode(Run, fields))
                fields = self._document(outcome, seen) if self._changed else fields
            self._store.write(self._name(fields["outcome"]), fields)
            self._retry_seconds = _FIRST_RETRY_SECONDS
        except TimeoutError:
            self._stalled_at = time.monotonic()

    def _tell_changes(self, run: Run) -> None:
        if recorded := self._store.successes(run.setup.program, self._started):
            from mpilaunch.history import changes, controller  # a job that succeeds at once does not pay for these

            successes = list(controller.without_failed(recorded, self._request.environ, _ASKING_SECONDS))
            if successes and (found := changes.since_success(run, successes)):
                self._changed = self._say([found])

    def _name(self, result: RunResult) -> retention.Name:
        facts, code = self._judged.facts, self._observer.setup.program
        # A loop makes a new program of `sh -c "task $i"` each time, and is an array in all but name.
        is_inline = " " in code.name and not code.path
        batch = _array(facts)[0] or facts.allocation.id or (self._directory if is_inline else "")
        states = {RunResult.UNFINISHED: retention.UNFINISHED, RunResult.SUCCEEDED: retention.SUCCEEDED}
        return retention.Name(
            started=int(self._started * 1000),
            job=facts.global_job,
            program=code.key,
            batch=text.digest(batch) if batch else code.key,
            state=states.get(result, retention.OTHER),
        )

    def _document(self, outcome: Outcome | None, seen: WatchSummary) -> dict[str, Any]:
        """Return the report, masked."""
        request, (facts, plan, before), now = self._request, self._judged, time.monotonic()
        result = self._result(outcome, seen) if outcome else RunResult.UNFINISHED
        outcome = outcome or Outcome(
            0,
            seen.findings,
            seconds=now - self._ready,
            first_failure=blame.first_failure(seen.failures),
            culprit=seen.hang and seen.hang.culprit,
            is_status_known=False,
        )
        fields = {
            "version": 1,
            **documents.of_run(facts, plan, request.profile, [*outcome.findings, *(self._changed or ()), *before]),
            "command": program.first_words(request.argv),
            "refused": self._judged.refused,
            "timings": {"launch": self._ready - self._began, "job": outcome.seconds, "total": now - self._began},
            **documents.of_outcome(outcome),
            "outcome": result,
            "standstill": seen.hang.finding._asdict() if seen.hang and result is not RunResult.SUCCEEDED else None,
            "run": documents.of_record(self._origin(seen)),
        }
        # The setup is masked already, and may have a thousand texts.
        peaks = {peak.rank: peak for peak in sorted([*seen.ranks, *self._observer.scheduled_peaks.values()])}
        added = {"setup": self._observer.setup, "ranks": list(peaks.values()), "is_truncated": False}
        return {**masking.masked_document(fields), **documents.of_record(added)}

    def _result(self, outcome: Outcome, seen: WatchSummary) -> RunResult:
        rules = {found.rule for found in outcome.findings}
        if not (outcome.status or outcome.is_status_known):
            return RunResult.ENDED
        has_got_on = seen.stood_until is not None and seen.stood_until < time.time() - _RECENT_SECONDS
        stood_still = not (rules.isdisjoint(_STANDSTILLS) or has_got_on)
        if not (outcome.status or outcome.was_interrupted):
            return RunResult.SUCCEEDED
        if not outcome.status:  # Hydra, and a program that saves on SIGTERM, may end with 0 though they are not done
            return RunResult.HUNG if stood_still else RunResult.INTERRUPTED
        if self._judged.refused:
            return RunResult.REFUSED
        # A job that is ended from outside loses its ranks in any order, and one may then fail for want of another.
        was_ended = outcome.was_interrupted or postmortem.was_asked_to_end(outcome.status) or _SCHEDULER in rules
        has_failed_itself = outcome.first_failure and outcome.first_failure == outcome.culprit and not was_ended
        if stood_still and not has_failed_itself:
            return RunResult.HUNG
        # The watch knows of a time limit from the scheduler. A quotation from the log may be of a preemption too.
        if "time-limit" in rules or any(found.rule == _SCHEDULER and not found.evidence for found in outcome.findings):
            return RunResult.TIMED_OUT
        return RunResult.INTERRUPTED if was_ended and not outcome.first_failure else RunResult.FAILED

    def _cluster(self, scheduler: str) -> str:
        """Asking may read the scheduler's configuration, so it is done once."""
        if scheduler not in self._clusters:
            self._clusters[scheduler] = schedulers.get(scheduler).cluster(LocalMachine(self._judged.facts.environ))
        return self._clusters[scheduler]

    def _origin(self, seen: WatchSummary) -> Origin:
        facts, us = self._judged.facts, processes.read(os.getpid())
        allocation = facts.allocation if facts.allocation.id else seen.allocation
        scheduler = schedulers.get(allocation.scheduler)
        return Origin(
            started=self._started,
            updated=time.time(),
            host=facts.host.name,
            directory=self._directory,
            scheduler=allocation.scheduler,
            allocation=allocation.id,
            element=_array(facts)[1],
            boot=facts.host.boot,
            pid_namespace=facts.host.pid_namespace,
            pid=os.getpid(),
            pid_start=us.start if us else 0,
            logs=self._logs,
            cluster=self._cluster(allocation.scheduler),
            step=facts.environ.get(scheduler.step_variable, "") if facts.rank.launcher == scheduler.launcher else "",
        )


def _array(facts: Facts) -> tuple[str, str]:
    """Return the id of the job's array, and its own name in it. Both are empty outside any."""
    environ, allocation = facts.environ, facts.allocation
    scheduler = schedulers.get(allocation.scheduler)
    ids = [environ.get(name, "") for name in scheduler.array_variables]
    if ids and all(ids):
        return ids[0], "_".join(ids)
    index = environ.get(scheduler.index_variable, "")
    return (allocation.id, f"{allocation.id}.{index}") if index.isdigit() and index != "0" else ("", "")
