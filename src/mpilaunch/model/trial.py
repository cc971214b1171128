"""What a trial of MPI's start-up shows, and what a job needs on each of its nodes and finds there."""

from typing import NamedTuple, Optional

from mpilaunch.model.finding import Finding
from mpilaunch.model.program import Library, SuspectSetting


class Trial(NamedTuple):
    status: Optional[int]  # None if it had to be ended
    seconds: float = 0
    asked: int = 1  # the number of ranks
    has_all_options: bool = True  # no option of the launcher's that may matter was left out
    has_all_hosts: bool = True  # false if it ran here while the job may run elsewhere, or through a scheduler
    sizes: tuple[int, ...] = ()  # the size of the world that each finished rank saw
    library: Optional[Library] = None  # known once a rank has come as far as MPI_Init
    launcher: str = ""  # as its ranks' variables show it
    absent: str = ""  # why MPI could not even be loaded
    remarks: tuple[str, ...] = ()  # what MPI printed
    recognised: Optional[Finding] = None  # the likeliest known cause in those remarks
    likely: Optional[Finding] = None  # the same, among all rules
    had_bus_error: bool = False
    x_waits: tuple[str, ...] = ()  # connections to ports that hwloc takes for X servers
    waits: tuple[str, ...] = ()
    idle: bool = False
    launcher_only: bool = False  # no rank had been started

    @property
    def faithful(self) -> bool:
        return self.has_all_options and self.has_all_hosts

    @property
    def passed(self) -> bool:
        return self.status == 0 and self.sizes == (self.asked,) * self.asked

    @property
    def stuck(self) -> bool:
        """In MPI itself. An interpreter that is still importing may just be on a slow file system."""
        return self.idle and (bool(self.library) or self.launcher_only)


class Culprits(NamedTuple):
    """Settings without which a trial passed."""

    settings: tuple[SuspectSetting, ...]
    is_smallest: bool  # else time ran out, and some of them may be harmless


class Provided(NamedTuple):
    """A program, library or module that this node finds through a search path."""

    name: str
    variable: str
    directory: str


class Needs(NamedTuple):
    """All of it exists on this node."""

    directory: str
    programs: dict[str, str]  # as typed, and the file that it leads to here
    files: list[str]
    variables: list[str]  # those that the program or its last words mention
    tuning: list[str]  # variables of communication libraries
    provided: list[Provided]  # what the job's last words mention


class NodeReport(NamedTuple):
    host: str
    programs: dict[str, str]  # the file is empty if there is none
    missing_libraries: list[str]
    missing_files: list[str]
    missing_variables: list[str]
    search_paths: dict[str, list[str]]
