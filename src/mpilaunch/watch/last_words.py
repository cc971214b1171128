"""What is said when a job ends while it stands still, and which rank is then to blame.

A collective's timeout kills the ranks that have waited, so the first to die is a victim. A job that is ended from
outside has no failure at all. Either way there is no time left to look, so this goes by the watch's last snapshot.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.integrations import schedulers
from mpilaunch.model.enums import Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.watch import Failure, HangRecord, RankView
from mpilaunch.processes import blame, notes
from mpilaunch.state.machine import LocalMachine
from mpilaunch.watch import judging
from mpilaunch.watch.hangs import HangCheck
from mpilaunch.watch.verdicts import Verdicts

_REACTION_SECONDS = 3  # a signal sets the ranks moving, and a sample may see that before the job has ended
_RAISING_SECONDS = 60  # a rank whose call has timed out may tidy up for so long
_LEAST_SECONDS = 5  # a healthy job's ranks may wait for that long
_CONTROLLER_SECONDS = 3


class End(NamedTuple):
    """How a job has ended."""

    first: Failure | None
    failures: Sequence[Failure]
    ranks: Sequence[RankView]  # all that this node has had
    was_interrupted: bool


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

    def conclude(self, end: End, hang_records: Sequence[HangRecord]) -> None:
        """For a job that has failed, or has been ended."""
        end = end._replace(first=end.first or _timed_out_while_joining(hang_records))
        first, hang = end.first, self._hang_at(end, hang_records)
        if first and not _is_victim(first, hang):
            self.culprit = self.culprit or first
        elif self._verdicts.has_ended_launch:
            self.culprit = hang.culprit if hang else self.culprit
        elif (first or end.was_interrupted) and not self._has_spoken:  # else the job has ended by itself
            self._has_spoken = True
            if hang:
                self._tell_hang(hang, first)
            elif first:
                self._tell_only_candidate(first, end.failures, end.ranks)
            elif self._hangs.samples and self._has_run_out_of_time():
                self._tell_time_limit()

    def _hang_at(self, end: End, hang_records: Sequence[HangRecord]) -> HangRecord | None:
        if self._verdicts.has_ended_launch:
            return next(
                (hang for hang in reversed(hang_records) if hang.is_told), hang_records[-1] if hang_records else None
            )
        ended = end.first.time if end.first else time.time() - self._since_signal()
        slack = _RAISING_SECONDS if end.first and blame.has_timed_out(end.first) else _REACTION_SECONDS
        least = min(_LEAST_SECONDS, self._hangs.pace / 2)
        lasting = (own for own in reversed(hang_records) if min(own.woke or ended, ended) - own.began >= least)
        return next((own for own in lasting if own.woke is None or own.woke >= ended - slack), None)

    def _since_signal(self) -> float:
        return 0 if self._signalled is None else time.monotonic() - self._signalled

    def _tell_hang(self, hang: HangRecord, victim: Failure | None) -> None:
        found, self.culprit = hang.finding, hang.culprit
        if not hang.is_told:
            self._verdicts.say(found)
        elif not any(said.rule == found.rule for said in self._verdicts.findings):
            self._verdicts.findings.append(found)  # another agent has told of it
        if victim:
            self.sentence = f"rank {victim.rank} gave up waiting; {found.message}"
        else:
            how = "it met its time limit" if self._has_run_out_of_time() else "it was ended"
            self.sentence = f"{how} while it stood still; {found.message}"

    def _tell_only_candidate(self, victim: Failure, failures: Iterable[Failure], seen: Iterable[RankView]) -> None:
        """Without a snapshot, the ranks' ends still show which of them were in a call."""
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
            message = "the job was still at work when it met its time limit"
            fix = "ask for more time, or save checkpoints"
        else:
            message = f"the job had been idle for {units.format_duration(rested)} when it met its time limit"
            fix = "more time may not help; `mpilaunch ps --stacks` shows where a running job is"
        self._verdicts.say(finding("scheduler-ended", Severity.WARNING, message, fix=fix))


def _timed_out_while_joining(hang_records: Sequence[HangRecord]) -> Failure | None:
    """A rank that never came to join the others may not have been followed. Its parent raises its exception."""
    for note in notes.passed_up() if hang_records else ():
        index, raised = notes.of_spawned(note) or (0, note)
        failure = Failure("", index, "", note.pid, note.time, notes.STATUS, raised.cause)
        if blame.has_timed_out(failure) and note.time > time.time() - _RAISING_SECONDS:
            return failure
    return None


def _is_victim(first: Failure, hang: HangRecord | None) -> bool:
    was_waiting = hang is not None and (first.host, first.pid) in hang.waiting
    return blame.has_timed_out(first) or (was_waiting and blame.may_have_timed_out(first))


def _was_in_call(failure: Failure) -> bool:
    return blame.has_timed_out(failure) or bool(blame.LOST_PEER.search(failure.cause) and "Signal" not in failure.cause)
