"""Gathering the facts for one launch."""

from __future__ import annotations

import os
import pwd
import sys
from contextlib import suppress

from mpilaunch import text
from mpilaunch.inspection import command, launchers, library, mca, rank, slurm, targets
from mpilaunch.model.facts import HOOK, Facts, Subject, position
from mpilaunch.model.profile import Profile
from mpilaunch.plan import environment, places
from mpilaunch.state import marker, record
from mpilaunch.state.cache import Cache
from mpilaunch.system import disks, files, host
from mpilaunch.system.host import Host

_ONE_LAUNCH_ONLY = (
    "_tmpdir_base",
    "_session_dir",
    "_launch_agent",
    "_EXTRA_ARGS",
    "_MCA_mtl",
    "_MCA_btl",
    "_MEM_EVENTS",
)


def facts(
    argv: list[str],
    environ: dict[str, str],
    profile: Profile,
    *,
    expect: int | None = None,
    role: str = "",
    job: str = "",
    contested: bool = False,
    dry_run: bool = False,
) -> Facts:
    """Contested means that the usual names were taken from under us, so fresh ones are wanted."""
    here = host.gather()
    parsed = command.parse(argv, launcher_table(profile))
    # A daemon and a hook have a task's variables, but are no rank.
    place = (
        rank.Place() if role in ("daemon", HOOK) else rank.gather(environ) if here.supervised else rank.locate(environ)
    )
    is_rank = position(parsed, place) == "rank"
    outer = _outer_jobs(environ, here) if role != HOOK else []
    undone = _undone(environ, is_rank=is_rank, role=role) if outer else marker.replaced(environ)
    given = environment.begin(environ, undone, place, parsed, profile).environ
    mounts = disks.mounts()
    facts = Facts(
        job=job or _job_id(place.key if is_rank and not contested else "", here),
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
        expect=expect,
        role=role,
    )
    if parsed.family == "mpirun" and not parsed.head.selectors:
        facts = facts._replace(mpirun=library.launcher_kind(files.which(parsed.head.argv[0], given)))
    if facts.wraps_ranks(on_one_node=profile["gpus.one_per_rank"]):
        words = {program.at: argv[program.at] for program in parsed.programs if program.argv}
        unfound = tuple(at for at, word in words.items() if "/" not in word and not files.which(word, given))
        facts = facts._replace(wrapper=_wrapper(), unfound=unfound)
    if not here.supervised or role in ("daemon", HOOK):
        return facts
    cache = Cache(places.home(facts), writable=not dry_run)
    if profile["verify.mode"] != "never":
        facts = _with_programs(facts, given, cache, profile)
    is_python = any(each.target.python for each in facts.subjects)
    return (
        _with_node(facts, given, cache, profile)
        if facts.position != "singleton" or facts.uses_mpi or is_python
        else facts
    )


def _with_node(facts: Facts, environ: dict[str, str], cache: Cache, profile: Profile) -> Facts:
    from mpilaunch.inspection import node
    from mpilaunch.plan import gpus

    # torchrun's workers choose their device by LOCAL_RANK, and so must see all.
    claims = profile["gpus.one_per_rank"] and facts.position == "rank" and facts.place.launcher != "torchrun"
    found = node.gather(facts, facts.variables(environ), gpus=claims)
    if not (claims and found.gpus):
        return facts._replace(node=found)
    # A rank knows only its own cores, so the ranks take turns.
    key = ["gpus", facts.job]
    with cache.turn(key, patience=10):
        taken = cache.get(key) or []
        gpu = gpus.choose(found.gpus, found.cpus.own, facts.place.info.local_rank or 0, taken)
        cache.put(key, [*taken, gpu], None)
    return facts._replace(node=found, gpu=gpu)


def _with_programs(facts: Facts, environ: dict[str, str], cache: Cache, profile: Profile) -> Facts:
    """A subprocess is started only for a program that may use MPI, and its answer is cached."""
    parsed, seconds = facts.command, profile["verify.timeout"]
    insists = bool(facts.expect) or profile["verify.mode"] == "always"
    # With a launcher of its own, MPI is simply tried; these cannot be.
    is_paired = parsed.family == "srun" or (facts.position == "rank" and facts.place.launcher != "torchrun")
    is_local = facts.stays_here and parsed.family in ("", "mpirun")
    subjects = []
    for target in targets.gather(parsed, environ, cache):
        given = targets.environment(parsed, target.program, environ)
        libmpi, found = "", None
        if target.binary and (target.use != targets.UNUSED or facts.position != "singleton" or insists):
            libmpi = library.linked(target.binary, given, cache, seconds)
            target = target._replace(use=targets.CERTAIN if libmpi else targets.UNUSED, evidence="")
        is_wanted = is_paired or (is_local and target.use == targets.CERTAIN)
        if is_wanted and (libmpi or (target.python and (insists or target.use != targets.UNUSED))):
            words = [*parsed.head.selectors * bool(parsed.launcher), *library.probe_words(target, libmpi, "look")]
            found = library.identify(
                words, given, cache, seconds, project=words[0] not in (*target.python, sys.executable)
            )
        subjects.append(Subject(target, libmpi, found))
    facts = facts._replace(subjects=tuple(subjects))
    if facts.parameter_files:
        facts = facts._replace(mca=mca.gather(parsed, environ, facts.parameter_files))
    if parsed.family == "srun" and any(each.library for each in subjects):
        return facts._replace(plugins=slurm.gather(parsed, {**environ, **dict(parsed.head.variables)}, cache, seconds))
    return facts


def launcher_table(profile: Profile) -> launchers.Table:
    return launchers.table(
        profile.table("commands.launchers"),
        profile.table("commands.prefixes"),
        profile["commands.containers"],
    )


def _wrapper() -> str:
    """The installed command, by the real path that other nodes are likeliest to share."""
    is_script = os.path.basename(sys.argv[0]) == "mpilaunch"
    path = os.path.realpath(sys.argv[0]) if is_script else os.path.join(sys.prefix, "bin", "mpilaunch")
    return path if os.access(path, os.X_OK) else ""


def _undone(environ: dict[str, str], *, is_rank: bool, role: str) -> marker.Replaced:
    """A launch inside a live job keeps that job's values, since its TMPDIR may hold staged data."""
    undone = {}
    for name, (ours, theirs) in marker.replaced(environ).items():
        is_outers_own = name.endswith(_ONE_LAUNCH_ONLY) and not is_rank
        # The first node could not give its launcher a private one, so its choice was only a stand-in.
        is_stand_in = name == "TMPDIR" and role and "/mpilaunch-" not in (ours or "")
        if is_outers_own or is_stand_in:
            undone[name] = (ours, theirs)
    return undone


def _outer_jobs(environ: dict[str, str], here: Host) -> list[str]:
    jobs = marker.jobs(environ)
    job = record.find(jobs[-1]) if jobs else None
    ours = (here.boot, here.name, host.allocation(environ))
    is_live = job and any((each.boot, each.hostname, each.allocation) == ours for each in job.launches)
    return jobs if is_live else []


def _job_id(key: str, here: Host) -> str:
    """The ranks of one job on one node all arrive at the same id."""
    return text.digest(f"{key} {here.boot} {here.name} {here.pid_namespace}") if key else os.urandom(6).hex()


def _user(environ: dict[str, str]) -> str:
    """As getpass.getuser() in the job will see it."""
    named = [environ[name] for name in ("LOGNAME", "USER", "LNAME", "USERNAME") if environ.get(name)]
    with suppress(KeyError):
        named = named or [pwd.getpwuid(os.getuid()).pw_name]
    return named[0] if named and "/" not in named[0] else ""
