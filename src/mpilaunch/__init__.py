"""Start MPI and distributed-training jobs right, and leave nothing behind."""

from __future__ import annotations

from mpilaunch.errors import Error
from mpilaunch.version import __version__ as __version__

# The command must tidy sys.path before it imports anything, even typing. So all imports wait until a call.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from os import PathLike

    from mpilaunch.model.rank import RankInfo

__all__ = ["Error", "rank_info", "sanitize"]


def rank_info() -> RankInfo:
    """Return this process's rank, size, local rank and local size, without MPI_Init.

    Outside a launcher that is rank 0 of 1. What the launcher does not export is None.
    """
    import os

    from mpilaunch.integrations import launchers

    return launchers.read_rank(os.environ).info


def sanitize(profile: str | PathLike[str] | None = None) -> dict[str, str | None]:
    """Do for this process what `mpilaunch --exec` does. Call it before MPI is imported.

    Return the variables that were changed; None means removed. Raise Error for a bad profile or a
    launch that cannot work. After MPI_Init it changes nothing, and gives a RuntimeWarning.
    """
    from mpilaunch.launch import sanitize

    return sanitize.sanitize(profile)
