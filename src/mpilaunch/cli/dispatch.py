"""Choosing the subcommand, and the one place where errors become messages and mpilaunch exits."""

from __future__ import annotations

import gc
import os
import signal
import sys
from contextlib import suppress
from typing import NoReturn

from mpilaunch import __version__
from mpilaunch.errors import BAD_INPUT, NOT_FOUND, REFUSED, Error
from mpilaunch.system import linux, processes
from mpilaunch.text import say, shell_line, suggestion

COMMANDS = ("run", "doctor", "explain", "clean", "ps", "env", "profile", "slurm")


def main(words: list[str]) -> NoReturn:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    name = words.pop(0) if words and words[0] in COMMANDS else "run"
    failure = REFUSED if name == "run" else BAD_INPUT
    try:
        # Python adds LC_CTYPE to its own environment; /proc has the one that we were given.
        environ = processes.environ(os.getpid()) if processes.visible() else dict(os.environ)
        command = __import__(f"mpilaunch.cli.{name}", fromlist=["main"])  # importlib would bring warnings along
        gc.freeze()
        gc.enable()
        status: int = command.main(words, environ)
        if sys.stdout:
            sys.stdout.flush()
    except Error as error:
        say(*error.lines, *_meant_a_subcommand(words, error) if words and error.status == NOT_FOUND else ())
        status = error.status or failure
    except BrokenPipeError:
        status = -signal.SIGPIPE
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        say(f"the system refused: {error.strerror}{where}; check free disk space, memory and `ulimit -a`")
        status = failure
    except Exception as error:
        say(_describe_bug(error), "please report it; MPILAUNCH_DISABLE=1 runs a command without mpilaunch")
        status = failure
    _exit(status)


def _meant_a_subcommand(words: list[str], error: Error) -> list[str]:
    missing = error.lines[0].partition(":")[0]
    if missing in COMMANDS and missing in words[1:] and "--" not in words:
        at = words.index(missing)
        return [f"the subcommand comes first: {shell_line(['mpilaunch', missing, *words[:at], *words[at + 1 :]])}"]
    hint = suggestion(words[0], (*COMMANDS, "--help")) if not words[0].startswith("-") else ""
    return [f"'{words[0]}' is no subcommand either{hint}"] if hint else []


def _describe_bug(error: Exception) -> str:
    import traceback

    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"a bug in mpilaunch {__version__}: {error!r} at {frame.filename}:{frame.lineno}"


def _exit(status: int) -> NoReturn:
    """A negative status is a signal to die of, so that the caller sees what it would see bare."""
    if status < 0:
        linux.forbid_core_dump()
        with suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        with suppress(ValueError):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
        status = 128 - status  # pid 1 cannot signal itself
    os._exit(status)
