"""Making a watch."""

from __future__ import annotations

from typing import TYPE_CHECKING

from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.state.record import Record

if TYPE_CHECKING:
    from mpilaunch.supervise.watch.thread import Watch


def make_watch(request: Request, facts: Facts, plan: Plan, record: Record, root: int) -> Watch:
    """The watch's code is loaded only now, while the job starts, so that the job does not wait for it."""
    from mpilaunch.supervise.watch.thread import Watch

    return Watch(request, facts, plan, record, root)
