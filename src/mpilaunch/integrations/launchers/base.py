"""The interface of a launcher. Lists of options are names without dashes, separated by white space.

The defaults claim as little as possible, so a new launcher needs only its name, its commands and its syntax.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from mpilaunch.integrations.end_report import EndReport
from mpilaunch.integrations.machine import Machine, is_this_host
from mpilaunch.integrations.mpi.base import Starter
from mpilaunch.integrations.syntax import Syntax
from mpilaunch.model.enums import Hint, Reach, Recovery
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.leftovers import Segment
from mpilaunch.model.machine import Node
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import Command, Library, ParsedOption, Plugins, Program, Variables
from mpilaunch.model.rank import Ancestor, Rank, RankInfo
from mpilaunch.model.start import Layout, Order, Policy
from mpilaunch.text import whole_number

Edits = dict[tuple[int, int], list[str]]  # where words of the command line go, and what comes instead


class RankVariables(NamedTuple):
    sign: str  # tells this launcher's ranks from others'
    rank: str
    size: str = ""
    local_rank: str = ""
    local_size: str = ""

    @classmethod
    def beginning(cls, prefix: str) -> RankVariables:
        return cls(*(prefix + name for name in ("RANK", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")))


class Forwarding(NamedTuple):
    """What it takes to start mpilaunch in front of a launcher's daemons."""

    payload: str  # the argument of --forwarded
    reason: str
    origin: str
    dropped: list[ParsedOption]  # the launcher adds those of its options that must leave the command line


class TrialLaunch(NamedTuple):
    """How a launcher starts a trial in place of the job."""

    options: list[str]
    ranks: int  # 0 if the launcher decides
    has_all_options: bool = True  # none that may matter was left out


class Logins(NamedTuple):
    hosts: list[str]
    daemon: str  # where it is on this node
    searches_path: bool  # the launcher gives the remote shell only the daemon's name


class LaunchOrigin(NamedTuple):
    """What a rank can tell of its launch. It is the same for all ranks."""

    host: str = ""  # where the launcher runs
    number: int = 0  # no other launcher that is running there has it: a port, or a pid
    first_host: str = ""  # where rank 0 runs


class Mismatch(NamedTuple):
    rule: str
    message: str
    evidence: tuple[str, ...]
    fix: str


class CommandLine:
    """What kind of launcher it is, and how its command line is read."""

    name = ""  # in facts and recorded cases
    title = ""  # in messages

    commands: tuple[str, ...] = ()  # such as "srun", "flux run", or a module for `python -m`
    syntax = Syntax()
    size_options = ""
    host_options = ""  # name other hosts, or may lead to them
    remote_options = ""  # say how other hosts are reached
    setting_options = ""  # set a variable or a parameter, or name a file of them
    start_up_options = ""  # bear on whether start-up works, so a trial keeps them
    program_file_options = ""  # list the programs in a file
    own_lookup_options = ""  # have it look up, copy or wrap the program in a way of its own
    separates_programs = False  # it takes several programs, with `:` between them
    runs_python = False  # its program is a script for its own interpreter
    # Where several launchers share a command, they are told apart by their files.
    real_name = ""  # a part of its executable's real name
    companion = ""  # a program that is installed beside it

    starts_mpi = True  # false for a training launcher, which also chooses threads and devices itself
    may_start_mpirun = False  # it starts no MPI, but a setting can have it start an mpirun
    is_remote = False  # it hands the job to a scheduler or a server
    is_mpirun = False  # it starts the ranks itself, so MPI's start-up can be tried here
    wraps_ranks = False  # mpilaunch can be put in front of its programs
    mismatch_rule = "launcher-mismatch"
    own_starter: Starter | None = None
    gives_session_directories = False  # its daemons make one on each node
    hint_words: Mapping[Hint, tuple[str, ...]] = {}
    variable_prefixes: tuple[str, ...] = ()  # of the variables that tune it
    one_launch_variables: tuple[str, ...] = ()  # the endings of variables that hold for no inner launch

    forwards_environment = True  # to other nodes, unasked
    carrier = "MPILAUNCH_SECRETS"  # a name under which a variable reaches its ranks, and is on no command line
    published_prefixes: tuple[str, ...] = ()  # it copies such variables to its daemons' command lines

    def exported(self, options: Sequence[ParsedOption]) -> Variables:
        """The variables that its options give the ranks."""
        return ()

    def starts_container(self, command: Command) -> bool:
        return False

    def python_words(self, command: Command, program: Program, environ: Mapping[str, str]) -> tuple[str, ...] | None:
        """The arguments for its own interpreter; None if the program is a command."""
        if not self.runs_python or command.option("no-python"):
            return None
        return ("-m", *program.argv) if command.option("m", "module") else program.argv

    def starts_ranks_as_children(self, command: Command, environ: Mapping[str, str]) -> bool:
        """For one that runs Python: whether each rank is a new process that it starts itself, with its variables."""
        return False

    def size(self, command: Command, environ: Mapping[str, str]) -> int | None:
        return command.ranks

    def fills_allocation(self, facts: Facts) -> bool:
        """Whether it will start one rank for each of the allocation's slots."""
        return False

    def first_host(self, facts: Facts, machine: Machine) -> str:
        """Where rank 0 will run; empty if that is unknown."""
        return ""

    def local_size(self, facts: Facts, environ: Mapping[str, str]) -> int | None:
        return facts.size if facts.stays_here else None

    def reach(self, facts: Facts, machine: Machine) -> Reach:
        """HERE takes proof: a launcher that says so must know every place that it takes hosts from."""
        if self.is_remote:
            return Reach.HERE if facts.allocation.id and not facts.has_other_nodes else Reach.OTHER_NODES
        return Reach.OTHER_NODES if self.names_other_hosts(facts.command, machine.hostname) else Reach.UNKNOWN

    def names_other_hosts(self, command: Command, hostname: str) -> bool:
        values = ("".join(option.values) for option in command.options if option.name in self.host_options.split())
        return not all(is_this_host(host, hostname) for value in values for host in value.split(","))

    def offers_other_nodes(self, environ: Mapping[str, str]) -> bool:
        """Whether these variables would give it other hosts, if a script started it later."""
        return False


class Starting(CommandLine):
    """How `-n` writes its command line."""

    def can_start(self, layout: Layout) -> bool:
        """Whether it can be told to place ranks that way. `-n N` is all that MPI's launchers agree on."""
        return self.starts_mpi and not layout.is_placed

    def options_for(self, order: Order) -> list[str]:
        return ["-n", str(order.layout.ranks)]

    def options_for_one_rank_on_each(self, hosts: Sequence[str]) -> list[str]:
        # A launcher that has `-hosts` takes one name for `-host`, and fills a node before it goes on to the next.
        placing = ["-ppn", "1", "-hosts"] if "hosts" in self.host_options.split() else ["-host"]
        return [*placing, ",".join(hosts), "-n", str(len(hosts))]

    def variables_for(self, order: Order) -> dict[str, str]:
        return {}

    def overwritten(self, order: Order) -> dict[str, str]:
        """The user's variables that it would replace in the ranks, and that must be set there again."""
        return {}

    def unset_for(self, order: Order) -> list[str]:
        """The variables that it would take for options, and must not."""
        return []

    def program_words(self, argv: Sequence[str]) -> list[str]:
        """What follows its options."""
        return list(argv)

    def binding(self, facts: Facts, environ: Mapping[str, str]) -> Policy:
        """How it will place the ranks on a node."""
        return Policy(unknown=self.title) if self.starts_mpi else Policy()


class Ranks:
    """How its ranks and its own processes are known, and how they end."""

    rank_variables: RankVariables | None = None
    proof_variable = ""  # others export its rank variables too, for programs that read them, but not this one
    identity_signs: tuple[str, ...] = ()  # with one of these set, a process has inherited a rank's identity
    identity_variables: tuple[str, ...] = ()  # they make up that identity; tuning variables are not among them
    identity_prefixes: tuple[str, ...] = ()
    rank_details: tuple[str, ...] = ()  # the other variables that differ among the ranks of a node
    task_variables: tuple[str, ...] = ()  # they make a singleton look like one of its tasks
    job_variables: tuple[str, ...] = ()  # together they are the same for all ranks of a job
    node_variables: tuple[str, ...] = ()  # and with these, for those on one node
    rank_parents: tuple[str, ...] = ()  # its processes that stand in for a job id, where the variables are not enough
    first_task_tmpdir = ""  # where TMPDIR is not set, it gives this one to a node's first task, and none to the others
    ranks_need_exec = False  # a process between it and a rank can change the status that it reports
    abort_request = ""  # sent on a rank's PMI connection, it has the launcher exit with that {status}
    ignores_exit_status = False  # the others go on after a rank that never used MPI has failed, whatever its options
    kills_at_once = True  # after a failure; else the other ranks get a TERM first, and time to act on it
    timeout_statuses: tuple[int, ...] = ()  # with which it exits when it has ended the job at a time limit of its own
    daemon_uses_read = False  # on its sockets, and not recv(), so inotify tells when it has got a message
    reaction_seconds = 1  # after a failure, it is given so long to act by itself
    ranks_lead_sessions = True  # else each leads only a process group
    ranks_share_stderr = False  # else each writes to a pipe
    leaves_orphans = True  # its ranks may outlive it
    kills_ranks_on_term = False  # it gives them no time to save their work
    # Patterns for its arguments and its or a rank's NAME=VALUE, with which a rank's death is not the job's end.
    restart_settings = ""
    survival_settings = ""
    end_reports: tuple[EndReport, ...] = ()  # how it tells of their ends

    process_names: tuple[str, ...] = ()  # how their names begin
    daemon_names: tuple[str, ...] = ()
    hanging_daemons: tuple[str, ...] = ()  # they can hang over a rank that is ended in MPI_Finalize
    inner_daemon = ""  # runs below another daemon, and survives when that one is killed
    carries_daemons = False  # other launchers start their daemons through it
    death_pipe_options: tuple[str, ...] = ()  # a daemon's option whose value is a pipe from its owner
    link_arguments: tuple[str, ...] = ()  # a daemon with one of these has a connection to its launcher
    local_daemon_variables: tuple[str, ...] = ()  # a daemon with one of these is the launcher's own child
    segments: tuple[Segment, ...] = ()

    def read_rank(self, environ: Mapping[str, str]) -> RankInfo | None:
        if not self.rank_variables or self.rank_variables.sign not in environ:
            return None
        rank, size, local_rank, local_size = (whole_number(environ.get(name)) for name in self.rank_variables[1:])
        return None if rank is None else RankInfo(rank, size, local_rank, local_size)

    def node_number(self, environ: Mapping[str, str]) -> int | None:
        """That of a rank's node among the job's, if it tells."""
        return None

    def stale_rank(self, environ: Mapping[str, str], rank: Rank, ancestors: Sequence[Ancestor]) -> Rank | None:
        """If its variables are here, but were only inherited: a Rank that says why."""
        return None

    def job_key(self, environ: Mapping[str, str], parent: Ancestor | None) -> list[str]:
        """What all ranks of one job have in common, on all nodes. The parent is the nearest of `rank_parents`."""
        return [environ.get(name, "") for name in self.job_variables]

    def origin(self, environ: Mapping[str, str], above: Sequence[Ancestor]) -> LaunchOrigin:
        """From a rank's variables, and the launchers' processes above it."""
        return LaunchOrigin()


class Launcher(Starting, Ranks):
    """How a launch is checked and planned. It is asked as the command, and also from inside one of its ranks."""

    def plugins(self, command: Command, machine: Machine) -> Plugins:
        return Plugins()

    def needs_host_address(self, facts: Facts) -> bool:
        """Whether it looks up this host's name."""
        return False

    def inspect_node(self, facts: Facts, node: Node, machine: Machine) -> Node:
        return node

    def starter(self, facts: Facts, environ: Mapping[str, str]) -> Starter | None:
        return self.own_starter

    def mismatch(self, facts: Facts, library: Library, environ: Mapping[str, str], relaunch: str) -> Mismatch:
        """Say that the library cannot reach it. `relaunch` is the fix that leaves the choice to `mpilaunch -n`."""
        seen = [f"{self.title} started this process"] if facts.is_rank else []
        message = "the launcher and the program's MPI library cannot talk to each other"
        return Mismatch(self.mismatch_rule, message, (f"it loads {library.label}", *seen), relaunch)

    def check(self, facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Finding]:
        yield from ()

    def is_given_address(self, command: Command, environ: Mapping[str, str]) -> bool:
        """Whether the user has told it how other nodes reach this one."""
        return False

    def trial(self, facts: Facts, *, everywhere: bool) -> TrialLaunch | None:
        """None if it cannot be tried. Unless everywhere, the trial must stay on this node."""
        return None

    def once_on_each_node(self, facts: Facts, failed_host: str) -> list[str] | None:
        """Options that start one process on each of the job's nodes, the way the job's are started. None if none do.

        If the host of the first failure is known, that one is enough.
        """
        return None

    def forwarding(self, names: Sequence[str]) -> str:
        """The options that give these variables to the ranks on every node."""
        return ""

    def withholds_environment(self, command: Command, environ: Mapping[str, str]) -> str:
        """The setting because of which its ranks do not get the user's variables, even on this node."""
        return ""

    def logins(self, facts: Facts, machine: Machine) -> Logins | None:
        """How it reaches other nodes, if that is with plain ssh."""
        return None

    def ends_all_at_first_failure(self, command: Command, environ: Mapping[str, str]) -> bool:
        return not self.is_remote

    def recovery(self, argv: Sequence[str], environ: Mapping[str, str]) -> Recovery:
        """What it has been told to do about a dead rank. A word of the program's may match too, which ends nothing."""
        words = " ".join([*argv, *map("=".join, environ.items())])
        if self.restart_settings and re.search(self.restart_settings, words):
            return Recovery.RESTARTS
        return (
            Recovery.GOES_ON if self.survival_settings and re.search(self.survival_settings, words) else Recovery.NONE
        )

    def blocker(self, argv: Sequence[str], machine: Machine) -> Finding | None:
        """For one of its processes that has started nothing so far: what it will wait for in vain, if anything."""
        return None

    def leads_off_node(self, variable: str) -> bool:
        """Whether a trial that must stay on this node has to do without the variable."""
        return False

    def repair(self, plan: Draft, facts: Facts) -> None:
        """Make changes without which the job could not start."""

    def places_ranks(self, plan: Draft, facts: Facts) -> bool:
        """Whether the user has told it where ranks go, or what they are bound to."""
        return False

    def binds_to_one_core(self, ranks: int) -> bool:
        """Whether it does so by default."""
        return False

    def unbind(self, plan: Draft, facts: Facts, reason: str, origin: str) -> None:
        pass

    def wrap_daemons(self, plan: Draft, facts: Facts, forwarding: Forwarding) -> bool:
        """Start mpilaunch in front of its daemons. Return whether their ranks will get the profile that way."""
        return False

    def forward_by_name(self, plan: Draft, facts: Facts, names: Sequence[str]) -> tuple[Edits, list[str]]:
        """Have it take its own values of these variables to all ranks. Also return those for which that is seen to."""
        return {}, []

    def admit_carrier(self, command: Command, environ: Mapping[str, str]) -> Edits:
        """Exempt the carrier where the user has told it to hold variables back."""
        return {}

    def lookup_obstacle(self, command: Command, environ: Mapping[str, str]) -> str:
        """What has it start the program in a way of its own, so that nothing may be put in front."""
        option = command.option(*self.own_lookup_options.split(), *self.program_file_options.split())
        return option.words[0] if option else ""

    def options_for_wrapped(self, command: Command, program: Program, environ: Mapping[str, str]) -> list[str]:
        """Options that keep it from noticing that its program is now a wrapper."""
        return []

    def without_parameters(self, daemon_argv: Sequence[str], values: Sequence[str]) -> list[str]:
        """Its daemon's command line, without the forwarded parameters that have one of these values."""
        return list(daemon_argv)
