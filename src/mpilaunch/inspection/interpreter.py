"""Whether a command leads straight to Python interpreters that will read PYTHONPATH, with no script on the way."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from mpilaunch.inspection import programs
from mpilaunch.inspection.command import is_python
from mpilaunch.integrations import launchers
from mpilaunch.model.command import Command, Program
from mpilaunch.system import files

_IGNORING_FLAGS = {"-I", "-E", "-S"}  # with these, Python runs no sitecustomize from PYTHONPATH


def starts_python(command: Command, environ: Mapping[str, str]) -> bool:
    if command.container or command.submits or command.unknown:
        return False
    if command.launcher and not _launcher_passes_on(command, {**environ, **dict(command.head.variables)}):
        return False
    return all(_is_python_program(command, program, environ) for program in command.programs)


def _launcher_passes_on(command: Command, environ: Mapping[str, str]) -> bool:
    launcher, head = launchers.get(command.launcher), command.head
    if not _has_plain_prefixes(command, head, environ):
        return False
    if launcher.runs_python:
        return launcher.starts_ranks_as_children(command, environ) and _is_interpreter(head.argv, environ)
    if not launcher.wraps_ranks:  # nothing is known of how it starts a program
        return False
    # A site's script around a launcher may change PYTHONPATH. Intel's own, beside its proxy, does not.
    path = files.real_path(files.which(head.argv[0], environ))
    is_vendors = bool(launcher.companion) and files.exists(f"{os.path.dirname(path)}/{launcher.companion}")
    return _is_binary(path) or is_vendors


def _is_python_program(command: Command, program: Program, environ: Mapping[str, str]) -> bool:
    added = command.added_variables(program)
    if not program.argv or "PYTHONPATH" in added:
        return False
    given = {**environ, **added}
    if launchers.get(command.launcher).python_words(command, program, given):
        return True  # the launcher's own interpreter runs it
    return _has_plain_prefixes(command, program, given) and _is_interpreter(program.argv, given)


def _has_plain_prefixes(command: Command, program: Program, environ: Mapping[str, str]) -> bool:
    """`conda run` and its like run scripts, and so may a prefix that a profile has added."""
    words = command.argv[program.at : program.end - len(program.argv)]
    return not program.selectors and not any(files.shebang(files.which(word, environ)) for word in words)


def _is_interpreter(argv: Sequence[str], environ: Mapping[str, str]) -> bool:
    """A `python` may be a script itself, such as pyenv's, or one that enters a container."""
    if not is_python(argv[0]):
        argv = programs.interpreter_line(files.which(argv[0], environ))
    if not (argv and is_python(argv[0]) and _is_binary(files.which(argv[0], environ))):
        return False
    flags, _, _ = programs.python_arguments(argv[1:])
    return _IGNORING_FLAGS.isdisjoint(flags)


def _is_binary(path: str) -> bool:
    return files.head(path, 4) == b"\x7fELF"
