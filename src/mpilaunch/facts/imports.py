"""Whether a Python program imports MPI or a training framework, from its source and that of its modules."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpilaunch.integrations import frameworks
from mpilaunch.model.enums import MpiUse
from mpilaunch.model.program import MAX_BYTES, STEERING, FrameworkUse, Import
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


class ImportUse(NamedTuple):
    level: MpiUse = MpiUse.UNUSED
    evidence: str = ""
    has_other_transport: bool = False
    files: tuple[str, ...] = ()  # the sources that were read
    through: str = ""  # the package by which it uses MPI
    framework: FrameworkUse | None = None
    foreign: tuple[str, ...] = ()  # the other top-level modules that it imports, which are not under the roots
    imports: tuple[str, ...] = ()  # the modules that are not its own, cut to two parts, such as torch.nn
    earlier: Mapping[str, bool] = {}  # the packages that it imports before MPI, in order, and whether it always does


class _Source(NamedTuple):
    label: str  # its path, unless the text is given
    text: bytes | None = None
    is_reached: bool = True  # it runs whatever the program's arguments are
    is_main: bool = True
    order: tuple[int, ...] = ()  # of the imports that lead to it, each one's place in its own file


class _Reached(NamedTuple):
    """An import, and how the program comes to it."""

    order: tuple[int, ...]
    statement: Import
    label: str  # of its source
    is_certain: bool

    @property
    def package(self) -> str:
        return self.statement.name.partition(".")[0]


class EntryPoint(NamedTuple):
    """What an interpreter is told to run."""

    mode: str  # "c", "m", or nothing for a script
    operand: str


class ModuleRoots(NamedTuple):
    """The directories in which modules are looked for."""

    own: Sequence[str]
    installed: Mapping[str, str] = {}  # for each top-level module that is to be followed


def of(entry: EntryPoint, roots: ModuleRoots, cache: Cache) -> ImportUse:
    mode, operand = entry
    if not operand:
        return ImportUse()
    if mode == "m" and _within(operand, ("mpi4py",)):
        return ImportUse(MpiUse.CERTAIN, f"it runs -m {operand}", through="mpi4py")
    if mode == "m":
        paths = _module_files(f"{operand}.__main__", roots)
        sources = [_Source(path, is_main=path == paths[-1]) for path in paths]
        sources = sources or [_Source(f"-m {operand}", os.fsencode(f"import {operand}"))]
    else:
        sources = [_Source("-c", os.fsencode(operand)) if mode == "c" else _Source(operand)]
    return _use(sources, roots, cache)


def _within(name: str, packages: Sequence[str]) -> bool:
    return any(name == package or name.startswith(package + ".") for package in packages)


def _use(queue: list[_Source], roots: ModuleRoots, cache: Cache) -> ImportUse:
    max_files = _MAX_FILES_INSTALLED if roots.installed else _MAX_FILES
    seen = {source.label for source in queue}
    hits: list[_Reached] = []
    of_frameworks: dict[str, str] = {}
    foreign_names: list[str] = []
    others: list[_Reached] = []
    is_steered = False
    for source in queue:
        for place, imported in enumerate(_imports(source, cache)):
            is_certain = source.is_reached and (imported.as_main if source.is_main else imported.always)
            reached = _Reached((*source.order, place), imported, source.label, is_certain)
            if imported.name == STEERING:
                is_steered = True
            elif _within(imported.name, _INITIALISERS + _MAY_USE):
                hits.append(reached)
            elif _within(imported.name, _FRAMEWORKS):
                of_frameworks.setdefault(imported.name, source.label)
            elif paths := _module_files(imported.name, roots, source.label):
                others.append(reached)
                for path in paths:
                    if path not in seen and len(seen) < max_files:
                        seen.add(path)
                        queue.append(_Source(path, is_reached=is_certain, is_main=False, order=reached.order))
            elif not imported.name.startswith("."):
                foreign_names.append(imported.name)
                others.append(reached)
    from_elsewhere = [*foreign_names, *of_frameworks, *(hit.statement.name for hit in hits)]
    read = tuple(source.label for source in queue if source.text is None)
    use = ImportUse(
        files=read,
        framework=_framework(of_frameworks),
        foreign=tuple(dict.fromkeys(name.partition(".")[0] for name in foreign_names)),
        imports=tuple(sorted({".".join(name.split(".")[:2]) for name in from_elsewhere})),
    )
    if not hits:
        return use
    # The probe does not search the script's directory, so it would not find a copy that is kept there.
    is_steered |= any(_module_files(hit.package, ModuleRoots(roots.own[:1])) for hit in hits)
    starting = [hit for hit in hits if _within(hit.statement.name, _INITIALISERS)]
    certain = [
        hit for hit in starting if hit.is_certain and not is_steered and not (hit.statement.idle and of_frameworks)
    ]
    # mpi4py comes first, since MPI can be started through it just as the program does.
    chosen = min(certain or hits, key=lambda hit: (hit.package in WITH_OWN_LIBRARY, hit not in starting, hit.order))
    name = chosen.statement.name
    return use._replace(
        level=MpiUse.CERTAIN if certain else MpiUse.POSSIBLE,
        evidence=f"{chosen.label} {'imports' if certain else 'may use'} {name}",
        has_other_transport=bool(certain) and _within(name, _WITH_OTHER_TRANSPORT),
        through=chosen.package,
        earlier=_before(chosen, [*others, *starting]),
    )


def _before(chosen: _Reached, others: Sequence[_Reached]) -> dict[str, bool]:
    """The first import that loads an MPI library decides which one the later ones get."""
    earlier: dict[str, bool] = {}
    for other in sorted(others):
        if other.order < chosen.order and other.package not in ("", chosen.package):
            earlier[other.package] = earlier.get(other.package, False) or other.is_certain
    return earlier


def _framework(used: dict[str, str]) -> FrameworkUse | None:
    """From the frameworks' names that the program uses, each with the source that does."""
    for framework in frameworks.ALL:
        spawning = [name for name in used if _within(name, framework.spawning_names)]
        for name in spawning or [name for name in used if _within(name, framework.distributed_names)]:
            return FrameworkUse(framework.name, f"{used[name]} uses {name}", spawns=bool(spawning))
    return None


def _module_files(name: str, roots: ModuleRoots, importer: str = "") -> list[str]:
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
    return [Import(*fields) for fields in cache.ask(["imports", Import._fields, path], ask, timeout=1)]


def _parsed(text: bytes) -> tuple[list[Import], str]:
    """Also return the parser's own file, since a cached result depends on that too."""
    from mpilaunch.facts import python_source  # a program that is in the cache does not pay for this import

    return python_source.imports(text, suspects=_MAY_USE, followed=frameworks.PACKAGES), python_source.__file__
