"""Reading a shell script: its simple commands, and what their words may expand to. Nothing is run.

This is no shell. It reads every branch, so a word has several possible values, and whatever it cannot work out
becomes UNKNOWN. It gets far enough through csh, and through a Makefile that `from_makefile` has rewritten.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from mpilaunch.model.program import UNKNOWN

FIELD_BREAK = "\x1f"  # where an expanded word falls apart into several
MOST_VALUES = 16
Values = Sequence[str]

_BLANKS = re.compile(r"(?:[ \t\r]|\\\n)*(?:#.*)?")
_OPERATOR = re.compile(r"(?P<redirection>\d*(?:<<<|<<-?|&>>?|>[>|&]?|<[&>]?)(?!\())|;;&?|;&|&&|\|[|&]?|[;&()\n]")
_PLAIN = re.compile(r"""[^\s;&|()<>\\'"`$=]+|[$=](?![({])|=(?=\{)""")
_SPECIAL = re.compile(r"""[\\'"`(){}]|\$[({]""")
_CLOSERS = {"(": ")", "{": "}"}
_PARAMETER = re.compile(r"\$(\w(?:(?<!\d)\w*)?|[@*#?$!-])")
_BRACED = re.compile(r"(\w+|[@*])(?:\[[0@*]\])?(?:(:?[-=?]|%/\*$|%/$)(.*))?", re.DOTALL)
_LITERAL = re.compile(r"""[^\\'"`$]+|.""", re.DOTALL)


class Statement(NamedTuple):
    words: list[str]  # as they are written, with their quotes
    read: list[str]  # the files of its redirections
    written: list[str]
    input: list[str]  # the text of its here-documents
    end: str  # the operator after it


def statements(text: str) -> list[Statement]:
    """Return the simple commands, with keywords such as `then` among their words. Raises ValueError on open quotes."""
    found: list[Statement] = []
    current = Statement([], [], [], [], "")
    documents: list[tuple[str, list[str]]] = []
    at, text = 0, text + "\n"
    while (at := _after_blanks(text, at)) < len(text):
        operator = _OPERATOR.match(text, at)
        if not operator or text.startswith("((", at):
            end = _end_of_word(text, at)
            if text[at:end] == "[[":  # its && and parentheses belong to the test
                end = text.index("]]", at) + 2
            current.words.append(text[at:end])
            at = end
        elif operator["redirection"]:
            start = _after_blanks(text, operator.end())
            at = _end_of_word(text, start)
            if operator[0].lstrip("0123456789") in ("<<", "<<-"):
                documents.append((re.sub(r"""['"\\]""", "", text[start:at]), current.input))
            else:
                (current.read if operator[0] == "<" else current.written).append(text[start:at])
        else:
            found.append(current._replace(end=operator[0]))
            current, at = Statement([], [], [], [], ""), operator.end()
            while documents and operator[0] == "\n":
                at = _read_document(text, at, *documents.pop(0))
    return list(_without_patterns(found))


def _after_blanks(text: str, at: int) -> int:
    blanks = _BLANKS.match(text, at)
    return blanks.end() if blanks else at


def _read_document(text: str, at: int, delimiter: str, into: list[str]) -> int:
    last = re.compile(rf"^\t*{re.escape(delimiter)}$", re.MULTILINE).search(text, at)
    into.append(text[at : last.start() if last else len(text)])
    return last.end() if last else len(text)


def _without_patterns(found: list[Statement]) -> Iterator[Statement]:
    """The patterns of a `case` look like commands."""
    is_pattern = False
    for statement in found:
        opens_case = "case" in statement.words[:3] and "in" in statement.words
        if not is_pattern or statement.words[:1] == ["esac"]:
            yield statement
            is_pattern = (opens_case and statement.end != ")") or statement.end.startswith((";;", ";&"))
        elif statement.end == ")":
            is_pattern = False


def _end_of_word(text: str, at: int) -> int:
    start = at
    while at < len(text):
        if plain := _PLAIN.match(text, at):
            at = plain.end()
        elif text[at] in "\\'\"`" or (text[at] == "(" and at == start):
            at = _end_of_group(text, at)
        elif text[at] in "$=<>" and text[at + 1 : at + 2] in _CLOSERS:
            at = _end_of_group(text, at + 1)
        else:
            break
    return max(at, start + 1)


def _end_of_group(text: str, at: int) -> int:
    """Return where the escape, the quotes or the brackets that begin there have ended."""
    opener = text[at]
    if opener == "\\":
        return at + 2
    if opener in "'`":
        return text.index(opener, at + 1) + 1
    closer, at = _CLOSERS.get(opener, opener), at + 1
    while special := _SPECIAL.search(text, at):
        if special[0] == closer:
            return special.end()
        is_text = special[0] in (")", "}", "{") or (opener == '"' and special[0] in ("'", "("))
        at = special.end() if is_text else _end_of_group(text, special.end() - 1)
    raise ValueError(f"{opener} is not closed")


class Expander(NamedTuple):
    variable: Callable[[str], Values]  # it returns nothing for one that is not set
    output: Callable[[str], Values]  # of a command substitution

    def values(self, word: str) -> list[str]:
        """Return what the word may stand for, without its quotes."""
        if word.startswith(("<(", ">(")):
            self.output(word[2:-1])
            return [UNKNOWN]
        values = [""]
        for options in self._parts("$HOME" + word[1:] if word.startswith("~/") else word):
            values = list(dict.fromkeys(value + option for value in values for option in options))
            values[MOST_VALUES:] = [UNKNOWN] if values[MOST_VALUES:] else []
        return values

    def _parts(self, word: str) -> Iterator[Values]:
        at, is_quoted = 0, False
        while at < len(word):
            if word[at] == '"':
                at, is_quoted = at + 1, not is_quoted
            elif word[at] == "\\":
                yield [word[at + 1 : at + 2].strip("\n")]
                at += 2
            elif word[at] == "'" and not is_quoted:
                start, at = at, _end_of_group(word, at)
                yield [word[start + 1 : at - 1]]
            elif expansion := self._expansion(word, at):
                options, at = expansion
                yield options if is_quoted else [FIELD_BREAK.join(option.split()) for option in options]
            elif literal := _LITERAL.match(word, at):
                yield [literal[0]]
                at = literal.end()

    def _expansion(self, word: str, at: int) -> tuple[Values, int] | None:
        if word[at] == "`":
            end = _end_of_group(word, at)
            return self.output(word[at + 1 : end - 1]), end
        if word.startswith("$((", at):
            return [UNKNOWN], _end_of_group(word, at + 1)
        if word.startswith(("$(", "${"), at):
            end = _end_of_group(word, at + 1)
            inner = word[at + 2 : end - 1]
            return (self.output(inner) if word[at + 1] == "(" else self._braced(inner)), end
        if parameter := _PARAMETER.match(word, at):
            return self.variable(parameter[1]) or [UNKNOWN], parameter.end()
        return None

    def _braced(self, inner: str) -> Values:
        parsed = _BRACED.fullmatch(inner)
        if not parsed:
            return [UNKNOWN]
        name, operator, operand = parsed.groups("")
        values = self.variable(name)
        if operator.endswith(("-", "=")):
            return [value for value in values if value] or self.values(operand)
        if operator == "%/*":
            values = [value.rpartition("/")[0] or value for value in values]
        return values or [UNKNOWN]


_MAKE_ASSIGNMENT = re.compile(r"(?:export\s+|override\s+)*(\w+)\s*([:?+]*)=\s*(.*)")
# How Make says what a shell says in other words, in the order in which they are rewritten.
_MAKE_PHRASES = (
    (r"\\\n\s*", " "),
    (r"\$\$", "\0"),
    (r"\$\((?:or|if) +\$[({](\w+)[)}],", r"$(echo ${\1:-} "),
    (r"\$\(origin +(\w+)\)", r"${\1:-}"),
    (r"\$\(MAKE\)", "make"),
    (r"\$\(CURDIR\)", "${PWD}"),
    (r"\$\((\w+)\)", r"${\1}"),
    (r"\$\(shell ", "$("),
    (r"\$[@<^*]", UNKNOWN),
    (r"(?m)^ *ifn?def +(\w+).*", r"\tif [ -n $\1 ]"),
    (r"(?m)^ *ifn?eq\b(.*)", r"\tif [[ \1 ]]"),
    (r"(?m)^ *endif\b.*", r"\tfi"),
    (r"(?m)^-?include ", r"\tmake -f "),
    (r"(?m)^[^\t#=\n]+:[^=;\n]*;", "\t"),
    ("\0", "$"),
)


def from_makefile(text: str) -> str:
    """Return a script that sets the same variables, and then runs every recipe."""
    for pattern, replacement in _MAKE_PHRASES:
        text = re.sub(pattern, replacement, text)
    settings, recipes = [], []
    for line in text.splitlines():
        if line.startswith("\t"):
            recipes.append(line.lstrip("\t @+-"))
        elif assignment := _MAKE_ASSIGNMENT.match(line.partition("#")[0].strip()):
            name, kind, value = assignment.groups()
            value = value.replace('"', "")
            settings.append(f'{name}="${{{name}:-{value}}}"' if kind == "?" else f'{name}="{value}"')
    return "\n".join([*settings, *recipes])
