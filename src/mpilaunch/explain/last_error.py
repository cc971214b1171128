"""A program's own last error in a log, whatever the program: a line that says that it is one, in the usual words."""

from __future__ import annotations

import re
from typing import NamedTuple

from mpilaunch import masking

# Such as "ERROR: Lost atoms", "*** FATAL ERROR", "--> FOAM FATAL ERROR:", "app: error: no input" or "Error in routine".
_ERROR = re.compile(
    r"[\s*#!>=\[-]*(?:[\w./][\w./-]*:? (?:- )?){0,2}?(?:FATAL|ERROR|CRITICAL|PANIC|ABORT(?:ING)?)\b"
    r"|[\s*#!>=\[-]*(?:(?:[\w./][\w./-]*: )?(?:[Ff]atal(?: [Ee]rror)?|[Ee]rror|panic)[:!\]]|(?:Fatal e|E)rror in )"
    r"|forrtl: severe|\s*[\w.]*[a-z]Error: "  # an exception, whose traceback may have gone elsewhere
)
# A numerical program's results, such as "L2 ERROR = 1e-5" and "Error: 0.02", and what says that it does no harm.
_HARMLESS = re.compile(
    r"^(?:(?!(?i:error|fatal|abort|panic)).)*"
    r"(?:(?<!Key)Error(?: in [\w ]{1,40})?|\berror|\bERROR|\bCRITICAL \w+) *[:= ] *"
    r"(?:(?:[-+]?\d+\.\d+(?:[eE][-+]?\d+)?|\d[eE]-\d+)(?: ?[\w%/]{1,4})?|0|None)$"
    r"|\bNO ERROR|: ignored\.$"
)
# What launchers and libraries say is the catalogue's to know, and mostly follows from the program's end.
_NOT_THE_PROGRAMS = re.compile(
    r"^\W*(?:srun|slurm\w*|sbatch|salloc|mpi\w*|prte\w*|orte\w*|proxy|torchrun)\b|torch\.distributed|MPI_|\bPMIX\b"
    r"|\b(?:UCX|NCCL|ORTE|PRTE|OPAL)\b|^ERROR (?:conda\.cli|STOP)|/gloo/"
)
# After its heading, a message of several lines has nothing more, or only a place in the source.
_HEADING = re.compile(r"(?:[:)]|-----|ERROR)$")
# MPI lists the calls through which an error has come up, and only the last of them with a text tells what it is.
_ERROR_STACK = re.compile(r"(Fatal error in \w+: ).*error stack:$")
_STACK_ENTRY = re.compile(r"\s*\(?\w+\)?\(\d*\)\.*: *(.*)")
_WORDS = re.compile(r"[A-Za-z]{2}")
_HAS_NEWS = re.compile(r"\w: +\w+ \w+ ")
_SHOWN = 200


class Said(NamedTuple):
    line: int
    last_line: int
    text: str
    rank: int | None


class LastError:
    def __init__(self) -> None:
        self.said: Said | None = None
        self._speaker: bytes | None = None
        self._is_heading = False
        self._stack_of = ""  # how its first line begins, while an error stack is being read

    def read(self, number: int, speaker: bytes | None, rank: int | None, words: str) -> None:
        """Lines of errors in a row are one message, of which the first with any news is kept."""
        stack = _ERROR_STACK.search(words)
        is_error = bool(stack) or _is_own_error(words)
        said = self.said if self.said and speaker == self._speaker and number <= self.said.last_line + 1 else None
        if said and self._stack_of and (entry := _STACK_ENTRY.match(words)):
            text = _shown(self._stack_of + entry[1]) if entry[1] else said.text
            self.said = said._replace(last_line=number, text=text)
        elif said and self._is_heading:
            self._is_heading = not _WORDS.search(words)
            text = said.text if self._is_heading else _shown(f"{'' if is_error else said.text} {words}")
            self.said = said._replace(last_line=number, text=text)
        elif said and is_error and not stack:
            self.said = said._replace(last_line=number)
        elif is_error:
            self.said, self._speaker = Said(number, number, _shown(words), rank), speaker
            self._stack_of = stack[1] if stack else ""
            self._is_heading = not stack and bool(_HEADING.search(words)) and not _HAS_NEWS.search(words)


def _is_own_error(words: str) -> bool:
    return bool(_ERROR.match(words)) and not (_NOT_THE_PROGRAMS.search(words) or _HARMLESS.search(words[:_SHOWN]))


def _shown(words: str) -> str:
    return masking.masked(" ".join(words.split()))[:_SHOWN]
