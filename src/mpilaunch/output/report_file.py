"""Where --report writes. It is checked before the job, so that a week's run does not end without its report."""

from __future__ import annotations

import fcntl
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from mpilaunch.system import files

_DESCRIPTOR = r"(?:/dev|/proc/self)/fd/([0-9]{1,9})"


def choose(text: str, argv: Iterable[str]) -> str:
    """An absolute path, or /dev/fd/N for an inherited stream: opening that again would empty the job's log."""
    if text == "-":
        raise ValueError("name a file; /dev/stdout puts the report after the job's output")
    path = os.path.abspath(text)
    named = re.fullmatch(_DESCRIPTOR, path)
    for fd in [int(named[1])] if named else [1, 2]:
        with suppress(OSError):
            if _is(path, os.fstat(fd)) and fcntl.fcntl(fd, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR):
                return f"/dev/fd/{fd}"
    writable = os.access(path if os.path.exists(path) else f"{os.path.dirname(path)}/.", os.W_OK)
    if named or os.path.isdir(path) or not writable:
        raise ValueError(f"cannot write {path}; name a file in a directory that exists and is writable")
    # "mpilaunch --report ./app" would overwrite the program, so refuse programs and inputs.
    start = files.head(path, 4)
    if start.startswith((b"#!", b"\x7fELF")) or (start and any(_is(word, os.stat(path)) for word in argv)):
        raise ValueError(f"{path} is a program or the command's input; name another file: --report report.json")
    return path


def descriptor(chosen: str) -> int | None:
    named = re.fullmatch(_DESCRIPTOR, chosen)
    return int(named[1]) if named else None


def _is(path: str, status: os.stat_result) -> bool:
    with suppress(OSError):
        return os.path.samestat(os.stat(path), status)
    return False
