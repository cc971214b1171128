"""Which libraries can reach which launchers, where that is known without trying."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.inspection.library import Library

# vendor: the launchers and srun plugins that work with a plain build, the plugin to prefer first.
_WORKS = {
    "Open MPI": ("pmix", "openmpi"),
    "MPICH": ("pmi2", "hydra"),
    "Intel MPI": ("pmi2", "pmix", "hydra"),
}
_KNOWN = ("none", "pmi2", "pmix", "openmpi", "hydra")
_RETUNED = ("I_MPI_PMI", "I_MPI_PMI_LIBRARY")


def works(library: Library, starter: str, environ: Mapping[str, str]) -> bool | None:
    """The starter is a launcher or an srun plugin. None means that only trying would tell."""
    starter = starter.partition("_v")[0]
    if starter not in _KNOWN or not library.vendor:
        return None
    if library.vendor == "Open MPI" and starter in ("openmpi", "hydra"):
        return starter == "openmpi"
    if not library.plain or (library.vendor == "Intel MPI" and any(name in environ for name in _RETUNED)):
        return None
    return starter in _WORKS[library.vendor]


def plugin(library: Library) -> str:
    return _WORKS[library.vendor][0]
