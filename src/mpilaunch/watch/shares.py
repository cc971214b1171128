"""`ps --stacks --sample`: how much of its time each rank waits. The one that waits least is the straggler."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Sequence

from mpilaunch.model.watch import Activity, RankView
from mpilaunch.system import threads
from mpilaunch.system.memory import AddressSpace
from mpilaunch.watch import calls, catching, stacks

_PAUSE = 0.02
_STACKS = 7  # that are read of a node's busiest rank


def measure(ranks: Sequence[RankView], seconds: float) -> list[RankView]:
    """Return the ranks with their shares. The one that waits least has the stack in which it is most often at work."""
    spaces = {rank.pid: AddressSpace(rank.pid) for rank in ranks}
    taken, waiting = Counter[int](), Counter[int]()
    until = time.monotonic() + seconds
    while time.monotonic() < until and any(threads.status(pid).state not in "ZX" for pid in spaces):
        for pid, caught in catching.catch(spaces).items():
            taken[pid] += not caught.is_forbidden and threads.status(pid).state not in "ZX"
            waiting[pid] += _waits(caught)
        time.sleep(_PAUSE)
    measured = [
        rank._replace(waiting_share=waiting[rank.pid] / taken[rank.pid] if taken[rank.pid] else None) for rank in ranks
    ]
    sampled = (rank for rank in measured if rank.waiting_share is not None)
    busiest = min(sampled, key=lambda rank: rank.waiting_share or 0, default=None)
    return [_where_it_works(rank) if rank is busiest else rank for rank in measured]


def _waits(caught: catching.Caught) -> bool:
    library = caught.library
    return calls.is_communication(library) or (caught.activity is Activity.SLEEPING and calls.is_framework(library))


def _where_it_works(rank: RankView) -> RankView:
    fresh = rank._replace(call="", is_on_gpu=False)
    seen = [stacks.read([fresh], {}).ranks[0] for _ in range(_STACKS)]
    working = [view for view in seen if view.activity is not Activity.WAITING]
    places = Counter(view.where for view in working)
    return max(working, key=lambda view: places[view.where], default=rank)
