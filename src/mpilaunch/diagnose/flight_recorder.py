"""NCCL's calls return before the GPU has done them, so a stack may not show the collective that hangs."""

from __future__ import annotations

from collections.abc import Sequence

from mpilaunch.model.watch import RankView
from mpilaunch.system import processes, threads

_NCCL_THREADS = "pt_nccl"  # how PyTorch names its watchdogs
_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # the first one that is set counts
_ON = "PyTorch's flight recorder knows NCCL's collectives: once NCCL times out, give its dumps to torchfrtrace"
_OFF = "PyTorch's flight recorder would know NCCL's collectives, but {}=0 switches it off"


def remarks(ranks: Sequence[RankView]) -> list[str]:
    for rank in ranks:
        if any(name.startswith(_NCCL_THREADS) for name in threads.names(rank.pid)):
            environ = processes.environ(rank.pid)
            setting = next((name for name in _BUFFER_SIZES if name in environ), "")
            return [_OFF.format(setting) if environ.get(setting) == "0" else _ON]
    return []
