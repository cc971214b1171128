"""This node's ranks of `mpilaunch srun`. The scheduler has started them, so they are not below us.

Agents of their own watch them. The entry only needs to know which processes they are, and their records tell that.
"""

from __future__ import annotations

import os
from contextlib import suppress

from mpilaunch.integrations import launchers
from mpilaunch.processes import memory_use
from mpilaunch.state import record, state_dirs
from mpilaunch.system import processes


def ranks(global_job: str) -> dict[int, tuple[int, int]]:
    """Return the peak memory and the pid of each rank's largest program."""
    found: dict[int, tuple[int, int]] = {}
    for pid in processes.descendants(*_roots(global_job)):
        process = processes.read(pid)
        if process and memory_use.may_be_main(process) and (peak := memory_use.peak_of(pid)):
            place = launchers.read_rank(processes.environ(pid))
            if place.launcher and (rank := place.info.rank) is not None:
                found[rank] = max(found.get(rank, (0, 0)), (peak, pid))
    return found


def _roots(global_job: str) -> list[int]:
    roots = []
    for held in record.each(state_dirs.of_user(os.geteuid()), os.geteuid()):
        with suppress(record.Unreadable):
            job = held.read()
            if job.global_id == global_job:
                roots += [pid for pid, start in job.unended if pid != os.getpid() and processes.is_alive(pid, start)]
    return roots
