"""Finishing a wrapped job: for its parent, its clean-up daemon, the next launch and `clean` alike."""

from __future__ import annotations

import math
import os
import stat
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import NamedTuple

from mpilaunch.clean import leftovers, remove, socket_directories, survey_files, survey_processes, verdict, walk
from mpilaunch.clean.remove import Remover
from mpilaunch.clean.survey_files import Evidence, FoundFile, Surveyor
from mpilaunch.clean.survey_processes import Roots, SuspectProcess
from mpilaunch.clean.verdict import Verdict
from mpilaunch.model.enums import DirectoryKind, ItemKind, Keep, Position, ProcessRole
from mpilaunch.model.leftovers import Action, Readers, Segment, Shape, Whereabouts, WorkerActivity
from mpilaunch.model.machine import SHM, Host
from mpilaunch.model.outcome import Item
from mpilaunch.plan import places
from mpilaunch.processes import roles
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.state import record, state_dirs
from mpilaunch.state.record import Job, Launch, Record
from mpilaunch.system import files, hidden, mounts, processes
from mpilaunch.system.processes import Process

_SETTLE_SECONDS = 1.0  # healthy daemons and helpers end by themselves just after their owner
_DAEMON_SECONDS = 3.0  # orted first ends the ranks that were spawned, and sleeps twice for a second over it
_CARRIER_SECONDS = 10.0  # other nodes are cleaning up, and Slurm kills them when the batch script ends
_LONGEST_WAIT = 10.0  # over a worker; the clean-up daemon goes on with a longer one
_WHY_KEPT = {
    Keep.ALWAYS: "kept on request",
    Keep.IF_USED: "kept because it holds files",
    Keep.ON_FAILURE: "kept because its job failed",
}
_ROUNDS = 10  # ending a parent orphans its children, which are judged in the next round


class Leftovers(NamedTuple):
    """What has to end, or how long has to pass, before the job can be finished."""

    users: tuple[Process, ...] = ()
    seconds: float = 0

    @property
    def remain(self) -> bool:
        return bool(self.users) or self.seconds > 0


class EndScope(NamedTuple):
    """Which of a job's processes may be ended."""

    launch: Launch
    uid: int
    roots: Callable[[ProcessSnapshot], Roots]
    whole: bool = False  # all of them, whatever the profile says
    was_killed: bool = False  # the command died of a signal

    @property
    def scope(self) -> str:
        return "all" if self.whole else self.launch.processes


def end_processes(remover: Remover, ending: EndScope, first: ProcessSnapshot | None = None) -> list[Process]:
    """End the leftovers among the job's parentless processes, and return everything that lives on."""
    ended: set[int] = set()
    awaited: set[int] = set()
    for _ in range(_ROUNDS):
        members, suspects = _survey(remover, ending, first or ProcessSnapshot())
        first, planned = None, {action: list[SuspectProcess]() for action in Action}
        for suspect in (suspect for suspect in suspects if suspect.process.pid not in ended):
            was_awaited = remover.dry_run or suspect.process.pid in awaited
            scope = ending.scope if suspect.is_member else "none"
            planned[verdict.action(suspect, scope, was_awaited=was_awaited)].append(suspect)
        doomed = planned[Action.END]
        if passing := [suspect for suspect in planned[Action.WAIT] if not doomed or _goes_first(suspect)]:
            awaited.update(suspect.process.pid for suspect in passing)
            _wait_for(passing, remover, ending)
        elif doomed:
            ended.update(suspect.process.pid for suspect in doomed)
            remover.end([(suspect.process, _why_ended(suspect)) for suspect in doomed], ending.uid, ending.launch.grace)
            # The workers of a rank that we end lose their parent to a signal.
            if any(suspect.role is ProcessRole.RANK for suspect in doomed):
                ending = ending._replace(was_killed=True)
        else:
            break
    return [member for member in members if not (remover.dry_run and member.pid in ended)]


def _survey(
    remover: Remover, ending: EndScope, snapshot: ProcessSnapshot
) -> tuple[list[Process], list[SuspectProcess]]:
    """Return the processes that are, or may be, the job's, and those among them that have to be judged."""
    orphans, doubtful = ending.roots(snapshot)
    members = [member for member in snapshot.with_descendants(orphans) if member.pid != os.getpid()]
    # A fork server is only the nominal parent of its workers.
    servers = filter(roles.is_fork_server, orphans)
    orphans = [*orphans, *(worker for server in servers for worker in snapshot.children(server.pid))]
    suspects = [
        survey_processes.examine(snapshot, member, adopted=member in orphans, stderr=ending.launch.stderr)
        for member in members
        if (ending.scope == "all" or member in orphans)
        and (ending.uid == os.geteuid() or snapshot.uid(member.pid) == ending.uid)
    ]
    # An ssh ends after its launcher, so it is neither ended nor waited for while that lives.
    suspects = [suspect for suspect in suspects if suspect.role is not ProcessRole.CARRIER or suspect.adopted]
    workers = [suspect.process for suspect in suspects if suspect.role is ProcessRole.WORKER]
    if workers and ending.scope == "mpi":
        fellows = [member for member in members if not roles.is_helper(member)]
        found = remover.worker_monitor.judge(
            snapshot, workers, fellows, ending.launch.grace if ending.was_killed else None
        )
        suspects = [suspect._replace(activity=found.get(suspect.process.pid, suspect.activity)) for suspect in suspects]
    # An exiting process may be anyone's, so it is only waited for. If it leaves orphans of this job,
    # they show the job's marker in the next round.
    strangers = [SuspectProcess(process, ProcessRole.EXITING, is_member=False) for process in doubtful]
    return members + doubtful, suspects + strangers


def _goes_first(suspect: SuspectProcess) -> bool:
    """Return whether it is waited for before others are ended. A helper, for one, ends only after those."""
    return suspect.is_member and suspect.role not in (ProcessRole.HELPER, ProcessRole.WORKER)


def _why_ended(suspect: SuspectProcess) -> str:
    judged = verdict.process(suspect, wrapped=True)
    return judged.reason if judged.remove else "part of the job"


def _wait_for(passing: list[SuspectProcess], remover: Remover, ending: EndScope) -> None:
    """Each gets its own time, or a helper that stays for a live process would cost as much as the slowest ssh."""
    # A sweep has little time, and keeps most of it for ending what does not go by itself.
    began, longest = time.monotonic(), remover.within(math.inf) / 4
    for suspect in passing:
        seconds = min(_time_to_end(suspect, ending.launch.grace), longest)
        processes.wait_gone([suspect.process], began + seconds - time.monotonic())


def _time_to_end(suspect: SuspectProcess, grace: float) -> float:
    if suspect.activity is WorkerActivity.QUIET:
        return min(grace, _LONGEST_WAIT)
    if suspect.process.name in roles.CARRIERS:
        return _CARRIER_SECONDS
    # Only the job's parent knows that the owner has just died, and would report the daemon as a leak.
    is_fresh = suspect.role not in (ProcessRole.HELPER, ProcessRole.WORKER) and suspect.process.ppid == os.getpid()
    return _DAEMON_SECONDS if is_fresh else _SETTLE_SECONDS


def finish(
    held: Record,
    remover: Remover,
    here: Host,
    known: Sequence[Segment],
    *,
    survivors: list[Process] | None = None,
    pids: Iterable[int] = (),
    keep_failed: float = math.inf,
    proof: str = "",
    recent: ProcessSnapshot | None = None,
) -> Leftovers:
    """Clean up after a job whose record the caller holds alone.

    A parent that saw all of the job's processes passes the survivors, which spares a search for them.
    A recent snapshot does that too, if the job had ended by then.
    A batch job has no process at all between its steps, so the record that its hooks made needs a proof of its end.
    """
    try:
        job = held.read()
    except record.Unreadable as error:
        return _keep_record(remover, held, str(error))
    obstacle = _obstacle(job, here, is_over=bool(proof))
    if held.path.endswith(record.KEPT) and os.path.lexists(os.path.splitext(held.path)[0] + record.RUNNING):
        obstacle = "its job has been requeued, and uses the same directories"
    if obstacle:
        return _keep_record(remover, held, obstacle)
    left = Leftovers()
    is_fresh = held.path.endswith(record.RUNNING) or not held.path
    is_here = verdict.whereabouts(job, here) is Whereabouts.HERE
    if recent and is_here and survey_processes.had_ended(recent, job):
        survivors = []
    else:
        recent = None
    with remover.working_for(next((launch.allocation for launch in job.launches if launch.allocation), job.global_id)):
        if job.launches and is_fresh:
            snapshot = ProcessSnapshot()
            if survivors is None and is_here:
                roots = partial(survey_processes.marked_roots, job=job)
                ending = EndScope(job.launches[0], job.uid, roots, was_killed=job.was_killed)
                survivors = end_processes(remover, ending, snapshot)
            ended = [item.pid for item in remover.items if item.pid and item.removed]
            own = {*pids, *ended, *(pid for pid, _ in job.commands.values())} if is_here and not survivors else set()
            left = Leftovers(tuple(survivors or ()), _shared_files(remover, job, known, own, snapshot))
            if not remover.dry_run:
                _pass_on_wish(job)
        since = job.first_start if is_here else 0
        find_users = partial(_users, recent or ProcessSnapshot(), remover, held, since=since)
        return _directories(remover, held, job, left, find_users, keep_failed, proof)


def awaits_epilog(job: Job) -> bool:
    return bool(job.unended) and job.launches[0].position == Position.HOOK


def _pass_on_wish(job: Job) -> None:
    """A launch that was asked to keep its TMPDIR may have got it from a hook or an outer launch, which removes it."""
    borrowed = {
        launch.tmpdir
        for launch in job.launches
        if launch.is_keep_chosen and state_dirs.is_job_path(launch.tmpdir) and launch.tmpdir not in job.directories
    }
    if wish := verdict.keeps_tmp(job):
        for tmpdir in borrowed:
            name = os.path.basename(tmpdir).partition(".")[0] + record.RUNNING
            with remove.as_owner(job.uid):
                for state_dir in state_dirs.of_user(job.uid):
                    record.append(os.path.join(state_dir, name), "keep", wish=wish)


def discard(held: Record, remover: Remover, state_directories: list[str]) -> None:
    """Remove a damaged record that the caller holds alone, with the directories that bear its id.

    The record says nothing that could be trusted, so no process is ended, and any that may use them keeps them.
    """
    kinds_of_own = [kind for kind in DirectoryKind if kind is not DirectoryKind.LASTING]
    paths = [f"{directory}/{held.id}.{kind}" for directory in state_directories for kind in kinds_of_own]
    found = _existing(paths, held.uid)
    surveyor = Surveyor(remover.deadline)
    users = _users(surveyor.snapshot, remover, held, list(found))
    gone = [_delete_directory(remover, surveyor, path, status, users) for path, status in found.items()]
    judged = Verdict(True, "damaged") if all(gone) and not users else verdict.keep("its job may be running")
    remover.delete(ItemKind.RECORD, held.path, os.fstat(held.fd), judged)


def _keep_record(remover: Remover, held: Record, reason: str) -> Leftovers:
    remover.items.append(Item(ItemKind.RECORD, held.path, False, reason, held.uid))
    return Leftovers()


def _obstacle(job: Job, here: Host, *, is_over: bool) -> str:
    place = verdict.whereabouts(job, here)
    if place is Whereabouts.OTHER_HOST:
        return "it is another host's"
    if not all(mounts.answers(path) for launch in job.launches for path in launch.directories):
        return "the file system of its directories does not answer"
    if awaits_epilog(job) and place is not Whereabouts.EARLIER_BOOT and not is_over:
        return "its Slurm job has had no epilog, and is not known to have ended"
    if place is Whereabouts.OTHER_NAMESPACE and not all(
        Surveyor().sees_all(os.path.dirname(path)) for path in job.directories
    ):
        return "its job is in a PID namespace that is not visible from here"
    live = [
        pid
        for pid, start in (*job.unended, *job.commands.values())
        if pid != os.getpid() and hidden.may_be_alive(pid, start)
    ]
    return "its job is running" if place is Whereabouts.HERE and live else ""


def _shared_files(
    remover: Remover, job: Job, known: Sequence[Segment], own: set[int], earlier: ProcessSnapshot
) -> float:
    """Remove what appeared in shared directories during the job. Return how long the rest needs."""
    since = min(launch.time for launch in job.launches) - 0.02  # file times lag by a tick

    def is_new(found: FoundFile | socket_directories.SocketDirectory) -> bool:
        return found.stat.st_uid == job.uid and found.stat.st_mtime >= since

    def is_ours(evidence: Evidence) -> bool:
        kind, pid = evidence.found.segment, evidence.found.pid
        if pid in own or evidence.is_lookalike or not (own and pid and kind and evidence.sees_all):
            return pid in own
        # Its creator came after our command, and nobody is left who could read it.
        is_unreadable = kind.readers is Readers.REGISTERED and not evidence.reader.label
        return is_unreadable and min(own) < pid <= processes.last_pid()

    segments = _segments_since(since, known, has_failed=not job.succeeded)
    # Open MPI 5's singletons ignore the session directory that they are given, and use TMPDIR.
    bases = {launch.tmpdir for launch in job.launches if launch.tmpdir not in job.directories}
    # So does its mpirun, where it was not told of one. The job's own is then empty, or was never made.
    lacks_session = not job.succeeded and not any(
        files.entries(path) for path in job.directories if path.endswith(".session")
    )
    sessions: list[FoundFile] = []
    for base in filter(os.path.isabs, bases):
        if lacks_session:
            sessions += survey_files.sessions(base)
        else:
            sessions += survey_files.shared_sessions(base, job.launches[0].hostname, job.uid)
    # A shared directory may be older than the job, but is worth a look only if the job has used it.
    shared = [found for found in sessions if found.shape is Shape.SHARED and found.stat.st_uid == job.uid]
    sessions = [found for found in sessions if is_new(found) or found in shared] if any(map(is_new, sessions)) else []
    kept = leftovers.files(remover, list(filter(is_new, segments)), sessions, is_ours=is_ours, earlier=earlier)
    if not job.succeeded:  # only a process that is killed leaves them, and /tmp may be large
        local = (base for base in bases if os.path.isabs(base) and mounts.is_local(base))
        socket_directories.clean(remover, list(filter(is_new, socket_directories.find(local))))
    young = [evidence.age for evidence in kept if verdict.segment(evidence._replace(age=math.inf)).remove]
    return max((verdict.SETTLING_SECONDS - age for age in young if own), default=0)


def _segments_since(since: float, known: Sequence[Segment], *, has_failed: bool) -> list[FoundFile]:
    """/tmp may be large, so it is listed only after a failure, or if a library that also uses it has left something."""
    directories = {directory for directory in {kind.directory for kind in known} if _changed_since(directory, since)}
    changed = [kind for kind in known if kind.directory in directories]
    found = survey_files.segments(kind for kind in changed if kind.directory == SHM)
    elsewhere = [kind for kind in changed if kind.directory != SHM]
    libraries = {file.segment.library for file in found if file.segment}
    if has_failed or any(kind.library in libraries for kind in elsewhere):
        found += survey_files.segments(elsewhere)
    return found


def _changed_since(directory: str, since: float) -> bool:
    with suppress(OSError):
        return mounts.answers(directory) and os.stat(directory).st_mtime >= since
    return False


def _directories(
    remover: Remover,
    held: Record,
    job: Job,
    left: Leftovers,
    find_users: Callable[[list[str]], list[Process]],
    keep_failed: float,
    proof: str,
) -> Leftovers:
    found = _existing(job.directories, job.uid)
    surveyor = Surveyor(remover.deadline)
    users = list(left.users)
    # The usual job leaves one empty session directory, which needs no search: Open MPI would make it again.
    if not all(path.endswith(".session") and _is_empty(path, status) for path, status in found.items()):
        users += find_users(list(found))
    wish = verdict.keeps_tmp(job)
    is_expired = bool(held.path) and time.time() - os.fstat(held.fd).st_mtime >= keep_failed
    if wish == Keep.ON_FAILURE and is_expired:
        wish = None
    done, spared = not users and left.seconds <= 0, False
    for path, status in found.items():
        if _kind(path) is DirectoryKind.TMP and (wish == Keep.ALWAYS or (wish and _may_hold_data(path, status))):
            remover.note(Item(ItemKind.JOB_DIRECTORY, path, False, _WHY_KEPT[wish], job.uid, is_spared=True))
            spared = True
            continue
        done &= _delete_directory(remover, surveyor, path, status, users, proof)
    for path, status in _unused_common_tmpdirs(job).items() if wish != Keep.ALWAYS else ():
        owner = places.job_of_common_tmpdir(path)
        if owner == job.global_id or proof or is_expired:
            users += find_users([path]) + (surveyor.snapshot.marked(owner, job.uid) if owner != job.global_id else [])
            done &= _delete_directory(remover, surveyor, path, status, users, proof)
        else:  # a launch without mpilaunch would not make it again
            remover.note(Item(ItemKind.JOB_DIRECTORY, path, False, "a later step of its job may need it", job.uid))
            spared = True
    if done and held.path and not remover.dry_run:
        with suppress(OSError), remove.as_owner(job.uid):
            remove.retire(held.path, job.plans, keep=spared)
    return Leftovers(tuple(users), left.seconds)


def common_tmpdirs(job: Job) -> set[str]:
    """Return the job's TMPDIRs that mpilaunch has named on another node, or in a launch around this one."""
    return {launch.tmpdir for launch in job.launches if places.job_of_common_tmpdir(launch.tmpdir)}


def _unused_common_tmpdirs(job: Job) -> dict[str, os.stat_result]:
    """Return those that hold no file. One that another launch on this node still has is left to that launch."""
    paths = set(filter(mounts.is_local, common_tmpdirs(job)))
    for other in record.each(state_dirs.of_user(job.uid), job.uid) if paths else ():
        with suppress(record.Unreadable):
            if other.id != job.id and (running := other.read()).unended:
                paths -= common_tmpdirs(running)
    found = _existing(sorted(paths), job.uid).items()
    return {path: status for path, status in found if stat.S_ISDIR(status.st_mode) and not _may_hold_data(path, status)}


def _existing(paths: list[str], uid: int) -> dict[str, os.stat_result]:
    found = {}
    for path in paths:
        with suppress(OSError):
            found[path] = os.lstat(path)
    return {path: status for path, status in found.items() if status.st_uid == uid}


def _users(
    snapshot: ProcessSnapshot, remover: Remover, held: Record, paths: list[str], since: int = 0
) -> list[Process]:
    gone = {os.getpid(), *(item.pid for item in remover.items if item.removed)}
    found = snapshot.marked(held.id, held.uid, since) + snapshot.working_in(paths, held.uid)
    return [process for process in found if process.pid not in gone]


def _kind(path: str) -> DirectoryKind:
    return DirectoryKind.TMP if places.job_of_common_tmpdir(path) else DirectoryKind(path.rpartition(".")[2])


def _delete_directory(
    remover: Remover, surveyor: Surveyor, path: str, status: os.stat_result, users: list[Process], proof: str = ""
) -> bool:
    contents = surveyor.contents(path, status) if not users else survey_files.Contents()
    judged = verdict.job_directory(contents, users[0].label if users else "", _kind(path), proof)
    return remover.delete(ItemKind.JOB_DIRECTORY, path, status, judged, contents.bytes)


def _may_hold_data(path: str, status: os.stat_result) -> bool:
    """Libraries leave empty directories and sockets in TMPDIR, and those tell nobody why the job failed."""
    try:
        with (
            walk.parent_of(path, status) as (parent, name),
            closing(walk.below(parent, name, status, math.inf)) as tree,
        ):
            return any(stat.S_ISREG(entry.st_mode) or stat.S_ISLNK(entry.st_mode) for _, _, entry in tree)
    except OSError:
        return True


def _is_empty(path: str, status: os.stat_result) -> bool:
    with suppress(OSError), os.scandir(path) as entries:
        return stat.S_ISDIR(status.st_mode) and not any(entries)
    return False
