"""Changes for faults of the node that would break the job, or slow it, without them."""

from __future__ import annotations

from mpilaunch.inspection import devices
from mpilaunch.inspection.node import TORCH_PORT, Node
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.plan import fabrics, mca, threads


def apply(plan: Plan, facts: Facts, node: Node, profile: Profile) -> None:
    threads.decide(plan, facts, node.cpus, profile)
    fabrics.skip(plan, facts, node, profile)
    if facts.gpu:
        origin = profile.origin("gpus.one_per_rank")
        plan.set(devices.VISIBLE, facts.gpu, "the nearest free GPU", origin, local=True)
    if any(each.library and each.library.vendor == "Open MPI" for each in facts.subjects):
        plan.default("HOME", node.home, "Open MPI cannot start without it", "no-home", local=True)
    if not facts.stays_here or facts.may_submit:
        return
    if node.cma_denied and not facts.may_spread:
        reason = f"{node.cma_denied} forbids reading another rank's memory"
        mca.put(plan, facts, "btl_vader_single_copy_mechanism", "none", reason, "cma-denied", local=True)
        plan.default("MPIR_CVAR_CH4_CMA_ENABLE", "0", reason, "cma-denied", local=True)
    if facts.command.family != "torchrun":
        return
    if node.addresses == () and not facts.command.option("local-addr"):
        plan.default(
            "PET_LOCAL_ADDR", "127.0.0.1", "the host's name does not resolve", "hostname-unresolvable", local=True
        )
    # Only when it is taken: a program may have the usual port written into it.
    if node.port and not node.port.chosen and node.port.spare and str(TORCH_PORT) not in facts.text:
        reason = f"port {node.port.number} is in use"
        plan.set("PET_MASTER_PORT", str(node.port.spare), reason, "master-port-in-use", local=True)
