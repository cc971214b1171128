"""What the caller asks of a launch."""

from typing import NamedTuple, Optional

from mpilaunch.model.enums import Position, Verbosity
from mpilaunch.model.profile import Profile
from mpilaunch.model.rank import Rendezvous


class Delegated(NamedTuple):
    """The options with which a job's first node has the wrappers of its ranks judge it, in its place."""

    expect: Optional[int] = None
    strict: bool = False
    stall_timeout: Optional[float] = None
    report: str = ""


class Request(NamedTuple):
    argv: list[str]
    environ: dict[str, str]
    profile: Profile
    expect: Optional[int] = None
    strict: bool = False
    exec: bool = False
    timeout: Optional[float] = None
    stall_timeout: Optional[float] = None
    fail_on_leak: bool = False
    report: str = ""
    verbosity: Verbosity = Verbosity.NORMAL
    dry_run: bool = False
    role: Optional[Position] = None  # given where the job's first node or a scheduler started this launch
    job: str = ""  # the id that they gave the job
    is_delegated: bool = False
    is_supervised: bool = False  # this is a rank, and the mpilaunch in front of its launcher is on this node
    rendezvous: Optional[Rendezvous] = None  # as the job's first node has found it
    ends_on_failure: bool = False  # the watch is to end the launch as soon as a rank has exited with an error

    def delegated(self) -> Delegated:
        """A report that goes to one of our own descriptors cannot be reached from another node."""
        report = "" if self.report.startswith("/dev/") else self.report
        return Delegated(self.expect, self.strict, self.stall_timeout, report)

    @property
    def has_limit(self) -> bool:
        return bool(self.timeout or self.stall_timeout)

    @property
    def needs_parent(self) -> bool:
        return self.has_limit or self.fail_on_leak or bool(self.report)
