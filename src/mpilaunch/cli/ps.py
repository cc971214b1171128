"""`mpilaunch ps`."""

from __future__ import annotations

import json

from mpilaunch import units
from mpilaunch.checks import preflight
from mpilaunch.clean import kinds
from mpilaunch.cli import nodes, options
from mpilaunch.cli.options import Given, Option
from mpilaunch.errors import Error
from mpilaunch.history import past
from mpilaunch.integrations import host_lists
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import Allocation, Host
from mpilaunch.model.outcome import Item
from mpilaunch.nodes import finder
from mpilaunch.output import render
from mpilaunch.profile import lookup
from mpilaunch.ps import jobs as listing
from mpilaunch.ps import overview, shares
from mpilaunch.ps.jobs import Entry
from mpilaunch.ps.overview import JobView
from mpilaunch.ps.pictures import Picture, picture_of_name, pictures_of_jobs
from mpilaunch.system import host
from mpilaunch.watch import judging, stack_tree

OPTIONS = (
    Option("--stacks", "", "show where every rank is, on all of its nodes"),
    Option("--sample", "D", "with --stacks, each rank's share of waiting over D"),
    Option("--job", "ID|PID", "only this job: its id, the scheduler's, or a pid"),
    Option("--past", "", "list your earlier runs, the newest first"),
    Option("--all-users", "", "as root, everyone's jobs"),
    nodes.OPTION,
    options.JSON,
    options.PROFILE,
    options.HELP,
)
_IF_NOT_RUNNING = "it may still be in the queue; for a job that has ended, try `mpilaunch explain --job`"
USAGE = f"""\
usage: mpilaunch ps [OPTIONS]

List your MPI jobs on this node, whether or not mpilaunch started them.
With --job, it also works from a login node. The jobs go on running.

{options.describe(OPTIONS)}"""
_ONLY_FOR_RUNNING = ("--stacks", "--sample", "--all-users", "--nodes")
_NODE_SECONDS = 15
_STACK_SECONDS = 90
_LONGEST_SAMPLE = 600
_SUMMED = ("ranks", "daemons", "memory_bytes", "segment_bytes")


def main(words: list[str], environ: dict[str, str]) -> int:
    rest = options.parse(words, OPTIONS)[1]
    if rest and rest[0].isdigit():
        raise Error(f"to name a job, write: mpilaunch ps --job {rest[0]}")
    given = options.parse_all("ps", words, OPTIONS)
    if "--help" in given:
        print(USAGE)
        return 0
    if "--past" in given:
        _show_past(given, environ)
        return 0
    _sample_seconds(given)
    profile, here = lookup.load(given.last("--profile"), environ), host.supervised("ps")
    all_users = nodes.wants_all_users(given, here, "ps")
    if "--nodes" in given:
        _show_nodes(given, nodes.passed_on(given, OPTIONS, ["--job", "--stacks", "--sample"]), environ)
    else:
        troubles: list[Item] = []
        jobs = overview.jobs(here, kinds.segments(profile), troubles.append, all_users=all_users)
        _show(given, jobs, troubles, here, environ)
    return 0


def _show_past(given: Given, environ: dict[str, str]) -> None:
    if other := next((name for name in _ONLY_FOR_RUNNING if name in given), None):
        raise Error(f"{other} is for running jobs; for one that has ended, write: mpilaunch explain --job ID")
    history, wanted = past.History(lookup.load(given.last("--profile"), environ), environ), given.last("--job")
    entries = history.entries if wanted is None else history.named(wanted)
    if "--json" in given:
        # They were masked as they were written. Indenting megabytes would take Python a second.
        print(json.dumps({"version": 1, "findings": [], "runs": [entry.fields for entry in entries]}))
    elif entries:
        rows = [[*row, listing.short_command(entry.run.command)] for row, entry in zip(history.rows(entries), entries)]
        render.table([*past.COLUMNS, "COMMAND"], rows)
    else:
        render.lines([f"No earlier run has the id '{wanted}'." if history.entries else f"None: {history.why_empty}."])


def _sample_seconds(given: Given) -> float:
    if "--sample" not in given:
        return 0
    if "--stacks" not in given:
        raise Error("--sample goes with --stacks", "write: mpilaunch ps --stacks --sample 10s")
    seconds = given.parsed("--sample", units.parse_duration) or 0
    if not 1 <= seconds <= _LONGEST_SAMPLE:
        raise Error(f"--sample takes from 1s to {units.format_duration(_LONGEST_SAMPLE)}")
    return seconds


def _sample_words(given: Given) -> list[str]:
    return [f"--sample={_sample_seconds(given):g}s"] if "--sample" in given else []


def _show(given: Given, jobs: list[JobView], troubles: list[Item], here: Host, environ: dict[str, str]) -> None:
    wanted, all_users = given.last("--job"), "--all-users" in given
    if wanted is not None:
        jobs = [job for job in jobs if _is_named(job, wanted, here)]
    warnings = [_stuck(job, here) for job in jobs if job.waits and job.state is overview.JobState.LIVE]
    warnings += [preflight.own_trouble(f"list {item.name}", item.reason) for item in troubles]
    pictures, others = [], []
    if wanted is not None and not jobs:
        pictures = [_picture_of_name(wanted, environ, _sample_seconds(given), all_users=all_users)]
    elif "--stacks" in given:
        pictures = pictures_of_jobs([job for job in jobs if job.uid == here.uid], environ, _sample_seconds(given))
        others = [_ask_owner(job, given, environ) for job in jobs if job.uid != here.uid and job.pid]
    entries = list(map(listing.entry, jobs))
    if "--json" in given:
        ranks = [rank for picture in pictures for launch in picture.snapshot.launches.values() for rank in launch]
        unknown_hosts = [name for picture in pictures for name in picture.snapshot.unknown_hosts]
        findings = [*warnings, *(found for picture in pictures for found in picture.findings)]
        listing.print_document(entries, ranks, unknown_hosts, findings, others)
        return
    if jobs:
        listing.print_table(entries, ["user"] if all_users else [])
    elif not pictures:
        is_partial = here.uid == 0 and not all_users and overview.jobs(here, (), troubles.append, all_users=True)
        render.lines(["None of root's; --all-users shows the other users' MPI jobs." if is_partial else "No MPI jobs."])
    render.lines(line for finding in warnings for line in finding.lines())
    for picture in pictures:
        render.lines(["", *_picture_lines(picture, with_stacks="--stacks" in given)])
    listing.print_stacks(others)


def _is_named(job: JobView, name: str, here: Host) -> bool:
    """One's own batch job does not count, since that is looked at on all of its nodes."""
    is_others_batch_job = name == job.allocation and job.uid != here.uid
    return is_others_batch_job or name in (job.id, *map(str, job.pids), *map(str, job.wrappers))


def _picture_of_name(name: str, environ: dict[str, str], sample_seconds: float, *, all_users: bool) -> Picture:
    picture = picture_of_name(name, environ, sample_seconds)
    if not (picture.snapshot.launches or picture.snapshot.unknown_hosts):
        whose = "on this node" if all_users else "of yours"
        raise Error(f"no running job {whose} has the id or pid '{name}'", _IF_NOT_RUNNING)
    return picture


def _ask_owner(job: JobView, given: Given, environ: dict[str, str]) -> str:
    form = ["--json"] if "--json" in given else []
    words = ["ps", "--stacks", f"--job={job.pid}", *form, *_sample_words(given)]
    return overview.output_as_user(job.uid, words, environ, _sample_seconds(given))


def _picture_lines(picture: Picture, *, with_stacks: bool) -> list[str]:
    if picture.findings and with_stacks:
        return [f"{picture.name}:", *(line for finding in picture.findings for line in finding.lines())]
    summary = "; ".join(map(stack_tree.sentence, picture.snapshot.launches.values())) or "no rank was found"
    bars = [line for ranks in picture.snapshot.launches.values() for line in shares.lines(ranks)]
    details = [*judging.picture(picture.snapshot), *bars] if with_stacks else []
    return [f"{picture.name}: {summary}", *(f"  {line}" for line in details)]


def _stuck(job: JobView, here: Host) -> Finding:
    message = f"the job with pid {job.pid} is stuck in start-up"
    found = finding("hwloc-gl", Severity.WARNING, message, *(wait.text for wait in job.waits))
    return found._replace(hosts=(here.name,))


def _show_nodes(given: Given, passed: list[str], environ: dict[str, str]) -> None:
    """`passed` are the options for each node's own `ps`."""
    wanted, all_users = given.last("--job"), "--all-users" in given
    routes = finder.routes(given["--nodes"][-1], environ, job=wanted or "", all_users=all_users)
    answers = nodes.ask(["ps", *passed], _NODE_SECONDS, routes, environ)
    jobs, findings = answers.joined("jobs"), answers.findings(Severity.WARNING)
    if wanted is not None:
        jobs = [job for job in jobs if wanted in (job["id"], job["allocation"], *map(str, job["pids"]))]
    form = ["--json"] if "--json" in given else []
    outputs = (
        _stacks(jobs, [*passed, *form, *_sample_words(given)], routes, environ, _STACK_SECONDS + _sample_seconds(given))
        if "--stacks" in given
        else []
    )
    if "--json" in given:
        listing.print_document(jobs, [], answers.problems, findings, outputs)
        return
    if jobs:
        listing.print_table(_folded(jobs), ["host", "user"] if all_users else ["host"])
    busy = {job["host"] for job in jobs}
    render.lines(nodes.summary({name: "no MPI jobs" for name in answers.documents if name not in busy}))
    render.findings(nodes.located(findings), environ)
    listing.print_stacks(outputs)


def _name(job: Entry) -> object:
    """What a job's parts on several nodes have in common."""
    return job["id"] or job["allocation"] or (job["host"], job["pid"])


def _stacks(
    jobs: list[Entry], passed: list[str], routes: dict[str, Allocation], environ: dict[str, str], seconds: float
) -> list[str]:
    """Any one of a job's nodes shows the stacks of all of them. One that has ranks knows best which those are."""
    asked = {_name(job): job for job in sorted(jobs, key=lambda job: job["ranks"]) if job["pid"]}
    outputs = []
    for job in asked.values():
        host = job["host"]
        route = routes[host]
        # The scheduler's id stands for all of the job's steps.
        which = route.id if route.id and route.id == job["allocation"] and not job["id"] else job["pid"]
        replies = nodes.run(["ps", *passed, "--stacks", f"--job={which}"], seconds, {host: route}, environ)
        outputs.append(replies[host].output)
    return outputs


def _folded(jobs: list[Entry]) -> list[Entry]:
    """One entry for the nodes on which a job looks the same, with their sums."""
    groups: dict[object, list[Entry]] = {}
    for job in jobs:
        likeness = (_name(job), job["uid"], job["state"], job["ranks"], job["daemons"], *job["command"][:1])
        groups.setdefault(likeness, []).append(job)
    return [
        {
            **parts[0],
            **{name: sum(job[name] for job in parts) for name in _SUMMED},
            "host": host_lists.fold(job["host"] for job in parts),
            "pid": parts[0]["pid"] if len(parts) == 1 else None,
        }
        for parts in groups.values()
    ]
