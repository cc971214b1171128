"""A plan while it is being made, and the parts that it consists of."""

from __future__ import annotations

from typing import NamedTuple

from mpilaunch.model.finding import Finding
from mpilaunch.system.host import Host


class Change(NamedTuple):
    name: str
    value: str | None  # None removes the variable
    previous: str | None
    reason: str
    origin: str
    local: bool  # true only on this node or for this job, so that another job must undo it


class Directory(NamedTuple):
    kind: str  # one of record.DIRECTORY_KINDS, or "lasting" for one that is made but never removed
    path: str
    reason: str
    origin: str
    target: str = ""  # of a link


class Limit(NamedTuple):
    name: str
    value: int
    previous: int
    reason: str
    origin: str


class Plan:
    def __init__(self, environ: dict[str, str]) -> None:
        self._original = environ
        self.environ = dict(environ)
        self.argv: list[str] = []
        self.changes: dict[str, Change] = {}
        self.directories: list[Directory] = []
        self.limits: list[Limit] = []
        self.findings: list[Finding] = []
        self.home = ""  # where the record goes

    def set(self, name: str, value: str | None, reason: str, origin: str, *, local: bool = False) -> None:
        if self.environ.get(name) == value:
            return
        if value is None:
            del self.environ[name]
        else:
            self.environ[name] = value
        self.changes.pop(name, None)
        if value != self._original.get(name):
            self.changes[name] = Change(name, value, self._original.get(name), reason, origin, local)

    def default(self, name: str, value: str, reason: str, origin: str, *, local: bool = False) -> None:
        if name not in self.environ:
            self.set(name, value, reason, origin, local=local)

    def soft_limits(self, here: Host) -> dict[str, int]:
        return {name: soft for name, (soft, _) in here.limits.items()} | {each.name: each.value for each in self.limits}
