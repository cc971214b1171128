"""The files that a run has printed to, and finding its own part of them again."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import BinaryIO

from mpilaunch.model.history import Log, Run, RunResult
from mpilaunch.system import files

_CHECKED_BYTES = 2**10
_BLOCK = 2**17


def _checksum(file: BinaryIO, start: int, end: int) -> int:
    first = max(start, end - _CHECKED_BYTES)
    return zlib.crc32(os.pread(file.fileno(), max(end - first, 0), first))


def marked(path: str, start: int) -> Log | None:
    """Return the log as it is now, if it is a file that can be read."""
    with suppress(OSError):
        if files.is_file(path):
            with open(path, "rb") as file:
                end = os.fstat(file.fileno()).st_size
                return Log(path, start, end, _checksum(file, start, end))
    return None


def of(run: Run) -> Sequence[Log]:
    """Inside a rank the streams are pipes. A scheduler puts the job's id into the name of its log."""
    origin = run.run
    if origin.logs or not origin.allocation:
        return origin.logs
    ids = "|".join(map(re.escape, filter(None, (origin.allocation, origin.element))))
    pattern = rf"(?:.*\D)?(?:{ids})\.(?:out|err|log)|.*\.[oe](?:{ids})"
    paths = [f"{origin.directory}/{name}" for name in files.entries(origin.directory) if re.fullmatch(pattern, name)]
    found = filter(None, (marked(path, 0) for path in sorted(paths)))
    return [log for log in found if os.path.getmtime(log.path) >= origin.started]


def is_intact(log: Log, later: Sequence[Run]) -> bool:
    """Return whether the file still has what the run wrote."""
    if any(other.path == log.path and other.start < max(log.end, 1) for run in later for other in run.run.logs):
        return False
    with suppress(OSError):
        if files.is_file(log.path):
            with open(log.path, "rb") as file:
                return _checksum(file, log.start, log.end) == log.checksum
    return False


def blocks(log: Log, run: Run, later: Sequence[Run]) -> Iterator[bytes]:
    """Yield the run's part. Of what comes before it only the line ends are given, so that lines keep their numbers.

    A run that was killed has gone on printing after its entry was written.
    """
    starts = [other.start for newer in later for other in newer.run.logs if other.path == log.path]
    end = min(starts, default=2**62) if run.outcome is RunResult.UNFINISHED else log.end
    with open(log.path, "rb") as file:
        while block := file.read(max(min(_BLOCK, log.start - file.tell()), 0)):
            yield b"\n" * block.count(b"\n")
        while block := file.read(max(min(_BLOCK, end - file.tell()), 0)):
            yield block
