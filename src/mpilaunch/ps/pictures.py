"""A picture of a job that someone asks for from outside it, wrapped or not."""

from __future__ import annotations

import signal
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from mpilaunch.model.finding import Finding
from mpilaunch.model.watch import Answer, JobSnapshot, Question
from mpilaunch.nodes import ask, finder
from mpilaunch.processes import ranks, roles
from mpilaunch.ps.overview import JobView
from mpilaunch.state import marker
from mpilaunch.system import processes, stops
from mpilaunch.watch import answer, hang_findings, judging, timeline
from mpilaunch.watch.timeline import HangState

_BETWEEN_SNAPSHOTS = 1.0
_HANGS = (HangState.FAILED, HangState.DEADLOCKED, HangState.STUCK)


class Picture(NamedTuple):
    name: str
    snapshot: JobSnapshot
    findings: list[Finding]


def pictures_of_jobs(jobs: Iterable[JobView], environ: Mapping[str, str], sample_seconds: float) -> list[Picture]:
    """Of those that have processes on this node. An srun and its tasks here are listed apart, but are one job."""
    pictures = [_of_job(job, environ, sample_seconds) for job in jobs]
    return list({(picture.name, frozenset(picture.snapshot.launches)): picture for picture in pictures}.values())


def _of_job(job: JobView, environ: Mapping[str, str], sample_seconds: float) -> Picture:
    members = [ranks.member(process) for process in map(processes.read, job.pids) if process]
    own = next((member for member in members if member.may_be_rank), members[0] if members else None)
    launches = tuple({member.launch for member in members if member.may_be_rank})
    # With mpilaunch inside the ranks, their launcher is listed apart, and must not pass for a rank.
    has_program = any(roles.is_program(member.process) for member in members)
    question = Question((job.id,) if job.id else (), launches, stacks=True, takes_lone=bool(job.id) or has_program)
    peers = answer.peers(members)
    others = finder.Finder(environ).find(own.environ if own else {}, [member.process for member in members], peers)

    def everywhere(question: Question) -> list[Answer]:
        def here() -> Answer:
            return answer.to(question, also=job.pids)

        first = answer.to(question._replace(stacks=False, takes_lone=False), also=job.pids)
        if not judging.may_run_elsewhere(first, ranks.launcher_names(members)):
            return [here()]
        return _at_once(lambda: [here()], lambda: ask.everyone(question, others, environ))

    return _take(f"job {job.id or job.pid}", everywhere, question, sample_seconds)


def picture_of_name(name: str, environ: Mapping[str, str], sample_seconds: float) -> Picture:
    """Of one that runs elsewhere: the name is a scheduler's id for it, or mpilaunch's."""
    is_ours = marker.is_job_id(name)
    others = finder.of_user(environ) if is_ours else finder.of_allocation(name, environ)
    question = Question(jobs=(name,) if is_ours else (), stacks=True, takes_lone=True)

    def everywhere(question: Question) -> list[Answer]:
        here = (answer.to(question._replace(allocation=allocation.id)) for allocation, _ in others.allocations)
        return _at_once(lambda: ask.without_repeats(here), lambda: ask.everyone(question, others, environ))

    return _take(f"job {name}", everywhere, question, sample_seconds)


def _at_once(here: Callable[[], list[Answer]], elsewhere: Callable[[], list[Answer]]) -> list[Answer]:
    """All nodes are to be sampled over the same time. Where any has ranks, a script around them is none."""
    # Ctrl-Z must wait while this thread holds a rank, so the other one does not take it.
    with ThreadPoolExecutor(
        1, initializer=signal.pthread_sigmask, initargs=(signal.SIG_BLOCK, stops.OF_TERMINAL)
    ) as pool:
        asked = pool.submit(elsewhere)
        answers = [*here(), *asked.result()]
    if not any(rank.launcher for given in answers for rank in given.ranks):
        return answers
    return [given._replace(ranks=tuple(rank for rank in given.ranks if rank.launcher)) for given in answers]


def _take(
    name: str, everywhere: Callable[[Question], list[Answer]], question: Question, sample_seconds: float
) -> Picture:
    """A second snapshot is taken only if the first could be of a hang."""

    def snapshot(sample_seconds: float = 0) -> JobSnapshot:
        answers = tuple(everywhere(question._replace(sample_seconds=sample_seconds)))
        return JobSnapshot(time.monotonic(), answers, wall_time=time.time())

    snapshots = [snapshot(sample_seconds)]
    if not sample_seconds and any(found.state in _HANGS for found in timeline.judge(snapshots, 0)):
        time.sleep(_BETWEEN_SNAPSHOTS)
        snapshots.append(snapshot())
    last = snapshots[-1]
    hangs = {found.launch: found for found in timeline.judge(snapshots, 0) if _is_shown(found, last)}
    findings = []
    for launch, own in last.launches.items():
        if launch in hangs:
            findings.append(hang_findings.of(last, hangs[launch]))
        elif mismatch := judging.singletons(own):
            findings.append(mismatch._replace(evidence=(*mismatch.evidence, *judging.picture(last, launch))))
    return Picture(name, last, findings)


def _is_shown(found: timeline.Standstill, snapshot: JobSnapshot) -> bool:
    """A second is too short to tell a wait for a GPU from a kernel, unless NCCL's counts differ."""
    may_compute = any(rank.is_on_gpu for rank in found.waiting) and not (
        snapshot.collectives and snapshot.collectives.are_uneven
    )
    return bool(found.span) and found.state in _HANGS and not (may_compute and found.state is HangState.DEADLOCKED)
