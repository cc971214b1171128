"""Surveying, judging and removing what is not inside a job's own directories."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable

from mpilaunch.clean import kinds, survey_files, survey_processes, verdict
from mpilaunch.clean.guard import guarded
from mpilaunch.clean.remove import Remover
from mpilaunch.clean.survey_files import Evidence, FoundFile, Surveyor
from mpilaunch.integrations import schedulers
from mpilaunch.model.enums import ItemKind, ProcessRole
from mpilaunch.model.leftovers import Shape
from mpilaunch.model.outcome import Item
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.state import marker

_BATCH = 200  # segments per turn, so that a long clean never holds up a job's end


def daemons(remover: Remover, snapshot: ProcessSnapshot, uid: int, older_than: float, grace: float) -> None:
    doomed = []
    listed = {item.pid for item in remover.items}
    for suspect in survey_processes.daemons(snapshot, uid):
        process = suspect.process
        judged = verdict.aged(verdict.process(suspect, wrapped=False), process.age, older_than)
        if process.pid in listed:
            continue
        if judged.remove:
            doomed.append((process, judged.reason))
        else:
            remover.items.append(Item(ItemKind.PROCESS, process.name, False, judged.reason, uid, pid=process.pid))
    remover.end(doomed, uid, grace)


def ranks_of_ended_job(remover: Remover, snapshot: ProcessSnapshot, uid: int, name: str, grace: float) -> None:
    """For an epilog. A scheduler may kill only the launcher's process group, and Hydra's ranks each have their own."""
    orphans = [
        process
        for process in snapshot.owned_by(uid)
        if survey_processes.looks_adopted(snapshot, process)
        and schedulers.is_in_job(snapshot.environ(process.pid), name)
    ]
    ranks = [
        process
        for process in orphans
        if survey_processes.examine(snapshot, process, adopted=True).role is ProcessRole.RANK
    ]
    with remover.working_for(name):
        remover.end([(process, f"launcher gone, and job {name} has ended") for process in ranks], uid, grace)


def unwrapped_ranks(remover: Remover, snapshot: ProcessSnapshot, uid: int) -> None:
    """These are only listed: without a record, nothing says who their true parent was."""
    listed = {item.pid for item in remover.items}
    for process in snapshot.processes.values():
        if (
            process.pid in listed
            or not survey_processes.looks_adopted(snapshot, process)
            or snapshot.uid(process.pid) != uid
        ):
            continue
        with guarded(remover.note, ItemKind.PROCESS, process.name, uid, process.pid):
            suspect = survey_processes.examine(snapshot, process, adopted=True)
            if suspect.role in (ProcessRole.RANK, ProcessRole.WORKER) and not marker.jobs(
                snapshot.environ(process.pid)
            ):
                reason = verdict.process(suspect, wrapped=False).reason
                remover.items.append(Item(ItemKind.PROCESS, process.name, False, reason, uid, pid=process.pid))


def files(
    remover: Remover,
    segments: list[FoundFile],
    sessions: list[FoundFile],
    older_than: float = 0,
    is_ours: Callable[[Evidence], bool] = lambda evidence: False,
    earlier: ProcessSnapshot | None = None,
) -> list[Evidence]:
    """Return the segments that were kept. An earlier snapshot may make the look at empty directories cheaper."""
    surveyor = Surveyor(remover.deadline)
    dead_singletons: set[tuple[int, str]] = set()
    kept: list[Evidence] = []
    for uid, batch in _batches(segments):
        with survey_files.cleaners_turn(uid):
            for found in batch:
                if not remover.within(1):
                    return kept
                with guarded(remover.note, ItemKind.SEGMENT, found.path, uid):
                    evidence = surveyor.segment(found)
                    evidence = evidence._replace(ours=is_ours(evidence))
                    judged = verdict.aged(verdict.segment(evidence), evidence.age, older_than)
                    if not remover.delete(ItemKind.SEGMENT, found.path, found.stat, judged, evidence.contents.bytes):
                        kept.append(evidence)
                    else:
                        dead_singletons.update((uid, name) for name in _singleton_directories(found))
    for found in (file for file in sessions if file.shape is not Shape.SHARED):
        # A singleton's directory holds no file that could show its owner, but it has its segment's number.
        ours = found.shape is Shape.SINGLETON and (found.stat.st_uid, os.path.basename(found.path)) in dead_singletons
        _session(remover, surveyor, found, older_than, ours=ours)
    # A launch that began since the last look may be about to use a shared one.
    surveyor = Surveyor(remover.deadline, earlier)
    for found in (file for file in sessions if file.shape is Shape.SHARED):
        _session(remover, surveyor, found, older_than, ours=False)
    return kept


def _singleton_directories(segment: FoundFile) -> list[str]:
    hits = (re.fullmatch(layout.singleton_segment, os.path.basename(segment.path)) for layout in kinds.SESSIONS)
    return [str(int(hit[1], 16)) for hit in hits if hit]


def _batches(segments: Iterable[FoundFile]) -> list[tuple[int, list[FoundFile]]]:
    by_user: dict[int, list[FoundFile]] = {}
    for found in segments:
        by_user.setdefault(found.stat.st_uid, []).append(found)
    return [(uid, own[at : at + _BATCH]) for uid, own in by_user.items() for at in range(0, len(own), _BATCH)]


def _session(remover: Remover, surveyor: Surveyor, found: FoundFile, older_than: float, *, ours: bool) -> None:
    shared = found.shape is Shape.SHARED
    uid = found.stat.st_uid
    with guarded(remover.note, ItemKind.SESSION_DIRECTORY, found.path, uid), survey_files.cleaners_turn(uid):
        evidence = surveyor.session(found, ours=ours)
        judged = (
            verdict.session(evidence) if shared else verdict.aged(verdict.session(evidence), evidence.age, older_than)
        )
        if judged.remove or not shared:
            size = evidence.contents.bytes
            remover.delete(ItemKind.SESSION_DIRECTORY, found.path, found.stat, judged, size, contents=not shared)
