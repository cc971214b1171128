"""What only `doctor` and `slurm status` look at."""

from typing import NamedTuple, Optional

from mpilaunch.model.finding import Finding


class Device(NamedTuple):
    kind: str  # gpu or nic
    name: str
    cpus: str
    numa: str


class Topology(NamedTuple):
    source: str
    packages: int
    numa_nodes: int
    cores: int
    threads: int
    binding: str
    devices: list[Device]
    hangs: bool = False  # hwloc did not finish
    culprit: str = ""  # the component without which it does


class Services(NamedTuple):
    has_gl_plugin: bool
    x_listeners: tuple[str, ...]
    exposed_daemons: dict[str, str]  # by scheduler, its daemon whose environment leaves hwloc's gl component on
    removes_ipc: bool
    skipped_epilogs: tuple[Finding, ...] = ()


class HookFailures(NamedTuple):
    times: int  # since the node started
    seconds_since_last: float


class HookState(NamedTuple):
    hook: str
    path: str
    line: str  # the one that configures it
    installed: bool
    configured: bool
    in_effect: Optional[bool]  # None if the controller did not answer
    fault: str  # why it cannot do its work
    skipped: tuple[str, ...]  # the faults of profile files that it works without
    log_only: bool
    chained: tuple[str, ...]
    is_outdated: bool
    failures: Optional[HookFailures]
    hazard: str  # why jobs at this site may fail if it is configured
    outlasted_limit: Optional[int]  # the scheduler's, if the script would wait that long for a Python that hangs


class Space(NamedTuple):
    """A directory for temporary files, as an ordinary user finds it."""

    path: str
    size: int  # 0 if it has no limit
    free: int
    wanted: int
    lacks_inodes: bool
    is_read_only: bool
    is_needed: bool  # jobs use it unless they are told of another


class Suspects(NamedTuple):
    """Nodes to which a failed trial across nodes has been narrowed down."""

    hosts: tuple[str, ...]
    failed_with: tuple[str, ...]  # the nodes of the smallest trial that failed
