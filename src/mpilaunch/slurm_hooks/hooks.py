"""A scheduler's three hooks.

A job's directories are made as its user: by the prolog if the job has several nodes (see job_tmpdir.py), and by
the task prolog, so that they also work inside a job's private /tmp. Root deletes only with the user's rights.
"""

from __future__ import annotations

import os
import pwd
from collections.abc import Mapping
from contextlib import closing, suppress

from mpilaunch.agent import prepare
from mpilaunch.clean import job, kinds, leftovers, node_daemon, remove, survey_files, verdict
from mpilaunch.clean.guard import guarded
from mpilaunch.clean.remove import Remover
from mpilaunch.errors import Error, describe
from mpilaunch.facts import gather
from mpilaunch.integrations import schedulers
from mpilaunch.model.enums import DirectoryKind, ItemKind, Keep, Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Directory, Plan
from mpilaunch.model.request import DEFAULT_ORIGIN, Profile, Request
from mpilaunch.output import messages
from mpilaunch.plan import places, planner
from mpilaunch.slurm_hooks import job_tmpdir, protocol
from mpilaunch.slurm_hooks.protocol import HookedJob, HookedTask
from mpilaunch.state import marker, record, state_dirs
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import host, linux, processes

_ORIGIN = "Slurm hook"
_FORCED = {"verify.mode": "never", "cleanup.processes": "none"}
_UNLESS_CHOSEN = {"tmpdir.mode": "private", "tmpdir.keep": "never"}
_SCHEDULERS_TMPDIR = {"tmpdir.mode": "auto", "tmpdir.candidates": ["/tmp"], "tmpdir.min_free": 0}
_MAKING_SECONDS = 4
_ASKING_SECONDS = 5


def _for_hooks(profile: Profile) -> Profile:
    unchosen = {key: value for key, value in _UNLESS_CHOSEN.items() if profile.settings[key].origin == DEFAULT_ORIGIN}
    if profile.findings:  # the file that was passed over may forbid a TMPDIR that goes with its job
        unchosen.pop("tmpdir.mode", None)
    return profile.changed({**_FORCED, **unchosen}, _ORIGIN)


def _plan(environ: dict[str, str], profile: Profile, record_id: str) -> tuple[Facts, Plan]:
    facts = gather.facts(Request(["task"], environ, profile, role=Position.HOOK, job=record_id))
    return facts, planner.make(facts, profile)


def task_prolog(environ: dict[str, str], profile: Profile, *, log_only: bool) -> tuple[list[str], list[str]]:
    """The commands for the scheduler, and lines for the log."""
    if marker.is_disabled(environ):
        return [], []
    task = protocol.task(environ, _parent_title())
    inherited = environ.get("TMPDIR", "")
    is_inherited = job_tmpdir.is_of(inherited, task.records)
    record_id = os.path.basename(inherited).partition(".")[0] if is_inherited else task.records[0]
    tmpdir = inherited if is_inherited else job_tmpdir.recorded(record_id)
    environ = _without_false_choices(environ, task, is_inherited=is_inherited)
    profile, log = _for_hooks(profile), list[str]()
    if is_inherited or (profile["tmpdir.mode"] == "private" and _gets_private(task, tmpdir, environ, log)):
        profile = _with_private(profile, tmpdir)
    elif task.spans_nodes or profile["tmpdir.mode"] == "private":
        profile = profile.changed(_SCHEDULERS_TMPDIR, _ORIGIN)  # no other candidate is known to be on every node
    facts, plan = _plan(environ, profile, record_id)
    log += [line for finding in plan.findings if finding.severity is not Severity.INFO for line in finding.lines()]
    if log_only:
        return [], [*messages.change_lines(plan), *log]
    _keep_what_was_kept(prepare.prepare(facts, plan, profile).record)
    commands = []
    for change in plan.changes:
        if command := protocol.task_command(change):
            commands.append(command)
        else:
            log.append(f"{change.name} is left as it is: a hook cannot pass a newline")
    return commands, log


def _parent_title() -> str:
    name = schedulers.get(schedulers.WITH_HOOKS).task_parent
    return next(
        (" ".join(processes.argv(process.pid)) for process in processes.ancestors() if process.name == name), ""
    )


def _keep_what_was_kept(held: record.Record) -> None:
    """A job that is requeued, or gets an earlier job's number, has that job's TMPDIR with whatever was kept in it."""
    earlier = record.Record.open(os.path.splitext(held.path)[0] + record.KEPT, held.uid) if held.path else None
    if earlier:
        with closing(earlier), suppress(record.Unreadable):
            if verdict.keeps_tmp(earlier.read()) == Keep.ALWAYS and verdict.keeps_tmp(held.read()) != Keep.ALWAYS:
                held.note("keep", wish=Keep.ALWAYS)


def _without_false_choices(environ: dict[str, str], task: HookedTask, *, is_inherited: bool) -> dict[str, str]:
    """The environment to plan from."""
    ignored = {"TEMP", "TMP"} if is_inherited else set()  # the script has set them since it got its TMPDIR
    # After `--export=TMPDIR`, no marker says that a job's directory is not the user's choice.
    is_unmarked = state_dirs.goes_with_a_job(environ.get("TMPDIR", "")) and "TMPDIR" not in marker.replaced(environ)
    if is_unmarked and (is_inherited or task.is_script):
        ignored.add("TMPDIR")
    return {name: value for name, value in environ.items() if name not in ignored}


def _gets_private(task: HookedTask, tmpdir: str, environ: dict[str, str], log: list[str]) -> bool:
    """For a task that has not inherited the job's TMPDIR. All tasks of a job must get the same answer."""
    if not task.is_script and (task.is_from_script or set(task.records) & set(marker.jobs(environ))):
        return False  # the script got another TMPDIR, perhaps because this hook failed, or has set one since
    if not task.spans_nodes:
        return True
    if not tmpdir:
        return False
    if not task.is_script:
        return job_tmpdir.is_handed_out(tmpdir)
    job_tmpdir.set_handed_out(tmpdir, False)  # the prolog cannot always tell that a job has a script
    if environ.get("TMPDIR", "/tmp") != "/tmp" and "TMPDIR" not in marker.replaced(environ):
        return False
    if obstacle := job_tmpdir.hand_out(task, tmpdir, environ):
        log.append(f"the job gets no private TMPDIR: {obstacle}")
    return not obstacle


def _with_private(profile: Profile, tmpdir: str) -> Profile:
    """A job stays with the directory that it has, even once it has filled that disk or the profile has changed."""
    settings: dict[str, object] = {"tmpdir.mode": "private"}
    if tmpdir:
        base = os.path.dirname(os.path.dirname(tmpdir))
        settings |= {"tmpdir.candidates": [base, *profile["tmpdir.candidates"]], "tmpdir.min_free": 0}
    return profile.changed(settings, _ORIGIN)


def prolog(environ: Mapping[str, str], profile: Profile, remover: Remover) -> None:
    """Make the job's TMPDIR, and give the job the room that its user's dead jobs still take up."""
    hooked, here, profile = protocol.job(environ), host.gather(), _for_hooks(profile)
    try:
        is_wanted = hooked.spans_nodes and profile["tmpdir.mode"] == "private" and not remover.dry_run
        if is_wanted and protocol.has_early_prolog(LocalMachine(environ)):
            _make_tmpdir(hooked, protocol.task_environment(environ), profile)
    finally:
        for held in record.each(state_dirs.of_user(hooked.uid, thorough=True), hooked.uid):
            # The job's task prologs may be waiting for its own record.
            with guarded(remover.note, ItemKind.RECORD, held.path, held.uid):
                if held.id != hooked.record and held.take():
                    job.finish(held, remover, here, kinds.segments(profile))


def _make_tmpdir(hooked: HookedJob, environ: dict[str, str], profile: Profile) -> None:
    user = pwd.getpwuid(hooked.uid)
    environ = {**environ, "USER": user.pw_name, "LOGNAME": user.pw_name, "HOME": user.pw_dir}

    def as_user() -> str:
        try:
            os.initgroups(user.pw_name, user.pw_gid)
            linux.become(hooked.uid, user.pw_gid)
            return _make_directories(hooked, environ, profile)
        except Exception as error:
            return f"it could not be made: {describe(error)}"

    answer = linux.in_child(as_user, _MAKING_SECONDS) or "making it took too long"
    if not (os.path.isabs(answer) and job_tmpdir.is_of(answer, (hooked.record,))):
        raise Error(f"the job gets no private TMPDIR: {answer}")
    job_tmpdir.announce(hooked.record, answer)


def _make_directories(hooked: HookedJob, environ: dict[str, str], profile: Profile) -> str:
    facts, plan = _plan(environ, _with_private(profile, job_tmpdir.recorded(hooked.record)), hooked.record)
    tmpdir = next((directory.path for directory in plan.directories if directory.kind is DirectoryKind.TMP), "")
    if not tmpdir:
        return "; ".join(places.first_fit(places.for_tmpdir(profile), facts, environ)[1]) or "there is no candidate"
    mailbox = Directory(DirectoryKind.SESSION, job_tmpdir.mailbox(tmpdir), "the nodes' messages", _ORIGIN)
    prepared = prepare.prepare(facts, plan._replace(directories=(*plan.directories, mailbox)), profile)
    prepared.record.note("part", id=hooked.id, is_running=True)
    _keep_what_was_kept(prepared.record)
    job_tmpdir.set_handed_out(tmpdir, not hooked.may_have_script)
    return tmpdir


def epilog(environ: Mapping[str, str], profile: Profile, remover: Remover) -> None:
    hooked, here, known = protocol.job(environ), host.gather(), kinds.segments(profile)
    uid, own = hooked.uid, (hooked.record, hooked.earlier_record)
    # Launches inside the job first: the scheduler may have killed them with their clean-up daemons.
    for held in record.each(state_dirs.of_user(uid, thorough=True), uid):
        with guarded(remover.note, ItemKind.RECORD, held.path, held.uid):
            if held.id not in own and _belongs(held, (hooked.id, hooked.allocation)) and held.take():
                job.finish(held, remover, here, known)
    has_other_parts, proof = False, "its job has ended, and this is its epilog"
    # A step leaves the job's common TMPDIR for later steps.
    for held in record.each(state_dirs.of_user(uid, thorough=True), uid, (record.KEPT,)):
        with guarded(remover.note, ItemKind.RECORD, held.path, held.uid):
            if _belongs(held, (hooked.id, hooked.allocation)) and job.common_tmpdirs(held.read()) and held.take():
                job.finish(held, remover, here, known, proof=proof)
    for held in record.each(state_dirs.of_user(uid, thorough=True), uid):
        if held.id in own:
            with guarded(remover.note, ItemKind.RECORD, held.path, held.uid):
                has_other_parts |= not _note_end(held, hooked, environ, remover)
                if not has_other_parts and held.take():
                    job.finish(held, remover, here, known, proof=proof)
    if not (has_other_parts or remover.dry_run):
        job_tmpdir.withdraw(hooked.record)
    segments = survey_files.segments(known)
    leftovers.files(remover, [found for found in segments if found.stat.st_uid == uid], [])


def _belongs(held: record.Record, allocations: tuple[str, ...]) -> bool:
    try:
        return any(launch.allocation in allocations for launch in held.read().launches)
    except record.Unreadable:
        return False


def _note_end(held: record.Record, hooked: HookedJob, environ: Mapping[str, str], remover: Remover) -> bool:
    """Return whether the job is over on this node, where a heterogeneous one may have a further part.

    Something may still use the directories. Once the record says that the job is over, any sweep may finish it.
    """
    with suppress(record.Unreadable):
        found = held.read()
        is_over = found.running_parts <= {hooked.id}
        if remover.dry_run:
            return is_over
        success = True
        if is_over and any(launch.keep == Keep.ON_FAILURE for launch in found.launches):
            machine = LocalMachine(node_daemon.with_commands(environ), timeout=_ASKING_SECONDS)
            success = protocol.has_succeeded(machine)
        with remove.as_owner(held.uid):
            record.append(held.path, "part", id=hooked.id, is_running=False)
            if is_over:
                for pid, _ in found.unended:
                    record.append(held.path, "end", pid=pid, success=success)
        # The epilog of the other part may have run at the same time.
        return is_over or not held.read().running_parts
    return True
