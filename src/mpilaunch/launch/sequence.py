"""The sequence of a launch: sweep, inspect, plan, try the start-up, prepare, run, clean.

Every step before the job goes through `fallback.attempt`, so that none can keep the job from running.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn, TypeVar

from mpilaunch.agent import cleanup_daemon, parent, prepare
from mpilaunch.agent.aftermath import Recording
from mpilaunch.agent.prepare import Prepared
from mpilaunch.clean import kinds, sweep
from mpilaunch.errors import REFUSED, Error
from mpilaunch.facts import execute, judge
from mpilaunch.facts.judge import Judged
from mpilaunch.front import own_process
from mpilaunch.front import rank as front
from mpilaunch.launch import fallback
from mpilaunch.launch.fallback import Trouble, attempt
from mpilaunch.model.enums import Verbosity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.outcome import Ending, Outcome
from mpilaunch.model.request import Request
from mpilaunch.output import messages
from mpilaunch.system import host
from mpilaunch.text import say
from mpilaunch.trial import verify

Result = TypeVar("Result")
_STAYING = "stay with the job, so it runs without time limits and is not cleaned up after"


def run(request: Request) -> int:
    """Return the exit status, or minus the signal to die of. With --exec, return only on failure."""
    began = time.monotonic()
    try:
        judged, prepared = begin(request)
    except Error:
        raise
    except Exception as error:
        fallback.give_up(request, error)
        execute.exec_job(request.argv, request.environ)
    recording = Recording(request, judged, began)
    outcome = Outcome(REFUSED) if judged.refused else _start(request, judged, prepared, recording)
    if recorder := recording.recorder:
        if judged.refused:
            recorder.conclude(outcome)
        recorder.report(judged.facts, outcome)
        recorder.finish(outcome)
    return outcome.status


def begin(request: Request) -> tuple[Judged, Prepared | None]:
    """All that comes before the job. If there is something to clean up after it, signals are left blocked."""
    troubles: list[Finding] = []
    try:
        # This comes first, since a dead job's files may be why a directory is full.
        attempt("clean up after earlier jobs", lambda: _sweep(request))
    except Trouble as trouble:
        troubles.append(trouble.finding)
    prepared = None
    try:
        judged, is_planned = _inspect_and_plan(request), True
    except Trouble as trouble:
        judged, is_planned = _untouched(request, trouble), False
    if not judged.facts.is_rank:
        front.give_up_plan()
    if is_planned:
        judged = _verify(request, judged).adding(request, troubles)
    if is_planned and not judged.refused:
        judged, prepared = _prepare(request, judged)
    _announce(request, judged)
    if judged.refused and request.role:
        raise Error("this node is unfit")
    return judged, prepared


def plan_only(request: Request) -> Judged:
    """Return what a launch would do, and change nothing."""
    try:
        return _inspect_and_plan(request)
    except Trouble as trouble:
        return _untouched(request, trouble)


def _inspect_and_plan(request: Request) -> Judged:
    return attempt("inspect and plan this launch, so the job runs untouched", lambda: judge.judge(request))


def _untouched(request: Request, trouble: Trouble) -> Judged:
    return fallback.untouched(request).adding(request, [fallback.unchecked(request, trouble)])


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
        own_process.block_signals()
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


def _start(request: Request, judged: Judged, prepared: Prepared | None, recording: Recording) -> Outcome:
    facts, plan, said = judged
    try:
        if not prepared and request.needs_parent:  # the plan has no files, so its record is kept in memory
            own_process.block_signals()
            prepared = attempt(_STAYING, lambda: prepare.prepare(facts, plan, request.profile))
        if prepared and facts.is_rank:
            _start_rank(request, judged, prepared, recording)
        if prepared and not request.exec:
            agent = parent.ParentAgent(request, facts, plan, prepared)
            return agent.stay(partial(_compare_nodes, request, facts), recording)
        if prepared:
            hand_over(prepared, keeps_stderr=False, recording=recording)
    except (Trouble, parent.NotStarted) as error:
        trouble = Trouble(_STAYING, error.__cause__ or error)
        judged = fallback.without_directories(request, judged).adding(request, [trouble.finding])
        tell(request, judged, [finding for finding in judged.findings if finding not in said])
        if judged.refused:
            return Outcome(REFUSED)
    return execute.exec_job(judged.plan.argv, judged.plan.environ, judged.plan.limits)


def _start_rank(request: Request, judged: Judged, prepared: Prepared, recording: Recording) -> NoReturn:
    """From here on the agent does the telling, and writes the report."""
    from mpilaunch.launch import inside_rank  # other launches do not pay for this import

    agent = _or_discard(prepared, partial(inside_rank.join_agent, request, judged, prepared, recording))
    plan = judged.plan
    exec_job = partial(execute.exec_or_explain, plan.argv, agent.named_in(plan.environ), plan.limits)
    stays = inside_rank.has_parent(request, judged.facts)
    own_process.leave(front.start(request.argv, exec_job, agent, has_parent=stays))


def _compare_nodes(request: Request, facts: Facts, ending: Ending, last_words: str) -> list[Finding]:
    if request.profile["verify.mode"] == "never" or not facts.command.launcher:
        return []
    from mpilaunch.trial import other_nodes  # a job that succeeds does not pay for this import

    return other_nodes.after_failure(facts, request.profile, ending, last_words)


def hand_over(prepared: Prepared, *, keeps_stderr: bool, recording: Recording | None = None) -> None:
    """Leave the cleaning to the daemon, since this process will be the job."""
    _or_discard(
        prepared, lambda: cleanup_daemon.start(prepared, detach=True, keeps_stderr=keeps_stderr, recording=recording)
    )


def _or_discard(prepared: Prepared, start_agent: Callable[[], Result]) -> Result:
    try:
        return attempt(_STAYING, start_agent)
    except Trouble:
        with suppress(Trouble):
            attempt("clean up", lambda: prepare.discard(prepared))
        raise
