"""This machine, as integrations see it. The answers of helper programs are cached."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from mpilaunch.state.cache import Cache
from mpilaunch.system import commands, files, host, sockets

_FILE_BYTES = 2**22


class LocalMachine:
    """The real `integrations.machine.Machine`, which describes each method."""

    def __init__(self, environ: Mapping[str, str], cache: Cache | None = None, timeout: float = 20) -> None:
        self.environ = environ
        self.hostname = os.uname().nodename
        self.architecture = os.uname().machine
        self._cache = cache or Cache("")
        self._timeout = timeout

    @property
    def home(self) -> str:
        return host.home(self.environ)

    def which(self, word: str) -> str:
        return files.which(word, self.environ)

    def text(self, path: str) -> str:
        return os.fsdecode(files.head(path, _FILE_BYTES))

    def exists(self, path: str) -> bool:
        return files.exists(path)

    def is_file(self, path: str) -> bool:
        return files.is_file(path)

    def is_readable(self, path: str) -> bool:
        return os.access(path, os.R_OK)

    def real_path(self, path: str) -> str:
        return files.real_path(path)

    def entries(self, directory: str) -> list[str]:
        return sorted(files.entries(directory))

    def output(self, argv: Sequence[str], depends_on: Sequence[str] | None) -> str:
        if depends_on is None:
            return commands.output_of(argv, self.environ, self._timeout) or ""

        def ask() -> tuple[str, Iterable[str] | None]:
            answer = commands.output_of(argv, self.environ, self._timeout)
            return answer or "", depends_on if answer else None

        return str(self._cache.ask(["output", *argv, *depends_on], ask, self._timeout))

    def free_port(self, port: int = 0) -> int | None:
        from mpilaunch.system import network  # most launches use no socket, and do not pay for this import

        return network.free_port(port)

    def listener(self, port: int) -> str:
        return sockets.listener(port)
