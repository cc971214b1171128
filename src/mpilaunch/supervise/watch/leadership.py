"""Which of a job's mpilaunch processes speaks for it.

Each follows the ranks below it. One also leads: it looks for silence, asks the other nodes, and gives the verdicts.
"""

from __future__ import annotations

from mpilaunch.diagnose.tracker import Tracker
from mpilaunch.model.enums import Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request


class Leadership:
    def __init__(self, request: Request, facts: Facts, plan: Plan, tracker: Tracker) -> None:
        self._facts, self._tracker = facts, tracker
        # Under a scheduler's launcher this node may have no rank, so rank 0's agent leads in our place.
        self.has_handed_over = facts.command.is_remote and plan.argv != facts.command.argv
        # A rank above which no mpilaunch judges the job.
        is_typed = not request.role and (not facts.outer or request.needs_parent)
        self.is_own_rank = facts.is_rank and (is_typed or request.is_delegated)
        self.has_rank_0 = False  # it is among the ranks that have joined this agent
        # Our launcher is itself one task of many, as with `srun mpilaunch torchrun`.
        self.is_one_of_several = not facts.is_rank and (facts.rank.info.size or 0) > 1 and not facts.outer

    @property
    def follows(self) -> bool:
        """Several launchers may start one launch between them. The one that has its rank 0 leads."""
        seen = self._tracker.seen.values()
        return self.is_one_of_several and bool(seen) and not any(each.rank == 0 for each in seen)

    @property
    def leads(self) -> bool:
        if self._facts.is_rank:
            return self.is_own_rank and self.has_rank_0
        return self._facts.position is not Position.DAEMON and not self.has_handed_over and not self.follows
