"""Turning this process into the job, with the state that mpilaunch itself was started in."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NoReturn

from mpilaunch.errors import NOT_EXECUTABLE, NOT_FOUND, REFUSED, CommandNotFound, Error
from mpilaunch.front import inheritance, rank
from mpilaunch.integrations import launchers
from mpilaunch.model.plan import Limit
from mpilaunch.model.program import Command, Program
from mpilaunch.system import files, host
from mpilaunch.text import first, say

_NO_COMMAND = Command((), Program(), ())  # a rank does not know its launcher's options


def locate(word: str, environ: Mapping[str, str]) -> str:
    path = files.which(word, environ, may_hang=True)
    if not path:
        problem = "no such file" if "/" in word else "command not found"
        raise CommandNotFound(word, f"{word}: {problem}; {_way_forward(word, environ)}")
    if os.path.isdir(path):
        raise Error(f"{path} is a directory; name a program in it", status=NOT_EXECUTABLE)
    if os.path.exists(path) and not os.access(path, os.X_OK):
        raise Error(f"{path} is not executable; chmod +x it, or put its interpreter before it", status=NOT_EXECUTABLE)
    return path


def _way_forward(word: str, environ: Mapping[str, str]) -> str:
    if os.path.isfile(word):
        needs_python = word.endswith(".py") and not os.access(word, os.X_OK)
        return f"for the file here, write {'python ' if needs_python else './'}{word}"
    if "=" in word and word.partition("=")[0].isidentifier():
        return "to set a variable, put it before mpilaunch"
    if " " in word and files.which(word.partition(" ")[0], environ):
        return "leave out the quotes, or use sh -c"
    launcher = launchers.get(launchers.read_rank(environ).launcher)
    if "/" not in word and (setting := launcher.withholds_environment(_NO_COMMAND, environ)):
        return f"with {setting}, {launcher.title} does not pass on PATH; give it {launcher.forwarding(['PATH'])}"
    return "check its spelling" if "/" in word else "check its spelling and PATH"


def raise_limits(limits: Iterable[Limit]) -> None:
    inheritance.set_soft_limits(host.by_number(limits))


def exec_or_explain(argv: Sequence[str], environ: Mapping[str, str], limits: Iterable[Limit] = ()) -> int:
    """Return the status to exit with, if the program cannot be run."""
    try:
        exec_job(argv, environ, limits)
    except Error as error:
        say(*error.lines)
        return error.status or REFUSED


def exec_job(argv: Sequence[str], environ: Mapping[str, str], limits: Iterable[Limit] = ()) -> NoReturn:
    """Raises Error if the program cannot be run."""
    path = locate(argv[0], environ)
    raise_limits(limits)
    with suppress(OSError):
        rank.give_up_plan()
    inheritance.restore_signals()
    try:
        try:
            os.execve(path, list(argv), environ)
        except OSError as error:
            if error.errno != errno.ENOEXEC or b"\0" in files.head(path, 80):
                raise
            os.execve("/bin/sh", ["/bin/sh", path, *argv[1:]], environ)  # as a shell does without a #! line
    except FileNotFoundError:
        interpreter = first(files.shebang(path))
        if interpreter.endswith("\r"):
            raise Error(f"{path} has Windows line endings; convert it with dos2unix", status=NOT_FOUND) from None
        what = f"its interpreter {interpreter}" if interpreter else "it, or its loader,"
        raise Error(f"cannot run {path}: {what} does not exist", status=NOT_FOUND) from None
    except OSError as error:
        raise Error(f"cannot run {path}: {error.strerror}", status=NOT_EXECUTABLE) from None
