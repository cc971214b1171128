"""A scheduler's three hooks.

The task prolog makes the job's directories as its user, so they need no prolog and also work inside
a job's private /tmp. Root never creates anything, and deletes only with the user's rights.
"""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress

from mpilaunch.clean import job, kinds, leftovers, remove, survey_files
from mpilaunch.clean.remove import Remover
from mpilaunch.inspection import gather
from mpilaunch.integrations.schedulers.base import Hooks
from mpilaunch.launch import prepare
from mpilaunch.model.enums import Position, Severity
from mpilaunch.model.outcome import Item
from mpilaunch.model.profile import Profile
from mpilaunch.model.request import Request
from mpilaunch.output import messages
from mpilaunch.plan import planner
from mpilaunch.state import marker, record, state_dirs
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import host

_FORCED = {"tmpdir.mode": "private", "tmpdir.keep": "never", "verify.mode": "never", "cleanup.processes": "none"}


def task_prolog(
    hooks: Hooks, environ: dict[str, str], profile: Profile, *, log_only: bool
) -> tuple[list[str], list[str]]:
    """The commands for the scheduler, and lines for the log."""
    if marker.is_disabled(environ):
        return [], []
    profile = profile.changed(_FORCED, "Slurm hook")
    job_id = hooks.task_record(environ, LocalMachine(environ))
    facts = gather.facts(Request(["task"], environ, profile, role=Position.HOOK, job=job_id))
    plan = planner.make(facts, profile)
    log = [line for each in plan.findings if each.severity is not Severity.INFO for line in each.lines()]
    if log_only:
        return [], [*messages.change_lines(plan), *log]
    prepare.prepare(facts, plan, profile)
    commands = []
    for change in plan.changes:
        if command := hooks.task_command(change):
            commands.append(command)
        else:
            log.append(f"{change.name} is left as it is: a hook cannot pass a newline")
    return commands, log


def prolog(hooks: Hooks, environ: Mapping[str, str], profile: Profile, remover: Remover) -> list[Item]:
    """Give the job the room that its user's dead jobs still take up."""
    uid, here = hooks.job(environ).uid, host.gather()
    for held in record.each(state_dirs.of_user(uid, thorough=True), uid):
        if held.take():
            job.finish(held, remover, here, kinds.segments(profile))
    return remover.items


def epilog(hooks: Hooks, environ: Mapping[str, str], profile: Profile, remover: Remover) -> list[Item]:
    uid, allocations, own = hooks.job(environ)
    here, known = host.gather(), kinds.segments(profile)
    # Launches inside the job first: the scheduler may have killed them with their clean-up daemons.
    for held in record.each(state_dirs.of_user(uid, thorough=True), uid):
        if held.id not in own and _belongs(held, allocations) and held.take():
            job.finish(held, remover, here, known)
    for held in record.each(state_dirs.of_user(uid, thorough=True), uid):
        if held.id in own and held.take():
            job.finish(held, remover, here, known, is_over=True)
            if not remover.dry_run and os.path.lexists(held.path):
                _hand_over(held)
    segments = survey_files.segments(known)
    leftovers.files(remover, [found for found in segments if found.stat.st_uid == uid], [])
    return remover.items


def _belongs(held: record.Record, allocations: tuple[str, ...]) -> bool:
    try:
        return any(launch.allocation in allocations for launch in held.read().launches)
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
