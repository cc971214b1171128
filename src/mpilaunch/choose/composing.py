"""`mpilaunch -n`: from a program and a number of ranks to a launcher's command line."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import NamedTuple

from mpilaunch.choose import launch_line, layout, surveying
from mpilaunch.errors import Error
from mpilaunch.facts import command, execute, programs
from mpilaunch.integrations import prefixes
from mpilaunch.launch.fallback import Trouble, attempt
from mpilaunch.model.plan import Draft
from mpilaunch.model.request import Profile
from mpilaunch.model.start import Start, Survey, Wanted
from mpilaunch.plan import environment
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

_ORIGIN = "-n"


class Composed(NamedTuple):
    survey: Survey
    start: Start
    profile: Profile  # with what -n implies


def compose(wanted: Wanted, argv: list[str], environ: dict[str, str], profile: Profile, *, dry_run: bool) -> Composed:
    """Without a launcher there is no job to fall back on, so any trouble raises Error."""
    draft = Draft(tuple(argv), environ)
    environment.apply_profile(draft, profile)
    execute.locate(argv[0], draft.environ)

    def work() -> Composed:
        survey = surveying.survey(wanted, argv, draft.environ, profile, Cache.existing(writable=not dry_run))
        if not survey.path and not survey.program.program.selectors:
            execute.locate(survey.program.program.argv[0], draft.environ | dict(survey.program.program.variables))
        if hosts := layout.hosts_to_ask(survey):
            from mpilaunch.nodes import ask  # most launches ask nobody, and do not pay for this import

            survey = survey._replace(elsewhere=ask.resources(hosts, environ))
        made = launch_line.make(survey, profile)
        implied = profile.changed(made.settings, _ORIGIN)
        return Composed(survey, made, Profile(implied.name, implied.settings, (*implied.findings, *made.findings)))

    try:
        return attempt("choose a launcher", work)
    except Trouble as trouble:
        message = trouble.finding.message
        raise Error(message, *trouble.finding.evidence, "name it yourself, as in: mpilaunch mpirun -n 4 ...") from None


def split_at_selector(argv: Sequence[str], profile: Profile) -> tuple[list[str], list[str]]:
    """The words up to a prefix such as `uv run`, which chooses the environment, and the command after them."""
    prefix, at = command.first_selector(argv, profile)
    selector, rest = list(argv[:at]), list(argv[at:])
    if not (prefix and prefix.script_option):
        return selector, rest
    # It would take a script or a module for one of its own Python.
    if rest[0] in prefixes.MODULE_OPTIONS:
        return selector, ["python", "-m", *rest[1:]]
    if rest[0].endswith(".py") and files.is_file(rest[0]):
        own = [prefix.script_option, rest[0]] if programs.has_own_environment(rest[0]) else []
        return [*[word for word in selector if word != "--"], *own], ["python", *rest]
    return selector, rest


def own_words() -> list[str]:
    """Those that start this same mpilaunch from another environment."""
    own = files.own_command()
    return [own] if own else [os.path.abspath(sys.executable), "-m", "mpilaunch"]
