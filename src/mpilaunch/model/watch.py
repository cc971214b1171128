"""What is seen of a running job, and what its nodes tell each other."""

from typing import NamedTuple, Optional

from mpilaunch.model.enums import Recovery, Word


class Bond(Word):
    """Whether a rank has joined the others of its launch."""

    UNKNOWN = "unknown"  # it has loaded nothing to join them with, or not yet
    ABLE = "able"  # it has loaded a library that can reach its launcher
    JOINED = "joined"
    CUT_OFF = "cut-off"  # it has loaded an MPI that cannot
    ALONE = "alone"  # and has initialised that, as rank 0 of 1


class Activity(Word):
    WAITING = "waiting"  # in a call that waits for other ranks
    WORKING = "working"
    SLEEPING = "sleeping"  # outside communication
    STOPPED = "stopped"  # by a signal or a debugger
    UNKNOWN = "unknown"


class Frame(NamedTuple):
    function: str
    file: str = ""
    line: int = 0

    @property
    def place(self) -> str:
        name = self.file.rpartition("/")[2]
        return f"{name}:{self.line}" if self.line else name

    @property
    def label(self) -> str:
        return f"{self.function} ({self.place})" if self.place else self.function


class RankView(NamedTuple):
    """One rank at one moment."""

    launch: str  # the same for all ranks that one launcher has started
    rank: int
    size: Optional[int]
    host: str
    pid: int
    launcher: str
    library: str = ""
    bond: Bond = Bond.UNKNOWN
    activity: Activity = Activity.UNKNOWN
    call: str = ""  # the communication call that it is in
    where: str = ""  # the program's own line that made the call
    frames: tuple[Frame, ...] = ()  # the outermost first
    traffic: str = ""  # a digest of all that changes when it sends, receives, reads or writes
    own_traffic: str = ""  # the same without its children
    cpu: float = 0  # seconds, with those of its children
    side_cpu: float = 0  # the part of that which is not its main thread's
    may_wake: bool = False  # another of its threads sleeps on a timer, a disk or a child, and may send afterwards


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
    bond: Bond = Bond.UNKNOWN
    is_alive: bool = False
    is_announced: bool = False
    has_ended_job: bool = False  # a watcher has ended the other ranks for it
    may_be_launchers: bool = False  # a KILL, under a launcher that ends the other ranks that way
    library: str = ""  # the MPI that it had loaded
    is_task: bool = False  # the launcher itself had started that process, so no script or parent can make up for it
    logged: Optional[Logged] = None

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


class Question(NamedTuple):
    """To mpilaunch on another node. A rank is meant if it belongs to one of the jobs, or one of the launches."""

    jobs: tuple[str, ...] = ()
    launches: tuple[str, ...] = ()
    allocation: str = ""  # if given, only ranks in it are meant, and without jobs or launches all of them
    stacks: bool = False
    end_with: Optional[int] = None  # end the launches' ranks, and have their parents exit with this status
    grace: float = 5
    aborts: bool = False  # after that, have the launcher exit with it too; that kills the ranks of other nodes
    sweeps: bool = False  # the job has ended, perhaps with its agents killed, so clean up after dead jobs
    job_seconds: float = 0  # if given, remove the segments that have appeared for so long, and that nobody can use
    counts_unmarked: bool = False  # a launcher may not have passed the job's id on, so ranks without one count as work


class Answer(NamedTuple):
    host: str
    ranks: tuple[RankView, ...] = ()
    failures: tuple[Failure, ...] = ()
    peers: tuple[str, ...] = ()  # the addresses that this node's launchers and daemons are connected to
    remarks: tuple[str, ...] = ()  # such as why a stack could not be read
    problem: str = ""  # why the node gave no answer; it is then unknown
    other_cpu: float = 0  # seconds, of the job's processes that belong to no rank and no launcher
    has_partners: bool = False  # one of those has initialised MPI, as a manager or a spawned worker has
    unmarked_bytes: int = 0  # read and written by ranks without a job's id, which also count in the two above
    has_nameless: bool = False  # a launcher's process has lost its variables, so it may be a rank that is missing
    lacks_ptrace: bool = False  # so no stack could be read
    recovery: Recovery = Recovery.NONE  # the most that any of the job's launchers here would do about a dead rank
    unseen_work: tuple[str, ...] = ()  # a sentence for each process that may be waiting for work that no counter shows
