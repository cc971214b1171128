"""How a job runs when a step before it has failed: with what is known, and at worst untouched."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from mpilaunch.checks import preflight
from mpilaunch.errors import REFUSED, Error, describe
from mpilaunch.facts import command, gather, judge
from mpilaunch.facts.judge import Judged
from mpilaunch.integrations import schedulers
from mpilaunch.integrations.schedulers.base import JobQueue
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Profile, Request
from mpilaunch.output import messages
from mpilaunch.profile import lookup
from mpilaunch.profile.sources import ProfileReader
from mpilaunch.state import state_dirs
from mpilaunch.state.cache import Cache
from mpilaunch.system import deadline

Result = TypeVar("Result")
STEP_SECONDS = 8


class Trouble(Exception):
    """A step of mpilaunch's own has raised or stalled."""

    def __init__(self, step: str, cause: BaseException) -> None:
        super().__init__(step)
        self.finding = preflight.own_trouble(step, describe(cause))


def attempt(step: str, work: Callable[[], Result]) -> Result:
    """The step completes "mpilaunch could not ...". An Error is the user's to mend, and passes through."""
    try:
        return deadline.within(STEP_SECONDS, work)
    except Error:
        raise
    except Exception as error:
        raise Trouble(step, error) from error


def profile(
    name: str | None,
    environ: Mapping[str, str],
    overrides: Sequence[tuple[str, str, str]] = (),
    *,
    may_cache: bool = True,
    argv: Sequence[str] = (),
) -> Profile:
    """The job's profile, or else the defaults with a warning."""

    def load() -> Profile:
        reading = ProfileReader(cache=Cache.existing(writable=may_cache))
        return lookup.load(name, environ, overrides, reading, lambda: requested(argv, environ))

    try:
        return attempt("read the profile, and goes on with the defaults", load)
    except Trouble as trouble:
        defaults = lookup.from_defaults("default", {}, overrides)
        return Profile(defaults.name, defaults.settings, (trouble.finding,))


def requested(argv: Sequence[str], environ: Mapping[str, str]) -> JobQueue | None:
    """Where the command asks a scheduler to run it, as in `srun -p gpu`."""
    if not argv:
        return None
    return schedulers.requested(command.parse(argv, lookup.from_defaults("default", {}), environ), environ)


def give_up(request: Request, error: Exception) -> None:
    """For a fault that has broken the fallbacks too. Warn that the job runs untouched, or raise Error if it may not.

    This must stay so simple that it shares next to no code with them.
    """
    if request.strict or request.expect:
        refusal = preflight.own_trouble("check this launch", describe(error))._replace(severity=Severity.ERROR)
        raise Error(*refusal.lines(), status=REFUSED)
    warning = preflight.own_trouble("work at all, so the job runs untouched and without time limits", describe(error))
    messages.plainly([warning], request.verbosity)


def unchecked(request: Request, trouble: Trouble) -> Finding:
    """For a step that would have checked the launch. --expect never takes that for a pass."""
    return trouble.finding._replace(severity=Severity.ERROR) if request.expect else trouble.finding


def untouched(request: Request) -> Judged:
    """It needs no look at any file."""
    return Judged(gather.least(request), Plan(tuple(request.argv), request.environ), [])


def without_directories(request: Request, judged: Judged) -> Judged:
    """The plan for a machine on which nothing can be cleaned: variables and limits, but no files of the job's own."""

    def plan_again() -> Plan:
        host = judged.facts.host._replace(supervised=False)
        plan = judge.from_facts(request, judged.facts._replace(host=host)).plan
        make_lasting_directories(plan)
        return plan

    try:
        return judged._replace(plan=attempt("plan again", plan_again))
    except Trouble:
        return judged._replace(plan=untouched(request).plan)


def make_lasting_directories(plan: Plan) -> None:
    for directory in plan.directories:
        state_dirs.make_private(directory.path)
