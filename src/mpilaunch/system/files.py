"""Finding the file behind a command word, and reading a script's text without running it."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mpilaunch.system import linux

# Files that the job's own Python runs.
INJECTED = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "injected")
_SCRIPT_BYTES = 2**18
_SCRIPT_ENDINGS = (".sh", ".bash", ".csh", ".py", ".slurm", ".sbatch")


def which(word: str, environ: Mapping[str, str]) -> str:
    """The file that a shell would try to run: an executable if there is one, else any of that name."""
    if "/" in word:
        return word if os.path.lexists(word) else ""
    fallback = ""
    for directory in environ.get("PATH", os.defpath).split(":") if word else ():
        path = os.path.join(directory or ".", word)
        if os.path.isfile(path):
            if os.access(path, os.X_OK):
                return path
            fallback = fallback or path
    return fallback


def head(path: str, limit: int) -> bytes:
    """The start of a regular file. Reading `/dev/stdin` or `<(...)` would take the job's input."""
    try:
        regular = stat.S_ISREG(os.stat(path).st_mode) and not path.startswith(("/dev/std", "/dev/fd/", "/proc/"))
    except (OSError, ValueError):
        return b""
    return linux.read(path, limit) if regular else b""


def shebang(path: str) -> list[str]:
    line = head(path, 256).partition(b"\n")[0]
    return [os.fsdecode(word) for word in line[2:].split(b" ") if word] if line.startswith(b"#!") else []


def not_roots(path: str) -> str:
    """The first part of path, as written or as resolved, that someone other than root can change."""
    for part in (os.path.abspath(path), os.path.realpath(path)):
        while part != "/":
            with suppress(FileNotFoundError):
                found = os.stat(part)
                is_open = found.st_mode & (0o022 if found.st_gid else 0o002)
                # In a sticky directory others can add entries, but not replace root's.
                if found.st_uid or (is_open and not (found.st_mode & stat.S_ISVTX and part != path)):
                    return part
            part = os.path.dirname(part)
    return ""


def visible_text(argv: Sequence[str], programs: Sequence[Sequence[str]], environ: Mapping[str, str]) -> str:
    """The command line and the scripts that it names: the only hints of what the job will do later."""
    parts = [" ".join(argv)]
    for words in filter(None, programs):
        path = which(words[0], environ)
        scripts = [path] if shebang(path) else []
        scripts += [word for word in words[1:4] if word.endswith(_SCRIPT_ENDINGS) or shebang(word)][:1]
        lines = (line for script in scripts for line in os.fsdecode(head(script, _SCRIPT_BYTES)).split("\n"))
        parts += [line for line in lines if not line.lstrip().startswith("#")]
    return "\n".join(parts)
