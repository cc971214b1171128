"""What the caller asks of a launch."""

from typing import NamedTuple, Optional

from mpilaunch.model.enums import Position, Verbosity
from mpilaunch.model.profile import Profile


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

    @property
    def has_limit(self) -> bool:
        return bool(self.timeout or self.stall_timeout)

    @property
    def needs_parent(self) -> bool:
        return self.has_limit or self.fail_on_leak or bool(self.report)
