"""Reading what the hook, injected/hook/sitecustomize.py, notes of a Python process's fatal exception.

A rank's notes are in a file in its memory. Holding that open keeps them after the rank has died.
"""

from __future__ import annotations

import ast
import os
import re
from contextlib import suppress
from typing import NamedTuple

from mpilaunch import masking
from mpilaunch.front import inheritance
from mpilaunch.model.enums import Word
from mpilaunch.model.watch import INSTALLED_FILES
from mpilaunch.system import processes

STATUS = 1  # with which Python exits after an exception
_NAME = "mpilaunch-notes"
PASSED_UP_FILE = "mpilaunch-exceptions"
_VARIABLES = "mpilaunch-variables"
_BYTES = 2**18
_LONGEST_CAUSE = 300
_NOTE = re.compile(rb"^note (.*)\n", re.MULTILINE)
_GROUP = re.compile(rb"^group (\d+) (none|unneeded|ignored|joined)\n", re.MULTILINE)
_SPAWNED = re.compile(r"ProcessRaisedException: -- Process (\d+) terminated")
_FROM_WORKER = re.compile(r"\w+: Caught \w+ in (?:DataLoader worker process|replica) \d+")
_TRACEBACK_LINE = re.compile(r'^  File "(.*)", line (\d+).*\n(?:  .*\n)*?(?=  File |\S)', re.MULTILINE)
_ERROR_STACK = "error stack:"
_STACK_ENTRY = re.compile(r"^\w+\(\d+\)\.*: +(\S.*)", re.MULTILINE)
_LIFELINE = re.compile(rb"lifeline (\d+) (\d+)\n")


class Group(Word):
    """What a process has made of torch.distributed."""

    NONE = "none"
    UNNEEDED = "unneeded"  # it had none, and has made neither an optimizer nor an Accelerator
    IGNORED = "ignored"  # it had a process group, but Accelerate took it for the only process
    JOINED = "joined"


class Note(NamedTuple):
    pid: int
    time: float
    text: str  # the exception and its causes, without secrets
    where: str

    @property
    def cause(self) -> str:
        """Its first line. Where that only announces an error stack, as MPI's does, the innermost error instead."""
        first, _, rest = self.text.partition("\n")
        if _ERROR_STACK in first and (errors := _STACK_ENTRY.findall(rest)):
            first = f"{first.partition(': ')[0]}: {errors[-1]}"
        return first[:_LONGEST_CAUSE]


def open_for(pid: int) -> int | None:
    return processes.open_memory_file(pid, _NAME)


def variables(pid: int) -> dict[str, str]:
    """A Python process's own copy of those that it was started with. Empty if it has none."""
    return inheritance.parse_environ(processes.read_memory_file(pid, _VARIABLES))


def open_lifeline(pid: int, notes: int) -> int | None:
    """A pipe that hangs up as the rank begins to die. The program may have closed it, and reused its number."""
    found = _LIFELINE.match(os.pread(notes, 64, 0))
    return processes.open_descriptor(pid, int(found[1]), f"pipe:[{int(found[2])}]") if found else None


def read(fd: int) -> Note | None:
    return next(iter(_parse(os.pread(fd, _BYTES, 0))), None)


def passed_up() -> list[Note]:
    """Return the notes that processes below this mpilaunch have left with it, the oldest first."""
    return _parse(_passed_up_lines())


def groups() -> dict[int, Group]:
    """Return it for each process below this mpilaunch that has exited with PyTorch loaded, by pid."""
    return {int(pid): Group(word.decode()) for pid, word in _GROUP.findall(_passed_up_lines())}


def _passed_up_lines() -> bytes:
    return processes.read_memory_file(os.getpid(), PASSED_UP_FILE)


def of_spawned(note: Note) -> tuple[int, Note] | None:
    """Return a child's index and exception, if the note is of torch.multiprocessing.spawn and has its traceback."""
    child = _SPAWNED.match(note.text)
    inner = _quoted(note) if child else None
    return (int(child[1]), inner) if child and inner else None


def _quoted(note: Note) -> Note | None:
    """Return the exception whose traceback its text quotes."""
    lines = list(_TRACEBACK_LINE.finditer(note.text.rpartition("Traceback (most recent call last)")[2]))
    if not lines:
        return None
    where = _programs_own([(line[1], int(line[2])) for line in reversed(lines)])
    return note._replace(text=lines[-1].string[lines[-1].end() :], where=where)


def _parse(data: bytes) -> list[Note]:
    found = []
    for line in _NOTE.findall(data):
        with suppress(AttributeError, SyntaxError, TypeError, ValueError):
            pid, time, chain, frames, variables, arguments = ast.literal_eval(line.decode())
            # The program may never have printed the exception, so it must not give away what is in it.
            text = masking.masked("\n".join(chain), variables, arguments)
            note = Note(int(pid), float(time), text, _programs_own(frames))
            # PyTorch raises a worker's exception again, and only the quoted traceback has its message and place.
            found.append((_FROM_WORKER.match(text) and _quoted(note)) or note)
    return found


def _programs_own(frames: list[tuple[str, int]]) -> str:
    """The innermost line that is not a library's."""
    own = [frame for frame in frames if not INSTALLED_FILES.search(frame[0])] or frames
    return f"{os.path.basename(own[0][0])}:{own[0][1]}" if own else ""
