"""A picture of a job that someone asks for from outside it, wrapped or not."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from mpilaunch.model.finding import Finding
from mpilaunch.model.watch import Answer, Question
from mpilaunch.nodes import ask, finder
from mpilaunch.processes import ranks
from mpilaunch.ps.overview import JobView
from mpilaunch.state import marker
from mpilaunch.system import processes
from mpilaunch.watch import answer, judging
from mpilaunch.watch.judging import Look

_BETWEEN_LOOKS = 1.0


class Picture(NamedTuple):
    name: str
    look: Look
    findings: list[Finding]


def of_jobs(jobs: Iterable[JobView], environ: Mapping[str, str]) -> list[Picture]:
    """Of those that have processes on this node. An srun and its tasks here are listed apart, but are one job."""
    pictures = [_of_job(job, environ) for job in jobs]
    return list({(picture.name, frozenset(picture.look.launches)): picture for picture in pictures}.values())


def _of_job(job: JobView, environ: Mapping[str, str]) -> Picture:
    members = [ranks.member(process) for process in map(processes.read, job.pids) if process]
    own = next((member for member in members if member.may_be_rank), members[0] if members else None)
    launches = tuple({member.launch for member in members if member.may_be_rank})
    question = Question((job.id,) if job.id else (), launches, stacks=True)
    peers = answer.peers(members)
    others = finder.Finder(environ).find(own.environ if own else {}, [member.process for member in members], peers)

    def everywhere() -> list[Answer]:
        here = answer.to(question, also=job.pids)
        if not judging.may_run_elsewhere(here, ranks.launcher_names(members)):
            return [here]
        return [here, *ask.everyone(question, others, environ)]

    return _take(f"job {job.id or job.pid}", everywhere)


def of_name(name: str, environ: Mapping[str, str]) -> Picture:
    """Of one that runs elsewhere: the name is a scheduler's id for it, or mpilaunch's."""
    is_ours = marker.is_job_id(name)
    others = finder.of_user(environ) if is_ours else finder.of_allocation(name, environ)
    question = Question(jobs=(name,) if is_ours else (), stacks=True)

    def everywhere() -> list[Answer]:
        here = [answer.to(question._replace(allocation=allocation.id)) for allocation, _ in others.allocations]
        return [*ask.without_repeats(here), *ask.everyone(question, others, environ)]

    return _take(f"job {name}", everywhere)


def _take(name: str, everywhere: Callable[[], list[Answer]]) -> Picture:
    """A second look is taken only if the first could be of a deadlock."""
    look = first = Look(time.monotonic(), everywhere())
    deadlocked = []
    if any(judging.all_wait(first, launch) for launch in first.launches):
        time.sleep(_BETWEEN_LOOKS)
        look = Look(time.monotonic(), everywhere())
        deadlocked = judging.deadlocked(first, look)
    findings = []
    for launch, own in look.launches.items():
        if launch in deadlocked:
            findings.append(judging.halted(look, launch, look.time - first.time)[0])
        elif mismatch := judging.singletons(own):
            findings.append(mismatch._replace(evidence=(*mismatch.evidence, *judging.picture(look, launch))))
    return Picture(name, look, findings)
