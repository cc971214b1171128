"""Finding the catalogue's phrases in a log of any size.

Most of a log is ruled out by its words alone, a block at a time. Only a block that has a phrase's
words is taken apart: prefixes go, each rank's lines are joined, and all spaces are dropped, so that
neither wrapping nor another rank's lines break a phrase.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from mpilaunch.model.catalogue import RULES
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding

BLOCK = 2**17
_OVERLAP = 2**12
_SHOWN = 200
_SURE, _OWN, _HINT = 20, 10, 0  # the weights of a sure sign, of mpilaunch's own finding, and of a hint
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
_LETTERS = bytes(byte if 97 <= byte <= 122 else 32 for byte in bytes(range(256)).lower())
_TIME = rb"\[?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} +\d+ )?\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?\]?"
_RANK = rb"\d+:(?= )|\[[\w@:,.-]*\d\](?:<std\w+>)?:?|[\w.-]+ +\||\(\w+ pid=\d+\)"
_PREFIX = re.compile(rb"(?:\s*(?:%s|(?P<rank>%s)))*" % (_TIME, _RANK))


class _Sign(NamedTuple):
    rule: str
    weight: int
    words: frozenset[bytes]
    letters: int  # how many letters of those words a block must have
    pattern: re.Pattern[bytes]


def _sign(rule: str, phrase: str, weight: int) -> _Sign:
    words = frozenset(phrase.encode().translate(_LETTERS).split())
    lengths = list(map(len, words))
    # A terminal may have cut one word in two.
    letters = min(sum(lengths), max(12, sum(lengths) - max(lengths)))
    parts = "".join(phrase.lower().split()).rstrip("$").split("...")
    pattern = ".{0,200}?".join(map(re.escape, parts))
    if phrase.endswith("$"):
        pattern += r"(?!\d)"
    return _Sign(rule, weight + len(parts) - 1, words, letters, re.compile(pattern.encode(), re.DOTALL))


def _signs() -> Iterator[_Sign]:
    for name, rule in RULES.items():
        yield from (_sign(name, phrase, _SURE) for phrase in rule.signs)
        yield from (_sign(name, phrase, _HINT) for phrase in rule.hints)


def _own_signs() -> Iterator[_Sign]:
    """mpilaunch's own findings end in their rule's id."""
    for name in RULES:
        sign = _sign(name, f"mpilaunch: ...[{name}]", _OWN)
        yield sign._replace(letters=sum(map(len, sign.words)))


class _Match(NamedTuple):
    """The better one sorts first."""

    minus_weight: int
    log: int
    line: int
    name: str
    excerpt: str


class Scanner:
    """Keeps each rule's best match; among equals the first, since later errors tend to follow from it."""

    def __init__(self, *, own: bool = False) -> None:
        self._signs = [*_signs(), *(_own_signs() if own else ())]
        self._words = frozenset(word for sign in self._signs for word in sign.words)
        self._best: dict[str, _Match] = {}
        self._logs = 0

    def read(self, name: str, blocks: Iterable[bytes]) -> None:
        self._logs += 1
        tail, line = b"", 1
        for block in blocks:
            text = tail + block.replace(b"\0", b"")
            self._search(name, _COLOUR.sub(b"", text) if b"\x1b" in text else text, line)
            # The block's end is searched again with the next, from the start of a line if one is near.
            cut = max(0, len(text) - _OVERLAP)
            if cut and (newline := text.find(b"\n", cut, cut + _OVERLAP // 2)) >= 0:
                cut = newline + 1
            tail, line = text[cut:], line + text.count(b"\n", 0, cut)

    def _search(self, name: str, text: bytes, first_line: int) -> None:
        present = self._words.intersection(text.translate(_LETTERS).split())
        signs = [sign for sign in self._signs if sum(map(len, sign.words & present)) >= sign.letters]
        if not signs:
            return
        lines = text.split(b"\n")
        for numbers, parts in _streams(lines):
            joined = b"".join(parts)
            for sign in signs:
                if hit := sign.pattern.search(joined):
                    number = numbers[bisect_right(list(accumulate(map(len, parts))), hit.start())]
                    excerpt = _excerpt(lines[number], hit[0])
                    match = _Match(-sign.weight, self._logs, first_line + number, name, excerpt)
                    self._best[sign.rule] = min(match, self._best.get(sign.rule, match))
        self._signs = [
            s for s in self._signs if s.rule not in self._best or -s.weight < self._best[s.rule].minus_weight
        ]

    def findings(self, evidence: str = "{name}:{line}: {excerpt}") -> list[Finding]:
        """Most likely first. A log is no proof, so a sure sign is a warning and a hint is an info."""
        found = []
        for rule, match in sorted(self._best.items(), key=lambda pair: pair[1]):
            severity = Severity.WARNING if -match.minus_weight >= _OWN else Severity.INFO
            message = f"{RULES[rule].what} {RULES[rule].why}"
            found.append(finding(rule, severity, message, evidence.format(**match._asdict())))
        return found


def _streams(lines: list[bytes]) -> Iterable[tuple[list[int], list[bytes]]]:
    """Each rank's lines, squeezed; and all lines, since a wrapped line's second half has no prefix."""
    streams: dict[bytes | None, tuple[list[int], list[bytes]]] = {}
    for number, line in enumerate(lines):
        prefix = _PREFIX.match(line)
        assert prefix
        squeezed = line[prefix.end() :].translate(None, b" \t\r").lower()
        for key in {None, prefix["rank"]}:
            numbers, parts = streams.setdefault(key, ([], []))
            numbers.append(number)
            parts.append(squeezed)
    return streams.values()


def _excerpt(line: bytes, hit: bytes) -> str:
    start = max(0, line.lower().find(hit[:4]) - _SHOWN // 4) if len(line) > _SHOWN else 0
    return line[start : start + _SHOWN].decode(errors="replace").strip()


def likeliest(lines: Iterable[str]) -> Finding | None:
    scanner = Scanner()
    scanner.read("", ["\n".join(lines).encode(errors="replace")])
    return next((each for each in scanner.findings() if each.severity is Severity.WARNING), None)
