"""Which program a command runs, and which state its code is in. Nothing is run, not even git."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mpilaunch import masking, text
from mpilaunch.facts import imports, programs
from mpilaunch.facts.command import is_python, parse
from mpilaunch.history import known
from mpilaunch.integrations import launchers
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model.facts import Facts
from mpilaunch.model.history import Code
from mpilaunch.model.request import Profile
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

_CHECKED_BYTES = 2**18  # a compiled program has its build's id near its start
_MOST_MODULES = 100
_MOST_WORDS = 128
_MOST_LAYERS = 8
_PACKED_REFS_BYTES = 2**22
# Each of these runs the script after it.
_RUNNING_MODULES = ("mpi4py", "mpi4py.futures", "mpi4py.run", "cProfile", "coverage", "debugpy", "pdb")


class Target(NamedTuple):
    """What a command runs in the end, behind its launchers and wrappers."""

    mode: str  # "c" for code, "m" for a module, "f" for a file, and nothing for a word that PATH leads to
    operand: str
    arguments: Sequence[str]


_STANDARD_INPUT = Target("c", "", ())


def identify(target: Target, directory: str) -> Code:
    """A program stays the same under another launcher, wrapper, size or interpreter."""
    mode, operand, arguments = target
    name = masking.masked(operand)
    if mode == "f":
        name = os.path.normpath(os.path.join(directory, name))
    # Two projects may each have a module `train`.
    key = text.digest(f"{mode} {name} {directory if mode == 'm' else ''}")
    return Code(text.shortened(name), key, tuple(first_words(arguments)), name if mode == "f" else "")


def first_words(argv: Sequence[str]) -> list[str]:
    """Return them masked. That would take seconds for all the names that a `*` can stand for."""
    rest = [f"(and {len(argv) - _MOST_WORDS} more)"] if len(argv) > _MOST_WORDS else []
    return masking.masked_words(argv[:_MOST_WORDS]) + rest


def find_target(facts: Facts, profile: Profile, directory: str) -> Target:
    """Look through launchers inside launchers, as in `srun torchrun`, and through wrappers."""
    command = facts.command
    for _ in range(_MOST_LAYERS):
        program = command.programs[0]
        if not program.argv or command.container or command.submits or command.unknown:
            break
        if words := launchers.get(command.launcher).python_words(command, program, facts.environ):
            return _python_target(words)
        inner = parse(program.argv, profile, facts.environ)
        if not inner.launcher:
            target = _plain_target(program.argv)
            if not (wrapped := _wrapped(target, program.argv, directory)):
                return target
            inner = parse(wrapped, profile, facts.environ)
        command = inner
    return Target("c", " ".join(first_words(facts.command.argv)), ())


def _plain_target(argv: Sequence[str]) -> Target:
    first, *rest = argv
    if is_python(first):
        return _python_target(rest)
    if is_shell(first):
        return _shell_target(rest)
    endings = known.INTERPRETERS.get(os.path.basename(first), ())
    if script := next((word for word in rest if word.endswith(endings)), ""):
        return Target("f", script, rest[rest.index(script) + 1 :])
    return Target("f" if "/" in first or first.endswith(".py") else "", first, rest)


def _wrapped(target: Target, argv: Sequence[str], directory: str) -> Sequence[str]:
    """Return the command in the arguments of a tool or a script, as in `./bind-gpu.sh ./solver`, if there is one."""
    arguments = target.arguments
    if target.mode == "c" or is_python(argv[0]):
        return ()
    for at, word in enumerate(arguments[:_MOST_WORDS]):
        rest = arguments[at + 1 : _MOST_WORDS]
        inner = _python_target(rest) if is_python(word) else None
        if inner and (inner.mode == "m" or inner.operand.endswith(".py")):
            return arguments[at:]
        # A launcher's name may also be a mere choice, as in `./train.sh --launcher torchrun`.
        if word in launchers.COMMANDS and any(later.endswith(".py") or _is_program(later, directory) for later in rest):
            return arguments[at:]
    is_script = target.mode == "f" and files.shebang(os.path.join(directory, target.operand))
    return arguments if is_script and arguments and _is_program(arguments[0], directory) else ()


def _is_program(word: str, directory: str) -> bool:
    return "/" in word and files.head(os.path.join(directory, word), 4).startswith((b"#!", b"\x7fELF"))


def _shell_target(words: Sequence[str]) -> Target:
    at, mode = 0, "f"
    while at < len(words) and words[at].startswith(("-", "+")):
        letters = "" if words[at].startswith("--") else words[at]
        if "s" in letters:
            return _STANDARD_INPUT
        mode = "c" if "c" in letters else mode
        at += 2 if letters.endswith(("o", "O")) else 1  # as in `-euo pipefail`
    return Target(mode, words[at], words[at + 1 :]) if words[at:] else _STANDARD_INPUT


def _python_target(words: Sequence[str]) -> Target:
    _, mode, operand = programs.python_arguments(words)
    if not operand:
        return _STANDARD_INPUT
    at = next((at for at, word in enumerate(words) if word.endswith(operand)), len(words))
    arguments = words[at + 1 :]
    if mode == "m" and operand in _RUNNING_MODULES and arguments:
        start = next((at for at, word in enumerate(arguments) if word == "-m" or word.endswith(".py")), 0)
        return _python_target(arguments[start:])
    return Target(mode or "f", operand, arguments)


def with_state(code: Code, target: Target, facts: Facts, directory: str) -> Code:
    """Add what its files say. Call it early, since people go on editing while a job runs."""
    path = code.path or ("" if target.mode else files.which(target.operand, facts.variables(facts.environ)))
    modules = [module for program in facts.programs[:1] for module in program.modules][:_MOST_MODULES]
    sources = [os.path.join(directory, source) for source in (path, *sorted(modules)) if source]
    commit = _commit(os.path.dirname(sources[0])) if sources else _commit(directory) if target.mode == "m" else ""
    return code._replace(path=sources[0] if path else "", checksum=_checksum(sources), commit=commit)


def imported(target: Target, directory: str, cache: Cache) -> tuple[str, ...]:
    """Return the modules from elsewhere that a Python program imports, or that its own modules do."""
    mode, operand, _ = target
    if mode == "f":
        path = os.path.join(directory, operand)
        if not (path.endswith(".py") or is_python(text.first(programs.interpreter_line(path)))):
            return ()
        return imports.of(imports.EntryPoint("", path), imports.ModuleRoots([os.path.dirname(path)]), cache).imports
    return (
        imports.of(imports.EntryPoint(mode, operand), imports.ModuleRoots([directory]), cache).imports
        if mode == "m"
        else ()
    )


def _checksum(paths: Iterable[str]) -> str:
    checksum = 0
    for path in paths:
        if start := files.head(path, _CHECKED_BYTES):
            checksum = zlib.crc32(b"%d %b" % (os.path.getsize(path), start), checksum)
    return f"{checksum:08x}" if checksum else ""


def _commit(directory: str) -> str:
    """Return the commit that is checked out in the repository around that directory, if there is one."""
    while not files.exists(f"{directory}/.git"):
        if directory == os.path.dirname(directory):
            return ""
        directory = os.path.dirname(directory)
    # In a worktree or a submodule, `.git` is a file that names the real directory.
    own = os.path.join(directory, _line(f"{directory}/.git").removeprefix("gitdir: ") or ".git")
    common = os.path.join(own, _line(f"{own}/commondir"))
    found = _line(f"{own}/HEAD")
    if found.startswith("ref: "):
        branch = found.removeprefix("ref: ")
        found = _line(f"{common}/{branch}") or _packed(f"{common}/packed-refs", branch)
    return found if re.fullmatch(r"[0-9a-f]{40,64}", found) else ""


def _line(path: str) -> str:
    return os.fsdecode(files.head(path, 4096)).partition("\n")[0].partition("\0")[0].strip()


def _packed(path: str, branch: str) -> str:
    before, found, _ = files.head(path, _PACKED_REFS_BYTES).partition(b" %b\n" % os.fsencode(branch))
    return os.fsdecode(before.rpartition(b"\n")[2]) if found else ""
