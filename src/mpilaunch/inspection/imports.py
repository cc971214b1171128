"""Whether a Python program imports MPI, from its source and that of the modules beside it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from mpilaunch.inspection.targets import CERTAIN, POSSIBLE, UNUSED
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

_INITIALISERS = ("mpi4py.MPI", "mpi4py.futures", "mpi4py.util", "horovod")
_MAY_USE = ("mpi4py", "petsc4py", "dolfinx", "firedrake", "schwimmbad", "mpi4jax")
# These have their own way of finding each other, so beside them an import of MPI may be idle.
_FRAMEWORKS = ("torch", "jax", "lightning", "pytorch_lightning", "deepspeed", "accelerate", "tensorflow")
_MAX_FILES = 24
_MAX_BYTES = 2**18


class Use(NamedTuple):
    level: str = UNUSED
    evidence: str = ""


class Import(NamedTuple):
    name: str  # with leading dots if it is relative
    always: bool
    idle: bool  # the name that it binds is never used


def _within(name: str, packages: Sequence[str]) -> bool:
    return any(name == package or name.startswith(package + ".") for package in packages)


def use(label: str, source: bytes | None, roots: Sequence[str], cache: Cache) -> Use:
    """Without a source, the label is its file. Roots are the directories in which its own modules may be."""
    queue, seen = [(source, label, True)], {label}
    hits: list[tuple[Import, str]] = []
    has_framework = False
    for text, path, reached in queue:
        for each in _imports(path, text, cache):
            has_framework |= _within(each.name, _FRAMEWORKS)
            if _within(each.name, _INITIALISERS + _MAY_USE):
                hits.append((each._replace(always=each.always and reached), path))
                continue
            for module in module_files(each.name, roots, path):
                if module not in seen and len(seen) < _MAX_FILES:
                    seen.add(module)
                    queue.append((None, module, reached and each.always))
    for each, path in hits:
        if each.always and _within(each.name, _INITIALISERS) and not (each.idle and has_framework):
            return Use(CERTAIN, f"{path} imports {each.name}")
    return Use(POSSIBLE, f"{hits[0][1]} may use {hits[0][0].name}") if hits else Use()


def module_files(name: str, roots: Sequence[str], importer: str = "") -> list[str]:
    """The files that importing it would run, as far as they are under the roots."""
    dots = len(name) - len(name.lstrip("."))
    if dots:
        roots = [os.path.join(os.path.dirname(importer), *[".."] * (dots - 1))]
    for root in roots:
        found, stem = [], root
        for part in name[dots:].split("."):
            stem = os.path.normpath(os.path.join(stem, part))
            found += [path for path in (f"{stem}/__init__.py", f"{stem}.py") if os.path.isfile(path)][:1]
        if found:
            return found
    return []


def _imports(path: str, source: bytes | None, cache: Cache) -> list[Import]:
    """Parsing a large program would cost every launch, and every rank, more than all else."""

    def parse() -> tuple[Sequence[object], list[str]]:
        from mpilaunch.inspection import python_source

        text = files.head(path, _MAX_BYTES) if source is None else source
        return python_source.imports(text, _MAY_USE), [os.path.abspath(path), python_source.__file__]

    found: Any = cache.ask(["imports", os.path.abspath(path)], parse, patience=1) if source is None else parse()[0]
    return [Import(*each) for each in found]
