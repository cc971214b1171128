"""Whether the copies of a training program, which were told where to meet, have joined each other.

A rank that has not joined yet is no fault, since it may prepare its data for an hour first. Nor does it prove anything
that we never saw it joined, since a short job can join and leave between two looks. There are two proofs: its stack
shows that it trains already, or its hook says at its exit that it never joined.
"""

from __future__ import annotations

import time

from mpilaunch.checks import parallelism
from mpilaunch.integrations import frameworks, launchers
from mpilaunch.model.enums import Hint
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.request import Request
from mpilaunch.model.watch import INSTALLED_FILES, Bond, RankView
from mpilaunch.processes import notes
from mpilaunch.processes import ranks as rank_processes
from mpilaunch.watch import stacks
from mpilaunch.watch.tracker import Tracker

_FIRST_LOOK = 0.25  # as a share of watch.silence; most jobs have joined by then, and never pay for a look
_BACK_OFF = 0.3  # the next look comes after this share of the time so far
_HELP_OPTIONS = ("-h", "--help")


class JoinCheck:
    def __init__(self, request: Request, facts: Facts, tracker: Tracker) -> None:
        self._facts, self._tracker = facts, tracker
        self._first_look = _FIRST_LOOK * request.profile["watch.silence"]
        self._is_on = Hint.JOINS_RANKS in facts.hints
        self._began = self._next_look = time.monotonic()
        self._suspects: dict[int, tuple[RankView, dict[str, str]]] = {}  # by pid, each with its variables

    def step(self) -> tuple[Finding, str] | None:
        """Return the finding and its launch, once."""
        # Any rank that has joined shows that the program does so. Its children may be those that do.
        self._is_on = self._is_on and not any(rank.bond is Bond.JOINED for rank in self._tracker.seen.values())
        ranks = [rank for rank in self._tracker.ranks if self._is_meant_to_join(rank)] if self._is_on else []
        now = time.monotonic()
        if any(rank.pid not in self._suspects for rank in ranks):
            self._suspects = {rank.pid: (rank, self._tracker.members[rank.pid].environ) for rank in ranks}
            self._began, self._next_look = now, now + self._first_look
        if not (ranks and self._first_look) or now < self._next_look:
            return None
        self._next_look = now + max(_BACK_OFF * (now - self._began), self._first_look / 4)
        return self._look(ranks[0])

    def _is_meant_to_join(self, rank: RankView) -> bool:
        """A farm's tasks are not told where to meet. Ranks that have loaded MPI may meet through that."""
        if (rank.size or 0) <= 1 or (rank.library and launchers.get(rank.launcher).starts_mpi):
            return False
        return bool(self._facts.expect) or frameworks.can_meet(self._tracker.members[rank.pid].environ)

    def _look(self, rank: RankView) -> tuple[Finding, str] | None:
        read = stacks.read([rank], {rank.pid: []}).ranks[0]
        if not any(frameworks.is_training(frame) for frame in read.frames):
            return None
        # It may have joined since the tracker last looked. That look is older than the stack, and this one is newer.
        if rank_processes.view(self._tracker.members[rank.pid]).bond is Bond.JOINED:
            return None
        self._is_on = False
        own = [frame for frame in read.frames if frame.line and not INSTALLED_FILES.search(frame.file)]
        seen = f"trains already ({own[-1].place})" if own else "trains already"
        return parallelism.not_joined(rank, seen, self._facts, self._suspects[rank.pid][1]), rank.launch

    def conclude(self) -> Finding | None:
        """For a job that has succeeded."""
        seen = self._tracker.seen.values()
        # A parent that starts its ranks itself never joins them.
        if not self._is_on or Hint.STARTS_RANKS in self._facts.hints or len({rank.launch for rank in seen}) != 1:
            return None
        if any(rank.bond is Bond.JOINED for rank in seen) or self._has_asked_for_help():
            return None
        groups = notes.groups()
        if any(groups.values()):
            return None
        rank, environ = next((pair for pid, pair in self._suspects.items() if pid in groups), (None, {}))
        return parallelism.not_joined(rank, "has finished", self._facts, environ) if rank else None

    def _has_asked_for_help(self) -> bool:
        return any(word in _HELP_OPTIONS for program in self._facts.command.programs for word in program.argv)
