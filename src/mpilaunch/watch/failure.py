"""Naming the rank that failed first: while the others wait for it, or once the job has ended."""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Collection, Sequence

from mpilaunch.front.rank import SAVING_SECONDS
from mpilaunch.integrations import launchers
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Request
from mpilaunch.model.watch import Activity, Blocker, Failure, JobSnapshot, JoinState
from mpilaunch.processes import blame
from mpilaunch.system import deadline, processes
from mpilaunch.watch import hang_findings, judging, lost_ends, rank_ends, stacks, timeline
from mpilaunch.watch.tracker import Tracker
from mpilaunch.watch.verdicts import Leadership, Verdicts, mode_of
from mpilaunch.watch.view import ClusterView

_SETTLE_SECONDS = 1  # between two snapshots after a failure
_LINGER_SECONDS = 8  # a dead rank's agent waits this long for the others to come to a halt
_LAST_RANKS_SECONDS = 5
_NOTICED_TOGETHER = 0.05  # in seconds; deaths that are noticed together may have come in either order
_LONGEST_PAUSE, _QUESTION_SECONDS = 30, 30
_RECENT_SECONDS = 60  # an older failure is not why the job has ended
_MOST_NODES_ASKING = 64  # if a rank fails on every node at once, each of them asks all the others


class FailureCheck:
    def __init__(
        self,
        request: Request,
        facts: Facts,
        tracker: Tracker,
        view: ClusterView,
        leadership: Leadership,
        verdicts: Verdicts,
    ) -> None:
        self._request, self._facts, self._tracker, self._view = request, facts, tracker, view
        self._leadership, self._verdicts = leadership, verdicts
        self._mode = mode_of(request.profile, "rank-failed")
        self._next_snapshots: dict[int, float] = {}  # by the failed rank's pid

    def step(self) -> None:
        """A rank has failed and the job goes on: the rank hangs in MPI_Finalize, or srun has let it die."""
        here = os.uname().nodename  # a pid of another node means nothing here
        running_launches = {rank.launch: launchers.get(rank.launcher) for rank in self._tracker.ranks}
        known = [failure for failure in self._tracker.failures if failure.launch in running_launches]
        joined = [failure for failure in known if failure.join_state is JoinState.JOINED and failure.host == here]
        first = blame.first_failure(failure for failure in joined if failure.is_alive or self._leadership.leads)
        if (
            self._mode == "off"
            or not first
            or time.time() < first.time + running_launches[first.launch].reaction_seconds
        ):
            return
        if time.time() < self._next_snapshots.get(first.pid, 0):
            return
        self._next_snapshots[first.pid] = time.time() + (time.time() - first.time)  # the pause doubles each time
        is_announced = any(failure.is_announced for failure in self._view.failures_here(first.launch))
        is_replaced = any(rank.rank == first.rank and rank.pid != first.pid for rank in self._tracker.ranks)
        if is_replaced or (is_announced and self._mode != "end"):
            return
        own = [rank for rank in self._tracker.ranks if rank.pid == first.pid and first.is_alive]
        if first.is_alive and not any(rank.activity is Activity.WAITING for rank in stacks.read(own, {}).ranks):
            return
        snapshot = self._view.snapshot([first.launch])
        is_announced |= any(failure.is_announced for failure in snapshot.failures if failure.launch == first.launch)
        is_waited_for = self._stays_waiting(snapshot, first.launch)
        if is_waited_for or first.is_alive:
            must_end = self._mode == "end" and is_waited_for and judging.is_doomed(snapshot, first)
            is_announced |= not self._tracker.claim(first._replace(has_ended_job=must_end))
            waiting = snapshot.launches.get(first.launch, [])
            found = judging.rank_failed(first, snapshot.failures, waiting, *judging.picture(snapshot, first.launch))
            status = judging.exit_status(first) if must_end else None
            self._verdicts.act(None if is_announced else found, status, [first.launch])

    def conclude(self, status: int) -> tuple[int, Failure | None]:
        """For a job that has failed: the status to exit with, and the first failure."""
        leadership, was_ended_by_us = self._leadership, self._verdicts.end_with is not None
        must_ask = leadership.has_handed_over and bool(self._facts.allocation.id)
        recorded = self._view.failures(everywhere=leadership.leads or must_ask)
        # The ranks of a launch that we have ended have died of that.
        ended = self._verdicts.ended_launches
        proven = self._first_among_lost_ends(recorded, status)
        recorded = rank_ends.merged([proven, *recorded]) if proven else recorded
        known = judging.latest_failures(
            failure for failure in recorded if failure.is_announced or failure.launch not in ended
        )
        first = blame.first_failure(known)
        if not first or (known[-1].time < time.time() - _RECENT_SECONDS and not first.is_announced):
            return status, None
        is_proven = proven is not None and proven.rank == first.rank
        may_follow = lost_ends.may_follow(first, self._view.lost_ends) and not is_proven
        if may_follow or self._verdicts.has_ended_another_since(first):
            return status, None
        if not (first.is_announced or self._has_ended_of(first, known, status)):
            return status, None
        if was_ended_by_us:
            return status, first
        if leadership.leads or leadership.follows:
            self._tell(first, known)
        # A launcher's status would be that of the ranks that another watcher has ended. A script's is its own.
        was_ended_for_it = (first.has_ended_job and bool(self._facts.command.launcher)) or (
            self._mode == "end" and first.is_announced and not leadership.leads
        )
        return (judging.exit_status(first) if was_ended_for_it else status), first

    def _first_among_lost_ends(self, recorded: Sequence[Failure], status: int) -> Failure | None:
        """Before Linux 6.15 a reaped rank's status is lost. Return the one that has failed first, if that shows."""
        seen = list(self._tracker.seen.values())
        if not (seen and self._view.lost_ends) or self._verdicts.end_with is not None:
            return None
        launch, size = seen[-1].launch, seen[-1].size
        launcher = launchers.get(seen[-1].launcher)
        ends = [end for end in (*recorded, *self._view.lost_ends) if end.launch == launch]
        launchers_status = status if launchers.get(self._facts.command.launcher).is_mpirun else None
        first = lost_ends.first(ends, size, launcher, launchers_status)
        # A launcher that has died of a signal has taken its ranks with it.
        if not first or status < 0:
            return None
        if first.status is not None:
            return first
        return lost_ends.explained(first, launcher, launchers_status)

    def conclude_success(self) -> Failure | None:
        """For a command that has exited 0: the failure among the ranks that it had started itself, if there was one.

        A launcher passes its ranks' failures on. Lightning, whose rank 0 is the command, or a shell's `wait`, does not.
        """
        launch = self._tracker.last_own_launch
        if not launch or self._mode == "off":
            return None
        self._let_last_ranks_end(launch)
        recent = time.time() - _RECENT_SECONDS
        known = [failure for failure in self._tracker.failures if failure.launch == launch and failure.status != 0]
        # A program may end the ranks that it needs no longer, with TERM or with KILL.
        failed = [failure for failure in known if failure.cause or failure.signal != signal.SIGKILL]
        # The others then fail for want of them.
        ended = min((failure.time for failure in known if blame.was_told_to_end(failure)), default=math.inf)
        first = blame.first_failure(failure for failure in failed if recent < failure.time < ended + _NOTICED_TOGETHER)
        if first and judging.is_worth_telling(first) and self._tracker.claim(first):
            finished = self._tracker.ends.departures([launch])
            self._verdicts.say(judging.failed_unnoticed(first, known, finished))
        return first

    def _let_last_ranks_end(self, launch: str) -> None:
        """A rank that has lost its peer needs a moment to fail. Ranks that were all left running may go on for days."""
        seen = [rank for rank in self._tracker.seen.values() if rank.launch == launch]
        left = [rank.pid for rank in self._tracker.ranks if rank.launch == launch]
        if 0 < len(left) < len(seen):
            processes.wait_gone(list(filter(None, map(processes.read, left))), _LAST_RANKS_SECONDS)
            self._tracker.note_ends()

    def _has_ended_of(self, first: Failure, known: Sequence[Failure], status: int) -> bool:
        """Whether the job has ended of that failure, and not of a deadlock or of a rank that nobody followed."""
        if self._verdicts.end_with is not None or not judging.explains(first, status):
            return False
        seen = [rank for rank in self._tracker.seen.values() if rank.launch == first.launch]
        has_followed_all = (
            bool(self._facts.command.launcher)
            or judging.is_all_here(seen)
            or any(failure.host != os.uname().nodename for failure in known)
        )
        return has_followed_all or judging.has_own_cause(first)

    def conclude_rank(self, rank: int, pid: int, status: int, *, was_interrupted: bool) -> tuple[int, Failure | None]:
        """A rank's parent holds its end back from the launcher, since there may be no time after that."""
        launch, info = self._view.own_launch, self._facts.rank.info
        known = self._view.failures_here(launch)
        if (ordered := self._view.ordered_status) is not None and status:
            return ordered, blame.first_failure(failure for failure in known if failure.is_announced)
        if was_interrupted:
            return status, None
        if not status:  # beside another task, the ranks may be that one's
            return status, self.conclude_success() if self._leadership.is_own_rank and info.local_size == 1 else None
        if started := self._tracker.started_by_program(launch, rank):
            return status, self._conclude_own_ranks(started)
        if (info.size or 2) < 2:  # an unknown size may mean several ranks
            return status, None
        own = next((failure for failure in (*self._tracker.failures, *known) if failure.rank == rank), None)
        if not own:  # it was too short-lived to be seen
            own = Failure(launch, rank, self._facts.host.name, pid, time.time(), status, is_task=True)
            library = next((library.vendor for library in self._facts.libraries), "")
            own = own._replace(may_be_launchers=status == -signal.SIGKILL, library=library)
            own = own._replace(join_state=JoinState.LOADED) if self._facts.rendezvous else own
            self._tracker.ends.add_failure((launch, self._facts.global_job), own)
        first = blame.first_failure(rank_ends.merged([*known, own]))
        if not first or first.rank != rank or lost_ends.may_follow(first, self._view.lost_ends_here(launch)):
            return status, None
        if self._leadership.is_own_rank:
            self._tell(first, known)
        return status, first

    def _conclude_own_ranks(self, started: Collection[int]) -> Failure | None:
        """Return the first failure, if it is among those pids: the ranks that a failed task has started itself."""
        own = judging.latest_failures(failure for failure in self._tracker.failures if failure.pid in started)
        if not own or own[-1].time < time.time() - _RECENT_SECONDS:
            return None
        known = rank_ends.merged([*self._view.failures_here(own[0].launch), *own])
        first = blame.first_failure(known)
        if not first or first.pid not in started:
            return None
        if self._leadership.is_own_rank:
            self._tell(first, known)
        return first

    def _tell(self, first: Failure, known: Sequence[Failure]) -> None:
        if self._mode != "off" and judging.is_worth_telling(first) and self._tracker.claim(first):
            # A scheduler would have killed a rank's parent with it.
            is_sure = not first.may_be_launchers or (self._facts.is_rank and launchers.of(self._facts).is_remote)
            doubts = [] if is_sure else [judging.MAY_BE_ABORT]
            self._verdicts.say(judging.rank_failed(first._replace(is_alive=False), known, (), *doubts))

    def _stays_waiting(self, snapshot: JobSnapshot, launch: str) -> bool:
        if not judging.all_wait(snapshot, launch):
            return False
        time.sleep(_SETTLE_SECONDS / 2)
        return timeline.stays_waiting(snapshot, self._view.snapshot([launch]), launch)

    def end_those_who_wait(self, first: Failure) -> Failure | None:
        """After one of this agent's ranks has died first. A scheduler's launcher lets the others wait for ever.

        Return the rank that the dead one had been waiting for, if that is seen.
        """
        is_ours = self._leadership.is_own_rank and launchers.of(self._facts).is_remote
        has_been_ended = self._view.ordered_status is not None
        if has_been_ended or not (is_ours and self._mode == "end" and first.join_state is JoinState.JOINED):
            return None
        if self._is_large:
            return None  # the leader will see their silence
        self._tracker.whole_node = True
        snapshots: list[JobSnapshot] = []
        while not snapshots or snapshots[-1].time < snapshots[0].time + _LINGER_SECONDS:
            time.sleep(_SETTLE_SECONDS if snapshots else 0)
            deadline.renew()
            self._tracker.step()
            snapshots.append(snapshot := self._view.snapshot([first.launch]))
            if not snapshot.launches.get(first.launch):
                return None
            if self._stays_waiting(snapshot, first.launch) and judging.is_doomed(snapshot, first):
                self._end(first)
                return None
        return (
            self._end_frozen_survivors(first, snapshots[0], snapshots[-1]) if blame.may_have_timed_out(first) else None
        )

    def _end_frozen_survivors(self, victim: Failure, before: JobSnapshot, after: JobSnapshot) -> Failure | None:
        found = timeline.frozen_survivors(before, after, victim.launch)
        if not (found and found.span):
            return None
        doubts = [*found.doubts, *found.may_pass]
        if any((cause or rank).wait.on is Blocker.FILE for rank, _, cause in found.culprits):
            doubts.append("it may be saving to a slow file system")
        if not any(said.rule == "rank-stuck" for said in self._verdicts.findings):
            self._verdicts.say(hang_findings.with_doubts(hang_findings.of(after, found), doubts))
        if not doubts and judging.is_doomed(after, victim):
            self._end(victim)
        return hang_findings.culprit(after, found)

    def _end(self, first: Failure) -> None:
        self._view.end([first.launch], judging.exit_status(first), self._request.profile["cleanup.grace"])

    def wait_for_saving_ranks(self) -> None:
        """After a notice, a rank may leave with an error while another saves. Its launcher would kill that one."""
        if not (self._mode == "end" and launchers.of(self._facts).is_remote):
            return
        began = time.monotonic()
        while (waited := time.monotonic() - began) < SAVING_SECONDS:
            self._tracker.step()
            if not self._tracker.ranks and not (self._is_large or self._has_ranks_elsewhere()):
                return
            with deadline.extended(_LONGEST_PAUSE):
                time.sleep(min(max(waited / 2, _SETTLE_SECONDS), _LONGEST_PAUSE))

    def _has_ranks_elsewhere(self) -> bool:
        with deadline.extended(_QUESTION_SECONDS):
            return any(rank.launch == self._view.own_launch for rank in self._view.sample_elsewhere())

    @property
    def _is_large(self) -> bool:
        info = self._facts.rank.info
        return (info.size or 0) > _MOST_NODES_ASKING * (info.local_size or 1)
