"""Filling the Facts of one launch."""

from __future__ import annotations

import os
import pwd
import sys
from collections.abc import Mapping
from contextlib import suppress

from mpilaunch import masking, text
from mpilaunch.errors import describe
from mpilaunch.facts import command, hints, node, programs
from mpilaunch.integrations import frameworks, launchers, mpi, prefixes, schedulers
from mpilaunch.model.enums import Hint, Position, Reach
from mpilaunch.model.facts import Facts, Replaced
from mpilaunch.model.machine import SHM, Disk, Host
from mpilaunch.model.program import Command, Parameter, Program, TextHints
from mpilaunch.model.rank import Rank
from mpilaunch.model.request import Profile, Request
from mpilaunch.plan import environment, nodes, places, tmpdir, tuning
from mpilaunch.processes import identity
from mpilaunch.state import marker, record, state_dirs
from mpilaunch.state.cache import Cache
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import disks, files, host, mounts

_ONE_LAUNCH_ONLY = tuple(ending for launcher in launchers.ALL for ending in launcher.one_launch_variables) + tuple(
    ending for library in mpi.ALL for ending in library.one_launch_variables
)
_NO_PROGRAM = (Position.DAEMON, Position.HOOK)  # these have a task's variables, but are no rank and run no program
_GPU_TURN_SECONDS = 10


def facts(request: Request, *, contested: bool = False) -> Facts:
    """Contested means that someone took the usual names of our directories, so fresh ones are wanted."""
    profile = request.profile
    masking.learn({key: setting.value for key, setting in profile.settings.items()})
    found = _identity(request, contested=contested)
    # All else is looked at in the environment that the job will start from.
    environ = environment.begin(found, profile).environ
    found = found._replace(disks=disks_of(profile, environ, found.host, contested=contested))
    cache = Cache(places.state_dir(found), writable=not request.dry_run)
    found = _with_launch(found, profile, environ, cache)
    if found.host.supervised and found.position not in _NO_PROGRAM:
        try:
            found = found._replace(starts_python=programs.starts_python(found.command, environ))
            if profile["frameworks.env"] and found.position is not Position.SINGLETON:
                from mpilaunch.facts import rendezvous  # other profiles do not pay for this import

                found = found._replace(rendezvous=rendezvous.gather(found, request.rendezvous, environ, cache))
            found = _with_programs(found, profile, environ, cache)
            found = _with_node(found, profile, environ, cache)
        except Exception as error:  # a job can do without these facts
            found = found._replace(trouble=describe(error))
    return found._replace(stalled=mounts.stalled_paths())


def least(request: Request) -> Facts:
    """For a job that runs untouched: only what takes no look at a file, or at the command."""
    job, whole = os.urandom(6).hex(), Program(tuple(request.argv), 0, len(request.argv))
    own_rank = Rank() if request.role in _NO_PROGRAM else launchers.read_rank(request.environ)
    parsed = Command(whole.argv, whole, (whole,))
    return Facts(job, job, _position(request, parsed, own_rank), parsed, request.environ, host.gather(), {}, own_rank)


def _identity(request: Request, *, contested: bool) -> Facts:
    """Which job this is, and where in it we stand."""
    environ, here = request.environ, host.gather()
    if request.role in _NO_PROGRAM:
        own_rank = Rank()
    else:
        own_rank = identity.gather(environ) if here.supervised else launchers.read_rank(environ)
    inherited = marker.replaced(environ)
    searched = environment.with_lists(environ | request.profile.table("env.set"), request.profile)
    parsed = command.parse(request.argv, request.profile, searched)
    position = _position(request, parsed, own_rank)
    outer = _outer_jobs(environ, here) if position is not Position.HOOK else ()
    is_rank = position is Position.RANK
    if position is Position.HOOK:
        job = request.job
    elif is_rank and own_rank.node_key and not contested:
        job = text.digest(f"{own_rank.node_key} {here.boot} {here.name} {here.pid_namespace}")
    else:
        job = os.urandom(6).hex()
    undone = _undone(inherited, is_rank=is_rank, is_forwarded=bool(request.role)) if outer else tuple(inherited)
    allocation = schedulers.allocation(environ).id
    if position is not Position.HOOK and record.is_batch_tmpdir(environ.get("TMPDIR", ""), allocation):
        undone = tuple(name for name in undone if name not in tmpdir.PRIVATE_VARIABLES)  # it holds on every node
    return Facts(
        job=job,
        global_job=request.job or (text.digest(own_rank.job_key) if is_rank and own_rank.job_key else job),
        position=position,
        command=parsed,
        environ=environ,
        host=here,
        disks={},
        rank=own_rank,
        outer=outer,
        inherited=inherited,
        undone=undone,
        injected=files.INJECTED,
        delegated=request.delegated(),
        expect=None if request.role else request.expect,  # the first node has checked what it could
        is_watched=here.supervised and not request.exec,
        has_limit=request.has_limit,
    )


def _position(request: Request, parsed: Command, own_rank: Rank) -> Position:
    if request.role and request.role in _NO_PROGRAM:
        return request.role
    if parsed.launcher:
        return Position.LAUNCHER
    return Position.RANK if own_rank.launcher else Position.SINGLETON


def _outer_jobs(environ: Mapping[str, str], here: Host) -> tuple[str, ...]:
    """The marker travels with sbatch and ssh, so it counts only if its job is alive here."""
    jobs = marker.jobs(environ)
    job = record.find(jobs[-1]) if jobs else None
    ours = (here.boot, here.name, schedulers.allocation(environ).id)
    is_live = job and any((launch.boot, launch.hostname, launch.allocation) == ours for launch in job.launches)
    return tuple(jobs) if is_live else ()


def _undone(inherited: Replaced, *, is_rank: bool, is_forwarded: bool) -> tuple[str, ...]:
    """A launch inside a live job keeps most of that job's values, since its TMPDIR may hold staged data."""
    undone = []
    for name, (ours, _) in inherited.items():
        is_outers_own = (name.endswith(_ONE_LAUNCH_ONLY) or name in frameworks.VARIABLES) and not is_rank
        # The first node could not give its launcher a private TMPDIR, so its choice was only a stand-in.
        is_stand_in = name == "TMPDIR" and is_forwarded and not state_dirs.goes_with_a_job(ours or "")
        if is_outers_own or is_stand_in:
            undone.append(name)
    return tuple(undone)


def disks_of(profile: Profile, environ: Mapping[str, str], here: Host, *, contested: bool = False) -> dict[str, Disk]:
    """A list of candidates is looked at only as far as the first that is fit."""
    found: dict[str, Disk] = {}

    def look_at(path: str) -> Disk:
        if path not in found:
            disk = disks.gather(path)
            state_dir = "" if disk.problem else state_dirs.choose(disk.path, contested=contested)
            found[path] = disk._replace(state_dir=state_dir)
        return found[path]

    look_at(SHM)
    if chosen := places.chosen(environ):
        disk = look_at(environ[chosen])
        if places.fault(disk, profile["tmpdir.min_free"]) and not disk.stalled:
            found[environ[chosen]] = disk._replace(holds_files=disks.holds_files(disk.path))
    for search in places.searches(profile, environ, found):
        for candidate in search.candidates:
            path = places.expand(candidate, environ)
            if path and not places.unfitness(candidate, look_at(path), search, here.uid):
                break
    return found


def _with_launch(found: Facts, profile: Profile, environ: dict[str, str], cache: Cache) -> Facts:
    """What the command will start, and where."""
    parsed, launcher = found.command, launchers.get(found.command.launcher)
    machine = LocalMachine(environ | dict(parsed.head.variables))
    hinted = hints_of(parsed, found.position, profile, environ, cache)
    has_other_nodes = schedulers.has_other_nodes(machine.environ, machine) or any(
        launcher.offers_other_nodes(machine.environ) for launcher in launchers.ALL
    )
    found = found._replace(
        allocation=schedulers.allocation(environ),
        has_other_nodes=has_other_nodes,
        hints=hinted.hints,
        named_parameters=hinted.parameters,
        own_defaults=hinted.own_defaults,
        own_exports=hinted.own_exports,
        parameters=_parameters(found, machine),
        # One that we could not look for may well be there.
        has_ssh=any(map(machine.which, (*prefixes.REMOTE_SHELLS, "rsh"))) or bool(mounts.stalled_paths()),
        user=_user(environ) if profile["tmpdir.mode"] == "private" or Hint.MAY_EMPTY_TMPDIR in hinted.hints else "",
    )
    if not parsed.launcher:
        return found._replace(size=found.rank.info.size, local_size=found.rank.info.local_size)
    reach = launcher.reach(found, machine)
    if parsed.unknown:
        return found._replace(reach=Reach.UNKNOWN if reach is Reach.HERE else reach)
    found = found._replace(reach=reach, size=launcher.size(parsed, machine.environ))
    if found.size is None and found.expect and launcher.fills_allocation(found):
        slots = schedulers.get(found.allocation.scheduler).slots(machine)
        found = found._replace(size=sum(host.tasks for host in slots) or None)
    found = found._replace(local_size=launcher.local_size(found, machine.environ))
    if launcher.wraps_ranks and (not found.stays_here or nodes.sets_each_rank(profile)):
        words = {program.at: parsed.argv[program.at] for program in parsed.programs if program.argv}
        unfound = tuple(at for at, word in words.items() if "/" not in word and not machine.which(word))
        found = found._replace(wrapper=files.own_command(), python=sys.executable, unfound=unfound)
    return found


def hints_of(
    parsed: Command, position: Position, profile: Profile, environ: Mapping[str, str], cache: Cache
) -> TextHints:
    words = hints.all_words(profile)
    found = hints.of_command(parsed, position, words)
    if position in _NO_PROGRAM or all(hints.is_only_compiled(program.argv, environ) for program in parsed.programs):
        return found
    from mpilaunch.facts import scripts  # a compiled program does not pay for this import

    follower = scripts.Follower(profile, words, cache)
    follower.follow(parsed, environ)
    return found.joined(follower.found)


def _parameters(found: Facts, machine: LocalMachine) -> dict[str, Parameter]:
    parameters: dict[str, Parameter] = {}
    for library in mpi.ALL:
        parameters |= library.parameters(found.command, found.libraries, machine)
    return parameters


def _with_programs(found: Facts, profile: Profile, environ: dict[str, str], cache: Cache) -> Facts:
    if profile["verify.mode"] == "never":
        return found
    found = found._replace(programs=programs.gather(found, profile, environ, cache))
    if not found.libraries:
        return found
    machine = LocalMachine(environ | dict(found.command.head.variables), cache, profile["verify.timeout"])
    if any(library.parameters for library in found.libraries):
        found = found._replace(parameters=_parameters(found, machine))
    return found._replace(plugins=launchers.get(found.command.launcher).plugins(found.command, machine))


def _with_node(found: Facts, profile: Profile, environ: dict[str, str], cache: Cache) -> Facts:
    if (
        found.position is Position.SINGLETON
        and not found.uses_mpi
        and not any(program.python for program in found.programs)
    ):
        return found
    # A training launcher's workers choose their device by local rank, and so must see all.
    claims_gpu = profile["gpus.one_per_rank"] and found.is_rank and launchers.of(found).starts_mpi
    here = node.gather(found, LocalMachine(found.variables(environ)), list_gpus=claims_gpu)
    if profile["frameworks.env"] or Hint.ACCELERATE in found.hints:
        here = node.with_accelerators(here, LocalMachine(found.variables(environ)))
    if not (claims_gpu and here.gpus):
        return found._replace(node=here)
    # A rank knows only its own cores, so the ranks take turns.
    key, local_rank = ["gpu of each rank", found.job], found.rank.info.local_rank or 0
    with cache.turn(key, _GPU_TURN_SECONDS):
        taken = cache.get(key) or {}
        gpu = taken.get(str(found.rank.info.rank))  # a rank may be wrapped twice
        if gpu not in [gpu.name for gpu in here.gpus]:
            gpu = tuning.choose_gpu(here.gpus, here.cpus.own, local_rank, list(taken.values()))
            cache.put(key, {**taken, str(found.rank.info.rank): gpu}, None)
    return found._replace(node=here, gpu=gpu)


def _user(environ: Mapping[str, str]) -> str:
    """As getpass.getuser() in the job will see it."""
    named = [environ[name] for name in ("LOGNAME", "USER", "LNAME", "USERNAME") if environ.get(name)]
    with suppress(KeyError):
        named = named or [pwd.getpwuid(os.getuid()).pw_name]
    return named[0] if named and "/" not in named[0] else ""
