"""The session directory, the place for shared-memory segments, and the place for the job's record."""

from __future__ import annotations

from mpilaunch.facts.disks import SHM
from mpilaunch.facts.model import Facts
from mpilaunch.plan import mca, places
from mpilaunch.plan.draft import Plan
from mpilaunch.profile.model import Profile
from mpilaunch.rules.finding import finding

_SESSION = "orte_tmpdir_base"
_BACKING_PARAMETERS = tuple(f"{user}_backing_directory" for user in ("btl_vader", "osc_sm", "osc_rdma", "osc_ucx"))
_BACKING_VARIABLES = ("UCX_POSIX_DIR",)


def session(plan: Plan, facts: Facts, profile: Profile) -> None:
    candidates = profile["session_dir.candidates"]
    if not candidates or not places.may_own(facts) or not mca.is_free(plan, facts, _SESSION):
        return
    disk, faults = places.first_fit(plan.environ, facts, candidates, profile["session_dir.min_free"], local=True)
    if not disk:
        message = "no candidate can hold a private session directory, so Open MPI will use TMPDIR"
        plan.findings.append(finding("session-dir-race", "info", message, *faults))
        return
    origin = profile.origin("session_dir.candidates")
    path = places.own(plan, facts, disk, "session", "Open MPI's session directory", origin)
    mca.put(plan, facts, _SESSION, path, "a session directory of the job's own", origin, local=True)


def segments(plan: Plan, facts: Facts, profile: Profile) -> None:
    shm, needed = facts.disks[SHM], profile["shm.min_free"]
    problem = "it does not exist" if shm.missing else places.fault(shm, needed)
    elsewhere = facts.command.container or facts.command.submits or not facts.host.supervised
    if elsewhere or not (problem or profile["shm.dir"]):
        return
    key = "shm.dir" if profile["shm.dir"] else "shm.min_free"
    candidates = [profile["shm.dir"]] if profile["shm.dir"] else profile["session_dir.candidates"]
    disk, faults = places.first_fit(plan.environ, facts, candidates, needed, local=True)
    evidence = [f"{SHM}: {problem}"] if problem else []
    if facts.may_travel(profile["commands.containers"]):
        disk, faults = None, ["another node or a container may lack any other directory"]
    if not disk:
        message = "shared memory may run out" if problem else "shm.dir is not used"
        fix = "" if problem else "set shm.dir to a local directory, and start the job's containers or nodes outside"
        plan.findings.append(finding("shm-too-small", "warning", message, *evidence, *faults, fix=fix))
        return
    origin, reason = (
        profile.origin(key),
        "the profile moves segments" if key == "shm.dir" else f"{SHM} is unfit",
    )
    path = places.own(plan, facts, disk, "shm", "shared-memory segments", origin)
    for parameter in _BACKING_PARAMETERS:
        mca.put(plan, facts, parameter, path, reason, origin, local=True)
    for name in _BACKING_VARIABLES:
        plan.default(name, path, reason, origin, local=True)
    if key != "shm.dir":
        message = f"Open MPI's segments go to {disk.path}, but PyTorch, NCCL and MPICH still need {SHM}"
        plan.findings.append(finding("shm-too-small", "warning", message, *evidence))
