"""Whether a thing may go. Pure functions of evidence; whatever is unknown counts as alive."""

from __future__ import annotations

import stat
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.clean import kinds
from mpilaunch.clean.survey_files import Contents, Evidence
from mpilaunch.clean.survey_processes import Suspect
from mpilaunch.state.record import Job
from mpilaunch.system.host import Host

# A file that nobody holds may be on its way to a reader, and a directory may still be being filled.
SETTLING_SECONDS = 60


class Verdict(NamedTuple):
    remove: bool
    reason: str


def keep(reason: str) -> Verdict:
    return Verdict(False, reason)


def process(suspect: Suspect, *, wrapped: bool) -> Verdict:
    if suspect.role == "exiting":
        return keep("it is exiting")
    if suspect.role == "dvm":
        return keep("a DVM or server, persistent on purpose")
    if suspect.role == "daemon":
        if suspect.lifeline is None:
            return keep("cannot tell whether its owner lives")
        if suspect.lifeline:
            return keep("its owner is alive")
        return keep("it still has ranks") if suspect.has_children else Verdict(True, "owner gone")
    if suspect.role not in ("rank", "worker") or not suspect.adopted:
        return keep("it may have been meant to outlive the job")
    if not wrapped:
        return keep("its parent seems gone, but mpilaunch did not start it")
    return Verdict(True, "launcher gone" if suspect.role == "rank" else "parent gone")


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
    if kind.proof == kinds.NEVER:
        return keep("it may be persistent on purpose")
    if not (stat.S_ISREG(status.st_mode) or (stat.S_ISDIR(status.st_mode) and kind.proof == kinds.OWNED)):
        return keep("not a regular file")
    if stat.S_ISREG(status.st_mode) and status.st_nlink > 1:
        return keep("a hard link to another file")
    if _in_use(evidence.contents):
        return keep(_in_use(evidence.contents))
    if kind.proof == kinds.HELD:
        return Verdict(True, "nobody has it open") if status.st_size else keep("empty, so perhaps being created")
    if evidence.owner:
        return keep(f"its owner may be {evidence.owner}")
    if evidence.contents.foreign:
        return keep("it holds another user's files")
    if evidence.ours:
        return Verdict(True, "owner gone")
    if not evidence.sees_all:
        return keep("its owner may be in a PID namespace that is not visible from here")
    return aged(Verdict(True, "owner gone"), evidence.age, SETTLING_SECONDS)


def session(evidence: Evidence) -> Verdict:
    found, contents = evidence.found, evidence.contents
    if found.other_host:
        return keep("it is another host's")
    if found.shape == "shared":
        if contents.files or evidence.owner:
            return keep("other jobs may use it")
        return Verdict(True, "empty")
    if _in_use(contents):
        return keep(_in_use(contents))
    if contents.foreign:
        return keep("it holds another user's files")
    if kinds.OUTPUT_FILES in contents.names:
        return keep("it holds Open MPI's output files")
    if found.shape == "terse" and contents.files and not contents.names:
        return keep("its contents are not a session directory's")
    if evidence.owner and not evidence.ours:
        return keep(f"its owner may be {evidence.owner}")
    # A released file is proof in any namespace; a pid only where nothing is hidden.
    if evidence.ours or evidence.sees_all or contents.names.intersection(kinds.HELD_SESSION_FILES):
        return Verdict(True, "owner gone")
    if contents.files:
        return keep("its owner may be in a PID namespace that is not visible from here")
    return aged(Verdict(True, "empty"), evidence.age, SETTLING_SECONDS)


def whereabouts(job: Job, here: Host) -> str:
    """ "here" if the record's pids mean something to us; else "earlier boot", "namespace" or "host"."""
    if any(launch.boot != here.boot for launch in job.launches):
        return "earlier boot" if all(launch.hostname == here.name for launch in job.launches) else "host"
    return "here" if all(launch.pid_namespace == here.pid_namespace for launch in job.launches) else "namespace"


def keeps_tmp(job: Job) -> str:
    """Why a private TMPDIR stays: "always", "on-failure" or not at all."""
    wishes = {launch.keep for launch in job.launches}
    if wishes - {"on-failure", "never"}:
        return "always"
    return "on-failure" if "on-failure" in wishes and not job.succeeded else ""


def job_directory(contents: Contents, user: str, kind: str) -> Verdict:
    """The free lock is the proof here, so a file that cannot be examined is no reason to keep it."""
    if user:
        return keep(f"{user} may use it")
    if contents.held:
        return keep("mapped by a live process")
    if kind == "session" and kinds.OUTPUT_FILES in contents.names:
        return keep("it holds Open MPI's output files")
    return Verdict(True, "its job has ended")
