"""The ends of a launch's ranks on this node, for its agents and for those who ask.

The leading node asks for them when the launcher has ended, and by then this node's record has gone. So they are in a
list of their own for each launch and job, which no cached answer can push out.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager

from mpilaunch.model import codec
from mpilaunch.model.watch import Failure, HangRecord, RankMemory
from mpilaunch.state import state_dirs
from mpilaunch.state.cache import Cache

_TURN_SECONDS = 2
_MOST_LISTS = 4000
_KEPT_SECONDS = 86400  # the other ranks may go on for hours before they wait for the one that failed


class RankEnds:
    def __init__(self, state_dir: str | None = None) -> None:
        """By default they are in the user's state directory, if there is one."""
        self.state_dir = state_dirs.own() if state_dir is None else state_dir
        self._lists = Cache(self.state_dir, "cache/ends", _MOST_LISTS)

    def add_failure(self, ids: Iterable[str], failure: Failure) -> None:
        """Add it under each id by which it may be asked for: its launch's and its job's."""
        for own_id in dict.fromkeys(ids):
            self._lists.append(["failures", own_id], codec.encode(failure))

    def failures(self, ids: Iterable[str]) -> list[Failure]:
        return merged(failure for failure in self._read("failures", ids) if failure.time > time.time() - _KEPT_SECONDS)

    def add_departure(self, left: Failure) -> None:
        """A rank has exited with status 0, and the others may wait for it."""
        self._lists.append(["departures", left.launch], codec.encode(left))

    def departures(self, launches: Iterable[str]) -> list[Failure]:
        return self._read("departures", launches)

    def add_lost_end(self, ids: Iterable[str], end: Failure) -> None:
        """A rank has ended, well or badly, and its status is lost. The ids are as for a failure."""
        for own_id in dict.fromkeys(ids):
            self._lists.append(["lost", own_id], codec.encode(end))

    def lost_ends(self, ids: Iterable[str]) -> list[Failure]:
        return merged(self._read("lost", ids))

    def put_hang_records(self, job: str, hang_records: Sequence[HangRecord]) -> None:
        """A scheduler may kill the agent that has seen them, together with the ranks."""
        self._lists.put(["standings", job], codec.encode(hang_records), None, _KEPT_SECONDS)

    def hang_records(self, jobs: Iterable[str]) -> list[HangRecord]:
        return [
            codec.decode(HangRecord, stored) for job in jobs for stored in self._lists.get(["standings", job]) or ()
        ]

    def add_peaks(self, job: str, peaks: Sequence[RankMemory]) -> None:
        """These too are left beforehand, since after MPI_Abort there is no time."""
        self._lists.append(["peaks", job], codec.encode(peaks))

    def peaks(self, jobs: Iterable[str]) -> list[RankMemory]:
        """Return the highest of each rank."""
        lists = (stored for job in jobs for stored in self._lists.appended(["peaks", job]))
        ascending = sorted(codec.decode(RankMemory, peak) for stored in lists for peak in stored)
        return list({peak.rank: peak for peak in ascending}.values())

    def turn(self, launch: str) -> AbstractContextManager[None]:
        """For reading and adding in one step."""
        return self._lists.turn(["failures", launch], _TURN_SECONDS)

    def _read(self, kind: str, ids: Iterable[str]) -> list[Failure]:
        return [codec.decode(Failure, stored) for own_id in ids for stored in self._lists.appended([kind, own_id])]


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
            is_unprompted=old.is_unprompted or new.is_unprompted,
            is_alive=old.is_alive and new.is_alive,
            is_announced=old.is_announced or new.is_announced,
            has_ended_job=old.has_ended_job or new.has_ended_job,
        )
    return sorted(found.values(), key=lambda failure: failure.time)
