"""`mpilaunch slurm`. A hook's failure would drain a node or end a task, so a hook always returns 0."""

from __future__ import annotations

import os
import signal
from contextlib import suppress

from mpilaunch.clean import audit, node_daemon
from mpilaunch.clean.remove import Remover
from mpilaunch.cli import options
from mpilaunch.cli.options import Given, Option
from mpilaunch.errors import Error, describe
from mpilaunch.integrations import schedulers
from mpilaunch.model.finding import errors, weigh
from mpilaunch.model.request import Profile
from mpilaunch.model.site import HookState
from mpilaunch.output import render
from mpilaunch.profile import lookup, sources
from mpilaunch.slurm_hooks import hook_failures, hook_script, hook_status, hooks, install, protocol
from mpilaunch.state.machine import LocalMachine
from mpilaunch.text import whole_number

HOOK_OPTIONS = (
    options.PROFILE._replace(help="a root-owned profile (else one that matches)"),
    Option("--log", "FILE", "where the root hooks log (default: syslog)"),
    Option("--log-only", "", "log what would be done, and do nothing"),
)
_DIRECTORY = Option("--dir", "DIR", "where prolog, task-prolog and epilog are")
_INSTALL_OPTIONS = (
    _DIRECTORY,
    *HOOK_OPTIONS,
    *(Option(f"--chain-{hook}", "FILE", f"the site's own {hook}, or a quoted pattern") for hook in protocol.KEYS),
)
OPTIONS = (*_INSTALL_OPTIONS, options.JSON, options.HELP)
ACTIONS = ("install", "status", "uninstall", *protocol.KEYS)
USAGE = f"""\
usage: mpilaunch slurm install --dir DIR [OPTIONS]
       mpilaunch slurm status [--dir DIR] [--json]
       mpilaunch slurm uninstall --dir DIR
       mpilaunch slurm prolog | task-prolog | epilog     (run by those scripts)

Protect every job on a cluster, whether or not it calls mpilaunch.

{options.describe(OPTIONS)}"""
_CONTROLLER_SECONDS = 10


class _OutOfTime(BaseException):
    """Not an Exception, so that nothing on the way swallows it."""


def main(words: list[str], environ: dict[str, str]) -> int:
    if "--help" in words or "-h" in words:
        print(USAGE)
    elif words[:1] == ["install"]:
        _install(options.parse_all("slurm install", words[1:], _INSTALL_OPTIONS), environ)
    elif words[:1] == ["status"]:
        return _status(options.parse_all("slurm status", words[1:], (_DIRECTORY, options.JSON)), environ)
    elif words[:1] == ["uninstall"]:
        _uninstall(options.parse_all("slurm uninstall", words[1:], (_DIRECTORY,)), environ)
    elif words and words[0] in protocol.KEYS:
        _hook(words[0], words[1:], environ)
    else:
        raise Error(*USAGE.splitlines()[:4])
    return 0


def _install(given: Given, environ: dict[str, str]) -> None:
    directory, profile, log = (given.last(name) for name in ("--dir", "--profile", "--log"))
    if not directory:
        raise Error("say where the hooks go: mpilaunch slurm install --dir /etc/slurm/mpilaunch")
    passed = ["--log-only"] if "--log-only" in given else []
    if log:
        if os.path.isdir(log):
            raise Error(f"--log: {log} is a directory; name a file, such as /var/log/mpilaunch.log")
        passed += ["--log", os.path.abspath(log)]
    if profile:
        passed += ["--profile", os.path.abspath(profile) if sources.is_path(profile) else profile]
        _profile(passed[-1], {})
    chains = {hook: list(map(os.path.abspath, given.get(f"--chain-{hook}", ()))) for hook in protocol.KEYS}
    render.lines(install.install(os.path.abspath(directory), passed, chains, _machine(environ)))


def _machine(environ: dict[str, str]) -> LocalMachine:
    return LocalMachine(node_daemon.with_commands(environ), timeout=_CONTROLLER_SECONDS)


def _uninstall(given: Given, environ: dict[str, str]) -> None:
    directory = given.last("--dir")
    if not directory:
        raise Error("say where the hooks are: mpilaunch slurm uninstall --dir /etc/slurm/mpilaunch")
    render.lines(install.uninstall(os.path.abspath(directory), _machine(environ)))


def _status(given: Given, environ: dict[str, str]) -> int:
    machine = _machine(environ)
    directory = os.path.abspath(given.last("--dir") or hook_status.directory_in_use(machine))
    states = hook_status.gather(directory, machine)
    findings = weigh(hook_status.check(states, has_early_prolog=protocol.has_early_prolog(machine)), {})
    if "--json" in given:
        render.document(
            directory=directory,
            configuration=protocol.configuration(machine) or None,
            hooks=list(map(_state_fields, states)),
            findings=[finding._asdict() for finding in findings],
        )
    else:
        render.lines(f"{state.hook:12} {_summary(state)}" for state in states)
        render.findings(findings, environ)
    return 1 if errors(findings) else 0


def _state_fields(state: HookState) -> dict[str, object]:
    names = ("hook", "path", "installed", "configured", "in_effect", "log_only", "chained")
    return {
        **{name: getattr(state, name) for name in names},
        "working": state.installed and not state.fault,
        "failures": state.failures.times if state.failures else 0,
    }


def _summary(state: HookState) -> str:
    if not state.installed:
        return "not installed"
    words = [f"installed as {state.path}", "configured" if state.configured else "not configured"]
    words.append("broken" if state.fault else "only logs" if state.log_only else "working")
    return ", ".join([*words, *(f"runs {path}" for path in state.chained)])


def _hook(name: str, words: list[str], environ: dict[str, str]) -> None:
    def expire(*_: object) -> None:
        raise _OutOfTime

    job, uid = environ.get("SLURM_JOB_ID", ""), whole_number(environ.get("SLURM_JOB_UID"))
    trail = audit.Trail(name, job=job, uid=uid)
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(hook_script.SECONDS[name])
    try:
        given = options.parse_all(f"slurm {name}", words, HOOK_OPTIONS)
        if "--log" in given and name != "task-prolog":
            with suppress(OSError):
                trail = audit.Trail(name, audit.open_file(given["--log"][-1]), job=job, uid=uid)
        # The script has the limit of the day on which it was written, and the first release's scripts know of none.
        seconds = hook_script.seconds(name, protocol.time_limit(name, LocalMachine(environ)))
        signal.alarm(seconds)
        _work(name, given, environ, trail, seconds)
        signal.alarm(0)
    except BaseException as error:
        signal.alarm(0)
        with suppress(Exception):
            _fail(name, "out of time" if isinstance(error, _OutOfTime) else describe(error), environ, trail)


def _fail(name: str, message: str, environ: dict[str, str], trail: audit.Trail) -> None:
    trail.failure(message)
    if name != "task-prolog":
        hook_failures.add(name)
    elif whole_number(environ.get("SLURM_JOB_ID")) is not None:
        hook_failures.leave_note(environ["SLURM_JOB_ID"], message)


def _profile(name: str | None, environ: dict[str, str]) -> Profile:
    """Of the job's variables, only those that Slurm sets have a say, such as its partition."""
    return lookup.load(
        name, schedulers.placement_variables(environ), reading=sources.ProfileReader(trusted=os.geteuid() == 0)
    )


def _work(name: str, given: Given, environ: dict[str, str], trail: audit.Trail, seconds: int) -> None:
    if not protocol.is_run_as(name, environ):
        raise Error(f"Slurm runs the {name} as another kind of hook; check the lines and patterns in slurm.conf")
    log_only = "--log-only" in given
    try:
        profile = _profile(given.last("--profile"), environ)
        for finding in profile.findings:
            trail.note("; ".join(map(str.strip, finding.lines())))
    except Error as error:
        if name == "task-prolog":
            raise
        _fail(name, describe(error), environ, trail)
        # Jobs that began before the profile broke must still be cleaned up.
        profile = lookup.from_defaults("default", {}, [("tmpdir.mode", "auto", "Slurm hook")])
    if name == "task-prolog":
        commands, lines = hooks.task_prolog(environ, profile, log_only=log_only)
        os.write(1, os.fsencode("".join(command + "\n" for command in commands)))
        for line in lines:
            trail.note(line)
        return
    remover = Remover(dry_run=log_only, seconds=seconds / 2, listener=trail.item)
    if name == "prolog":
        hooks.prolog(environ, profile, remover)
        return
    hooked = protocol.job(environ)
    for note in hook_failures.take_notes(hooked.allocation, hooked.uid):
        trail.failure(note, by="task-prolog")
        hook_failures.add("task-prolog")
    hooks.epilog(environ, profile, remover)
