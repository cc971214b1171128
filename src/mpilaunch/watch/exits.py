"""Ending a launch as torchrun would, when one rank exits with an error and the launcher lets the others go on.

`-n` promises that for a framework's job. The others need not be seen to wait: they may spin in CUDA.

Hydra could be made to do it by an abort request from the failed rank's node, but it answers that with KILL, and a rank
that saves on TERM would lose its checkpoint. So the leader ends the launch, and has to ask the other nodes. It does so
at once when a node's daemon has left, and otherwise ever less often.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterable

from mpilaunch.front.rank import SAVING_SECONDS
from mpilaunch.model.watch import Failure
from mpilaunch.processes import blame
from mpilaunch.watch import answer, judging
from mpilaunch.watch.tracker import Tracker
from mpilaunch.watch.verdicts import Verdicts
from mpilaunch.watch.view import ClusterView

_SETTLE_SECONDS = 1  # after a failure, for the launcher to act by itself
_SHORTEST_PAUSE, _LONGEST_PAUSE = 10, 600  # between two questions
_AGE_SHARE = 0.25


def fatal_failure(failures: Iterable[Failure]) -> Failure | None:
    """Return the first failure, if it has cost the launch a rank for good."""
    known = list(failures)
    lost = {failure.rank for failure in known if failure.is_task and failure.status and not failure.is_alive}
    return blame.first_failure(failure for failure in known if failure.rank in lost and not failure.is_alive)


class ExitCheck:
    def __init__(self, tracker: Tracker, view: ClusterView, verdicts: Verdicts) -> None:
        self._tracker, self._view, self._verdicts = tracker, view, verdicts
        self._began = self._next_peers = time.monotonic()
        self._next_check = self._began + _SHORTEST_PAUSE
        self._signalled = -math.inf
        self._peers: set[str] = set()

    def note_signal(self) -> None:
        self._signalled = time.monotonic()

    def step(self) -> None:
        now = time.monotonic()
        if self._has_daemon_left(now) or fatal_failure(self._tracker.failures):
            self._next_check = min(self._next_check, now + _SETTLE_SECONDS)
        if now < max(self._next_check, self._signalled + SAVING_SECONDS):
            return
        self._next_check = now + min(max(_AGE_SHARE * (now - self._began), _SHORTEST_PAUSE), _LONGEST_PAUSE)
        elsewhere = self._view.failures_elsewhere() if self._view.has_other_nodes else ()
        known = [*self._tracker.failures, *elsewhere]
        if (first := fatal_failure(known)) and not self._verdicts.is_too_late:
            is_news = self._tracker.claim(first._replace(has_ended_job=True)) and not first.is_announced
            found = judging.rank_failed(first, known) if is_news else None
            self._verdicts.end_ranks_first(found, judging.exit_status(first), first.launch)

    def _has_daemon_left(self, now: float) -> bool:
        if now < self._next_peers:
            return False
        self._next_peers = now + min(_AGE_SHARE * (now - self._began), _SHORTEST_PAUSE)
        before, self._peers = self._peers, set(answer.peers(self._view.members))
        return bool(before - self._peers)
