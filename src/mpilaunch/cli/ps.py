"""`mpilaunch ps`."""

from __future__ import annotations

from mpilaunch import units
from mpilaunch.clean import kinds
from mpilaunch.cli import options
from mpilaunch.cli.options import Option
from mpilaunch.cluster import snapshot
from mpilaunch.diagnose import overview
from mpilaunch.errors import Error
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.watch import RankView
from mpilaunch.output import render
from mpilaunch.profile import lookup
from mpilaunch.rules import running
from mpilaunch.system import host

OPTIONS = (
    Option("--stacks", "", "show where every rank is, on all of its nodes"),
    Option("--job", "ID|PID", "only this job: its id, the scheduler's, or a pid"),
    options.JSON,
    options.PROFILE,
    options.HELP,
)
USAGE = f"""\
usage: mpilaunch ps [OPTIONS]

List your MPI jobs on this node, whether or not mpilaunch started them.
With --job, it also works from a login node. The jobs go on running.

{options.describe(OPTIONS)}"""
_COMMAND_WIDTH = 60


def main(words: list[str], environ: dict[str, str]) -> int:
    given = options.parse_all("ps", words, OPTIONS)
    if "--help" in given:
        print(USAGE)
        return 0
    profile, here = lookup.load(given.last("--profile"), environ), host.supervised("ps")
    jobs, wanted = overview.jobs(here, kinds.segments(profile)), given.last("--job")
    if wanted is not None:
        jobs = [job for job in jobs if wanted in (job.id, *map(str, job.pids), *map(str, job.wrappers))]
    stuck = [job for job in jobs if job.waits and job.state is overview.State.LIVE]
    findings = [_stuck(job)._replace(hosts=(here.name,)) for job in stuck]
    pictures = []
    if wanted is not None and not jobs:
        pictures = [snapshot.of_name(wanted, environ)]
        if not (pictures[0].look.launches or pictures[0].look.unknown_hosts):
            raise Error(f"no running job of yours has the id or pid '{wanted}'; see `mpilaunch ps`, or squeue")
    elif "--stacks" in given:
        pictures = [snapshot.of_job(job, environ) for job in jobs]
    findings += [each for picture in pictures for each in picture.findings]
    if "--json" in given:
        ranks = [_rank_fields(rank) for each in pictures for own in each.look.launches.values() for rank in own]
        unknown = [name for each in pictures for name in each.look.unknown_hosts]
        listed = list(map(_job_fields, jobs))
        render.document(jobs=listed, ranks=ranks, unknown_hosts=unknown, findings=[each._asdict() for each in findings])
        return 0
    if jobs:
        render.table(
            ("PID", "JOB", "STATE", "RANKS", "DAEMONS", "AGE", "MEMORY", "SEGMENTS", "COMMAND"), map(_row, jobs)
        )
    elif not pictures:
        render.lines(["No MPI jobs."])
    render.lines(line for job in stuck for line in _stuck(job).lines())
    for picture in pictures:
        render.lines(["", *_picture_lines(picture, with_stacks="--stacks" in given)])
    return 0


def _picture_lines(picture: snapshot.Picture, *, with_stacks: bool) -> list[str]:
    if picture.findings and with_stacks:
        return [f"{picture.name}:", *(line for each in picture.findings for line in each.lines())]
    summary = "; ".join(map(running.sentence, picture.look.launches.values())) or "no rank was found"
    return [f"{picture.name}: {summary}", *(f"  {line}" for line in running.picture(picture.look) if with_stacks)]


def _stuck(job: overview.JobView) -> Finding:
    message = f"the job with pid {job.pid} is stuck in start-up"
    return finding("hwloc-gl", Severity.WARNING, message, *(wait.text for wait in job.waits))


def _job_fields(job: overview.JobView) -> dict[str, object]:
    fields = {name: value for name, value in job._asdict().items() if name != "wrappers"}
    return {**fields, "wrapped": bool(job.id), "waits": [wait.text for wait in job.waits]}


def _rank_fields(rank: RankView) -> dict[str, object]:
    names = ("rank", "size", "host", "pid", "launcher", "library", "bond", "activity", "call", "where")
    return {**{name: getattr(rank, name) for name in names}, "stack": [frame._asdict() for frame in rank.frames]}


def _row(job: overview.JobView) -> list[str]:
    command = " ".join(job.command)
    return [
        str(job.pid or "-"),
        job.id or "unwrapped",
        job.state,
        str(job.ranks),
        str(job.daemons),
        units.format_duration(job.age),
        units.format_size(job.memory_bytes),
        units.format_size(job.segment_bytes),
        command if len(command) <= _COMMAND_WIDTH else command[: _COMMAND_WIDTH - 3] + "...",
    ]
