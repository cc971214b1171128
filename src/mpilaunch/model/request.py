"""What the caller asks of a launch, with the resolved profile."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Optional

from mpilaunch.model.enums import Position, Verbosity
from mpilaunch.model.finding import Finding
from mpilaunch.model.rank import Rendezvous

DEFAULT_ORIGIN = "default"


class Setting(NamedTuple):
    value: Any
    origin: str


class Profile:
    def __init__(
        self, name: str, settings: dict[str, Setting], findings: tuple[Finding, ...] = (), *, is_named: bool = True
    ) -> None:
        """The findings are about files that were passed over in choosing it."""
        self.name = name
        self.settings = settings
        self.findings = findings
        self.is_named = is_named  # by the user, and not chosen by `match` or as the default

    def __getitem__(self, key: str) -> Any:
        return self.settings[key].value

    def origin(self, key: str) -> str:
        return f"{key}, {self.settings[key].origin}"

    def table(self, key: str) -> dict[str, Any]:
        """The entries of a key such as `mca`, whose names the user chooses."""
        start = key + "."
        return {
            name.removeprefix(start): setting.value for name, setting in self.settings.items() if name.startswith(start)
        }

    def changed(self, values: Mapping[str, object], origin: str) -> "Profile":
        changes = {key: Setting(value, origin) for key, value in values.items()}
        return Profile(self.name, self.settings | changes, self.findings, is_named=self.is_named)


class Delegated(NamedTuple):
    """The options with which a job's first node has the agents of its ranks judge it, in its place."""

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
