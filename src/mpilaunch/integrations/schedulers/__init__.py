"""The registry of batch schedulers."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers.base import JobQueue, Scheduler
from mpilaunch.integrations.schedulers.flux import Flux
from mpilaunch.integrations.schedulers.grid_engine import GridEngine
from mpilaunch.integrations.schedulers.lsf import Lsf
from mpilaunch.integrations.schedulers.others import HOST_LIST, Others
from mpilaunch.integrations.schedulers.pbs import Pbs
from mpilaunch.integrations.schedulers.slurm import Slurm
from mpilaunch.model.machine import Allocation
from mpilaunch.model.program import Command

# Where one runs inside another, the first that has a job counts.
_KNOWN: tuple[Scheduler, ...] = (Slurm(), Pbs(), Flux(), Lsf(), GridEngine())
_OTHERS = Others()
ALL = (*_KNOWN, _OTHERS)
_BY_NAME = {scheduler.name: scheduler for scheduler in ALL}
_KNOWN_PREFIXES = tuple(prefix for scheduler in _KNOWN for prefix in scheduler.variable_prefixes)

WITH_HOOKS = Slurm.name  # the records that a hook has made are of this one's jobs
SUBMIT_COMMANDS = tuple(command for scheduler in ALL for command in scheduler.submit_commands)


def get(name: str) -> Scheduler:
    return _BY_NAME.get(name) or Scheduler()


def allocation(environ: Mapping[str, str]) -> Allocation:
    for scheduler in ALL:
        if job_id := scheduler.job_id(environ):
            return Allocation(scheduler.name, job_id)
    return Allocation()


def is_in_job(environ: Mapping[str, str], name: str) -> bool:
    """Where an array's elements share an id, the name of one is `ID.INDEX`, and the id alone names none."""
    found = allocation(environ)
    index = environ.get(get(found.scheduler).index_variable, "")
    is_element = index.isdigit() and index != "0"
    return bool(found.id) and (name == f"{found.id}.{index}" or (name == found.id and not is_element))


def has_other_nodes(environ: Mapping[str, str], machine: Machine | None = None) -> bool:
    """A known scheduler's lists of hosts are left to it, since with the machine it can tell a job on one node."""
    unclaimed = {name: value for name, value in environ.items() if not name.startswith(_KNOWN_PREFIXES)}
    return _OTHERS.has_other_nodes(unclaimed) or any(
        scheduler.has_other_nodes(environ) and not (machine and scheduler.is_on_this_node_alone(machine))
        for scheduler in _KNOWN
    )


def is_own_variable(name: str) -> bool:
    """Whether a launcher might notice a scheduler, or learn of hosts, by this variable."""
    return name.startswith(_KNOWN_PREFIXES + _OTHERS.variable_prefixes) or bool(HOST_LIST.search(name))


def placement_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Those of the variables by which a profile is matched."""
    names = [
        (scheduler.queue_variable, scheduler.account_variable, scheduler.qos_variable, *scheduler.node_variables)
        for scheduler in ALL
    ]
    return {name: environ[name] for own in names for name in own if environ.get(name)}


def placement(machine: Machine) -> JobQueue:
    return next((found for scheduler in ALL if any(found := scheduler.placement(machine))), JobQueue())


def requested(command: Command, environ: Mapping[str, str]) -> JobQueue | None:
    return next((found for scheduler in ALL if (found := scheduler.requested(command, environ))), None)


def node_features(machine: Machine) -> tuple[str, ...]:
    return tuple(feature for scheduler in ALL for feature in scheduler.node_features(machine))


def node_name(environ: Mapping[str, str]) -> str:
    """In a task, the name by which its scheduler knows this node."""
    return next((environ[name] for scheduler in ALL for name in scheduler.node_variables[:1] if environ.get(name)), "")
