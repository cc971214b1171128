"""This node's answer to a question about a job."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Sequence

from mpilaunch.clean import kinds
from mpilaunch.clean.remove import Remover
from mpilaunch.diagnose import flight_recorder, notes, progress, ranks, stacks
from mpilaunch.diagnose.ranks import Member
from mpilaunch.model.watch import Answer, Bond, Failure, Question, RankView
from mpilaunch.rules import running
from mpilaunch.state import failures, record, state_dirs
from mpilaunch.state.cache import Cache
from mpilaunch.system import processes, traffic
from mpilaunch.system.processes import Process

_REAPING_SECONDS = 5


def to(question: Question, also: Iterable[int] = ()) -> Answer:
    """The pids are those of further processes that are known to be the job's."""
    wrapped = [each.process.pid for own in in_local_terms(question) for each in ranks.members(own)]
    members = ranks.members(question, [*also, *wrapped])
    return about(ranks.of(members), members, question)


def about(found: Sequence[RankView], members: Sequence[Member], question: Question) -> Answer:
    """The answer for ranks that have been found already. Only a question for stacks gets the costly parts."""
    cache, host = Cache.existing(), os.uname().nodename
    if question.end_with is not None:
        _end(members, question, question.end_with, cache)
    working = ranks.with_descendants(members)
    found = progress.measure(found, working, thorough=question.stacks)
    launches = {*question.launches, *(each.launch for each in found)}
    ids = {*question.jobs, *launches}
    if not question.stacks:
        return Answer(host, tuple(found), tuple(failures.read(cache, ids)), peers(members))

    unmarked = ranks.unmarked(question, working) if question.counts_unmarked else []
    other_cpu, has_partners = progress.of_other_processes(found, [*working, *unmarked])
    stack_of, remarks, lacks_ptrace = stacks.read([each.pid for each in found])
    found = [each._replace(**stack_of[each.pid]._asdict()) for each in found]
    remarks += flight_recorder.remarks(found)
    recorded = failures.read(cache, ids)
    failed = failures.merged([*_noted(found), *recorded]) + failures.departures(cache, launches)
    nameless = None if running.is_all_here(found) else ranks.nameless({each.pid for each in found})
    if nameless:
        remarks.append(f"the variables of {nameless.label} on {host} cannot be read, so it may be a rank too")
    answer = Answer(host, tuple(found), tuple(failed), peers(members), tuple(remarks))
    return answer._replace(
        other_cpu=other_cpu,
        unmarked_bytes=progress.bytes_moved(unmarked),
        has_partners=has_partners,
        has_nameless=bool(nameless),
        lacks_ptrace=lacks_ptrace,
    )


def _noted(found: Sequence[RankView]) -> Iterator[Failure]:
    """The ranks that have failed and live on. Behind a script, no mpilaunch follows those of other nodes."""
    for each in found:
        fd = notes.open_for(each.pid) if each.bond is Bond.JOINED and each.size != 1 else None
        if fd is not None:
            note = notes.read(fd)
            os.close(fd)
            if note and note.time:
                who = (each.launch, each.rank, each.host, each.pid)
                yield Failure(*who, note.time, note.status, note.cause, note.where, each.bond, is_alive=True)


def in_local_terms(question: Question) -> list[Question]:
    """One for each of this node's launches for those jobs. The marker below it holds this node's own id."""
    if not question.jobs:
        return []
    local = []
    for held in record.each(state_dirs.of_user(os.geteuid()), os.geteuid()):
        try:
            job = held.read()
        except record.Unreadable:
            continue
        if job.global_id in question.jobs and job.launches:
            local.append(Question(jobs=(job.id,), allocation=job.launches[0].allocation))
    return local


def peers(members: Sequence[Member]) -> tuple[str, ...]:
    """Only launchers and daemons count. A rank may be connected to anything, such as a database."""
    above = [ancestor for each in members if each.launch for ancestor in processes.ancestors(each.process.pid)]
    candidates = {each.pid: each for each in (*above, *(each.process for each in members))}.values()
    starters = [each for each in candidates if each.name.startswith(kinds.LAUNCHERS + kinds.DAEMONS)]
    return traffic.remote_addresses(each.pid for each in starters if each.name not in kinds.CARRIERS)


def _end(members: Sequence[Member], question: Question, status: int, cache: Cache) -> None:
    """Only the processes of the launches that were named. Their wrappers stay, to report the status."""
    for launch in question.launches:
        failures.order_end(cache, launch, status)
    ours = (*kinds.HELPER_NAMES, "mpilaunch")
    doomed = [each.process for each in members if each.launch in question.launches and each.process.name not in ours]
    doomed = [each for each in doomed if each.pid != os.getpid() and not each.name.startswith(kinds.DAEMONS)]
    Remover().end([(each, "its job was ended") for each in doomed], os.geteuid(), question.grace)
    stuck = _stuck_daemons([each.process for each in members if each.process.name in kinds.HANGING_DAEMONS], doomed)
    Remover().end([(each, "it hangs after its ranks were ended") for each in stuck], os.geteuid(), 0)


def _stuck_daemons(daemons: Sequence[Process], ended: Sequence[Process]) -> list[Process]:
    """Those that do not reap their ranks. Their launcher would wait for ever."""
    until = time.monotonic() + _REAPING_SECONDS
    while (stuck := [each for each in daemons if _has_only_unreaped(each, ended)]) and time.monotonic() < until:
        time.sleep(0.05)
    return stuck


def _has_only_unreaped(daemon: Process, ended: Sequence[Process]) -> bool:
    """Whether one of those is still its child, and it has no other work than to reach other nodes."""
    below = [each for each in map(processes.read, processes.descendants(daemon.pid) - {daemon.pid}) if each]
    has_work = any(each.alive and each.name not in kinds.CARRIERS for each in below)
    return not has_work and not {each.pid for each in below}.isdisjoint(each.pid for each in ended)
