"""What the caller asks of a launch."""

from __future__ import annotations

from typing import NamedTuple

from mpilaunch.model.profile import Profile

QUIET, NORMAL, VERBOSE = 0, 1, 2


class Request(NamedTuple):
    argv: list[str]
    environ: dict[str, str]
    profile: Profile
    expect: int | None = None
    strict: bool = False
    exec: bool = False
    timeout: float | None = None
    stall_timeout: float | None = None
    fail_on_leak: bool = False
    report: str = ""
    verbosity: int = NORMAL
    role: str = ""  # if the first node started this launch

    @property
    def has_limit(self) -> bool:
        return bool(self.timeout or self.stall_timeout)

    @property
    def needs_parent(self) -> bool:
        return self.has_limit or self.fail_on_leak or bool(self.report)
