"""What is seen of a running job, and what its nodes tell each other."""

import re
from typing import NamedTuple, Optional

from mpilaunch.model.enums import Recovery, Word
from mpilaunch.model.finding import Finding

LIBRARY_ROOT = r"(?:site|dist)-packages/|/lib(?:64)?/python\d[^/]*/"
INSTALLED_FILES = re.compile(f"{LIBRARY_ROOT}|^<|\\.(?:pyx|pxi)$")  # not the program's own


class JoinState(Word):
    """Whether a rank has joined the others of its launch."""

    UNKNOWN = "unknown"  # it has loaded nothing to join them with, or not yet
    LOADED = "able"  # it has loaded a library that can reach its launcher
    JOINED = "joined"
    CUT_OFF = "cut-off"  # it has loaded an MPI that cannot
    ALONE = "alone"  # and has initialised that, as rank 0 of 1


class Activity(Word):
    WAITING = "waiting"  # in a call that waits for other ranks, or for its GPU
    WORKING = "working"
    SLEEPING = "sleeping"  # outside communication
    STOPPED = "stopped"  # by a signal or a debugger
    UNKNOWN = "unknown"


class Blocker(Word):
    """What a thread sleeps on."""

    NONE = "none"  # it runs
    TIMER = "timer"
    LOCK = "lock"  # a lock or a queue, without a time limit
    TIMED_LOCK = "timed-lock"
    FILE_LOCK = "file-lock"
    FILE = "file"  # on a file system that does not answer
    PIPE = "pipe"  # named or not; a queue between processes is one
    CHILD = "child"
    TERMINAL = "terminal"  # or whatever else its standard streams are
    SOCKET = "socket"  # or several descriptors
    STOP = "stop"  # a signal has stopped it
    DEBUGGER = "debugger"
    OTHER = "other"


class Wait(NamedTuple):
    on: Blocker = Blocker.NONE
    is_short: bool = False  # it wakes by itself within seconds, so that waking is no sign of progress
    path: str = ""
    mount: str = ""  # the file system that the path is on, with its type
    holder: int = 0  # the pid that has the file's lock

    @property
    def is_restless(self) -> bool:
        """Whether the thread runs, or only naps."""
        return self.on is Blocker.NONE or self.is_short


class Frame(NamedTuple):
    function: str
    file: str = ""
    line: int = 0
    name: str = ""  # as much of the file's path as it takes to find it, if that is more than its last part
    is_library: bool = False  # it has a line, which is not one of the program's own

    @property
    def place(self) -> str:
        name = self.name or self.file.rpartition("/")[2]
        return f"{name}:{self.line}" if self.line else name

    @property
    def label(self) -> str:
        return f"{self.function} ({self.place})" if self.place else self.function


class Task(NamedTuple):
    """One of a rank's further threads or of its workers, or the process that has a lock which it wants."""

    id: int
    name: str
    cpu: float = 0  # seconds
    wakeups: int = 0
    transferred: int = 0  # bytes that a process has read and written
    wait: Wait = Wait()
    frames: tuple[Frame, ...] = ()  # those of a thread are cut down to the innermost
    runs_program: bool = False  # it is in the program's code, or may call it; a pool's idle worker does neither
    only_spins: bool = False  # in a library's polling loop, so its CPU time is no work
    is_fork: bool = False


class Counters(NamedTuple):
    """Of a rank's process, without its workers. They are hints: real nodes never stand still."""

    cpu: float = 0  # seconds, of all its threads
    transferred: int = 0  # bytes that it has read and written
    tcp: Optional[int] = 0  # bytes; None if the kernel does not tell
    segments: int = 0  # a checksum of its shared memory
    memory: int = 0  # resident bytes
    peak_memory: int = 0
    has_rdma: bool = False  # it has such a device open, so its messages may show in no counter but the node's


class Meeting(NamedTuple):
    """What a rank that is in init_process_group has given it, as far as its frames show."""

    size: Optional[int] = None
    rank: Optional[int] = None
    place: str = ""  # a host and a port


class Links(NamedTuple):
    """A rank's way to other nodes."""

    unanswered: tuple[str, ...] = ()  # the addresses to which it sends again and again
    uses_all_interfaces: bool = False


class Interface(NamedTuple):
    name: str
    address: str  # IPv4, with its mask
    mtu: int


class RankView(NamedTuple):
    """One rank at one moment."""

    launch: str  # the same for all ranks that one launcher has started
    rank: int
    size: Optional[int]
    host: str
    pid: int
    launcher: str
    library: str = ""
    join_state: JoinState = JoinState.UNKNOWN
    name: str = ""  # of its process, if it is the only rank of its launch
    activity: Activity = Activity.UNKNOWN
    call: str = ""  # the communication call that it is in
    where: str = ""  # the program's own line that made the call
    frames: tuple[Frame, ...] = ()  # the outermost first
    mark: str = ""  # a digest of the program's state, which changes if that call returns
    is_on_gpu: bool = False  # the call waits for its GPU, which may be running a long kernel
    polls: bool = False  # it is in a call such as MPI_Test, or on a line next to one
    wait: Wait = Wait()  # of its main thread
    threads: tuple[Task, ...] = ()  # those that may do some of the program's work
    workers: tuple[Task, ...] = ()
    holder: Optional[Task] = None  # of the file lock that it, or its worker, waits for
    counters: Counters = Counters()
    meeting: Optional[Meeting] = None
    links: Links = Links()
    still_since: Optional[float] = None  # when the leading agent last saw it move, if that agent samples it
    waiting_share: Optional[float] = None  # of the time for which it was sampled, if that was asked for


class Collectives(NamedTuple):
    """NCCL's own counts of the collectives that each rank has launched."""

    digest: str  # of all the counts that it has told
    are_uneven: bool = False
    behind: tuple[int, ...] = ()  # the pids of those that have launched fewer than another


UNKNOWN_RANK = -1


class Logged(NamedTuple):
    """Where and how a log tells of a rank's end. The flags are those of its EndReport."""

    line: int
    excerpt: str
    is_root: bool = False
    follows_notice: bool = False
    status_may_be_signal: bool = False


class Failure(NamedTuple):
    """A rank that has died, or has left its program with an error, as an agent has seen it or a log tells it."""

    launch: str
    rank: int  # a log may leave it at UNKNOWN_RANK
    host: str
    pid: int
    time: float  # in a log, the line's number
    status: Optional[int] = None  # its exit code, or minus its signal
    cause: str = ""  # such as an exception, or "called MPI_Abort"
    where: str = ""
    join_state: JoinState = JoinState.UNKNOWN
    is_alive: bool = False
    is_announced: bool = False
    has_ended_job: bool = False  # a watcher has ended the other ranks for it
    may_be_launchers: bool = False  # a KILL, under a launcher that ends the other ranks that way
    library: str = ""  # the MPI that it had loaded
    is_task: bool = False  # the launcher itself had started that process, so no script or parent can make up for it
    logged: Optional[Logged] = None
    is_unprompted: bool = False  # it died in MPI, and not at its launcher's hands; known only where statuses get lost

    @property
    def signal(self) -> int:
        """The one that ended it, or 0."""
        return max(-(self.status or 0), 0)


class RankEnd(NamedTuple):
    """How a rank with mpilaunch inside it has ended, as its agent learns it."""

    rank: int
    pid: int  # of the process that the launcher started
    command: int  # the pid of its child, if it stayed as a parent
    status: Optional[int]  # the exit code or minus the signal, if the kernel has kept it
    is_from_parent: bool  # which is waiting, so the launcher does not know yet
    was_interrupted: bool


class HangRecord(NamedTuple):
    """Where a launch was seen to stand still. Its times are by the wall clock."""

    finding: Finding
    culprit: Optional[Failure]
    waiting: tuple[tuple[str, int], ...]  # each rank's host and pid
    began: float
    woke: Optional[float] = None  # when it was first seen to have moved again
    is_told: bool = False


class Question(NamedTuple):
    """To mpilaunch on another node. A rank is meant if it belongs to one of the jobs, or one of the launches."""

    jobs: tuple[str, ...] = ()
    launches: tuple[str, ...] = ()
    allocation: str = ""  # if given, only ranks in it are meant, and without jobs or launches all of them
    stacks: bool = False
    takes_lone: bool = False  # where the job has no ranks, take each of its programs for a job of one rank
    sample_seconds: float = 0  # if given, sample the ranks for so long, to tell how much of it each one waits
    end_with: Optional[int] = None  # end the launches' ranks, and have their parents exit with this status
    grace: float = 5
    aborts: bool = False  # after that, have the launcher exit with it too; that kills the ranks of other nodes
    sweeps: bool = False  # the job has ended, perhaps with its agents killed, so clean up after dead jobs
    job_seconds: float = 0  # if given, remove the segments that have appeared for so long, and that nobody can use
    # A launcher may not have passed the job's id on, so ranks without one count as work.
    counts_without_job_id: bool = False
    asked_from: str = ""  # a scheduler takes the question to this host too, whose answer is dropped


class RankMemory(NamedTuple):
    rank: int
    host: str
    peak_bytes: int


class Answer(NamedTuple):
    host: str
    ranks: tuple[RankView, ...] = ()
    failures: tuple[Failure, ...] = ()
    peers: tuple[str, ...] = ()  # the addresses that this node's launchers and daemons are connected to
    remarks: tuple[str, ...] = ()  # such as why a stack could not be read
    problem: str = ""  # why the node gave no answer; it is then unknown
    other_cpu: float = 0  # seconds, of the job's processes that belong to no rank and no launcher
    other_traffic: str = ""  # a digest of which those are, and of the bytes that they have read and written
    has_partners: bool = False  # one of those has initialised MPI, as a manager or a spawned worker has
    has_lost_environ: bool = False  # a launcher's process has lost its variables, so it may be a rank that is missing
    recovery: Recovery = Recovery.NONE  # the most that any of the job's launchers here would do about a dead rank
    unseen_work: tuple[str, ...] = ()  # a sentence for each process that may be waiting for work that no counter shows
    gpu_users: tuple[str, ...] = ()  # a sentence for each rank, and each process above or below one, that has a GPU
    fabric_bytes: Optional[int] = 0  # of all ports, so other jobs' traffic counts too; None if a fabric has no counters
    collectives: Optional[Collectives] = None
    interfaces: tuple[Interface, ...] = ()  # those that are up, without the loopback
    hang_records: tuple[HangRecord, ...] = ()  # as an agent on this node has left them
    peaks: tuple[RankMemory, ...] = ()  # likewise
    lost_ends: tuple[Failure, ...] = ()  # the ranks that were reaped before their status could be read


class Offer(NamedTuple):
    """The processes whose stacks an agent will read for others."""

    pids: tuple[int, ...]
    exchange: int  # this and the next are descriptors of the agent's
    wake: int


class StackExchange(NamedTuple):
    """A request for stacks to an agent, and later its reply. An asker that has given up may leave either behind."""

    request_id: str
    ranks: tuple[RankView, ...]
    workers: tuple[tuple[int, ...], ...] = ()  # for each of those ranks
    is_taken: bool = False
    is_answered: bool = False
    remarks: tuple[str, ...] = ()


class JobSnapshot(NamedTuple):
    """All nodes' answers at one time."""

    time: float
    answers: tuple[Answer, ...]
    is_of_allocation: bool = False  # every node of the job's allocation was asked
    is_partial: bool = False  # the job may have nodes that we do not know of
    wall_time: float = 0
    launcher_count: int = 1  # of the launchers that the job is running

    @property
    def launches(self) -> dict[str, list[RankView]]:
        found: dict[str, list[RankView]] = {}
        for answer in self.answers:
            for rank in answer.ranks:
                found.setdefault(rank.launch, []).append(rank)
        return found

    @property
    def failures(self) -> list[Failure]:
        return [failure for answer in self.answers for failure in answer.failures]

    @property
    def lost_ends(self) -> list[Failure]:
        return [end for answer in self.answers for end in answer.lost_ends]

    @property
    def unknown_hosts(self) -> list[str]:
        return [answer.host for answer in self.answers if answer.problem]

    @property
    def seen_hosts(self) -> set[str]:
        return {answer.host for answer in self.answers if not answer.problem}

    @property
    def unseen_work(self) -> list[str]:
        return [sentence for answer in self.answers for sentence in answer.unseen_work]

    @property
    def lacks_nodes(self) -> bool:
        return self.is_partial or bool(self.unknown_hosts)

    @property
    def may_hide_ranks(self) -> bool:
        """Whether a rank that nobody has found may be alive all the same."""
        return self.lacks_nodes or any(answer.has_lost_environ for answer in self.answers)

    @property
    def collectives(self) -> Optional[Collectives]:
        return next((answer.collectives for answer in self.answers if answer.collectives), None)
