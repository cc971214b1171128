"""What the mpilaunch processes of one node tell each other, and those who ask: failed ranks, and an order to end.

It is kept in the cache, since it must outlive the job's record for a moment.
"""

from __future__ import annotations

import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from mpilaunch.model import codec
from mpilaunch.model.watch import Failure
from mpilaunch.state.cache import Cache

_TURN_SECONDS = 2
_KEPT_SECONDS = 86400  # the other ranks may go on for hours before they wait for the one that failed
_ORDER_SECONDS = 60
_MAX_FAILURES = 512


def add(cache: Cache, ids: Iterable[str], failure: Failure) -> None:
    """Under each id by which it may be asked for: its launch's and its job's."""
    for key in (["failures", each] for each in dict.fromkeys(ids)):
        with cache.turn(key, _TURN_SECONDS):
            known = merged([*_decoded(cache.get(key)), failure])
            cache.put(key, codec.encode(known[-_MAX_FAILURES:]), None, _KEPT_SECONDS)


def add_departure(cache: Cache, left: Failure) -> None:
    """A rank has exited with status 0, and the others may wait for it. All healthy ranks do, so none takes a turn."""
    cache.append(["departures", left.launch], codec.encode(left))


def read(cache: Cache, ids: Iterable[str]) -> list[Failure]:
    return merged(failure for each in ids for failure in _decoded(_stored(cache, ["failures", each])))


def _stored(cache: Cache, key: list[str]) -> Any:
    """An entry reads as missing while it is rewritten. A rank that has followed would then pass for the first."""
    stored = cache.get(key)
    if stored is None and cache.is_marked(key):
        with cache.turn(key, _TURN_SECONDS):
            return cache.get(key)
    return stored


def departures(cache: Cache, launches: Iterable[str]) -> list[Failure]:
    return [left for each in launches for left in _decoded(cache.appended(["departures", each]))]


def _decoded(stored: list[object] | None) -> list[Failure]:
    return [codec.decode(Failure, each) for each in stored or ()]


def merged(failures: Iterable[Failure]) -> list[Failure]:
    """Several watchers may have seen one process fail, and one may have seen it raise first and die later.

    Status 0 withdraws a failure: the rank seemed to be leaving with an error, and did not.
    """
    found: dict[tuple[str, int], Failure] = {}
    for new in failures:
        old = found.get((new.host, new.pid), new)
        found[new.host, new.pid] = new._replace(
            time=min(old.time, new.time),
            # A rank that has left early has no status of its own, and the one that it is then ended with is ours.
            status=new.status if (old.status is None and not old.cause) or new.status == 0 else old.status,
            cause=old.cause or new.cause,
            where=old.where or new.where,
            library=old.library or new.library,
            is_task=old.is_task or new.is_task,
            is_alive=old.is_alive and new.is_alive,
            is_announced=old.is_announced or new.is_announced,
            has_ended_job=old.has_ended_job or new.has_ended_job,
        )
    return sorted(found.values(), key=lambda each: each.time)


def order_end(cache: Cache, launch: str, status: int) -> None:
    """Tell the wrappers of a launch's ranks which status to exit with, once those have been ended."""
    # Several watchers may give the order. Rewriting an entry would hide it from a wrapper that reads just then.
    cache.append(["orders to end", launch], [status, time.time()])


def ordered_status(cache: Cache, launch: str) -> int | None:
    """The first order counts. An old one was for an earlier launch of that name."""
    for order in cache.appended(["orders to end", launch]):
        with suppress(TypeError, ValueError):
            status, given = order
            if time.time() < given + _ORDER_SECONDS:
                return int(status)
    return None
