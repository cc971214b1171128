"""Sparing MPI its preparations for fabrics that are not there, which take most of its start.

A cluster job that falls back to TCP is far worse than a slow start, so any doubt leaves all as it is.
"""

from __future__ import annotations

from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.enums import Hint
from mpilaunch.model.facts import Facts
from mpilaunch.model.machine import Node
from mpilaunch.model.plan import Draft
from mpilaunch.model.profile import Profile

# libfabric, PSM and UCX also work without a fabric, for those who ask.
_TRANSPORT_VARIABLES = ("FI_", "PSM", "UCX_")


def skip(plan: Draft, facts: Facts, node: Node, profile: Profile) -> None:
    libraries = {each.library for each in facts.programs}
    library = libraries.pop() if len(libraries) == 1 else None
    if not (library and profile["mpi.skip_absent"] and facts.uses_mpi):
        return
    if node.hardware or facts.stalled or not _is_confined(facts, node) or _has_chosen(plan, facts):
        return
    reason = "this node has no fabric to prepare for"
    mpi.get(library.vendor).skip_fabrics(plan, facts, library, reason, profile.origin("mpi.skip_absent"))


def _is_confined(facts: Facts, node: Node) -> bool:
    """A rank cannot tell which hosts its launcher has."""
    is_plain = launchers.of(facts).is_mpirun or not facts.command.launcher
    may_leave = facts.may_spread or facts.may_submit or node.can_submit or facts.allocation.id
    return is_plain and facts.stays_here and not facts.is_rank and not may_leave


def _has_chosen(plan: Draft, facts: Facts) -> bool:
    return (
        Hint.SETS_TRANSPORTS in facts.hints
        or facts.has_unread_calls
        or any(name.startswith(_TRANSPORT_VARIABLES) for name in facts.variables(plan.environ))
        or any(library.has_chosen_transports(plan, facts) for library in mpi.ALL)
    )
