"""Everything that planning a launch needs to know."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from mpilaunch.inspection import launchers, targets
from mpilaunch.inspection.command import Command
from mpilaunch.inspection.library import Library
from mpilaunch.inspection.mca import Parameter
from mpilaunch.inspection.rank import Place
from mpilaunch.inspection.slurm import Plugins
from mpilaunch.inspection.targets import CERTAIN, Target
from mpilaunch.state import marker
from mpilaunch.system import host
from mpilaunch.system.disks import Disk
from mpilaunch.system.host import Host

if TYPE_CHECKING:
    from mpilaunch.inspection.node import Node

# Words in a script which suggest that part of the job will run where this node's paths are missing.
_SPREAD_WORDS = ("srun", "ssh", "-host", " -H ", "machinefile")
_SUBMIT_WORDS = ("sbatch", "salloc", "qsub", "bsub", "submitit")
_DEFAULT_HOSTS = [f"{side}_default_{name}" for side in ("orte", "prte") for name in ("hostfile", "dash_host")]

HOOK = "slurm"  # the position of Slurm's task prolog


class Subject(NamedTuple):
    """A program whose start-up is checked."""

    target: Target
    libmpi: str = ""  # of a compiled program
    library: Library | None = None  # looked up only where no trial is possible


class Facts(NamedTuple):
    job: str
    environ: dict[str, str]  # as mpilaunch received it
    outer: list[str]  # the wrapped jobs on this node that this launch is a part of
    undone: marker.Replaced  # an earlier launch's values that do not hold here
    command: Command
    text: str  # the command line and its scripts
    place: Place
    host: Host
    disks: dict[str, Disk]
    mca: dict[str, Parameter]
    has_ssh: bool
    user: str
    expect: int | None = None  # --expect; a singleton is 1
    subjects: tuple[Subject, ...] = ()
    plugins: Plugins = Plugins()
    mpirun: str = ""  # whose it is: "orte" (Open MPI 4), "prte" (5), "hydra" or unknown
    role: str = ""  # "rank" or "daemon" if the first node started this launch, or HOOK
    wrapper: str = ""  # mpilaunch's own command, for other nodes
    unfound: tuple[int, ...] = ()  # where the launcher's programs begin that PATH does not lead to
    has_limit: bool = False  # --timeout or --stall-timeout
    node: Node | None = None  # only for a job that may be parallel
    gpu: str = ""  # the one that this rank has claimed

    @property
    def position(self) -> str:
        return self.role if self.role in ("daemon", HOOK) else position(self.command, self.place)

    @property
    def size(self) -> int | None:
        """The number of ranks in the whole job, if it is known."""
        if not self.command.launcher:
            return self.place.info.size
        tasks = self.environ.get("SLURM_NTASKS", "")
        narrowed = self.command.option("N", "nodes", "ntasks-per-node", "w", "nodelist", "multi-prog")
        if self.command.family == "srun" and tasks.isascii() and tasks.isdigit() and not narrowed:
            return self.command.ranks or int(tasks)
        return self.command.ranks

    @property
    def local_size(self) -> int | None:
        """The number of ranks on this node, if it is known."""
        if not self.command.launcher:
            return self.place.info.local_size
        if self.command.launcher.python:
            count = self.command.value(*self.command.launcher.ranks.split())
            return int(count) if count.isascii() and count.isdigit() and len(count) < 10 else None
        return self.command.ranks if self.stays_here else None

    @property
    def is_hydra_rank(self) -> bool:
        return self.position == "rank" and self.place.launcher == "hydra"

    @property
    def is_visible(self) -> bool:
        return bool(self.subjects) and all(each.target.visible for each in self.subjects)

    @property
    def parameter_files(self) -> list[str]:
        """Those of the job's Open MPI libraries, where these are known."""
        return [each.library.parameters for each in self.subjects if each.library and each.library.parameters]

    @property
    def uses_mpi(self) -> bool:
        return any(each.target.use == CERTAIN for each in self.subjects)

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What the first program gets, with the command line's own additions."""
        return targets.environment(self.command, self.command.programs[0], environ)

    def wraps_ranks(self, *, on_one_node: bool) -> bool:
        """Whether mpilaunch has to start again behind the launcher."""
        return self.command.family == "srun" or (self.command.family == "mpirun" and (self.spans_nodes or on_one_node))

    def starter(self, environ: Mapping[str, str]) -> str:
        """What MPI_Init will have to talk to: a launcher, or one of srun's plugins."""
        if self.command.family == "srun":
            return self.plugins.chosen or environ.get("SLURM_MPI_TYPE") or self.plugins.default
        if self.command.launcher:
            return "openmpi" if self.mpirun in ("orte", "prte") else self.mpirun
        if self.place.launcher != "srun":
            return self.place.launcher
        plugin = {("pmix",): "pmix", ("pmi",): "pmi2", (): "none"}.get(self.place.protocols, "")
        return "" if "PMI_CONTROL_PORT" in environ else plugin  # Cray's plugin

    @property
    def spans_nodes(self) -> bool:
        """Whether this command starts processes on other nodes."""
        if self.command.family in launchers.REMOTE_FAMILIES:
            return not host.allocation(self.environ) or host.spans_nodes(self.environ)
        if self.command.names_other_nodes(self.host.name):
            return True
        return self.command.family == "mpirun" and (host.spans_nodes(self.environ) or self.has_default_hosts)

    @property
    def has_default_hosts(self) -> bool:
        """Whether Open MPI's parameters name hosts for an mpirun that is given none."""
        values = [self.mca[name].value for name in _DEFAULT_HOSTS if name in self.mca]
        is_overruled = self.mpirun == "hydra" or host.allocation(self.environ) or "none" in values
        return any(values) and not is_overruled

    @property
    def stays_here(self) -> bool:
        """Whether all of the command, as far as its own words show, sees this node's paths."""
        elsewhere = self.command.container or self.command.submits or self.spans_nodes
        return not elsewhere and self.command.family not in launchers.REMOTE_FAMILIES

    @property
    def _scripts(self) -> str:
        """A launcher's own words have been parsed, so only what it starts is left to guess from."""
        return self.text.partition("\n")[2] if self.command.launcher or self.position == "daemon" else self.text

    @property
    def may_submit(self) -> bool:
        return any(word in self._scripts for word in _SUBMIT_WORDS)

    @property
    def may_spread(self) -> bool:
        """More cautious than spans_nodes, for settings that do harm on another node."""
        if self.position in ("rank", "daemon"):
            return False
        is_hinted = any(word in self._scripts for word in _SPREAD_WORDS)
        return self.position == HOOK or self.spans_nodes or host.spans_nodes(self.environ) or is_hinted

    def mentions_container(self, more: list[str]) -> bool:
        return self.command.container or any(word in self._scripts for word in (*launchers.CONTAINERS, *more))


def position(command: Command, place: Place) -> str:
    return "launcher" if command.launcher else "rank" if place.launcher else "singleton"
