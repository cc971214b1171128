"""The interface of a batch scheduler."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpilaunch.integrations import host_lists
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.machine import Allocation
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import Command
from mpilaunch.model.start import Slots
from mpilaunch.text import short_host, whole_number


class RunningJob(NamedTuple):
    id: str
    array_id: str  # as a user would type it
    hosts: str  # as ranges
    submit_host: str
    session: int  # of the process that asked for it
    is_batch: bool
    allocation: Allocation  # the parts of a heterogeneous job all have the id that its ranks know

    def is_named(self, name: str) -> bool:
        return name in (self.id, self.array_id, self.allocation.id)


class JobQueue(NamedTuple):
    """Where a job runs, and on whose account."""

    partition: str = ""  # or queue
    account: str = ""
    qos: str = ""
    features: tuple[str, ...] = ()  # those that it asks of its nodes


def counted(hosts: Iterable[str]) -> tuple[Slots, ...]:
    """From a list that names each host once for each of its slots."""
    return tuple(Slots(host, count, count) for host, count in Counter(hosts).items())


def summed(pairs: Iterable[Sequence[str]]) -> tuple[Slots, ...]:
    """From pairs of a host and a number of slots. A host may come several times."""
    return counted(pair[0] for pair in pairs if len(pair) > 1 for _ in range(whole_number(pair[1]) or 0))


class Scheduler:
    name = ""
    job_variables: tuple[str, ...] = ()  # the first that is set holds the job's id
    index_variable = ""  # tells the elements of an array apart, if they share that id
    array_variables: tuple[str, ...] = ()  # if each has an id of its own: the array's id, and the element's index
    node_count_variables: tuple[str, ...] = ()
    host_variables: tuple[str, ...] = ()  # launchers take their hosts from these
    variable_prefixes: tuple[str, ...] = ()  # of all variables by which a launcher notices it
    step_variable = ""  # in a task of its launcher
    queue_variable = ""
    account_variable = ""
    qos_variable = ""
    node_variables: tuple[str, ...] = ()  # those by which `node_features` finds this node; the first is its name
    tmpdir_variable = ""  # names a directory that it makes for the job, where that is not TMPDIR
    default_tmpdir = ""  # the TMPDIR that it sets where the user has chosen none
    submit_commands: tuple[str, ...] = ()  # these return while the job goes on, or has not begun
    submit_hints: tuple[str, ...] = ()  # words in a script which suggest that it submits a job
    task_parent = ""  # its process that starts a task, and kills all that is left when the task ends
    node_daemon = ""  # its daemon on each node, if that loads hwloc
    node_daemon_settings = ""  # where that daemon's environment is set
    configuration_variable = ""  # tells its commands which cluster to ask
    rival_variables: tuple[str, ...] = ()  # with these, its launcher refuses to be told the ranks for each node
    launcher = ""  # its own, by its name in integrations.launchers

    def job_id(self, environ: Mapping[str, str]) -> str:
        return next((environ[name] for name in self.job_variables if environ.get(name)), "")

    def has_other_nodes(self, environ: Mapping[str, str]) -> bool:
        """Whether a launcher that is given no hosts may still use other nodes."""
        count = next((environ[name] for name in self.node_count_variables if environ.get(name)), None)
        if count is not None:
            return count != "1"
        return any(environ.get(name) for name in self.host_variables)

    def slots(self, machine: Machine) -> tuple[Slots, ...]:
        """The allocation's nodes, in its own order. Empty if they are unknown."""
        return ()

    def with_cpus(self, slots: tuple[Slots, ...], machine: Machine) -> tuple[Slots, ...]:
        """Those with their CPUs, where that takes a question to its server."""
        return slots

    def own_threads(self, environ: Mapping[str, str]) -> int:
        """The value of OMP_NUM_THREADS if it has set that itself, as it does whether or not it is asked. Else 0."""
        return 0

    def is_on_this_node_alone(self, machine: Machine) -> bool:
        """For a scheduler that lists a job's hosts, but does not count them."""
        if any(map(machine.environ.get, self.node_count_variables)):
            return False
        hosts = {short_host(slots.host) for slots in self.slots(machine)}
        return hosts == {short_host(machine.hostname)}

    def placement(self, machine: Machine) -> JobQueue:
        """Of the job that we are in."""
        queue, account, qos = (
            machine.environ.get(name, "") for name in (self.queue_variable, self.account_variable, self.qos_variable)
        )
        return JobQueue(queue, account, qos)

    def requested(self, command: Command, environ: Mapping[str, str]) -> JobQueue | None:
        """Of the job that the command will make, if it is this scheduler's launcher outside an allocation."""
        return None

    def node_features(self, machine: Machine) -> tuple[str, ...]:
        return ()

    def has_chosen_tasks(self, environ: Mapping[str, str]) -> bool:
        """Whether the user has asked for those tasks. If not, they only follow from the CPUs."""
        return True

    def asked_tasks(self, environ: Mapping[str, str]) -> int:
        """The number of processes that the job has asked for. 0 if its slots may be meant for threads."""
        return 0

    def is_task(self, environ: Mapping[str, str]) -> bool:
        """Whether its own tool has started us beside the batch script, as it may on each node."""
        return False

    def can_submit(self, machine: Machine) -> bool:
        """Whether a job could be submitted from this machine."""
        return any(machine.which(command.split()[0]) for command in self.submit_commands)

    def parts(self, environ: Mapping[str, str]) -> list[tuple[Allocation, str]]:
        """Each with its hosts, if the job has several allocations. `hosts` then names only some of its nodes."""
        return []

    def hosts(self, environ: Mapping[str, str]) -> str:
        """The allocation's nodes as ranges, if `on_each_node` can reach them."""
        return ""

    def asked_hosts(self, machine: Machine) -> str:
        """The same, where no variable lists them, and it has to be asked."""
        return ""

    def first_host(self, machine: Machine) -> str:
        """For a rank: the first of its job's nodes."""
        return host_lists.first(self.hosts(machine.environ))

    def addresses(self, node: str, machine: Machine) -> list[str]:
        """What one of its nodes is called on the network, where its own name for it is no host's."""
        return []

    def skipped_epilog(self, machine: Machine) -> Finding | None:
        """If mpilaunch's epilog is installed on this node in a place where it is never run."""
        return None

    def running_jobs(self, machine: Machine, *, everyones: bool = False) -> list[RunningJob]:
        """By default, the user's own. This asks the controller."""
        return []

    def may_use(self, job: RunningJob, session: int, argv: Sequence[str], machine: Machine) -> bool:
        """Whether a launcher that runs here, outside any allocation, may have its ranks in that job."""
        return False

    def launcher_pids(self, job_id: str, machine: Machine) -> set[int] | None:
        """Of the launchers on this host that have ranks in that job. None if the controller does not tell."""
        return None

    def client_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """The variables with which to run its commands."""
        return dict(environ)

    def configuration_of_daemon(self, argv: Sequence[str], environ: Mapping[str, str]) -> str:
        """The file that a `node_daemon` was told to read. Empty if it reads the usual one."""
        return ""

    def is_parent_in(self, title: str, job_id: str) -> bool:
        """Whether a `task_parent` with this command line belongs to that job."""
        return False

    def has_run_out_of_time(self, job_id: str, machine: Machine) -> bool:
        """Whether it is ending that job for its time limit."""
        return False

    def cluster(self, machine: Machine) -> str:
        """Return the name of the cluster that its commands would ask. Empty if that is not known."""
        return ""

    def proof_of_failure(self, job_id: str, step: str, moment: float, machine: Machine) -> str:
        """Return its word that the step which ran at that moment has failed. Without a step's id, any counts."""
        return ""

    def proof_of_end(self, job_id: str, machine: Machine) -> str | None:
        """The controller's word that a job has ended; empty if it may run, and None if there was no answer."""
        return None

    def on_each_node(
        self, job: Allocation, nodes: int, words: Sequence[str], machine: Machine
    ) -> tuple[list[str], dict[str, str]]:
        """The command and the environment that run these words once on each node, beside the job's own tasks."""
        raise NotImplementedError

    def on_nodes(
        self, job: Allocation, hosts: Sequence[str], words: Sequence[str], machine: Machine
    ) -> tuple[list[str], dict[str, str]]:
        """The same for some of the job's nodes."""
        raise NotImplementedError

    def repair(self, plan: Draft, facts: Facts) -> None:
        """Undo what an outer job left in the environment that would break this command."""

    def check(self, facts: Facts, environ: Mapping[str, str]) -> Iterator[Finding]:
        yield from ()

    def check_lone_rank(self, facts: Facts, argv: Sequence[str], gpus: int, *, is_waiting: bool) -> Finding | None:
        """For a job's only process, which waits for others in torch.distributed, or has formed a group of one."""
        return None
