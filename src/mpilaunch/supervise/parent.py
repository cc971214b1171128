"""Staying with the job as its parent, from its start until it has been cleaned up."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.clean.remove import Item
from mpilaunch.errors import REFUSED, TIME_LIMIT, Error
from mpilaunch.launch.prepare import Prepared
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding, weigh
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.output import messages
from mpilaunch.supervise import execute, forks, teardown
from mpilaunch.supervise.monitor import ResourceMonitor, Stall
from mpilaunch.supervise.signal_loop import Supervisor
from mpilaunch.system import linux, processes
from mpilaunch.system.disks import SHM
from mpilaunch.text import say


class Outcome(NamedTuple):
    status: int  # negative for a signal to die of
    findings: Sequence[Finding] = ()
    items: Sequence[Item] = ()
    seconds: float = 0  # from the command's start to its end


def attend(request: Request, facts: Facts, plan: Plan, prepared: Prepared, signals: execute.Signals) -> Outcome:
    # A shared file system could hang the loop that passes signals on.
    tmpdirs = [disk.path for disk in facts.disks.values() if not disk.shared and _holds(disk.path, prepared)]
    vitals, began = ResourceMonitor([SHM, *tmpdirs[:1]]), time.monotonic()
    job, custody = _start(plan, prepared, signals, request)
    limit = _wait(job, custody, vitals, request)
    seconds = time.monotonic() - began
    job.witness.dismiss()
    status = TIME_LIMIT if job.status is None else os.waitstatus_to_exitcode(job.status)
    found: list[Finding] = []
    if status:
        from mpilaunch.diagnose import postmortem

        found = postmortem.causes(vitals, status, is_rank=facts.position == "rank")
        found += [limit._replace(evidence=tuple(postmortem.whereabouts(custody.members())))] if limit else []
        found = weigh(found, request.profile.table("rules"))
        messages.findings(found, facts, plan.home, request.verbosity, afterwards=True)
    if limit:
        custody.end_processes(whole=True)
    elif status < 0 and facts.position == "daemon" and _is_slurms_task():
        custody.end_inner_daemon()
    custody.remover.items.clear()  # what was ended here did not leak
    job.reap()
    items = custody.close(success=status == 0, pids=job.reaped)
    job.reap()
    messages.cleaned(items, request.verbosity)
    leaks = teardown.leaks(items) if request.fail_on_leak and not limit else []
    if leaks:
        say(f"--fail-on-leak: the job left {', '.join(item.name for item in leaks)}")
    return Outcome(status or (REFUSED if leaks else 0), found, items, seconds)


def _is_slurms_task() -> bool:
    """A signal ends only the outer of PRRTE's two daemons. Slurm kills the rest, and our watcher, as we exit."""
    parent = processes.read(os.getppid())
    return bool(parent and parent.name == "slurmstepd")


def _holds(path: str, prepared: Prepared) -> bool:
    return prepared.launch.tmpdir == path or prepared.launch.tmpdir.startswith(f"{path}/mpilaunch-")


def _start(
    plan: Plan, prepared: Prepared, signals: execute.Signals, request: Request
) -> tuple[Supervisor, teardown.JobProcesses]:
    def become_job() -> int:
        try:
            execute.become(plan.argv, plan.environ, signals, plan.limits)
        except Error as error:
            say(*error.lines)
            return error.status or REFUSED

    inherited = {fd: to for fd, to in processes.descriptors("self").items() if f"/dev/fd/{fd}" != request.report}
    custody = teardown.JobProcesses(prepared)
    linux.adopt_orphans()
    try:
        job = Supervisor(become_job, request.profile["mpi.term_wait"] or 0)
    except OSError:
        custody.close(success=True)
        raise
    custody.command = job.pid
    started = processes.read(job.pid)
    prepared.record.note("command", parent=os.getpid(), pid=job.pid, start=started.start if started else 0)
    job.release()
    if prepared.launch.position != "rank":
        _let_go(inherited)
    return job, custody


def _wait(job: Supervisor, custody: teardown.JobProcesses, vitals: ResourceMonitor, request: Request) -> Finding | None:
    """Return the limit that was reached, if the job is still running."""
    deadline = time.monotonic() + (request.timeout or float("inf"))
    stall = Stall(request.stall_timeout) if request.stall_timeout else None
    while job.wait(min(vitals.look(), deadline - time.monotonic(), stall.pause if stall else 60)) is None:
        if time.monotonic() >= deadline:
            message = f"the time limit of {units.format_duration(request.timeout or 0)} is over; ending the job"
            return finding("time-limit", "error", message)
        if stall and stall.is_due and stall.is_over(custody.members()):
            message = f"the job has done nothing for {units.format_duration(stall.seconds)}; ending it"
            return finding("stalled", "error", message)
    return None


def _let_go(inherited: dict[int, str]) -> None:
    """When the job closes a pipe, its other end must see that. Closing a file could drop a lock."""
    for fd, target in inherited.items():
        if fd != 2 and target.startswith(("pipe:", "socket:")):
            with suppress(OSError):
                os.close(fd)
    forks.fill_standard_descriptors()
