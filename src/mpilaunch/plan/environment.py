"""The first and the last step of a plan: undoing what was inherited, and marking what is ours."""

from __future__ import annotations

from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.plan import Draft
from mpilaunch.model.profile import Profile
from mpilaunch.plan import hwloc, own_defaults, places, profile_variables, python
from mpilaunch.state import marker

_UNDONE_FOR_SCRIPT = ("TMPDIR", "RAY_TMPDIR", "HWLOC_", "OMP_NUM_THREADS")


def begin(facts: Facts, profile: Profile) -> Draft:
    """This needs only the facts about the job's identity. The others are gathered in the environment that it gives."""
    plan = Draft(facts.command.argv, facts.environ)
    plan.left_alone = own_defaults.names(facts, profile)
    _match_first_task(plan, facts)
    for name in (*facts.undone, *_hiding_own_defaults(plan, facts)):
        plan.set(name, facts.inherited[name][1], "it held only for the job that set it", marker.JOB)
    python.withdraw(plan, facts)
    _remove_stale_rank(plan, facts)
    _remove_lost_connection(plan, facts)
    profile_variables.forget_earlier_defaults(plan, facts, profile)
    apply_profile(plan, profile)
    return plan


def _hiding_own_defaults(plan: Draft, facts: Facts) -> list[str]:
    """Return what an outer launch has set, not knowing of this script's default. Its directories may hold data."""
    names = [name for name in (*facts.own_defaults, hwloc.COMPONENTS) if name in plan.left_alone]
    added = {name: ours for name, (ours, theirs) in facts.inherited.items() if ours and theirs is None}
    if any(marker.is_job_id(part.partition(".")[0]) for part in added.get("TMPDIR", "").split("/")):
        del added["TMPDIR"]
    return [name for name in names if name in added and name.startswith(_UNDONE_FOR_SCRIPT)]


def _match_first_task(plan: Draft, facts: Facts) -> None:
    """A node's ranks must agree on their TMPDIR, and the one that has the default cannot tell it from a choice."""
    default = launchers.get(facts.rank.launcher).first_task_tmpdir
    is_free = not (
        places.chosen(facts.environ) or "TMPDIR" in plan.left_alone or own_defaults.is_tmpdir_disputed(facts)
    )
    if default and facts.rank.info.local_size != 1 and is_free:
        plan.set("TMPDIR", default, "the launcher gives it to the node's first task", "mpilaunch")


def _remove_stale_rank(plan: Draft, facts: Facts) -> None:
    """Remove rank variables that are not the command's own."""
    if facts.command.launcher:
        # A training launcher's workers may well read the variables of the mpirun or srun around it.
        if not launchers.of(facts).starts_mpi:
            return
        rule, reason, stale = "nested-mpi-env", "left by the MPI job around this launcher", []
    elif facts.rank.stale:
        rule, reason = facts.rank.stale, facts.rank.evidence
        stale = [name for each in launchers.ALL for name in each.task_variables]
    else:
        return
    if any(sign in plan.environ for each in launchers.ALL for sign in each.identity_signs):
        stale += filter(launchers.is_identity, plan.environ)
    for name in stale:
        plan.set(name, None, reason, rule)


def _remove_lost_connection(plan: Draft, facts: Facts) -> None:
    """The only rank of a job may as well be a singleton. One of several may not, and keeps its failure."""
    if not (facts.is_rank and facts.rank.is_disconnected):
        return
    name, info = launchers.CONNECTION_VARIABLE, facts.rank.info
    if info.size == 1:
        plan.set(name, None, "the descriptor that it names was not inherited", "pmi-fd-closed")
    elif facts.uses_mpi:
        message = f"this rank of {info.size} has {name}, but a process above it has closed that descriptor"
        plan.findings.append(finding("pmi-fd-closed", Severity.WARNING, message))


def apply_profile(plan: Draft, profile: Profile) -> None:
    for name in profile["env.unset"]:
        plan.set(name, None, "the profile removes it", profile.origin("env.unset"))
    for name, value in profile.table("env.default").items():
        plan.default(name, value, "the profile's default", profile.origin(f"env.default.{name}"))
    for name, value in profile.table("env.set").items():
        plan.set(name, value, "the profile sets it", profile.origin(f"env.set.{name}"))
    profile_variables.extend_lists(plan, profile)


def mark(plan: Draft, facts: Facts) -> None:
    # A value that was undone and then set again is no change, but it is still not the user's.
    replaced = {name: pair for name, pair in facts.inherited.items() if plan.environ.get(name) == pair[0]}
    for change in plan.changes.values():
        if change.local:
            theirs = facts.inherited[change.name][1] if change.name in facts.inherited else change.previous
            replaced[change.name] = (change.value, theirs)
    chain = ":".join(dict.fromkeys([*facts.outer, facts.job]))
    plan.set(marker.JOB, chain, "tells this job's processes from others", "mpilaunch")
    encoded = marker.encode(replaced) if replaced else None
    plan.set(marker.REPLACED, encoded, "lets another job undo node-local values", "mpilaunch")
