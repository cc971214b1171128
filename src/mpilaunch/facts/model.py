"""Everything that planning a launch needs to know."""

from __future__ import annotations

from typing import NamedTuple

from mpilaunch import marker
from mpilaunch.facts import host, launchers
from mpilaunch.facts.command import Command
from mpilaunch.facts.disks import Disk
from mpilaunch.facts.host import Host
from mpilaunch.facts.mca import Parameter
from mpilaunch.facts.rank import Place

# Words in a script which suggest that part of the job will run where this node's paths are missing.
_TRAVEL_WORDS = ("srun", "--host", "-host", " -H ", "machinefile", *launchers.SUBMITTERS)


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

    @property
    def position(self) -> str:
        return position(self.command, self.place)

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
