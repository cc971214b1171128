"""The hints of a Python program and of its own modules. Installed packages are not read."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Iterator, Sequence

from mpilaunch.facts import hints, python_calls, python_source
from mpilaunch.facts.hints import Words
from mpilaunch.model.enums import Hint
from mpilaunch.model.program import MAX_BYTES, UNKNOWN, Found, PythonProgram
from mpilaunch.system import deadline, files

_MOST_FILES = 200
_IMPORT = re.compile(r"(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|[\w., \t]+)", re.MULTILINE)
# Before Python 3.10, the standard modules are looked for in vain.
_NOT_ITS_OWN = {"mpilaunch", *getattr(sys, "stdlib_module_names", ())}


def read(path: str, text: str, roots: Sequence[str], words: Words) -> tuple[PythonProgram, list[str]]:
    """Return what the program shows, and the paths on which that depends. Without a path, the text is the program."""
    finder = _Finder(roots)
    found, commands, is_settled = Found(), [], False
    queue = [path]
    for source in queue:
        deadline.renew()
        code = os.fsdecode(files.head(source, MAX_BYTES)) if source else text
        if hints.search(code, words) != Found():
            found = found.joined(hints.search(python_source.without_remarks(code), words))
        behaviour = python_calls.read(code, source)
        found = found.joined(_of_variables(behaviour, is_main=source == path))
        is_settled |= "TMPDIR" in behaviour.assigned
        commands += behaviour.commands
        finder.roots += [root for root in behaviour.module_paths if UNKNOWN not in root]
        modules = dict.fromkeys(module for name in _imported(code) for module in finder.files(name, source))
        queue += [module for module in modules if module not in queue]
        if len(queue) > _MOST_FILES:
            del queue[_MOST_FILES:]
            commands.append(UNKNOWN)
    if is_settled:
        found = found._replace(hints=found.hints - {Hint.NEEDS_TMPDIR})
    program = PythonProgram(found, tuple(filter(None, dict.fromkeys(commands))), is_settled)
    return program, [*filter(None, queue), *finder.tried, __file__]


def _of_variables(behaviour: python_calls.Behaviour, *, is_main: bool) -> Found:
    found = Found(own_exports=frozenset(behaviour.exported if is_main else ()))
    for name, defaults in behaviour.defaults.items():
        for default in defaults:
            found = found.joined(hints.of_default(name, default))
    if "TMPDIR" in behaviour.needed and "TMPDIR" not in behaviour.defaults:
        found = found.adding(Hint.NEEDS_TMPDIR)
    if "TMPDIR" in behaviour.handed_on:
        found = found.adding(Hint.MAY_EMPTY_TMPDIR)
    return found.adding(Hint.READS_TMPDIR) if "TMPDIR" in behaviour.needed | behaviour.shown else found


def _imported(code: str) -> Iterator[str]:
    """This takes a hundredth of the time that parsing would, and an import too many does no harm."""
    for package, listed in _IMPORT.findall(code):
        base = package + "." if package.strip(".") else package
        yield from (base + name for name in re.findall(r"(?:^|[(,])\s*([\w.]+)", listed))
    yield from re.findall(r"(?m)^[ \t]*from[ \t]+([\w.]+)[ \t]+import[ \t]*\*", code)
    yield from re.findall(r"""import_module\(["']([\w.]+)["']""", code)


class _Finder:
    def __init__(self, roots: Sequence[str]) -> None:
        self.roots = list(roots)
        self.tried: dict[str, bool] = {}  # a module that appears later changes the answer

    def files(self, name: str, importer: str) -> list[str]:
        """Return the files that importing it would run."""
        dots = len(name) - len(name.lstrip("."))
        if name.partition(".")[0] in _NOT_ITS_OWN:
            return []
        for root in [os.path.join(os.path.dirname(importer), "../" * (dots - 1))] if dots else self.roots:
            found, stem = [], os.path.abspath(root)
            for part in name[dots:].split("."):
                stem = os.path.join(stem, part)
                found += [path for path in (f"{stem}/__init__.py", f"{stem}.py") if self._exists(path)][:1]
                if not files.exists(stem):
                    break
            if found:
                return found
        return []

    def _exists(self, path: str) -> bool:
        if path not in self.tried:
            self.tried[path] = files.is_file(path)
        return self.tried[path]
