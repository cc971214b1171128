"""Threads for each rank, decided together with binding: unbinding ranks is what makes them oversubscribe."""

from __future__ import annotations

from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.plan import mca
from mpilaunch.system.cpus import Cpus

THREADS = "OMP_NUM_THREADS"
_CHOICES = ("_NUM_THREADS", "set_num_threads", "threadpool_limits")  # in a variable's name, or in a script
_PLACING = "bind-to map-by cpu-set cpu-list cpus-per-proc cpus-per-rank slot-list rankfile rf bind-to-core bind-to-none"
_POLICIES = ("hwloc_base_binding_policy", "rmaps_base_mapping_policy")
_BOUND_TO_CORES = 2  # Open MPI binds this many ranks, or fewer, to one core each


def decide(plan: Plan, facts: Facts, cpus: Cpus, profile: Profile) -> None:
    ranks, may_act = facts.local_size, profile["threads.share"]
    origin = profile.origin("threads.share")
    # torchrun has a default of its own, and a script may start other ranks, or send the value elsewhere.
    is_plain = facts.command.family in ("", "mpirun") and facts.place.launcher != "torchrun"
    if not (ranks and cpus.own and is_plain and facts.stays_here):
        return
    is_placed = facts.command.option(*_PLACING.split()) or not all(mca.is_free(plan, facts, n) for n in _POLICIES)
    on_cores = facts.mpirun in ("orte", "prte") and ranks <= _BOUND_TO_CORES and not is_placed
    asked = facts.variables(plan.environ).get(THREADS, "").partition(",")[0]
    if on_cores and asked.isascii() and asked.isdigit() and int(asked) > 1 and len(cpus.own) > ranks:
        if may_act and not facts.may_submit:
            mca.put(plan, facts, _POLICIES[0], "none", f"{asked} threads need more than one core", origin, local=True)
        else:
            message = f"Open MPI will bind each rank's {asked} threads to one core"
            plan.findings.append(finding("bound-to-one-core", "warning", message, f"{THREADS}={asked}"))
    is_chosen = any(word in text for word in _CHOICES for text in (facts.text, " ".join(plan.environ)))
    threads = share(cpus, ranks, is_rank=facts.position == "rank")
    is_opaque = facts.position == "singleton" and (facts.may_spread or not facts.is_visible)
    if is_chosen or on_cores or is_placed or is_opaque or facts.may_submit or threads >= len(cpus.own):
        return
    quota = f" and a quota of {cpus.quota:g}" if cpus.quota else ""
    reason = f"{ranks} {'rank has' if ranks == 1 else 'ranks share'} {cpus.pool} CPUs{quota}"
    if may_act:
        plan.set(THREADS, str(threads), reason, origin, local=True)
    else:
        message = f"each rank may start {len(cpus.own)} threads"
        plan.findings.append(
            finding("thread-oversubscription", "info", message, reason, fix=f"set {THREADS}={threads}")
        )


def share(cpus: Cpus, ranks: int, *, is_rank: bool) -> int:
    """A bound rank shares its CPUs only with its part of the others."""
    sharers = -(-ranks * len(cpus.own) // cpus.pool) if is_rank else ranks
    return max(1, min(len(cpus.own) // sharers, int((cpus.quota or 2**31) / ranks)))
