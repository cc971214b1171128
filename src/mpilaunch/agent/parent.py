"""The agent as the job's parent, from its start until it has been cleaned up."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from mpilaunch.agent import aftermath, cleanup_daemon
from mpilaunch.agent.aftermath import Recording, guarded
from mpilaunch.agent.family import Family
from mpilaunch.agent.prepare import Prepared
from mpilaunch.agent.signals import Supervisor
from mpilaunch.agent.time_limit import TimeLimit
from mpilaunch.errors import TIME_LIMIT
from mpilaunch.explain.postmortem import ResourceMonitor
from mpilaunch.facts import execute
from mpilaunch.front import inheritance, own_process
from mpilaunch.front.parent import INTERRUPTS
from mpilaunch.integrations import mpi, schedulers
from mpilaunch.model.enums import Hint, Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.outcome import Ending, NodeComparison, Outcome
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.output import messages
from mpilaunch.system import deadline, mounts, processes
from mpilaunch.system.processes import Process

if TYPE_CHECKING:
    from mpilaunch.history.recorder import Recorder
    from mpilaunch.watch.thread import Watch

_INSTANT_SECONDS = 0.01


class NotStarted(Exception):
    """mpilaunch could not become the job's parent. What was prepared for the job has been removed."""


class ParentAgent:
    def __init__(self, request: Request, facts: Facts, plan: Plan, prepared: Prepared) -> None:
        """Start the job. Signals must be blocked."""
        self._request, self._facts, self._plan, self._prepared = request, facts, plan, prepared
        self._family = Family(prepared, os.getpid())
        self._daemon: Process | None = None
        self._watch: Watch | None = None
        exec_job = partial(execute.exec_or_explain, plan.argv, plan.environ, plan.limits)
        try:
            inherited = processes.descriptors("self")
            directories = partial(aftermath.watched_directories, facts, prepared)
            self._monitor = deadline.within(aftermath.STEP_SECONDS, lambda: ResourceMonitor(directories()))
            self._start_daemon()
            self._job = Supervisor(
                request.argv, exec_job, request.profile["mpi.term_wait"], apart=_may_kill_its_group(facts)
            )
        except Exception as error:
            with suppress(Exception):  # the caller warns of the first error
                deadline.within(aftermath.STEP_SECONDS, partial(self._clean_up, success=True))
            raise NotStarted from error
        self._family.command = self._job.pid
        started = processes.read(self._job.pid)
        prepared.record.note("command", parent=os.getpid(), pid=self._job.pid, start=started.start if started else 0)
        self._job.release()
        _close_pipes({fd: target for fd, target in inherited.items() if f"/dev/fd/{fd}" != request.report})

    def stay(
        self,
        compare_nodes: NodeComparison | None = None,
        recording: Recording | None = None,
        *,
        post_mortem: bool = True,
    ) -> Outcome:
        command, request = self._job, self._request
        recorder = self._start_watching(recording)
        limit = self._wait()
        seconds = time.monotonic() - command.began
        command.mirrors_stops = False
        command.witness.dismiss()
        mounts.refresh()
        has_ended = command.status is not None
        own_status = TIME_LIMIT if command.status is None else os.waitstatus_to_exitcode(command.status)
        outcome = self._conclude(Outcome(own_status, seconds=seconds), limit)
        # A launch that the watch has ended inside a script has been explained.
        is_explained = self._watch and self._watch.has_ended_launch and outcome.status != own_status and not limit
        if outcome.status and (has_ended or limit) and post_mortem and not is_explained:
            outcome = self._explain(outcome, limit, compare_nodes)
        if self._watch and has_ended and outcome.status and not (outcome.first_failure or command.was_interrupted):
            only = guarded(
                "tell how it failed", partial(self._watch.failure_of_only_rank, command.pid, own_status), request
            )
            outcome = outcome._replace(first_failure=only, culprit=outcome.culprit or only)
        if recorder:
            recorder.conclude(outcome)
        outcome = self._finish(outcome, has_ended=has_ended)
        # A launcher answers the end of its ranks with dozens of lines, and people read a log from its end.
        needs_summary = outcome.status and not limit
        if needs_summary and self._watch and (sentence := self._watch.summary(outcome.status, outcome.first_failure)):
            messages.summary(sentence, request.verbosity)
        return outcome

    def _start_watching(self, recording: Recording | None) -> Recorder | None:
        command, request = self._job, self._request
        command.wait(_INSTANT_SECONDS)
        if command.status != 0 or request.expect:  # of a job that has succeeded at once, there is nothing to tell
            self._watch = guarded("watch the job", partial(self._make_watch, os.getpid()), request)
        if self._watch:
            command.on_warning = self._watch.note_signal
            self._watch.start()
        recorder = recording.recorder if recording else None
        if recorder:
            recorder.follow(self._watch, self._monitor)
            if command.status is None:
                recorder.start()
        return recorder

    def _finish(self, outcome: Outcome, *, has_ended: bool) -> Outcome:
        """End what is left of the job and clean up. Return the outcome with what had leaked."""
        command, request = self._job, self._request
        if not has_ended:
            self._family.end(whole=True)
        elif outcome.status < 0 and self._facts.position is Position.DAEMON and _is_schedulers_task():
            self._family.end_inner_daemon()
        items = self._family.remover.items
        items.clear()  # what was ended here did not leak
        command.reap()
        was_killed = command.status is not None and cleanup_daemon.was_killed(os.waitstatus_to_exitcode(command.status))
        guarded("clean up", partial(self._clean_up, success=outcome.status == 0, was_killed=was_killed), request)
        command.reap()
        return aftermath.with_cleanup(outcome, items, request._replace(fail_on_leak=request.fail_on_leak and has_ended))

    def _make_watch(self, root: int) -> Watch:
        return aftermath.FollowedJob(self._request, self._facts, self._plan, self._monitor).make_watch(
            self._prepared.record, [root]
        )

    def _wait(self) -> Finding | None:
        """Until the job has ended, or has to be. Return the limit that it has reached, if that is the reason."""
        time_limit = TimeLimit(self._request.timeout)
        while self._job.wait(min(self._monitor.measure(), time_limit.pause)) is None:
            if self._watch and self._watch.orders_end:
                return None
            if limit := time_limit.reached():
                return limit
        return None

    def _conclude(self, outcome: Outcome, limit: Finding | None) -> Outcome:
        """Add what the watch knows, which may change the status."""
        watch = self._watch
        if not watch:
            return outcome
        watch.stop()
        was_interrupted = self._job.was_interrupted or bool(limit) or not signal.sigpending().isdisjoint(INTERRUPTS)
        reaped = {pid: os.waitstatus_to_exitcode(status) for pid, status in self._job.reaped.items()}
        conclude = partial(watch.conclude, outcome.status, reaped, was_interrupted=was_interrupted)
        status, first = guarded("tell which rank failed first", conclude, self._request) or (outcome.status, None)
        if not limit:
            last_words = partial(watch.say_last_words, status, first, was_interrupted=was_interrupted)
            guarded("tell where the job stood", last_words, self._request)
        return outcome._replace(
            status=status,
            findings=tuple(watch.findings),
            first_failure=first,
            culprit=watch.culprit,
            samples=watch.samples,
            was_interrupted=was_interrupted if status else self._job.was_cut_short,
        )

    def _explain(self, outcome: Outcome, limit: Finding | None, compare_nodes: NodeComparison | None) -> Outcome:
        rules = tuple(finding.rule for finding in outcome.findings)
        was_interrupted, began = self._job.was_interrupted, self._monitor.began
        # A victim's abort is no crash that needs explaining.
        first = None if outcome.culprit and outcome.culprit != outcome.first_failure else outcome.first_failure
        ending = Ending(outcome.status, outcome.seconds, first, rules, was_interrupted, began)
        failed = aftermath.FollowedJob(
            self._request, self._facts, self._plan, self._monitor, self._watch, compare_nodes
        )
        return outcome._replace(findings=(*outcome.findings, *failed.explain(ending, limit, self._family.current)))

    def _start_daemon(self, *, with_watch: bool = False) -> None:
        """A launcher's daemon may detach and leave us nothing to wait for. Then our own daemon watches its ranks."""
        make_watch = self._make_watch if with_watch and self._facts.position is Position.DAEMON else None
        self._daemon = self._daemon or cleanup_daemon.start(self._prepared, detach=False, make_watch=make_watch)
        self._family.daemon_pid = self._daemon.pid if self._daemon else 0

    def _dismiss_daemon(self) -> None:
        cleanup_daemon.dismiss(self._daemon)
        self._daemon = None

    def _clean_up(self, *, success: bool, was_killed: bool = False) -> None:
        """Clean up, or leave the daemon to do it when the last user of the job's directories ends."""
        held = self._prepared.record
        held.note("end", pid=os.getpid(), success=success, killed=was_killed)
        # With the daemon gone, one system call tells whether there is anything to search for.
        self._dismiss_daemon()
        survivors = []
        if own_process.has_children():
            self._start_daemon(with_watch=True)
            # Nothing outlives pid 1, not even the daemon.
            survivors = self._family.end(whole=os.getpid() == 1, was_killed=was_killed)
        pids = self._job.reaped if self._family.command else ()
        left = cleanup_daemon.finish(self._prepared, self._family.remover, pids, survivors)
        if left and left.remain:
            self._start_daemon(with_watch=True)
        else:
            self._dismiss_daemon()


def _may_kill_its_group(facts: Facts) -> bool:
    is_spawning_singleton = facts.position is Position.SINGLETON and Hint.SPAWNS in facts.hints
    return is_spawning_singleton and any(mpi.get(library.vendor).singleton_kills_group for library in facts.libraries)


def _close_pipes(inherited: dict[int, str]) -> None:
    """When the job closes a pipe, its other end must see that. Files stay open: closing one could drop a lock."""
    for fd, target in inherited.items():
        if fd != 2 and target.startswith(("pipe:", "socket:")):
            with suppress(OSError):
                os.close(fd)
    inheritance.fill_standard_descriptors()


def _is_schedulers_task() -> bool:
    """A scheduler kills what is left of a task as soon as we exit, our clean-up daemon included."""
    parent = processes.read(os.getppid())
    return any(parent and parent.name == scheduler.task_parent for scheduler in schedulers.ALL)
