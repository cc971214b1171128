"""Whether a thing may go. Pure functions of evidence; whatever is unknown counts as alive."""

from __future__ import annotations

import stat
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.clean.survey_files import Contents, Evidence
from mpilaunch.clean.survey_processes import SuspectProcess
from mpilaunch.model.enums import DirectoryKind, Keep, ProcessRole
from mpilaunch.model.leftovers import Action, Proof, Shape, Whereabouts, WorkerActivity
from mpilaunch.model.machine import Host
from mpilaunch.state.record import Job

# A file that nobody holds may be on its way to a reader.
SETTLING_SECONDS = 60


class Verdict(NamedTuple):
    remove: bool
    reason: str


def keep(reason: str) -> Verdict:
    return Verdict(False, reason)


def process(suspect: SuspectProcess, *, wrapped: bool) -> Verdict:
    if suspect.role is ProcessRole.EXITING:
        return keep("it is exiting")
    if suspect.role is ProcessRole.DVM:
        return keep("a DVM or server, persistent on purpose")
    if suspect.role is ProcessRole.DAEMON:
        if suspect.is_connected is None:
            return keep("cannot tell whether its owner lives")
        if suspect.is_connected:
            return keep("its owner is alive")
        return keep("it still has ranks") if suspect.has_children else Verdict(True, "owner gone")
    if suspect.role not in (ProcessRole.RANK, ProcessRole.WORKER) or not suspect.adopted:
        return keep("it may have been meant to outlive the job")
    if not wrapped:
        return keep("its parent seems gone, but mpilaunch did not start it")
    if suspect.role is ProcessRole.RANK:
        return Verdict(True, "launcher gone")
    is_idle = suspect.activity in (WorkerActivity.BLOCKED, WorkerActivity.DORMANT)
    return Verdict(True, "parent gone") if is_idle else keep("its parent is gone, but it may still be at work")


def action(suspect: SuspectProcess, scope: str, *, was_awaited: bool) -> Action:
    """For a process of a wrapped job whose command has ended. The scope is the value of `cleanup.processes`."""
    is_leftover = scope != "none" and process(suspect, wrapped=True).remove
    is_passing = (
        suspect.role in (ProcessRole.CARRIER, ProcessRole.EXITING, ProcessRole.HELPER)
        or (suspect.role is ProcessRole.DAEMON and is_leftover)
        or suspect.activity in (WorkerActivity.LOADING, WorkerActivity.QUIET)
    )
    if is_passing and not was_awaited:
        return Action.WAIT
    is_doomed = is_leftover or scope == "all"
    return Action.END if is_doomed and suspect.role is not ProcessRole.HELPER else Action.KEEP


def _in_use(contents: Contents) -> str:
    if contents.held:
        return "mapped by a live process"
    if contents.obstacle:
        return contents.obstacle
    return "cannot tell whether it is in use" if contents.held is None else ""


def aged(verdict: Verdict, age: float, older_than: float) -> Verdict:
    if verdict.remove and older_than and age < older_than:
        return keep(f"{verdict.reason}, but younger than {units.format_duration(older_than)}")
    return verdict


def segment(evidence: Evidence) -> Verdict:
    kind, status = evidence.found.segment, evidence.found.stat
    assert kind
    if kind.proof is Proof.NEVER:
        return keep("it may be persistent on purpose")
    if not (stat.S_ISREG(status.st_mode) or (stat.S_ISDIR(status.st_mode) and kind.may_be_directory)):
        return keep("not a regular file")
    if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
        return keep("a hard link to another file")
    if _in_use(evidence.contents):
        return keep(_in_use(evidence.contents))
    if kind.proof is Proof.HELD and not status.st_size:
        return keep("empty, so perhaps being created")
    # The pid of one of the ended job's processes is a field that nobody would type.
    if evidence.is_lookalike and not evidence.ours:
        return keep(f"it only has a name like those of {kind.library}")
    if kind.proof is Proof.HELD:
        return Verdict(True, "nobody has it open")
    if evidence.owner:
        return keep(f"its owner may be {evidence.owner}")
    if evidence.contents.foreign:
        return keep("it holds another user's files")
    # No process of the ended job is left, so only a stranger that knows of the file could read one of its own.
    if evidence.reader.is_certain or (evidence.reader.label and not evidence.ours):
        return keep(f"it may still be read, since {evidence.reader.label} lives")
    if evidence.ours:
        return Verdict(True, "owner gone")
    if not evidence.sees_all:
        return keep("its owner may be in a PID namespace that is not visible from here")
    return aged(Verdict(True, "owner gone"), evidence.age, SETTLING_SECONDS)


def session(evidence: Evidence) -> Verdict:
    found, contents = evidence.found, evidence.contents
    if found.other_host:
        return keep("it is another host's")
    if found.shape is Shape.SHARED:
        if contents.files or evidence.owner:
            return keep("other jobs may use it")
        return Verdict(True, "empty")
    if _in_use(contents):
        return keep(_in_use(contents))
    if contents.foreign:
        return keep("it holds another user's files")
    if contents.has_output:
        return keep("it holds Open MPI's output files")
    if found.shape is Shape.TERSE and contents.files and not contents.has_session_files:
        return keep("its contents are not a session directory's")
    if evidence.owner and not evidence.ours:
        return keep(f"its owner may be {evidence.owner}")
    # A file that its owner would hold, and nobody does, is proof in any namespace.
    # A dead pid is proof only where no process is hidden from us.
    if evidence.ours or evidence.sees_all or contents.has_held_files:
        return Verdict(True, "owner gone")
    return keep("its owner may be in a PID namespace that is not visible from here")


def whereabouts(job: Job, here: Host) -> Whereabouts:
    if any(launch.boot != here.boot for launch in job.launches):
        is_this_host = all(launch.hostname == here.name for launch in job.launches)
        return Whereabouts.EARLIER_BOOT if is_this_host else Whereabouts.OTHER_HOST
    is_our_namespace = all(launch.pid_namespace == here.pid_namespace for launch in job.launches)
    return Whereabouts.HERE if is_our_namespace else Whereabouts.OTHER_NAMESPACE


def keeps_tmp(job: Job) -> Keep | None:
    """Return why a private TMPDIR stays, if it does. A wish that this version does not know keeps it."""
    wishes = {launch.keep for launch in job.launches}
    if (wishes | job.inner_wishes) - {Keep.IF_USED, Keep.ON_FAILURE, Keep.NEVER}:
        return Keep.ALWAYS
    if Keep.IF_USED in wishes:
        return Keep.IF_USED
    return Keep.ON_FAILURE if job.inner_wishes or (Keep.ON_FAILURE in wishes and not job.succeeded) else None


def job_directory(contents: Contents, user: str, kind: DirectoryKind, proof: str = "") -> Verdict:
    """The free lock is the proof here, so a file that cannot be examined is no reason to keep it."""
    if user:
        return keep(f"{user} may use it")
    if contents.held:
        return keep("mapped by a live process")
    if kind is DirectoryKind.SESSION and contents.has_output:
        return keep("it holds Open MPI's output files")
    return Verdict(True, proof or "its job has ended")
