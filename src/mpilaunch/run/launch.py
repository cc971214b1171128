"""The launch sequence: inspect, plan, prepare, verify, run, clean."""

from __future__ import annotations

import os
import signal
from contextlib import suppress
from typing import NamedTuple

from mpilaunch import homes, linux, units
from mpilaunch import plan as planning
from mpilaunch.cache import Cache
from mpilaunch.clean import sweep
from mpilaunch.errors import REFUSED, TIME_LIMIT, Error
from mpilaunch.facts import host, processes
from mpilaunch.facts.model import Facts
from mpilaunch.plan.draft import Plan
from mpilaunch.profile.model import Profile
from mpilaunch.rules import finding, startup
from mpilaunch.rules.finding import Finding
from mpilaunch.run import become, ending, helpers, inspection, prepare, report, watcher
from mpilaunch.run.prepare import Prepared
from mpilaunch.run.supervisor import Supervisor
from mpilaunch.text import say


class Request(NamedTuple):
    argv: list[str]
    environ: dict[str, str]
    profile: Profile
    expect: int | None = None
    strict: bool = False
    exec: bool = False
    timeout: float | None = None
    fail_on_leak: bool = False
    verbosity: int = report.NORMAL
    role: str = ""  # if the first node started this launch


class Judged(NamedTuple):
    facts: Facts
    plan: Plan
    findings: list[Finding]

    @property
    def refused(self) -> bool:
        return any(each.severity == "error" for each in self.findings)


def judge(request: Request, *, contested: bool = False, dry_run: bool = False) -> Judged:
    """A dry run changes nothing, and so cannot try MPI's start-up."""
    profile = request.profile
    facts = inspection.gather(
        request.argv,
        request.environ,
        profile,
        expect=request.expect,
        role=request.role,
        contested=contested,
        dry_run=dry_run,
    )
    plan = planning.make(facts, profile)
    become.locate(request.argv[0], plan.environ)

    def weighed(found: list[Finding]) -> Judged:
        return Judged(facts, plan, finding.weigh(found, profile.table("rules"), strict=request.strict))

    found = plan.findings + startup.check(facts, plan.environ)
    if dry_run or weighed(found).refused or not any(each.target.python or each.libmpi for each in facts.subjects):
        return weighed(found)
    from mpilaunch.run import probe

    def start(argv: list[str], environ: dict[str, str]) -> int:
        return run(
            Request(argv, environ, probe.profile_for_trial(profile), verbosity=report.QUIET), become.take_signals()
        )

    return weighed(found + probe.verify(facts, plan.environ, profile, Cache(plan.home), start))


def run(request: Request, signals: become.Signals) -> int:
    """Return the exit status, or minus the signal to die of. With --exec, return only on failure."""
    here = host.gather()
    if here.supervised:
        # First, since a dead job's files may be why a directory is full.
        report.cleaned(sweep.run(here, prepare.segment_kinds(request.profile)), request.verbosity, earlier=True)
    judged, prepared = _prepare(request)
    facts, plan, _ = judged
    if request.verbosity == report.VERBOSE and not (facts.position == "rank" and facts.place.info.local_rank):
        say(*report.plan_lines(facts, plan, request.profile.name))
    report.findings(judged.findings, facts, plan.home, request.verbosity)
    if judged.refused and request.role:
        raise Error("this node is unfit")
    if judged.refused:
        return REFUSED
    if not prepared:
        become.become(plan.argv, plan.environ, signals, plan.limits)
    needs_parent = request.timeout is not None or request.fail_on_leak
    # With a parent between Hydra and a rank, a rank's exit status can turn into 9.
    under_hydra = facts.position == "rank" and facts.place.launcher == "hydra" and not needs_parent
    if request.exec or under_hydra:
        watcher.start(prepared, detach=True, under_hydra=under_hydra)
        become.become(plan.argv, plan.environ, signals, plan.limits)
    return _supervise(request, plan, prepared, signals)


def _prepare(request: Request) -> tuple[Judged, Prepared | None]:
    for contested in (False, True):
        judged = judge(request, contested=contested)
        if judged.refused:
            return judged, None
        try:
            if judged.facts.host.supervised:
                # From here on a signal must wait until there is someone to clean up after it.
                signal.pthread_sigmask(signal.SIG_BLOCK, helpers.ALL_SIGNALS)
                return judged, prepare.prepare(judged.facts, judged.plan, request.profile)
            if request.timeout is not None or request.fail_on_leak:
                raise Error("--timeout and --fail-on-leak need Linux, with /proc mounted")
            for directory in judged.plan.directories:
                homes.make_private(directory.path)
            return judged, None
        except OSError as error:
            problem = f"cannot create {error.filename}: {error.strerror}"
    raise Error(f"{problem}; point TMPDIR, tmpdir.candidates or session_dir.candidates elsewhere")


def _supervise(request: Request, plan: Plan, prepared: Prepared, signals: become.Signals) -> int:
    def become_job() -> int:
        try:
            become.become(plan.argv, plan.environ, signals, plan.limits)
        except Error as error:
            say(*error.lines)
            return error.status or REFUSED

    inherited = processes.descriptors("self")
    custody = ending.Custody(prepared)
    linux.adopt_orphans()
    try:
        job = Supervisor(become_job)
    except OSError:
        custody.close(success=True)
        raise
    custody.command = job.pid
    started = processes.read(job.pid)
    prepared.record.note("command", parent=os.getpid(), pid=job.pid, start=started.start if started else 0)
    job.release()
    if prepared.launch.position != "rank":
        _let_go(inherited)
    status = job.wait(request.timeout)
    job.witness.dismiss()
    if status is None:
        say(f"the time limit of {units.format_duration(request.timeout or 0)} is over; ending the job")
        custody.end_processes(whole=True)
        custody.remover.items.clear()
        job.reap()
    items = custody.close(success=status == 0, pids=job.reaped)
    job.reap()
    report.cleaned(items, request.verbosity)
    if status is None:
        return TIME_LIMIT
    leaks = ending.leaks(items) if request.fail_on_leak else []
    if leaks:
        say(f"--fail-on-leak: the job left {', '.join(item.name for item in leaks)}")
    return os.waitstatus_to_exitcode(status) or (REFUSED if leaks else 0)


def _let_go(inherited: dict[int, str]) -> None:
    """When the job closes a pipe, its other end must see that. Closing a file could drop a lock."""
    for fd, target in inherited.items():
        if fd != 2 and target.startswith(("pipe:", "socket:")):
            with suppress(OSError):
                os.close(fd)
    helpers.fill_standard_descriptors()
