"""Finding nodes, and how each is reached: a job's from its processes here, or those that `--nodes` means."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Mapping, Sequence

from mpilaunch.errors import Error
from mpilaunch.integrations import host_lists, launchers, schedulers
from mpilaunch.integrations.schedulers.base import RunningJob, Scheduler
from mpilaunch.model.machine import Allocation
from mpilaunch.nodes import shells
from mpilaunch.nodes.ask import Nodes
from mpilaunch.nodes.shells import RemoteShell
from mpilaunch.state import marker
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import processes
from mpilaunch.system.processes import Process
from mpilaunch.text import short_host

_CONTROLLER_SECONDS = 10
# An answer is reused for this many times as long as it took, so that a slow controller does not hold up every question.
_REUSE_FACTOR = 10


class Finder:
    """For one job. It remembers what the scheduler has said of the job's launchers, and their remote shells."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._proven: dict[tuple[int, int], str] = {}  # a launcher's job, by its pid and start
        self._found, self._found_for, self._found_until = Nodes(), set[tuple[int, int]](), 0.0
        self._shells: dict[str, RemoteShell] = {}  # by host
        self._asked_hosts = ""

    def note_shells(self, members: Iterable[Process]) -> None:
        """Call it while the launcher runs. Its nodes are also asked after it has ended."""
        self._shells |= {shell.host: shell for shell in shells.among(members)}

    @property
    def logged_in_hosts(self) -> list[str]:
        return list(self._shells)

    def proven(self, found: Nodes) -> tuple[tuple[Allocation, str], ...]:
        """Return those of the allocations in which the controller has shown one of the job's launchers."""
        return tuple(pair for pair in found.allocations if pair[0].id in self._proven.values())

    def find(self, job: Mapping[str, str], members: Sequence[Process], peers: Iterable[str]) -> Nodes:
        """From the job's variables, its processes, and the addresses that its launchers here are connected to."""
        allocation = schedulers.allocation(job)
        scheduler = schedulers.get(allocation.scheduler)
        if parts := scheduler.parts(job):
            return Nodes(tuple(parts))
        remote = [
            process for process in members if process.name in launchers.REMOTE_PROCESS_NAMES and not process.is_fork
        ]
        if not self._asked_hosts and (remote or scheduler.is_task(job)):
            self._asked_hosts = scheduler.asked_hosts(_client(scheduler, job))
        if hosts := scheduler.hosts(job) or self._asked_hosts:
            is_only_this = hosts == short_host(os.uname().nodename)
            return Nodes() if is_only_this else Nodes(((allocation, hosts),))
        # Outside an allocation, a scheduler's launcher has made one of its own, or has been told which to use.
        self.note_shells(members)
        found = self._of_launchers(remote) if remote else Nodes()
        return found._replace(hosts=tuple(dict.fromkeys(peers)), shells=tuple(self._shells.values()))

    def _of_launchers(self, remote: Sequence[Process]) -> Nodes:
        began, keys = time.monotonic(), {(process.pid, process.start) for process in remote}
        if keys != self._found_for or began > self._found_until:
            self._found, self._found_for = self._ask_controller(remote), keys
            now = time.monotonic()
            self._found_until = now + _REUSE_FACTOR * (now - began)
        return self._found

    def _ask_controller(self, remote: Sequence[Process]) -> Nodes:
        """The user's other jobs must be left out, since a question would make a step in each."""
        jobs = running_jobs(self._environ)
        of_each = [self._jobs_of(launcher, jobs) for launcher in remote]
        used = {job_id for job_ids in of_each for job_id in job_ids}
        return _of_jobs(job for job in jobs if job.allocation.id in used)._replace(is_partial=not all(of_each))

    def _jobs_of(self, launcher: Process, jobs: Sequence[RunningJob]) -> list[str]:
        """Its own job. If the controller does not tell which that is, all that it may be."""
        key = (launcher.pid, launcher.start)
        if key in self._proven:
            return [job.allocation.id for job in jobs if job.allocation.id == self._proven[key]]
        argv = processes.argv(launcher.pid)
        untold: list[str] = []
        for job in jobs:
            scheduler = schedulers.get(job.allocation.scheduler)
            client = _client(scheduler, self._environ)
            if not scheduler.may_use(job, launcher.session, argv, client):
                continue
            # A controller that has not told of one job is not waited for again.
            pids = None if untold else scheduler.launcher_pids(job.id, client)
            if pids is None:
                untold.append(job.allocation.id)
            elif launcher.pid in pids:
                self._proven[key] = job.allocation.id
                return [job.allocation.id]
        return untold


def of_allocation(job_id: str, environ: Mapping[str, str]) -> Nodes:
    """For a job that is named by the scheduler's id."""
    return _of_jobs(job for job in running_jobs(environ) if job.is_named(job_id))


def of_user(environ: Mapping[str, str]) -> Nodes:
    return _of_jobs(running_jobs(environ))


def running_jobs(environ: Mapping[str, str], *, everyones: bool = False) -> list[RunningJob]:
    return [
        job
        for scheduler in schedulers.ALL
        for job in scheduler.running_jobs(_client(scheduler, environ), everyones=everyones)
    ]


def _client(scheduler: Scheduler, environ: Mapping[str, str]) -> LocalMachine:
    """Without the variables by which a user filters what the scheduler's commands show."""
    return LocalMachine(scheduler.client_environment(environ), timeout=_CONTROLLER_SECONDS)


def _of_jobs(jobs: Iterable[RunningJob]) -> Nodes:
    return Nodes(tuple((job.allocation, job.hosts) for job in jobs))


def routes(
    wanted: str, environ: Mapping[str, str], *, job: str | None = None, all_users: bool = False
) -> dict[str, Allocation]:
    """Each node, with the allocation whose scheduler can reach it. One that has none is reached with ssh.

    `job` is what `ps` was asked for: empty for all running jobs. Root does not start steps in other users' jobs.
    """
    try:
        known = _in_allocation(environ)
        if job is not None and (job or not known):
            known = _of_running_jobs("" if marker.is_job_id(job) else job, environ, all_users=all_users) or known
        hosts = list(known) if wanted == "all" else host_lists.expand(wanted)
    except ValueError as error:
        raise Error(f"--nodes: {error}") from None
    if not hosts:
        why = "'all' means the nodes of an allocation, and this is none" if wanted == "all" else "the list is empty"
        raise Error(f"--nodes: {why}; name the nodes, as in --nodes 'gpu[001-128]'")
    return {host: known.get(host, Allocation()) for host in hosts}


def _of_running_jobs(job_id: str, environ: Mapping[str, str], *, all_users: bool) -> dict[str, Allocation]:
    return {
        host: Allocation() if all_users else job.allocation
        for job in running_jobs(environ, everyones=all_users)
        if not job_id or job.is_named(job_id)
        for host in host_lists.expand(job.hosts)
    }


def _in_allocation(environ: Mapping[str, str]) -> dict[str, Allocation]:
    allocation = schedulers.allocation(environ)
    scheduler = schedulers.get(allocation.scheduler)
    if parts := scheduler.parts(environ):
        return {host: part for part, ranges in parts for host in host_lists.expand(ranges)}
    if ranges := scheduler.hosts(environ):
        return dict.fromkeys(host_lists.expand(ranges), allocation)
    listed = ",".join(slot.host for slot in scheduler.slots(LocalMachine(environ)))
    return dict.fromkeys(host_lists.expand(listed), Allocation())
