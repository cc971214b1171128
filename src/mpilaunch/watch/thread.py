"""The watch runs in a thread beside the one that passes signals on. If it fails, the job goes on without it."""

from __future__ import annotations

import importlib
import math
import os
import signal
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

from mpilaunch.checks import preflight
from mpilaunch.errors import TIME_LIMIT, describe
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.history import WatchSummary
from mpilaunch.model.machine import Allocation
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.model.watch import Failure, HangRecord, Question, RankEnd, RankMemory, RankView
from mpilaunch.processes import blame, notes
from mpilaunch.processes.memory_use import Kill
from mpilaunch.state.record import Record
from mpilaunch.system import commands, deadline
from mpilaunch.watch import judging, stack_requests, stack_tree
from mpilaunch.watch.exits import ExitCheck
from mpilaunch.watch.failure import FailureCheck
from mpilaunch.watch.hangs import HangCheck, limits_of
from mpilaunch.watch.last_words import End, LastWords
from mpilaunch.watch.launches import LaunchCheck
from mpilaunch.watch.rank_ends import RankEnds
from mpilaunch.watch.start import StartCheck
from mpilaunch.watch.tracker import Tracker
from mpilaunch.watch.verdicts import Leadership, Verdicts
from mpilaunch.watch.view import ClusterView

_LAUNCH_SECONDS = 3
_STOP_SECONDS = 1
_EAGER_SECONDS = 0.05
_BUSY_SHARE = 0.1  # of one core, while many ranks are starting
_LONGEST_REST = 3  # a longer one would pass for a time in which we were stopped
_QUESTION_SECONDS = 30
_SHORT_JOB_SECONDS = 1  # a job that ends sooner pays neither for a search of the node nor for the imports below
# All else that an agent may need is loaded early, since the install may be another by the time that the job ends.
_NEEDED_LATER = (
    "mpilaunch.explain.causes",
    "mpilaunch.history.controller",
    "mpilaunch.trial.other_nodes",
    "mpilaunch.watch.reach",
    "mpilaunch.facts.python_source",
    "mpilaunch.facts.rendezvous",
)
_PEAK_STEP = 1.05  # a rank's peak is written anew when it has grown by this factor
_RECORDING_SECONDS = 0.25  # for a rank with a cause of its own to be recorded


class Watch:
    def __init__(self, request: Request, facts: Facts, plan: Plan, record: Record, roots: Sequence[int]) -> None:
        """The roots are the processes that the job's others descend from."""
        self._request, self._facts, self._record = request, facts, record
        question = Question((facts.global_job, facts.job), allocation=facts.allocation.id)
        self._tracker = Tracker(roots, question, RankEnds(plan.state_dir))
        self._view = ClusterView(self._tracker, question, facts, plan.environ, record)
        self._view.must_abort = facts.is_rank and not request.needs_parent
        self._leadership = Leadership(request, facts, plan, self._tracker)
        self._verdicts = Verdicts(request, facts, plan, self._view, self._leadership)
        self._start = StartCheck(request, facts, self._tracker, self._verdicts)
        self._failure = FailureCheck(request, facts, self._tracker, self._view, self._leadership, self._verdicts)
        self._exits = ExitCheck(self._tracker, self._view, self._verdicts) if request.ends_on_failure else None
        self._hangs = HangCheck(self._view, limits_of(request.profile, request.stall_timeout))
        self._last_words = LastWords(facts, plan.environ, self._hangs, self._verdicts)
        self._launches = LaunchCheck(request, facts, self._tracker, self._verdicts)
        self._lock = threading.Lock()  # the thread holds it unless it sleeps
        self._news: deque[Callable[[], None]] = deque()  # from an agent that must not wait for the lock
        self._first_kill = math.inf
        self._woken, self._wake = os.pipe()
        self._stack_server = stack_requests.Server()
        self._tracker.wake_for(self._woken)
        self._tracker.wake_for(self._stack_server.woken)
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._began = time.monotonic()
        self._seen_elsewhere: dict[str, RankView] = {}  # one rank of each launch
        self._hang_records: list[HangRecord] = []
        self._left_peaks: dict[int, int] = {}
        self.on_news: Callable[[], None] = lambda: None  # for when a `current_summary` would tell something new

    @property
    def findings(self) -> list[Finding]:
        return self._verdicts.findings

    @property
    def samples(self) -> int:
        return self._hangs.samples

    @property
    def orders_end(self) -> bool:
        return self._verdicts.end_with is not None

    @property
    def has_ended_launch(self) -> bool:
        return bool(self._verdicts.ended_launches)

    @property
    def culprit(self) -> Failure | None:
        """Known once the job has been concluded."""
        return self._last_words.culprit

    @property
    def oom_kill(self) -> Kill | None:
        return self._tracker.memory.kill

    def current_summary(self) -> WatchSummary:
        """For another thread. It takes no lock, which may be held for as long as other nodes need to answer."""
        tracker = self._tracker
        has_handed_over, job = self._leadership.has_handed_over, self._facts.global_job
        hang_records = tracker.ends.hang_records([job]) if has_handed_over else self._hang_records
        seen, made = list(tracker.seen.values()), self._view.launchers_allocations
        return WatchSummary(
            findings=tuple(self.findings),
            hang=next((hang for hang in hang_records if hang.woke is None), None),
            stood_until=max((hang.woke or time.time() for hang in hang_records), default=None),
            failures=tuple(tracker.failures),
            ranks=(*self._peaks, *self._view.remote_memory.copy().values()),
            size=max((rank.size for rank in seen if rank.size), default=None),
            hosts=tuple(self._view.logged_in_hosts),
            main_pid=tracker.memory.main_pid,
            has_ranks=bool(seen),
            allocation=made[0][0] if made else Allocation(),
            allocated_hosts=tuple(hosts for _, hosts in made),
        )

    @property
    def _peaks(self) -> list[RankMemory]:
        host = self._facts.host.name
        return [RankMemory(rank, host, peak) for rank, peak in self._tracker.memory.peaks.copy().items()]

    def _leave_peaks(self) -> None:
        """Store the peak memory of this node's ranks, for which the leading agent asks after a failure."""
        if self._request.role and self._tracker.seen:
            peaks = self._peaks
            if any(peak.peak_bytes > _PEAK_STEP * self._left_peaks.get(peak.rank, 0) for peak in peaks):
                self._left_peaks = {peak.rank: peak.peak_bytes for peak in peaks}
                self._tracker.ends.add_peaks(self._facts.global_job, peaks)

    def start(self) -> None:
        deadline.start_thread(self._thread)

    def stop(self) -> None:
        """Also end the helpers that it has started, which would pass for the job's own processes."""
        self._verdicts.is_too_late = True
        os.write(self._wake, b"!")
        until = time.monotonic() + _STOP_SECONDS
        while self._thread.is_alive() and time.monotonic() < until:
            if commands.end_all():  # it may start another, after a moment without any
                until = time.monotonic() + _STOP_SECONDS
            self._thread.join(0.05)
        if not self._thread.is_alive():
            self._take_news()

    def add_rank(self, pid: int, rank: int) -> None:
        self._leadership.has_rank_0 |= rank == 0
        self._news.append(partial(self._tracker.add_root, pid))

    def await_status(self, pid: int) -> None:
        """That process's parent will give its status, which older kernels keep from anyone else."""
        self._news.append(partial(self._tracker.awaited.add, pid))

    def note_signal(self) -> None:
        """The job has been asked to save or to end."""
        self._last_words.note_signal()
        if self._exits:
            self._exits.note_signal()

    def _take_news(self) -> None:
        while self._news:
            self._news.popleft()()

    def picture(self) -> list[str]:
        """Where every rank is now, for a time limit. Empty for a job whose processes work alone."""
        with self._lock:
            self._take_news()
            self._view.include_scheduled_ranks()
            self._tracker.step()
            self._view.update()
            if self._view.lone_ranks:
                return []
            snapshot = self._view.snapshot([rank.launch for rank in self._tracker.ranks])
        sentences = [stack_tree.sentence(ranks) for ranks in snapshot.launches.values()]
        return [*sentences, *judging.picture(snapshot)] if sentences or snapshot.unknown_hosts else []

    def conclude(self, status: int, reaped: dict[int, int], *, was_interrupted: bool) -> tuple[int, Failure | None]:
        """Once the job has ended and the watch has stopped: the status to exit with, and the first failure."""
        with self._lock:
            self._tracker.step(reaped)
        self._conclude_start(has_succeeded=not (status or was_interrupted))
        ordered = self._verdicts.end_with
        status = self._verdicts.final_status(status)
        if status and was_interrupted and self._leadership.has_handed_over:
            # It is too late to ask other nodes.
            self._view.hang_records = self._tracker.ends.hang_records([self._facts.global_job])
        if self._facts.position is Position.DAEMON or (was_interrupted and not ordered):
            return status, None
        return self._failure.conclude(status) if status else (0, self._failure.conclude_success())

    def say_last_words(self, status: int, first: Failure | None, *, was_interrupted: bool) -> None:
        """After `conclude` or `conclude_rank`: name the culprit, and say where the job stood if it stood still."""
        if status and (self._leadership.leads or self._leadership.has_handed_over):
            end = End(first, self._tracker.failures, list(self._tracker.seen.values()), was_interrupted)
            self._last_words.conclude(
                end, self._hangs.hang_records.all() if self._leadership.leads else self._view.hang_records
            )
        elif first and not blame.has_timed_out(first) and (status or judging.has_own_cause(first)):
            self._last_words.culprit = first

    def failure_of_only_rank(self, command: int, status: int) -> Failure | None:
        """Return it if the job was one process. Its own traceback says enough, so this is only for the report."""
        seen = list(self._tracker.seen.values())
        if any(rank.size != 1 for rank in seen) or self._facts.spans_nodes or self._facts.command.is_remote:
            return None
        pids, host = {command, *(rank.pid for rank in seen)}, self._facts.host.name
        if note := next((note for note in reversed(notes.passed_up()) if note.pid in pids), None):
            return Failure("", 0, host, note.pid, note.time, notes.STATUS, note.cause, note.where)
        is_program = self._facts.position is Position.SINGLETON and status < 0
        return Failure("", 0, host, command, time.time(), status) if is_program else None

    def conclude_rank(self, end: RankEnd) -> tuple[int, Failure | None]:
        """Return the status for that rank's parent to exit with, and the first failure if it is that rank's."""
        status = end.status or 0
        self._news.append(partial(self._tracker.remove_root, end.pid, end.command or end.pid, end.status))
        was_killed_with_parent = end.command and not end.is_from_parent
        if was_killed_with_parent or not (status or end.rank == 0 or self._tracker.last_own_launch):
            return status, None
        was_interrupted, info = end.was_interrupted, self._facts.rank.info
        if status == -signal.SIGKILL and not end.is_from_parent:
            # The launcher may have sent it after another's failure. On several nodes, nothing here can tell.
            was_interrupted = info.local_size != info.size
            self._first_kill = min(self._first_kill, time.monotonic())
            time.sleep(max(0, self._first_kill + _RECORDING_SECONDS - time.monotonic()))
        with self._turn():
            self._take_news()
            self._tracker.step()
            if end.rank == 0:
                self._conclude_start(has_succeeded=not (status or was_interrupted))
            if ordered := self._verdicts.end_with:
                return ordered, None
            pid = end.command or end.pid
            return self._failure.conclude_rank(end.rank, pid, status, was_interrupted=was_interrupted)

    def end_those_who_wait(self, first: Failure) -> None:
        with self._turn():
            if culprit := self._failure.end_those_who_wait(first):
                is_known = self._last_words.culprit not in (None, first)
                self._last_words.culprit = self._last_words.culprit if is_known else culprit

    def wait_for_saving_ranks(self) -> None:
        with self._turn():
            self._failure.wait_for_saving_ranks()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Take the lock while the thread still runs. It may be waiting for other nodes."""
        with deadline.extended(_QUESTION_SECONDS):
            self._lock.acquire()
        try:
            yield
        finally:
            self._lock.release()

    def summary(self, status: int, first: Failure | None) -> str:
        """Return the sentence for a failed job, if it was said before the launcher's own last words."""
        if reason := self._verdicts.reason_for(status) or self._last_words.sentence:
            return reason
        is_told_elsewhere = (
            first and first.is_announced and not any(finding.rule == "rank-failed" for finding in self.findings)
        )
        return judging.rank_failed(first._replace(is_alive=False), ()).message if first and is_told_elsewhere else ""

    def _conclude_start(self, *, has_succeeded: bool) -> None:
        if self._leadership.leads and not (self.orders_end or self._verdicts.ended_launches):
            seen = [*self._tracker.seen.values(), *self._seen_elsewhere.values()]
            self._start.conclude(seen, has_succeeded=has_succeeded)

    @property
    def _is_over(self) -> bool:
        return self._verdicts.is_too_late or self.orders_end

    @property
    def _awaits_launch(self) -> bool:
        """--expect fails a job whose launch was not seen, so even a short one must not be missed."""
        is_checked = not self._facts.expect or self._facts.size == self._facts.expect
        return not (is_checked or self._tracker.seen or self._seen_elsewhere)

    @property
    def _known(self) -> tuple[int, ...]:
        return (
            len(self.findings),
            len(self._tracker.failures),
            self._tracker.memory.main_pid,
            len(self._view.launchers_allocations),
        )

    def _run(self) -> None:
        try:
            while not self._is_over:
                with self._lock:
                    known, pause = self._known, self._step()
                    if known != self._known:
                        self.on_news()
                before = time.monotonic()
                self._rest(before + min(pause, self._hangs.pause))
                self._hangs.paused_for(time.monotonic() - before)
        except Exception as error:
            if not self._verdicts.is_too_late:
                self._verdicts.say(preflight.own_trouble("go on watching the job", describe(error)))

    def _rest(self, until: float) -> None:
        """Wait until then, or until a rank has ended. A rank that seems to stand still is peeked at meanwhile."""
        while (left := until - time.monotonic()) > 0:
            if self._tracker.wait(min(left, self._hangs.peek_pause)):
                return
            self._hangs.peek()

    def _step(self) -> float:
        """Return how long the next step can wait."""
        began = time.thread_time()
        self._take_news()
        self._tracker.whole_node |= self._needs_whole_node()
        self._tracker.step()
        self._view.update()
        self._leave_peaks()
        pause = max(self._tracker.pause, min((time.thread_time() - began) / _BUSY_SHARE, _LONGEST_REST))
        self._stack_server.step(self._tracker.members)
        self._judge()
        if time.monotonic() - self._began > _SHORT_JOB_SECONDS:
            for module in _NEEDED_LATER:
                importlib.import_module(module)
        return min(pause, _EAGER_SECONDS) if self._awaits_launch else pause

    def _needs_whole_node(self) -> bool:
        """A rank's siblings, a detached daemon's ranks and a scheduler's tasks are not below us."""
        if self._facts.is_rank:
            return self._leadership.leads and time.monotonic() - self._began > _SHORT_JOB_SECONDS
        is_detached = self._facts.position is Position.DAEMON and os.getpid() not in self._tracker.roots
        return is_detached or (self._leadership.leads and self._view.has_remote_launcher)

    def _check_launchers(self) -> None:
        """A launcher that has started nothing for a while may never do so."""
        members = self._tracker.members.values()
        waiting = [member for member in members if member.process.name.startswith(launchers.PROCESS_NAMES)]
        waiting = [member for member in waiting if member.process.age > _LAUNCH_SECONDS and not member.process.is_fork]
        if waiting:
            self._launches.step(waiting)

    def _judge(self) -> None:
        if self._leadership.leads:
            self._start.note(self._view.remote_launchers)
            self._start.step(self._tracker.ranks)
            self._start.step_here()
        self._failure.step()
        if self._exits and not self._is_over:
            self._exits.step()
        self._check_launchers()
        if not self._leadership.leads or self._is_over:
            return
        changes = self._hangs.hang_records.changes
        verdict = self._hangs.step()
        if changes != self._hangs.hang_records.changes:
            self._hang_records = self._hangs.hang_records.all()
            if self._request.is_delegated:
                self._tracker.ends.put_hang_records(self._facts.global_job, self._hang_records)
        self._seen_elsewhere |= {rank.launch: rank for rank in self._hangs.remote_ranks}
        self._start.step(self._hangs.remote_ranks)
        if verdict:
            self._record.note("verdict", waits=bool(verdict.launches), time=time.time())
            failure = verdict.failure
            is_news = not failure or (self._tracker.claim(failure) and not failure.is_announced)
            must_say = is_news or verdict.status == TIME_LIMIT  # an earlier warning does not explain status 124
            is_only_task = self._facts.is_rank and verdict.status and self._view.lone_ranks
            launches = [self._view.own_launch] if is_only_task else verdict.launches
            self._verdicts.act(verdict.finding if must_say else None, verdict.status, launches)
        elif self._hangs.has_resumed():
            self._record.note("verdict", waits=False, time=time.time())
