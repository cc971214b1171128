"""Which nodes `--nodes` means, and how each is reached."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.errors import Error
from mpilaunch.integrations import host_lists, schedulers
from mpilaunch.model.machine import Allocation
from mpilaunch.nodes import finder
from mpilaunch.state import marker
from mpilaunch.state.machine import LocalMachine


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
        for job in finder.running_jobs(environ, everyones=all_users)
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
