"""Results on stdout: lines and tables for people, JSON for programs."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterable, Sequence

from mpilaunch.text import printable


def lines(text: Iterable[str]) -> None:
    if sys.stdout:
        output = "".join(printable(line) + "\n" for line in text)
        sys.stdout.buffer.write(output.encode(sys.stdout.encoding, "backslashreplace"))


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    cells = [list(header), *([printable(cell) for cell in row] for row in rows)]
    widths = [max(len(row[column]) for row in cells) for column in range(len(header))]
    lines("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in cells)


def document(**fields: object) -> None:
    print(json.dumps({"version": 1, "findings": [], **fields}, indent=2))
