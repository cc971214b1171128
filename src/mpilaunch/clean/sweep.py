"""The sweep at each launch: dead wrapped jobs, and orphaned daemons where finding them is cheap."""

from __future__ import annotations

import os
import time
from collections.abc import Sequence

from mpilaunch.clean import job, kinds, leftovers, survey_files
from mpilaunch.clean.guard import guarded
from mpilaunch.clean.remove import Remover
from mpilaunch.model.enums import ItemKind
from mpilaunch.model.leftovers import Segment
from mpilaunch.model.machine import Host
from mpilaunch.model.outcome import Item
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.state import record, state_dirs
from mpilaunch.state.cache import Cache
from mpilaunch.system import linux, sockets

_SECONDS = 1.0
_SEGMENT_SECONDS = 3.0
_FEW_SOCKETS = 500


def run(here: Host, known: Sequence[Segment]) -> list[Item]:
    remover = Remover(seconds=_SECONDS)
    recent = ProcessSnapshot()
    for held in record.each(state_dirs.of_user(here.uid), here.uid):
        if not remover.within(1):
            break
        with guarded(remover.note, ItemKind.RECORD, held.path, held.uid):
            if held.take():
                recent = recent.renewed()
                job.finish(held, remover, here, known, recent=recent)
    if _has_x_connection(Cache.existing()):
        leftovers.daemons(remover, ProcessSnapshot(), here.uid, older_than=0, grace=0.1)
    return remover.items


def recent_segments(seconds: float) -> None:
    """For a node on which a job has had ranks but no mpilaunch, as behind a script. Its record is on another node."""
    since = time.time() - seconds
    own = [found for found in survey_files.segments(kinds.SEGMENTS) if found.stat.st_uid == os.geteuid()]
    leftovers.files(Remover(seconds=_SEGMENT_SECONDS), [found for found in own if found.stat.st_mtime >= since], [])


def _has_x_connection(cache: Cache) -> bool:
    """A daemon outlives its owner only if it hangs, and the known hang is hwloc's connection to an X port.

    Listing sockets takes milliseconds, so the answer "no" is cached for as long as their number stays the same.
    """
    count, key = sockets.count(), ["sockets", linux.read_link("/proc/self/ns/net")]
    if not 0 < count <= _FEW_SOCKETS or cache.get(key) == count:
        return False
    found = any(
        socket.peer_port in sockets.X_PORTS and socket.state == sockets.ESTABLISHED for socket in sockets.table()
    )
    cache.put(key, None if found else count, None)
    return found
