"""What `mpilaunch clean` does: the leftovers of wrapped and unwrapped jobs, in the order that frees them."""

from __future__ import annotations

import fcntl
import os
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from mpilaunch.clean import job, kinds, leftovers, node_daemon, socket_directories, survey_files, verdict
from mpilaunch.clean.guard import guarded
from mpilaunch.clean.remove import Listener, Remover
from mpilaunch.clean.survey_files import FoundFile, Surveyor
from mpilaunch.integrations import schedulers
from mpilaunch.model.enums import DirectoryKind, ItemKind
from mpilaunch.model.leftovers import Segment
from mpilaunch.model.machine import STATE_BASES, Host
from mpilaunch.model.outcome import Item
from mpilaunch.model.request import Profile
from mpilaunch.plan import places
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.state import marker, record, state_dirs
from mpilaunch.state.machine import LocalMachine
from mpilaunch.state.record import Job
from mpilaunch.system import linux, mounts, processes

_SECONDS = 5  # the record is locked meanwhile, and a task of that job would wait for ten


class Scope(NamedTuple):
    bases: list[str]  # where session directories and jobs' own directories may be
    segments: tuple[Segment, ...]
    all_users: bool
    older_than: float
    keep_failed: float
    grace: float
    environ: Mapping[str, str]  # with which a scheduler is asked
    discards_damaged: bool = False
    ended_job: str = ""  # the batch job whose epilog this is


def scope(profile: Profile, environ: Mapping[str, str]) -> Scope:
    return Scope(
        bases=[*STATE_BASES, *places.all_candidates(profile, environ)],
        segments=kinds.segments(profile),
        all_users=False,
        older_than=profile["cleanup.older_than"],
        keep_failed=profile["cleanup.keep_failed"],
        grace=min(profile["cleanup.grace"], 1),
        environ=environ,
    )


def clean(here: Host, scope: Scope, *, dry_run: bool, listener: Listener | None = None) -> list[Item]:
    remover = Remover(dry_run=dry_run, listener=listener)
    inquiry = Inquiry(scope.environ)
    bases = _distinct(filter(mounts.is_local, scope.bases))
    uids = users(bases) if scope.all_users else [here.uid]
    for uid in uids:
        if scope.ended_job:
            with guarded(remover.note, ItemKind.PROCESS, f"the ranks of job {scope.ended_job}", uid):
                leftovers.ranks_of_ended_job(remover, ProcessSnapshot(), uid, scope.ended_job, scope.grace)
        _wrapped_jobs(remover, here, scope, bases, uid, inquiry)
    snapshot = ProcessSnapshot()
    for uid in uids:
        with guarded(remover.note, ItemKind.PROCESS, f"the daemons of user {uid}", uid):
            leftovers.daemons(remover, snapshot, uid, scope.older_than, scope.grace)
        leftovers.unwrapped_ranks(remover, snapshot, uid)
    segments = survey_files.segments(scope.segments)
    sessions = [found for base in bases for found in survey_files.sessions(base)]
    gone = {item.name for item in remover.items if item.removed}  # in a dry run they are still there

    def is_wanted(found: FoundFile | socket_directories.SocketDirectory) -> bool:
        return (scope.all_users or found.stat.st_uid == here.uid) and found.path not in gone

    leftovers.files(remover, list(filter(is_wanted, segments)), list(filter(is_wanted, sessions)), scope.older_than)
    socket_directories.clean(remover, list(filter(is_wanted, socket_directories.find(bases))), scope.older_than)
    for uid in uids:
        _strays(remover, bases, uid, scope.older_than)
    # A thing that was judged twice counts as it was judged last.
    return list({(item.kind, item.name, item.pid): item for item in remover.items}.values())


def _distinct(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.isdir(path)))


def users(bases: Iterable[str]) -> list[int]:
    """Those who have a process, or a state directory in one of the bases."""
    snapshot = ProcessSnapshot()
    found = {snapshot.uid(pid) for pid in snapshot.processes}
    for base in bases:
        with suppress(OSError):
            for name in os.listdir(base):
                if name.startswith("mpilaunch-"):
                    with suppress(OSError):
                        found.add(os.lstat(os.path.join(base, name)).st_uid)
    return sorted(uid for uid in found if uid is not None)


def _wrapped_jobs(remover: Remover, here: Host, scope: Scope, bases: list[str], uid: int, inquiry: Inquiry) -> None:
    recent = ProcessSnapshot()
    # A launch inside a batch job may ask to keep that job's TMPDIR, so the records of the hooks come last.
    for wants_hooks in (False, True):
        for held in record.each(state_dirs.of_user(uid, thorough=True), uid, (record.RUNNING, record.KEPT)):
            with guarded(remover.note, ItemKind.RECORD, held.path, held.uid):
                waiting = _awaiting_epilog(held)
                if bool(waiting) != wants_hooks:
                    continue
                if not held.take():
                    if os.path.lexists(held.path):
                        remover.items.append(Item(ItemKind.RECORD, held.path, False, "its job is running", uid))
                elif scope.discards_damaged and _is_damaged(held):
                    job.discard(held, remover, _state_directories(bases, uid))
                else:
                    proof = inquiry.proof_of_end(waiting) if waiting else ""
                    recent = recent.renewed()
                    job.finish(
                        held, remover, here, scope.segments, keep_failed=scope.keep_failed, proof=proof, recent=recent
                    )


def _awaiting_epilog(held: record.Record) -> record.Job | None:
    with suppress(record.Unreadable):
        found = held.read()
        return found if job.awaits_epilog(found) else None
    return None


def _is_damaged(held: record.Record) -> bool:
    try:
        held.read()
    except record.Unreadable as error:
        return isinstance(error, record.Damaged)
    return False


def _state_directories(bases: list[str], uid: int) -> list[str]:
    return [state_dir for base in bases for state_dir in state_dirs.existing(base, uid, thorough=True)]


def _strays(remover: Remover, bases: list[str], uid: int, older_than: float) -> None:
    """Jobs' directories without a record: Open MPI makes one again for a job that inherited its name."""
    paths = []
    for state_dir in _state_directories(bases, uid):
        with suppress(OSError):
            paths += [
                os.path.join(state_dir, name) for name in os.listdir(state_dir) if name.endswith((".session", ".shm"))
            ]
    # Listed after the directories, since a launch makes its record before them.
    states = state_dirs.of_user(uid, thorough=True)
    surveyor = Surveyor()
    for path in paths:
        job_id, _, kind = os.path.basename(path).partition(".")
        records = [f"{state_dir}/{job_id}{suffix}" for state_dir in states for suffix in (record.RUNNING, record.KEPT)]
        if not marker.is_job_id(job_id) or "." in kind or any(map(os.path.lexists, records)):
            continue
        with guarded(remover.note, ItemKind.JOB_DIRECTORY, path, uid), suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode) and status.st_uid == uid:
                contents = surveyor.contents(path, status)
                holders = [process.label for process in surveyor.snapshot.marked(job_id, uid)]
                if _is_locked(path):
                    holders.append("a job whose record is elsewhere")
                judged = verdict.job_directory(contents, holders[0] if holders else "", DirectoryKind(kind))
                judged = verdict.aged(judged, time.time() - status.st_mtime, older_than)
                remover.delete(ItemKind.JOB_DIRECTORY, path, status, judged, contents.bytes)


def _is_locked(path: str) -> bool:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        return not linux.lock(fd, fcntl.LOCK_EX)
    finally:
        os.close(fd)


class Inquiry:
    """Proof that a batch job has ended, for a node that missed its epilog.

    Between its steps a job has no process on a node, so only its scheduler can tell. The scheduler has to say so
    in as many words: one that does not answer, or cannot be asked, leaves the job's directories alone.
    """

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._is_silent = False
        self._unanswered_users: set[int] = set()

    @cached_property
    def _processes(self) -> list[processes.Process]:
        return list(processes.table().values())

    def proof_of_end(self, job: Job) -> str:
        """Empty if the job may still run."""
        scheduler = schedulers.get(schedulers.WITH_HOOKS)
        allocation = job.launches[0].allocation
        parents = [process for process in self._processes if process.name == scheduler.task_parent]
        titles = (" ".join(processes.argv(parent.pid)) for parent in parents)
        is_given_up = self._is_silent or job.uid in self._unanswered_users
        if is_given_up or any(scheduler.is_parent_in(title, allocation) for title in titles):
            return ""
        # Another cluster's controller would say that it does not know the job.
        environ = node_daemon.for_own_cluster(self._environ)
        began = time.monotonic()
        proof = scheduler.proof_of_end(allocation, LocalMachine(environ, timeout=_SECONDS)) if environ else None
        if proof is None:
            # A prompt refusal may be due to the number in this user's record, and says nothing of the others'.
            self._is_silent = time.monotonic() - began >= _SECONDS
            self._unanswered_users.add(job.uid)
        return proof or ""
