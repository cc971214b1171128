"""What a launch will change, and why."""

from typing import NamedTuple, Optional

from mpilaunch.model.enums import DirectoryKind
from mpilaunch.model.finding import Finding
from mpilaunch.model.machine import Host


class Change(NamedTuple):
    name: str
    value: Optional[str]  # None removes the variable
    previous: Optional[str]
    reason: str
    origin: str
    local: bool  # it holds only on this node or for this job, so another job must undo it


class Directory(NamedTuple):
    kind: DirectoryKind
    path: str
    reason: str
    origin: str
    target: str = ""  # of a link
    stays_if_used: bool = False  # a private TMPDIR that the user has not asked for may hold results


class Limit(NamedTuple):
    name: str
    value: int
    previous: int
    reason: str
    origin: str


class Plan(NamedTuple):
    argv: tuple[str, ...]
    environ: dict[str, str]  # with the changes made
    changes: tuple[Change, ...] = ()
    directories: tuple[Directory, ...] = ()
    limits: tuple[Limit, ...] = ()
    findings: tuple[Finding, ...] = ()
    state_dir: str = ""  # where the record goes

    def soft_limits(self, host: Host) -> dict[str, int]:
        return {name: soft for name, (soft, _) in host.limits.items()} | {
            limit.name: limit.value for limit in self.limits
        }


class Draft:
    """A plan while the policies are adding to it."""

    def __init__(self, argv: tuple[str, ...], environ: dict[str, str]) -> None:
        self._original = environ
        self.argv = list(argv)
        self.environ = dict(environ)
        self.changes: dict[str, Change] = {}
        self.directories: list[Directory] = []
        self.limits: list[Limit] = []
        self.findings: list[Finding] = []
        self.left_alone: frozenset[str] = frozenset()  # plan/own_defaults.py says which variables these are

    def set(self, name: str, value: Optional[str], reason: str, origin: str, *, local: bool = False) -> None:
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
        """A value that is only for this node or this job is mpilaunch's own idea, and gives way to a script's."""
        if name not in self.environ and not (local and name in self.left_alone):
            self.set(name, value, reason, origin, local=local)

    def must_stay_unset(self, name: str) -> bool:
        return name in self.left_alone and not self.environ.get(name)

    def finish(self, state_dir: str = "") -> Plan:
        return Plan(
            argv=tuple(self.argv),
            environ=self.environ,
            changes=tuple(self.changes.values()),
            directories=tuple(self.directories),
            limits=tuple(self.limits),
            findings=tuple(self.findings),
            state_dir=state_dir,
        )
