"""The sweep at each launch: dead wrapped jobs, and orphaned daemons where finding them is cheap."""

from __future__ import annotations

from collections.abc import Iterable

from mpilaunch.clean import job, kinds, leftovers
from mpilaunch.clean.remove import Item, Remover
from mpilaunch.clean.snapshot import ProcessSnapshot
from mpilaunch.state import record, state_dirs
from mpilaunch.state.cache import Cache
from mpilaunch.system import linux, sockets
from mpilaunch.system.host import Host

_SECONDS = 1.0
_FEW_SOCKETS = 500


def run(here: Host, known: Iterable[kinds.Segment]) -> list[Item]:
    remover = Remover(seconds=_SECONDS)
    for held in record.each(state_dirs.state_homes(here.uid), here.uid):
        if not remover.within(1):
            break
        if held.take():
            job.finish(held, remover, here, known)
    if _has_x_connection(Cache.existing()):
        leftovers.daemons(remover, ProcessSnapshot(), here.uid, older_than=0, grace=0.1)
    return remover.items


def _has_x_connection(cache: Cache) -> bool:
    """A daemon ends with its owner unless it hangs, and where it hangs is on hwloc's connection to X.

    Listing even one socket takes the kernel milliseconds, so a no holds briefly while their number stays.
    """
    count, key = sockets.count(), ["sockets", linux.read_link("/proc/self/ns/net")]
    if not 0 < count <= _FEW_SOCKETS or cache.get(key) == count:
        return False
    found = any(each.peer_port in sockets.X_PORTS and each.state == sockets.ESTABLISHED for each in sockets.table())
    cache.put(key, None if found else count, None)
    return found
