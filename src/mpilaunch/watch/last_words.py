"""What is said when a job ends while it stands still, and which rank is then to blame.

A collective's timeout kills the ranks that have waited, so the first to die is a victim. A job that is ended from
outside has no failure at all. Either way there is no time left to look, so this goes by the watch's last look.
"""

from __future__ import annotations

import signal
import time
from collections.abc import Iterable, Mapping

from mpilaunch import units
from mpilaunch.integrations import schedulers
from mpilaunch.model.enums import Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.watch import Failure, RankView
from mpilaunch.processes import blame
from mpilaunch.state.machine import LocalMachine
from mpilaunch.watch import hang_findings, judging
from mpilaunch.watch.hangs import HangCheck, Stood
from mpilaunch.watch.timeline import State
from mpilaunch.watch.verdicts import Verdicts

_REACTION_SECONDS = 3  # a signal sets the ranks moving, and a glance may see that before the job has ended
_RAISING_SECONDS = 60  # a rank whose call has timed out may tidy up for so long
_LEAST_SECONDS = 5  # a healthy job's ranks may wait for that long
_CONTROLLER_SECONDS = 3


class LastWords:
    def __init__(self, facts: Facts, environ: Mapping[str, str], hangs: HangCheck, verdicts: Verdicts) -> None:
        self._facts, self._environ, self._hangs, self._verdicts = facts, environ, hangs, verdicts
        self._signalled: float | None = None
        self._has_spoken = False
        self.sentence = ""  # for the job's last line
        self.culprit: Failure | None = None

    def note_signal(self) -> None:
        if self._signalled is None or time.monotonic() > self._signalled + _RAISING_SECONDS:
            self._signalled = time.monotonic()

    def conclude(
        self, first: Failure | None, failures: Iterable[Failure], seen: Iterable[RankView], *, was_interrupted: bool
    ) -> None:
        """For a job that has failed, or has been ended."""
        stood = self._standstill_at_end(first)
        is_victim = first is not None and _is_victim(first, stood)
        if first and not is_victim:
            self.culprit = self.culprit or first
            return
        if self._has_spoken:
            return
        self._has_spoken = True
        if stood:
            self.culprit = hang_findings.culprit(stood.look, stood.standstill)
            if not self._verdicts.has_ended_launch:
                self._tell_standstill(stood, first)
        elif first:
            self._tell_only_candidate(first, failures, seen)
        elif was_interrupted and self._hangs.samples and self._has_run_out_of_time():
            self._tell_time_limit()

    def _standstill_at_end(self, first: Failure | None) -> Stood | None:
        stood = self._hangs.stood
        if not stood or stood.seconds < min(_LEAST_SECONDS, self._hangs.pace / 2):
            return None
        if self._verdicts.has_ended_launch:
            return stood
        ended = time.monotonic() - (time.time() - first.time) if first else self._signalled or time.monotonic()
        slack = _RAISING_SECONDS if first and blame.has_timed_out(first) else _REACTION_SECONDS
        return stood if stood.woke >= ended - slack else None

    def _tell_standstill(self, stood: Stood, victim: Failure | None) -> None:
        found = hang_findings.of(stood.look, stood.standstill._replace(seconds=stood.seconds))
        if not any(said.rule == found.rule and said.ranks == found.ranks for said in self._verdicts.findings):
            self._verdicts.say(found._replace(fix="") if stood.standstill.state is State.HELD_UP else found)
        if victim:
            self.sentence = f"rank {victim.rank} gave up waiting; {found.message}"
        else:
            how = "it met its time limit" if self._has_run_out_of_time() else "it was ended"
            self.sentence = f"{how} while it stood still; {found.message}"

    def _tell_only_candidate(self, victim: Failure, failures: Iterable[Failure], seen: Iterable[RankView]) -> None:
        """Without a look, the ranks' ends still show which of them were in a call."""
        in_calls = {failure.rank for failure in failures if failure.launch == victim.launch and _was_in_call(failure)}
        ranks = [rank for rank in seen if rank.launch == victim.launch]
        left = [rank for rank in ranks if rank.rank not in {*in_calls, victim.rank}]
        if len(left) != 1 or not judging.is_all_here(ranks):
            return
        rank, cause = left[0], "it is the only one that was not seen to wait"
        message = f"rank {rank.rank} on {rank.host} holds up the job: {cause}"
        fix = "run it with a longer timeout, and mpilaunch will say where that rank is"
        self._verdicts.say(judging.placed(finding("rank-stuck", Severity.WARNING, message, fix=fix), left))
        self.culprit = Failure(rank.launch, rank.rank, rank.host, rank.pid, victim.time, cause=cause, is_alive=True)
        self.sentence = f"rank {victim.rank} gave up waiting; {message}"

    def _has_run_out_of_time(self) -> bool:
        allocation = self._facts.allocation
        scheduler = schedulers.get(allocation.scheduler)
        client = LocalMachine(scheduler.client_environment(self._environ), timeout=_CONTROLLER_SECONDS)
        return bool(allocation.id) and scheduler.has_run_out_of_time(allocation.id, client)

    def _tell_time_limit(self) -> None:
        rested = self._hangs.rested_before(self._signalled or time.monotonic())
        if rested < max(self._hangs.pace, _LEAST_SECONDS):
            message, fix = (
                "the job was still at work when it met its time limit",
                "ask for more time, or save checkpoints",
            )
        else:
            message = f"the job had been idle for {units.format_duration(rested)} when it met its time limit"
            fix = "more time may not help; `mpilaunch ps --stacks` shows where a running job is"
        self._verdicts.say(finding("scheduler-ended", Severity.WARNING, message, fix=fix))


def _is_victim(first: Failure, stood: Stood | None) -> bool:
    """NCCL's watchdog aborts a rank that has waited too long, and leaves no exception."""
    waiting = {(rank.host, rank.pid) for rank in stood.standstill.waiting} if stood else set()
    is_aborted = first.signal == signal.SIGABRT and not first.cause
    return blame.has_timed_out(first) or (is_aborted and (first.host, first.pid) in waiting)


def _was_in_call(failure: Failure) -> bool:
    return blame.has_timed_out(failure) or bool(blame.LOST_PEER.search(failure.cause) and "Signal" not in failure.cause)
