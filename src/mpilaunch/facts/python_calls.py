"""What a Python program and its own modules do with their environment, and which commands they start."""

from __future__ import annotations

import ast
import os
import re
import shlex
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpilaunch.facts import hints, python_source
from mpilaunch.facts.hints import Words
from mpilaunch.model.enums import Hint
from mpilaunch.model.program import MAX_BYTES, UNKNOWN, PythonProgram, TextHints
from mpilaunch.system import deadline, files

# A source without any of these words need not be parsed.
_WORTH_PARSING = re.compile(
    r"environ|getenv|expandvars|subprocess|system|popen|\bos\.(?:exec|spawn)|Spawn|sys\.path|dotenv|runpy"
)
_STARTERS = re.compile(
    r"subprocess\.(?:run|call|check_call|check_output|Popen|getoutput|getstatusoutput)|os\.(?:system|popen)"
    r"|asyncio\.create_subprocess_shell"
)
_STARTERS_WITH_ARGUMENTS = re.compile(r"os\.(?:exec[lv]p?e?|posix_spawnp?)|asyncio\.create_subprocess_exec|.*\.Spawn")
# These run code, or set variables, from a place that only the running program knows.
_UNFOLLOWED = re.compile(r"runpy\.run_\w+|os\.spawn\w+|.*\bload_dotenv")
_SHOWS = ("print", "pprint", "write", "debug", "info", "warning")
_HARMLESS = (*_SHOWS, "exists", "isdir", "is_dir", "access", "disk_usage", "statvfs", "mkdir", "makedirs")
_MAKERS = ("mkdtemp", "mkstemp", "TemporaryDirectory", "TemporaryFile", "NamedTemporaryFile")
_UNCHANGING = ("str", "fspath", "Path", "abspath", "realpath", "normpath", "resolve", "absolute", "expanduser")
_DECISIONS = (ast.BoolOp, ast.IfExp, ast.Compare, ast.UnaryOp, ast.If, ast.While)
_BELOW = re.compile(r"/\.?\w")
_DEEPEST = 12
_MOST_FILES = 200
_IMPORT = re.compile(r"(?:^|[;:])[ \t]*(?:from[ \t]+([\w.]+)[ \t]+)?import[ \t]+(\([^)]*\)|[\w., \t]+)", re.MULTILINE)
# Before Python 3.10, the standard modules are looked for in vain.
_NOT_ITS_OWN = {"mpilaunch", *getattr(sys, "stdlib_module_names", ())}


class Behaviour(NamedTuple):
    defaults: dict[str, set[str]]  # for each variable that it can do without, what it then takes
    exported: set[str]  # those to which it always gives a default in the environment
    assigned: set[str]
    needed: set[str]  # it reads them, and would fail without
    shown: set[str]  # it only prints them
    handed_on: set[str]  # it uses their whole value, in a way that is not known to be harmless to a directory
    commands: list[str]  # as lines for a shell
    module_paths: list[str]  # what it adds to sys.path


def read(text: str, path: str) -> Behaviour:
    found = Behaviour({}, set(), set(), set(), set(), set(), [], [])
    if not _WORTH_PARSING.search(text):
        return found
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            tree = ast.parse(text)
        _Reader(tree, path, found).read()
    except (MemoryError, RecursionError, SyntaxError, ValueError):
        # It may be written for a newer Python than ours, so any variable that it names may have a default.
        found.defaults.update({name: {UNKNOWN} for name in re.findall(r"""["']([A-Z]\w+)["']""", text)})
        found.commands.append(UNKNOWN)
    return found


class _Reader:
    def __init__(self, tree: ast.Module, path: str, found: Behaviour) -> None:
        self._tree, self._path, self._found = tree, path, found
        self._parents = {child: node for node in ast.walk(tree) for child in ast.iter_child_nodes(node)}
        self._imported: dict[str, str] = {}
        self._bound: dict[str, list[ast.AST]] = {}  # for each name, the statements that give it a value
        for node, parent in self._parents.items():
            if isinstance(node, ast.alias):
                module = f"{parent.module}." if isinstance(parent, ast.ImportFrom) else ""
                self._imported[node.asname or node.name] = module + node.name
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self._bound.setdefault(node.id, []).append(parent)
            elif isinstance(node, ast.arg):
                self._bound.setdefault(node.arg, []).append(node)

    def read(self) -> None:
        for node in self._parents:
            if isinstance(node, ast.Call):
                self._call(node)
            elif isinstance(node, ast.Subscript) and self._is_environment(node.value):
                self._item(node)
            elif isinstance(node, ast.Compare) and self._is_environment(node.comparators[0]):
                self._has_default(node.left, UNKNOWN)

    def _name(self, node: ast.AST) -> str:
        """Return the dotted name that an expression stands for, whatever it was imported as."""
        if isinstance(node, ast.Attribute):
            return f"{self._name(node.value)}.{node.attr}"
        return self._imported.get(node.id, node.id) if isinstance(node, ast.Name) else ""

    def _is_environment(self, node: ast.AST) -> bool:
        """Return whether it is os.environ, or a name for that or for a copy of it."""
        values = [getattr(binding, "value", None) for binding in self._bound.get(getattr(node, "id", ""), ())]
        parts = (part for value in (node, *values) if value for part in ast.walk(value))
        return any(self._name(part).endswith("environ") for part in parts)

    def _call(self, call: ast.Call) -> None:
        name = self._name(call.func)
        method = name.rpartition(".")[2]
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        arguments = [*call.args, *(keywords[name] for name in ("args", "key", "default") if name in keywords)]
        is_of_environment = isinstance(call.func, ast.Attribute) and self._is_environment(call.func.value)
        if _UNFOLLOWED.fullmatch(name):
            self._found.commands.append(UNKNOWN)
        elif not arguments:
            return
        elif method == "getenv" or (is_of_environment and method in ("get", "setdefault", "pop")):
            self._lookup(call, method, arguments)
        elif _STARTERS.fullmatch(name):
            self._found.commands.append(self._line(arguments[0]))
        elif _STARTERS_WITH_ARGUMENTS.fullmatch(name):
            is_listed = "execv" in name and arguments[1:]  # its list begins with the program again
            self._found.commands.append(self._line(arguments[1]) if is_listed else " ".join(map(self._word, arguments)))
        elif method == "expandvars":
            self._found.handed_on.update(re.findall(r"\$\{?(\w+)\b(?!\}?/\w)", self._text(arguments[0])))
        elif name in ("sys.path.insert", "sys.path.append"):
            self._found.module_paths.append(self._text(arguments[-1]))

    def _lookup(self, call: ast.Call, method: str, arguments: list[ast.expr]) -> None:
        name = self._text(arguments[0])
        default = self._text(arguments[1]) if arguments[1:] else ""
        context = self._context(call)
        decides = bool(default) or any(isinstance(node, _DECISIONS) for node in context)
        is_printed = any(isinstance(node, ast.Call) and self._name(node.func).endswith(_SHOWS) for node in context)
        is_dropped = isinstance(context[0], ast.Expr)  # as in `os.environ.pop("TMPDIR", None)`
        if not decides and (is_printed or is_dropped):
            self._found.shown.add(name)
        elif decides or UNKNOWN not in name:
            self._has_default(arguments[0], default or UNKNOWN)
        targets = [self._text(getattr(target, "slice", target)) for target in getattr(context[-1], "targets", ())]
        if method == "setdefault" or name in targets:
            self._found.assigned.add(name)
            if context[-1] in python_source.certain(self._tree, is_main=True):
                self._found.exported.add(name)

    def _item(self, item: ast.Subscript) -> None:
        name = self._text(item.slice)
        statement = self._context(item)[-1]
        if not isinstance(item.ctx, ast.Load):
            self._found.assigned.add(name)
        elif _catches_key_error(self._parents[statement]):
            self._has_default(item.slice, UNKNOWN)
        else:
            self._found.needed.add(name)
            if not self._is_harmless(item):
                self._found.handed_on.add(name)

    def _is_harmless(self, directory: ast.AST) -> bool:
        """Return whether that value is only shown, tested, or made into a path below it."""
        user = self._parents[directory]
        if isinstance(user, ast.Call):
            method = getattr(user.func, "attr", "") or self._name(user.func).rpartition(".")[2]
            if method not in ("join", *_UNCHANGING):
                return method in _HARMLESS or method in _MAKERS
            return any(_BELOW.match("/" + self._text(part)) for part in user.args[1:]) or self._is_harmless(user)
        if isinstance(user, ast.BinOp):
            following = "/" * isinstance(user.op, ast.Div) + self._text(user.right) if directory is user.left else ""
            return bool(_BELOW.match(following)) or self._is_harmless(user)
        if isinstance(user, ast.JoinedStr):
            parts = list(ast.iter_child_nodes(user))
            following = "".join(map(self._text, parts[parts.index(directory) + 1 :]))
            return bool(_BELOW.match(following)) or self._is_harmless(user)
        if isinstance(user, (ast.FormattedValue, ast.keyword)):
            return self._is_harmless(user)
        return isinstance(user, (ast.Compare, ast.Assert, ast.If, ast.Expr))

    def _context(self, node: ast.AST) -> list[ast.AST]:
        """Return the expressions around it, from the innermost out, and then its statement."""
        found = [self._parents[node]]
        while not isinstance(found[-1], ast.stmt) and found[-1] in self._parents:
            found.append(self._parents[found[-1]])
        return found

    def _has_default(self, key: ast.AST, default: str) -> None:
        """A name that is computed, as in a loop or a helper function, may be any that the source spells out."""
        names = [self._text(key)]
        if UNKNOWN in names[0]:
            strings = (node.value for node in self._parents if isinstance(node, ast.Constant))
            names = [text for text in strings if isinstance(text, str) and re.fullmatch(r"[A-Z]\w+", text)]
        for name in names:
            self._found.defaults.setdefault(name, set()).add(default)

    def _resolved(self, node: ast.AST) -> ast.AST:
        bindings = self._bound.get(node.id, []) if isinstance(node, ast.Name) else []
        return bindings[0].value if len(bindings) == 1 and isinstance(bindings[0], ast.Assign) else node

    def _line(self, node: ast.AST, depth: int = 0) -> str:
        """Return a command, which is given as a list or as a string, as a line for a shell."""
        node = self._resolved(node)
        if isinstance(node, (ast.List, ast.Tuple)):
            return " ".join(map(self._word, node.elts))
        if isinstance(node, ast.BinOp) and depth < _DEEPEST and isinstance(self._resolved(node.left), ast.List):
            return f"{self._line(node.left, depth + 1)} {self._line(node.right, depth + 1)}"
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "split":
            return self._text(node.args[0] if self._name(node.func) == "shlex.split" else node.func.value)
        return self._text(node)

    def _word(self, node: ast.AST) -> str:
        return shlex.quote(self._text(node))

    def _text(self, node: ast.AST, depth: int = 0) -> str:
        """Return the string or the path that an expression gives, with UNKNOWN for each part that is not plain."""
        if depth > _DEEPEST:
            return UNKNOWN
        node = self._resolved(node)

        def inner(part: ast.AST) -> str:
            return self._text(part, depth + 1)

        if isinstance(node, ast.Constant):
            return "" if node.value is None else str(node.value)
        if isinstance(node, ast.JoinedStr):
            return "".join(inner(part.value if isinstance(part, ast.FormattedValue) else part) for part in node.values)
        if isinstance(node, ast.BinOp) and isinstance(node.op, (ast.Add, ast.Div)):
            return inner(node.left) + ("/" if isinstance(node.op, ast.Div) else "") + inner(node.right)
        if isinstance(node, ast.Attribute) and node.attr == "parent":
            return os.path.dirname(inner(node.value)) or UNKNOWN
        if isinstance(node, ast.Call):
            name = self._name(node.func)
            method, operands = name.rpartition(".")[2], node.args or [getattr(node.func, "value", node.func)]
            if name == "os.path.join" or method in _UNCHANGING:
                return os.path.join(*map(inner, operands))
            return (os.path.dirname(inner(operands[0])) or UNKNOWN) if method == "dirname" else UNKNOWN
        return {"__file__": self._path, "sys.executable": "python"}.get(self._name(node)) or UNKNOWN


def _catches_key_error(block: ast.AST) -> bool:
    if isinstance(block, ast.With):
        return any("suppress" in ast.dump(item) for item in block.items)
    return isinstance(block, ast.Try) and bool(block.handlers)


def read_program(path: str, text: str, roots: Sequence[str], words: Words) -> tuple[PythonProgram, list[str]]:
    """Return what the program shows, and the paths on which that depends. Without a path, the text is the program."""
    finder = _Finder(roots)
    found, commands, is_settled = TextHints(), [], False
    queue = [path]
    for source in queue:
        deadline.renew()
        code = os.fsdecode(files.head(source, MAX_BYTES)) if source else text
        if hints.search(code, words) != TextHints():
            found = found.joined(hints.search(python_source.without_remarks(code), words))
        behaviour = read(code, source)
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


def _of_variables(behaviour: Behaviour, *, is_main: bool) -> TextHints:
    found = TextHints(own_exports=frozenset(behaviour.exported if is_main else ()))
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
