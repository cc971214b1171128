"""Gathering the facts for one launch."""

from __future__ import annotations

import os
from contextlib import suppress

from mpilaunch import marker, record
from mpilaunch.facts import command, disks, files, host, launchers, mca, rank
from mpilaunch.facts.host import Host
from mpilaunch.facts.model import Facts, position
from mpilaunch.plan import environment, places
from mpilaunch.profile.model import Profile


def gather(argv: list[str], environ: dict[str, str], profile: Profile, *, contested: bool = False) -> Facts:
    """Contested means that the usual names were taken from under us, so fresh ones are wanted."""
    here = host.gather()
    parsed = command.parse(argv, launcher_table(profile))
    place = rank.gather(environ) if here.supervised else rank.locate(environ)
    is_rank = position(parsed, place) == "rank"
    outer = _outer_jobs(environ, here)
    undone = marker.replaced(environ)
    if outer:
        # Part of a live job: its TMPDIR may hold staged data. Only the session directory is not shared.
        undone = {name: pair for name, pair in undone.items() if name.endswith("_tmpdir_base") and not is_rank}
    given = environment.begin(environ, undone, place, parsed, profile).environ
    mounts = disks.mounts()
    return Facts(
        job=_job_id(place.key if is_rank and not contested else "", here),
        environ=environ,
        outer=outer,
        undone=undone,
        command=parsed,
        text=files.visible_text(argv, [program.argv for program in parsed.programs], given),
        place=place,
        host=here,
        disks={path: disks.gather(path, mounts, contested=contested) for path in places.wanted(profile, given)},
        mca=mca.gather(parsed, given),
        has_ssh=any(files.which(agent, given) for agent in ("ssh", "rsh")),
        user=_user(given) if profile["tmpdir.mode"] == "private" else "",
    )


def launcher_table(profile: Profile) -> launchers.Table:
    return launchers.table(
        profile.table("commands.launchers"),
        profile.table("commands.prefixes"),
        profile["commands.containers"],
    )


def _outer_jobs(environ: dict[str, str], here: Host) -> list[str]:
    jobs = marker.jobs(environ)
    job = record.find(jobs[-1]) if jobs else None
    ours = (here.boot, here.name, host.allocation(environ))
    is_live = job and any((each.boot, each.hostname, each.allocation) == ours for each in job.launches)
    return jobs if is_live else []


def _job_id(key: str, here: Host) -> str:
    """The ranks of one job on one node all arrive at the same id."""
    if not key:
        return os.urandom(6).hex()
    import hashlib

    return hashlib.sha256(os.fsencode(f"{key}\n{here.boot}\n{here.name}\n{here.pid_namespace}")).hexdigest()[:12]


def _user(environ: dict[str, str]) -> str:
    """As getpass.getuser() in the job will see it."""
    import pwd

    named = [environ[name] for name in ("LOGNAME", "USER", "LNAME", "USERNAME") if environ.get(name)]
    with suppress(KeyError):
        named = named or [pwd.getpwuid(os.getuid()).pw_name]
    return named[0] if named and "/" not in named[0] else ""
