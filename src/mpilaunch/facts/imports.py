"""Whether a Python program imports MPI, from its source and that of the modules beside it."""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Iterator, Sequence

from mpilaunch.facts import files
from mpilaunch.facts.targets import CERTAIN, POSSIBLE, UNUSED
from mpilaunch.lean import NamedTuple

_INITIALISERS = ("mpi4py.MPI", "mpi4py.futures", "mpi4py.util", "horovod")
_MAY_USE = ("mpi4py", "petsc4py", "dolfinx", "firedrake", "schwimmbad", "mpi4jax")
# These have their own way of finding each other, so beside them an import of MPI may be idle.
_FRAMEWORKS = ("torch", "jax", "lightning", "pytorch_lightning", "deepspeed", "accelerate", "tensorflow")
_MAX_FILES = 24
_MAX_BYTES = 2**18


class Use(NamedTuple):
    level: str = UNUSED
    evidence: str = ""


class _Import(NamedTuple):
    name: str  # with leading dots if it is relative
    always: bool
    idle: bool  # the name that it binds is never used


def _within(name: str, packages: Sequence[str]) -> bool:
    return any(name == package or name.startswith(package + ".") for package in packages)


def of_source(source: bytes, label: str, roots: Sequence[str]) -> Use:
    """Roots are the directories in which the program's own modules may be."""
    queue, seen = [(source, label, True)], {label}
    hits: list[tuple[_Import, str]] = []
    has_framework = False
    for text, path, reached in queue:
        for each in _imports(text):
            has_framework |= _within(each.name, _FRAMEWORKS)
            if _within(each.name, _INITIALISERS + _MAY_USE):
                hits.append((each._replace(always=each.always and reached), path))
                continue
            for module in module_files(each.name, roots, path):
                if module not in seen and len(seen) < _MAX_FILES:
                    seen.add(module)
                    queue.append((files.head(module, _MAX_BYTES), module, reached and each.always))
    for each, path in hits:
        if each.always and _within(each.name, _INITIALISERS) and not (each.idle and has_framework):
            return Use(CERTAIN, f"{path} imports {each.name}")
    return Use(POSSIBLE, f"{hits[0][1]} may use {hits[0][0].name}") if hits else Use()


def of_file(path: str, roots: Sequence[str]) -> Use:
    return of_source(files.head(path, _MAX_BYTES), path, roots)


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


def _imports(source: bytes) -> list[_Import]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        # It may be written for a newer Python than ours.
        return [_Import(name, False, False) for name in _MAY_USE if name.encode() in source]
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    always = set(_certain(tree.body, functions))
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    found = []
    for node in nodes:
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            base = ""
            if isinstance(node, ast.ImportFrom):
                base = "." * node.level + (f"{node.module}." if node.module else "")
            for alias in node.names:
                bound = alias.asname or alias.name.partition(".")[0]
                found.append(_Import(base + alias.name, node in always, bound not in used))
    return found


def _certain(body: list[ast.stmt], functions: dict[str, ast.FunctionDef]) -> Iterator[ast.stmt]:
    """The statements that run whatever the program's arguments are."""
    for node in body:
        yield node
        if isinstance(node, (ast.Try, ast.With)) or (isinstance(node, ast.If) and "__main__" in ast.dump(node.test)):
            yield from _certain(node.body, functions)
        elif isinstance(node, ast.Expr):  # main(), or sys.exit(main())
            for call in ast.walk(node):
                if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) and call.func.id in functions:
                    yield from _certain(functions.pop(call.func.id).body, functions)
