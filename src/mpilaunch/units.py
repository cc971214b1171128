"""Sizes, durations and ranges of numbers as people write them."""

from __future__ import annotations

import re
from collections.abc import Iterable

_BYTES = {"": 1, "k": 2**10, "m": 2**20, "g": 2**30, "t": 2**40}
_SECONDS = (
    (0.001, ("ms",)),
    (1, ("", "s", "sec", "secs", "second", "seconds")),
    (60, ("m", "min", "mins", "minute", "minutes")),
    (3600, ("h", "hr", "hour", "hours")),
    (86400, ("d", "day", "days")),
)
_NUMBER = r"([0-9]{1,15}(?:\.[0-9]+)?|\.[0-9]+)"


def parse_size(text: str) -> int:
    """Bytes. K, M, G and T are powers of 1024 however they are spelled, as in df and Docker."""
    found = re.fullmatch(_NUMBER + r"\s*(?:([kmgt])i?)?b?", text.strip().lower())
    if not found:
        raise ValueError(f"'{text}' is not a size; write it like 64M or 1.5 GiB")
    return int(float(found[1]) * _BYTES[found[2] or ""])


def parse_duration(text: str) -> float:
    """Seconds. 1:30 is refused: Slurm reads it as minutes and seconds, people as hours and minutes."""
    plain = text.strip().lower()
    if ":" in plain and (clock := re.fullmatch(r"(?:([0-9]{1,9})-)?([0-9]{1,9}):([0-5][0-9]):([0-5][0-9])", plain)):
        plain = "{}d{}h{}m{}s".format(*clock.groups("0"))
    parts = re.findall(_NUMBER + r"\s*([a-z]+)", plain) or [(plain, "")]
    factors = {name: factor for factor, names in _SECONDS for name in names}
    whole = re.fullmatch(rf"{_NUMBER}|(?:{_NUMBER}\s*[a-z]+\s*)+", plain)
    if not whole or any(unit not in factors for _, unit in parts):
        raise ValueError(f"'{text}' is not a duration; write it like 90s, 10m, 1h30m, 7d or 1:30:00")
    return sum(float(number) * factors[unit] for number, unit in parts)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{size:.1f}".removesuffix(".0") + f" {unit}"
        size /= 1024
    return f"{size:.1f} TiB"


def format_duration(seconds: float) -> str:
    for factor, unit in ((86400, "d"), (3600, "h"), (60, "m")):
        if seconds >= factor:
            return f"{seconds / factor:.1f}".removesuffix(".0") + unit
    return f"{max(seconds, 0):.1f}".removesuffix(".0") + "s"


def parse_ranges(text: str) -> frozenset[int]:
    """A list such as the kernel's lists of CPUs: 0-3,8."""
    spans = (span.partition("-") for span in text.strip().split(",") if span)
    return frozenset(number for first, _, last in spans for number in range(int(first), int(last or first) + 1))


def format_ranges(numbers: Iterable[int]) -> str:
    members = set(numbers)
    firsts = sorted(number for number in members if number - 1 not in members)
    lasts = sorted(number for number in members if number + 1 not in members)
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in zip(firsts, lasts))
