"""Staying with the job as its parent, from its start until it has been cleaned up."""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from mpilaunch import units
from mpilaunch.diagnose import postmortem
from mpilaunch.diagnose.resources import ResourceMonitor
from mpilaunch.errors import REFUSED, TIME_LIMIT, describe
from mpilaunch.integrations import mpi, schedulers
from mpilaunch.model.enums import Hint, Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding, weigh
from mpilaunch.model.machine import SHM
from mpilaunch.model.outcome import Ending, NodeComparison, Outcome
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.output import messages
from mpilaunch.rules import launch as rules
from mpilaunch.supervise import execute, forks, inheritance, launch_end, teardown, term_delay
from mpilaunch.supervise.prepared import Prepared
from mpilaunch.supervise.signal_loop import INTERRUPTS, Supervisor
from mpilaunch.supervise.teardown import JobProcesses
from mpilaunch.supervise.watch.load import make_watch
from mpilaunch.system import deadline, linux, mounts, processes
from mpilaunch.text import say

if TYPE_CHECKING:
    from mpilaunch.supervise.watch.thread import Watch

_INSTANT_SECONDS = 0.01
Result = TypeVar("Result")
_STEP_SECONDS = 10
_SIGNAL_BASE = 128


class NotStarted(Exception):
    """mpilaunch could not become the job's parent. What was prepared for the job has been removed."""


def supervise(
    request: Request,
    facts: Facts,
    plan: Plan,
    prepared: Prepared,
    signals: inheritance.Signals,
    compare_nodes: NodeComparison | None = None,
    *,
    post_mortem: bool = True,
) -> Outcome:
    job, members, monitor = _start(request, facts, plan, prepared, signals)
    return stay(request, facts, plan, job, members, monitor, compare_nodes, post_mortem=post_mortem)


def stay(
    request: Request,
    facts: Facts,
    plan: Plan,
    job: Supervisor,
    members: JobProcesses,
    monitor: ResourceMonitor,
    compare_nodes: NodeComparison | None = None,
    *,
    post_mortem: bool = True,
) -> Outcome:
    """With a job that has been started."""
    watch = None
    job.wait(_INSTANT_SECONDS)
    if job.status != 0 or request.expect:  # of a job that has succeeded at once, there is nothing to tell
        watch = _guarded(
            "watch the job", partial(make_watch, request, facts, plan, members.prepared.record, os.getpid()), request
        )
    if watch:
        watch.start()
    limit = _wait(job, members, monitor, watch, request)
    seconds = time.monotonic() - job.began
    job.detector.dismiss()
    mounts.refresh()
    has_ended = job.status is not None
    status = os.waitstatus_to_exitcode(job.status) if job.status is not None else TIME_LIMIT
    first_failure, found, own_status = None, [], status
    if watch:
        watch.stop()
        was_interrupted = job.was_interrupted or bool(limit) or not signal.sigpending().isdisjoint(INTERRUPTS)
        conclude = partial(watch.conclude, status, job.reaped, was_interrupted=was_interrupted)
        status, first_failure = _guarded("tell which rank failed first", conclude, request) or (status, None)
        found += watch.findings
    # A rank that was ended for another's crash has been given that one's status, and has nothing to add.
    has_followed = facts.is_rank and status > _SIGNAL_BASE and postmortem.was_asked_to_end(own_status)
    is_explained = watch and watch.has_ended_launch and status != own_status and not limit
    if status and (has_ended or limit) and post_mortem and not (has_followed or is_explained):
        rules = tuple(each.rule for each in found)
        ending = Ending(status, seconds, first_failure, rules, job.was_interrupted, monitor.began)
        found += _explain(request, facts, plan, ending, limit, members, monitor, watch, compare_nodes)
    if not has_ended:
        members.end_processes(whole=True)
    elif status < 0 and facts.position is Position.DAEMON and _is_schedulers_task():
        members.end_inner_daemon()
    members.remover.items.clear()  # what was ended here did not leak
    job.reap()
    was_killed = launch_end.was_killed(job.status)
    _guarded("clean up", lambda: members.close(success=status == 0, was_killed=was_killed, pids=job.reaped), request)
    job.reap()
    items = tuple(members.remover.items)
    messages.cleaned(items, request.verbosity)
    leaks = teardown.leaks(items) if request.fail_on_leak and has_ended else []
    if leaks:
        say(f"--fail-on-leak: the job left {', '.join(item.name for item in leaks)}")
    return Outcome(status or (REFUSED if leaks else 0), tuple(found), items, seconds, first_failure)


def _start(
    request: Request, facts: Facts, plan: Plan, prepared: Prepared, signals: inheritance.Signals
) -> tuple[Supervisor, JobProcesses, ResourceMonitor]:
    exec_job = partial(execute.exec_or_explain, plan.argv, plan.environ, signals, plan.limits)
    term_wait = request.profile["mpi.term_wait"]
    delay_term = partial(term_delay.warn_ranks, term_wait) if term_wait else None
    # A launcher's daemon may detach and leave us nothing to wait for. Then our own daemon watches its ranks.
    is_daemon = facts.position is Position.DAEMON
    members = JobProcesses(prepared, partial(make_watch, request, facts, plan, prepared.record) if is_daemon else None)
    try:
        inherited = processes.descriptors("self")
        monitor = deadline.within(_STEP_SECONDS, lambda: ResourceMonitor(watched_directories(facts, prepared)))
        members.start_cleanup_daemon()
        linux.adopt_orphans()
        job = Supervisor(request.argv, exec_job, delay_term, apart=_may_kill_its_group(facts))
    except Exception as error:
        _guarded("clean up", lambda: members.close(success=True), request, quietly=True)
        raise NotStarted from error
    members.command = job.pid
    started = processes.read(job.pid)
    prepared.record.note("command", parent=os.getpid(), pid=job.pid, start=started.start if started else 0)
    job.release()
    if not facts.is_rank:  # a launcher takes the end of PMI_FD for the end of its rank
        _close_pipes({fd: target for fd, target in inherited.items() if f"/dev/fd/{fd}" != request.report})
    return job, members, monitor


def watched_directories(facts: Facts, prepared: Prepared) -> list[str]:
    """A shared file system is left out, since it could hang the loop that passes signals on."""
    tmpdir = prepared.launch.tmpdir
    local = [disk.path for disk in facts.disks.values() if not disk.shared and mounts.is_local(disk.path)]
    holding = [path for path in local if tmpdir == path or tmpdir.startswith(f"{path}/mpilaunch-")]
    return [*filter(mounts.is_local, [SHM]), *holding[:1]]


def _may_kill_its_group(facts: Facts) -> bool:
    is_spawning_singleton = facts.position is Position.SINGLETON and Hint.SPAWNS in facts.hints
    return is_spawning_singleton and any(mpi.get(each.vendor).singleton_kills_group for each in facts.libraries)


def _close_pipes(inherited: dict[int, str]) -> None:
    """When the job closes a pipe, its other end must see that. Files stay open: closing one could drop a lock."""
    for fd, target in inherited.items():
        if fd != 2 and target.startswith(("pipe:", "socket:")):
            with suppress(OSError):
                os.close(fd)
    forks.fill_standard_descriptors()


def _wait(
    job: Supervisor, members: JobProcesses, monitor: ResourceMonitor, watch: Watch | None, request: Request
) -> Finding | None:
    """Until the job has ended, or has to be. Return the limit that it has reached, if that is the reason."""
    until = time.monotonic() + (request.timeout or math.inf)
    stall = None
    if request.stall_timeout:
        from mpilaunch.supervise.stall import Stall  # other jobs do not pay for this import

        stall = Stall(request.stall_timeout, request.profile["watch.silence"])
    while job.wait(min(monitor.look(), until - time.monotonic(), stall.pause if stall else math.inf)) is None:
        if watch and watch.orders_end:
            return None
        if time.monotonic() >= until:
            message = f"the time limit of {units.format_duration(request.timeout or 0)} is over; ending the job"
            return finding("time-limit", Severity.ERROR, message)
        if stall and stall.is_due and not (watch and watch.judges_stalls) and (found := stall.look(members.current())):
            if found.severity is Severity.ERROR:
                return found
            messages.plainly(weigh([found], request.profile.table("rules")), request.verbosity)
    return None


def _explain(
    request: Request,
    facts: Facts,
    plan: Plan,
    ending: Ending,
    limit: Finding | None,
    members: JobProcesses,
    monitor: ResourceMonitor,
    watch: Watch | None,
    compare_nodes: NodeComparison | None,
) -> list[Finding]:
    """Say why the job failed. This comes before cleaning, which takes evidence away."""

    def places(reached: Finding) -> Finding:
        return reached._replace(
            evidence=tuple((watch and watch.picture()) or postmortem.whereabouts(members.current()))
        )

    def causes(shortages: list[Finding]) -> list[Finding]:
        from mpilaunch.diagnose import causes  # a job that succeeds does not pay for these imports
        from mpilaunch.rules import frameworks

        found = causes.of(facts, plan, ending, monitor, shortages, compare_nodes)
        return frameworks.for_this_job(found, facts, plan, request, ending.status)

    step, found = "examine the failed job", []
    if limit:
        limit = _guarded(step, partial(places, limit), request) or limit
    if not postmortem.was_asked_to_end(ending.status):
        shortages = _guarded(step, lambda: postmortem.shortages(monitor), request) or []
        found = _guarded(step, partial(causes, shortages), request) or shortages
    found += [limit] if limit else []
    found = weigh(rules.located(found, facts), request.profile.table("rules"))
    messages.findings(found, facts, plan.state_dir, request.verbosity, afterwards=True)
    return found


def _guarded(step: str, work: Callable[[], Result], request: Request, *, quietly: bool = False) -> Result | None:
    """Once the job has started, nothing that goes wrong here may end it or change its status."""
    try:
        return deadline.within(_STEP_SECONDS, work)
    except Exception as error:
        if not quietly:
            trouble = weigh([rules.own_trouble(step, describe(error))], request.profile.table("rules"))
            messages.plainly(trouble, request.verbosity)
        return None


def _is_schedulers_task() -> bool:
    """A scheduler kills what is left of a task as soon as we exit, our clean-up daemon included."""
    parent = processes.read(os.getppid())
    return any(parent and parent.name == scheduler.task_parent for scheduler in schedulers.ALL)
