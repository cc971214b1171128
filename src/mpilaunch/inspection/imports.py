"""Whether a Python program imports MPI or a training framework, from its source and that of its modules."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpilaunch.integrations import frameworks
from mpilaunch.model.enums import MpiUse
from mpilaunch.model.program import FrameworkUse
from mpilaunch.model.source import MAX_BYTES, STEERING, Import
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

_WITH_OTHER_TRANSPORT = ("horovod",)
# These link an MPI library themselves, which need not be the one that mpi4py would load.
WITH_OWN_LIBRARY = ("petsc4py", "slepc4py")
_INITIALISERS = (
    *("mpi4py.MPI", "mpi4py.futures", "mpi4py.util", "petsc4py.PETSc", "slepc4py.SLEPc", "dolfinx", "firedrake"),
    *_WITH_OTHER_TRANSPORT,
)
_MAY_USE = ("mpi4py", "dolfinx", "firedrake", "schwimmbad", "mpi4jax", *WITH_OWN_LIBRARY)
# These have their own way of finding each other, so beside them an import of MPI may be idle.
_FRAMEWORKS = (*frameworks.PACKAGES, "tensorflow")
_MAX_FILES, _MAX_FILES_INSTALLED = 24, 300


class Use(NamedTuple):
    level: MpiUse = MpiUse.UNUSED
    evidence: str = ""
    has_other_transport: bool = False
    files: tuple[str, ...] = ()  # the sources that were read
    through: str = ""  # the package by which it uses MPI
    framework: FrameworkUse | None = None
    foreign: tuple[str, ...] = ()  # the other top-level modules that it imports, which are not under the roots


class _Source(NamedTuple):
    label: str  # its path, unless the text is given
    text: bytes | None = None
    is_reached: bool = True  # it runs whatever the program's arguments are
    is_main: bool = True


class Entry(NamedTuple):
    """What an interpreter is told to run."""

    mode: str  # "c", "m", or nothing for a script
    operand: str


class Roots(NamedTuple):
    """The directories in which modules are looked for."""

    own: Sequence[str]
    installed: Mapping[str, str] = {}  # for each top-level module that is to be followed


def of(entry: Entry, roots: Roots, cache: Cache) -> Use:
    mode, operand = entry
    if not operand:
        return Use()
    if mode == "m" and _within(operand, ("mpi4py",)):
        return Use(MpiUse.CERTAIN, f"it runs -m {operand}", through="mpi4py")
    if mode == "m":
        paths = _module_files(f"{operand}.__main__", roots)
        sources = [_Source(path, is_main=path == paths[-1]) for path in paths]
        sources = sources or [_Source(f"-m {operand}", os.fsencode(f"import {operand}"))]
    else:
        sources = [_Source("-c", os.fsencode(operand)) if mode == "c" else _Source(operand)]
    return _use(sources, roots, cache)


def _within(name: str, packages: Sequence[str]) -> bool:
    return any(name == package or name.startswith(package + ".") for package in packages)


def _use(queue: list[_Source], roots: Roots, cache: Cache) -> Use:
    max_files = _MAX_FILES_INSTALLED if roots.installed else _MAX_FILES
    seen = {source.label for source in queue}
    hits: list[tuple[Import, str, bool]] = []
    of_frameworks: dict[str, str] = {}
    foreign: list[str] = []
    is_steered = False
    for source in queue:
        for each in _imports(source, cache):
            is_certain = source.is_reached and (each.as_main if source.is_main else each.always)
            if each.name == STEERING:
                is_steered = True
            elif _within(each.name, _INITIALISERS + _MAY_USE):
                hits.append((each, source.label, is_certain))
            elif _within(each.name, _FRAMEWORKS):
                of_frameworks.setdefault(each.name, source.label)
            elif paths := _module_files(each.name, roots, source.label):
                for path in paths:
                    if path not in seen and len(seen) < max_files:
                        seen.add(path)
                        queue.append(_Source(path, is_reached=is_certain, is_main=False))
            elif not each.name.startswith("."):
                foreign.append(each.name.partition(".")[0])
    read = tuple(source.label for source in queue if source.text is None)
    use = Use(files=read, framework=_framework(of_frameworks), foreign=tuple(dict.fromkeys(foreign)))
    # mpi4py comes first, since its library can be asked.
    hits.sort(key=lambda hit: _within(hit[0].name, WITH_OWN_LIBRARY))
    for each, label, is_certain in hits:
        if is_certain and not is_steered and _within(each.name, _INITIALISERS) and not (each.idle and of_frameworks):
            return _through(use, each.name, MpiUse.CERTAIN, f"{label} imports {each.name}")
    return _through(use, hits[0][0].name, MpiUse.POSSIBLE, f"{hits[0][1]} may use {hits[0][0].name}") if hits else use


def _through(use: Use, name: str, level: MpiUse, evidence: str) -> Use:
    is_optional = level is MpiUse.CERTAIN and _within(name, _WITH_OTHER_TRANSPORT)
    return use._replace(level=level, evidence=evidence, has_other_transport=is_optional, through=name.partition(".")[0])


def _framework(used: dict[str, str]) -> FrameworkUse | None:
    """From the frameworks' names that the program uses, each with the source that does."""
    for framework in frameworks.ALL:
        spawning = [name for name in used if _within(name, framework.spawning_names)]
        for name in spawning or [name for name in used if _within(name, framework.distributed_names)]:
            return FrameworkUse(framework.name, f"{used[name]} uses {name}", spawns=bool(spawning))
    return None


def _module_files(name: str, roots: Roots, importer: str = "") -> list[str]:
    """The files that importing it would run, as far as they are under the roots."""
    dots = len(name) - len(name.lstrip("."))
    if dots:
        places = [os.path.join(os.path.dirname(importer), "../" * (dots - 1))]
    else:
        places = [*roots.own, *filter(None, [roots.installed.get(name.partition(".")[0])])]
    for root in places:
        found, stem = [], root
        for part in name[dots:].split("."):
            stem = os.path.normpath(os.path.join(stem, part))
            found += [path for path in (f"{stem}/__init__.py", f"{stem}.py") if files.is_file(path)][:1]
        if found:
            return found
    return []


def _imports(source: _Source, cache: Cache) -> list[Import]:
    if source.text is not None:
        return _parsed(source.text)[0]
    path = os.path.abspath(source.label)

    def ask() -> tuple[list[Import], list[str]]:
        found, parser = _parsed(files.head(path, MAX_BYTES))
        return found, [path, parser]

    # Parsing a large program would cost every launch, and every rank, more than all else.
    return [Import(*each) for each in cache.ask(["imports", Import._fields, path], ask, timeout=1)]


def _parsed(text: bytes) -> tuple[list[Import], str]:
    """Also return the parser's own file, since a cached result depends on that too."""
    from mpilaunch.inspection import python_source  # a program that is in the cache does not pay for this import

    return python_source.imports(text, suspects=_MAY_USE, followed=frameworks.PACKAGES), python_source.__file__
