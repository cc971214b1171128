"""The small closed sets of words. Their values appear in JSON and in job records, so they never change."""

from enum import Enum, IntEnum


class Word(str, Enum):
    """Prints as its value, like the StrEnum of Python 3.11."""

    def __str__(self) -> str:
        return str(self.value)


class Position(Word):
    """Where mpilaunch stands in a job."""

    SINGLETON = "singleton"
    LAUNCHER = "launcher"
    RANK = "rank"
    DAEMON = "daemon"
    HOOK = "slurm"  # a scheduler's task prolog


class Severity(Word):
    """The gravest comes first."""

    ERROR = "error"
    WARNING = "warning"
    INFO = "info"


class Verbosity(IntEnum):
    QUIET = 0
    NORMAL = 1
    VERBOSE = 2


class Keep(Word):
    """When a private TMPDIR stays after its job."""

    ALWAYS = "always"
    IF_USED = "if-used"  # for good, if there are files in it
    ON_FAILURE = "on-failure"
    NEVER = "never"


class MpiUse(Word):
    CERTAIN = "certain"
    POSSIBLE = "possible"
    UNUSED = "unused"


class Reach(Word):
    """Where a command starts processes."""

    HERE = "here"  # provably on this node alone
    UNKNOWN = "unknown"
    OTHER_NODES = "other-nodes"


class Recovery(Word):
    """What a launcher has been told to do when a rank dies."""

    NONE = "none"
    GOES_ON = "goes-on"  # the job is built to do without that rank
    RESTARTS = "restarts"


class WireProtocol(Word):
    """How MPI_Init can reach a launcher."""

    PMIX = "pmix"
    PMI = "pmi"


class Hint(Word):
    """What the words of a command line and its scripts suggest. A hint is never proof."""

    OTHER_NODES = "other-nodes"
    SUBMITS_JOBS = "submits-jobs"
    CONTAINER = "container"
    STARTS_LAUNCHER = "starts-launcher"
    SPAWNS = "spawns"
    JOINS_RANKS = "joins-ranks"  # it has a call by which a training program's copies become one job
    STARTS_RANKS = "starts-ranks"  # itself, without a launcher
    SHARES_ALLOCATION = "shares-allocation"  # it runs commands side by side, or has `mpilaunch -n` start one
    MPI4PY = "mpi4py"
    ACCELERATE = "accelerate"
    ONE_DEVICE = "one-device"  # it tells Lightning to use one
    GPU_PER_RANK = "gpu-per-rank"
    GPU_BY_LOCAL_RANK = "gpu-by-local-rank"
    NEEDS_SHARED_MEMORY = "needs-shared-memory"
    GLOO = "gloo"
    SETS_INTERFACE = "sets-interface"
    LIGHTNING = "lightning"
    SETS_TRANSPORTS = "sets-transports"
    SETS_MPI_VARIABLES = "sets-mpi-variables"
    SETS_TOPOLOGY = "sets-topology"
    SETS_THREADS = "sets-threads"
    SETS_VISIBLE_GPUS = "sets-visible-gpus"
    FORBIDS_OVERSUBSCRIPTION = "forbids-oversubscription"
    NAMES_RENDEZVOUS_PORT = "names-rendezvous-port"
    UNFOLLOWED = "unfollowed"  # it calls something that could not be read, and that may do anything
    READS_TMPDIR = "reads-tmpdir"  # without a default
    NEEDS_TMPDIR = "needs-tmpdir"  # it would fail, or work in / or at home, if that were not set
    MAY_EMPTY_TMPDIR = "may-empty-tmpdir"  # it uses the whole directory in a way that is not known to be harmless
    AVOIDS_TMP = "avoids-tmp"  # where TMPDIR is not set, it goes to another place than /tmp
    NAMES_WHOLE_TMPDIR = "names-whole-tmpdir"  # and not only paths in it
    LINKS_TO_TMPDIR = "links-to-tmpdir"  # a symbolic link would keep its path beyond the job
    MOVES_FILES = "moves-files"
    MAKES_SOCKETS = "makes-sockets"


class DirectoryKind(Word):
    """All but the last belong to one job, and are the endings of its directories' names."""

    SESSION = "session"
    TMP = "tmp"
    SHM = "shm"
    LINK = "link"
    RAY_LINK = "ray"
    LASTING = "lasting"  # created if it is missing; only a job's common TMPDIR is ever removed


class ItemKind(Word):
    """What cleaning judges."""

    PROCESS = "process"
    SEGMENT = "segment"
    SESSION_DIRECTORY = "session-dir"
    JOB_DIRECTORY = "job-dir"
    RECORD = "record"


class ProcessRole(Word):
    """What a process is to a job; see processes/roles.py."""

    LAUNCHER = "launcher"
    DAEMON = "daemon"
    CARRIER = "carrier"  # the ssh or srun through which a daemon was started
    HELPER = "helper"  # it cleans up after others, and ends by itself
    RANK = "rank"
    WORKER = "worker"  # of multiprocessing, or of a data loader
    OTHER = "other"
    # Only cleaning tells these two apart from the rest.
    DVM = "dvm"  # a daemon that is persistent on purpose
    EXITING = "exiting"
