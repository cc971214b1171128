"""Finding a job's ranks among this node's processes, from /proc alone.

It does not matter whether a script, a package or a container started them. Several processes have a rank's
variables, such as a shell above it and its loader workers below; the one that communicates stands for it.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Mapping, Sequence

from mpilaunch.integrations import frameworks, launchers, mpi, schedulers
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model.watch import JoinState, Question, RankView
from mpilaunch.processes import identity, notes, own_ranks, roles
from mpilaunch.processes.roles import Member
from mpilaunch.state import marker
from mpilaunch.system import linux, processes, sockets, threads
from mpilaunch.system.processes import Process

_FRAMEWORK_THREADS = ("gloo_", "pt_gloo", "pt_nccl")  # how the names of torch.distributed's own threads begin
_GLOO_WORKER, _OTHER_BACKENDS = "pt_gloo", ("pt_nccl", "pt_xccl")
_SLEEPS_AT_START = 2  # of a thread that has never been given work
_STARTING_SECONDS = 3
_MOST_LONE = 8
_OURS = (*roles.HELPER_NAMES, "mpilaunch")
_TASK_PARENTS = tuple(scheduler.task_parent for scheduler in schedulers.ALL if scheduler.task_parent)


def member(process: Process) -> Member:
    return identity.member(process, variables(process.pid))


def variables(pid: int) -> dict[str, str]:
    """Those that it was started with. Empty if they are lost, or we may not read them."""
    return processes.intact_environ(pid) or notes.variables(pid)


def with_lost_environ(found: Collection[int]) -> Process | None:
    """A process of the user's that a launcher has started, and whose variables are lost. It may be any rank.

    Those pids are of the ranks that have been found. Another job's process counts too: only variables would tell.
    """
    for pid, process in processes.table().items():
        if pid in found or process.is_exiting or not is_ours(process) or variables(pid):
            continue
        above = list(processes.ancestors(pid))
        was_started = any(roles.may_start_ranks(parent) or parent.name.startswith(_TASK_PARENTS) for parent in above)
        if was_started and not any(parent.pid in found for parent in above):
            return process
    return None


def is_meant(member: Member, question: Question) -> bool:
    """The marker travels with sbatch, so it counts only within the same allocation."""
    allocation = schedulers.allocation(member.environ).id
    if member.launch in question.launches and member.rank.job_key:
        return True
    if allocation != question.allocation:
        return False
    if not (question.jobs or question.launches):
        return bool(allocation)
    return not set(question.jobs).isdisjoint(marker.jobs(member.environ))


def is_ours(process: Process) -> bool:
    """One with a host name and a network of its own is on another node, which answers for it."""
    is_apart = all(
        linux.read_link(f"/proc/{process.pid}/ns/{kind}") != linux.read_link(f"/proc/self/ns/{kind}")
        for kind in ("uts", "net")
    )
    return processes.identity(process.pid)[0] == os.getuid() and not is_apart


def _all_ours() -> list[Member]:
    return [member(process) for process in processes.table().values() if is_ours(process)]


def members(question: Question, also: Iterable[int] = ()) -> list[Member]:
    """One look at all of the user's processes."""
    pids = set(also)
    return placed([member for member in _all_ours() if member.process.pid in pids or is_meant(member, question)])


def placed(found: Collection[Member], joining: Collection[int] = ()) -> list[Member]:
    """Return them with the launches of the ranks that their program has started itself.

    `joining` are the pids that have been seen in init_process_group. Before rank 0 is there, nothing else shows that.
    """
    return own_ranks.placed(found, own_ranks.OwnRanks().find(found, joining))


def launcher_names(found: Iterable[Member]) -> list[str]:
    """One for each launcher among them. srun has a fork of itself, which starts nothing."""
    candidates = (member.process for member in found)
    return [process.name for process in candidates if roles.is_launcher(process) and not process.is_fork]


def without_job_id(question: Question, known: Iterable[Member]) -> list[Member]:
    """The user's further ranks that name no job of mpilaunch's, with their children. They may be any job's."""
    pids = {os.getpid(), *(member.process.pid for member in known)}
    found = [member for member in _all_ours() if member.process.pid not in pids]
    found = [member for member in found if member.may_be_rank and not marker.jobs(member.environ)]
    if question.allocation:
        found = [member for member in found if schedulers.allocation(member.environ).id == question.allocation]
    return [member for member in with_descendants(found) if member.process.pid not in pids]


def with_descendants(found: Collection[Member]) -> list[Member]:
    """A child's work is the job's, even if it has other variables, or none."""
    pids = {member.process.pid for member in found}
    further = map(processes.read, sorted(processes.descendants(*pids) - pids))
    return [*found, *(member(process) for process in further if process)]


def view(member: Member) -> RankView:
    """Which library it has loaded, and whether it has joined the others."""
    pid, info = member.process.pid, member.place or member.rank.info
    maps = processes.maps(pid)
    library, join_state = mpi.mapped(maps), JoinState.UNKNOWN
    launcher = launchers.OWN_PROGRAM if member.place else launchers.get(member.rank.launcher)
    if library.name and launcher.starts_mpi:
        join_state = library.join_state(maps, member.environ, _child_names(pid))
        # MPI_Finalize hangs up too, but only after it has unmapped its segments. Hence the second look.
        if join_state is JoinState.UNKNOWN and library.has_started(maps) and talks_to_pmix(member) is False:
            join_state = JoinState.ALONE if library.has_started(processes.maps(pid)) else join_state
        # A node's only rank may map no segment. It connects early in MPI_Init, which may yet fail while it is young.
        elif join_state is JoinState.LOADED and member.process.age > _STARTING_SECONDS and talks_to_pmix(member):
            join_state = JoinState.JOINED
    names = threads.names(pid)
    # A program may find the others without any variable of ours. Then its rank 0 shows by the store that it serves.
    can_meet = frameworks.can_meet(member.environ) or any(name.startswith(own_ranks.STORE_THREAD) for name in names)
    if join_state is not JoinState.ALONE and any(name.startswith(_FRAMEWORK_THREADS) for name in names):
        join_state = JoinState.JOINED
    elif join_state is JoinState.UNKNOWN and (not launcher.starts_mpi or can_meet):
        join_state = JoinState.LOADED
    return RankView(
        member.launch, info.rank, info.size, os.uname().nodename, pid, launcher.name, library.name, join_state
    )


def has_unused_group(pid: int) -> bool:
    """Return whether its only process groups are Gloo's, and have run no collective. Each would wake one of these."""
    names = threads.others(pid)
    workers = [thread for thread, name in names.items() if name.startswith(_GLOO_WORKER)]
    if not workers or any(name.startswith(_OTHER_BACKENDS) for name in names.values()):
        return False
    return sum(threads.status(thread).sleeps for thread in workers) <= _SLEEPS_AT_START * len(workers)


def talks_to_pmix(member: Member) -> bool | None:
    """Whether it has a connection to the PMIx server that its variables name. Any other address is unknown."""
    ports = _pmix_ports(member)
    if not (ports and processes.descriptors(member.process.pid)):
        return None
    return not ports.isdisjoint(link.peer_port for link in sockets.of(member.process.pid))


def _pmix_ports(member: Member) -> set[int]:
    addresses = [value for name, value in member.environ.items() if name.startswith("PMIX_SERVER_URI")]
    found = [re.search(r";tcp[46]://.*:(\d+)$", address) for address in addresses]
    return {int(match[1]) for match in found if match} if all(found) else set()


def links_to_launcher(found: Sequence[Member]) -> dict[int, int]:
    """Return, by pid, the descriptor on which each of one launch's ranks talks to it. Some may have none."""
    ports = _pmix_ports(found[0])
    to_pmix = {f"socket:[{link.inode}]" for link in (sockets.table() if ports else ()) if link.peer_port in ports}
    links = {}
    for member in found:
        inherited = member.environ.get(launchers.CONNECTION_VARIABLE)
        for fd, target in processes.descriptors(member.process.pid).items():
            if target in to_pmix or (not ports and str(fd) == inherited and target.startswith("socket:")):
                links[member.process.pid] = fd
    return links


def _child_names(pid: int) -> list[str]:
    children = map(int, linux.read(f"/proc/{pid}/task/{pid}/children").split())
    return [child.name for child in map(processes.read, children) if child]


def representatives(views: Mapping[int, RankView], found: Mapping[int, Member]) -> list[RankView]:
    """One process for each rank: the one that has come furthest with the others, and among equals the oldest."""
    preference = [JoinState.JOINED, JoinState.ALONE, JoinState.CUT_OFF, JoinState.LOADED, JoinState.UNKNOWN]

    def order(rank: RankView) -> tuple[int, bool, int, int]:
        process = found[rank.pid].process
        is_script = is_shell(process.name) or process.name.endswith(".sh")
        return preference.index(rank.join_state), is_script, process.start, process.pid

    best: dict[tuple[str, int], RankView] = {}
    for candidate in sorted(views.values(), key=order):
        best.setdefault((candidate.launch, candidate.rank), candidate)
    return [best[key] for key in sorted(best)]


def of(found: Iterable[Member], joining: Collection[int] = ()) -> list[RankView]:
    known = list(found)
    if joining or not any(member.place for member in known):
        known = placed(known, joining)
    candidates = {member.process.pid: member for member in known if member.may_be_rank}
    return representatives({pid: view(member) for pid, member in candidates.items()}, candidates)


def lone(found: Collection[Member]) -> list[RankView]:
    """For a job without ranks: each of its programs, as the only rank of a launch of its own.

    A process that is no Python and has children, such as a shell or `timeout`, only stands above them.
    """
    current = filter(None, (processes.read(member.process.pid) for member in found))
    alive = {process.pid: process for process in current if process.alive and process.name not in _OURS}
    children: dict[int, list[Process]] = {}
    for process in alive.values():
        children.setdefault(process.ppid, []).append(process)
    queue, programs = [process for process in alive.values() if process.ppid not in alive], []
    for process in queue:
        if process.pid in children and "python" not in os.path.basename(linux.read_link(f"/proc/{process.pid}/exe")):
            queue += children[process.pid]
        else:
            programs.append(process)
    host = os.uname().nodename
    return [
        RankView(f"{process.pid}@{process.start}", 0, 1, host, process.pid, "", name=process.name)
        for process in programs[:_MOST_LONE]
    ]
