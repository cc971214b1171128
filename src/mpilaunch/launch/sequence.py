"""The launch sequence: inspect, plan, verify, prepare, run, clean."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from mpilaunch import plan as planning
from mpilaunch.clean import kinds, sweep
from mpilaunch.errors import REFUSED, Error
from mpilaunch.inspection import gather
from mpilaunch.launch import prepare
from mpilaunch.launch.prepare import Prepared
from mpilaunch.model import finding
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.model.request import QUIET, VERBOSE, Request
from mpilaunch.output import messages
from mpilaunch.rules import startup
from mpilaunch.state import state_dirs
from mpilaunch.state.cache import Cache
from mpilaunch.supervise import cleanup_daemon, execute, forks, parent
from mpilaunch.system import host
from mpilaunch.text import say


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
    facts = gather.facts(
        request.argv,
        request.environ,
        profile,
        expect=request.expect,
        role=request.role,
        contested=contested,
        dry_run=dry_run,
    )._replace(has_limit=request.has_limit)
    plan = planning.make(facts, profile)
    execute.locate(request.argv[0], plan.environ)
    if request.stall_timeout and not facts.stays_here and not facts.command.container:
        raise Error("--stall-timeout sees only this node's processes; put mpilaunch inside the launcher instead")

    def weighed(found: list[Finding]) -> Judged:
        return Judged(facts, plan, finding.weigh(found, profile.table("rules"), strict=request.strict))

    found = profile.findings + plan.findings + startup.check(facts, plan.environ)
    if facts.node:
        from mpilaunch.rules import node

        found += node.check(facts, facts.node, facts.variables(plan.environ), plan.soft_limits(facts.host))
    if dry_run or weighed(found).refused or not any(each.target.python or each.libmpi for each in facts.subjects):
        return weighed(found)
    from mpilaunch.launch import trial_run

    return weighed(found + trial_run.verify(facts, plan.environ, profile, Cache(plan.home), trial_starter(profile)))


def trial_starter(profile: Profile) -> Callable[[list[str], dict[str, str]], int]:
    from mpilaunch.launch import trial_run

    changed = trial_run.profile_for_trial(profile)
    return lambda argv, environ: run(Request(argv, environ, changed, verbosity=QUIET), execute.take_signals())


def begin(request: Request) -> tuple[Judged, Prepared | None]:
    """All that comes before the job. Where there is something to clean up after, signals are left blocked."""
    here = host.gather()
    if here.supervised:
        # First, since a dead job's files may be why a directory is full.
        messages.cleaned(sweep.run(here, kinds.segments(request.profile)), request.verbosity, earlier=True)
    judged, prepared = _prepare(request)
    facts, plan, _ = judged
    if request.verbosity == VERBOSE and not (facts.position == "rank" and facts.place.info.local_rank):
        say(*messages.plan_lines(facts, plan, request.profile.name))
    messages.findings(judged.findings, facts, plan.home, request.verbosity)
    if judged.refused and request.role:
        raise Error("this node is unfit")
    return judged, prepared


def run(request: Request, signals: execute.Signals) -> int:
    """Return the exit status, or minus the signal to die of. With --exec, return only on failure."""
    began = time.monotonic()
    judged, prepared = begin(request)
    facts, plan, _ = judged
    ready = time.monotonic()
    outcome = parent.Outcome(REFUSED) if judged.refused else _start(request, judged, prepared, signals)
    if request.report and not (facts.position == "rank" and facts.place.info.rank):
        from mpilaunch.output import documents

        timings = {"launch": ready - began, "job": outcome.seconds, "total": time.monotonic() - began}
        fields = documents.of_plan(facts, plan, request.profile.name, [*outcome.findings, *judged.findings])
        fields |= {"command": request.argv, "refused": judged.refused, "timings": timings}
        fields |= documents.of_outcome(outcome.status, outcome.items)
        documents.write(request.report, fields, {**request.environ, **plan.environ})
    return outcome.status


def _start(request: Request, judged: Judged, prepared: Prepared | None, signals: execute.Signals) -> parent.Outcome:
    facts, plan, _ = judged
    # With a parent between Hydra and a rank, a rank's exit status can turn into 9.
    under_hydra = facts.is_hydra_rank and not request.needs_parent
    if prepared and not (request.exec or under_hydra):
        return parent.attend(request, facts, plan, prepared, signals)
    if prepared:
        cleanup_daemon.start(prepared, detach=True, under_hydra=under_hydra)
    return execute.become(plan.argv, plan.environ, signals, plan.limits)


def _prepare(request: Request) -> tuple[Judged, Prepared | None]:
    for contested in (False, True):
        judged = judge(request, contested=contested)
        if judged.refused:
            return judged, None
        try:
            if judged.facts.host.supervised:
                # From here on a signal must wait until there is someone to clean up after it.
                signal.pthread_sigmask(signal.SIG_BLOCK, forks.ALL_SIGNALS)
                return judged, prepare.prepare(judged.facts, judged.plan, request.profile)
            if request.needs_parent:
                raise Error("time limits, --fail-on-leak and --report need Linux, with /proc mounted")
            for directory in judged.plan.directories:
                state_dirs.make_private(directory.path)
            return judged, None
        except OSError as error:
            problem = f"cannot create {error.filename}: {error.strerror}"
    raise Error(f"{problem}; point TMPDIR, tmpdir.candidates or session_dir.candidates elsewhere")
