"""The three hooks.

The task prolog makes the job's directories as its user, so they need no prolog and also work inside
a job's private /tmp. Root never creates anything, and deletes only with the user's rights.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from mpilaunch import plan as planning
from mpilaunch import text
from mpilaunch.clean import job, kinds, leftovers, remove, survey_files
from mpilaunch.clean.remove import Item, Remover
from mpilaunch.errors import Error
from mpilaunch.inspection import gather
from mpilaunch.launch import prepare
from mpilaunch.model.facts import HOOK
from mpilaunch.model.profile import Profile
from mpilaunch.output import messages
from mpilaunch.state import marker, record, state_dirs
from mpilaunch.system import disks, host, linux

_FORCED = {"tmpdir.mode": "private", "tmpdir.keep": "never", "verify.mode": "never", "cleanup.processes": "none"}


def _job_id(number: str, *, shared: bool = False) -> str:
    """The same on every node, since Hydra forwards the first node's TMPDIR."""
    return text.digest(f"the directories of Slurm's {'heterogeneous ' * shared}job {number}")


def task_prolog(environ: dict[str, str], profile: Profile, *, log_only: bool) -> tuple[list[str], list[str]]:
    """The commands for Slurm, and lines for the log."""
    if marker.is_disabled(environ):
        return [], []
    number = _number(environ, "SLURM_JOB_ID")
    # A heterogeneous job's tasks all see the leader's id, but each component has its own epilog.
    component = re.search(rb"/job_(\d+)/step_", linux.read("/proc/self/cgroup"))
    is_part = "SLURM_HET_SIZE" in environ
    job_id = _job_id(component[1].decode()) if is_part and component else _job_id(number, shared=is_part)
    profile = profile.changed(_FORCED, "Slurm hook")
    facts = gather.facts(["task"], environ, profile, role=HOOK, job=job_id)
    plan = planning.make(facts, profile)
    log = [line for each in plan.findings if each.severity != "info" for line in each.lines()]
    if log_only:
        return [], [*messages.plan_lines(facts, plan, profile.name)[3:], *log]
    prepare.prepare(facts, plan, profile)
    commands = []
    for change in plan.changes.values():
        # Slurm takes values literally, so a newline would begin another command.
        if "\n" in change.name + (change.value or "") or change.name.split() != [change.name]:
            log.append(f"{change.name} is left as it is: a hook cannot pass a newline")
        else:
            commands.append(f"unset {change.name}" if change.value is None else f"export {change.name}={change.value}")
    return commands, log


def prolog(environ: Mapping[str, str], profile: Profile, remover: Remover) -> list[Item]:
    """Give the job the room that its user's dead jobs still take up."""
    uid, here = int(_number(environ, "SLURM_JOB_UID")), host.gather()
    for held in record.each(state_dirs.state_homes(uid, thorough=True), uid):
        if held.take():
            job.finish(held, remover, here, kinds.segments(profile))
    return remover.items


def epilog(environ: Mapping[str, str], profile: Profile, remover: Remover) -> list[Item]:
    uid, here = int(_number(environ, "SLURM_JOB_UID")), host.gather()
    number = _number(environ, "SLURM_JOB_ID")
    leader = environ.get("SLURM_HET_JOB_ID", number)
    own = (_job_id(number), _job_id(leader, shared=True))
    known = kinds.segments(profile)
    # Launches inside the job first: Slurm may have killed them together with their watchers.
    for held in record.each(state_dirs.state_homes(uid, thorough=True), uid):
        if held.id not in own and _belongs(held, (number, leader)) and held.take():
            job.finish(held, remover, here, known)
    for held in record.each(state_dirs.state_homes(uid, thorough=True), uid):
        if held.id in own and held.take():
            job.finish(held, remover, here, known, is_over=True)
            if not remover.dry_run and os.path.lexists(held.path):
                _hand_over(held)
    segments = survey_files.segments(disks.SHM, known) + survey_files.segments("/tmp", kinds.TMP_SEGMENTS)
    leftovers.files(remover, [found for found in segments if found.stat.st_uid == uid], [])
    return remover.items


def _belongs(held: record.Record, numbers: tuple[str, ...]) -> bool:
    try:
        return any(launch.allocation in numbers for launch in held.read().launches)
    except record.Unreadable:
        return False


def _hand_over(held: record.Record) -> None:
    """Something still uses the directories. Once the record says that the job is over, any sweep may finish it."""
    with suppress(OSError, record.Unreadable), remove.as_owner(held.uid):
        unended = held.read().unended
        held.close()
        reopened = record.Record.join(os.path.dirname(held.path), held.id)
        for pid, _ in unended:
            reopened.note("end", pid=pid, success=True)
        reopened.close()


def _number(environ: Mapping[str, str], name: str) -> str:
    value = environ.get(name, "")
    if not (value.isascii() and value.isdigit()):
        raise Error(f"{name} is not set to a number; only Slurm should run this hook")
    return value
