"""Intel MPI."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.integrations.mpi.base import MpiLibrary, Starter
from mpilaunch.model.enums import Hint
from mpilaunch.model.leftovers import MKSTEMP, Segment
from mpilaunch.model.program import Library


class IntelMpi(MpiLibrary):
    name = "Intel MPI"
    version_pattern = r"Intel\(R\) MPI Library (\d+)"
    # Its mpirun takes mpiexec.hydra from PATH, which may be another MPI's.
    launcher_names = ("mpiexec",)
    starters = (Starter.PMI2, Starter.PMIX, Starter.HYDRA)
    variable_prefixes = ("I_MPI_",)
    hint_words: Mapping[Hint, tuple[str, ...]] = {Hint.SETS_MPI_VARIABLES: ("I_MPI_",)}
    singleton_kills_group = True
    mapping = rb"/Intel_MPI_|(?:/intel|/oneapi|/impi)[^\n]*/libmpi\.so\.12"
    initialised_mappings = (b"Intel_MPI_",)
    segments = (Segment("Intel MPI", r"Intel_MPI_\w{6}", telling=f"Intel_MPI_{MKSTEMP}"),)

    def works_with(self, library: Library, starter: Starter, environ: Mapping[str, str]) -> bool | None:
        if "I_MPI_PMI" in environ or "I_MPI_PMI_LIBRARY" in environ:
            return None
        return super().works_with(library, starter, environ)
