"""Sparing MPI its preparations for fabrics that are not there, which take most of its start.

A cluster job that falls back to TCP is far worse than a slow start, so any doubt leaves all as it is.
"""

from __future__ import annotations

from mpilaunch.inspection.node import Node
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.plan import mca
from mpilaunch.system import host

# By Open MPI's version. Other components give up at once without their hardware.
_SLOW = {4: {"mtl": "^psm,psm2,ofi", "btl": "^ofi"}, 5: {"mtl": "^ofi", "btl": "^ofi"}}
_HOOKS = "UCX_MEM_EVENTS"  # MPICH's UCX patches libc to watch memory that is registered with a device
VARIABLES = ("OMPI_MCA_mtl", "OMPI_MCA_btl", _HOOKS)
_USUAL = {"ob1", "self", "sm", "vader", "tcp"}
_FRAMEWORKS = ("pml", "mtl", "btl", "osc")
# libfabric, PSM and UCX also work without a fabric, for those who ask.
_TUNED_PARAMETERS = ("mtl_ofi_", "mtl_psm", "btl_ofi_", "pml_cm_", "opal_common_ofi_")
_TUNED_VARIABLES = ("FI_", "PSM", "UCX_")
_TUNED_WORDS = ("OMPI_MCA_", "FI_PROVIDER", "PSM2_", "PSM3_", "UCX_")


def skip(plan: Plan, facts: Facts, node: Node, profile: Profile) -> None:
    libraries = {each.library for each in facts.subjects}
    library = libraries.pop() if len(libraries) == 1 else None
    if not (library and profile["mpi.skip_absent"] and facts.uses_mpi):
        return
    if node.hardware or not _is_confined(plan, facts, node) or _has_chosen(plan, facts):
        return
    reason, origin = "this node has no fabric to prepare for", profile.origin("mpi.skip_absent")
    if library.vendor == "MPICH":
        plan.set(_HOOKS, "no", reason, origin, local=True)
    elif library.vendor == "Open MPI" and library.parameters:  # else its exclusions could not be merged
        for framework, excluded in _SLOW.get(library.major, {}).items():
            mca.put(plan, facts, framework, excluded, reason, origin, local=True)


def _is_confined(plan: Plan, facts: Facts, node: Node) -> bool:
    """A rank cannot tell which hosts its launcher has."""
    is_here = facts.command.family in ("", "mpirun") and facts.position != "rank" and facts.stays_here
    return is_here and not (facts.may_spread or facts.may_submit or node.scheduler or host.allocation(plan.environ))


def _has_chosen(plan: Plan, facts: Facts) -> bool:
    """Exclusions are no choice, unless they leave the job to rely on what would be skipped."""
    variables = facts.variables(plan.environ)
    names = [*facts.mca, *(name.removeprefix("OMPI_MCA_") for name in variables if name.startswith("OMPI_MCA_"))]
    lists = [mca.current(plan, facts, name) or "^" for name in _FRAMEWORKS]
    return (
        any(not each.startswith("^") or _USUAL.intersection(each[1:].split(",")) for each in lists)
        or any(name.startswith(_TUNED_PARAMETERS) or "hostfile" in name for name in names)
        or any(name.startswith(_TUNED_VARIABLES) for name in variables)
        or any(word in facts.text for word in _TUNED_WORDS)
    )
