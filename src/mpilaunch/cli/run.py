"""`mpilaunch [run]`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpilaunch import __version__, units
from mpilaunch.cli import options
from mpilaunch.cli.options import Given, Option
from mpilaunch.errors import REFUSED, Error
from mpilaunch.facts import execute
from mpilaunch.front import inheritance
from mpilaunch.launch import fallback, sequence
from mpilaunch.model.enums import Verbosity
from mpilaunch.model.request import Profile, Request
from mpilaunch.output import documents, messages, render
from mpilaunch.state import marker
from mpilaunch.text import say, whole_number

if TYPE_CHECKING:
    from mpilaunch.cli.ranks import Shown

OPTIONS = (
    Option("--np", "N|auto", "start N ranks, with the launcher that fits", "-n"),
    Option("--per-node", "K", "with -n, put K ranks on each node"),
    Option("--hosts", "LIST", "with -n, use these hosts: n1,n2 or gpu[01-04]:8"),
    Option("--as", "mpi|torch", "with -n, say what kind of program it is"),
    options.PROFILE,
    Option("--set", "KEY=VALUE", "override a profile key: tmpdir.mode=private"),
    Option("--dry-run", "", "print the plan and change nothing"),
    Option("--json", "", "with --dry-run, print it as JSON"),
    Option("--expect", "singleton|N", "refuse unless the job starts this way"),
    Option("--verify", "auto|always|never", "when to try MPI's start-up first"),
    Option("--skip", "RULE", "ignore a rule's findings"),
    Option("--strict", "", "refuse on warnings too"),
    Option("--exec", "", "give the job mpilaunch's own pid"),
    Option("--timeout", "D", "end the job after D (90s, 2h), with status 124"),
    Option("--stall-timeout", "D", "the same, once no rank has worked for D"),
    Option("--grace", "D", "the time between TERM and KILL for leftovers"),
    Option("--keep-tmp", "", "keep a private TMPDIR"),
    Option("--fail-on-leak", "", "exit 125 if a job succeeds but leaves something"),
    Option("--report", "FILE", "write plan, findings, status and clean-up as JSON"),
    Option("--quiet", "", "print errors only", "-q"),
    Option("--verbose", "", "print each change and each removal", "-v"),
    Option("--version", "", "show the version"),
    options.HELP,
)
_UNLISTED = (
    Option("--np", "N|auto", "", "-np"),
    Option("--question", "WORD", ""),
    Option("--inside", "PREFIX", ""),
)
_NEED_RANKS = ("--per-node", "--hosts", "--as")
_NEED_A_PARENT = ("--timeout", "--stall-timeout", "--fail-on-leak", "--report")
_SHORTHANDS = {"--verify": "verify.mode", "--grace": "cleanup.grace"}
_SUBCOMMANDS = """\
  doctor    check this machine and its MPI, before a job
  ps        list running and earlier jobs, and show where ranks are
  explain   tell why a job failed, from its log or its id
  clean     remove what dead jobs have left
  env       print the variables that a job would get
  profile   list, show and check profiles
  slurm     install and check the Slurm hooks"""
USAGE = f"""\
usage: mpilaunch [run] [OPTIONS] [--] COMMAND [ARG...]
       mpilaunch -n N|auto [OPTIONS] COMMAND [ARG...]
       mpilaunch SUBCOMMAND [--help]

Start an MPI or distributed-training job right, and leave nothing behind.
For example: mpilaunch -n 4 python solve.py
A job that hangs gets a warning. To have it ended, add --stall-timeout 10m.

{options.describe(OPTIONS)}

Subcommands:

{_SUBCOMMANDS}"""


def main(words: list[str], environ: dict[str, str]) -> int:
    inheritance.fill_standard_descriptors()
    given, argv = options.parse(words, (*OPTIONS, *_UNLISTED))
    if "--question" in given:
        from mpilaunch.cli import question  # a launch does not pay for this import

        question.serve(given["--question"][-1], environ)
        return 0
    if "--help" in given or "--version" in given:
        print(USAGE if "--help" in given else f"mpilaunch {__version__}")
        return 0
    _check(given, argv)
    inheritance.take_signals()
    is_disabled = marker.is_disabled(environ) and "--dry-run" not in given
    if is_disabled and "--np" not in given:
        execute.exec_job(argv, environ)
    may_cache = "--dry-run" not in given
    profile = fallback.profile(given.last("--profile"), environ, _overrides(given), may_cache=may_cache, argv=argv)
    if "--np" not in given:
        request = _request(given, argv, environ, profile)
        return _dry_run(request, given) if request.dry_run else sequence.run(request)
    from mpilaunch.cli import ranks  # a launch that names its own launcher, and each rank, do not pay for this import

    composed = ranks.compose(given, words, argv, environ, profile)
    request = _request(given, argv, environ, composed.profile)._replace(argv=list(composed.start.argv))
    request = request._replace(ends_on_failure=composed.start.watch_ends_on_failure)
    if request.dry_run:
        return _dry_run(request, given, ranks.Shown(composed, given))
    if is_disabled:  # the program alone would be another job than the one that was asked for
        execute.exec_job(request.argv, environ)
    if request.verbosity is Verbosity.VERBOSE:
        say(*ranks.Shown(composed, given).heading())
    return sequence.run(request)


def _request(given: Given, argv: list[str], environ: dict[str, str], profile: Profile) -> Request:
    return Request(
        argv,
        environ,
        profile,
        expect=given.parsed("--expect", _expectation),
        strict="--strict" in given,
        exec="--exec" in given,
        timeout=given.parsed("--timeout", units.parse_duration) or None,
        stall_timeout=given.parsed("--stall-timeout", units.parse_duration) or None,
        report=given.parsed("--report", lambda text: documents.choose_report_path(text, argv)) or "",
        fail_on_leak="--fail-on-leak" in given,
        verbosity=_verbosity(given),
        dry_run="--dry-run" in given,
    )


def _verbosity(given: Given) -> Verbosity:
    if "--verbose" in given:
        return Verbosity.VERBOSE
    return Verbosity.QUIET if "--quiet" in given else Verbosity.NORMAL


def _check(given: Given, argv: list[str]) -> None:
    for name in _NEED_RANKS:
        if name in given and "--np" not in given:
            raise Error(f"{name} goes with -n; add -n auto, or -n and a number of ranks")
    if not argv:
        raise Error("no command to run; try `mpilaunch python train.py`, or --help")
    if "--json" in given and "--dry-run" not in given:
        raise Error("--json goes with --dry-run; in a run, stdout is the job's")
    for name in _NEED_A_PARENT:
        if name in given and "--exec" in given:
            raise Error(f"{name} needs mpilaunch to stay as the job's parent; leave out --exec")


def _overrides(given: Given) -> list[tuple[str, str, str]]:
    found = []
    for setting in given.get("--set", ()):
        key, equals, value = setting.partition("=")
        if not equals:
            raise Error(f"--set {setting}: write KEY=VALUE, such as tmpdir.mode=private")
        found.append((key, value, "--set"))
    found += [(key, given[name][-1], name) for name, key in _SHORTHANDS.items() if name in given]
    found += [(f"rules.{rule}", "off", "--skip") for rules in given.get("--skip", ()) for rule in rules.split(",")]
    if "--keep-tmp" in given:
        found.append(("tmpdir.keep", "always", "--keep-tmp"))
    return found


def _expectation(text: str) -> int:
    ranks = 1 if text == "singleton" else whole_number(text)
    if not ranks:
        raise ValueError(f"'{text}' is neither 'singleton' nor a number of ranks")
    return ranks


def _dry_run(request: Request, given: Given, launch: Shown | None = None) -> int:
    """It changes nothing, and so cannot try MPI's start-up."""
    judged = sequence.plan_only(request)
    facts, plan, findings = judged
    if "--json" in given:
        added = {"launch": launch.document(facts)} if launch else {}
        render.document(**documents.of_plan(facts, plan, request.profile.name, findings), **added)
    else:
        render.lines(launch.heading() if launch else ())
        render.lines(messages.plan_lines(facts, plan, request.profile.name))
        render.lines(["", *launch.picture(facts), ""] if launch else ())
        render.lines(line for finding in findings for line in finding.lines())
    return REFUSED if judged.refused else 0
