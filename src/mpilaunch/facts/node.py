"""Looking at what a parallel job needs of its node."""

from __future__ import annotations

import os
from collections.abc import Mapping

from mpilaunch import units
from mpilaunch.integrations import gpus, launchers, mpi, schedulers
from mpilaunch.integrations.gpus.base import Signs, shows
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.enums import Hint
from mpilaunch.model.facts import Facts
from mpilaunch.model.machine import Gpu, Node
from mpilaunch.model.start import Core, Resources
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import cgroups, cpus, files, linux, processes, sockets
from mpilaunch.text import first

_SECCOMP_SECONDS = 5
_RDMA = "InfiniBand, RoCE or EFA"
_FABRICS: dict[str, Signs] = {
    _RDMA: (("/sys/class/infiniband", ""), ("/sys/class/infiniband_verbs", "uverbs"), ("/dev/infiniband", "")),
    "Omni-Path or TrueScale": (("/dev", "hfi1"), ("/dev", "ipath")),
    "Slingshot": (("/sys/class/cxi", ""), ("/dev", "cxi")),
    "Aries": (("/dev", "kgni"),),
    "usNIC": (("/sys/class/usnic_verbs", ""),),
    "BXI": (("/dev", "bxi"),),
}
# Those of Habana, AWS, Google, Huawei, Cambricon, Moore Threads, Tecorigin, MetaX and Iluvatar, and a Jetson's GPU.
_ACCELERATORS: Signs = tuple(
    ("/dev", name) for name in "accel hl neuron davinci cambricon mtgpu tcaicard mxcd iluvatar nvgpu nvhost".split()
)
_TPU_DRIVER = "/sys/bus/pci/drivers/vfio-pci"  # a newer TPU has no device of its own name
_OTHERS: dict[str, Signs] = {
    "another GPU or accelerator": (("/dev/dri", "render"), *_ACCELERATORS),
    "KNEM or XPMEM": (("/dev", "knem"), ("/dev", "xpmem")),
}
_NUMA_NODES = "/sys/devices/system/node"


def gather(facts: Facts, machine: Machine, *, list_gpus: bool = False, thorough: bool = False) -> Node:
    """Whatever takes more than a few system calls is looked at only where it can matter."""
    launcher, us = launchers.get(facts.command.launcher), processes.read(os.getpid())
    node = gather_hardware(machine, list_gpus=list_gpus or thorough or Hint.GPU_PER_RANK in facts.hints)
    node = node._replace(
        cpus=cpus.gather(is_rank=facts.is_rank, count_cores=launcher.is_mpirun and (facts.command.ranks or 0) > 1),
        cma_denied=_cma_denied(facts.host.uid),
        has_address=facts.is_rank or sockets.has_address(),
        bridges=sockets.private_bridges() if thorough or facts.spans_nodes else (),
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
    node = node._replace(interfaces=sockets.interface_names(), rdma_devices=rdma_devices)
    if thorough and facts.libraries:
        library = facts.libraries[0]
        node = node._replace(components=mpi.get(library.vendor).components(facts, library, machine))
    return node


def _cma_denied(uid: int) -> str:
    """What keeps a rank from reading another's memory, if anything does."""
    # Ranks opt out of Yama's level 1 themselves, and root is exempt from level 2.
    level = linux.yama_mode()
    if level > (1 if uid else 2):
        return f"kernel.yama.ptrace_scope={level}"
    if b"Seccomp:\t2" not in linux.read("/proc/self/status"):
        return ""
    is_allowed = linux.in_child(lambda: str(linux.reads_own_memory()), _SECCOMP_SECONDS) == "True"
    return "" if is_allowed else "a seccomp filter"


def gather_hardware(machine: Machine, *, list_gpus: bool) -> Node:
    fabrics = [kind for kind, signs in _FABRICS.items() if shows(machine, signs)]
    vendors = gpus.present(machine)
    others = [kind for kind, signs in _OTHERS.items() if shows(machine, signs)]
    if not machine.exists("/sys/class/net"):  # without sysfs, nothing is provably absent
        others.append("unknown hardware")
    hardware = (*fabrics, *(vendor.hardware for vendor in vendors), *others)
    node = Node(hardware=hardware, has_fabric=bool(fabrics), has_rdma=_RDMA in fabrics)
    if not (list_gpus and vendors):
        return node
    # A driver may be loaded without any GPU of its own.
    visible, vendor = max(((vendor.visible(machine), vendor) for vendor in vendors), key=lambda pair: bool(pair[0]))
    return node._replace(gpus=visible, gpu_variable=vendor.visible_variable)


def with_accelerators(node: Node, machine: Machine) -> Node:
    """It takes proof to say that the job can compute on nothing but CPUs."""
    count = len(visible_gpus(machine.environ))
    may_have_others = not machine.exists("/sys/class/net") or shows(machine, (*_ACCELERATORS, (_TPU_DRIVER, "0000:")))
    may_have_any = bool(count) or may_have_others or any(vendor.has_uncounted(machine) for vendor in gpus.ALL)
    return node._replace(usable_gpus=count, may_have_accelerator=may_have_any)


def gather_resources(environ: Mapping[str, str]) -> Resources:
    if not hasattr(os, "sched_getaffinity"):
        return Resources(tuple(Core(frozenset([cpu])) for cpu in range(os.cpu_count() or 1)))
    own = frozenset(os.sched_getaffinity(0))
    allowed = units.parse_ranges(cgroups.cpu_list()) or cpus.read_list(f"{cpus.SYSFS}/online")
    machine, visible = LocalMachine(environ), visible_gpus(environ)
    uncounted = [vendor.hardware for vendor in gpus.present(machine) if not visible and vendor.has_uncounted(machine)]
    return Resources(cores(own), visible, cgroups.cpu_quota(), own < allowed, uncounted_gpu=first(uncounted))


def visible_gpus(environ: Mapping[str, str]) -> tuple[Gpu, ...]:
    return gather_hardware(LocalMachine(environ), list_gpus=True).gpus or ()


def cores(own: frozenset[int]) -> tuple[Core, ...]:
    numbers = [int(name[4:]) for name in files.entries(_NUMA_NODES) if name[:4] == "node" and name[4:].isdigit()]
    numa = {cpu: number for number in numbers for cpu in cpus.read_list(f"{_NUMA_NODES}/node{number}/cpulist")}
    found: dict[frozenset[int], Core] = {}
    for cpu in sorted(own):
        topology = f"{cpus.SYSFS}/cpu{cpu}/topology"
        threads = own & cpus.read_list(f"{topology}/thread_siblings_list") | {cpu}
        if threads not in found:
            package = int(linux.read(f"{topology}/physical_package_id") or 0)
            found[threads] = Core(threads, numa.get(cpu, 0), package)
    return tuple(sorted(found.values(), key=lambda core: (core.package, core.numa)))
