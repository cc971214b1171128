"""The history's directory. It is usually on NFS, and shared by jobs on many nodes.

Each file has one writer, which renames a complete copy into place. Only files with the history's own names are ever
removed. Whatever is wrong with the directory raises OSError.
"""

from __future__ import annotations

import errno
import json
import os
import stat
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mpilaunch.history import retention
from mpilaunch.history.retention import Name
from mpilaunch.model import codec
from mpilaunch.model.history import Code, Run
from mpilaunch.model.request import Profile
from mpilaunch.plan import places
from mpilaunch.system import deadline, mounts

ENTRY_BYTES = 2**17
_PARTIAL = ".part"
_PARTIAL_SECONDS = 600  # after this long, its writer was killed
# To make an entry fit: the most items of a list or a table, and the most characters of a text.
_CUTS = ((1024, 4096), (256, 1024), (64, 512), (32, 128), (4, 64))
_TABLES = ("packages", "libraries", "variables", "program_variables", "settings")


class Entry(NamedTuple):
    run: Run  # without the tables of its setup, which would take most of a listing's time
    fields: dict[str, Any]  # all that its file has

    @property
    def whole(self) -> Run:
        return codec.decode(Run, self.fields)


class Store:
    def __init__(self, profile: Profile, environ: Mapping[str, str]) -> None:
        """Its directory is empty if the variables name none."""
        chosen = profile["history.dir"]
        candidates = [chosen] if chosen else ["$XDG_STATE_HOME/mpilaunch", "~/.local/state/mpilaunch"]
        self.directory = next(filter(None, (places.expand(candidate, environ) for candidate in candidates)), "")
        self._home, self._keep = os.path.normpath(environ.get("HOME") or "."), profile["history.keep"]

    def _reach(self) -> None:
        if not mounts.answers(self.directory):
            raise TimeoutError(errno.ETIMEDOUT, "its file system does not answer", self.directory)

    def _make(self) -> None:
        """Make no HOME that is missing, and nothing in another user's, which `sudo` may have left in place."""
        directory, missing = os.path.normpath(self.directory), []
        if directory.startswith(self._home + "/") and os.stat(self._home).st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it is another user's", self._home)
        while not os.path.lexists(directory):
            missing.append(directory)
            directory = os.path.dirname(directory)
        found = os.stat(directory)
        is_everyones = missing and found.st_mode & stat.S_ISVTX
        if found.st_uid != os.geteuid() and not is_everyones:
            raise PermissionError(errno.EACCES, "it is another user's", directory)
        for path in reversed(missing):
            with suppress(FileExistsError):  # another job has made it meanwhile
                os.mkdir(path, 0o700)
        if missing and os.lstat(missing[-1]).st_uid != os.geteuid():
            raise PermissionError(errno.EACCES, "it is another user's", missing[-1])

    def write(self, name: Name, fields: dict[str, Any]) -> None:
        self._reach()
        self._make()
        path = f"{self.directory}/{name}"
        try:
            with open(path + _PARTIAL, "x", opener=_open_private) as file:
                file.write(_fitted(fields))
            os.rename(path + _PARTIAL, path)
        except OSError:
            with suppress(OSError):
                os.unlink(path + _PARTIAL)
            raise
        self._prune(name)

    def _prune(self, own: Name) -> None:
        listed = os.listdir(self.directory)
        doomed = list(map(str, retention.surplus(filter(None, map(retention.parse, listed)), own, self._keep)))
        partial = [name for name in listed if name.endswith(_PARTIAL) and retention.parse(name.removesuffix(_PARTIAL))]
        for name in (*doomed, *partial):
            deadline.renew()
            path = f"{self.directory}/{name}"
            with suppress(FileNotFoundError):  # other jobs prune too
                if not name.endswith(_PARTIAL) or os.lstat(path).st_mtime < time.time() - _PARTIAL_SECONDS:
                    os.unlink(path)

    def names(self) -> list[Name]:
        """The newest first."""
        self._reach()
        try:
            return retention.current(filter(None, map(retention.parse, os.listdir(self.directory))))
        except FileNotFoundError:
            return []

    def read(self, names: Iterable[Name]) -> Iterator[Entry]:
        """A file that has gone, is damaged or is another user's is passed over."""
        for name in names:
            deadline.renew()
            with (
                suppress(AttributeError, KeyError, OSError, RecursionError, TypeError, ValueError),
                open(f"{self.directory}/{name}", "rb", opener=_open_private) as file,
            ):
                if os.geteuid() in (0, os.fstat(file.fileno()).st_uid):
                    fields = json.loads(file.read(2 * ENTRY_BYTES))
                    brief = {name: part for name, part in fields["setup"].items() if name not in _TABLES}
                    run = codec.decode(Run, fields | {"setup": brief})
                    if codec.fits(Run, run):
                        yield Entry(run, fields)

    def successes(self, program: Code, before: float) -> list[Run]:
        """The newest first. A program without a name came on standard input, and may have been any."""
        if not program.name:
            return []
        names = [name for name in self.names() if (name.program, name.state) == (program.key, retention.SUCCEEDED)]
        return [entry.whole for entry in self.read(names) if entry.run.run.started < before]


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


def _fitted(fields: dict[str, Any]) -> str:
    text = json.dumps(fields, separators=(",", ":"))
    for items, characters in _CUTS:
        if len(text) >= ENTRY_BYTES:
            text = json.dumps(_cut(fields, items, characters) | {"is_truncated": True}, separators=(",", ":"))
    return text + "\n"


def _cut(value: Any, items: int, characters: int, name: str = "") -> Any:
    if isinstance(value, dict):
        pairs = list(value.items())[: items if name in _TABLES else None]
        return {key[:characters]: _cut(part, items, characters, key) for key, part in pairs}
    if isinstance(value, (list, tuple)):
        return [_cut(part, items, characters) for part in value[:items]]
    return value[:characters] if isinstance(value, str) else value
