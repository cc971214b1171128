"""Results on stdout: lines and tables for people, JSON for programs."""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Mapping, Sequence

from mpilaunch import masking
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding
from mpilaunch.text import printable

_COLOURS = {Severity.ERROR: "1;31", Severity.WARNING: "33", Severity.INFO: "36"}


def lines(text: Iterable[str]) -> None:
    if sys.stdout:
        output = "".join(printable(masking.masked(line)) + "\n" for line in text)
        sys.stdout.buffer.write(output.encode(sys.stdout.encoding, "backslashreplace"))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [list(header), *([printable(masking.masked(cell)) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    lines("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)


def document(**fields: object) -> None:
    unmasked_document(**masking.masked_document(fields))


def unmasked_document(**fields: object) -> None:
    """Only for values that a program has asked for in order to use them."""
    print(json.dumps({"version": 1, "findings": [], **fields}, indent=2))


def findings(found: Iterable[Finding], environ: Mapping[str, str]) -> None:
    coloured = os.isatty(1) and not environ.get("NO_COLOR") and environ.get("TERM") != "dumb"
    for finding in found:
        first, *rest = finding.lines()
        if coloured:
            sys.stdout.buffer.write(f"\x1b[{_COLOURS[finding.severity]}m{finding.severity}\x1b[0m".encode())
            first = first.removeprefix(finding.severity)
        lines([first, *rest])


def progress(text: str) -> None:
    """One line on a terminal, which the next replaces."""
    if os.isatty(2) and os.environ.get("TERM") != "dumb":
        os.write(2, f"\r{printable(masking.masked(text))[:78]:78}\r".encode(errors="replace"))
