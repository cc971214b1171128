"""Reading one Python source: its imports, and its text without comments and docstrings."""

from __future__ import annotations

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Sequence

from mpilaunch.model.program import STEERING, Import

# Variables that say whether or which MPI is started, and the name of a library that the program loads itself.
_STEERING_TEXT = re.compile(r"MPI4PY_(?:RC_INITIALIZE|LIBMPI|MPIABI)|PETSC_ARCH|(?:\S*/)?libmpi\w*\.so[.\d]*")
_STEERING_ARGUMENTS = (("rc", "initialize"), ("rc", None), ("init", "arch"))  # of mpi4py and of petsc4py
_EXITS = ("exit", "_exit", "quit", "abort")
_STATEMENT_STARTS = (tokenize.NEWLINE, tokenize.INDENT, tokenize.DEDENT)


def imports(source: bytes, suspects: Sequence[str], followed: Sequence[str]) -> list[Import]:
    """Return them in the order in which they run, taking those in functions to run last.

    The suspects are looked for as plain text in a source that cannot be parsed.
    Of the followed packages, each name that the source uses counts as an import, as `torch.distributed.barrier` does.
    """
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(source)
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        # It may be written for a newer Python than ours.
        return [Import(name, False, False, False) for name in suspects if name.encode() in source]
    always, as_main = certain(tree, is_main=False), certain(tree, is_main=True)
    nodes = list(ast.walk(tree))
    used = {node.id for node in nodes if isinstance(node, ast.Name)}
    found = [Import(STEERING, False, False, False)] if any(map(_steers, nodes)) else []
    meanings: dict[str, str] = {}
    for node in _in_order(nodes):
        base = ""
        if isinstance(node, ast.ImportFrom):
            base = "." * node.level + (f"{node.module}." if node.module else "")
        for alias in node.names:
            bound = alias.asname or alias.name.partition(".")[0]
            found.append(Import(base + alias.name, node in always, node in as_main, bound not in used))
            meanings[bound] = base + alias.name if base or alias.asname else bound
    meanings = {bound: name for bound, name in meanings.items() if name.partition(".")[0] in followed}
    names = (_dotted(node, meanings) for node in nodes if meanings and isinstance(node, ast.Attribute))
    return found + [Import(name, False, False, False) for name in dict.fromkeys(names) if name]


def _in_order(nodes: Sequence[ast.AST]) -> list[ast.Import | ast.ImportFrom]:
    functions = [node for node in nodes if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef))]
    bodies = [range(function.lineno, (function.end_lineno or 0) + 1) for function in functions]
    statements = [node for node in nodes if isinstance(node, (ast.Import, ast.ImportFrom))]
    return sorted(
        statements, key=lambda node: (any(node.lineno in body for body in bodies), node.lineno, node.col_offset)
    )


def _dotted(node: ast.expr, meanings: dict[str, str]) -> str:
    """The full name that `mp.spawn` stands for, if its first part has a meaning."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(node.attr)
        node = node.value
    if isinstance(node, ast.Name) and node.id in meanings:
        return ".".join([meanings[node.id], *reversed(parts)])
    return ""


def _steers(node: ast.AST) -> bool:
    """As `mpi4py.rc.initialize = False`, `rc(initialize=False)` and `os.environ["MPI4PY_LIBMPI"] = ...` do."""
    if isinstance(node, ast.Attribute):
        return node.attr == "initialize" and isinstance(node.ctx, ast.Store)
    if isinstance(node, ast.Call):
        return any((_callee(node), keyword.arg) in _STEERING_ARGUMENTS for keyword in node.keywords)
    return isinstance(node, ast.Constant) and isinstance(node.value, str) and bool(_STEERING_TEXT.fullmatch(node.value))


def certain(tree: ast.Module, *, is_main: bool) -> set[ast.stmt]:
    """The statements that run whatever the program's arguments are."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    found = set()
    waiting = tree.body[::-1]
    while waiting:
        node = waiting.pop()
        found.add(node)
        inner: list[ast.stmt] = []
        if isinstance(node, ast.If) and _is_main_test(node.test):
            inner = node.body if is_main else node.orelse
        elif isinstance(node, ast.With) or (isinstance(node, ast.Try) and not node.handlers):
            inner = node.body
        elif isinstance(node, ast.Try):
            inner = node.body[:1]  # any statement may raise, and so skip the rest
        elif _called(node) in functions:
            inner = functions.pop(_called(node)).body
        elif _may_leave(node):
            break
        waiting += inner[::-1]
    return found


def _is_main_test(test: ast.expr) -> bool:
    if not (isinstance(test, ast.Compare) and len(test.ops) == 1 and isinstance(test.ops[0], ast.Eq)):
        return False
    sides = [test.left, *test.comparators]
    has_name = any(isinstance(side, ast.Name) and side.id == "__name__" for side in sides)
    return has_name and any(isinstance(side, ast.Constant) and side.value == "__main__" for side in sides)


def _callee(call: ast.Call) -> str:
    return call.func.id if isinstance(call.func, ast.Name) else getattr(call.func, "attr", "")


def _called(node: ast.stmt) -> str:
    """The function in a statement such as `main()`, `sys.exit(main())` or `raise SystemExit(main())`."""
    call = node.value if isinstance(node, ast.Expr) else getattr(node, "exc", None)
    if isinstance(call, ast.Call) and _callee(call) in (*_EXITS, "SystemExit") and call.args:
        call = call.args[0]
    return call.func.id if isinstance(call, ast.Call) and isinstance(call.func, ast.Name) else ""


def _may_leave(node: ast.stmt) -> bool:
    """Whether the program can end well here, without running what follows."""
    if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
        return False
    return any(
        isinstance(inner, (ast.Return, ast.Yield))
        or (isinstance(inner, ast.Name) and inner.id == "SystemExit")
        or (isinstance(inner, ast.Call) and (_callee(inner) in _EXITS or _callee(inner).startswith("execv")))
        for inner in ast.walk(node)
    )


def without_remarks(source: str) -> str:
    """The text with its comments and docstrings blanked out. From a syntax error on, it stays as it is."""
    lines = io.StringIO(source).readlines()
    remarks, previous, string = [], tokenize.NEWLINE, None
    try:
        for token in tokenize.generate_tokens(io.StringIO(source).readline):
            if token.type == tokenize.COMMENT:
                remarks.append(token)
            if token.type in (tokenize.COMMENT, tokenize.NL):
                continue
            # A docstring is a string that is a whole statement.
            if string and token.type == tokenize.NEWLINE:
                remarks.append(string)
            string = token if token.type == tokenize.STRING and previous in _STATEMENT_STARTS else None
            previous = token.type
    except (SyntaxError, ValueError, tokenize.TokenError):
        pass
    for token in remarks:
        for row in range(token.start[0], token.end[0] + 1):
            line = lines[row - 1]
            start = token.start[1] if row == token.start[0] else 0
            end = token.end[1] if row == token.end[0] else len(line)
            lines[row - 1] = line[:start] + " " * (end - start) + line[end:]
    return "".join(lines)
