"""Whether this process is a rank, and which one, from what launchers export."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

from mpilaunch.system import processes


class RankInfo(NamedTuple):
    rank: int
    size: int | None
    local_rank: int | None
    local_size: int | None


class Place(NamedTuple):
    launcher: str = ""  # empty for a process that is no rank
    info: RankInfo = RankInfo(0, 1, 0, 1)
    protocols: tuple[str, ...] = ()  # how MPI_Init could reach the launcher: "pmix", "pmi"
    key: str = ""  # the same for all ranks of one job on one node
    stale: str = ""  # the rule under which inherited rank variables are not this process's own
    evidence: str = ""


def _named(prefix: str) -> tuple[str, ...]:
    return tuple(prefix + name for name in ("RANK", "RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))


# launcher: a variable that tells it apart; rank, size, local rank, local size.
# Innermost first: torchrun runs under srun, and mpirun starts its daemons through srun.
_LAUNCHERS = {
    "torchrun": ("LOCAL_WORLD_SIZE", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    "openmpi": _named("OMPI_COMM_WORLD_"),
    "mvapich": _named("MV2_COMM_WORLD_"),
    "horovod": _named("HOROVOD_"),
    "hydra": ("MPI_LOCALRANKID", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    "pals": ("PALS_RANKID", "PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),
    "jsrun": _named("JSM_NAMESPACE_"),
    "flux": ("FLUX_TASK_RANK", "FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID", ""),
    "srun": ("SLURM_STEP_ID", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", ""),
    "pmi": ("PMI_RANK", "PMI_RANK", "PMI_SIZE", "", ""),
    "pmix": ("PMIX_RANK", "PMIX_RANK", "", "", ""),
}
_JOB_KEYS = {
    "torchrun": ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT"),
    "openmpi": ("PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR"),
    "pals": ("PALS_APID",),
    "flux": ("FLUX_JOB_ID",),
    "srun": ("SLURM_JOB_ID", "SLURM_STEP_ID", "SLURM_RESTART_COUNT", "SLURMD_NODENAME"),
}
# These export no job id, or one that the next run repeats; their process stands in for it.
_PARENTS = {"hydra": ("hydra_pmi_proxy",), "torchrun": ("torchrun", "pt_elastic")}
_LAST_REAL_STEP = 0xFFFFFFF0
# Mapped by MPI_Init. Having libmpi loaded would prove nothing: PyTorch may link it.
INITIALISED = rb"/(?:vader_segment\.|sm_segment\.|smseg-|pmix-gds-shmem|mpich_sh|Intel_MPI_)"


def locate(environ: Mapping[str, str]) -> Place:
    """Read the variables alone."""
    for launcher, (sign, *names) in _LAUNCHERS.items():
        rank, size, local_rank, local_size = (_number(environ.get(name)) for name in names)
        if sign not in environ or rank is None:
            continue
        if launcher == "srun":
            step = _number(environ[sign])
            if step is None or step > _LAST_REAL_STEP:  # a batch script, or salloc's shell
                continue
            size, local_size = size or _number(environ.get("SLURM_NTASKS")), _tasks_on_node(environ)
        if launcher == "pmix" and environ.get("OMPI_MCA_ess") == "singleton":
            continue
        offers = {"pmix": "PMIX_RANK" in environ, "pmi": "PMI_FD" in environ or "PMI_PORT" in environ}
        protocols = tuple(name for name, offered in offers.items() if offered)
        return Place(launcher, RankInfo(rank, size, local_rank, local_size), protocols)
    return Place()


def _number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 20 else None


def _tasks_on_node(environ: Mapping[str, str]) -> int | None:
    """Slurm writes "2(x3),1" for two tasks on each of three nodes and one on a fourth."""
    node = _number(environ.get("SLURM_NODEID")) or 0
    for tasks, nodes in re.findall(r"(\d+)(?:\(x(\d+)\))?", environ.get("SLURM_STEP_TASKS_PER_NODE", "")):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None


def gather(environ: Mapping[str, str]) -> Place:
    """Also look at our ancestors, since every child of a rank inherits the rank's variables."""
    place = locate(environ)
    if not place.launcher:
        if environ.get("OMPI_MCA_ess") == "singleton" and "PMIX_RANK" in environ:
            return Place(stale="nested-mpi-env", evidence="an Open MPI singleton started this process")
        if "SLURM_STEP_ID" in environ:
            return Place(stale="singleton-in-slurm-step", evidence="this is not a task of an srun")
        return place
    family = list(processes.ancestors())
    if place.launcher == "srun" and _in_pty_shell(environ, place, family):
        return Place(stale="singleton-in-slurm-step", evidence="this was started from an srun --pty shell")
    owner = _initialised_ancestor(environ, family) if place.protocols else None
    if owner:
        return Place(stale="nested-mpi-env", evidence=f"{owner.label} is this rank and has called MPI_Init")
    parts = [environ.get(name, "") for name in _JOB_KEYS.get(place.launcher, ())]
    parts += [f"{each.pid}@{each.start}" for each in family if each.name in _PARENTS.get(place.launcher, ())][:1]
    return place._replace(key="\n".join([place.launcher, *parts]) if any(parts) else "")


def _in_pty_shell(environ: Mapping[str, str], place: Place, family: list[processes.Process]) -> bool:
    """SLURM_PTY_PORT is not enough: real tasks inherit it from the shell that ran their srun."""
    if "SLURM_PTY_PORT" not in environ or place.info.rank or not family:
        return False
    return bool(family[0].terminal) and family[0].name != "slurmstepd"


def _initialised_ancestor(environ: Mapping[str, str], family: list[processes.Process]) -> processes.Process | None:
    names = ("PMIX_NAMESPACE", "PMIX_RANK", "PMI_RANK", "PMI_FD")
    for ancestor in family:
        theirs = processes.environ(ancestor.pid)
        if any(theirs.get(name) != environ.get(name) for name in names) or ancestor.name == "hydra_pmi_proxy":
            break
        if re.search(INITIALISED, processes.maps(ancestor.pid)):
            return ancestor
    return None
