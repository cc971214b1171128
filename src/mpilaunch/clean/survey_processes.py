"""What each process is, and the evidence of whether anything still needs it."""

from __future__ import annotations

import os
import select
from typing import NamedTuple

from mpilaunch.clean import kinds
from mpilaunch.integrations import launchers, mpi, schedulers
from mpilaunch.model.enums import ProcessRole
from mpilaunch.model.leftovers import WorkerActivity
from mpilaunch.processes import roles
from mpilaunch.processes.roles import Member
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.state.record import Job
from mpilaunch.system import linux, processes, sockets
from mpilaunch.system.processes import Process

_CONNECT_SECONDS = 60  # a daemon that is younger may not have reached its launcher yet


class SuspectProcess(NamedTuple):
    process: Process
    role: ProcessRole
    adopted: bool = False  # its parent is dead
    is_connected: bool | None = None  # a daemon's pipe or link to its owner is open; None if that is unknown
    has_children: bool = False
    activity: WorkerActivity = WorkerActivity.WORKING  # of a worker
    is_member: bool = True  # it is known to be the job's


class Roots(NamedTuple):
    """A job's processes whose parent is dead."""

    proven: list[Process]
    doubtful: list[Process]  # on their way out, so without a marker; they may be anyone's


def marked_roots(snapshot: ProcessSnapshot, job: Job) -> Roots:
    """The marker alone proves nothing, since it travels with sbatch.

    An orphan always passes to a rank's parent or to one of mpilaunch's ancestors, none of which can be the true
    parent of a process of this job once its commands have ended.
    """
    first = min(launch.start for launch in job.launches)
    reapers = {1, *(pid for launch in job.launches for pid in launch.ancestors)}
    allocations = {launch.allocation for launch in job.launches}
    latest = max(launch.start for launch in job.launches)

    # hidepid hides other users' processes. A reaper's pid may have passed to a younger process.
    adopters = {pid for pid in reapers if pid not in snapshot.processes or snapshot.processes[pid].start <= latest}
    adopters.update(_waiting_parents(snapshot, job))
    adopted = [process for pid in sorted({os.getpid(), *adopters}) for process in snapshot.children(pid)]
    us = {os.getpid(), *(ancestor.pid for ancestor in processes.ancestors())}
    marked = [
        process
        for process in snapshot.marked(job.id, job.uid, job.first_start)
        if schedulers.allocation(snapshot.environ(process.pid)).id in allocations
    ]
    orphans = [process for process in adopted if process.start >= first and process.pid not in us]
    return Roots(
        [process for process in marked if process in orphans],
        [process for process in orphans if snapshot.uid(process.pid) in (job.uid, None) and snapshot.is_going(process)],
    )


def _waiting_parents(snapshot: ProcessSnapshot, job: Job) -> list[int]:
    """A rank's parent outlives its command until the agent has cleaned up, and has the command's orphans meanwhile."""
    starts = {pid: process.start for pid, process in snapshot.processes.items()}
    return [
        parent
        for parent, (command, start) in job.commands.items()
        if parent in starts and starts[parent] <= start and starts.get(command) != start
    ]


def had_ended(snapshot: ProcessSnapshot, job: Job) -> bool:
    """Whether nothing of the job was left when that snapshot was taken. Nothing of it can then have started since."""
    if not job.first_start or any(launch.start >= snapshot.began for launch in job.launches):
        return False
    # Without a first tick, this reads all of the user's environments at once, while the table is fresh.
    if snapshot.marked(job.id, job.uid):
        return False
    for pid, start in [(launch.pid, launch.start) for launch in job.launches] + [*job.unended, *job.commands.values()]:
        if pid in snapshot.processes and snapshot.processes[pid].start == start:
            return False
    return not marked_roots(snapshot, job).doubtful


def examine(snapshot: ProcessSnapshot, process: Process, *, adopted: bool, stderr: str = "") -> SuspectProcess:
    """Return its role as far as that is proven. What only looks like a rank is OTHER."""
    member = snapshot.member(process)
    role = roles.role(member)
    if role is ProcessRole.DAEMON:
        suspect = _daemon(snapshot, process, processes.argv(process.pid), adopted)
    elif role is ProcessRole.RANK and not _is_proven_rank(member, stderr):
        suspect = SuspectProcess(process, ProcessRole.OTHER, adopted)
    else:
        suspect = SuspectProcess(process, role, adopted)
    # A process that began to exit meanwhile has lost its arguments and its environment, so all of the above
    # may be wrong. That is why its state is read last.
    now = processes.read(process.pid)
    return suspect if now and not now.is_exiting else SuspectProcess(process, ProcessRole.EXITING, adopted)


def daemons(snapshot: ProcessSnapshot, uid: int) -> list[SuspectProcess]:
    named = filter(roles.is_daemon, snapshot.processes.values())
    return [
        examine(snapshot, daemon, adopted=looks_adopted(snapshot, daemon))
        for daemon in named
        if processes.identity(daemon.pid)[0] == uid
    ]


def looks_adopted(snapshot: ProcessSnapshot, process: Process) -> bool:
    """For processes of unwrapped jobs, whose ancestors were not recorded."""
    parent = snapshot.processes.get(process.ppid)
    if not parent or parent.name in kinds.REAPERS:
        return bool(parent) or process.ppid == 1
    # In a container, pid 1 may be the launcher itself, or the Python whose worker this is.
    names = (parent.name, os.path.basename(linux.read_link("/proc/1/exe")))
    return (
        parent.pid == 1 and process.name not in names and not any(n.startswith(launchers.PROCESS_NAMES) for n in names)
    )


def _daemon(snapshot: ProcessSnapshot, process: Process, argv: list[str], adopted: bool) -> SuspectProcess:
    pipes = [value for option, value in zip(argv, argv[1:]) if option in kinds.DEATH_PIPE_OPTIONS]
    if pipes:
        return SuspectProcess(process, ProcessRole.DAEMON, adopted, _pipe_has_writer(process.pid, pipes[0]))
    if not any(word in kinds.LINK_ARGUMENTS for word in argv):
        return SuspectProcess(process, ProcessRole.DVM, adopted)
    links = sockets.of(process.pid)
    states = {link.state for link in links}
    if sockets.ESTABLISHED in states:
        return SuspectProcess(process, ProcessRole.DAEMON, adopted, True)
    if any(name in snapshot.environ(process.pid) for name in kinds.LOCAL_DAEMON_VARIABLES):
        return SuspectProcess(process, ProcessRole.DAEMON, adopted, not adopted)  # mpiexec itself started it
    settled = sockets.CLOSE_WAIT in states or process.age > _CONNECT_SECONDS
    known = settled and any(processes.descriptors(process.pid).values()) and os.path.exists("/proc/net/tcp")
    return SuspectProcess(
        process, ProcessRole.DAEMON, adopted, False if known else None, bool(snapshot.children(process.pid))
    )


def _pipe_has_writer(pid: int, number: str) -> bool | None:
    target = linux.read_link(f"/proc/{pid}/fd/{number}") if number.isdigit() else ""
    if not target.startswith("pipe:") or (fd := processes.open_descriptor(pid, int(number), target)) is None:
        return None
    try:
        poll = select.poll()
        poll.register(fd, select.POLLHUP)  # unlike a read, this takes nothing out of the pipe
        return not poll.poll(0)
    finally:
        os.close(fd)


def _is_proven_rank(member: Member, stderr: str) -> bool:
    """A rank's children have its variables too, and may have been meant to outlive it."""
    process, launcher = member.process, launchers.get(member.rank.launcher)
    if not launcher.leaves_orphans:
        return False
    if launcher.starts_mpi and mpi.is_initialised(processes.maps(process.pid)):
        return True
    # Before MPI_Init, a rank shows by the process group and the stderr that its launcher gave it.
    leads = process.group == process.pid and (process.session == process.pid) == launcher.ranks_lead_sessions
    target = linux.read_link(f"/proc/{process.pid}/fd/2")
    attached = target.startswith("pipe:") or (launcher.ranks_share_stderr and target == stderr)
    return leads and attached and not process.ignores_hangup
