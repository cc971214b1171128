"""A run as its entry in the history has it. The fields are those of the JSON, so they never change."""

from typing import NamedTuple, Optional

from mpilaunch.model.enums import Word
from mpilaunch.model.finding import Finding
from mpilaunch.model.machine import Allocation
from mpilaunch.model.watch import Failure, HangRecord, RankMemory


class RunResult(Word):
    UNFINISHED = "unfinished"  # it is running, or mpilaunch was killed with it
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    HUNG = "hung"  # it was ended, or gave up, while it stood still
    TIMED_OUT = "timed-out"
    INTERRUPTED = "interrupted"
    REFUSED = "refused"
    ENDED = "ended"  # the kernel has not kept its status

    @property
    def is_fault(self) -> bool:
        return self in (RunResult.FAILED, RunResult.HUNG, RunResult.TIMED_OUT, RunResult.REFUSED)


class Code(NamedTuple):
    """The program that a command runs, without its launcher and its interpreter."""

    name: str = ""
    key: str = ""  # the same for all runs of one program
    arguments: tuple[str, ...] = ()
    path: str = ""
    checksum: str = ""  # of that file, and of the modules of its own that it is known to import
    commit: str = ""


class LoadedLibrary(NamedTuple):
    path: str
    bytes: int = 0


class Setup(NamedTuple):
    """What shapes a launch. An empty field was not seen, so it differs from nothing."""

    program: Code = Code()
    interpreter: str = ""
    python_version: str = ""
    packages: dict[str, str] = {}  # noqa: RUF012 (the version of each that the interpreter finds; never changed)
    loaded_packages: tuple[str, ...] = ()  # those of which the job had a file mapped, or that its own files import
    libraries: dict[str, LoadedLibrary] = {}  # noqa: RUF012 (never changed)
    launcher: str = ""
    modules: tuple[str, ...] = ()
    variables: dict[str, str] = {}  # noqa: RUF012 (as mpilaunch was given them; never changed)
    # Those that a script or a launcher has changed on the way to the program. None stands for one that it removed.
    program_variables: Optional[dict[str, Optional[str]]] = None
    settings: dict[str, str] = {}  # noqa: RUF012 (the profile's keys that are not at their defaults; never changed)
    kernel: str = ""
    gpu_driver: str = ""
    nodes: tuple[str, ...] = ()
    size: Optional[int] = None
    transports: tuple[str, ...] = ()
    mpilaunch: str = ""


class Log(NamedTuple):
    """The part of a file that a run has printed to."""

    path: str
    start: int = 0
    end: int = 0
    checksum: int = 0  # of the bytes before that end, which tells whether another run has overwritten them


class Origin(NamedTuple):
    """When and where a run was started."""

    started: float
    updated: float = 0  # when its entry was last written
    host: str = ""
    directory: str = ""
    scheduler: str = ""
    allocation: str = ""
    element: str = ""  # its name in a job array, such as 4711_3
    # These tell whether the process that keeps the entry is still there.
    boot: str = ""
    pid_namespace: str = ""
    pid: int = 0
    pid_start: int = 0
    logs: tuple[Log, ...] = ()
    cluster: str = ""  # several may share a HOME, and each counts its jobs from 1
    step: str = ""  # the scheduler's id for the launch, if mpilaunch was inside its tasks


class Blamed(NamedTuple):
    """A report's `first_failure` or `culprit`."""

    rank: int
    host: str = ""
    status: Optional[int] = None
    signal: Optional[int] = None
    where: Optional[str] = None
    cause: Optional[str] = None


class Run(NamedTuple):
    """The fields of an entry that mpilaunch reads again."""

    job: str
    run: Origin
    outcome: RunResult
    command: tuple[str, ...] = ()
    profile: str = ""
    position: str = ""
    status: Optional[int] = None
    signal: Optional[int] = None
    findings: tuple[Finding, ...] = ()
    standstill: Optional[Finding] = None  # where it stood when it was last looked at, whether or not that was told
    first_failure: Optional[Blamed] = None
    culprit: Optional[Blamed] = None
    setup: Setup = Setup()
    ranks: tuple[RankMemory, ...] = ()
    is_truncated: bool = False

    @property
    def name(self) -> str:
        """The id by which its user is likeliest to know it."""
        return self.run.element or self.run.allocation or self.job


class WatchSummary(NamedTuple):
    """What the watch has seen of a job so far."""

    findings: tuple[Finding, ...] = ()
    hang: Optional[HangRecord] = None  # if it stands still now
    stood_until: Optional[float] = None  # when it was last seen to stand still, by the wall clock
    failures: tuple[Failure, ...] = ()
    ranks: tuple[RankMemory, ...] = ()
    size: Optional[int] = None
    hosts: tuple[str, ...] = ()  # the other nodes to which its launcher has logged in
    main_pid: int = 0  # of this node's lowest rank, or else of its largest program
    has_ranks: bool = False
    allocation: Allocation = Allocation()  # the one that its launcher has made for itself
    allocated_hosts: tuple[str, ...] = ()  # of that allocation, as ranges
