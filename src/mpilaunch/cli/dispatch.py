"""Choosing the subcommand, and the one place where errors become messages."""

from __future__ import annotations

import gc
import importlib
import os
import shlex
import signal
import sys
from typing import NoReturn

from mpilaunch.cli.early import leave
from mpilaunch.errors import BAD_INPUT, REFUSED, CommandNotFound, Error, describe
from mpilaunch.supervise import seat
from mpilaunch.system import original_environ, processes
from mpilaunch.text import say, suggestion

COMMANDS = ("run", "doctor", "explain", "clean", "ps", "env", "profile", "slurm")


def main(words: list[str]) -> NoReturn:
    name = words.pop(0) if words and words[0] in COMMANDS else "run"
    failure = REFUSED if name == "run" else BAD_INPUT
    if name == "run" and words and words[0].partition("=")[0] == "--forwarded":
        name = "forwarded"
    if name not in ("run", "forwarded"):
        seat.give_up()
    try:
        # Python adds LC_CTYPE to its own environment; /proc has the one that we were given.
        environ = processes.environ(os.getpid()) if processes.visible() else original_environ.restore(dict(os.environ))
        command = importlib.import_module(f"mpilaunch.cli.{name}")
        gc.freeze()
        gc.enable()
        status: int = command.main(words, environ)
        if sys.stdout:
            sys.stdout.flush()
    except CommandNotFound as error:
        say(*error.lines, *_meant_a_subcommand(words, error.word))
        status = error.status or failure
    except Error as error:
        say(*error.lines)
        status = error.status or failure
    except BrokenPipeError:
        status = -signal.SIGPIPE
    except OSError as error:
        say(f"the system refused: {describe(error)}; check free disk space, memory and `ulimit -a`")
        status = failure
    except Exception as error:
        say(describe(error), "please report it; MPILAUNCH_DISABLE=1 runs a command without mpilaunch")
        status = failure
    leave(status)


def _meant_a_subcommand(words: list[str], missing: str) -> list[str]:
    if missing in COMMANDS and missing in words[1:] and "--" not in words:
        at = words.index(missing)
        return [f"the subcommand comes first: {shlex.join(['mpilaunch', missing, *words[:at], *words[at + 1 :]])}"]
    hint = suggestion(words[0], (*COMMANDS, "--help", "--version")) if not words[0].startswith("-") else ""
    return [f"'{words[0]}' is no subcommand either{hint}"] if hint else []
