"""`mpilaunch slurm`. A hook's failure would drain a node or end a task, so a hook always returns 0."""

from __future__ import annotations

import os
import signal
import syslog
import time
from contextlib import suppress

from mpilaunch import units
from mpilaunch.admin import hooks, install
from mpilaunch.clean.remove import Remover
from mpilaunch.cli import options
from mpilaunch.cli.options import Given, Option
from mpilaunch.errors import Error
from mpilaunch.integrations import schedulers
from mpilaunch.integrations.schedulers.slurm import SlurmHooks
from mpilaunch.model.enums import ItemKind
from mpilaunch.model.profile import Profile
from mpilaunch.output import render
from mpilaunch.profile import lookup, sources
from mpilaunch.text import printable

SLURM = SlurmHooks()
HOOK_OPTIONS = (
    options.PROFILE._replace(help="a root-owned profile (else one that matches)"),
    Option("--log", "FILE", "where the root hooks log (default: syslog)"),
    Option("--log-only", "", "log what would be done, and do nothing"),
)
OPTIONS = (
    Option("--dir", "DIR", "where to write prolog, task-prolog and epilog"),
    *HOOK_OPTIONS,
    *(Option(f"--chain-{hook}", "FILE", f"the site's own {hook}, whose status counts") for hook in SLURM.settings),
    options.HELP,
)
USAGE = f"""\
usage: mpilaunch slurm install --dir DIR [OPTIONS]
       mpilaunch slurm prolog | task-prolog | epilog     (run by those scripts)

Protect every job on a cluster, whether or not it calls mpilaunch.

{options.describe(OPTIONS)}"""


class _OutOfTime(BaseException):
    """Not an Exception, so that nothing on the way swallows it."""


def main(words: list[str], environ: dict[str, str]) -> int:
    if "--help" in words or "-h" in words:
        print(USAGE)
    elif words[:1] == ["install"]:
        _install(options.parse_all("slurm install", words[1:], OPTIONS), environ)
    elif words and words[0] in SLURM.settings:
        _hook(words[0], words[1:], environ)
    else:
        raise Error(*USAGE.splitlines()[:2])
    return 0


def _install(given: Given, environ: dict[str, str]) -> None:
    directory, profile, log = (given.last(name) for name in ("--dir", "--profile", "--log"))
    if not directory:
        raise Error("say where the hooks go: mpilaunch slurm install --dir /etc/slurm/mpilaunch")
    passed = ["--log-only"] if "--log-only" in given else []
    if log:
        passed += ["--log", os.path.abspath(log)]
    if profile:
        passed += ["--profile", os.path.abspath(profile) if sources.is_path(profile) else profile]
        _profile(passed[-1], {})
    chains = {hook: list(map(os.path.abspath, given.get(f"--chain-{hook}", ()))) for hook in SLURM.settings}
    render.lines(install.install(SLURM, os.path.abspath(directory), passed, chains, environ))


def _hook(name: str, words: list[str], environ: dict[str, str]) -> None:
    def expire(*_: object) -> None:
        raise _OutOfTime("out of time")

    given = Given()
    log: list[str] = []
    signal.signal(signal.SIGALRM, expire)
    signal.alarm(install.SECONDS[name])
    try:
        given = options.parse_all(f"slurm {name}", words, HOOK_OPTIONS)
        _work(name, given, environ, log)
    except BaseException as error:
        log.append(f"failed: {error if isinstance(error, (Error, OSError, _OutOfTime)) else repr(error)}")
    signal.alarm(0)
    with suppress(Exception):
        prefix = f"{name} of job {environ.get('SLURM_JOB_ID', '?')}: "
        _log([printable(prefix + line) for line in log], given.last("--log") if name != "task-prolog" else None)


def _profile(name: str | None, environ: dict[str, str]) -> Profile:
    """Of the job's variables, only the partition has a say, and Slurm sets that."""
    return lookup.load(name, schedulers.queue_variables(environ), reading=sources.Reading(trusted=os.geteuid() == 0))


def _work(name: str, given: Given, environ: dict[str, str], log: list[str]) -> None:
    log_only = "--log-only" in given
    try:
        profile = _profile(given.last("--profile"), environ)
        log += [line for each in profile.findings for line in each.lines()]
    except Error as error:
        if name == "task-prolog":
            raise
        log += error.lines  # jobs that began before the profile broke must still be cleaned up
        profile = lookup.from_defaults("default", {})
    if name == "task-prolog":
        commands, lines = hooks.task_prolog(SLURM, environ, profile, log_only=log_only)
        log += lines
        os.write(1, os.fsencode("".join(command + "\n" for command in commands)))
        return
    remover = Remover(dry_run=log_only, seconds=install.SECONDS[name] / 2)
    for item in (hooks.prolog if name == "prolog" else hooks.epilog)(SLURM, environ, profile, remover):
        if item.removed or item.kind is ItemKind.JOB_DIRECTORY:
            verb = "kept" if not item.removed else "would remove" if log_only else "removed"
            log.append(f"{verb} {item.name} ({units.format_size(item.bytes)}): {item.reason}")


def _log(lines: list[str], path: str | None) -> None:
    if path and lines:
        with suppress(OSError):
            fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o640)
            stamp = time.strftime("%Y-%m-%dT%H:%M:%S")
            os.write(fd, "".join(f"{stamp} {os.uname().nodename} {line}\n" for line in lines).encode())
            return
    syslog.openlog("mpilaunch", 0, syslog.LOG_DAEMON)
    for line in lines:
        syslog.syslog(line)
