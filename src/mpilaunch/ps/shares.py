"""What `ps --stacks --sample` prints: each rank's share of waiting as a bar, and the straggler."""

from __future__ import annotations

import statistics
from collections.abc import Sequence

from mpilaunch import units
from mpilaunch.model.watch import Activity, RankView
from mpilaunch.watch import calls

_BAR = 30
_MOST_ROWS = 32  # of a larger job, only the ranks that wait least and most
_CLEAR_LEAD = 0.15  # by so much less than the median a straggler waits; less than that may be chance


def lines(ranks: Sequence[RankView]) -> list[str]:
    shares = {rank: rank.waiting_share for rank in ranks if rank.waiting_share is not None}
    if not shares:
        return []
    ordered = sorted(shares, key=lambda rank: shares[rank])
    shown = ordered if len(ordered) <= _MOST_ROWS else [*ordered[: _MOST_ROWS // 2], *ordered[-_MOST_ROWS // 2 :]]
    host_width = max(len("HOST"), *(len(rank.host) for rank in shown))
    rows = [f"{'RANK':>6}  {'HOST':<{host_width}}  {'WAITING':<{_BAR + 5}}  MEMORY"]
    for rank in sorted(shown, key=lambda rank: rank.rank):
        bar = ("#" * round(_BAR * shares[rank])).ljust(_BAR, ".")
        memory = units.format_size(rank.counters.memory)
        rows.append(f"{rank.rank:>6}  {rank.host:<{host_width}}  {bar} {shares[rank]:>4.0%}  {memory}")
    if len(shown) < len(ordered):
        rows.append(f"and {len(ordered) - len(shown)} more ranks in between")
    return [*rows, *_straggler(ordered[0], [shares[rank] for rank in ordered])]


def _straggler(least: RankView, ordered: Sequence[float]) -> list[str]:
    if len(ordered) < 2:
        return []
    usual = statistics.median(ordered[1:])
    if usual - ordered[0] < _CLEAR_LEAD:
        return ["no rank waits clearly less than the others"]
    frame = calls.telling_frame(least.frames)
    place = f"; it spends its time in {frame.label}" if frame and least.activity is not Activity.WAITING else ""
    figures = f"it waits {ordered[0]:.0%} of the time, and the others {usual:.0%}"
    return [f"rank {least.rank} on {least.host} is the straggler: {figures}{place}"]
