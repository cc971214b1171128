"""Choosing the subcommand, and the one place where errors become messages and mpilaunch exits."""

from __future__ import annotations

import gc
import importlib
import shlex
import signal
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from mpilaunch.errors import BAD_INPUT, REFUSED, CommandNotFound, Error, describe
from mpilaunch.front import inheritance, own_process, rank
from mpilaunch.text import say, suggestion

COMMANDS = ("run", "doctor", "explain", "clean", "ps", "env", "profile", "slurm")


def load(words: list[str]) -> Callable[[], NoReturn]:
    """Return what runs the command. This raises only if the install is broken."""
    # Python warns of fork() beside a thread. Our other thread only waits, and holds no lock.
    warnings.simplefilter("ignore", DeprecationWarning)
    name = words.pop(0) if words and words[0] in COMMANDS else "run"
    if name == "run" and words and words[0].partition("=")[0] == "--forwarded":
        name = "forwarded"
        importlib.import_module("mpilaunch.cli.forwarded")
    return partial(_run, name, words)


def _run(name: str, words: list[str]) -> NoReturn:
    failure = REFUSED if name in ("run", "forwarded") else BAD_INPUT
    environ, lines = inheritance.own_environ(), []
    try:
        command = importlib.import_module(f"mpilaunch.cli.{name}")
        gc.freeze()
        gc.enable()
        status: int = command.main(words, environ)
        if sys.stdout:
            sys.stdout.flush()
    except CommandNotFound as error:
        status, lines = error.status or failure, [*error.lines, *_meant_a_subcommand(words, error.word)]
    except Error as error:
        status, lines = error.status or failure, list(error.lines)
    except BrokenPipeError:
        status = -signal.SIGPIPE
    except OSError as error:
        is_denied = isinstance(error, PermissionError)
        advice = (
            "run it as a user who may, such as root" if is_denied else "check free disk space, memory and `ulimit -a`"
        )
        lines = [f"the system refused: {describe(error)}; {advice}"]
        status = failure
    except Exception as error:
        lines = [describe(error), "please report it; MPILAUNCH_DISABLE=1 runs a command without mpilaunch"]
        status = failure
    if lines:
        _complain(lines, environ)
    with suppress(OSError):
        rank.give_up_plan()
    own_process.leave(status)


def _complain(lines: list[str], environ: dict[str, str]) -> None:
    try:
        from mpilaunch.output import messages

        messages.once_for_launch(lines, environ)
    except Exception:  # the install is broken
        say(*lines)


def _meant_a_subcommand(words: list[str], missing: str) -> list[str]:
    if missing in COMMANDS and missing in words[1:] and "--" not in words:
        at = words.index(missing)
        return [f"the subcommand comes first: {shlex.join(['mpilaunch', missing, *words[:at], *words[at + 1 :]])}"]
    hint = suggestion(words[0], (*COMMANDS, "--help", "--version")) if not words[0].startswith("-") else ""
    return [f"'{words[0]}' is no subcommand either{hint}"] if hint else []
