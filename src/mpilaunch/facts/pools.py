"""Whether an mpi4py program is written as one master with a pool of workers.

Started as several ranks, each copy of such a program would be a master, and spawn a pool of its own. Under
`python -m mpi4py.futures`, only rank 0 runs it, and the other ranks are the pool. That would hang a program whose
ranks all take part in it, so any sign of that counts for more.
"""

from __future__ import annotations

import ast
import os
import warnings
from collections.abc import Iterator

from mpilaunch.facts import programs
from mpilaunch.facts.command import is_python
from mpilaunch.model.program import MAX_BYTES, InspectedProgram
from mpilaunch.system import files

_POOL = "MPIPoolExecutor"
_RUNNER = ("-m", "mpi4py.futures")
_OF_ALL_RANKS = {"MPICommExecutor", "dolfinx", "firedrake", "petsc4py", "slepc4py", "horovod"}
_WORLD = "COMM_WORLD"
_QUESTIONS = ("rank", "size", "Get_rank", "Get_size")  # a task may well ask these


def with_runner(program: InspectedProgram, path: str) -> tuple[str, ...]:
    """Return the program's words under mpi4py's runner if it is such a program, and else nothing.

    `path` is the file of its first word, which may be a script with a #! line.
    """
    argv = program.program.argv
    if not program.python:
        return ()
    words = argv if is_python(argv[0]) else (*programs.interpreter_line(path), path, *argv[1:])
    _, mode, operand = programs.python_arguments(words[1:])
    first = f"-{mode}" if mode else operand
    if not is_python(words[0]) or first not in words[1:] or operand.startswith("mpi4py"):
        return ()
    sources = [files.head(source, MAX_BYTES) for source in (*program.modules, *([] if mode else [operand]))]
    sources += [os.fsencode(operand)] if mode == "c" else []
    at = words.index(first, 1)
    return (*words[:at], *_RUNNER, *words[at:]) if is_master(sources) else ()


def is_master(sources: list[bytes]) -> bool:
    if not any(_POOL.encode() in source for source in sources):
        return False
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            nodes = [node for source in sources for node in ast.walk(ast.parse(source))]
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        return False
    names = {name for node in nodes for name in _names(node)}
    pools = _known_as(nodes, _POOL)
    is_used = any(pools.intersection(_names(node)) for node in nodes if isinstance(node, (ast.Name, ast.Attribute)))
    return is_used and _OF_ALL_RANKS.isdisjoint(names) and not _involves_all_ranks(nodes)


def _names(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name):
        yield node.id
    elif isinstance(node, ast.Attribute):
        yield node.attr
    elif isinstance(node, ast.alias):
        yield from node.name.split(".")
    elif isinstance(node, ast.ImportFrom):
        yield from (node.module or "").split(".")


def _known_as(nodes: list[ast.AST], name: str) -> set[str]:
    return {name, *(node.asname for node in nodes if isinstance(node, ast.alias) and node.name == name and node.asname)}


def _involves_all_ranks(nodes: list[ast.AST]) -> bool:
    """Whether it does more with the world than to ask for its rank, or lets that rank choose what it does."""
    assignments = list(_assignments(nodes))
    worlds = _with_variables(_known_as(nodes, _WORLD), [(name, set(_names(value))) for name, value in assignments])
    harmless = {value for _, value in assignments}
    harmless |= {node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in _QUESTIONS}
    read = (node for node in nodes if isinstance(getattr(node, "ctx", None), ast.Load))
    if any(node not in harmless and worlds.intersection(_names(node)) for node in read):
        return True
    ranks = _with_variables({"rank", "Get_rank"}, [(name, _all_names(value)) for name, value in assignments])
    for node in nodes:
        choice = node.slice if isinstance(node, ast.Subscript) else getattr(node, "test", getattr(node, "iter", None))
        if choice and ranks & _all_names(choice):
            return True
    return False


def _all_names(tree: ast.AST) -> set[str]:
    return {name for node in ast.walk(tree) for name in _names(node)}


def _assignments(nodes: list[ast.AST]) -> Iterator[tuple[str, ast.expr]]:
    """Yield each variable that is given a value, with that value."""
    for node in nodes:
        if isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                for variable, value in zip(_parts(target), _parts(node.value)):
                    yield from ((name, value) for name in _names(variable))


def _with_variables(names: set[str], sources: list[tuple[str, set[str]]]) -> set[str]:
    """Add the variables that are made from these names, in any number of steps."""
    while more := {variable for variable, used in sources if used & names} - names:
        names = names | more
    return names


def _parts(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.Tuple) else [node]
