"""Everything that planning a launch needs to know."""

from collections.abc import Mapping
from typing import NamedTuple, Optional

from mpilaunch.model.enums import Hint, MpiUse, Position, Reach
from mpilaunch.model.machine import Allocation, Disk, Host, Node
from mpilaunch.model.program import Command, InspectedProgram, Library, Parameter, Plugins
from mpilaunch.model.rank import Rank, Rendezvous
from mpilaunch.model.request import Delegated

# For each variable: the value that mpilaunch gave it, and the one that it had before.
Replaced = dict[str, tuple[Optional[str], Optional[str]]]


class Facts(NamedTuple):
    job: str  # names the job's record and directories on this node
    global_job: str  # the same on all of the job's nodes
    position: Position
    command: Command
    environ: dict[str, str]  # as mpilaunch received it
    host: Host
    disks: dict[str, Disk]
    rank: Rank = Rank()
    allocation: Allocation = Allocation()
    outer: tuple[str, ...] = ()  # the wrapped jobs on this node that this launch is a part of
    inherited: Replaced = {}  # noqa: RUF012 (an earlier launch's node-local values; never changed)
    undone: tuple[str, ...] = ()  # those of them that do not hold here
    size: Optional[int] = None  # the number of ranks in the whole job
    local_size: Optional[int] = None  # and on this node
    reach: Reach = Reach.HERE
    has_other_nodes: bool = False  # the environment offers other nodes to any launcher
    hints: frozenset[Hint] = frozenset()
    parameters: dict[str, Parameter] = {}  # noqa: RUF012 (those that are set already; never changed)
    named_parameters: frozenset[str] = frozenset()  # those that a script mentions, and so may set later
    # The variables that a script has a default for, or asks whether they are set.
    own_defaults: frozenset[str] = frozenset()
    own_exports: frozenset[str] = frozenset()  # those whose default the main script always puts into the environment
    programs: tuple[InspectedProgram, ...] = ()
    starts_python: bool = False  # each program is an interpreter that reads PYTHONPATH, with no script before it
    plugins: Plugins = Plugins()
    node: Optional[Node] = None  # only for a job that may be parallel
    gpu: str = ""  # the one that this rank has claimed
    rendezvous: Optional[Rendezvous] = None  # only with frameworks.env
    has_ssh: bool = True
    user: str = ""
    wrapper: str = ""  # mpilaunch's own command, for other nodes
    python: str = ""  # and its interpreter
    injected: str = ""  # the directory of the files that the job's own Python runs
    unfound: tuple[int, ...] = ()  # where the launcher's programs begin that PATH does not lead to
    expect: Optional[int] = None  # --expect; a singleton is 1
    stalled: tuple[str, ...] = ()  # paths that did not answer
    trouble: str = ""  # an error of mpilaunch's own, after which a part of these facts is missing
    changes_break_mpi: bool = False  # a trial failed with the plan's changes, and passed without them
    is_watched: bool = True  # what cannot be checked before the job will be checked while it runs
    delegated: Delegated = Delegated()
    has_limit: bool = False  # --timeout or --stall-timeout

    @property
    def is_rank(self) -> bool:
        return self.position is Position.RANK

    @property
    def is_visible(self) -> bool:
        return bool(self.programs) and all(program.visible for program in self.programs)

    @property
    def libraries(self) -> list[Library]:
        return [program.library for program in self.programs if program.library]

    @property
    def uses_mpi(self) -> bool:
        return any(program.use is MpiUse.CERTAIN for program in self.programs)

    @property
    def spans_nodes(self) -> bool:
        return self.reach is Reach.OTHER_NODES

    @property
    def is_confined(self) -> bool:
        return self.reach is Reach.HERE

    @property
    def stays_here(self) -> bool:
        """Whether all of the command, as far as its own words show, sees this node's paths."""
        command = self.command
        return self.is_confined and not (command.container or command.submits or command.is_remote)

    @property
    def has_unread_calls(self) -> bool:
        return Hint.UNFOLLOWED in self.hints

    @property
    def may_submit(self) -> bool:
        return Hint.SUBMITS_JOBS in self.hints

    @property
    def may_spread(self) -> bool:
        """More cautious than the command's reach, for settings that do harm on another node."""
        if self.position in (Position.RANK, Position.DAEMON):
            return False
        is_hinted = Hint.OTHER_NODES in self.hints
        return self.position is Position.HOOK or not self.is_confined or self.has_other_nodes or is_hinted

    @property
    def may_start_container(self) -> bool:
        return self.command.container or Hint.CONTAINER in self.hints or self.has_unread_calls

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What the first program gets, with the command line's own additions."""
        return {**environ, **self.command.added_variables(self.command.programs[0])}
