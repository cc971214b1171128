"""Which rank of which job a process is."""

from typing import NamedTuple, Optional

from mpilaunch.model.enums import WireProtocol


class RankInfo(NamedTuple):
    rank: int
    size: Optional[int]
    local_rank: Optional[int]
    local_size: Optional[int]


class Rank(NamedTuple):
    launcher: str = ""  # its name in integrations.launchers; empty for a process that is no rank
    info: RankInfo = RankInfo(0, 1, 0, 1)
    protocols: tuple[WireProtocol, ...] = ()
    node_key: str = ""  # the same for all ranks of one job on one node
    job_key: str = ""  # the same on all nodes
    stale: str = ""  # the rule under which inherited rank variables are not this process's own
    evidence: str = ""
    is_disconnected: bool = False  # PMI_FD was inherited without the descriptor that it names


class Place(NamedTuple):
    """Of a rank that the program has started itself, or of a process that belongs to one."""

    launch: str
    rank: int
    size: Optional[int]  # None if there may be ranks that have not been found
    local_rank: int = 0
    task_launch: str = ""  # with the next, the launcher's rank below which it runs
    task_rank: int = 0
    is_settled: bool = False  # its group has met, so it will not change
    is_rank: bool = True


class Ancestor(NamedTuple):
    """A process above ours."""

    pid: int
    start: int
    name: str
    has_terminal: bool
    argv: tuple[str, ...] = ()  # read only for a launcher's own processes


class Rendezvous(NamedTuple):
    """Where a training framework's rank 0 listens."""

    address: str  # empty if it is unknown
    ports: dict[str, int]  # for each framework
    reserved_on: str = ""  # the host on which those are kept free
    doubt: str = ""  # why the other ranks may not find it there
