"""Whether this process is a rank. Its variables are not enough, since every child of a rank inherits them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.rank import Ancestor, Rank
from mpilaunch.processes import roles
from mpilaunch.processes.roles import Member
from mpilaunch.system import linux, processes
from mpilaunch.system.processes import Process
from mpilaunch.text import digest


def gather(environ: Mapping[str, str]) -> Rank:
    rank = launchers.read_rank(environ)
    family = list(processes.ancestors()) if rank.launcher else []
    ancestors = [Ancestor(process.pid, process.start, process.name, bool(process.terminal)) for process in family]
    for launcher in launchers.ALL:
        if stale := launcher.stale_rank(environ, rank, ancestors):
            return stale
    if rank.protocols and (owner := _initialised_ancestor(environ, family)):
        return Rank(stale="nested-mpi-env", evidence=f"{owner.label} is this rank and has called MPI_Init")
    return _with_keys(rank, environ, family)._replace(is_disconnected=_has_lost_connection(environ, family))


def of_process(pid: int, environ: Mapping[str, str]) -> Rank:
    """Of another process, by its variables."""
    rank = launchers.read_rank(environ)
    return _with_keys(rank, environ, processes.ancestors(pid) if launchers.get(rank.launcher).rank_parents else ())


def member(process: Process, environ: dict[str, str]) -> Member:
    rank = of_process(process.pid, environ)
    return Member(process, environ, rank, launch_of(rank))


def launch_of(rank: Rank) -> str:
    """Return the id that all ranks of one launch have, on all nodes."""
    return digest(rank.job_key or rank.launcher) if rank.launcher else ""


def launchers_above() -> list[Ancestor]:
    """The launchers and daemons above this process, the nearest first."""
    return [_with_arguments(ancestor) for ancestor in processes.ancestors() if roles.may_start_ranks(ancestor)]


def _with_arguments(process: Process) -> Ancestor:
    return Ancestor(process.pid, process.start, process.name, False, tuple(processes.argv(process.pid)))


def _with_keys(rank: Rank, environ: Mapping[str, str], family: Iterable[Process]) -> Rank:
    launcher = launchers.get(rank.launcher)
    above = next((process for process in family if process.name in launcher.rank_parents), None)
    parent = above and _with_arguments(above)
    on_all_nodes = launcher.job_key(environ, parent)
    # Launches on different nodes may have the same variables, as each default torchrun of a task farm does.
    if any(on_all_nodes) and rank.info.size and rank.info.size == rank.info.local_size:
        # So may two that follow each other on one node.
        on_all_nodes += [os.uname().nodename, f"{parent.pid}@{parent.start}" if parent else ""]
    on_this_node = [environ.get(name, "") for name in launcher.node_variables]
    on_this_node.append(f"{parent.pid}@{parent.start}" if parent else "")
    return rank._replace(job_key=_key(rank, on_all_nodes), node_key=_key(rank, on_all_nodes + on_this_node))


def _key(rank: Rank, parts: Sequence[str]) -> str:
    return "\n".join([rank.launcher, *parts]) if any(parts) else ""


def _initialised_ancestor(environ: Mapping[str, str], family: list[Process]) -> Process | None:
    """A process above us that is the same rank as we seem to be, and has used that up."""
    for ancestor in family:
        theirs = processes.environ(ancestor.pid)
        is_same_rank = all(theirs.get(name) == environ.get(name) for name in launchers.RANK_IDENTITY)
        if not is_same_rank or roles.is_daemon(ancestor):
            break
        if mpi.is_initialised(processes.maps(ancestor.pid)):
            return ancestor
    return None


def _has_lost_connection(environ: Mapping[str, str], family: list[Process]) -> bool:
    """Python's subprocess closes descriptors, and the number may since have gone to another socket."""
    name = launchers.CONNECTION_VARIABLE
    number = environ.get(name, "")
    if not (family and number.isdigit()):
        return False
    ours = linux.read_link(f"/proc/self/fd/{number}")
    if not ours.startswith("socket:"):
        return True
    # A parent that is the same rank still has the real one.
    parent = family[0]
    if roles.may_start_ranks(parent) or processes.environ(parent.pid).get(name) != number:
        return False
    theirs = linux.read_link(f"/proc/{parent.pid}/fd/{number}")
    return theirs.startswith("socket:") and theirs != ours
