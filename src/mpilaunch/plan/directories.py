"""The session directory, and the place for shared-memory segments."""

from __future__ import annotations

from mpilaunch import units
from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.enums import DirectoryKind, Hint, Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.machine import SHM
from mpilaunch.model.plan import Draft
from mpilaunch.model.request import Profile
from mpilaunch.plan import places

_UCX_DIRECTORY = "UCX_POSIX_DIR"  # UCX serves several MPI libraries


def session(plan: Draft, facts: Facts, profile: Profile) -> None:
    # A launcher whose daemons make session directories has a way to keep this node's to this node.
    launcher = launchers.get(facts.command.launcher)
    keeps_it_here = launcher.gives_session_directories and facts.host.supervised and not facts.command.container
    may_have_one = places.may_own(facts) or (keeps_it_here and not facts.is_confined)
    if not (profile["session_dir.candidates"] and may_have_one):
        return
    if facts.position is Position.HOOK and any(directory.kind is DirectoryKind.TMP for directory in plan.directories):
        return  # the library will use the private TMPDIR, and no further variable has to travel
    users = [library for library in mpi.ALL if library.accepts_session_directory(plan, facts)]
    if not users:
        return
    disk, faults = places.first_fit(places.for_session(profile), facts, plan.environ)
    names = " and ".join(library.name for library in users)
    if not disk:
        message = f"no candidate can hold a private session directory, so {names} will use TMPDIR"
        plan.findings.append(finding("session-dir-race", Severity.INFO, message, *faults))
        return
    origin = profile.origin("session_dir.candidates")
    path = places.own(plan, facts, disk, DirectoryKind.SESSION, f"{names}'s session directory", origin)
    for library in users:
        library.use_session_directory(plan, facts, path, origin)


def segments(plan: Draft, facts: Facts, profile: Profile) -> None:
    if facts.command.container or facts.command.submits or not facts.host.supervised:
        return
    shm = facts.disks[SHM]
    if shm.stalled and not profile["shm.dir"]:  # it is not known to be unfit, and has a warning of its own
        return
    problem = places.shm_fault(shm, profile)
    if not problem and shm.free < profile["shm.wanted"] and Hint.NEEDS_SHARED_MEMORY in facts.hints:
        message = f"{SHM} has only {units.format_size(shm.free)} free, which loader workers and NCCL may exhaust"
        plan.findings.append(finding("shm-too-small", Severity.WARNING, message))
    has_wrapped_ranks = tuple(plan.argv) != facts.command.argv  # those judge their own node
    if (problem or profile["shm.dir"]) and not has_wrapped_ranks:
        _move_segments(plan, facts, profile, problem)


def _move_segments(plan: Draft, facts: Facts, profile: Profile, problem: str) -> None:
    disk, faults = places.first_fit(places.for_segments(profile), facts, plan.environ)
    evidence = f"{SHM}: {problem}" if problem else ""
    if not places.may_own(facts) or facts.may_spread or facts.may_start_container:
        disk, faults = None, ["another node or a container may lack any other directory"]
    if not disk:
        message = "shared memory may run out" if problem else "shm.dir is not used"
        fix = "" if problem else "set shm.dir to a local directory, and start the job's containers or nodes outside"
        plan.findings.append(finding("shm-too-small", Severity.WARNING, message, evidence, *faults, fix=fix))
        return
    if profile["shm.dir"]:
        origin, reason = profile.origin("shm.dir"), "the profile moves segments"
    else:
        origin, reason = profile.origin("shm.min_free"), f"{SHM} is unfit"
        message = f"Open MPI's segments go to {disk.path}, but PyTorch, NCCL and MPICH still need {SHM}"
        plan.findings.append(finding("shm-too-small", Severity.WARNING, message, evidence))
    path = places.own(plan, facts, disk, DirectoryKind.SHM, "shared-memory segments", origin)
    for library in mpi.ALL:
        library.move_segments(plan, facts, path, reason, origin)
    plan.default(_UCX_DIRECTORY, path, reason, origin, local=True)
