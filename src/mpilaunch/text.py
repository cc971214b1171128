"""Words for people: escaping, suggestions, and mpilaunch's own lines on stderr."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress

from mpilaunch import masking

_DIGEST_PRIME = 0xC90FDAA2215D  # just 48 bits, with no pattern that similar texts could share


def printable(text: str) -> str:
    """Escape whatever could move a cursor or forge a line; names come from untrusted places."""
    return text if text.isprintable() else "".join(map(_escape, text))


def _escape(char: str) -> str:
    if "\udc80" <= char <= "\udcff":  # a byte that is not UTF-8
        return f"\\x{ord(char) - 0xDC00:02x}"
    return char if char.isprintable() else char.encode("unicode_escape").decode()


def shortened(text: str, limit: int = 300) -> str:
    """Without its middle, where a message quotes something very long. Half of a secret could not be recognised."""
    text = masking.masked(text)
    return text if len(text) <= limit else f"{text[: limit // 2]}...{text[-limit // 2 :]}"


def digest(text: str) -> str:
    """Twelve hex digits that stand for the text. They tell texts apart, but would not stop a forger.

    hashlib loads OpenSSL, which would be a tenth of an agent's memory for as long as its job runs.
    """
    number = int.from_bytes(os.fsencode(text), "big") << 64  # so that its last letters, too, change every digit
    return f"{number % _DIGEST_PRIME:012x}"


def plural(count: int, noun: str) -> str:
    """Such as "1 core" and "2 processes"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count} {noun}es" if noun.endswith("s") else f"{count} {noun}s"


def short_host(host: str) -> str:
    """Return a host's name without its domain. An address stays whole."""
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def first(words: Sequence[str]) -> str:
    """Empty if there is none."""
    return words[0] if words else ""


def last(words: Sequence[str]) -> str:
    """Empty if there is none."""
    return words[-1] if words else ""


def whole_number(text: str | None) -> int | None:
    """None for anything but plain digits, since the text comes from a command line or a variable."""
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 20 else None


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return "; did you mean ...?" if one of the known words is close, else nothing."""
    import difflib  # only a mistake pays for this import

    close = difflib.get_close_matches(word, list(known), n=1)
    return f"; did you mean '{close[0]}'?" if close else ""


def say(*lines: str) -> None:
    """Write to stderr in one piece. A closed or full stderr must never cost the job."""
    with suppress(OSError):
        os.write(2, for_stderr(lines))


def for_stderr(lines: Iterable[str]) -> bytes:
    text = "".join(f"mpilaunch: {printable(masking.masked(line))}\n" for line in lines)
    return text.encode(sys.getfilesystemencoding(), "backslashreplace")
