"""Creating what a plan needs. The record comes first, so that nothing exists that it does not name."""

from __future__ import annotations

import fcntl
import os
import time
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.clean import job, kinds
from mpilaunch.clean.remove import Remover
from mpilaunch.model.enums import DirectoryKind, Keep, Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.leftovers import Segment
from mpilaunch.model.machine import Host
from mpilaunch.model.plan import Directory, Plan
from mpilaunch.model.request import DEFAULT_ORIGIN, Profile
from mpilaunch.plan import places
from mpilaunch.state import state_dirs
from mpilaunch.state.record import Launch, Record, Unreadable
from mpilaunch.system import linux, processes


class Prepared(NamedTuple):
    """What a launch hands to the agent that will clean up after its job."""

    record: Record
    launch: Launch
    host: Host
    segments: tuple[Segment, ...]
    locks: list[int]  # descriptors of the job's directories


def prepare(facts: Facts, plan: Plan, profile: Profile) -> Prepared:
    """If it raises, nothing of the job's own is left behind."""
    launch = _describe(facts, plan, profile)
    if plan.state_dir:
        state_dirs.make(plan.state_dir)
    held = Record.join(plan.state_dir, facts.job)
    prepared = Prepared(held, launch, facts.host, kinds.segments(profile), [])
    try:
        # A hook runs for every task, and would make the record grow without end.
        if facts.position is not Position.HOOK or not _is_recorded(held, launch):
            held.add("launch", **launch._asdict())
        for directory in plan.directories:
            _create(directory, prepared.locks)
    except Exception:
        discard(prepared)
        raise
    return prepared


def discard(prepared: Prepared) -> None:
    """Undo the preparations for a job that will not run with them."""
    held = prepared.record
    held.note("end", pid=prepared.launch.pid, success=True)
    if held.take():
        job.finish(held, Remover(), prepared.host, (), survivors=[])
    held.close()
    for fd in prepared.locks:
        os.close(fd)


def _is_recorded(held: Record, launch: Launch) -> bool:
    with suppress(Unreadable):
        recorded = held.read()
        return bool(recorded.unended) and set(launch.directories) <= set(recorded.directories)
    return False


def _describe(facts: Facts, plan: Plan, profile: Profile) -> Launch:
    us = processes.read(os.getpid())
    assert us
    keep = profile["tmpdir.keep"]
    if keep != Keep.ALWAYS and any(directory.stays_if_used for directory in plan.directories):
        keep = Keep.IF_USED
    program = facts.command.programs[0].argv or facts.command.argv
    return Launch(
        hostname=facts.host.name,
        boot=facts.host.boot,
        pid_namespace=facts.host.pid_namespace,
        allocation=facts.allocation.id,
        pid=us.pid,
        start=us.start,
        ancestors=[ancestor.pid for ancestor in processes.ancestors()],
        time=time.time(),
        program=os.path.basename(program[0]),  # its arguments may hold secrets
        position=facts.position,
        stderr=linux.read_link("/proc/self/fd/2"),
        directories=[directory.path for directory in plan.directories if directory.kind is not DirectoryKind.LASTING],
        tmpdir=_real_tmpdir(facts, plan),
        keep=keep,
        processes=profile["cleanup.processes"],
        grace=profile["cleanup.grace"],
        global_job=facts.global_job,
        is_keep_chosen=profile.settings["tmpdir.keep"].origin != DEFAULT_ORIGIN,
    )


def _real_tmpdir(facts: Facts, plan: Plan) -> str:
    """Return where the job's libraries put their temporary files, by a path that outlasts the job's link."""
    tmpdir = plan.environ.get(places.chosen(plan.environ), "/tmp")
    for link in plan.directories:
        if link.target and tmpdir.startswith(link.path + "/"):
            return os.path.normpath(link.target + tmpdir.removeprefix(link.path))
    return facts.disks[tmpdir].path if tmpdir in facts.disks else tmpdir


def _create(directory: Directory, locks: list[int]) -> None:
    if directory.kind is DirectoryKind.LASTING:
        state_dirs.make_private(directory.path)
        return
    state_dirs.make(os.path.dirname(directory.path))
    if directory.target:
        try:
            os.symlink(directory.target, directory.path)
        except FileExistsError:
            if os.readlink(directory.path) != directory.target:  # another rank has another TMPDIR
                raise
        return
    state_dirs.make_private(directory.path)
    # systemd-tmpfiles spares locked directories, which matters to a job that runs for weeks.
    locks.append(os.open(directory.path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW))
    with suppress(OSError):  # not every shared file system has flock
        linux.lock(locks[-1], fcntl.LOCK_SH)
