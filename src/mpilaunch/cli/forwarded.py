"""`mpilaunch --forwarded PAYLOAD -- COMMAND`: what the first node starts on the others.

Whatever is wrong here, the command runs: without mpilaunch on this node it would have.
"""

from __future__ import annotations

from collections.abc import Callable

from mpilaunch.cli import options
from mpilaunch.cli.options import Option
from mpilaunch.errors import Error, describe
from mpilaunch.facts import execute
from mpilaunch.front import inheritance
from mpilaunch.integrations import launchers
from mpilaunch.launch import inside_rank
from mpilaunch.model.enums import Position
from mpilaunch.model.request import Request, Setting
from mpilaunch.output import messages
from mpilaunch.plan import payload
from mpilaunch.profile import lookup
from mpilaunch.state import state_dirs


def main(words: list[str], environ: dict[str, str]) -> int:
    inheritance.fill_standard_descriptors()
    given, argv = options.parse(words, [Option("--forwarded", "PAYLOAD", "")])
    if not argv:
        raise Error("--forwarded needs a command; only mpilaunch itself should use it")
    inheritance.take_signals()
    try:
        request = _request(given["--forwarded"][-1], argv, environ)
        if request.is_supervised:
            inside_rank.run_supervised(request)
        return _load_sequence()(request)
    except Error as error:
        if error.status:  # the command cannot be run, by us or by anyone
            raise
        messages.once_for_launch([*error.lines, "running without mpilaunch on this node"], environ)
    return execute.exec_job(argv, environ)


def _load_sequence() -> Callable[[Request], int]:
    try:
        from mpilaunch.launch import sequence  # a supervised rank does not pay for this import
    except Exception as error:
        raise Error(describe(error)) from error
    return sequence.run


def _request(word: str, argv: list[str], environ: dict[str, str]) -> Request:
    """Whatever goes wrong, this raises Error."""
    try:
        sent = payload.decode(word)
        values = sent.settings | payload.carried(sent, environ)
        settings = {key: Setting(value, "the first node") for key, value in values.items()}
        profile = lookup.from_defaults(sent.profile_name, settings)
        words = _without_foreign_paths(argv) if sent.role is Position.DAEMON else argv
    except Exception as error:
        raise Error(describe(error)) from error
    request = Request(words, environ, profile, role=sent.role, job=sent.job)
    request = request._replace(rendezvous=sent.rendezvous, is_supervised=sent.is_supervised)
    return request._replace(is_delegated=True, **sent.delegated._asdict()) if sent.delegated else request


def _without_foreign_paths(argv: list[str]) -> list[str]:
    """A launcher may pass the first node's parameters as arguments, which would beat this node's own."""
    foreign = [word for word in argv if state_dirs.is_job_path(word.strip('"'))]
    for launcher in launchers.ALL:
        argv = launcher.without_parameters(argv, foreign)
    return argv
