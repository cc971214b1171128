"""The imports in one Python source."""

from __future__ import annotations

import ast
import warnings
from collections.abc import Iterator, Sequence

Import = tuple[str, bool, bool]  # the fields of imports.Import


def imports(source: bytes, suspects: Sequence[str]) -> list[Import]:
    """The suspects are looked for as plain text in a source that cannot be parsed."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        # It may be written for a newer Python than ours.
        return [(name, False, False) for name in suspects if name.encode() in source]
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
                found.append((base + alias.name, node in always, bound not in used))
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
