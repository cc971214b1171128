"""The registry of MPI libraries."""

from __future__ import annotations

import re
from collections.abc import Mapping

from mpilaunch.integrations.mpi.base import MpiLibrary, Starter
from mpilaunch.integrations.mpi.intel import IntelMpi
from mpilaunch.integrations.mpi.mpich import Mpich
from mpilaunch.integrations.mpi.open_mpi import OpenMpi
from mpilaunch.model.program import Library

ALL: tuple[MpiLibrary, ...] = (OpenMpi(), IntelMpi(), Mpich())
_BY_NAME = {library.name: library for library in ALL}

# The name of any MPI's main library, and the same in a process's maps.
LIBRARY_NAME = r"libmpi(?:ch|_abi|_cray|_gnu\w*|_intel\w*|_ibm)?(?:-[0-9a-f]+)?\.so"
LIBRARY_MAPPING = rb"/libmpi(?:ch|_\w+)?[-.]"


def get(vendor: str) -> MpiLibrary:
    """For a library of unknown make, one that knows nothing and changes nothing."""
    return _BY_NAME.get(vendor) or MpiLibrary()


def identify(version: str) -> tuple[MpiLibrary, int]:
    """The library that gives this answer to MPI_Get_library_version, and its major version."""
    for library in ALL:
        if found := re.match(library.version_pattern, version):
            return library, int(found[1])
    return MpiLibrary(), 0


def works(library: Library, starter: Starter | None, environ: Mapping[str, str]) -> bool | None:
    """Whether MPI_Init can reach the starter. None means that only trying would tell."""
    if starter is None or not library.vendor:
        return None
    return get(library.vendor).works_with(library, starter, environ)


def is_initialised(maps: bytes) -> bool:
    """Whether a process has called MPI_Init. Having libmpi loaded would prove nothing: PyTorch may link it."""
    return any(b"/" + name in maps for library in ALL for name in library.initialised_mappings)


def mapped(maps: bytes) -> MpiLibrary:
    """The library that a running process has loaded."""
    return next((library for library in ALL if b"/libmpi" in maps and re.search(library.mapping, maps)), MpiLibrary())
