"""What each program of a command is, and whether it uses MPI. None of them is ever run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import NamedTuple

from mpilaunch.inspection.command import Command, Program, is_python
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

CERTAIN, POSSIBLE, UNUSED = "certain", "possible", "unused"
_PATH_FLAGS = "IEsSP"  # the interpreter's flags that change which mpi4py it finds
_LINK_TABLE_BYTES = 2**18


class Target(NamedTuple):
    program: Program
    python: tuple[str, ...] = ()  # the words that start its interpreter
    binary: str = ""
    use: str = UNUSED
    evidence: str = ""  # of its use of MPI; or, if it is neither Python nor a binary, why it is unknown

    @property
    def visible(self) -> bool:
        return bool(self.python or self.binary)


def gather(command: Command, environ: Mapping[str, str], cache: Cache) -> list[Target]:
    return [_target(command, program, environment(command, program, environ), cache) for program in command.programs]


def environment(command: Command, program: Program, environ: Mapping[str, str]) -> dict[str, str]:
    """With what `env` and the launcher's own options add for this program."""
    passed = [
        "=".join(option.values).partition("=")
        for option in command.options
        if option.name in ("x", "env", "genv") and command.family == "mpirun"
    ]
    added = [*command.head.variables, *((name, value) for name, equals, value in passed if name and equals)]
    return {**environ, **dict(added), **dict(program.variables)}


def _target(command: Command, program: Program, environ: Mapping[str, str], cache: Cache) -> Target:
    argv = program.argv
    if program.hidden or not argv:
        return Target(program, evidence=program.hidden or "the launcher is given no program")
    if command.container or command.submits:
        return Target(program, evidence=f"{argv[0]} runs the program somewhere else")
    if command.launcher and command.launcher.python and not command.option("no-python"):
        return _python(program, ("python",), ("-m",) * bool(command.option("m", "module")) + argv, environ, cache)
    if is_python(argv[0]):
        return _python(program, argv[:1], argv[1:], environ, cache)
    if program.selectors or (command.launcher and command.head.selectors):
        # Only a script is the same file for us as inside that environment; uv gives some their own.
        if argv[0].endswith(".py") and b"# /// script" not in files.head(argv[0], 4096):
            return _python(program, ("python",), argv, environ, cache)
        return Target(program, evidence=f"{argv[0]} is looked up in another environment")
    path = files.which(argv[0], environ) or (files.which(f"./{argv[0]}", environ) if command.launcher else "")
    start = files.head(path, _LINK_TABLE_BYTES)
    if start.startswith(b"\x7fELF"):
        # A hint only; the loader is asked when it matters.
        return Target(program, binary=path, use=POSSIBLE if b"libmpi" in start else UNUSED)
    line = files.shebang(path)
    while line and (os.path.basename(line[0]) == "env" or line[0] == "-S"):
        line.pop(0)
    if line and is_python(line[0]):
        return _python(program, (line[0],), (*line[1:], path), environ, cache)
    return Target(program, evidence=f"{argv[0]} is {'a script' if start else 'not a program that can be read'}")


def _python(
    program: Program, python: tuple[str, ...], words: tuple[str, ...], environ: Mapping[str, str], cache: Cache
) -> Target:
    rest, kind = list(words), ""
    while rest and rest[0].startswith("-") and rest[0] != "-" and not kind:
        letters = "" if rest[0].startswith("--") else rest[0][1:]
        del rest[0]
        for at, letter in enumerate(letters, 1):
            python += (f"-{letter}",) * (letter in _PATH_FLAGS)
            if letter in "cmWX":
                rest[:0] = [letters[at:]] if letters[at:] else []
                kind, rest = (letter, rest) if letter in "cm" else ("", rest[1:])
                break
    if not rest or rest[0] == "-":
        return Target(program, python)
    if kind == "m" and rest[0].partition(".")[0] == "mpi4py":
        return Target(program, python, use=CERTAIN, evidence=f"it runs -m {rest[0]}")
    if kind == "c" and "import" not in rest[0]:
        return Target(program, python)
    from mpilaunch.inspection import imports

    roots = [os.path.dirname(os.path.realpath(rest[0])) if not kind else "."]
    roots += [path for path in environ.get("PYTHONPATH", "").split(":") if path]
    label, source = {"m": (f"-m {rest[0]}", f"import {rest[0]}.__main__"), "c": ("-c", rest[0])}.get(
        kind, (rest[0], "")
    )
    use = imports.use(label, os.fsencode(source) if kind else None, roots, cache)
    return Target(program, python, use=use.level, evidence=use.evidence)
