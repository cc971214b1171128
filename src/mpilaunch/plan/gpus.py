"""One GPU for each rank, where a profile asks for it."""

from __future__ import annotations

from collections.abc import Sequence

from mpilaunch.model.machine import Gpu


def choose(gpus: Sequence[Gpu], own: frozenset[int], local_rank: int, taken: Sequence[str]) -> str:
    """An unused GPU comes before a near one; among equals, the one with the rank's own number."""

    def cost(index: int) -> tuple[int, int, int]:
        gpu = gpus[index]
        return taken.count(gpu.name), not gpu.near & own, (index - local_rank) % len(gpus)

    return gpus[min(range(len(gpus)), key=cost)].name
