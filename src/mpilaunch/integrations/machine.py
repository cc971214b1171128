"""What an integration may ask of the machine. Nothing here raises: what cannot be read is empty."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Protocol


class Machine(Protocol):
    environ: Mapping[str, str]  # the one that the job's command will get
    hostname: str
    architecture: str

    @property
    def home(self) -> str: ...

    def which(self, word: str) -> str:
        """The file that a shell would run."""

    def text(self, path: str) -> str:
        """The contents of a regular file."""

    def exists(self, path: str) -> bool: ...

    def is_file(self, path: str) -> bool: ...

    def is_readable(self, path: str) -> bool: ...

    def real_path(self, path: str) -> str: ...

    def entries(self, directory: str) -> list[str]:
        """The names in it, sorted."""

    def output(self, argv: Sequence[str], depends_on: Sequence[str] | None) -> str:
        """What a helper program prints. The answer is kept until one of those files changes; with None, not at all."""

    def free_port(self, port: int = 0) -> int | None:
        """That port, or with 0 any, if a server could listen on it."""

    def listener(self, port: int) -> str:
        """The process that listens on a port."""


def is_this_host(name: str, hostname: str) -> bool:
    """The name may end in a number of slots, as in `localhost:4`."""
    return name.partition(":")[0] in ("localhost", "127.0.0.1", hostname, hostname.partition(".")[0])
