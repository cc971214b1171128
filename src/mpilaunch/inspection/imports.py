"""Whether a Python program imports MPI, from its source and that of the modules beside it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import NamedTuple

from mpilaunch.inspection import python_source
from mpilaunch.inspection.python_source import Import
from mpilaunch.model.enums import MpiUse
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

_WITH_OTHER_TRANSPORT = ("horovod",)
_INITIALISERS = ("mpi4py.MPI", "mpi4py.futures", "mpi4py.util", *_WITH_OTHER_TRANSPORT)
_MAY_USE = ("mpi4py", "petsc4py", "dolfinx", "firedrake", "schwimmbad", "mpi4jax")
# These have their own way of finding each other, so beside them an import of MPI may be idle.
_FRAMEWORKS = ("torch", "jax", "lightning", "pytorch_lightning", "deepspeed", "accelerate", "tensorflow")
_MAX_FILES = 24
_MAX_BYTES = 2**18


class Use(NamedTuple):
    level: MpiUse = MpiUse.UNUSED
    evidence: str = ""
    has_other_transport: bool = False
    files: tuple[str, ...] = ()  # the program's own sources that were read


class _Source(NamedTuple):
    label: str  # its path, unless the text is given
    text: bytes | None = None
    is_reached: bool = True  # it runs whatever the program's arguments are
    is_main: bool = True


def of_script(path: str, roots: Sequence[str], cache: Cache) -> Use:
    """The roots are the directories in which the program's own modules may be."""
    return _use([_Source(path)], roots, cache)


def of_code(code: str, roots: Sequence[str], cache: Cache) -> Use:
    return _use([_Source("-c", os.fsencode(code))], roots, cache)


def of_module(name: str, roots: Sequence[str], cache: Cache) -> Use:
    if _within(name, ("mpi4py",)):
        return Use(MpiUse.CERTAIN, f"it runs -m {name}")
    paths = _module_files(f"{name}.__main__", roots)
    sources = [_Source(path, is_main=path == paths[-1]) for path in paths]
    return _use(sources or [_Source(f"-m {name}", os.fsencode(f"import {name}"))], roots, cache)


def _within(name: str, packages: Sequence[str]) -> bool:
    return any(name == package or name.startswith(package + ".") for package in packages)


def _use(queue: list[_Source], roots: Sequence[str], cache: Cache) -> Use:
    seen = {source.label for source in queue}
    hits: list[tuple[Import, str, bool]] = []
    has_framework = is_steered = False
    for source in queue:
        for each in _imports(source, cache):
            if each.name == python_source.STEERING:
                is_steered = True
                continue
            is_certain = source.is_reached and (each.as_main if source.is_main else each.always)
            has_framework |= _within(each.name, _FRAMEWORKS)
            if _within(each.name, _INITIALISERS + _MAY_USE):
                hits.append((each, source.label, is_certain))
                continue
            for path in _module_files(each.name, roots, source.label):
                if path not in seen and len(seen) < _MAX_FILES:
                    seen.add(path)
                    queue.append(_Source(path, is_reached=is_certain, is_main=False))
    read = tuple(source.label for source in queue if source.text is None)
    for each, label, is_certain in hits:
        if is_certain and not is_steered and _within(each.name, _INITIALISERS) and not (each.idle and has_framework):
            return Use(MpiUse.CERTAIN, f"{label} imports {each.name}", _within(each.name, _WITH_OTHER_TRANSPORT), read)
    return Use(MpiUse.POSSIBLE, f"{hits[0][1]} may use {hits[0][0].name}", files=read) if hits else Use(files=read)


def _module_files(name: str, roots: Sequence[str], importer: str = "") -> list[str]:
    """The files that importing it would run, as far as they are under the roots."""
    dots = len(name) - len(name.lstrip("."))
    if dots:
        roots = [os.path.join(os.path.dirname(importer), "../" * (dots - 1))]
    for root in roots:
        found, stem = [], root
        for part in name[dots:].split("."):
            stem = os.path.normpath(os.path.join(stem, part))
            found += [path for path in (f"{stem}/__init__.py", f"{stem}.py") if files.is_file(path)][:1]
        if found:
            return found
    return []


def _imports(source: _Source, cache: Cache) -> list[Import]:
    if source.text is not None:
        return python_source.imports(source.text, _MAY_USE)
    path = os.path.abspath(source.label)

    def parse() -> tuple[list[Import], list[str]]:
        return python_source.imports(files.head(path, _MAX_BYTES), _MAY_USE), [path, python_source.__file__]

    # Parsing a large program would cost every launch, and every rank, more than all else.
    return [Import(*each) for each in cache.ask(["imports", Import._fields, path], parse, timeout=1)]
