"""A log's lines, without the timestamps and rank prefixes that launchers put before them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

_TIME = rb"\[?(?:\d{4}-\d\d-\d\d[T ]|[A-Z][a-z]{2} +\d+ )?\d\d:\d\d:\d\d[.,\d]*(?:Z|[+-]\d\d:?\d\d)?\]?"
_RANK = rb"\d+:(?= |$)|\[[\w@:,.-]*\d\](?:<std\w+>)?:?|[\w.-]+ +\||\(\w+ pid=\d+\)"
_PREFIX = re.compile(rb"(?:\s*(?:%s|(?P<rank>%s)))*" % (_TIME, _RANK))
# What a rank wrote may begin in the middle of a line, after another's progress bar.
_LATE_PREFIX = re.compile(rb"\[(?:rank|default)\d+\]:|\[[\w@.-]+,\d+\]<std\w+>:")
_NUMBER = re.compile(rb"(\d+):|\[(?:rank|default)?(\d+)\]:?|\[[\w@.-]+,(\d+)\].*")


class Line(NamedTuple):
    number: int
    speaker: bytes | None  # the prefix that tells one rank's lines from another's
    text: bytes
    whole: bytes


def split(text: bytes, first_number: int) -> Iterator[Line]:
    """A carriage return ends a progress bar, and does not count as a line."""
    for number, line in enumerate(text.split(b"\n"), first_number):
        for part in line.rstrip(b"\r").split(b"\r"):
            prefix = _PREFIX.match(part)
            assert prefix
            late = _LATE_PREFIX.search(part, prefix.end()) if b"]" in part else None
            if late:
                yield Line(number, prefix["rank"], part[prefix.end() : late.start()], part)
                yield Line(number, late[0], part[late.end() :], part[late.start() :])
            else:
                yield Line(number, prefix["rank"], part[prefix.end() :], part)


def rank_of(speaker: bytes | None) -> int | None:
    """Some prefixes hold a pid or a host instead."""
    found = _NUMBER.fullmatch(speaker or b"")
    digits = b"".join(filter(None, found.groups())) if found else b""
    return int(digits) if 0 < len(digits) < 8 else None
