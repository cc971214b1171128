"""The node that a launch is on."""

from typing import NamedTuple, Optional

SHM = "/dev/shm"
# Records go in the first of these that works, whatever the profile, so that any later run finds them.
STATE_BASES = ("/tmp", "/var/tmp", "/dev/shm")
LIMITS = ("nofile", "memlock", "stack", "nproc", "core")


class Host(NamedTuple):
    name: str
    boot: str
    pid_namespace: str
    uid: int
    supervised: bool  # whether processes can be watched here, and so directories be cleaned
    limits: dict[str, tuple[int, int]]  # soft and hard


class Allocation(NamedTuple):
    """The batch job that we are in."""

    scheduler: str = ""  # its name in integrations.schedulers; empty outside any
    id: str = ""
    part: Optional[int] = None  # of a heterogeneous job: the one through which some of its nodes are reached


class Disk(NamedTuple):
    """A directory; if it is missing, the other fields describe its nearest existing parent."""

    path: str
    missing: int = 0  # how many levels would have to be created
    problem: str = ""  # why a file cannot be written there
    free: int = 0
    shared: bool = False
    owner: int = 0
    stalled: bool = False  # it does not answer, so nothing is known of it
    state_dir: str = ""  # the user's `mpilaunch-UID` directory in it, which may not exist yet
    holds_files: bool = False  # looked at only for a chosen temporary directory that is unfit


class Cpus(NamedTuple):
    own: frozenset[int] = frozenset()
    pool: int = 0  # how many a node's ranks have between them
    quota: Optional[float] = None
    cores: int = 0  # of the whole machine; 0 if unknown


class Gpu(NamedTuple):
    name: str  # as the vendor's variable takes it
    near: frozenset[int] = frozenset()  # CPUs
    uuid: str = ""


class Port(NamedTuple):
    """A launcher's rendezvous port, which is in use."""

    number: int
    chosen: bool
    holder: str
    spare: int


class Node(NamedTuple):
    """What a parallel job needs of its node. The defaults stand for "fine" or "not looked at"."""

    cpus: Cpus = Cpus()
    hardware: tuple[str, ...] = ()  # the kinds of fabric and accelerator that it has
    has_fabric: bool = False
    has_rdma: bool = False
    gpus: Optional[tuple[Gpu, ...]] = None  # those that the job will see
    may_have_accelerator: bool = True  # that a training program could use; looked at only for such a program
    usable_gpus: int = 0  # how many a rank sees; looked at only for frameworks.env
    gpu_variable: str = ""  # the one that chooses among them
    cma_denied: str = ""  # by what
    has_address: bool = True
    bridges: tuple[str, ...] = ()
    addresses: Optional[tuple[str, ...]] = None  # of the host's name
    port: Optional[Port] = None
    under_nohup: bool = False  # and still on a terminal
    launcher_prefix: str = ""  # where the launcher is installed
    library_prefix: str = ""  # where a variable says that the library is
    home: str = ""
    interfaces: tuple[str, ...] = ()
    rdma_devices: Optional[tuple[str, ...]] = None
    components: dict[str, tuple[str, ...]] = {}  # noqa: RUF012 (of the job's MPI, by framework; never changed)
    can_submit: bool = False  # a job could be submitted from here
