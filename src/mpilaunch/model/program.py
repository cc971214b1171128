"""What is known of a job's programs without running them."""

from typing import NamedTuple, Optional

from mpilaunch.model.command import Option, Program
from mpilaunch.model.enums import MpiUse


class Library(NamedTuple):
    """An installed MPI library."""

    vendor: str  # its name in integrations.mpi; empty if it is none of those
    major: int
    path: str
    plain: bool  # built with nothing beyond its usual way of reaching a launcher
    launcher: str  # the mpirun that came with it, if one was found
    hwloc: str = ""  # the libhwloc that it loads
    parameters: str = ""  # its own parameter file, if one was found
    lacks_munge: bool = False  # it has loaded a PMIx that was built without it

    @property
    def label(self) -> str:
        return f"{self.vendor} {self.major} ({self.path})" if self.vendor else self.path


class FrameworkUse(NamedTuple):
    name: str  # in integrations.frameworks
    evidence: str
    spawns: bool = False  # the program starts its own workers


class InspectedProgram(NamedTuple):
    program: Program
    python: tuple[str, ...] = ()  # the words that start its interpreter
    binary: str = ""
    use: MpiUse = MpiUse.UNUSED
    evidence: str = ""  # of its use of MPI; or, if it is neither Python nor a binary, why it is unknown
    has_other_transport: bool = False  # it uses MPI through a package that can also do without
    libmpi: str = ""  # of a compiled program
    steps: tuple[str, ...] = ()  # a Python program's imports that decide its library, as injected/probe.py takes them
    library: Optional[Library] = None
    modules: tuple[str, ...] = ()  # the files of its own that a Python program imports
    framework: Optional[FrameworkUse] = None
    unread: str = ""  # why nothing of a Python program could be read

    @property
    def visible(self) -> bool:
        return bool(self.python or self.binary)

    @property
    def can_be_tried(self) -> bool:
        return bool(self.python or self.libmpi)


class Parameter(NamedTuple):
    """A setting of an MPI library."""

    value: str
    source: str  # a variable, a launcher's option or a file

    def label(self, name: str) -> str:
        if "/" in self.source:
            return f"{name} in {self.source}"
        return f"{self.source} {name}" if self.source.startswith("-") else self.source


class Suspect(NamedTuple):
    """A setting of the user's that a trial can do without: a variable, a launcher's option, or a line in a file."""

    name: str
    value: str
    is_basic: bool = False  # a working launch may well need it
    option: Optional[Option] = None
    file: str = ""
    variable: str = ""  # the one that has the same effect as the line in that file


class Plugins(NamedTuple):
    """The ways in which a launcher can talk to MPI_Init, where it has a choice."""

    chosen: str = ""  # by the user
    default: str = ""  # the site's; empty if it is unknown
    offered: tuple[str, ...] = ()
