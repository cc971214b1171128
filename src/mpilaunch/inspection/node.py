"""Looking at what a parallel job needs of its node."""

from __future__ import annotations

import os

from mpilaunch.inspection import hardware
from mpilaunch.integrations import launchers, mpi, schedulers
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.enums import Hint
from mpilaunch.model.facts import Facts
from mpilaunch.model.machine import Node
from mpilaunch.system import cpus, interfaces, linux, processes

_SECCOMP_SECONDS = 5


def gather(facts: Facts, machine: Machine, *, list_gpus: bool = False, thorough: bool = False) -> Node:
    """Whatever takes more than a few system calls is looked at only where it can matter."""
    launcher, us = launchers.get(facts.command.launcher), processes.read(os.getpid())
    node = hardware.gather(machine, list_gpus=list_gpus or thorough or Hint.GPU_PER_RANK in facts.hints)
    node = node._replace(
        cpus=cpus.gather(is_rank=facts.is_rank, count_cores=launcher.is_mpirun and (facts.command.ranks or 0) > 1),
        cma_denied=_cma_denied(facts.host.uid),
        has_address=facts.is_rank or interfaces.has_address(),
        bridges=interfaces.private_bridges() if thorough or facts.spans_nodes else (),
        addresses=_addresses(facts.host.name) if thorough or launcher.needs_host_address(facts) else None,
        under_nohup=bool(us and us.ignores_hangup and us.terminal),
        home=machine.home,
        can_submit=facts.uses_mpi and any(scheduler.can_submit(machine) for scheduler in schedulers.ALL),
    )
    for library in mpi.ALL:
        node = library.inspect_node(node, machine)
    return launcher.inspect_node(facts, with_devices(node, facts, machine, thorough=thorough), machine)


def _addresses(hostname: str) -> tuple[str, ...] | None:
    from mpilaunch.system import network  # most launches use no socket, and do not pay for this import

    return network.addresses(hostname)


def with_devices(node: Node, facts: Facts, machine: Machine, *, thorough: bool = False) -> Node:
    """The things that a setting can name. Asking an MPI for its components takes a while."""
    has_sysfs = machine.exists("/sys/class/net")
    rdma_devices = tuple(machine.entries("/sys/class/infiniband")) if has_sysfs else None
    node = node._replace(interfaces=interfaces.names(), rdma_devices=rdma_devices)
    if thorough and facts.libraries:
        library = facts.libraries[0]
        node = node._replace(components=mpi.get(library.vendor).components(facts, library, machine))
    return node


def _cma_denied(uid: int) -> str:
    """What keeps a rank from reading another's memory, if anything does."""
    # Ranks opt out of Yama's level 1 themselves, and root is exempt from level 2.
    level = int(linux.read("/proc/sys/kernel/yama/ptrace_scope") or 0)
    if level > (1 if uid else 2):
        return f"kernel.yama.ptrace_scope={level}"
    if b"Seccomp:\t2" not in linux.read("/proc/self/status"):
        return ""
    is_allowed = linux.in_child(lambda: str(linux.reads_own_memory()), _SECCOMP_SECONDS) == "True"
    return "" if is_allowed else "a seccomp filter"
