"""The session directory, the place for shared-memory segments, and the place for the job's record."""

from __future__ import annotations

from mpilaunch import units
from mpilaunch.model.facts import HOOK, Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.plan import mca, places
from mpilaunch.system.disks import SHM

_SESSION = "orte_tmpdir_base"
_BACKING_PARAMETERS = tuple(f"{user}_backing_directory" for user in ("btl_vader", "osc_sm", "osc_rdma", "osc_ucx"))
_SHM_USERS = ("DataLoader", "nccl", "lightning", "deepspeed")
_BACKING_VARIABLES = ("UCX_POSIX_DIR",)


def session(plan: Plan, facts: Facts, profile: Profile) -> None:
    candidates = profile["session_dir.candidates"]
    is_mpirun = facts.mpirun in ("orte", "prte") and facts.host.supervised and not facts.command.container
    if not candidates or not (places.may_own(facts) or (is_mpirun and facts.spans_nodes)):
        return
    if facts.position == HOOK and any(each.kind == "tmp" for each in plan.directories):
        return  # Open MPI will use that, and there is no variable to travel
    travels = facts.may_spread or facts.position == "daemon"
    names = [_SESSION, "orte_top_session_dir"] + ["orte_local_tmpdir_base"] * travels
    if not all(mca.is_free(plan, facts, name) for name in names):
        return
    disk, faults = places.first_fit(plan.environ, facts, candidates, profile["session_dir.min_free"], local=True)
    if not disk:
        message = "no candidate can hold a private session directory, so Open MPI will use TMPDIR"
        plan.findings.append(finding("session-dir-race", "info", message, *faults))
        return
    origin = profile.origin("session_dir.candidates")
    path = places.own(plan, facts, disk, "session", "Open MPI's session directory", origin)
    reason = "a session directory of the job's own"
    if not travels:
        mca.put(plan, facts, _SESSION, path, reason, origin, local=True)
        return
    # The usual parameter would have every daemon create this node's directory, and leave it behind.
    # Version 5 can set it for one side alone. Version 4 cannot, but removes a top directory itself.
    side = "remote" if facts.position == "daemon" else "local"
    plan.set(f"PRTE_MCA_prte_{side}_tmpdir_base", path, reason, origin, local=True)
    if disk.path == "/tmp" or facts.position == "daemon":
        plan.set("OMPI_MCA_orte_top_session_dir", path, reason, origin, local=True)


def segments(plan: Plan, facts: Facts, profile: Profile) -> None:
    shm, needed = facts.disks[SHM], profile["shm.min_free"]
    problem = "it does not exist" if shm.missing else places.fault(shm, needed)
    elsewhere = facts.command.container or facts.command.submits or not facts.host.supervised
    if not (elsewhere or problem) and shm.free < profile["shm.wanted"] and any(w in facts.text for w in _SHM_USERS):
        message = f"{SHM} has only {units.format_size(shm.free)} free, which loader workers and NCCL may exhaust"
        plan.findings.append(finding("shm-too-small", "warning", message))
    if elsewhere or not (problem or profile["shm.dir"]):
        return
    key = "shm.dir" if profile["shm.dir"] else "shm.min_free"
    candidates = [profile["shm.dir"]] if profile["shm.dir"] else profile["session_dir.candidates"]
    disk, faults = places.first_fit(plan.environ, facts, candidates, needed, local=True)
    evidence = [f"{SHM}: {problem}"] if problem else []
    if facts.command.launcher and plan.argv != list(facts.command.argv):
        return  # each node's ranks judge their own
    if not places.may_own(facts) or facts.may_spread or facts.mentions_container(profile["commands.containers"]):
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
