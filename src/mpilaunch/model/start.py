"""What `mpilaunch -n` is asked for, what it finds, the launch that it makes of both, and where its ranks run."""

from typing import NamedTuple, Optional

from mpilaunch.model.enums import Word
from mpilaunch.model.finding import Finding
from mpilaunch.model.machine import Gpu
from mpilaunch.model.program import InspectedProgram, Library, Plugins


class Slots(NamedTuple):
    """What a node offers to a job."""

    host: str
    tasks: int  # how many it is meant to run; 0 if nobody has said
    cpus: int  # how many it can run; 0 if that is unknown


class Granted(NamedTuple):
    """What an allocation gives."""

    slots: tuple[Slots, ...]
    tasks: int  # that were asked for as such; 0 if they may only stand for CPUs
    gpus: int  # on this node


class ProgramKind(Word):
    """How a program's ranks find each other."""

    MPI = "mpi"
    TORCH = "torch"  # by variables, as torch.distributed and JAX do


class Wanted(NamedTuple):
    ranks: Optional[int] = None  # None is `auto`
    per_node: Optional[int] = None
    hosts: tuple[Slots, ...] = ()
    kind: Optional[ProgramKind] = None


class Core(NamedTuple):
    cpus: frozenset[int]
    numa: int = 0
    package: int = 0


class Resources(NamedTuple):
    """What a node lets this user's processes use."""

    cores: tuple[Core, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    quota: Optional[float] = None
    is_narrowed: bool = False  # by an affinity mask, which a launcher that binds would overrule
    uncounted_gpu: str = ""  # the kind of one that seems to be there, though none could be counted


class InstalledLauncher(NamedTuple):
    """A launcher on this machine."""

    name: str  # in integrations.launchers
    words: tuple[str, ...]  # those that start it
    plugins: Plugins = Plugins()


class Survey(NamedTuple):
    """Everything that choosing a launcher needs to know."""

    wanted: Wanted
    argv: tuple[str, ...]
    environ: dict[str, str]
    hostname: str
    program: InspectedProgram
    path: str  # of the program, behind any prefixes; empty if it is not on this machine
    here: Resources
    elsewhere: dict[str, Resources] = {}  # noqa: RUF012 (of the hosts that were asked and answered; never changed)
    allocation: tuple[Slots, ...] = ()
    has_chosen_tasks: bool = False
    own_threads: int = 0  # the OMP_NUM_THREADS that the scheduler has set
    as_pool: tuple[str, ...] = ()  # the program's words as one master, if the other ranks are to be its workers
    is_batch_script: bool = False  # the allocation's own shell: in no step of it, and in no container
    site_launcher: Optional[InstalledLauncher] = None
    scheduler_launcher: Optional[InstalledLauncher] = None
    framework_launcher: Optional[InstalledLauncher] = None
    for_other_nodes: dict[str, str] = {}  # noqa: RUF012 (variables that the library needs there; never changed)
    mpiruns: tuple[InstalledLauncher, ...] = ()  # the library's own comes first


class Layout(NamedTuple):
    """How many ranks go where."""

    counts: dict[str, int]  # in the order of the ranks
    is_here: bool  # all run on this node
    is_as_allocated: bool = False  # and on so many nodes that they are better not listed
    is_dictated: bool = False  # the user gave each host its number, and they differ
    is_placed: bool = False  # the user named hosts, or a number for each node
    block: int = 0  # the number for each node, where the last one gets fewer
    may_exceed_cores: bool = False  # the user gave a host more ranks than this node has cores
    exceeds_tasks: bool = False  # a node gets more ranks than it has cores, or than tasks were asked for
    exceeds_cpus: bool = False
    cpus_per_rank: int = 0  # in an allocation, how many each rank can have
    unplaced: Optional[Wanted] = None  # in place of the counts, where a scheduler has yet to choose the nodes

    @property
    def ranks(self) -> int:
        return sum(self.counts.values()) or (self.unplaced and self.unplaced.ranks) or 0

    @property
    def per_node(self) -> Optional[int]:
        """If it is the same on all."""
        if self.unplaced:
            return self.unplaced.per_node
        different = set(self.counts.values())
        return different.pop() if len(different) == 1 else None


class Order(NamedTuple):
    """What a launcher's command line must say."""

    layout: Layout
    environ: dict[str, str]
    in_allocation: bool = False
    library: Optional[Library] = None
    plugin: str = ""
    kind: ProgramKind = ProgramKind.MPI
    may_bind: bool = True  # the profile's own options say nothing of binding
    unbound: bool = False
    ends_on_failure: bool = False  # the first rank to fail is to end the others


class Start(NamedTuple):
    argv: tuple[str, ...]
    launcher: str  # its name in integrations.launchers
    kind: ProgramKind
    reason: str  # for that kind
    layout: Layout
    variables: dict[str, str]  # that the launcher needs beside its options
    settings: dict[str, object]  # the profile's keys that -n implies
    findings: tuple[Finding, ...] = ()
    watch_ends_on_failure: bool = False  # the first rank to fail is to end the others, and the launcher cannot do that


class Unit(Word):
    """What a launcher spreads ranks over, or binds them to."""

    NONE = "none"
    THREAD = "hwthread"
    CORE = "core"
    NUMA = "numa"
    PACKAGE = "package"


class Policy(NamedTuple):
    spread_over: Unit = Unit.CORE
    bound_to: Unit = Unit.NONE
    unknown: str = ""  # what else decides, so that the picture cannot show the binding


class Placed(NamedTuple):
    rank: int
    cpus: frozenset[int]
    gpu: str = ""
    job: str = ""  # tells running jobs apart


class Placement(NamedTuple):
    hosts: tuple[str, ...]  # the first is drawn, and the others have as many ranks
    resources: Resources
    ranks: tuple[Placed, ...]
    remark: str = ""
