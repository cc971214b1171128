"""What each program of a command is, and which MPI it uses. None of them is ever run."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpilaunch.facts import imports, library, packages
from mpilaunch.facts.command import is_python
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import MpiUse, Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.program import Command, InspectedProgram, Program
from mpilaunch.model.request import Profile
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

_LONG_OPTIONS_WITH_VALUE = ("--check-hash-based-pycs", "--jit")  # CPython's and PyPy's
_PATH_FLAGS = "IEsSP"  # the interpreter's flags that change which mpi4py it finds
_LINK_TABLE_BYTES = 2**18
_IGNORING_FLAGS = {"-I", "-E", "-S"}  # with these, Python runs no sitecustomize from PYTHONPATH


def gather(facts: Facts, profile: Profile, environ: Mapping[str, str], cache: Cache) -> tuple[InspectedProgram, ...]:
    """A subprocess is started only for a program that may use MPI, and its answer is cached."""
    command, launcher, timeout = facts.command, launchers.of(facts), profile["verify.timeout"]
    insists = bool(facts.expect) or profile["verify.mode"] == "always"
    # Under an mpirun, MPI is simply tried. In a rank or under a scheduler's launcher, its library has to tell.
    is_paired = launcher.starts_mpi if facts.is_rank else command.is_remote and launcher.wraps_ranks
    is_local = facts.stays_here and (launcher.is_mpirun or not command.launcher)
    found = []
    for program in command.programs:
        given = {**environ, **command.added_variables(program)}
        identified = _Reader(command, program, given, cache, timeout).identify()
        if identified.binary and (
            identified.use is not MpiUse.UNUSED or facts.position is not Position.SINGLETON or insists
        ):
            identified = _linked(identified, given, cache, timeout)
        is_wanted = is_paired or (is_local and identified.use is MpiUse.CERTAIN)
        if is_wanted and identified.can_be_tried and (insists or identified.use is not MpiUse.UNUSED):
            identified = identified._replace(library=library.of(command, identified, given, cache, timeout))
        found.append(identified)
    return tuple(found)


def thoroughly(
    command: Command, environ: Mapping[str, str], cache: Cache, timeout: float, *, is_mpi: bool
) -> InspectedProgram:
    """For a command without a launcher, which is to get one. This looks into installed packages too."""
    given = {**environ, **command.added_variables(command.head)}
    program = _Reader(command, command.head, given, cache, timeout, follows_packages=True).identify()
    if program.binary:
        program = _linked(program, given, cache, timeout)
    if program.can_be_tried and (is_mpi or program.use is not MpiUse.UNUSED):
        program = program._replace(library=library.of(command, program, given, cache, timeout))
    return program


def _linked(program: InspectedProgram, environ: Mapping[str, str], cache: Cache, timeout: float) -> InspectedProgram:
    libmpi = library.linked(program.binary, environ, cache, timeout)
    return program._replace(libmpi=libmpi, use=MpiUse.CERTAIN if libmpi else MpiUse.UNUSED)


class _Reader(NamedTuple):
    command: Command
    program: Program
    environ: Mapping[str, str]
    cache: Cache
    timeout: float
    follows_packages: bool = False

    def identify(self) -> InspectedProgram:
        command, program, environ, argv = self.command, self.program, self.environ, self.program.argv
        if program.hidden or not argv:
            return InspectedProgram(program, evidence=program.hidden or "the launcher is given no program")
        if command.container or command.submits:
            return InspectedProgram(program, evidence=f"{argv[0]} runs the program somewhere else")
        if words := launchers.get(command.launcher).python_words(command, program, environ):
            return self._python("python", words)
        if is_python(argv[0]):
            return self._python(argv[0], argv[1:])
        if program.selectors or (command.launcher and command.head.selectors):
            # A script is the same file inside that environment, unless it has uv make one of its own.
            if argv[0].endswith(".py") and not has_own_environment(argv[0]):
                return self._python("python", argv)
            return InspectedProgram(program, evidence=f"{argv[0]} is looked up in another environment")
        path = files.which(argv[0], environ) or (files.which(f"./{argv[0]}", environ) if command.launcher else "")
        start = files.head(path, _LINK_TABLE_BYTES)
        if start.startswith(b"\x7fELF"):
            # This is a hint only; the loader is asked when it matters.
            return InspectedProgram(program, binary=path, use=MpiUse.POSSIBLE if b"libmpi" in start else MpiUse.UNUSED)
        line = interpreter_line(path)
        if line and is_python(line[0]):
            return self._python(line[0], (*line[1:], path))
        what = "a script" if start else "no program that can be read"
        return InspectedProgram(program, evidence=f"{argv[0]} is {what}")

    def _python(self, interpreter: str, words: Sequence[str]) -> InspectedProgram:
        flags, mode, operand = python_arguments(words)
        if self.follows_packages and not mode and files.is_file(f"{operand}/__main__.py"):
            operand = f"{operand}/__main__.py"
        paths = [path for path in self.environ.get("PYTHONPATH", "").split(":") if path]
        roots = ["." if mode or not operand else os.path.dirname(files.real_path(operand)), *paths]
        entry, found = imports.EntryPoint(mode, operand), InspectedProgram(self.program, (interpreter, *flags))
        use = imports.of(entry, imports.ModuleRoots(roots), self.cache)
        found = found._replace(modules=tuple(path for path in use.files if path != operand))
        start = [*library.selectors(self.command, found), *found.python]
        python = packages.Interpreter(start, self.environ, self.cache, self.timeout)
        installed: list[str] = []
        if self.follows_packages:
            use, installed = packages.use(entry, roots, use, python)
            found = found._replace(unread=_unread(entry, use))
        if use.level is MpiUse.CERTAIN and "MPI4PY_RC_INITIALIZE" in self.environ:  # the import may then start nothing
            use = use._replace(level=MpiUse.POSSIBLE)
        found = found._replace(
            use=use.level, evidence=use.evidence, has_other_transport=use.has_other_transport, framework=use.framework
        )
        if (
            installed
            and use.level is not MpiUse.CERTAIN
            and not use.framework
            and use.through not in imports.WITH_OWN_LIBRARY
        ):
            for name, step in python.steps(installed).items():
                evidence = f"it imports {name}, which links {os.path.basename(python.library_after([step]))}"
                return found._replace(use=MpiUse.POSSIBLE, evidence=evidence, steps=(step,))
        if not use.through:
            return found
        steps, is_open = python.steps_up_to(use)
        return found._replace(steps=steps, use=MpiUse.POSSIBLE if is_open else use.level)


def _unread(entry: imports.EntryPoint, use: imports.ImportUse) -> str:
    if entry.mode == "m":
        return "" if use.files else f"the module {entry.operand} is missing, or is a general tool"
    if not entry.operand:
        return "Python is given no script"
    return "" if entry.mode or files.exists(entry.operand) else f"{entry.operand} does not exist"


def has_own_environment(script: str) -> bool:
    """Whether it lists its dependencies in a comment, from which uv makes an environment."""
    return b"# /// script" in files.head(script, 4096)


def interpreter_line(script: str) -> list[str]:
    """Return the words of its #! line, without a leading `env`."""
    line = files.shebang(script)
    while line and (os.path.basename(line[0]) == "env" or line[0] == "-S"):
        line.pop(0)
    return line


def python_arguments(words: Sequence[str]) -> tuple[list[str], str, str]:
    """The flags that bear on imports; "c", "m" or nothing; and the code, the module or the script."""
    rest, flags = list(words), []
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word in _LONG_OPTIONS_WITH_VALUE:
            del rest[:1]
        letters = "" if word.startswith("--") else word[1:]
        for at, letter in enumerate(letters, 1):
            if letter in _PATH_FLAGS:
                flags.append(f"-{letter}")
            elif letter in "cmWX":
                value = letters[at:] or (rest.pop(0) if rest else "")
                if letter in "cm":
                    return flags, letter, value
                break
    return flags, "", rest[0] if rest and rest[0] != "-" else ""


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
        argv = interpreter_line(files.which(argv[0], environ))
    if not (argv and is_python(argv[0]) and _is_binary(files.which(argv[0], environ))):
        return False
    flags, _, _ = python_arguments(argv[1:])
    return _IGNORING_FLAGS.isdisjoint(flags)


def _is_binary(path: str) -> bool:
    return files.head(path, 4) == b"\x7fELF"
