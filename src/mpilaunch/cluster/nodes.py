"""Finding out which other nodes a job has, from its processes here."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping

from mpilaunch.cluster.ask import Nodes
from mpilaunch.integrations import launchers, schedulers
from mpilaunch.integrations.schedulers.base import RunningJob
from mpilaunch.model.machine import Allocation
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system.processes import Process


def of(job: Mapping[str, str], members: Iterable[Process], peers: Iterable[str], environ: Mapping[str, str]) -> Nodes:
    """`job` is the job's environment, and the peers are the addresses that its launchers here are connected to."""
    allocation = schedulers.allocation(job)
    if hosts := schedulers.get(allocation.scheduler).hosts(job):
        is_only_this = hosts == os.uname().nodename.partition(".")[0]
        return Nodes() if is_only_this else Nodes(((allocation, hosts),))
    # Outside an allocation, a scheduler's launcher has made one of its own.
    sessions = {each.session for each in members if each.name in launchers.REMOTE_PROCESS_NAMES}
    if not sessions:
        return Nodes(hosts=tuple(peers))
    machine = LocalMachine(environ)
    started = [
        (its_allocation, each.hosts)
        for its_allocation, each in _running_jobs(machine)
        if each.session in sessions and each.submit_host == machine.hostname.partition(".")[0]
    ]
    return Nodes(tuple(started), tuple(peers))


def of_allocation(job_id: str, environ: Mapping[str, str]) -> Nodes:
    """For a job that the user names by the scheduler's id."""
    jobs = _running_jobs(LocalMachine(environ))
    return Nodes(tuple((allocation, job.hosts) for allocation, job in jobs if job_id in (job.id, job.array_id)))


def of_user(environ: Mapping[str, str]) -> Nodes:
    return Nodes(tuple((allocation, job.hosts) for allocation, job in _running_jobs(LocalMachine(environ))))


def _running_jobs(machine: LocalMachine) -> Iterator[tuple[Allocation, RunningJob]]:
    for scheduler in schedulers.ALL:
        for job in scheduler.running_jobs(machine):
            yield Allocation(scheduler.name, job.id), job
