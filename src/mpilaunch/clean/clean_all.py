"""What `mpilaunch clean` does: the remains of wrapped and unwrapped jobs, in the order that frees them."""

from __future__ import annotations

import fcntl
import os
import stat
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.clean import job, kinds, leftovers, survey_files, verdict
from mpilaunch.clean.remove import Item, Remover
from mpilaunch.clean.snapshot import ProcessSnapshot
from mpilaunch.clean.survey_files import Surveyor
from mpilaunch.model.profile import Profile
from mpilaunch.plan import places
from mpilaunch.state import marker, record, state_dirs
from mpilaunch.system import disks, linux
from mpilaunch.system.host import Host


class Scope(NamedTuple):
    bases: list[str]  # where session directories and jobs' own directories may be
    segments: tuple[kinds.Segment, ...]
    all_users: bool
    older_than: float
    keep_failed: float
    grace: float


def scope(profile: Profile, environ: Mapping[str, str]) -> Scope:
    return Scope(
        bases=[*state_dirs.STATE_BASES, *places.wanted(profile, environ)],
        segments=kinds.segments(profile),
        all_users=False,
        older_than=profile["cleanup.older_than"],
        keep_failed=profile["cleanup.keep_failed"],
        grace=min(profile["cleanup.grace"], 1),
    )


def clean(here: Host, scope: Scope, *, dry_run: bool) -> list[Item]:
    remover = Remover(dry_run=dry_run)
    mounts = disks.mounts()
    bases = [base for base in _distinct(scope.bases) if not disks.mount_of(base, mounts).shared]
    uids = _users(bases) if scope.all_users else [here.uid]
    for uid in uids:
        _wrapped_jobs(remover, here, scope, uid)
    snapshot = ProcessSnapshot()
    for uid in uids:
        leftovers.daemons(remover, snapshot, uid, scope.older_than, scope.grace)
        leftovers.unwrapped_ranks(remover, snapshot, uid)
    segments = survey_files.segments(disks.SHM, scope.segments) + survey_files.segments("/tmp", kinds.TMP_SEGMENTS)
    sessions = [found for base in bases for found in survey_files.sessions(base)]
    gone = {item.name for item in remover.items if item.removed}  # in a dry run they are still there
    wanted = [
        [found for found in each if (scope.all_users or found.stat.st_uid == here.uid) and found.path not in gone]
        for each in (segments, sessions)
    ]
    leftovers.files(remover, wanted[0], wanted[1], scope.older_than)
    for uid in uids:
        _strays(remover, bases, uid, scope.older_than)
    # A thing that was judged twice counts as it was judged last.
    return list({(item.kind, item.name, item.pid): item for item in remover.items}.values())


def _distinct(paths: Iterable[str]) -> list[str]:
    return list(dict.fromkeys(os.path.realpath(path) for path in paths if os.path.isdir(path)))


def _users(bases: list[str]) -> list[int]:
    snapshot = ProcessSnapshot()
    found = {snapshot.uid(pid) for pid in snapshot.processes}
    for base in bases:
        with suppress(OSError):
            for name in os.listdir(base):
                with suppress(OSError):
                    found |= {os.lstat(os.path.join(base, name)).st_uid} if name.startswith("mpilaunch-") else set()
    return sorted(uid for uid in found if uid is not None)


def _wrapped_jobs(remover: Remover, here: Host, scope: Scope, uid: int) -> None:
    for held in record.each(state_dirs.state_homes(uid, thorough=True), uid, (record.RUNNING, record.KEPT)):
        if held.take():
            job.finish(held, remover, here, scope.segments, keep_failed=scope.keep_failed)
        elif os.path.lexists(held.path):
            remover.items.append(Item("record", held.path, False, "its job is running", uid))


def _strays(remover: Remover, bases: list[str], uid: int, older_than: float) -> None:
    """Jobs' directories without a record: Open MPI makes one again for a job that inherited its name."""
    paths = []
    for home in (home for base in bases for home in state_dirs.existing(base, uid, thorough=True)):
        with suppress(OSError):
            paths += [os.path.join(home, name) for name in os.listdir(home) if name.endswith((".session", ".shm"))]
    # Listed after the directories, since a launch makes its record before them.
    states = state_dirs.state_homes(uid, thorough=True)
    surveyor = Surveyor()
    for path in paths:
        job_id, _, kind = os.path.basename(path).partition(".")
        records = [f"{home}/{job_id}{suffix}" for home in states for suffix in (record.RUNNING, record.KEPT)]
        if not marker.is_job_id(job_id) or any(map(os.path.lexists, records)):
            continue
        with suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISDIR(status.st_mode) and status.st_uid == uid:
                contents = surveyor.contents(path, status)
                users = [each.label for each in surveyor.snapshot.marked(job_id, uid)]
                users += ["a job whose record is elsewhere"] * _is_locked(path)
                judged = verdict.job_directory(contents, "".join(users[:1]), kind)
                judged = verdict.aged(judged, time.time() - status.st_mtime, older_than)
                remover.delete("job-dir", path, status, judged, contents.bytes)


def _is_locked(path: str) -> bool:
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        return not linux.lock(fd, fcntl.LOCK_EX)
    finally:
        os.close(fd)
