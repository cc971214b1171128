"""Checks of a job against its node. None has proof that the job will fail, so none is an error."""

from __future__ import annotations

import resource
from collections.abc import Iterator, Mapping

from mpilaunch import units
from mpilaunch.inspection import devices, targets
from mpilaunch.inspection.node import Node
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.system import host
from mpilaunch.system.disks import SHM

Found = Iterator[Finding]
_FILES_PER_RANK = 4  # a launcher's pipes and socket
_RDMA_BYTES = 2**30
_SLOT_OPTIONS = "oversubscribe use-hwthread-cpus map-by H host hostfile machinefile default-hostfile rankfile rf"


def check(facts: Facts, node: Node, environ: Mapping[str, str], limits: Mapping[str, int]) -> list[Finding]:
    """The environment and the soft limits are those that the job will get."""
    return [
        *_install(facts, node),
        *_slots(facts, node, environ),
        *_network(facts, node, environ),
        *_limits(facts, node, limits),
        *_gpus(facts, node, environ),
        *_files(facts, environ),
        *_lifetime(facts, node, environ),
    ]


def _install(facts: Facts, node: Node) -> Found:
    if node.opal_prefix and node.launcher_prefix and node.opal_prefix != node.launcher_prefix:
        evidence = f"OPAL_PREFIX leads to {node.opal_prefix}, but mpirun is from {node.launcher_prefix}"
        yield finding("mixed-install", "warning", "parts of two Open MPI installs may load together", evidence)


def _slots(facts: Facts, node: Node, environ: Mapping[str, str]) -> Found:
    ranks, cores = facts.command.ranks or 0, node.cpus.cores
    names = " ".join([*facts.mca, *environ])
    is_set = any(
        word in names for word in ("rmaps_", "hwthread", "hostfile", "default_slots", "HWLOC_XML", "HWLOC_SYN")
    )
    if 0 < cores < ranks and not (is_set or host.allocation(environ) or facts.command.option(*_SLOT_OPTIONS.split())):
        yield finding("not-enough-slots", "warning", f"{ranks} ranks are asked for, and this node has {cores} cores")


def _network(facts: Facts, node: Node, environ: Mapping[str, str]) -> Found:
    if not node.has_address and (facts.command.launcher or facts.uses_mpi):
        yield finding("no-network-interface", "warning", "no network interface is up with an IPv4 address")
    is_chosen = any("_if_" in name for name in facts.mca) or any("tcp_if_" in name for name in environ)
    has_fabric = set(node.hardware).intersection(devices.FABRICS)
    if node.bridges and facts.spans_nodes and facts.mpirun in ("orte", "prte") and not (is_chosen or has_fabric):
        fix = f"add: --mca btl_tcp_if_exclude {','.join(['lo', *node.bridges])}"
        message = f"ranks may try to reach other nodes through {', '.join(node.bridges)}"
        yield finding("wrong-interface", "warning", message, fix=fix)
    is_named = facts.command.option("local-addr", "iface", "localhost") or "PET_LOCAL_ADDR" in environ
    if node.addresses is not None and not is_named:
        if not node.addresses:
            level = "warning" if facts.command.family == "torchrun" or facts.spans_nodes else "info"
            yield finding("hostname-unresolvable", level, f"the host's name, {facts.host.name}, does not resolve")
        elif facts.spans_nodes and all(each.startswith(("127.", "::1")) for each in node.addresses):
            level = "info" if facts.mpirun or "GLOO_SOCKET_IFNAME" in environ or node.gpus else "warning"
            message = f"{facts.host.name} resolves only to {node.addresses[0]}, which other nodes cannot reach"
            yield finding("hostname-unresolvable", level, message)
    if node.port and node.port.chosen:
        holder = node.port.holder or "another user's process"
        fix = f"give torchrun --master-port {node.port.spare} on every node"
        yield finding("master-port-in-use", "warning", f"port {node.port.number} is held by {holder}", fix=fix)


def _limits(facts: Facts, node: Node, limits: Mapping[str, int]) -> Found:
    files, locked = limits["nofile"], limits["memlock"]
    needed = 24 + _FILES_PER_RANK * (facts.local_size or 0) if facts.command.family == "mpirun" else 0
    if 0 < files < max(needed, 1025):
        can_raise = facts.host.limits["nofile"][1] != files
        fix = "add --profile cpu-node, or --set limits.nofile=65536" if can_raise else ""
        yield finding("nofile-low", "warning" if files < needed else "info", f"only {files} files may be open", fix=fix)
    if devices.RDMA in node.hardware and locked != resource.RLIM_INFINITY and locked < _RDMA_BYTES:
        is_spread = facts.spans_nodes or facts.local_size not in (None, facts.size)
        fix = "add --profile cpu-node, or --set limits.memlock=max" if facts.host.limits["memlock"][1] != locked else ""
        message = f"this node has RDMA devices, but only {units.format_size(locked)} of memory may be locked"
        yield finding("memlock-low", "warning" if is_spread else "info", message, fix=fix)


def _gpus(facts: Facts, node: Node, environ: Mapping[str, str]) -> Found:
    if node.gpus is None or facts.gpu:
        return
    count, ranks = len(node.gpus), facts.local_size or 0
    listed = [f"{devices.VISIBLE}={environ[devices.VISIBLE]}"] if devices.VISIBLE in environ else []
    # A rank that sees one GPU may have been given its own; and a job that sees none may mean to use none.
    if (1 if facts.position == "rank" else 0) < count < ranks and devices.VISIBLE not in facts.text:
        yield finding("gpu-visibility", "warning", f"{ranks} ranks on this node see only {count} GPUs", *listed)
    tasks = environ.get("SLURM_NTASKS", "")
    is_managed = tasks and environ.get("SLURM_JOB_NAME") not in ("bash", "interactive")
    is_alone = ranks == 1 and not facts.command.launcher and facts.place.launcher in ("", "srun")
    if "lightning" in facts.text and is_managed and is_alone and count > 1:
        message = f"Lightning expects a Slurm task for each GPU, but this node has one task and {count} GPUs"
        yield finding("slurm-task-count", "warning", message, fix=f"use srun --ntasks-per-node={count}")


def _files(facts: Facts, environ: Mapping[str, str]) -> Found:
    tmpdir = facts.disks.get(environ.get("TMPDIR", ""))
    if tmpdir and tmpdir.shared:
        yield finding("tmpdir-on-nfs", "info", f"TMPDIR, {tmpdir.path}, is on a shared file system")
    if facts.disks[SHM].missing and facts.mpirun == "orte":
        yield finding("vader-unlink-warning", "info", f"without {SHM}, Open MPI 4 may complain as the job ends")


def _lifetime(facts: Facts, node: Node, environ: Mapping[str, str]) -> Found:
    if node.under_nohup and facts.command.family == "torchrun":
        yield finding("sighup-despite-nohup", "warning", "torchrun overrides nohup, and ends when this terminal closes")
    unguarded = [
        each.target
        for each in facts.subjects
        if each.target.python and each.target.use == targets.CERTAIN and "mpi4py" not in each.target.program.argv
    ]
    if unguarded and (facts.size or 0) > 1 and "MPILAUNCH_ABORT" not in environ:
        yield finding("rank-exception-deadlock", "info", "an uncaught exception in one rank would hang the others")
