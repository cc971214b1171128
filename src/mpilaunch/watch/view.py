"""A job as one of its launches sees it: this node's part from its tracker, and the rest by asking."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model.enums import Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.machine import Allocation
from mpilaunch.model.watch import Answer, Failure, HangRecord, JobSnapshot, Question, RankMemory, RankView
from mpilaunch.nodes import ask, finder
from mpilaunch.nodes.ask import Nodes
from mpilaunch.processes import ranks, roles
from mpilaunch.processes.identity import launch_of
from mpilaunch.processes.roles import Member
from mpilaunch.state.record import Record, Unreadable
from mpilaunch.system import processes
from mpilaunch.system.processes import Process
from mpilaunch.watch import answer, judging, rank_ends
from mpilaunch.watch.stacks import Anchor
from mpilaunch.watch.tracker import Tracker

_PEER_SECONDS = 0.2  # the shortest time between two readings of the launcher's connections
_TRAVEL_SECONDS = 15  # a question may take so long to arrive
_CLOCK_SLACK = 60  # for another node's clock, and for a rank that was started before us


class ClusterView:
    def __init__(
        self, tracker: Tracker, question: Question, facts: Facts, environ: Mapping[str, str], held: Record
    ) -> None:
        self._record = held
        self._tracker, self._question, self._facts, self._environ = tracker, question, facts, environ
        self._finder = finder.Finder(environ)
        self._peers: dict[str, None] = {}
        self._began = self._next_peers = self._next_allocation = time.monotonic()
        self.launchers_allocations: tuple[tuple[Allocation, str], ...] = ()  # each with its hosts
        self.own_launch = launch_of(facts.rank)
        self.questions = 0
        self.remote_memory: dict[int, RankMemory] = {}  # by rank, the most that another agent has told of
        self.hang_records: list[HangRecord] = []  # those that other agents have left, once the job has ended
        self.lost_ends: Sequence[Failure] = ()  # those of all nodes, once the job has ended
        self.anchors: Sequence[Anchor] = ()  # of the calls in which the last snapshot has found this node's ranks
        self.must_abort = False  # the ranks have no parent of ours that could give their launcher a status
        self._since = time.time() - _CLOCK_SLACK

    @property
    def local_ranks(self) -> list[RankView]:
        return [rank for rank in self._tracker.ranks if rank.size != 1]

    @property
    def members(self) -> list[Member]:
        return list(self._tracker.members.values())

    @property
    def lone_ranks(self) -> list[RankView]:
        """Those of a job whose processes each work alone, and all on this node."""
        facts = self._facts
        is_elsewhere = facts.command.is_remote or (facts.command.launcher and facts.spans_nodes) or self.has_other_nodes
        if self.local_ranks or is_elsewhere or (facts.is_rank and (facts.size or 0) > 1):
            return []
        return self._tracker.ranks or ranks.lone(self.members)

    @property
    def remote_launchers(self) -> list[Member]:
        return [
            member for member in self._tracker.members.values() if member.process.name in launchers.REMOTE_PROCESS_NAMES
        ]

    @property
    def running_launchers(self) -> frozenset[int]:
        """Their pids. One that carries a question of ours has ended before the tracker looks again."""
        members = self._tracker.members.items()
        return frozenset(pid for pid, member in members if member.process.name.startswith(launchers.PROCESS_NAMES))

    @property
    def started_launchers(self) -> list[Process]:
        """Those that have a child. An srun that waits in the queue has none."""
        known = [member.process for member in self.members]
        parents = {process.ppid for process in known}
        return [
            process
            for process in known
            if roles.is_launcher(process) and not process.is_fork and process.pid in parents
        ]

    @property
    def has_remote_launcher(self) -> bool:
        return bool(self.remote_launchers)

    @property
    def has_other_nodes(self) -> bool:
        """Whether a launcher that is running here has, or may have, ranks elsewhere."""
        return self.has_remote_launcher or bool(self.running_launchers and self._peers)

    @property
    def asks_scheduler(self) -> bool:
        return self.has_remote_launcher or bool(self._facts.allocation.id)

    def is_only_launch(self) -> bool:
        """Whether the command is a launcher, and has no other below it, which a rank's script could have started."""
        launches = {rank.launch for rank in self._tracker.ranks}
        inner = [member for member in self.members if member.launch not in ("", self.own_launch)]
        return bool(self._facts.command.launcher) and len(launches) <= 1 and not ranks.launcher_names(inner)

    def update(self) -> None:
        """Note the launcher's connections while it has them. After a failure they are gone."""
        now = time.monotonic()
        self._ask_for_allocation(now)
        if self._facts.is_rank or self._facts.position is Position.DAEMON or now < self._next_peers:
            return
        if not judging.is_all_here(self.local_ranks):
            self._peers |= dict.fromkeys(answer.peers(self.members))
            self._finder.note_shells(member.process for member in self.members)
            self._next_peers = now + max(_PEER_SECONDS, min((now - self._began) / 10, 30))

    def _ask_for_allocation(self, now: float) -> None:
        """Outside an allocation srun makes one, and people will look for the run by its id."""
        is_unknown = self._facts.command.is_remote and not (self._facts.allocation.id or self.launchers_allocations)
        if is_unknown and now >= self._next_allocation and self.started_launchers:
            self._next_allocation = now + 2 * (now - self._began) + 1
            self.launchers_allocations = self._finder.proven(self._nodes())

    def _nodes(self) -> Nodes:
        members = self.members
        peers = [*self._peers, *answer.peers(members)]
        return self._finder.find(self._environ, [member.process for member in members], peers)

    def include_scheduled_ranks(self) -> None:
        """Those that a scheduler has started on this node are not below us."""
        if self.has_remote_launcher:
            self._tracker.whole_node = True
            self._include_allocations(self._nodes())
            self._tracker.include(answer.in_local_terms(self._question))

    def _include_allocations(self, known: Nodes) -> None:
        """Those that the job's own launcher has made may have ranks on this node."""
        self._tracker.include(self._question._replace(allocation=allocation.id) for allocation, _ in known.allocations)

    def _ask_others(self, question: Question, known: Nodes) -> list[Answer]:
        self.questions += 1
        self._include_allocations(known)
        if question.sweeps or question.end_with is not None:
            us = processes.read(os.getpid())  # the watch starts later than the job
            question = question._replace(job_seconds=(us.age if us else 0) + _TRAVEL_SECONDS + question.grace)
        answers = ask.everyone(question, known, self._environ)
        for given in answers:
            self._note_memory(given)
        return answers

    def _note_memory(self, given: Answer) -> None:
        running = [RankMemory(rank.rank, rank.host, rank.counters.peak_memory) for rank in given.ranks]
        for told in (*running, *given.peaks):
            self.remote_memory[told.rank] = max(told, self.remote_memory.get(told.rank, told))

    @property
    def logged_in_hosts(self) -> list[str]:
        return self._finder.logged_in_hosts

    def _current(self, found: Iterable[Failure]) -> tuple[Failure, ...]:
        """Launchers make their ids from pids, so an earlier job may have had the same one."""
        return tuple(failure for failure in found if failure.time >= self._since)

    def failures_here(self, launch: str) -> tuple[Failure, ...]:
        return self._current(self._tracker.ends.failures([launch]))

    def lost_ends_here(self, launch: str) -> tuple[Failure, ...]:
        return self._current(self._tracker.ends.lost_ends([launch]))

    @property
    def ordered_status(self) -> int | None:
        """The status to exit with, if the launch that we are inside has been ended by an agent."""
        with suppress(Unreadable):
            return self._record.read().orders.get(self.own_launch)
        return None

    def failures_elsewhere(self) -> tuple[Failure, ...]:
        """While the job runs. No stack is read."""
        answers = self._ask_others(self._question, self._nodes())
        return self._current(failure for other in answers for failure in other.failures)

    def sample_elsewhere(self, resting: Sequence[RankView] = ()) -> list[RankView]:
        """The ranks that were resting are taken to rest on while their node does not answer."""
        known = self._nodes()
        answers = self._ask_others(self._question, known)
        found = [rank for other in answers for rank in other.ranks if rank.size != 1]
        if known.is_partial or any(other.problem for other in answers):
            answered = {other.host for other in answers if not other.problem}
            found += [rank for rank in resting if rank.host not in answered]
        return found

    def snapshot(self, launches: Sequence[str], *, is_everywhere: bool = True) -> JobSnapshot:
        """Every rank's stack and counters. Other nodes are asked only if a rank could be there."""
        launcher_names, lone = ranks.launcher_names(self.members), self.lone_ranks
        question = self._question._replace(
            launches=tuple(dict.fromkeys(launches)), stacks=True, counts_without_job_id=len(launcher_names) > 1
        )
        if lone or self._tracker.whole_node or not self._facts.is_rank:
            here, self.anchors = answer.about(
                self.local_ranks or lone, self.members, question._replace(takes_lone=bool(lone))
            )
        else:
            here, self.anchors = answer.to(question), ()
        self._tracker.joining |= {rank.pid for rank in here.ranks if lone and judging.is_joining(rank)}
        answers = (self._relevant(here, takes_lone=bool(lone)),)
        alone = JobSnapshot(
            time.monotonic(), answers, wall_time=time.time(), launcher_count=max(len(launcher_names), 1)
        )
        if lone or not judging.may_run_elsewhere(here, launcher_names):
            return alone
        if not is_everywhere:
            return alone._replace(is_partial=True)
        known = self._nodes()
        others = self._ask_others(question, known)
        in_parts = schedulers.get(self._facts.allocation.scheduler).parts(self._environ)
        return alone._replace(
            time=time.monotonic(),
            answers=(*answers, *map(self._relevant, others)),
            is_of_allocation=bool(others and known.allocations and not in_parts),
            is_partial=known.is_partial,
        )

    def _relevant(self, given: Answer, *, takes_lone: bool = False) -> Answer:
        taken = tuple(rank for rank in given.ranks if takes_lone or rank.size != 1)
        failures, lost_ends = self._current(given.failures), self._current(given.lost_ends)
        return given._replace(ranks=taken, failures=failures, lost_ends=lost_ends)

    def failures(self, *, everywhere: bool) -> list[Failure]:
        """Once the job has ended."""
        seen = list(self._tracker.seen.values())
        question = self._question._replace(launches=tuple({rank.launch for rank in seen}), sweeps=True)
        answers = [answer.about([], [], question._replace(sweeps=self._facts.command.is_remote)).answer]
        has_spread = bool(self._peers) or (bool(self._facts.allocation.id) and (self._facts.command.is_remote or seen))
        if everywhere and has_spread and not judging.is_all_here(seen):
            answers += self._ask_others(question, self._nodes())
        self._note_memory(answers[0])  # a scheduler's ranks on this node have agents of their own too
        self.hang_records = [hang for given in answers for hang in given.hang_records]
        self.lost_ends = self._current(end for given in answers for end in given.lost_ends)
        told = self._current(failure for answer in answers for failure in answer.failures)
        return rank_ends.merged([*self._tracker.failures, *told])

    def end(self, launches: Sequence[str], status: int, grace: float) -> None:
        """The other nodes first: ending this node's ranks ends us too."""
        if self.own_launch in launches:
            self._record.note("order", launch=self.own_launch, status=status)
        self.end_elsewhere(launches, status, grace)
        answer.to(self._order(launches, status, grace), self._tracker.members)

    def end_ranks_together(self, launches: Sequence[str], status: int, grace: float) -> None:
        """Give the ranks of all nodes their TERM and their grace period at once. Their launcher is left alone."""
        order = self._order(launches, status, grace)
        nodes, here = self._nodes(), threading.Thread(target=answer.to, args=(order, list(self._tracker.members)))
        here.start()
        if not judging.is_all_here(self.local_ranks):
            self._ask_others(order, nodes)
        here.join()

    def end_elsewhere(self, launches: Sequence[str], status: int, grace: float) -> None:
        if not judging.is_all_here(self.local_ranks):
            self._ask_others(self._order(launches, status, grace), self._nodes())

    def _order(self, launches: Sequence[str], status: int, grace: float) -> Question:
        order = self._question._replace(launches=tuple(dict.fromkeys(launches)), end_with=status, grace=grace)
        return order._replace(aborts=self.must_abort)

    @property
    def pids(self) -> list[int]:
        """Those of its processes on this node, the ranks first."""
        return [*(rank.pid for rank in self._tracker.ranks), *self._tracker.members]
