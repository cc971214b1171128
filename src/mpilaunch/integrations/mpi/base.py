"""The interface of an MPI library.

Which library a job will load is often unknown, so most policies are offered to every library. Each
sets only variables that the others ignore.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from mpilaunch.integrations.end_report import EndReport
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.enums import Hint, Word
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, Misfit
from mpilaunch.model.leftovers import Segment, Sessions
from mpilaunch.model.machine import Node
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import Command, Library, Parameter, SuspectSetting
from mpilaunch.model.request import Profile
from mpilaunch.model.watch import JoinState


class Starter(Word):
    """What MPI_Init has to talk to. The first three are also the names of srun's plugins."""

    NONE = "none"
    PMI2 = "pmi2"
    PMIX = "pmix"
    OPEN_MPI = "openmpi"
    HYDRA = "hydra"


class MpiLibrary:
    name = ""
    version_pattern = ""  # matches the start of MPI_Get_library_version; its group is the major version
    launcher_names: tuple[str, ...] = ("mpirun.mpich", "mpiexec")  # its own launcher, beside it; the best first
    info_command = ""  # a program beside that launcher which links the library
    starters: tuple[Starter, ...] = ()  # those that a plain build works with, the best plugin first
    variable_prefixes: tuple[str, ...] = ()  # of the variables that tune it
    one_launch_variables: tuple[str, ...] = ()  # the endings of variables that hold for no inner launch
    hint_words: Mapping[Hint, tuple[str, ...]] = {}
    parameter_pattern = ""  # finds the names of parameters in a script, as its one group
    root_consent: tuple[str, ...] = ()  # with these set to 1, its launchers run as root
    no_files_variables: Mapping[str, str] = {}  # with these, it reads no parameter file outside HOME
    interface_setting = "UCX_NET_DEVICES={0} FI_TCP_IFACE={0}"  # keeps its TCP to one interface
    needs_home = False
    singleton_kills_group = False  # after it has started a launcher, MPI_Abort kills its whole process group
    lost_message_sign = ""  # in its output when it has lost its own error message, so that another try may tell more
    lost_peer_statuses: tuple[int, ...] = ()  # with which it aborts a rank whose peer has died
    initialised_mappings: tuple[bytes, ...] = ()  # how the names of files begin that MPI_Init maps
    mapping = b""  # matches its main library in a process's maps
    segments: tuple[Segment, ...] = ()
    sessions: Sessions | None = None
    end_reports: tuple[EndReport, ...] = ()

    # Inspection

    def uses_all_interfaces(self, machine: Machine) -> bool:
        """Whether a rank with that machine's variables spreads its TCP connections over all interfaces."""
        return False

    def is_plain(self, library: Library, version: str, loaded: Sequence[str], machine: Machine) -> bool:
        """Whether it was built with nothing beyond its usual ways of reaching a launcher."""
        return True

    def own_parameter_file(self, library: Library, machine: Machine) -> str:
        return ""

    def parameter_files(self, command: Command, libraries: Sequence[Library], machine: Machine) -> list[str]:
        """The files that it will read its settings from."""
        return []

    def parameters(self, command: Command, libraries: Sequence[Library], machine: Machine) -> dict[str, Parameter]:
        """The settings that the user or the site has made, by any means."""
        return {}

    def settings_in_files(self, facts: Facts, library: Library | None) -> list[SuspectSetting]:
        """Those of its parameters that come from a file."""
        return []

    def components(self, facts: Facts, library: Library, machine: Machine) -> dict[str, tuple[str, ...]]:
        """Those that it was built with, by framework. It is asked only if the user has named some."""
        return {}

    def inspect_node(self, node: Node, machine: Machine) -> Node:
        return node

    def variables_for_other_nodes(self, library: Library, machine: Machine) -> dict[str, str]:
        """What its install lacks for a job on several nodes. Only `mpilaunch -n` sets these."""
        return {}

    def has_started(self, maps: bytes) -> bool:
        """Whether a running process that has loaded it has called MPI_Init."""
        return any(b"/" + name in maps for name in self.initialised_mappings)

    def join_state(self, maps: bytes, environ: Mapping[str, str], children: Sequence[str]) -> JoinState:
        """Whether a running rank that has loaded it has joined the others. ALONE and CUT_OFF take proof."""
        is_initialised = self.has_started(maps)
        has_way = "PMI_FD" in environ or "PMI_PORT" in environ
        # A build may reach its launcher through a library of the launcher's, or on a Cray by variables alone.
        may_have_way = b"/libpmi" in maps or b"/libpals" in maps or "PMI_CONTROL_PORT" in environ
        if has_way or may_have_way:
            return JoinState.JOINED if is_initialised else JoinState.LOADED
        if "PMIX_RANK" in environ or "I_MPI_PMI_LIBRARY" in environ:  # it may load one yet, or have one built in
            return JoinState.UNKNOWN
        return JoinState.ALONE if is_initialised else JoinState.CUT_OFF

    # Judging

    def works_with(self, library: Library, starter: Starter, environ: Mapping[str, str]) -> bool | None:
        """None means that only trying would tell."""
        return starter in self.starters if library.plain else None

    def check(self, facts: Facts, node: Node) -> Iterator[Finding]:
        yield from ()

    def misfits(self, facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Misfit]:
        """Its parameters that name what it lacks, or that belong to another version."""
        yield from ()

    def has_chosen_transports(self, plan: Draft, facts: Facts) -> bool:
        return False

    def accepts_session_directory(self, plan: Draft, facts: Facts) -> bool:
        """Whether it uses a session directory, and the user has not said where."""
        return False

    # Planning

    def apply_profile(self, plan: Draft, facts: Facts, profile: Profile) -> None:
        """Carry out the profile's keys that are about this library. They must hold on any node."""

    def repair(self, plan: Draft, facts: Facts) -> None:
        """Make changes without which it could not start here."""

    def use_session_directory(self, plan: Draft, facts: Facts, path: str, origin: str) -> None:
        pass

    def move_segments(self, plan: Draft, facts: Facts, path: str, reason: str, origin: str) -> None:
        pass

    def disable_single_copy(self, plan: Draft, facts: Facts, reason: str) -> None:
        """Keep ranks from reading each other's memory, which this node forbids."""

    def skip_fabrics(self, plan: Draft, facts: Facts, library: Library, reason: str, origin: str) -> None:
        """Spare it the search for fabrics. This is asked only of the library that the job loads."""
