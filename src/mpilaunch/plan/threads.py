"""Threads for each rank, decided together with binding: unbinding ranks is what makes them oversubscribe."""

from __future__ import annotations

import math

from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Hint, Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.machine import Cpus
from mpilaunch.model.plan import Draft
from mpilaunch.model.profile import Profile
from mpilaunch.text import whole_number

VARIABLE_ENDING = "_NUM_THREADS"
_THREADS = "OMP_NUM_THREADS"


def decide(plan: Draft, facts: Facts, cpus: Cpus, profile: Profile) -> None:
    ranks, launcher = facts.local_size, launchers.get(facts.command.launcher)
    # A training launcher has a default of its own.
    is_plain = launcher.is_mpirun if facts.command.launcher else launchers.of(facts).starts_mpi
    if not (ranks and cpus.own and is_plain and facts.stays_here) or launcher.places_ranks(plan, facts):
        return
    if launcher.binds_to_one_core(ranks):
        _unbind_threaded_ranks(plan, facts, cpus, ranks, profile)
        return
    is_chosen = Hint.SETS_THREADS in facts.hints or any(VARIABLE_ENDING in name for name in plan.environ)
    # A script may start other ranks, or send the value elsewhere.
    is_opaque = facts.position is Position.SINGLETON and (facts.may_spread or not facts.is_visible)
    threads = share(cpus, ranks, is_rank=facts.is_rank)
    may_choose = facts.has_unread_calls or _THREADS in plan.left_alone
    if is_chosen or may_choose or is_opaque or facts.may_submit or threads >= len(cpus.own):
        return
    quota = f" and a quota of {cpus.quota:g}" if cpus.quota else ""
    reason = f"{ranks} {'rank has' if ranks == 1 else 'ranks share'} {cpus.pool} CPUs{quota}"
    if profile["threads.share"]:
        plan.set(_THREADS, str(threads), reason, profile.origin("threads.share"), local=True)
    else:
        message, fix = f"each rank may start {len(cpus.own)} threads", f"set {_THREADS}={threads}"
        plan.findings.append(finding("thread-oversubscription", Severity.INFO, message, reason, fix=fix))


def _unbind_threaded_ranks(plan: Draft, facts: Facts, cpus: Cpus, ranks: int, profile: Profile) -> None:
    asked = whole_number(facts.variables(plan.environ).get(_THREADS, "").partition(",")[0]) or 1
    if asked <= 1 or len(cpus.own) <= ranks:
        return
    launcher = launchers.of(facts)
    if profile["threads.share"] and not facts.may_submit:
        launcher.unbind(plan, facts, f"{asked} threads need more than one core", profile.origin("threads.share"))
    else:
        message = f"{launcher.title} will bind each rank's {asked} threads to one core"
        plan.findings.append(finding("bound-to-one-core", Severity.WARNING, message, f"{_THREADS}={asked}"))


def share(cpus: Cpus, ranks: int, *, is_rank: bool) -> int:
    """A bound rank shares its CPUs only with its part of the others."""
    sharers = math.ceil(ranks * len(cpus.own) / cpus.pool) if is_rank else ranks
    threads = len(cpus.own) // sharers
    return max(1, min(threads, int(cpus.quota / ranks)) if cpus.quota else threads)
