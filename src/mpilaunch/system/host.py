"""Which machine this is, and which scheduler's allocation we are in."""

from __future__ import annotations

import os
import pwd
import resource
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.errors import Error
from mpilaunch.system import linux, processes

ALLOCATION_IDS = ("SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "FLUX_JOB_ID", "JOB_ID")
PARTITION = "SLURM_JOB_PARTITION"
_CONTAINER_FILES = ("/.dockerenv", "/run/.containerenv", "/.singularity.d", "/run/systemd/container", "/ch/environment")
_CONTAINER_VARIABLES = (
    "container",
    "APPTAINER_CONTAINER",
    "SINGULARITY_CONTAINER",
    "KUBERNETES_SERVICE_HOST",
    "SHIFTER_RUNTIME",
)
_NODE_COUNTS = ("SLURM_JOB_NUM_NODES", "SLURM_NNODES", "PBS_NUM_NODES", "NHOSTS", "FLUX_JOB_NNODES")
# Launchers take their hosts from these; without a count, assume that they name other nodes.
NODE_LISTS = (
    "PBS_NODEFILE",
    "LSB_MCPU_HOSTS",
    "PE_HOSTFILE",
    "HYDRA_HOST_FILE",
    "I_MPI_HYDRA_HOST_FILE",
    "OMPI_MCA_orte_default_hostfile",
    "OMPI_MCA_orte_default_dash_host",
    "PRTE_MCA_prte_default_hostfile",
    "PRTE_MCA_prte_default_dash_host",
    "SLURM_HET_SIZE",
)
LIMITS = {
    "nofile": resource.RLIMIT_NOFILE,
    "memlock": resource.RLIMIT_MEMLOCK,
    "stack": resource.RLIMIT_STACK,
    "nproc": resource.RLIMIT_NPROC,
    "core": resource.RLIMIT_CORE,
}


class Host(NamedTuple):
    name: str
    boot: str
    pid_namespace: str
    uid: int
    supervised: bool  # whether processes can be watched here, and so directories be cleaned
    limits: dict[str, tuple[int, int]]


def gather() -> Host:
    return Host(
        name=os.uname().nodename,
        boot=linux.read("/proc/sys/kernel/random/boot_id").decode().strip(),
        pid_namespace=linux.read_link("/proc/self/ns/pid"),
        uid=os.geteuid(),
        supervised=sys.platform == "linux" and processes.visible(),
        limits={name: resource.getrlimit(which) for name, which in LIMITS.items()},
    )


def supervised(command: str) -> Host:
    here = gather()
    if not here.supervised:
        raise Error(f"{command} needs Linux, with this PID namespace's own /proc mounted")
    return here


def home(environ: Mapping[str, str]) -> str:
    with suppress(KeyError):
        return environ.get("HOME") or pwd.getpwuid(os.getuid()).pw_dir
    return "/"  # as container runtimes have it for such a uid


def in_container(environ: Mapping[str, str]) -> bool:
    return any(map(os.path.exists, _CONTAINER_FILES)) or any(map(environ.get, _CONTAINER_VARIABLES))


def allocation(environ: Mapping[str, str]) -> str:
    return next((environ[name] for name in ALLOCATION_IDS if environ.get(name)), "")


def spans_nodes(environ: Mapping[str, str]) -> bool:
    """Whether a launcher that is given no hosts may still use other nodes."""
    count = next((environ[name] for name in _NODE_COUNTS if environ.get(name)), None)
    if count is not None and "SLURM_HET_SIZE" not in environ:
        return count != "1"
    return any(environ.get(name) for name in NODE_LISTS)
