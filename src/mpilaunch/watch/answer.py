"""This node's answer to a question about a job."""

from __future__ import annotations

import os
import socket
import stat
import struct
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

from mpilaunch.clean import kinds, sweep
from mpilaunch.clean.remove import Remover
from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.enums import Recovery
from mpilaunch.model.watch import Activity, Answer, Failure, JoinState, Links, Question, RankView
from mpilaunch.processes import notes, ranks, roles
from mpilaunch.processes.roles import Member
from mpilaunch.state import marker, record, state_dirs
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import host as host_facts
from mpilaunch.system import linux, processes, traffic
from mpilaunch.system.processes import Process
from mpilaunch.text import whole_number
from mpilaunch.watch import calls, judging, nccl, progress, rank_ends, shares, stack_requests, stacks
from mpilaunch.watch.rank_ends import RankEnds

_REAPING_SECONDS = 5
_ASKING_RANKS = 2


def to(question: Question, also: Iterable[int] = ()) -> Answer:
    """The pids are those of further processes that are known to be the job's."""
    if question.asked_from == os.uname().nodename:  # its stacks might have to come from the agent that is asking
        question = question._replace(stacks=False)
    wrapped = [member.process.pid for own in in_local_terms(question) for member in ranks.members(own)]
    members = ranks.members(question, [*also, *wrapped])
    found = ranks.of(members) or (ranks.lone(members) if question.takes_lone else [])
    return about(found, members, question).answer


class LocalAnswer(NamedTuple):
    answer: Answer
    anchors: Sequence[stacks.Anchor] = ()  # they are of use only on this node


def about(found: Sequence[RankView], members: Sequence[Member], question: Question) -> LocalAnswer:
    """The answer for ranks that have been found already. Only a question for stacks gets the costly parts."""
    ends, host = RankEnds(), os.uname().nodename
    if question.end_with is not None:
        _end(members, question, question.end_with)
    if question.sweeps:
        sweep.run(host_facts.gather(), kinds.SEGMENTS)
    if question.job_seconds:
        sweep.recent_segments(question.job_seconds)
    launches = {*question.launches, *(rank.launch for rank in found)}
    recorded = ends.failures({*question.jobs, *launches})
    lost_ends = tuple(ends.lost_ends({*question.jobs, *launches}))
    if not question.stacks:
        measured, hang_records = progress.measure(found, thorough=False), ends.hang_records(question.jobs)
        brief = Answer(host, tuple(measured), tuple(recorded), peers(members), hang_records=tuple(hang_records))
        return LocalAnswer(brief._replace(peaks=tuple(ends.peaks(question.jobs)), lost_ends=lost_ends))

    working = ranks.with_descendants(members)
    without_job_id = ranks.without_job_id(question, working) if question.counts_without_job_id else []
    found, anchors, remarks, _ = _with_stacks(found, working)
    if question.sample_seconds:
        found = shares.measure(found, question.sample_seconds)
        if not all(processes.read(rank.pid) for rank in found):
            remarks.append(f"ranks on {host} have ended during the sample")
        elif linux.yama_mode() == 1 and any(rank.waiting_share is None for rank in found):
            remarks.append(f"Yama forbids sampling ranks on {host}; watch.any_tracer=true allows it for a Python job")
    parallel = [rank for rank in found if rank.size != 1]
    others = progress.of_others(parallel or (found if question.takes_lone else []), [*working, *without_job_id])
    failed = rank_ends.merged([*_noted(found), *recorded]) + ends.departures(launches)
    unreadable = None if judging.is_all_here(found) else ranks.with_lost_environ({rank.pid for rank in found})
    if unreadable:
        remarks.append(f"the variables of {unreadable.label} on {host} cannot be read, so it may be a rank too")
    is_waiting = any(rank.activity is Activity.WAITING for rank in found)
    spans_nodes = is_waiting and not judging.is_all_here(found)
    found = _with_links(found, members) if spans_nodes else found
    answer = Answer(
        host,
        tuple(progress.measure(found, thorough=True)),
        tuple(failed),
        peers(members),
        (*remarks, *nccl.flight_recorder_remarks(found)),
        other_cpu=others.cpu,
        other_traffic=others.traffic,
        has_partners=others.has_partners,
        has_lost_environ=bool(unreadable),
        recovery=_recovery(found, members),
        fabric_bytes=progress.fabric_bytes(),
        interfaces=traffic.interfaces() if spans_nodes else (),
        # Any one rank answers for the whole job, so few nodes ask.
        collectives=nccl.ask(found) if is_waiting and found[0].rank < _ASKING_RANKS else None,
        lost_ends=lost_ends,
    )
    return LocalAnswer(_with_unseen_work(answer, working), anchors)


def _with_stacks(found: Sequence[RankView], members: Sequence[Member]) -> stacks.Stacks:
    """Where rank 0 has not come to meet the others, only their stacks show that a program's children are ranks."""
    read = stack_requests.read(found, progress.workers_of(found, members))
    joining = [
        worker.id for rank in read.ranks if rank.size == 1 for worker in rank.workers if calls.is_joining(worker.frames)
    ]
    started = [rank for rank in ranks.of(members, joining=joining) if rank.size != 1] if joining else []
    return stack_requests.read(started, progress.workers_of(started, members)) if started else read


def _with_links(found: Sequence[RankView], members: Sequence[Member]) -> list[RankView]:
    unanswered = traffic.unanswered(rank.pid for rank in found)
    environs = {member.process.pid: member.environ for member in members}

    # That takes reading files, so one rank stands for its launch.
    uses_all = {
        launch: mpi.get(rank.library).uses_all_interfaces(LocalMachine(environs.get(rank.pid, {})))
        for launch, rank in {rank.launch: rank for rank in found}.items()
    }
    return [rank._replace(links=Links(unanswered.get(rank.pid, ()), uses_all[rank.launch])) for rank in found]


def _recovery(found: Sequence[RankView], members: Sequence[Member]) -> Recovery:
    """A launcher shows it in its own arguments and variables, or in those that it gives its ranks."""
    kinds_of_ranks = {launchers.get(rank.launcher) for rank in found}
    pids = {rank.pid for rank in found}
    settings = [(processes.argv(starter.pid), processes.environ(starter.pid)) for starter in _starters(members)]
    settings += [([], member.environ) for member in members if member.process.pid in pids]
    told = {launcher.recovery(argv, environ) for launcher in kinds_of_ranks for argv, environ in settings}
    return max(told, key=list(Recovery).index, default=Recovery.NONE)


def _with_unseen_work(answer: Answer, members: Sequence[Member]) -> Answer:
    """A rank's stack shows whether it waits for its GPU, and its parents and forks only have the driver loaded.

    A launcher only looks at the devices. Where the job has no ranks, its launcher stands for work elsewhere.
    """
    pids = {rank.pid for rank in answer.ranks}
    in_mpi = {
        rank.pid
        for rank in answer.ranks
        if rank.frames and rank.frames[-1].function.startswith("MPI") and not rank.is_on_gpu
    }
    relatives = processes.descendants(*pids) | {above.pid for pid in pids for above in processes.ancestors(pid)}
    job = [member.process for member in members if member.process.pid != os.getpid()]
    with_gpu = {
        process.pid: progress.work_on_gpu(process)
        for process in job
        if roles.is_program(process) and process.pid not in in_mpi
    }
    sees_ranks = not (answer.ranks and all(not rank.launcher for rank in answer.ranks))
    elsewhere = [progress.work_elsewhere(process, sees_ranks=sees_ranks) for process in job]

    def located(sentences: Iterable[str]) -> tuple[str, ...]:
        return tuple(f"on {answer.host}, {sentence}" for sentence in sentences if sentence)

    return answer._replace(
        unseen_work=located([*elsewhere, *(sentence for pid, sentence in with_gpu.items() if pid not in relatives)]),
        gpu_users=located(sentence for pid, sentence in with_gpu.items() if pid in relatives),
    )


def _noted(found: Sequence[RankView]) -> Iterator[Failure]:
    """The ranks that have failed and live on. Behind a script, no mpilaunch follows those of other nodes."""
    for rank in found:
        fd = notes.open_for(rank.pid) if rank.join_state is JoinState.JOINED and rank.size != 1 else None
        if fd is not None:
            note = notes.read(fd)
            os.close(fd)
            if note:
                who = (rank.launch, rank.rank, rank.host, rank.pid)
                yield Failure(*who, note.time, notes.STATUS, note.cause, note.where, rank.join_state, is_alive=True)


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
    return traffic.remote_addresses(starter.pid for starter in _starters(members) if starter.name not in roles.CARRIERS)


def _starters(members: Sequence[Member]) -> list[Process]:
    """Return the launchers and daemons among those processes, and above the ranks."""
    above = [ancestor for member in members if member.launch for ancestor in processes.ancestors(member.process.pid)]
    candidates = {process.pid: process for process in (*above, *(member.process for member in members))}.values()
    return [process for process in candidates if roles.may_start_ranks(process)]


def _end(members: Sequence[Member], question: Question, status: int) -> None:
    """Only the processes of the launches that were named. Their parents stay, to report the status."""
    marked = {(member.launch, job) for member in members for job in marker.jobs(member.environ)}
    for launch, job in marked:
        if launch in question.launches:
            record.append(record.path_of(job), "order", launch=launch, status=status)
    ours = (*roles.HELPER_NAMES, "mpilaunch")
    doomed = [
        member.process for member in members if member.launch in question.launches and member.process.name not in ours
    ]
    doomed = [
        process
        for process in doomed
        if process.pid != os.getpid() and not process.name.startswith(launchers.DAEMON_NAMES)
    ]
    with _passing_status([member for member in members if question.aborts and member.process in doomed], status):
        Remover().end([(process, "its job was ended") for process in doomed], os.geteuid(), question.grace)
    stuck = _stuck_daemons(
        [member.process for member in members if member.process.name in kinds.HANGING_DAEMONS], doomed
    )
    stuck += _stuck_launchers(members, doomed)
    Remover().end([(process, "it hangs after its ranks were ended") for process in stuck], os.geteuid(), 0)


@contextmanager
def _passing_status(doomed: Sequence[Member], status: int) -> Iterator[None]:
    """Have the launcher exit with that status, where its ranks have no parent of ours that could.

    With copies of their connections, it does not notice their end before it has been told to abort.
    """
    connections = list(filter(None, map(_connection_to_launcher, doomed)))
    try:
        yield
    finally:
        for request, connection in connections:
            with connection, suppress(OSError):
                connection.send(request.format(status=status).encode(), socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL)


def _connection_to_launcher(member: Member) -> tuple[str, socket.socket] | None:
    """Return its launcher's request to abort, and a copy of the socket that takes it. That needs Linux 5.6."""
    request = launchers.get(member.rank.launcher).abort_request
    number = whole_number(member.environ.get(launchers.CONNECTION_VARIABLE))
    copy = linux.copy_descriptor(member.process.pid, number) if request and number is not None else None
    if copy is None:
        return None
    # After MPI_Finalize the number may have gone to anything else, so the other end must be the launcher's.
    if stat.S_ISSOCK(os.fstat(copy).st_mode):
        connection = socket.socket(fileno=copy)
        maker, _, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if (peer := processes.read(maker)) and peer.name in launchers.DAEMON_NAMES:
            return request, connection
        connection.detach()
    os.close(copy)
    return None


def _stuck_daemons(daemons: Sequence[Process], ended: Sequence[Process]) -> list[Process]:
    """Those that do not reap their ranks. Their launcher would wait for ever."""
    until = time.monotonic() + _REAPING_SECONDS
    while (
        stuck := [process for process in daemons if _has_only_unreaped(process, ended)]
    ) and time.monotonic() < until:
        time.sleep(0.05)
    return stuck


def _stuck_launchers(members: Sequence[Member], ended: Sequence[Process]) -> list[Process]:
    """An mpirun can hang in the same way, and the script around it would then wait for ever."""
    parents = {process.ppid for process in ended}
    mpiruns = [member.process for member in members if member.process.name.startswith(launchers.MPIRUN_NAMES)]
    left = processes.wait_gone([mpirun for mpirun in mpiruns if mpirun.pid in parents], _REAPING_SECONDS)
    return [mpirun for mpirun in left if not _has_work(_below(mpirun))]


def _below(process: Process) -> list[Process]:
    return [child for child in map(processes.read, processes.descendants(process.pid) - {process.pid}) if child]


def _has_work(below: Sequence[Process]) -> bool:
    return any(process.alive and process.name not in roles.CARRIERS for process in below)


def _has_only_unreaped(daemon: Process, ended: Sequence[Process]) -> bool:
    """Whether one of those is still its child, and it has no other work than to reach other nodes."""
    below = _below(daemon)
    return not _has_work(below) and not {process.pid for process in below}.isdisjoint(process.pid for process in ended)
