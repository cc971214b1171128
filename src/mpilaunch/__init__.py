"""Start MPI and distributed-training jobs right, and leave nothing behind."""

from __future__ import annotations

# Not imported from typing: the command must tidy sys.path before it imports anything.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from mpilaunch.facts.rank import RankInfo

__version__ = "0.1.0"
__all__ = ["rank_info"]


def rank_info() -> RankInfo:
    """Return this process's rank, size, local rank and local size, without MPI_Init.

    Outside a launcher that is rank 0 of 1. What the launcher does not export is None.
    """
    import os

    from mpilaunch.facts import rank

    return rank.locate(os.environ).info
