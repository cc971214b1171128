"""`mpilaunch ps`."""

from __future__ import annotations

from mpilaunch.admin import as_user
from mpilaunch.clean import kinds
from mpilaunch.cli import nodes, options, ps_nodes
from mpilaunch.cli.options import Given, Option
from mpilaunch.cluster import snapshot
from mpilaunch.cluster.snapshot import Picture
from mpilaunch.diagnose import overview
from mpilaunch.diagnose.overview import JobView
from mpilaunch.errors import Error
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import Host
from mpilaunch.model.outcome import Item
from mpilaunch.output import jobs as listing
from mpilaunch.output import render
from mpilaunch.profile import lookup
from mpilaunch.rules import launch as launch_rules
from mpilaunch.rules import running
from mpilaunch.system import host

OPTIONS = (
    Option("--stacks", "", "show where every rank is, on all of its nodes"),
    Option("--job", "ID|PID", "only this job: its id, the scheduler's, or a pid"),
    Option("--all-users", "", "as root, everyone's jobs"),
    nodes.OPTION,
    options.JSON,
    options.PROFILE,
    options.HELP,
)
_IF_NOT_RUNNING = "`mpilaunch ps` lists the running ones; for a job that has ended, try `mpilaunch explain` on its log"
USAGE = f"""\
usage: mpilaunch ps [OPTIONS]

List your MPI jobs on this node, whether or not mpilaunch started them.
With --job, it also works from a login node. The jobs go on running.

{options.describe(OPTIONS)}"""


def main(words: list[str], environ: dict[str, str]) -> int:
    rest = options.parse(words, OPTIONS)[1]
    if rest and rest[0].isdigit():
        raise Error(f"to name a job, write: mpilaunch ps --job {rest[0]}")
    given = options.parse_all("ps", words, OPTIONS)
    if "--help" in given:
        print(USAGE)
        return 0
    profile, here = lookup.load(given.last("--profile"), environ), host.supervised("ps")
    all_users = nodes.wants_all_users(given, here, "ps")
    if "--nodes" in given:
        ps_nodes.show(given, nodes.passed_on(given, OPTIONS, ["--job", "--stacks"]), environ)
    else:
        troubles: list[Item] = []
        jobs = overview.jobs(here, kinds.segments(profile), troubles.append, all_users=all_users)
        _show(given, jobs, troubles, here, environ)
    return 0


def _show(given: Given, jobs: list[JobView], troubles: list[Item], here: Host, environ: dict[str, str]) -> None:
    wanted, all_users = given.last("--job"), "--all-users" in given
    if wanted is not None:
        jobs = [job for job in jobs if _is_named(job, wanted, here)]
    warnings = [_stuck(job, here) for job in jobs if job.waits and job.state is overview.State.LIVE]
    warnings += [launch_rules.own_trouble(f"list {item.name}", item.reason) for item in troubles]
    pictures, others = [], []
    if wanted is not None and not jobs:
        pictures = [_picture_of_name(wanted, environ, all_users=all_users)]
    elif "--stacks" in given:
        pictures = snapshot.of_jobs([job for job in jobs if job.uid == here.uid], environ)
        others = [_ask_owner(job, given, environ) for job in jobs if job.uid != here.uid and job.pid]
    entries = list(map(listing.entry, jobs))
    if "--json" in given:
        ranks = [rank for each in pictures for launch in each.look.launches.values() for rank in launch]
        unknown_hosts = [name for each in pictures for name in each.look.unknown_hosts]
        findings = [*warnings, *(found for each in pictures for found in each.findings)]
        listing.print_document(entries, ranks, unknown_hosts, findings, others)
        return
    if jobs:
        listing.print_table(entries, ["user"] if all_users else [])
    elif not pictures:
        is_partial = here.uid == 0 and not all_users and overview.jobs(here, (), troubles.append, all_users=True)
        render.lines(["None of root's; --all-users shows the other users' MPI jobs." if is_partial else "No MPI jobs."])
    render.lines(line for each in warnings for line in each.lines())
    for picture in pictures:
        render.lines(["", *_picture_lines(picture, with_stacks="--stacks" in given)])
    listing.print_stacks(others)


def _is_named(job: JobView, name: str, here: Host) -> bool:
    """One's own batch job does not count, since that is looked at on all of its nodes."""
    is_others_batch_job = name == job.allocation and job.uid != here.uid
    return is_others_batch_job or name in (job.id, *map(str, job.pids), *map(str, job.wrappers))


def _picture_of_name(name: str, environ: dict[str, str], *, all_users: bool) -> Picture:
    picture = snapshot.of_name(name, environ)
    if not (picture.look.launches or picture.look.unknown_hosts):
        whose = "on this node" if all_users else "of yours"
        raise Error(f"no running job {whose} has the id or pid '{name}'", _IF_NOT_RUNNING)
    return picture


def _ask_owner(job: JobView, given: Given, environ: dict[str, str]) -> str:
    form = ["--json"] if "--json" in given else []
    return as_user.output_of(job.uid, ["ps", "--stacks", f"--job={job.pid}", *form], environ)


def _picture_lines(picture: Picture, *, with_stacks: bool) -> list[str]:
    if picture.findings and with_stacks:
        return [f"{picture.name}:", *(line for each in picture.findings for line in each.lines())]
    summary = "; ".join(map(running.sentence, picture.look.launches.values())) or "no rank was found"
    return [f"{picture.name}: {summary}", *(f"  {line}" for line in running.picture(picture.look) if with_stacks)]


def _stuck(job: JobView, here: Host) -> Finding:
    message = f"the job with pid {job.pid} is stuck in start-up"
    found = finding("hwloc-gl", Severity.WARNING, message, *(wait.text for wait in job.waits))
    return found._replace(hosts=(here.name,))
