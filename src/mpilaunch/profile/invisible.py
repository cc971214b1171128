"""Characters that come with text from a web page, and that look like a space, like nothing or like ASCII."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Callable

# Unicode counts these as printable, but they draw nothing.
_BLANK = "\u034f\u115f\u1160\u2800\u3164\uffa0" + "".join(map(chr, range(0xFE00, 0xFE10)))
_UNUSUAL = re.compile(r"[^\t\r\n -~]")
_COMMENT = re.compile(r"(?:^|[ \t])#.*")
_AFTER_MARK = re.compile(r"(?::|^ *-)([^\t\r\n -~])(?! |$)")
_LINES_TRIED = 10
_BYTES_TRIED = 200_000  # over all those readings, so that a huge file is still refused quickly


def first(text: str) -> str:
    """The first character that cannot be seen, if there is one."""
    return next((char for char in _UNUSUAL.findall(text) if _is_invisible(char)), "")


def advice(char: str) -> str:
    name = unicodedata.name(char, "control character").lower()
    meant = _meant(char)
    remedy = {"": "delete it", " ": "type a plain space in its place"}.get(meant, f"type '{meant}' in its place")
    return f"a {name} (U+{ord(char):04X}); {remedy}"


def culprits(data: bytes, faults_of: Callable[[str], tuple[str, ...]]) -> list[tuple[int, str]]:
    """The number of each line on which such a character causes a fault, and the character.

    YAML notices the damage lines later, and the same character is harmless in a comment or a description.
    So the file is read as it looks, and then again with one line at a time put back as it is.
    """
    tries = min(_LINES_TRIED, _BYTES_TRIED // (len(data) + 1))
    if not tries:
        return []
    lines = re.split(r"\r\n|\r|\n", _decode(data))
    mending = {ord(char): _meant(char) for char in set(_UNUSUAL.findall("".join(lines)))}
    mended = [_AFTER_MARK.sub(_with_space, line).translate(mending) for line in lines]
    suspects = [index for index, line in enumerate(lines) if line != mended[index]]
    if not suspects:
        return []
    # Comments may be full of such characters, so they are tried last.
    suspects.sort(key=lambda index: _COMMENT.sub("", lines[index]) == _COMMENT.sub("", mended[index]))
    known = set(faults_of("\n".join(mended)))
    return [
        (index + 1, next(char for char in lines[index] if mending.get(ord(char), char) != char))
        for index in suspects[:tries]
        if set(faults_of("\n".join([*mended[:index], lines[index], *mended[index + 1 :]]))) - known
    ]


def _with_space(found: re.Match[str]) -> str:
    """After a colon or a list's dash, even a character without width stands where a space was meant."""
    return f"{found[0][:-1]} " if _is_invisible(found[1]) else found[0]


def _decode(data: bytes) -> str:
    """Nothing for a file that is not text."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeError:
        return ""
    return "" if "\0" in text else text


def _is_invisible(char: str) -> bool:
    return char in _BLANK or unicodedata.category(char) in ("Cc", "Cf", "Zl", "Zp", "Zs")


def _meant(char: str) -> str:
    if _is_invisible(char):
        return " " if char.isspace() else ""
    plain = unicodedata.normalize("NFKC", char)  # such as a full-width colon
    return plain if plain.isascii() and len(plain) == 1 else char
