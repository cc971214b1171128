"""A program's own last error in a log, whatever the program: a line that says that it is one, in the usual words."""

from __future__ import annotations

import re
from typing import NamedTuple

from mpilaunch import masking

# Such as "ERROR: Lost atoms", "*** FATAL ERROR", "--> FOAM FATAL ERROR:", "app: error: no input" or "Error in routine".
_ERROR = re.compile(
    r"[\s*#!>=\[-]*(?:[\w./-]+:? ){0,2}?(?:FATAL|ERROR|CRITICAL|PANIC|ABORT(?:ING)?)\b"
    r"|[\s*#!>=\[-]*(?:(?:[\w./-]+: )?(?:[Ff]atal(?: [Ee]rror)?|[Ee]rror|panic)[:!\]]|(?:Fatal e|E)rror in )"
    r"|forrtl: severe"
)
# What launchers and libraries say is the catalogue's to know, and mostly follows from the program's end.
_NOT_THE_PROGRAMS = re.compile(
    r"^\W*(?:srun|slurm\w*|sbatch|salloc|mpi\w*|prte\w*|orte\w*|proxy|torchrun)\b|torch\.distributed|\bMPI_|\bPMIX\b"
    r"|\b(?:UCX|NCCL|ORTE|PRTE|OPAL)\b|^ERROR (?:conda\.cli|STOP)|/gloo/"
)
# After its heading, a message of several lines has nothing more, or only a place in the source.
_HEADING = re.compile(r"(?:[:)]|-----|ERROR)$")
_WORDS = re.compile(r"[A-Za-z]{2}")
_SHOWN = 200


class Said(NamedTuple):
    line: int
    text: str
    rank: int | None


class LastError:
    def __init__(self) -> None:
        self.said: Said | None = None
        self._speaker: bytes | None = None
        self._last_line = 0  # of that message
        self._is_heading = False

    def read(self, number: int, speaker: bytes | None, rank: int | None, words: str) -> None:
        """Lines of errors in a row are one message, of which the first with any news is kept."""
        is_error = bool(_ERROR.match(words)) and not _NOT_THE_PROGRAMS.search(words)
        is_continued = self.said and speaker == self._speaker and number <= self._last_line + 1
        if self.said and is_continued and self._is_heading:
            self._last_line = number
            if _WORDS.search(words):
                heading = "" if is_error else self.said.text
                self.said, self._is_heading = self.said._replace(text=_shown(f"{heading} {words}")), False
        elif is_error:
            if not is_continued:
                self.said, self._speaker = Said(number, _shown(words), rank), speaker
                self._is_heading = bool(_HEADING.search(words)) and not re.search(r"\w: +\w+ \w+ ", words)
            self._last_line = number


def _shown(words: str) -> str:
    return masking.masked(" ".join(words.split()))[:_SHOWN]
