"""Finding out which other nodes a job has, from its processes here."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from mpilaunch.cluster.ask import Nodes
from mpilaunch.integrations import launchers, schedulers
from mpilaunch.integrations.schedulers.base import RunningJob
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import processes
from mpilaunch.system.processes import Process


class Finder:
    """For one job. It remembers what the scheduler has said of the job's launchers."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._machine = LocalMachine(environ)
        self._proven: dict[tuple[int, int], str] = {}  # a launcher's job, by its pid and start

    def find(self, job: Mapping[str, str], members: Iterable[Process], peers: Iterable[str]) -> Nodes:
        """From the job's variables, its processes, and the addresses that its launchers here are connected to."""
        allocation = schedulers.allocation(job)
        scheduler = schedulers.get(allocation.scheduler)
        if scheduler.has_parts(job) and (parts := of_allocation(allocation.id, self._machine.environ)):
            return parts
        if hosts := scheduler.hosts(job):
            is_only_this = hosts == os.uname().nodename.partition(".")[0]
            return Nodes() if is_only_this else Nodes(((allocation, hosts),))
        # Outside an allocation, a scheduler's launcher has made one of its own, or has been told which to use.
        remote = [each for each in members if each.name in launchers.REMOTE_PROCESS_NAMES and not each.is_fork]
        jobs = _running_jobs(self._machine) if remote else []
        # The user's other jobs must be left out, since a question would make a step in each.
        used = {job_id for launcher in remote for job_id in self._jobs_of(launcher, jobs)}
        return _of_jobs(each for each in jobs if each.allocation.id in used)._replace(hosts=tuple(peers))

    def _jobs_of(self, launcher: Process, jobs: Sequence[RunningJob]) -> list[str]:
        """Its own job once that is proven. Until then, those of which the scheduler has not told."""
        key = (launcher.pid, launcher.start)
        if key in self._proven:
            return [self._proven[key]]
        argv, untold = processes.argv(launcher.pid), []
        for job in jobs:
            scheduler = schedulers.get(job.allocation.scheduler)
            if not scheduler.may_use(job, launcher.session, argv, self._machine):
                continue
            pids = scheduler.launcher_pids(job.id, self._machine)
            if pids is None:
                untold.append(job.allocation.id)
            elif launcher.pid in pids:
                self._proven[key] = job.allocation.id
                return [job.allocation.id]
        return untold


def of_allocation(job_id: str, environ: Mapping[str, str]) -> Nodes:
    """For a job that is named by the scheduler's id."""
    return _of_jobs(job for job in _running_jobs(LocalMachine(environ)) if job.is_named(job_id))


def of_user(environ: Mapping[str, str]) -> Nodes:
    return _of_jobs(_running_jobs(LocalMachine(environ)))


def _of_jobs(jobs: Iterable[RunningJob]) -> Nodes:
    return Nodes(tuple((job.allocation, job.hosts) for job in jobs))


def _running_jobs(machine: LocalMachine) -> list[RunningJob]:
    return [job for scheduler in schedulers.ALL for job in scheduler.running_jobs(machine)]
