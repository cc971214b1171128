"""MPICH."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from mpilaunch.integrations.end_report import EndReport
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.mpi.base import MpiLibrary, Starter
from mpilaunch.model.enums import Hint
from mpilaunch.model.facts import Facts
from mpilaunch.model.leftovers import Segment
from mpilaunch.model.plan import Draft
from mpilaunch.model.program import Library

_MEMORY_HOOKS = "UCX_MEM_EVENTS"  # its UCX patches libc to watch memory that is registered with a device
_ABORT = r"Abort\(\d+\) (?:on node \d+ )?\(rank (?P<rank>\d+) in comm \d+\)"
_END_REPORTS = (
    EndReport("Abort(", "abort", f"{_ABORT}: Fatal", act="met a fatal error in MPI"),
    EndReport("Abort(", "abort", f"{_ABORT}: application", act="called MPI_Abort"),
    EndReport("Abort(", "abort", r"application called MPI_Abort\(.*\) - process (?P<rank>\d+)", act="called MPI_Abort"),
)


class Mpich(MpiLibrary):
    name = "MPICH"
    version_pattern = r"MPICH Version:\s+(\d+)"
    info_command = "mpichversion"
    starters = (Starter.PMI2, Starter.HYDRA)
    variable_prefixes = ("MPIR_", "MPICH_", "MV2_")
    one_launch_variables = (_MEMORY_HOOKS,)
    hint_words: Mapping[Hint, tuple[str, ...]] = {Hint.SETS_MPI_VARIABLES: ("MPIR_CVAR_",)}
    singleton_kills_group = True
    mapping = rb"/libmpi(?:ch)?(?:-\w+)?\.so\.12"
    initialised_mappings = (b"mpich_sh",)
    segments = (
        Segment("MPICH", r"mpich_(?:shm|vci)_[0-9a-f]+_\d+"),
        Segment("MPICH", r"mpich_shar_tmp[A-Za-z0-9]{6}"),
        Segment("MPICH", r"mpich_shar_tmp[A-Za-z0-9]{6}", directory="/tmp"),  # whatever TMPDIR says
    )
    end_reports = _END_REPORTS

    def has_started(self, maps: bytes) -> bool:
        """Built on UCX, a lone rank maps only UCX's segments. Those prove nothing beside another user of UCX."""
        is_shared = any(name in maps for name in (b"/libtorch", b"/libnccl", b"/libucc", b"/libucxx", b"/ucp/"))
        return super().has_started(maps) or (b"/ucx_shm_posix_" in maps and not is_shared)

    def is_plain(self, library: Library, version: str, loaded: Sequence[str], machine: Machine) -> bool:
        is_configured = re.search(r"--with-pmi|--with-pm=(?:no|slurm)", version)
        return not is_configured and not any("/libpmi" in path for path in loaded)

    def disable_single_copy(self, plan: Draft, facts: Facts, reason: str) -> None:
        plan.default("MPIR_CVAR_CH4_CMA_ENABLE", "0", reason, "cma-denied", local=True)

    def skip_fabrics(self, plan: Draft, facts: Facts, library: Library, reason: str, origin: str) -> None:
        plan.set(_MEMORY_HOOKS, "no", reason, origin, local=True)
