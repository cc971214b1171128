"""Whether the copies of a training program, which were told where to meet, have joined each other.

A rank that has not joined yet is no fault, since it may prepare its data for an hour first. Nor does it prove anything
that we never saw it joined, since a short job can join and leave between two checks. There are two proofs: its stack
shows that it trains already, or its hook says at its exit that it has trained alone. Ranks that only infer, each on
its own shard, need no group.

Accelerate on CPUs makes a process group and then ignores it. So for Accelerate, a group counts only once it is used.
"""

from __future__ import annotations

import time
from collections.abc import Mapping

from mpilaunch.checks import parallelism
from mpilaunch.integrations import frameworks, launchers
from mpilaunch.model.enums import Hint
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.request import Request
from mpilaunch.model.watch import JoinState, RankView
from mpilaunch.processes import notes, own_ranks, ranks
from mpilaunch.processes.groups import Stage
from mpilaunch.processes.notes import Group
from mpilaunch.watch import calls, stacks
from mpilaunch.watch.tracker import Tracker

_FIRST_CHECK = 0.25  # as a share of watch.silence; most jobs have joined by then, and never pay for a check
_BACK_OFF = 0.3  # the next check comes after this share of the time so far
_AT_EXIT = {
    Group.NONE: "has finished without a process group of torch.distributed",
    Group.UNNEEDED: "has finished without a process group of torch.distributed",
    Group.IGNORED: "has finished as Accelerate's process 0 of 1",
}


class JoinCheck:
    def __init__(self, request: Request, facts: Facts, tracker: Tracker) -> None:
        self._facts, self._tracker = facts, tracker
        self._first_check = _FIRST_CHECK * request.profile["watch.silence"]
        self._may_ignore_group = Hint.ACCELERATE in facts.hints
        self._is_looking = Hint.JOINS_RANKS in facts.hints
        self._may_have_met = False
        self._began = self._next_check = time.monotonic()
        self._suspects: dict[int, tuple[RankView, Mapping[str, str]]] = {}  # by pid, each with its variables

    def step(self) -> tuple[Finding, str] | None:
        """Return the finding and its launch, once."""
        # Any rank that has joined shows that the program does so. Its children may be those that do.
        self._is_looking = self._is_looking and (self._may_ignore_group or not self._has_seen_group)
        current = list(filter(self._is_meant_to_join, self._tracker.ranks)) if self._is_looking else []
        now = time.monotonic()
        if any(rank.pid not in self._suspects for rank in current):
            self._suspects = {rank.pid: (rank, self._tracker.members[rank.pid].environ) for rank in current}
            self._began, self._next_check = now, now + self._first_check
        if not (current and self._first_check) or now < self._next_check:
            return None
        self._next_check = now + max(_BACK_OFF * (now - self._began), self._first_check / 4)
        return self._check(current[0])

    @property
    def _has_seen_group(self) -> bool:
        return any(rank.join_state is JoinState.JOINED for rank in self._tracker.seen.values())

    def _is_meant_to_join(self, rank: RankView) -> bool:
        """A farm's tasks are not told where to meet. Ranks that have loaded MPI may meet through that."""
        if (rank.size or 0) <= 1 or (rank.library and launchers.get(rank.launcher).starts_mpi):
            return False
        return bool(self._facts.expect) or frameworks.can_meet(self._tracker.members[rank.pid].environ)

    def _check(self, rank: RankView) -> tuple[Finding, str] | None:
        has_group = own_ranks.stage_of(rank.pid) is Stage.JOINED
        frames = stacks.read([rank], {}).ranks[0].frames if self._is_alone(rank) else ()
        if not self._is_alone(rank):  # it may have joined while its stack was read
            self._may_have_met = True
            # Accelerate may still be making the group that it will ignore.
            self._is_looking = self._may_ignore_group and not has_group
            return None
        if not any(map(frameworks.is_training, frames)):
            return None
        self._is_looking = False
        place = f" ({own.place})" if (own := calls.own_line(frames)) else ""
        seen = f"trains already{place}, and has exchanged nothing with the others"
        return parallelism.not_joined(rank, seen, self._facts, self._suspects[rank.pid][1]), rank.launch

    def _is_alone(self, rank: RankView) -> bool:
        """A rank that has no group now may have left one, to train on by itself."""
        if ranks.view(self._tracker.members[rank.pid]).join_state is JoinState.JOINED:
            return self._may_ignore_group and ranks.has_unused_group(rank.pid)
        # A group's threads have no names in PyTorch 2.3, or with another vendor's backend.
        return not (self._has_seen_group or self._may_have_met or own_ranks.may_have_peers(rank.pid))

    def conclude(self) -> Finding | None:
        """For a job that has succeeded. A parent that starts its ranks itself never joins them."""
        launches = {rank.launch for rank in self._tracker.seen.values()}
        if not self._suspects or Hint.STARTS_RANKS in self._facts.hints or len(launches) != 1:
            return None
        groups = notes.groups()
        if Group.JOINED in groups.values() or self._facts.command.asks_for_help:
            return None
        lacking = (Group.NONE, Group.UNNEEDED) if self._facts.expect else (Group.NONE,)
        for pid, (rank, environ) in self._suspects.items():
            if groups.get(pid) is Group.IGNORED or (groups.get(pid) in lacking and not self._has_seen_group):
                return parallelism.not_joined(rank, _AT_EXIT[groups[pid]], self._facts, environ)
        return None
