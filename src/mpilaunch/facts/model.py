"""Everything that planning a launch needs to know."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from mpilaunch import marker
from mpilaunch.facts import host, launchers
from mpilaunch.facts.command import Command
from mpilaunch.facts.disks import Disk
from mpilaunch.facts.host import Host
from mpilaunch.facts.library import Library
from mpilaunch.facts.mca import Parameter
from mpilaunch.facts.rank import Place
from mpilaunch.facts.slurm import Plugins
from mpilaunch.facts.targets import Target

# Words in a script which suggest that part of the job will run where this node's paths are missing.
_TRAVEL_WORDS = ("srun", "--host", "-host", " -H ", "machinefile", *launchers.SUBMITTERS)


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
    mpirun: str = ""  # whose it is: "openmpi", "hydra" or unknown

    @property
    def position(self) -> str:
        return position(self.command, self.place)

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

    def starter(self, environ: Mapping[str, str]) -> str:
        """What MPI_Init will have to talk to: a launcher, or one of srun's plugins."""
        if self.command.family == "srun":
            return self.plugins.chosen or environ.get("SLURM_MPI_TYPE") or self.plugins.default
        if self.command.launcher:
            return self.mpirun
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
        return self.command.family == "mpirun" and host.spans_nodes(self.environ)

    @property
    def stays_here(self) -> bool:
        """Whether all of the command, as far as its own words show, sees this node's paths."""
        elsewhere = self.command.container or self.command.submits or self.spans_nodes
        return not elsewhere and self.command.family not in launchers.REMOTE_FAMILIES

    def may_travel(self, containers: list[str]) -> bool:
        """More cautious than stays_here, for settings that do harm where they do not belong."""
        if not self.stays_here or (self.position != "rank" and host.spans_nodes(self.environ)):
            return True
        scripts = self.text if not self.command.launcher else self.text.partition("\n")[2]
        return any(word in scripts for word in (*_TRAVEL_WORDS, *launchers.CONTAINERS, *containers))


def position(command: Command, place: Place) -> str:
    return "launcher" if command.launcher else "rank" if place.launcher else "singleton"
