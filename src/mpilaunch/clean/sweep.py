"""The sweep at each launch: dead wrapped jobs, and orphaned daemons where finding them is cheap."""

from __future__ import annotations

from collections.abc import Iterable

from mpilaunch import homes, record
from mpilaunch.clean import job, kinds, leftovers
from mpilaunch.clean.census import Census
from mpilaunch.clean.remove import Item, Remover
from mpilaunch.facts import sockets
from mpilaunch.facts.host import Host

_SECONDS = 1.0
_FEW_SOCKETS = 500


def run(here: Host, known: Iterable[kinds.Segment]) -> list[Item]:
    remover = Remover(seconds=_SECONDS)
    for held in record.each(homes.state_homes(here.uid), here.uid):
        if not remover.within(1):
            break
        if held.take():
            job.finish(held, remover, here, known)
    # A daemon ends with its owner unless it hangs, and where it hangs is on hwloc's connection to X.
    if 0 < sockets.count() <= _FEW_SOCKETS and any(
        each.peer_port in sockets.X_PORTS and each.state == sockets.ESTABLISHED for each in sockets.table()
    ):
        leftovers.daemons(remover, Census(), here.uid, older_than=0, grace=0.1)
    return remover.items
