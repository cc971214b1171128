"""What a parallel job needs of its node. The defaults stand for "fine" or "not looked at"."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from mpilaunch.diagnose import waits
from mpilaunch.inspection import devices, slurm
from mpilaunch.inspection.devices import Gpu
from mpilaunch.model.facts import Facts
from mpilaunch.system import cpus, files, host, linux, network, processes
from mpilaunch.system.cpus import Cpus

TORCH_PORT = 29500
_OTHER_SUBMITTERS = ("qsub", "bsub", "flux", "condor_submit", "oarsub", "llsubmit", "pjsub")
_GPU_WORDS = ("nccl", "set_device", "lightning")  # of programs that take a GPU for each process


class Port(NamedTuple):
    """torchrun's rendezvous port, which is in use."""

    number: int
    chosen: bool
    holder: str
    spare: int


class Node(NamedTuple):
    cpus: Cpus = Cpus()
    hardware: tuple[str, ...] = ()
    gpus: tuple[Gpu, ...] | None = None
    cma_denied: str = ""  # by what
    has_address: bool = True
    bridges: tuple[str, ...] = ()
    addresses: tuple[str, ...] | None = None  # of the host's name
    port: Port | None = None
    under_nohup: bool = False  # and still on a terminal
    launcher_prefix: str = ""  # where Open MPI's mpirun is installed
    opal_prefix: str = ""
    home: str = ""
    scheduler: bool = False  # a job could be submitted from here


def gather(facts: Facts, environ: Mapping[str, str], *, gpus: bool, thorough: bool = False) -> Node:
    """Whatever takes more than a few system calls is looked at only where it can matter."""
    command, is_rank = facts.command, facts.position == "rank"
    hardware, us = devices.hardware(), processes.read(os.getpid())
    is_open_mpi, is_torchrun = facts.mpirun in ("orte", "prte"), command.family == "torchrun"
    wants_gpus = gpus or thorough or any(word in facts.text for word in _GPU_WORDS)
    resolves = thorough or is_torchrun or (facts.mpirun == "hydra" and facts.spans_nodes)
    mpirun = os.path.realpath(files.which(command.head.argv[0], environ)) if is_open_mpi else ""
    return Node(
        cpus=cpus.gather(is_rank=is_rank, count_cores=is_open_mpi and (command.ranks or 0) > 1),
        hardware=hardware,
        gpus=devices.gpus(environ) if wants_gpus and "NVIDIA GPU" in hardware else None,
        cma_denied=_cma_denied(facts.host.uid),
        has_address=is_rank or network.has_address(),
        bridges=network.private_bridges() if thorough or facts.spans_nodes else (),
        addresses=network.addresses(facts.host.name) if resolves else None,
        port=_port(facts, environ) if is_torchrun else None,
        under_nohup=bool(us and us.ignores_hangup and us.terminal),
        launcher_prefix=os.path.dirname(os.path.dirname(mpirun)),
        opal_prefix=os.path.realpath(environ["OPAL_PREFIX"]) if environ.get("OPAL_PREFIX") else "",
        home=host.home(environ),
        scheduler=facts.uses_mpi and _has_scheduler(environ),
    )


def _has_scheduler(environ: Mapping[str, str]) -> bool:
    return slurm.is_set_up(environ) or any(files.which(name, environ) for name in _OTHER_SUBMITTERS)


def _cma_denied(uid: int) -> str:
    # Ranks opt out of Yama's level 1 themselves, and root is exempt from level 2.
    level = int(linux.read("/proc/sys/kernel/yama/ptrace_scope") or 0)
    if level > (1 if uid else 2):
        return f"kernel.yama.ptrace_scope={level}"
    is_filtered = b"Seccomp:\t2" in linux.read("/proc/self/status")
    return "a seccomp filter" if is_filtered and not linux.in_child(lambda: "y" * linux.reads_own_memory(), 5) else ""


def _port(facts: Facts, environ: Mapping[str, str]) -> Port | None:
    def given(name: str) -> str:
        return facts.command.value(name) or environ.get("PET_" + name.upper().replace("-", "_"), "")

    is_static = given("rdzv-backend") in ("", "static") and not given("rdzv-endpoint")
    if (
        not is_static
        or facts.command.option("standalone")
        or given("standalone")
        or given("node-rank") not in ("", "0")
    ):
        return None
    chosen = given("master-port")
    number = int(chosen) if re.fullmatch("[0-9]{1,5}", chosen) else TORCH_PORT
    if network.free_port(number) is not None:
        return None
    is_fixed = bool(chosen) or given("nnodes") not in ("", "1", "1:1")
    return Port(number, is_fixed, waits.listener(number), network.free_port() or 0)
