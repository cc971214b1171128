"""The agent of ranks that have mpilaunch inside them. There is one for a launch on each node.

It is detached, since a launcher kills a rank's whole tree at once. Its ranks join it through the job's record
(front/rank.py). It watches them, tells why one has failed, and cleans up after the last. A rank's parent waits until
that is done. What is not about one rank's end it prints on the stderr of the rank that started it.
"""

from __future__ import annotations

import os
import resource
import select
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import Any

from mpilaunch.agent import aftermath, cleanup_daemon
from mpilaunch.agent.aftermath import FollowedJob, Recording, guarded
from mpilaunch.agent.family import Family
from mpilaunch.agent.prepare import Prepared
from mpilaunch.agent.time_limit import TimeLimit
from mpilaunch.clean import job, remove
from mpilaunch.clean.remove import Remover
from mpilaunch.errors import TIME_LIMIT
from mpilaunch.front import inheritance
from mpilaunch.front.node_plan import PlanFile
from mpilaunch.front.rank import WAKE
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.outcome import Ending, Outcome
from mpilaunch.model.request import Request
from mpilaunch.model.watch import RankEnd
from mpilaunch.output import documents, messages
from mpilaunch.system import linux, mounts, processes

_POLL_SECONDS = 0.25  # only where there is no pidfd
_EXIT_SECONDS = 0.25
_DAY = 86400


class JoinedRank:
    """A rank that has joined the agent. Its pid is that of the process which the launcher has started."""

    def __init__(self, joined: dict[str, Any], request: Request, prepared: Prepared) -> None:
        self.pid, self.start, self.rank = joined["pid"], joined["start"], joined["rank"]
        self.has_parent: bool = joined["has_parent"]
        self.output_bytes = {1: joined["stdout_bytes"], 2: joined["stderr_bytes"]}
        self.pidfd = linux.open_pidfd(self.pid)
        self.family = Family(prepared, self.pid)
        self.began = time.monotonic()
        self.time_limit = TimeLimit(request.timeout)
        self.ender: threading.Thread | None = None  # once it has reached a time limit
        self.status: int | None = None  # of its command, once its parent has told it
        self.was_interrupted = self.had_notice = False
        self.has_leftovers = False  # a thread is still ending what its command has left

    def wake(self) -> None:
        remove.send(self.pid, self.start, WAKE)

    def on_its_stderr(self) -> AbstractContextManager[None]:
        return messages.on_stderr_of([] if self.status is None else [self.pid])


def serve(
    known: FollowedJob, prepared: Prepared, plan_file: PlanFile | None, recording: Recording
) -> job.Leftovers | None:
    """Return when every rank has ended: with what keeps the job from being finished, if finishing it fell to us."""
    # Each rank takes about five descriptors here.
    inheritance.set_soft_limits([(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1])])
    if known.facts.is_watched:
        make_watch = partial(known.make_watch, prepared.record, ())
        known = known._replace(watch=guarded("watch the job", make_watch, known.request))
    try:
        return _RankAgent(known, prepared, plan_file, recording).run()
    except Exception as error:
        aftermath.tell_trouble("stay with the job, so a later launch has to clean up after it", error, known.request)
        return None


def _in_background(work: Callable[[], object]) -> threading.Thread:
    """Ending a rank's processes may take the whole grace period, and ranks end together."""
    thread = threading.Thread(target=work)
    try:
        thread.start()
    except RuntimeError:  # a limit on processes
        work()
    return thread


class _RankAgent:
    def __init__(
        self, known: FollowedJob, prepared: Prepared, plan_file: PlanFile | None, recording: Recording
    ) -> None:
        self._job, self._prepared, self._plan_file, self._recording = known, prepared, plan_file, recording
        self._request, self._monitor, self._watch = known.request, known.monitor, known.watch
        self._record, self._read_bytes = prepared.record, 0
        self._members: dict[int, JoinedRank] = {}  # those that have ended are in that order
        self._leaving: dict[JoinedRank, Outcome] = {}  # they have been concluded, but their parents still wait
        self._pids: list[int] = []  # of all the ranks that it has had
        self._explained: set[int] = set()  # statuses; all ranks of a job may fail alike
        self._left: job.Leftovers | None = None  # known once this agent has cleaned up, as the last on the node
        self._limit_findings: list[Finding] = []
        self._outcome: Outcome | None = None  # of the rank that stands for this node's in the history
        self._is_closed = self._has_let_failure_go = False
        self._events = select.epoll()
        self._signals = linux.signal_descriptor(WAKE)
        self._events.register(self._signals, select.EPOLLIN)

    def run(self) -> job.Leftovers | None:
        if self._watch:
            self._watch.start()
        gone: list[JoinedRank] = []
        while True:
            self._let_go_in_turn()
            if self._is_closed:
                return self._left
            self._read_record()  # after each rank, since one that has ended meanwhile has not reached a time limit
            members = list(self._members.values())
            if ended := next((member for member in members if member.status is not None or member in gone), None):
                with ended.on_its_stderr():
                    self._see_off(ended)
                continue
            for member in members:
                self._check_time_limit(member)
            gone = self._wait()

    def _wait(self) -> list[JoinedRank]:
        """Until there is news, or something is due. Return the members that have died."""
        members = self._members.values()
        unwatched = [member for member in members if member.pidfd is None]
        pauses = [_POLL_SECONDS if unwatched else _DAY, *(member.time_limit.pause for member in members)]
        if any(member.has_parent for member in members):
            pauses.append(self._monitor.measure())
        if not self._pids and not processes.is_alive(self._prepared.launch.pid, self._prepared.launch.start):
            self._close()  # the rank that started us was killed before it could join
            pauses.append(0)
        ready = {fd for fd, _ in self._events.poll(max(min(pauses) if members else min(_POLL_SECONDS, *pauses), 0))}
        if self._signals in ready:
            os.read(self._signals, 2**12)
        dead = [member for member in unwatched if not processes.is_alive(member.pid, member.start)]
        return dead + [member for member in members if member.pidfd in ready]

    def _read_record(self) -> None:
        events, self._read_bytes = self._record.events_from(self._read_bytes)
        for event in events:
            if event["event"] == "rank" and event["agent"] == os.getpid():
                self._admit(JoinedRank(event, self._request, self._prepared))
            elif event["event"] == "command" and (member := self._members.get(event["parent"])):
                member.family.command = event["pid"]
                if self._watch:
                    self._watch.await_status(event["pid"])
            elif event["event"] == "exit" and (member := self._members.pop(event["pid"], None)):
                self._members[member.pid] = member
                member.status, member.was_interrupted = event["status"], event["was_interrupted"]
                member.had_notice = event["had_notice"]

    def _admit(self, member: JoinedRank) -> None:
        self._members[member.pid] = member
        self._pids.append(member.pid)
        self._record.reserve_room()
        if member.pidfd is not None:
            self._events.register(member.pidfd, select.EPOLLIN)
        if self._watch:
            self._watch.add_rank(member.pid, member.rank)
        if not member.has_parent:
            member.wake()
        if recorder := self._recording.recorder:
            recorder.follow(self._watch, self._monitor)
            recorder.add_rank(member.rank, member.pid)

    def _check_time_limit(self, member: JoinedRank) -> None:
        limit = member.time_limit.reached()
        if not limit:
            return
        member.time_limit.lift()
        if not self._limit_findings:
            ending = Ending(TIME_LIMIT, time.monotonic() - member.began, began=self._monitor.began)
            self._limit_findings = self._explain(member, ending, limit)
        end = partial(guarded, "end the job", partial(member.family.end, whole=True), self._request)
        member.ender = _in_background(end)

    def _see_off(self, member: JoinedRank) -> None:
        """Tell of its end, and begin to clean up after it."""
        is_waiting, seconds = member.status is not None, time.monotonic() - member.began
        own = member.status if is_waiting else cleanup_daemon.wait_for_status(member.pid, member.start, member.pidfd)
        del self._members[member.pid]
        if member.pidfd is not None:
            os.close(member.pidfd)
        if member.ender:
            if member.ender.is_alive():
                member.ender.join()
            member.family.remover.items.clear()  # what was ended there did not leak
        mounts.refresh()
        outcome = self._conclude(member, own, seconds)
        outcome = outcome._replace(was_interrupted=member.was_interrupted, is_status_known=own is not None)
        if self._stands_for_node(outcome) and (recorder := self._recording.recorder):
            self._outcome = outcome
            recorder.conclude(outcome)  # a scheduler may kill the whole step as soon as a rank has failed
        self._leaving[member] = outcome
        if not is_waiting:
            cleanup_daemon.close_launch(self._record, member.pid, member.start, own)
        else:
            was_killed = cleanup_daemon.was_killed(own)
            self._record.note("end", pid=member.pid, success=outcome.status == 0, killed=was_killed)
            if processes.descendants(member.pid) != {member.pid}:
                member.has_leftovers = True
                _in_background(partial(self._end_leftovers, member, was_killed=was_killed))

    def _stands_for_node(self, outcome: Outcome) -> bool:
        """Return whether it tells more than the ends before it: the first failure, or else the first error."""

        def weight(known: Outcome) -> tuple[bool, ...]:
            return bool(known.first_failure or known.culprit), bool(known.status), not known.is_status_known

        return not self._outcome or weight(outcome) > weight(self._outcome)

    def _end_leftovers(self, member: JoinedRank, *, was_killed: bool) -> None:
        try:
            guarded("clean up", partial(member.family.end, was_killed=was_killed), self._request)
        finally:
            member.has_leftovers = False
            os.kill(os.getpid(), WAKE)

    def _let_go_in_turn(self) -> None:
        """No rank overtakes one that has failed before it, since mpirun exits with the first status that it gets."""
        for member, outcome in list(self._leaving.items()):
            if not member.has_leftovers:
                del self._leaving[member]
                with member.on_its_stderr():
                    self._let_go(member, outcome)
                if outcome.status and not self._has_let_failure_go and (parent := processes.read(member.pid)):
                    self._has_let_failure_go = True
                    processes.wait_gone([parent], _EXIT_SECONDS)
            elif outcome.status:
                return

    def _let_go(self, member: JoinedRank, outcome: Outcome) -> None:
        if not (self._members or self._leaving):
            self._close(member.family.remover)
        outcome = aftermath.with_cleanup(outcome, member.family.remover.items, self._request)
        if self._is_closed and (recorder := self._recording.recorder):
            whole = outcome if not self._outcome or self._stands_for_node(outcome) else self._outcome
            recorder.finish(whole._replace(items=outcome.items, seconds=outcome.seconds))
        if member.status is not None:
            self._write_report(member, outcome)
            if outcome.status != member.status:
                self._record.note("status", pid=member.pid, status=outcome.status)
            member.wake()

    def _conclude(self, member: JoinedRank, own: int | None, seconds: float) -> Outcome:
        """Its own status is None where the kernel has not kept it."""
        status, first_failure, culprit, found = own or 0, None, None, []
        if watch := self._watch:
            was_interrupted = member.was_interrupted or bool(member.ender)
            end = RankEnd(
                member.rank, member.pid, member.family.command, own, member.status is not None, was_interrupted
            )
            concluded = guarded("tell which rank failed first", partial(watch.conclude_rank, end), self._request)
            status, first_failure = concluded or (status, None)
            if not member.ender:
                last_words = partial(watch.say_last_words, status, first_failure, was_interrupted=was_interrupted)
                guarded("tell where the job stood", last_words, self._request)
            found, culprit = list(watch.findings), watch.culprit
            if first_failure and first_failure.rank == member.rank:
                # A scheduler may kill the whole step, and us with it, at any moment from now on.
                if documents.report_descriptor(self._request.report) is None:  # a stream would have it twice
                    early = Outcome(status, tuple(found), seconds=seconds, first_failure=first_failure, culprit=culprit)
                    self._write_report(member, early)
                guarded("end the ranks that wait", partial(watch.end_those_who_wait, first_failure), self._request)
                found, culprit = list(watch.findings), watch.culprit
            if status and member.had_notice:
                guarded("wait for the other ranks", watch.wait_for_saving_ranks, self._request)
        if member.ender:
            return Outcome(TIME_LIMIT, (*found, *self._limit_findings), seconds=seconds)
        is_new = status not in self._explained or first_failure
        if member.status is not None and status and is_new and not aftermath.has_followed(own, status):
            self._explained.add(status)
            rules = tuple(finding.rule for finding in found)
            ending = Ending(status, seconds, first_failure, rules, member.was_interrupted, self._monitor.began)
            found += self._explain(member, ending, None)
        return Outcome(status, tuple(found), seconds=seconds, first_failure=first_failure, culprit=culprit)

    def _explain(self, member: JoinedRank, ending: Ending, limit: Finding | None) -> list[Finding]:
        streams = {f"/proc/{member.pid}/fd/{fd}": size for fd, size in member.output_bytes.items()}
        self._monitor.outputs = {path: size for path, size in streams.items() if os.path.isfile(path)}
        with suppress(OSError):
            os.chdir(f"/proc/{member.pid}/cwd")  # its command line may have relative paths
        try:
            return self._job._replace(facts=self._facts_of(member)).explain(ending, limit, member.family.current)
        finally:
            os.chdir("/")

    def _write_report(self, member: JoinedRank, outcome: Outcome) -> None:
        if self._request.report and (recorder := self._recording.recorder):
            outcome = outcome._replace(samples=self._watch.samples if self._watch else 0)
            guarded("write the report", partial(recorder.report, self._facts_of(member), outcome), self._request)

    def _facts_of(self, member: JoinedRank) -> Facts:
        facts = self._job.facts
        return facts._replace(rank=facts.rank._replace(info=facts.rank.info._replace(rank=member.rank)))

    def _close(self, remover: Remover | None = None) -> None:
        """Unless a rank has joined meanwhile: take no more, and finish the job if no other launch has a part in it."""
        plan_file = self._plan_file
        is_locked = plan_file and plan_file.lock()
        self._read_record()
        if plan_file and is_locked:
            if not self._members:
                with suppress(FileNotFoundError):
                    os.unlink(plan_file.path)
            plan_file.unlock()
        if self._members:
            return
        self._is_closed = True
        if self._watch:
            self._watch.stop()
        if recorder := self._recording.recorder:
            recorder.stop()
        finish = partial(cleanup_daemon.finish, self._prepared, remover or Remover(), self._pids)
        self._left = guarded("clean up", finish, self._request)
