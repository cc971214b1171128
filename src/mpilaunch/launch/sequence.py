"""The sequence of a launch: sweep, inspect, plan, try the start-up, prepare, run, clean.

Every step before the job goes through `fallback.attempt`, so that none can keep the job from running.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from mpilaunch import masking
from mpilaunch.clean import kinds, sweep
from mpilaunch.diagnose.resources import ResourceMonitor
from mpilaunch.errors import REFUSED, Error
from mpilaunch.integrations import launchers
from mpilaunch.launch import fallback, judge, prepare, verify
from mpilaunch.launch.fallback import Trouble, attempt
from mpilaunch.launch.judge import Judged
from mpilaunch.model.enums import Verbosity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.outcome import Ending, Outcome
from mpilaunch.model.request import Request
from mpilaunch.output import documents, messages
from mpilaunch.state.record import Record
from mpilaunch.supervise import cleanup_daemon, execute, inheritance, parent, seat
from mpilaunch.supervise.prepared import Prepared
from mpilaunch.supervise.signal_loop import Supervisor
from mpilaunch.supervise.teardown import JobProcesses
from mpilaunch.supervise.watch.load import make_watch
from mpilaunch.system import host, linux
from mpilaunch.text import say

_STAYING = "stay with the job, so it runs without time limits and is not cleaned up after"


def run(request: Request, signals: inheritance.Signals) -> int:
    """Return the exit status, or minus the signal to die of. With --exec, return only on failure."""
    began = time.monotonic()
    try:
        judged, prepared = begin(request)
    except Error:
        raise
    except Exception as error:
        fallback.give_up(request, error)
        execute.exec_job(request.argv, request.environ, signals)
    ready = time.monotonic()
    outcome = Outcome(REFUSED) if judged.refused else _start(request, judged, prepared, signals)
    _report(request, judged, outcome, began, ready)
    return outcome.status


def rejoin(launch_in_full: bytes) -> Callable[[Supervisor, ResourceMonitor], int]:
    """For a further rank that has started its command. What this returns stays with that, and gives the status."""
    import pickle

    request, judged, launch = pickle.loads(launch_in_full)
    facts, plan, _ = judged
    masking.learn(plan.environ)
    held = Record.join(plan.state_dir, facts.job)
    prepared = Prepared(held, launch, facts.host, kinds.segments(request.profile), [])

    def go_on(job: Supervisor, monitor: ResourceMonitor) -> int:
        outcome = parent.stay(request, facts, plan, job, JobProcesses.of_running(prepared, job.pid), monitor)
        _report(request, judged, outcome, job.began, job.began)
        return outcome.status

    return go_on


def _report(request: Request, judged: Judged, outcome: Outcome, began: float, ready: float) -> None:
    facts, plan, findings = judged
    # Of several ranks, the first to fail writes the report, and else rank 0. A forwarded one only tells its failure.
    speaks_for_job = not facts.is_rank or (facts.rank.info.rank == 0 and not request.role)
    if request.report and (speaks_for_job or outcome.first_failure):
        timings = {"launch": ready - began, "job": outcome.seconds, "total": time.monotonic() - began}
        fields = documents.of_plan(facts, plan, request.profile.name, [*outcome.findings, *findings])
        fields |= {"command": masking.masked_words(request.argv), "refused": judged.refused, "timings": timings}
        fields |= documents.of_outcome(outcome)
        documents.write(request.report, fields, request.profile)


def begin(request: Request) -> tuple[Judged, Prepared | None]:
    """All that comes before the job. Where there is something to clean up after, signals are left blocked."""
    troubles: list[Finding] = []
    try:
        # This comes first, since a dead job's files may be why a directory is full.
        attempt("clean up after earlier jobs", lambda: _sweep(request))
    except Trouble as trouble:
        troubles.append(trouble.finding)
    prepared = None
    judged, is_planned = inspect_and_plan(request)
    if not _may_plan_for_others(request, judged.facts):
        seat.give_up()
    if is_planned:
        judged = _verify(request, judged).adding(request, troubles)
    if is_planned and not judged.refused:
        judged, prepared = _prepare(request, judged)
    _announce(request, judged)
    if judged.refused and request.role:
        raise Error("this node is unfit")
    return judged, _with_offer(request, judged, prepared)


def _may_plan_for_others(request: Request, facts: Facts) -> bool:
    """Time limits and -v need the full code in each rank, and so does the choice of a GPU."""
    is_plain = not (request.has_limit or request.fail_on_leak or request.verbosity is Verbosity.VERBOSE or facts.gpu)
    is_one_of_several = facts.is_rank and bool(facts.rank.node_key) and facts.local_size != 1
    return is_plain and is_one_of_several and not (facts.stalled or facts.trouble)


def _with_offer(request: Request, judged: Judged, prepared: Prepared | None) -> Prepared | None:
    if prepared and prepared.record.path and (fd := seat.held()):
        from mpilaunch.launch import first_rank  # only a node with several ranks pays for this import

        has_parent = not (request.exec or needs_exec(request, judged.facts))
        with suppress(Trouble, Error):
            make = partial(first_rank.offer, request, judged, fd, has_parent=has_parent)
            return prepared._replace(offer=attempt("plan for the other ranks", make))
    seat.give_up()
    return prepared


def inspect_and_plan(request: Request) -> tuple[Judged, bool]:
    """Also return whether that worked. If not, the plan leaves the job untouched."""
    try:
        return attempt("inspect and plan this launch, so the job runs untouched", lambda: judge.judge(request)), True
    except Trouble as trouble:
        return fallback.untouched(request).adding(request, [fallback.unchecked(request, trouble)]), False


def _sweep(request: Request) -> None:
    here = host.gather()
    if here.supervised:
        messages.cleaned(sweep.run(here, kinds.segments(request.profile)), request.verbosity, earlier=True)


def _verify(request: Request, judged: Judged) -> Judged:
    if judged.refused:
        return judged
    try:
        return attempt("try MPI's start-up", lambda: verify.verify(request, judged))
    except Trouble as trouble:
        return judged.adding(request, [fallback.unchecked(request, trouble)])


def _prepare(request: Request, judged: Judged) -> tuple[Judged, Prepared | None]:
    step = "create the job's directories, so it runs without them and is not cleaned up after"
    try:
        if not judged.facts.host.supervised:
            if request.needs_parent:
                raise Error("time limits, --fail-on-leak and --report need Linux, with /proc mounted")
            attempt(step, lambda: fallback.make_lasting_directories(judged.plan))
            return judged, None
        # From here on, a signal must wait until there is someone to clean up after it.
        signal.pthread_sigmask(signal.SIG_BLOCK, linux.ALL_SIGNALS)
        return attempt(step, lambda: _prepare_uncontested(request, judged))
    except Trouble as trouble:
        return fallback.without_directories(request, judged).adding(request, [trouble.finding]), None


def _prepare_uncontested(request: Request, judged: Judged) -> tuple[Judged, Prepared]:
    try:
        return judged, prepare.prepare(judged.facts, judged.plan, request.profile)
    except OSError:
        # Someone may have taken one of the names since we looked, so look again and choose fresh ones.
        fresh = judge.judge(request, contested=True).facts
        facts = fresh._replace(changes_break_mpi=judged.facts.changes_break_mpi)
        judged = judge.from_facts(request, facts)._replace(findings=judged.findings)
        return judged, prepare.prepare(facts, judged.plan, request.profile)


def _announce(request: Request, judged: Judged) -> None:
    facts, plan, findings = judged
    if request.verbosity is Verbosity.VERBOSE and not (facts.is_rank and facts.rank.info.local_rank):
        say(*messages.plan_lines(facts, plan, request.profile.name))
    tell(request, judged, findings)


def tell(request: Request, judged: Judged, found: list[Finding]) -> None:
    """Print findings once for all ranks on this node, if the file through which they agree can be used."""
    try:
        if found:
            attempt("print", lambda: messages.findings(found, judged.facts, judged.plan.state_dir, request.verbosity))
    except Trouble:
        messages.plainly(found, request.verbosity)


def _start(request: Request, judged: Judged, prepared: Prepared | None, signals: inheritance.Signals) -> Outcome:
    facts, plan, said = judged
    try:
        if not prepared and request.needs_parent:  # the plan has no files, so its record is kept in memory
            signal.pthread_sigmask(signal.SIG_BLOCK, linux.ALL_SIGNALS)
            prepared = attempt(_STAYING, lambda: prepare.prepare(facts, plan, request.profile))
        if prepared and not (request.exec or needs_exec(request, facts)):
            return parent.supervise(request, facts, plan, prepared, signals, partial(_compare_nodes, request, facts))
        if prepared:
            # The daemon can watch only where it keeps the job's stderr.
            is_rank = needs_exec(request, facts)
            watch = partial(make_watch, request, facts, plan, prepared.record) if is_rank else None
            hand_over(prepared, outlive_launcher=is_rank, watch=watch)
    except (Trouble, parent.NotStarted) as error:
        trouble = Trouble(_STAYING, error.__cause__ or error)
        judged = fallback.without_directories(request, judged).adding(request, [trouble.finding])
        tell(request, judged, [each for each in judged.findings if each not in said])
        if judged.refused:
            return Outcome(REFUSED)
    return execute.exec_job(judged.plan.argv, judged.plan.environ, signals, judged.plan.limits)


def _compare_nodes(request: Request, facts: Facts, ending: Ending, last_words: str) -> list[Finding]:
    if request.profile["verify.mode"] == "never" or not facts.command.launcher:
        return []
    from mpilaunch.launch import other_nodes  # a job that succeeds does not pay for this import

    return other_nodes.after_failure(facts, request.profile, ending, last_words)


def needs_exec(request: Request, facts: Facts) -> bool:
    """Whether this is a rank whose launcher would report another status with a parent in between."""
    return facts.is_rank and launchers.of(facts).ranks_need_exec and not request.needs_parent


def hand_over(prepared: Prepared, *, outlive_launcher: bool, watch: cleanup_daemon.WatchMaker | None = None) -> None:
    """Leave the cleaning to the daemon, since this process will be the job."""
    try:
        attempt(
            _STAYING,
            lambda: cleanup_daemon.start(prepared, detach=True, outlive_launcher=outlive_launcher, watch=watch),
        )
    except Trouble:
        with suppress(Trouble):
            attempt("clean up", lambda: prepare.discard(prepared))
        raise
