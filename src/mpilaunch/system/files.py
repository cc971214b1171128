"""Finding and reading files. A file on a mount that does not answer counts as missing."""

from __future__ import annotations

import os
import re
import stat
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress

from mpilaunch.system import linux, mounts

# Files that the job's own Python runs.
INJECTED = os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "injected")
_STREAM = re.compile(r"/dev/std|/dev/fd/|/proc/[^/]+/fd/")


def which(word: str, environ: Mapping[str, str], *, may_hang: bool = False) -> str:
    """The file that a shell would try to run: an executable if there is one, else any of that name.

    A directory that does not answer may hold the program, so the search ends there without a result.
    Only for starting the job is it right to wait for it, as a shell would.
    """
    if "/" in word:
        return word if (may_hang or mounts.answers(word)) and os.path.lexists(word) else ""
    if not word:
        return ""
    fallback = ""
    for directory in environ.get("PATH", os.defpath).split(":"):
        path = os.path.join(directory or ".", word)
        if not (may_hang or mounts.answers(path)):
            return ""
        if os.path.isfile(path):
            if os.access(path, os.X_OK):
                return path
            fallback = fallback or path
    return fallback


def exists(path: str) -> bool:
    return mounts.answers(path) and os.path.exists(path)


def is_file(path: str) -> bool:
    return mounts.answers(path) and os.path.isfile(path)


def real_path(path: str) -> str:
    return os.path.realpath(path) if mounts.answers(path) else path


def entries(directory: str) -> list[str]:
    try:
        return os.listdir(directory) if mounts.answers(directory) else []
    except OSError:
        return []


def head(path: str, limit: int) -> bytes:
    """The start of a regular file. Reading `/dev/stdin` or `<(...)` would take the job's input."""
    return linux.read(path, limit) if not _STREAM.match(path) and is_file(path) else b""


def shebang(path: str) -> list[str]:
    line = head(path, 256).partition(b"\n")[0]
    return [os.fsdecode(word) for word in line[2:].split(b" ") if word] if line.startswith(b"#!") else []


def _parts(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Path and the directories above it that exist, as written and then as resolved."""
    for part in (os.path.abspath(path), os.path.realpath(path)):
        while part != "/":
            with suppress(FileNotFoundError):
                yield part, os.stat(part)
            part = os.path.dirname(part)


def not_roots(path: str) -> str:
    """The first part of path that someone other than root can change."""
    for part, found in _parts(path):
        is_open = found.st_mode & (0o022 if found.st_gid else 0o002)
        # In a sticky directory others can add entries, but not replace root's.
        if found.st_uid or (is_open and not (found.st_mode & stat.S_ISVTX and part != path)):
            return part
    return ""


def closed_to_others(path: str) -> str:
    """The first part of path that not every user can read. A group or an ACL may let some in, but hardly all."""
    for part, found in _parts(path):
        if not found.st_mode & (stat.S_IXOTH if stat.S_ISDIR(found.st_mode) else stat.S_IROTH):
            return part
    return ""


def own_command() -> str:
    """The installed command, by the real path that other nodes are likeliest to share."""
    is_script = os.path.basename(sys.argv[0]) == "mpilaunch"
    path = os.path.realpath(sys.argv[0]) if is_script else os.path.join(sys.prefix, "bin", "mpilaunch")
    return path if os.access(path, os.X_OK) else ""


def own_python(code: str) -> list[str]:
    """The words that run code in our interpreter, with our packages, whatever the variables and the directory hold."""
    paths = [path for path in sys.path if os.path.isabs(path)]
    return [sys.executable, "-IB", "-c", f"import sys; sys.path[:] = {paths!a}; {code}"]
