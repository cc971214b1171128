"""What `mpilaunch ps` shows: the surveyed processes, grouped into jobs."""

from __future__ import annotations

import os
import pwd
import re
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import psutil

from mpilaunch import masking
from mpilaunch.clean import clean_all, survey_files, survey_processes, verdict
from mpilaunch.clean.guard import guarded
from mpilaunch.front import own_process
from mpilaunch.integrations import mpi, schedulers
from mpilaunch.model.enums import ItemKind, Position, ProcessRole, Word
from mpilaunch.model.leftovers import Segment, Whereabouts
from mpilaunch.model.machine import STATE_BASES, Host
from mpilaunch.model.outcome import Item
from mpilaunch.processes import ranks, roles, waits
from mpilaunch.processes.roles import Member
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.state import record, state_dirs
from mpilaunch.system import files, hidden, mounts, processes, sockets
from mpilaunch.system.processes import Process

_Note = Callable[[Item], None]
_SECONDS = 60
_TORCH_MAPPING = rb"/libtorch_cpu\.so"
_KEPT = ("PATH", "LANG", "SLURM_CONF")


class JobState(Word):
    LIVE = "live"
    DEADLOCKED = "deadlocked"
    ORPHANED = "orphaned"
    LINGERING = "lingering"  # its command has ended, but not what that left running


class JobView(NamedTuple):
    id: str | None  # the same on all of its nodes; None for a job that mpilaunch did not start
    pid: int | None
    command: list[str]
    state: JobState
    ranks: int
    daemons: int
    age: float
    memory_bytes: int
    segment_bytes: int
    pids: list[int]
    waits: list[waits.Connection]
    wrappers: tuple[int, ...] = ()  # the pids of its launches
    uid: int = 0
    allocation: str = ""  # the scheduler's id for the job that it is in


def jobs(here: Host, known: Iterable[Segment], note: _Note, *, all_users: bool = False) -> list[JobView]:
    """`note` is told of each record or process that could not be examined."""
    sizes = {found.path: found.stat.st_size for found in survey_files.segments(known)}
    snapshot = ProcessSnapshot()
    uids = clean_all.users(filter(mounts.is_local, STATE_BASES)) if all_users else [here.uid]
    views: list[JobView] = []
    for uid in uids:
        with guarded(note, ItemKind.PROCESS, f"the processes of user {uid}", uid):
            views += [view._replace(uid=uid) for view in _of_user(snapshot, here._replace(uid=uid), sizes, note)]
    return sorted(views, key=lambda view: -view.age)


def _of_user(snapshot: ProcessSnapshot, here: Host, sizes: dict[str, int], note: _Note) -> list[JobView]:
    views = list(_wrapped(snapshot, here, sizes, note))
    # A job that is wrapped twice shows once, as the outer one.
    views = [view for view in views if not (view.pids and any(set(view.pids) < set(other.pids) for other in views))]
    taken = {pid for view in views for pid in view.pids}
    return [*views, *_unwrapped(snapshot, here, sizes, taken, note)]


def _unwrapped(
    snapshot: ProcessSnapshot, here: Host, sizes: dict[str, int], taken: set[int], note: _Note
) -> Iterator[JobView]:
    """One job for each topmost launcher, daemon, rank or MPI process whose pid no wrapped job has taken."""
    own = snapshot.owned_by(here.uid)
    named = [p for p in own if roles.is_launcher(p) or roles.is_daemon(p)]
    named = [p for p in named if "--question" not in processes.argv(p.pid)]  # our own way to other nodes
    adopted = [p for p in own if survey_processes.looks_adopted(snapshot, p) and _is_rank(snapshot, p)]
    with_mpi = snapshot.having_loaded(mpi.LIBRARY_MAPPING, here.uid)
    seeds = {p.pid: p for p in named + adopted + with_mpi if p.pid not in taken}
    groups = _own_groups(snapshot, here.uid, taken | {p.pid for p in snapshot.with_descendants(seeds.values())})
    for group in groups:
        with guarded(note, ItemKind.PROCESS, group[0].name, here.uid, group[0].pid):
            yield _view(snapshot, [p for p in group if p.pid not in taken], JobState.LIVE, sizes)
    below = {p.pid for seed in seeds.values() for p in snapshot.with_descendants(snapshot.children(seed.pid))}
    for root in (seed for seed in seeds.values() if seed.pid not in below):
        with guarded(note, ItemKind.PROCESS, root.name, here.uid, root.pid):
            members = [process for process in snapshot.with_descendants([root]) if process.pid not in taken]
            is_orphan = _is_orphan(snapshot, root, adopted=survey_processes.looks_adopted(snapshot, root))
            yield _view(snapshot, members, JobState.ORPHANED if is_orphan else JobState.LIVE, sizes)


def _own_groups(snapshot: ProcessSnapshot, uid: int, taken: set[int]) -> list[list[Process]]:
    """Return the processes of each launch whose ranks a program has started itself."""
    with_torch = [snapshot.member(p) for p in snapshot.having_loaded(_TORCH_MAPPING, uid) if p.pid not in taken]
    launches: dict[str, list[Process]] = {}
    for member in sorted(ranks.placed(with_torch), key=lambda member: member.process.start):
        if member.place and member.place.is_rank:
            launches.setdefault(member.launch, []).append(member.process)
    return list(map(snapshot.with_descendants, launches.values()))


def _wrapped(snapshot: ProcessSnapshot, here: Host, sizes: dict[str, int], note: _Note) -> Iterator[JobView]:
    for held in record.each(state_dirs.of_user(here.uid, thorough=True), here.uid):
        with guarded(note, ItemKind.RECORD, held.path, held.uid), suppress(record.Unreadable):
            job = held.read()
            if not job.launches or verdict.whereabouts(job, here) is not Whereabouts.HERE:
                continue
            if job.launches[0].position == Position.HOOK:  # a batch job need not be an MPI job
                continue
            # With --exec the launch itself is the command.
            commands = [job.commands.get(pid, (pid, start)) for pid, start in job.unended]
            running = [
                snapshot.processes[pid]
                for pid, start in commands
                if pid in snapshot.processes and snapshot.uid(pid) == here.uid and processes.is_alive(pid, start)
            ]
            proven, doubtful = survey_processes.marked_roots(snapshot, job)
            roots = [process for process in proven + doubtful if process.name not in roles.HELPER_NAMES]
            orphaned = not roots or any(_is_orphan(snapshot, process, adopted=True) for process in roots)
            if running or any(hidden.exists(pid) for pid, _ in commands):
                state = JobState.DEADLOCKED if job.is_deadlocked else JobState.LIVE
            elif not orphaned or (not roots and _lingers_unseen(held)):
                state = JobState.LINGERING
            else:
                state = JobState.ORPHANED
            view = _view(snapshot, snapshot.with_descendants(running + roots), state, sizes)
            first = job.launches[0]
            age = processes.age_of(first.start)
            view = view._replace(wrappers=tuple(pid for pid, _ in job.unended))
            yield view._replace(id=job.global_id, command=view.command or [first.program], age=age)


def _lingers_unseen(held: record.Record) -> bool:
    """What another group's job has left running shows no marker to us, but its clean-up daemon keeps the lock."""
    return os.geteuid() != 0 and os.fstat(held.fd).st_gid != os.getegid() and not held.take()


def _is_rank(snapshot: ProcessSnapshot, process: Process) -> bool:
    return survey_processes.examine(snapshot, process, adopted=True).role is ProcessRole.RANK


def _is_orphan(snapshot: ProcessSnapshot, process: Process, *, adopted: bool) -> bool:
    return verdict.process(survey_processes.examine(snapshot, process, adopted=adopted), wrapped=True).remove


def _view(snapshot: ProcessSnapshot, members: list[Process], state: JobState, sizes: dict[str, int]) -> JobView:
    members = [process for process in members if process.name not in (own_process.AGENT_NAME, own_process.WITNESS_NAME)]
    maps = {process.pid: processes.maps(process.pid) for process in members}
    daemons = list(filter(roles.is_daemon, members))
    others = [process for process in members if not (roles.is_daemon(process) or roles.is_launcher(process))]
    # A rank counts for as long as any of its processes lives, even a worker.
    placed = ranks.placed(list(map(snapshot.member, others)))
    rank_numbers = {_rank_key(member) for member in placed if member.launch}
    singletons = [
        process for process in others if not process.is_fork and re.search(mpi.LIBRARY_MAPPING, maps[process.pid])
    ]
    mapped = {os.fsdecode(path) for text in maps.values() for path in re.findall(rb" (/dev/shm/\S+)\n", text)}
    return JobView(
        id=None,
        pid=members[0].pid if members else None,
        command=masking.masked_words(processes.argv(members[0].pid), snapshot.environ(members[0].pid))
        if members
        else [],
        state=state,
        ranks=len(rank_numbers) or len(singletons),
        daemons=len(daemons),
        age=members[0].age if members else 0,
        memory_bytes=sum(map(_memory, members)),
        segment_bytes=sum(sizes.get(path, 0) for path in mapped),
        pids=[process.pid for process in members],
        allocation=schedulers.allocation(snapshot.environ(members[0].pid)).id if members else "",
        waits=_x_server_waits(members, others, maps),
    )


def _rank_key(member: Member) -> tuple[str, int]:
    return (member.launch, member.place.rank) if member.place else ("", member.rank.info.rank)


def _x_server_waits(members: list[Process], programs: list[Process], maps: dict[int, bytes]) -> list[waits.Connection]:
    """hwloc's GL plugin connects to X displays while MPI starts, and hangs on a listener that is none."""
    probing = [
        process for process in members if b"/hwloc_gl" in maps[process.pid] or b"/libXNVCtrl" in maps[process.pid]
    ]
    if not probing or any(mpi.is_initialised(maps[process.pid]) for process in programs):
        return []
    return [wait for wait in waits.connections(probing) if wait.port in sockets.X_PORTS]


def _memory(process: Process) -> int:
    with suppress(psutil.Error):
        return psutil.Process(process.pid).memory_info().rss
    return 0


def output_as_user(uid: int, words: Sequence[str], environ: Mapping[str, str], more_seconds: float) -> str:
    """What mpilaunch prints for that user; empty if it fails. The user could have tampered with it.

    A job's processes decide which files are read for their stacks, and which nodes are asked. Root must trust neither.
    """
    with suppress(KeyError, OSError, subprocess.SubprocessError):
        user = pwd.getpwuid(uid)
        done = subprocess.run(
            [files.own_command(), *words],
            env={**{name: environ[name] for name in _KEPT if name in environ}, "HOME": user.pw_dir},
            user=uid,
            group=user.pw_gid,
            extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
            cwd="/",
            start_new_session=True,  # away from root's terminal
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS + more_seconds,
        )
        return os.fsdecode(done.stdout)
    return ""
