"""Finding the catalogue's phrases in a log of any size.

Most of a log is ruled out by its words alone, a block at a time. Only a block that has a phrase's
words is taken apart: prefixes go, each rank's lines are joined, and all spaces are dropped, so that
neither wrapping nor another rank's lines break a phrase.
"""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from mpilaunch import masking
from mpilaunch.explain import explanation, log_events
from mpilaunch.explain.culprit import Waits
from mpilaunch.explain.explanation import Certainty, Explanation, Match, ScannedLog
from mpilaunch.explain.log_events import Events, Line
from mpilaunch.model.catalogue import RULES
from mpilaunch.model.finding import Finding
from mpilaunch.model.watch import UNKNOWN_RANK

BLOCK = 2**17
_OVERLAP = 2**12
_SHOWN, _CONTEXT = 200, 4096
_SHORTEST_STUCK = 4  # letters, in a word together with what is stuck to it
_LINES_BEFORE, _LINES_AFTER = 2, 8  # a phrase's passage, in which its particulars may stand
_COLOUR = re.compile(rb"\x1b\[[0-9;?]*[A-Za-z]")
# For bytes.translate: a table that lowers letters and makes all else a space, and the bytes that are no letters.
_LETTERS = bytes(byte if ord("a") <= byte <= ord("z") else ord(" ") for byte in bytes(range(256)).lower())
_OTHERS = bytes(byte for byte in range(256) if _LETTERS[byte] == ord(" "))
_PIECE = 10  # letters; a shorter run would be in any log


class _Sign(NamedTuple):
    rule: str
    certainty: Certainty
    parts: tuple[str, ...]
    edges: frozenset[bytes]  # its first and last word, to which other output may be stuck
    middle: frozenset[bytes]  # its other words
    pieces: tuple[bytes, ...]  # runs of its letters, of which one is whole however its lines are broken
    ends_number: bool

    @property
    def pattern(self) -> re.Pattern[bytes]:
        """Few are ever needed, and `re` remembers those."""
        pattern = ".{0,200}?".join(map(re.escape, self.parts)) + (r"(?!\d)" if self.ends_number else "")
        return re.compile(pattern.encode(), re.DOTALL)


def _sign(rule: str, phrase: str, certainty: Certainty) -> _Sign:
    words = phrase.encode().translate(_LETTERS).split()
    parts = tuple("".join(phrase.lower().split()).rstrip("$").split("..."))
    # What follows `lib` in `ImportError: lib...` is a part of the same word.
    last_words = [word for part in phrase.split("...") for word in part.encode().translate(_LETTERS).split()[-1:]]
    edges = frozenset([words[0], *last_words])
    return _Sign(rule, certainty, parts, edges, frozenset(words) - edges, _pieces(parts), phrase.endswith("$"))


def _pieces(parts: Sequence[str]) -> tuple[bytes, ...]:
    letters = max((part.encode().translate(_LETTERS, _OTHERS) for part in parts), key=len)
    count = max(1, len(letters) // _PIECE)
    return tuple(letters[len(letters) * n // count : len(letters) * (n + 1) // count] for n in range(count))


def _signs(*, own: bool) -> Iterator[_Sign]:
    for name, rule in RULES.items():
        yield from (_sign(name, phrase, Certainty.SURE) for phrase in rule.signs)
        yield from (_sign(name, phrase, Certainty.HINT) for phrase in rule.hints)
        if own:  # mpilaunch's own findings end in their rule's id
            yield _sign(name, f"mpilaunch: ...[{name}]", Certainty.OWN)


class _Sieve:
    """Tells from a block's words which phrases it may have."""

    def __init__(self, signs: Sequence[_Sign]) -> None:
        self._words = frozenset(word for sign in signs for word in sign.middle | sign.edges)
        self._halves: dict[bytes, list[bytes]] = {}
        for word in self._words:
            for at in range(1, len(word)):
                self._halves.setdefault(word[:at], []).append(word[at:])

    def passing(self, signs: Sequence[_Sign], text: bytes, words: set[bytes]) -> list[_Sign]:
        present = words & self._words
        # A terminal may have cut a word in two.
        for start in self._halves.keys() & words:
            present.update(start + end for end in words.intersection(self._halves[start]))
        possible = [sign for sign in signs if sign.middle <= present]
        # Other output is stuck to one end at most, so the rest of the phrase must be there.
        stuck = [(sign, sign.edges - present) for sign in possible]
        joined = b" ".join(word for word in words if len(word) >= _SHORTEST_STUCK)
        possible = [sign for sign, absent in stuck if not absent or (len(absent) == 1 and min(absent) in joined)]
        letters = text.translate(_LETTERS, _OTHERS) if possible else b""
        return [sign for sign in possible if any(piece in letters for piece in sign.pieces)]


@cache
def _prepared(*, own: bool) -> tuple[Sequence[_Sign], _Sieve]:
    signs = tuple(_signs(own=own))
    return signs, _Sieve(signs)


class Scanner:
    """Keeps each rule's best match; among equals the first, since later errors tend to follow from it."""

    def __init__(self, *, own: bool = False) -> None:
        self._signs, self._sieve = _prepared(own=own)
        self._best: dict[str, Match] = {}
        self._logs: list[ScannedLog] = []
        self._waits = Waits()

    def read(self, name: str, blocks: Iterable[bytes]) -> None:
        log = ScannedLog(len(self._logs), name, Events())
        self._logs.append(log)
        tail, line = b"", 1
        words: set[bytes] = set()
        for block in blocks:
            text = tail + block.replace(b"\0", b"")
            plain = _plain(text)
            words = set(plain.translate(_LETTERS).split())
            self._search(log, plain, line, self._sieve.passing(self._signs, plain, words))
            if (end := plain.rfind(b"\n")) >= 0:
                self._waits.read(log.number, name, plain[:end], line, words)
                if log.events.may_be_in(plain, words):
                    log.events.read(plain[:end], line)
            # The block's end is searched again with the next, from the start of a line if one is near.
            cut = max(0, len(text) - _OVERLAP)
            if cut and (newline := text.find(b"\n", cut, cut + _OVERLAP // 2)) >= 0:
                cut = newline + 1
            tail, line = text[cut:], line + text.count(b"\n", 0, cut)
        self._waits.read(log.number, name, _plain(tail), line, words)
        log.events.read(_plain(tail), line)

    def _search(self, log: ScannedLog, text: bytes, first_line: int, signs: Sequence[_Sign]) -> None:
        if not signs:
            return
        patterns = [sign.pattern for sign in signs]
        for lines, parts in _streams(log_events.split_line(text, first_line)):
            joined = b"".join(parts)
            for sign, pattern in zip(signs, patterns):
                if hit := pattern.search(joined):
                    at = bisect_right(list(accumulate(map(len, parts))), hit.start())
                    match = _match(sign, log, lines, at, hit[0])
                    self._best[sign.rule] = min(self._best.get(sign.rule, match), match, key=_merit)
        # Later blocks are searched only for what could be more certain, or could complete a match's passage.
        settled = {
            rule: match.certainty
            for rule, match in self._best.items()
            if (match.log, match.line) < (log.number, first_line)
        }
        self._signs = [sign for sign in self._signs if sign.certainty < settled.get(sign.rule, len(Certainty))]

    def explain(self) -> Explanation:
        logs = [
            log._replace(named=_rules_in(log.events.raised.text)) if log.events.raised else log for log in self._logs
        ]
        return explanation.tell(list(self._best.values()), logs, self._waits)


def _rules_in(line: str) -> frozenset[str]:
    squeezed = "".join(line.lower().split()).encode(errors="replace")
    signs = (sign for sign in _prepared(own=False)[0] if sign.parts[0].encode() in squeezed)
    return frozenset(sign.rule for sign in signs if sign.pattern.search(squeezed))


def _merit(match: Match) -> tuple[int, ...]:
    """The better one sorts first. A block's end may have cut its passage short."""
    return match.certainty, match.log, match.line, match.minus_parts, -len(match.passage)


def _match(sign: _Sign, log: ScannedLog, lines: Sequence[Line], at: int, hit: bytes) -> Match:
    line, rank = lines[at], log_events.rank_of(lines[at].speaker)
    # Its own line comes first, so that a reading prefers it to its neighbours.
    passage = [*lines[at : at + 1 + _LINES_AFTER], *lines[max(at - _LINES_BEFORE, 0) : at]]
    words = b" ".join(near.text[:_CONTEXT] for near in passage).decode(errors="replace").split()
    return Match(
        sign.certainty,
        log.number,
        line.number,
        -len(sign.parts),
        sign.rule,
        log.name,
        _excerpt(line.text, hit),
        masking.masked(" ".join(words))[:_CONTEXT],
        UNKNOWN_RANK if rank is None else rank,
    )


def _plain(text: bytes) -> bytes:
    return _COLOUR.sub(b"", text) if b"\x1b" in text else text


def _streams(lines: Iterable[Line]) -> Iterable[tuple[list[Line], list[bytes]]]:
    """Each rank's lines, squeezed; and all lines, since a wrapped line's second half has no prefix."""
    streams: dict[bytes | None, tuple[list[Line], list[bytes]]] = {}
    for line in lines:
        squeezed = line.text.translate(None, b" \t").lower()
        for key in {None, line.speaker}:
            own, parts = streams.setdefault(key, ([], []))
            own.append(line)
            parts.append(squeezed)
    return streams.values()


def _excerpt(line: bytes, hit: bytes) -> str:
    """A wider part is masked first, since half of a secret could not be recognised."""
    at = max(0, line.lower().find(hit[:4]))
    around = line[max(0, at - _CONTEXT) : at + _CONTEXT].decode(errors="replace")
    text = masking.masked(around)
    start = max(0, text.lower().find(hit[:4].decode(errors="replace")) - _SHOWN // 4) if len(text) > _SHOWN else 0
    return text[start : start + _SHOWN].strip()


def explanation_of(text: str) -> Explanation:
    """For a job's last words, whose lines have no numbers worth giving."""
    scanner = Scanner()
    scanner.read("", [text.encode(errors="replace")])
    return scanner.explain()


def in_text(text: str) -> list[Finding]:
    return explanation_of(text).findings
