"""`mpilaunch ps`."""

from __future__ import annotations

from mpilaunch import units
from mpilaunch.clean import kinds
from mpilaunch.cli import options
from mpilaunch.diagnose import overview
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.output import render
from mpilaunch.profile import lookup
from mpilaunch.system import host

OPTIONS = (options.JSON, options.PROFILE, options.HELP)
USAGE = f"""\
usage: mpilaunch ps [OPTIONS]

List your MPI jobs on this node, whether or not mpilaunch started them.

{options.describe(OPTIONS)}"""
_COMMAND_WIDTH = 60


def main(words: list[str], environ: dict[str, str]) -> int:
    given = options.parse_all("ps", words, OPTIONS)
    if "--help" in given:
        print(USAGE)
        return 0
    profile = lookup.load(given.last("--profile"), environ)
    here = host.supervised("ps")
    jobs = overview.jobs(here, kinds.segments(profile))
    findings = [
        _stuck(job)._replace(hosts=(here.name,)) for job in jobs if job.waits and job.state is overview.State.LIVE
    ]
    if "--json" in given:
        listed = [{**job._asdict(), "wrapped": bool(job.id), "waits": [w.text for w in job.waits]} for job in jobs]
        render.document(jobs=listed, findings=[each._asdict() for each in findings])
    elif jobs:
        header = ("PID", "JOB", "STATE", "RANKS", "DAEMONS", "AGE", "MEMORY", "SEGMENTS", "COMMAND")
        render.table(header, map(_row, jobs))
        render.lines(line for each in findings for line in each.lines())
    else:
        render.lines(["No MPI jobs."])
    return 0


def _stuck(job: overview.JobView) -> Finding:
    message = f"the job with pid {job.pid} is stuck in start-up"
    return finding("hwloc-gl", Severity.WARNING, message, *(wait.text for wait in job.waits))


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
