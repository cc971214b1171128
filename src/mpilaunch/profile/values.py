"""The kinds of value that a profile holds. Each turns text, as typed, into a value or a ValueError."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from mpilaunch import units
from mpilaunch.profile import invisible
from mpilaunch.text import suggestion

_TRUE = ("true", "yes", "on", "1")
_FALSE = ("false", "no", "off", "0")
_MAX_WILDCARDS = 4  # each one multiplies the time that matching a name can take
MAX_PATH = 4096


class ValueKind(NamedTuple):
    label: str
    parse: Callable[[str], Any]
    many: bool = False
    show: Callable[[Any], str] = str
    json: dict[str, Any] | None = None  # what JSON Schema can say of one value
    max_length: int = 255

    def as_list(self) -> ValueKind:
        return self._replace(label=f"list of {self.label}s", many=True)


def _boolean(text: str) -> bool:
    if text.lower() not in _TRUE + _FALSE:
        raise ValueError(f"'{text}' is neither true nor false")
    return text.lower() in _TRUE


def _number(text: str) -> int:
    if not (text.isascii() and text.isdigit() and len(text) < 16):
        raise ValueError(f"'{text}' is not a whole number")
    return int(text)


def _limit(text: str) -> int | str:
    if text.lower() in ("max", "unlimited"):
        return "max"
    try:
        return units.parse_size(text)
    except ValueError:
        raise ValueError(f"'{text}' is not a limit; write a number, a size such as 64M, or max") from None


def _path(text: str) -> str:
    # A directory's name may have an unusual space inside it.
    _refuse_invisible(text[:1] + "".join(text.split()) + text[-1:])
    if not text.startswith(("/", "$", "~")):
        raise ValueError(f"'{text}' is a relative path; begin it with /, ~ or a $VARIABLE")
    return text


def _refuse_invisible(text: str) -> None:
    if char := invisible.first(text):
        raise ValueError(f"it has {invisible.advice(char)}")


def _matching(label: str, pattern: str, hint: str = "") -> ValueKind:
    def parse(text: str) -> str:
        _refuse_invisible(text)
        if not re.fullmatch(pattern, text):
            raise ValueError(f"'{text}' is not a valid {label}{hint}")
        return text

    return ValueKind(label, parse, json={"pattern": f"^(?:{pattern})$"})


def _file_pattern(pattern: str, hint: str) -> ValueKind:
    kind = _matching("pattern", pattern, hint)

    def parse(text: str) -> str:
        if len(re.findall(r"\*+", text)) > _MAX_WILDCARDS:
            raise ValueError(f"'{text}' has * in more than {_MAX_WILDCARDS} places")
        return str(kind.parse(text))

    return kind._replace(parse=parse)


def choice(*words: str, label: str = "") -> ValueKind:
    """One of these words, in any case."""
    by_lower_case = {word.lower(): word for word in words}

    def parse(text: str) -> str:
        word = "off" if "off" in words and text.lower() in _FALSE else by_lower_case.get(text.lower())
        if word is None:
            wanted = f"a known {label}" if label else f"one of {', '.join(words)}"
            raise ValueError(f"'{text}' is not {wanted}{suggestion(text.lower(), words)}")
        return word

    return ValueKind(label or ", ".join(words), parse, json={"enum": list(words)})


TEXT = ValueKind("text", str, max_length=2**17)  # Linux passes no longer variable to a program
WORD = _matching("word", r"\S+")


def _host_pattern(text: str) -> str:
    from mpilaunch.integrations import host_lists  # a launch whose profiles are cached does not pay for this

    return host_lists.check_pattern(WORD.parse(text))


HOST_PATTERN = WORD._replace(label="pattern", parse=_host_pattern, max_length=MAX_PATH)
BOOLEAN = ValueKind(
    "true or false",
    _boolean,
    show=lambda value: str(value).lower(),
    json={"enum": [True, False, 1, 0, *_TRUE, *_FALSE]},
)
NUMBER = ValueKind("number", _number, json={"pattern": "^[0-9]+$"})
SIZE = ValueKind(
    "size", units.parse_size, show=units.format_size, json={"pattern": r"^[0-9.]+\s*([KkMmGgTt][Ii]?)?[Bb]?$"}
)
DURATION = ValueKind(
    "duration", units.parse_duration, show=units.format_duration, json={"pattern": r"^[0-9.][0-9.:\sA-Za-z-]*$"}
)
LIMIT = ValueKind("number, size or max", _limit)
PATH = ValueKind("path", _path, json={"pattern": "^[/$~]"}, max_length=MAX_PATH)
VARIABLE = _matching("variable name", r"[^=\s]+")
PARAMETER = _matching("parameter name", r"[A-Za-z]\w*")
COMPONENT = _matching("component name", r"\w+(:\w+)?")
# Three fixed characters at least, so that no slip can match everything in /dev/shm.
FILE_PATTERN = _file_pattern(r"[^/*?{]{3}[^/]*", "; begin it with three fixed characters")
OWNED_PATTERN = _file_pattern(r"[^/*?{]{3}[^/]*\{pid\}[^/]*", "; write it like name_{pid}_*")
