"""Following a command into its scripts, and those into the scripts that they call.

Every branch counts as taken, and every script among a command's arguments as run. So too much is read, which is why
a called script gives only the hints that hold mpilaunch back. A call whose target cannot be worked out, or is not
there yet, gives Hint.UNFOLLOWED, and so does reaching a bound. Compiled programs and the system's own tools are
taken to call nothing of the user's.
"""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Mapping, Sequence

from mpilaunch.facts import command, hints, programs, shell_source, tmpdir_uses
from mpilaunch.facts.command import is_python
from mpilaunch.facts.hints import Words
from mpilaunch.facts.shell_source import FIELD_BREAK, MOST_VALUES, Statement, Values
from mpilaunch.integrations import launchers, prefixes
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model import codec
from mpilaunch.model.enums import Hint
from mpilaunch.model.program import MAX_BYTES, UNKNOWN, Command, PythonProgram, TextHints
from mpilaunch.model.request import Profile
from mpilaunch.state.cache import Cache
from mpilaunch.system import deadline, files

_DEEPEST, _MOST_STATEMENTS, _MOST_SHELL_BYTES, _MOST_ARGUMENTS = 12, 4000, 2**18, 32
_SYSTEM_DIRECTORIES = ("/bin", "/sbin", "/usr/bin", "/usr/sbin")
_INSTALLED = ("/site-packages", "/dist-packages")  # modulefiles put these on PYTHONPATH
_MAKEFILES = ("GNUmakefile", "makefile", "Makefile")
_OPENERS = ("if", "while", "until", "case", "for", "select", "foreach", "switch", "{")
_CLOSERS = ("fi", "done", "esac", "endif", "end", "endsw", "}")
_LEADERS = ("if", "while", "until", "{", "elif", "then", "else", "do", "!", "time", "exec", "command", "builtin")
_TESTS = ("[", "test", "case", "for", "switch")
_DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
# Neither these nor their arguments are scripts that get run.
_INERT = frozenset(
    """: . [ alias bg break breaksw case cat chmod continue dirs disown echo end endif endsw exit false fg fi getopts
    grep hash jobs kill let limit ln ls mapfile mkdir popd printf pwd read readarray rehash return rm set shopt switch
    test times touch true type ulimit umask unalias unset unsetenv wait which } done esac""".split()
)
# These run a command that begins at one of their arguments. Those of `prefixes` are understood exactly.
_RUNNERS = ("xargs", "parallel", "setsid", "flock", "sudo", "chrt", "watch")
_PREFIX_NAMES = {name.partition(" ")[0] for name in (*prefixes.PREFIXES, *launchers.COMMANDS)}
_ASSIGNMENT = re.compile(r"(\w+)(?:\[[^]]*\])?(\+?)=(.*)", re.DOTALL)
_WHOLE_VARIABLE = re.compile(r"""\$\{?(\w+)\}?(?![\w/]|"/)""")
# A value that is another variable's, or may be: `$TMPDIR`, `${1:-$TMPDIR}`, `$(printenv TMPDIR)`.
_COPY = re.compile(r""""?(?:\$\{\w+:?-"?)*\$(?:\{?(\w+)|\(printenv (\w+)\))[}"]*""")
_COMMENT = re.compile(r"""('[^'\n]*'|"(?:\\.|[^"\\\n])*")|(?:^|(?<=\s))#.*""", re.MULTILINE)
_OTHER_LANGUAGES_CALLS = re.compile(r"\b(?:system2?|exec|execute|popen|qx|run)\b|`")


class _Scope:
    """What a shell knows at one point of a script."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = environ
        self.variables: dict[str, Values] = {}
        self.directories = [os.getcwd()]  # where it may be, the likeliest first
        self.entered: Values = ()  # by its last `cd`
        self.functions: set[str] = set()
        self.defaults_arguments = False  # one of those has a default for an argument
        self.script, self.arguments = "", [UNKNOWN]
        self.calls = 0  # how many scripts lead here
        self.nesting = 0  # of `if`, braces and the like
        self.function_at: int | None = None  # the nesting at which the function that we are in began
        self.tested_at: int | None = None  # and the same for a branch that depends on whether TMPDIR is set
        self.is_settled = False  # the script has set TMPDIR, or would have left without it
        self.copies = {"TMPDIR"}  # the variables that hold its value

    def child(self) -> _Scope:
        child = _Scope(self.environ)
        child.variables, child.directories = dict(self.variables), list(self.directories)
        child.functions, child.copies = set(self.functions), set(self.copies)
        child.script, child.arguments, child.calls = self.script, self.positional, self.calls
        child.is_settled, child.defaults_arguments = self.is_guarded, self.defaults_arguments
        return child

    @property
    def is_guarded(self) -> bool:
        return self.is_settled or self.tested_at is not None

    @property
    def positional(self) -> list[str]:
        return self.arguments if self.function_at is None else [UNKNOWN]

    def value(self, name: str) -> Values:
        if name in ("0", "BASH_SOURCE"):
            return self.variables.get(name) or [self.script or UNKNOWN]
        if name in ("@", "*"):
            return [FIELD_BREAK.join(self.positional)]
        if name.isdigit():
            return [UNKNOWN] if self.positional == [UNKNOWN] else self.positional[int(name) - 1 : int(name)]
        if name == "PWD":
            return self.directories
        if launchers.varies_by_rank(name):  # a node's first rank reads the script for all
            return [UNKNOWN]
        return self.variables.get(name) or ([self.environ[name]] if name in self.environ else [])

    def assign(self, name: str, values: Values) -> None:
        """The earlier values stay possible, since the assignment may be in a branch."""
        self.variables[name] = list(dict.fromkeys([*values, *self.value(name)]))[: MOST_VALUES + 1]

    def paths(self, word: str) -> list[str]:
        """Return the files that a path may name."""
        if UNKNOWN in word or "\0" in word:
            return []
        paths = dict.fromkeys(os.path.join(directory, word) for directory in self.directories)
        return [path for path in paths if files.is_file(path)]

    def guesses(self, word: str) -> list[str]:
        """Return the scripts here that a partly unknown path may name, as `$ROOT/lib/x.sh` or `./$STAGE.sh` do."""
        directory, name = os.path.split(word)
        if UNKNOWN not in word or not name.strip(UNKNOWN):
            return []
        if UNKNOWN in directory:
            directory = directory.rpartition(UNKNOWN)[2].partition("/")[2]
        matches = _matching(os.path.join(directory, name.replace(UNKNOWN, "*")), self)[:MOST_VALUES]
        return [path for match in matches for path in self.paths(match) if hints.is_script(path)]

    def programs(self, word: str) -> list[str]:
        """Return the files that a command's name may stand for. A launcher also looks in the working directory."""
        if "/" not in word:
            for search_path in self.value("PATH") or [os.defpath]:
                for directory in search_path.split(":"):
                    if found := self.paths(os.path.join(directory, word)):
                        return found
        return self.paths(word)


class Follower:
    def __init__(self, profile: Profile, words: Words, cache: Cache) -> None:
        self.found = TextHints()
        self._profile, self._words, self._cache = profile, words, cache
        self._statements_left, self._bytes_left = _MOST_STATEMENTS, _MOST_SHELL_BYTES
        self._seen: set[object] = set()
        self._sourcing: list[str] = []

    def follow(self, parsed: Command, environ: Mapping[str, str]) -> None:
        try:
            self._require(self._programs(parsed, _Scope(environ)))
        except (OSError, RecursionError):  # such as a working directory that has been removed
            self._require(False)

    def _require(self, is_followed: bool) -> None:
        if not is_followed:
            self.found = self.found.adding(Hint.UNFOLLOWED)

    def _add(self, found: TextHints, scope: _Scope) -> None:
        if scope.is_guarded:
            found = found._replace(hints=found.hints - {Hint.NEEDS_TMPDIR})
        if scope.calls > 1:
            found = found._replace(hints=found.hints & hints.RESTRAINING, own_exports=frozenset())
        self.found = self.found.joined(found)

    # Commands. Each of these methods returns whether it has found what the command runs.

    def _programs(self, parsed: Command, scope: _Scope) -> bool:
        is_followed = True
        for program in parsed.programs:
            inner = scope.child()
            for name, value in parsed.added_variables(program).items():
                inner.assign(name, [value])
            if program.hidden:
                # After an unknown option, any word may be the program. Otherwise a file lists the programs.
                is_followed &= self._arguments(parsed.argv[1:], inner, on_path=True)
                is_followed &= bool(parsed.unknown) and UNKNOWN not in "".join(parsed.argv)
            elif words := launchers.get(parsed.launcher).python_words(parsed, program, scope.environ):
                is_followed &= self._python(words, inner)
            elif program.argv:
                is_followed &= self._program(program.argv, inner)
        return is_followed

    def _command(self, argv: Sequence[str], scope: _Scope, stdin: Sequence[str] = ()) -> bool:
        name = os.path.basename(argv[0])
        if name in _PREFIX_NAMES or is_python(name):
            parsed = command.parse(argv, self._profile, scope.environ)
            if parsed.programs[0].argv != tuple(argv):
                return self._programs(parsed, scope)
        return self._program(argv, scope, stdin)

    def _program(self, argv: Sequence[str], scope: _Scope, stdin: Sequence[str] = ()) -> bool:
        name, arguments = os.path.basename(argv[0]), argv[1:]
        if name == "printenv" and "TMPDIR" in arguments:
            self._add(TextHints().adding(Hint.READS_TMPDIR), scope)
        if argv[0] in _INERT:
            return True
        if is_shell(name):
            return self._shell(arguments, scope, stdin)
        if is_python(name):
            return self._python(arguments, scope, stdin)
        if name in hints.MAKES:
            return self._make(arguments, scope)
        paths = [] if argv[0] in scope.functions else scope.programs(argv[0])
        for path in paths:
            self._file(path, arguments, scope)
        self._guess(argv[0], scope)
        runs_any = name in _RUNNERS or name in prefixes.PREFIXES
        is_followed = self._arguments(arguments, scope, on_path=runs_any or argv[0] in scope.functions)
        if runs_any and any(UNKNOWN in word for word in arguments):
            return False
        return is_followed and (bool(paths) or argv[0] in scope.functions)

    def _guess(self, word: str, scope: _Scope) -> None:
        """The call stays unfollowed, but what it may run could show a need of TMPDIR."""
        for path in scope.guesses(word):
            self._file(path, [UNKNOWN], scope)

    def _arguments(self, words: Sequence[str], scope: _Scope, *, on_path: bool = False) -> bool:
        """Any program may run a script or an interpreter that is among its arguments."""
        for at, word in enumerate(words[:_MOST_ARGUMENTS]):
            if (is_shell(word) or is_python(word)) and words[at + 1 :]:
                return self._command(words[at:], scope)
            for path in scope.programs(word) if on_path else scope.paths(word):
                if hints.is_script(path):
                    self._file(path, words[at + 1 :], scope)
        return True

    def _shell(self, words: Sequence[str], scope: _Scope, stdin: Sequence[str]) -> bool:
        rest, letters = list(words), ""
        while rest and rest[0].startswith(("-", "+")):
            option = rest.pop(0)
            letters += "" if option.startswith("--") else option[1:]
            if option in ("--rcfile", "--init-file") or (option.endswith(("o", "O")) and option[1] != "-"):
                del rest[:1]
        if "c" in letters and rest:
            self._text(rest[0], self._started("".join(rest[1:2]), rest[2:], scope))
        elif rest and "s" not in letters:
            self._guess(rest[0], scope)
            paths = scope.paths(rest[0]) or scope.programs(rest[0])
            for path in paths:
                self._file(path, rest[1:], scope, is_shell_script=True)
            return bool(paths)
        else:
            for text in stdin:
                self._text(text, self._started("", rest, scope))
            return bool(stdin)
        return True

    def _make(self, words: Sequence[str], scope: _Scope) -> bool:
        options = dict(zip(words, words[1:]))
        inner = self._started("", [UNKNOWN], scope)
        self._enter([options.get("-C", ".")], inner)
        names = [options["-f"]] if "-f" in options else _MAKEFILES
        paths = [path for name in names for path in inner.paths(os.path.join(inner.directories[0], name))][:1]
        for path in paths:
            if self._is_new(path, inner):
                self._text(shell_source.from_makefile(_read(path)), inner)
        return bool(paths)

    def _python(self, words: Sequence[str], scope: _Scope, stdin: Sequence[str] = ()) -> bool:
        _, mode, operand = programs.python_arguments(words)
        inner = self._started("", [UNKNOWN], scope)
        if operand in words:
            self._arguments(words[words.index(operand) + 1 :], scope)
        if mode or not operand:
            code = {"c": operand, "m": f"import {operand}.__main__"}.get(mode, "\n".join(stdin))
            self._python_program("", code.replace(UNKNOWN, "_"), inner)
            # A Python without a program, as in `mpilaunch python`, is a person's or a notebook's.
            return operand != UNKNOWN and bool(code or not scope.calls)
        self._guess(operand, scope)
        paths = scope.paths(operand) or scope.paths(f"{operand}/__main__.py")
        for path in paths:
            self._python_program(path, "", inner)
        return bool(paths)

    # Files and texts.

    def _started(self, script: str, arguments: Sequence[str], scope: _Scope) -> _Scope:
        inner = scope.child()
        inner.script, inner.arguments, inner.calls = script, list(arguments), scope.calls + 1
        inner.variables.pop("BASH_SOURCE", None)
        return inner

    def _is_new(self, path: str, scope: _Scope) -> bool:
        key = (files.real_path(path), tuple(scope.arguments), scope.is_guarded)
        is_new = key not in self._seen
        self._seen.add(key)
        return is_new

    def _file(self, path: str, arguments: Sequence[str], scope: _Scope, *, is_shell_script: bool = False) -> None:
        start = files.head(path, 256)
        is_systems = os.path.dirname(path) in _SYSTEM_DIRECTORIES and scope.calls
        if is_systems or start.startswith(b"\x7fELF"):
            return
        line, inner = files.shebang(path), self._started(path, arguments, scope)
        if is_shell_script or any(map(is_shell, line)) or not (line or path.endswith(".py")):
            if self._is_new(path, inner):
                self._text(_read(path), inner)
        elif not line or any(map(is_python, line)):
            self._python_program(path, "", inner)
        elif self._is_new(path, inner):
            text = _without_comments(_read(path))
            self._add(hints.search(text, self._words).joined(hints.own_defaults(text)), inner)
            self._require(not _OTHER_LANGUAGES_CALLS.search(text))

    def _python_program(self, path: str, code: str, scope: _Scope) -> None:
        roots = [os.path.dirname(files.real_path(path))] if path else list(scope.directories)
        entries = [entry for value in scope.value("PYTHONPATH") for entry in value.split(":")]
        # An entry that is not known is mostly the variable's own empty value, which stands for the working directory.
        roots += [os.path.join(scope.directories[0], entry.replace(UNKNOWN, "")) for entry in entries]
        roots[1:] = [root for root in roots[1:] if not root.rstrip("/").endswith(_INSTALLED)]
        if path and not self._is_new(path, scope):
            return

        def ask() -> tuple[object, list[str]]:
            from mpilaunch.facts import python_calls  # a cached program does not pay for this import

            program, sources = python_calls.read_program(path, code, list(dict.fromkeys(roots)), self._words)
            return codec.encode(program), sources

        # Taking a large program apart would cost every launch, and every rank, more than all else.
        key = ["python hints", path, roots, scope.directories[0], self._words]
        program = codec.decode(PythonProgram, self._cache.ask(key, ask, timeout=1) if path else ask()[0])
        self._add(program.found, scope)
        for line in program.commands:
            inner = self._started("", [], scope)
            inner.is_settled |= program.sets_tmpdir
            self._text(line, inner)

    def _text(self, text: str, scope: _Scope) -> None:
        deadline.renew()
        plain = _without_comments(text)
        self._add(hints.search(plain, self._words).joined(hints.own_defaults(plain)), scope)
        self._bytes_left -= len(text)
        if self._bytes_left < 0 or scope.calls > _DEEPEST:
            self._give_up(plain, scope)
        else:
            self._run(text, scope)

    def _give_up(self, text: str, scope: _Scope) -> None:
        self._require(False)
        self._add(tmpdir_uses.of_text(text, scope.copies), scope)

    def _run(self, text: str, scope: _Scope) -> Values:
        """Return what its last command may print."""
        output: Values = [UNKNOWN]
        try:
            for statement in shell_source.statements(text):
                self._statements_left -= bool(statement.words)
                if self._statements_left < 0:
                    raise ValueError("too many statements")
                printed = self._statement(statement, scope)
                output = printed if statement.words else output
        except ValueError:
            self._give_up(text, scope)
        return output

    # Statements.

    def _statement(self, statement: Statement, scope: _Scope) -> Values:
        words, outside = list(statement.words), scope.nesting
        if words[:1] == ["function"] or (statement.end == "(" and len(words) == 1 and words[0] not in _LEADERS):
            scope.functions.update(words[1:2] or words)
            scope.function_at, words = scope.nesting, words[2:]
        while words and words[0] in _LEADERS and words[1:2] != ["-v"]:
            scope.nesting += words.pop(0) in _OPENERS
        scope.nesting += bool(words and words[0] in _OPENERS) - bool(words and words[0] in _CLOSERS)
        if scope.function_at is not None and re.search(r"\$\{\d:?-", " ".join(words)):
            scope.defaults_arguments = True
        if self._is_test(words, statement, scope):
            self._add(hints.of_default("TMPDIR", UNKNOWN), scope)
            scope.tested_at = outside if scope.tested_at is None else scope.tested_at
        output = self._simple_command(words, statement, scope) if words else [UNKNOWN]
        if words[:1] == ["}"] and scope.nesting == scope.function_at:
            scope.function_at = None
        if scope.tested_at is not None and scope.nesting <= scope.tested_at and statement.end not in ("&&", "||", ")"):
            scope.tested_at = None
        return output

    def _is_test(self, words: list[str], statement: Statement, scope: _Scope) -> bool:
        """Return whether the statement asks if TMPDIR is set, under that name or another."""
        text, name, tested = " ".join(words), "".join(words[:1]), []
        is_asked = statement.end in ("&&", "||") or bool(statement.written) or " -q" in text
        if name in _TESTS or name.startswith(("[[", "$?")):
            tested += [*_WHOLE_VARIABLE.findall(text), *re.findall(r"(?:-v +|\$\?)(\w+)", text)]
        elif name in scope.functions and scope.defaults_arguments:
            tested += _WHOLE_VARIABLE.findall(text)
        if name in ("for", "foreach") or (name in ("printenv", "grep") and is_asked):  # by its name, without a `$`
            tested += re.findall(r"(?<![\w${])TMPDIR\b", text)
        defaulted = hints.own_defaults(text).own_defaults if "$" in text else frozenset()
        return bool(scope.copies.intersection(tested) or (scope.copies - {"TMPDIR"}) & defaulted)

    def _simple_command(self, words: list[str], statement: Statement, scope: _Scope) -> Values:
        # What a command prints into a pipe, a file or a function's result may reach any program.
        is_saved = any(not re.fullmatch(r"\d|/dev/\w+", target) for target in statement.written)
        is_passed_on = is_saved or statement.end in ("|", "|&") or scope.function_at is not None
        text = " ".join([*words, *statement.read, *statement.written])
        self._add(tmpdir_uses.of_command(text, scope.copies, is_passed_on=is_passed_on), scope)
        for text in statement.input if not is_shell(words[0]) else ():  # it may be a script that the job writes
            if "TMPDIR" not in hints.own_defaults(text).own_defaults:
                self._add(tmpdir_uses.of_text(text, scope.copies), scope)
        expander = shell_source.Expander(scope.value, lambda text: self._run(text, scope.child()))
        if words[0] in ("setenv", "set") and words[1:] and not words[1].startswith(("-", "+")):  # csh
            words = ["export", words[1] if "=" in words[1] else f"{words[1]}={''.join(words[2:]).lstrip('=')}"]
        is_declaration = words[0] in _DECLARATIONS
        assignments = []
        while words[is_declaration:] and (assignment := _ASSIGNMENT.fullmatch(words[is_declaration])):
            assignments.append(assignment)
            del words[is_declaration]
        for assignment in assignments:
            self._assign(assignment, expander, scope, is_lasting=is_declaration or not words)
            # Were it exported already, a script's private variable of that name would reach all of its commands.
            if assignment[1] == "TMPDIR" and (not words or (is_declaration and words[0] != "export")):
                self._add(hints.of_default("TMPDIR", "/tmp"), scope)
        for name in re.findall(r"\$\{(\w+):?=", " ".join(words)):
            self._has_set(name, scope, is_default=True)
        if not words or words[0].startswith(("[[", "((")):
            return [UNKNOWN]
        options = [expander.values(word) for word in words]
        if words[0] in ("for", "select"):
            listed = [field for values in options[3:] for value in values for field in value.split(FIELD_BREAK)]
            matches = [path for field in listed or scope.positional for path in _matching(field, scope)]
            scope.assign("".join(words[1:2]), matches[:MOST_VALUES] + [UNKNOWN] * bool(matches[MOST_VALUES:]))
            return [UNKNOWN]
        if is_shell(words[0]) or is_python(words[0]):
            inputs = (path for word in statement.read for value in expander.values(word) for path in scope.paths(value))
            statement = statement._replace(input=[*statement.input, *map(_read, inputs)])
        variants = [_variant(options, number) for number in range(max(map(len, options)))]
        return self._alternatives([argv for argv in variants if argv], statement, scope)

    def _assign(
        self, assignment: re.Match[str], expander: shell_source.Expander, scope: _Scope, *, is_lasting: bool
    ) -> None:
        name, appends, value = assignment.groups()
        if value.startswith("("):  # an array
            value = FIELD_BREAK.join(word for inner in shell_source.statements(value[1:-1]) for word in inner.words)
        has_fallback = scope.tested_at is not None and name in scope.variables and name not in scope.copies
        scope.assign(name, [UNKNOWN] if appends else expander.values(value))
        copied = _COPY.fullmatch(value)
        if copied and scope.copies.intersection(copied.groups()) and not has_fallback:
            scope.copies.add(name)
        elif is_lasting:
            scope.is_settled |= name in scope.copies and scope.tested_at is not None
            self._has_set(name, scope, is_default=name in hints.own_defaults(value).own_defaults)

    def _has_set(self, name: str, scope: _Scope, *, is_default: bool) -> None:
        scope.is_settled |= name == "TMPDIR" and scope.function_at is None
        scope.copies -= {name} - {"TMPDIR"}
        if is_default and not scope.nesting:
            self._add(TextHints(own_exports=frozenset([name])), scope)

    def _alternatives(self, variants: list[list[str]], statement: Statement, scope: _Scope) -> Values:
        """Follow a command whose words have several possible values. One that names no file may never be run."""
        if not variants:
            return [UNKNOWN]
        name, operands = variants[0][0], [argv[-1] for argv in variants]
        if name in ("cd", "pushd"):
            self._enter(operands, scope)
        elif name == "shift":
            scope.arguments = scope.arguments[1:] if not scope.nesting and scope.arguments[1:] else [UNKNOWN]
        elif name in ("exit", "return"):
            scope.is_settled |= scope.tested_at is not None
        elif name in ("source", "."):
            self._require(any([self._source(argv[1:], scope) for argv in variants]))  # noqa: C419 (all are read)
            self._require(not any(UNKNOWN in "".join(argv[1:2]) for argv in variants))
        elif name in ("eval", "trap"):
            for argv in variants:
                self._text(" ".join(argv[1:] if name == "eval" else argv[1:2]).lstrip("-"), scope)
        elif name in _DECLARATIONS:  # as in `export $(cat settings)`
            self._require(not any(word.startswith(UNKNOWN) for argv in variants for word in argv))
        elif name not in ("command", "foreach"):
            self._require(any([self._command(argv, scope, statement.input) for argv in variants]))  # noqa: C419
            self._require(not any(UNKNOWN in argv[0] for argv in variants))
        return [value for argv in variants for value in _output(argv, scope)]

    def _enter(self, operands: Values, scope: _Scope) -> None:
        paths = (os.path.join(directory, word) for word in operands for directory in scope.directories)
        known = [os.path.normpath(path) for path in paths if UNKNOWN not in path and files.exists(path)]
        scope.entered = list(dict.fromkeys(known)) or [UNKNOWN]
        scope.directories = list(dict.fromkeys([*known, *scope.directories]))[:MOST_VALUES]

    def _source(self, words: Sequence[str], scope: _Scope) -> bool:
        paths = (scope.paths(words[0]) or scope.programs(words[0])) if words else []
        for path in paths or scope.guesses("".join(words[:1])):
            if files.real_path(path) not in self._sourcing:
                self._sourcing.append(files.real_path(path))
                scope.variables["BASH_SOURCE"], scope.calls = [path], scope.calls + 1
                self._text(_read(path), scope)
                scope.variables["BASH_SOURCE"], scope.calls = self._sourcing[-2:-1], scope.calls - 1
                self._sourcing.pop()
        return bool(paths)


def _read(path: str) -> str:
    return os.fsdecode(files.head(path, MAX_BYTES))


def _without_comments(text: str) -> str:
    return _COMMENT.sub(lambda found: found[1] or "", text)


def _variant(options: list[list[str]], number: int) -> list[str]:
    return [field for values in options for field in values[number % len(values)].split(FIELD_BREAK) if field]


def _matching(pattern: str, scope: _Scope) -> list[str]:
    """Return the paths that a pattern in the last component matches, or else the word itself."""
    directory, name = os.path.split(pattern)
    if "*" not in name or UNKNOWN in pattern:
        return [pattern]
    names = files.entries(os.path.join(scope.directories[0], directory))
    return [os.path.join(directory, match) for match in sorted(fnmatch.filter(names, name))] or [pattern]


def _output(argv: list[str], scope: _Scope) -> Values:
    """Return what it prints, if it is one of the commands with which scripts find their own directory."""
    name, operand = argv[0], argv[-1]
    if name == "pwd":
        return scope.entered or scope.directories
    if name == "dirname" and UNKNOWN not in operand:
        return [os.path.dirname(operand) or "."]
    if name in ("realpath", "readlink") and UNKNOWN not in operand:
        return [files.real_path(os.path.join(scope.directories[0], operand))]
    if name in ("which", "command"):
        return scope.programs(operand) or [UNKNOWN]
    return [" ".join(argv[1:])] if name == "echo" else [UNKNOWN]
