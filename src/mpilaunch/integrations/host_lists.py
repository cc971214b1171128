"""Lists of hosts with ranges, such as `gpu[001-128],login1`, and patterns with both ranges and wildcards.

In a pattern, brackets that hold numbers are a range. Those such as `[135]`, which the shell reads as single digits,
are both. A pattern is never expanded, since every rank may ask.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

MAX_HOSTS = 100_000
_PART = re.compile(r"(?:[^,\[\]]|\[[^\[\]]*\])+")
_NAME = re.compile(r"\w(?:[\w.-]|\[[0-9,-]+\])*", re.ASCII)
_RANGE = re.compile(r"\[([0-9]+)[^\]]*\]")
_RANGES = re.compile(r"\[([0-9]{1,18}(?:-[0-9]{1,18})?(?:,[0-9]{1,18}(?:-[0-9]{1,18})?)*)\]")
_DIGIT_CLASS = re.compile(r"(?:[0-9]-[0-9]|[0-9]+)")
_MAX_RANGES = 4  # each one multiplies the time that matching a name can take


def parts(text: str) -> list[str]:
    """Split at the commas outside brackets."""
    found = _PART.findall(text)
    if ",".join(found) != text.strip(","):
        raise ValueError(f"'{text}' is not a list of hosts; write it like n1,n2 or gpu[001-128]")
    return [part.strip() for part in found]


def expand(text: str) -> list[str]:
    """In the order given, which decides where rank 0 runs. Raises ValueError."""
    from ClusterShell.NodeSet import NodeSet, NodeSetException  # most launches do not pay for this import

    hosts: list[str] = []
    for part in parts(text):
        if not _NAME.fullmatch(part):
            raise ValueError(f"'{part}' is not a host's name; write the list like n1,n2 or gpu[001-128]")
        if len(hosts) + _size(part) > MAX_HOSTS:
            raise ValueError(f"a list may have at most {MAX_HOSTS} hosts")
        try:
            hosts += NodeSet(part)
        except NodeSetException:
            raise ValueError(f"'{part}' has a faulty range; write it like gpu[001-128]") from None
    return hosts


def _size(part: str) -> int:
    """At least as many as it has, counted without expanding it."""
    size = 1
    for ranges in re.findall(r"\[(.*?)\]", part):
        spans = re.findall(r"([0-9]+)-([0-9]+)", ranges)
        size *= 1 + ranges.count(",") + sum(abs(int(last) - int(first)) for first, last in spans)
    return size


def first(text: str) -> str:
    """Every rank asks this, so the list is not expanded."""
    part = _PART.search(text)
    return _RANGE.sub(r"\1", part[0]) if part else ""


def check_pattern(pattern: str) -> str:
    """Raises ValueError for a pattern that could match nothing that its writer meant."""
    if re.search(r"[\[\]]", re.sub(r"\[[^\[\]]+\]", "", pattern)):
        raise ValueError(f"'{pattern}' has a bracket too few or too many; write it like \"gpu[001-128]\", in quotes")
    if len(_RANGES.findall(pattern)) > _MAX_RANGES:
        raise ValueError(f"'{pattern}' has more than {_MAX_RANGES} ranges")
    for inside in re.findall(r"\[([0-9,-]+)\]", pattern):
        if _RANGES.fullmatch(f"[{inside}]"):
            is_sound = all(int(first) <= int(last) for first, last in _spans(inside))
        else:
            is_sound = bool(re.fullmatch(r"(?:[0-9]-[0-9]|[0-9])+|-", inside))
        if not is_sound:
            raise ValueError(f"'{pattern}' has a faulty range; write it like gpu[001-128] or gpu[1-4,7]")
    return pattern


def matches_pattern(pattern: str, name: str) -> bool:
    """The pattern may be a list, such as `n[1-4],login1`."""
    return any(_matches(part, name) for part in re.findall(r"(?:\[[^\]]*\]|[^,])+", pattern))


def _matches(pattern: str, name: str) -> bool:
    found = _RANGES.search(pattern)
    if not found:
        return fnmatchcase(name, pattern)
    head, tail = pattern[: found.start()], pattern[found.end() :]
    return any(
        _holds(found[1], name[start:end]) and fnmatchcase(name[:start], head) and _matches(tail, name[end:])
        for digits in re.finditer(r"[0-9]+", name)
        for start in range(digits.start(), digits.end())
        for end in range(start + 1, digits.end() + 1)
    )


def _spans(ranges: str) -> list[tuple[str, str]]:
    return [(span.partition("-")[0], span.rpartition("-")[2]) for span in ranges.split(",")]


def _holds(ranges: str, digits: str) -> bool:
    if _DIGIT_CLASS.fullmatch(ranges) and fnmatchcase(digits, f"[{ranges}]"):
        return True
    number = int(digits)
    # The first number's width says how many zeros the names have.
    return any(
        int(first) <= number <= int(last) and digits == f"{number:0{len(first)}}" for first, last in _spans(ranges)
    )


def fold(hosts: Iterable[str]) -> str:
    """Return them as a list with ranges, such as `n[1-511]`."""
    names = set(hosts)
    # To ClusterShell, other characters are patterns or names of groups.
    if len(names) == 1 or not all(re.fullmatch(r"[\w.-]+", name, re.ASCII) for name in names):
        return ",".join(sorted(names))
    from ClusterShell.NodeSet import NodeSet  # a job on one node does not pay for this import

    return str(NodeSet.fromlist(names))
