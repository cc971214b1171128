"""Acting on what the watch has found: which agent speaks for the job, saying it, and ending a launch.

Each agent follows its own ranks. One also leads: it looks for silence, asks the other nodes, and gives the verdicts.

Only the launch that cannot go on is ended. A script around it sees its launcher fail, and decides what comes next.
"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Sequence

from mpilaunch.checks import preflight
from mpilaunch.clean.remove import Remover
from mpilaunch.errors import REFUSED, TIME_LIMIT
from mpilaunch.model.enums import Position, Severity
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, weigh
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Profile, Request
from mpilaunch.model.watch import Failure, RankView
from mpilaunch.output import messages
from mpilaunch.processes import roles
from mpilaunch.system import linux, processes
from mpilaunch.watch.tracker import Tracker
from mpilaunch.watch.view import ClusterView

_KEYS_THAT_END = {"deadlock": "watch.deadlock", "rank-stuck": "watch.stuck", "rank-failed": "watch.rank_failure"}
# A launcher whose ranks we have ended exits with one of these, and a script may pass it on.
_ENDING_SIGNALS = (signal.SIGTERM, signal.SIGKILL)
_AFTER_ENDING = {1, 255, *(status for number in _ENDING_SIGNALS for status in (number, -number, SIGNAL_BASE + number))}
_PASSING_ON_SECONDS = 30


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
        return self.is_one_of_several and bool(seen) and not any(rank.rank == 0 for rank in seen)

    @property
    def leads(self) -> bool:
        if self._facts.is_rank:
            return self.is_own_rank and self.has_rank_0
        return self._facts.position is not Position.DAEMON and not self.has_handed_over and not self.follows


def _is_skipped(profile: Profile, rule: str) -> bool:
    return profile.table("rules").get(rule) == "off"


def mode_of(profile: Profile, rule: str) -> str:
    """warn, end or off. A rule that is skipped must not end the job."""
    return "off" if _is_skipped(profile, rule) else str(profile[_KEYS_THAT_END[rule]])


def _is_command(lone: Sequence[RankView]) -> bool:
    """Return whether they are the command itself. An orphan is our child too, but has a script beside it."""
    process = processes.read(lone[0].pid)
    return len(lone) == 1 and process is not None and process.ppid == os.getpid()


class Verdicts:
    def __init__(self, request: Request, facts: Facts, plan: Plan, view: ClusterView, leadership: Leadership) -> None:
        self._request, self._facts, self._plan, self._view, self._leadership = request, facts, plan, view, leadership
        self.findings: list[Finding] = []
        self.end_with: int | None = None  # an order to the parent: end the job, and exit with this status
        self._reason = ""  # for which the last launch was ended
        self.is_too_late = False  # the job has ended by itself
        self.ended_launches: set[str] = set()  # inside a command that has gone on
        self._last_message = ""
        self._demanded_status: int | None = None
        self._last_ended = (0, 0.0)  # that launch's status, and when

    @property
    def has_ended_launch(self) -> bool:
        """Whether one has just been ended, or the whole job."""
        _, when = self._last_ended
        is_recent = bool(self.ended_launches) and time.monotonic() < when + _PASSING_ON_SECONDS
        return self.end_with is not None or is_recent or self._view.ordered_status is not None

    def act(
        self, found: Finding | None, status: int | None, launches: Sequence[str], *, before_job: bool = False
    ) -> None:
        """With a status, end those launches. The reason for that is said even if its rule is skipped."""
        if self.is_too_late:
            return
        if found:
            if status is None and _is_skipped(self._request.profile, found.rule):
                return
            told = self._with_way_to_end(found) if launches else found
            told = found._replace(severity=Severity.ERROR) if status else told
            self.say(told, before_job=before_job)
            self._last_message = told.message
        if status is None:
            return
        self._reason = self._last_message
        grace = self._request.profile["cleanup.grace"]
        if self._facts.position in (Position.RANK, Position.DAEMON):
            self._view.end(launches, status, grace)
            return
        is_whole_job, lone = bool(found and found.rule == "stalled"), self._view.lone_ranks
        if lone and (is_whole_job or _is_command(lone)):
            self.end_with = status
            return
        if not self._view.is_only_launch():
            self._end_inside(launches, status, grace, is_whole_job=is_whole_job)
            return
        self.end_with = status
        if self._leadership.is_one_of_several:
            self._view.end_elsewhere(launches, status, grace)

    def end_ranks_first(self, found: Finding | None, status: int, launch: str) -> None:
        """For a command that is the launcher. Hydra fails to pass a TERM on once a proxy has left, and kills all."""
        if self.is_too_late:
            return
        if found:
            self.say(found._replace(severity=Severity.ERROR))
            self._reason = found.message
        self._view.end_ranks_together([launch], status, self._request.profile["cleanup.grace"])
        self.end_with = status

    def _end_inside(self, launches: Sequence[str], status: int, grace: float, *, is_whole_job: bool) -> None:
        self.ended_launches.update(launches)
        self._last_ended = (status, time.monotonic())
        # --expect, --strict and --stall-timeout promise their status, whatever the script makes of the failure.
        if status == REFUSED or (status == TIME_LIMIT and self._request.stall_timeout):
            self._demanded_status = status
        idle = self._view.started_launchers if is_whole_job else []
        lone = [rank.pid for rank in self._view.lone_ranks if rank.launch in launches and not rank.launcher]
        programs = filter(None, map(processes.read, processes.descendants(*lone)))
        Remover().end(
            [(process, "it is stuck") for process in programs if roles.is_program(process)], os.geteuid(), grace
        )
        self._view.end(launches, status, grace)
        # A launch whose ranks lack the job's id has stalled with the others, and only its launcher can end it.
        left = processes.wait_gone(idle, grace) if len(idle) > len(launches) else []
        Remover().end([(launcher, "its job has stalled") for launcher in left], os.geteuid(), grace)

    def final_status(self, status: int) -> int:
        """Return the status to exit with, for a command that has ended with that one."""
        ordered, when = self._last_ended
        is_passed_on = ordered and status in _AFTER_ENDING and time.monotonic() < when + _PASSING_ON_SECONDS
        return self.end_with or self._demanded_status or (ordered if is_passed_on else status)

    def reason_for(self, final_status: int) -> str:
        """Return why a launch was ended, if that is why the job has this status. A script may have gone on."""
        return self._reason if final_status in (self.end_with, self._demanded_status, self._last_ended[0]) else ""

    def has_ended_another_since(self, failure: Failure) -> bool:
        ended = time.time() - (time.monotonic() - self._last_ended[1])
        return bool(self.ended_launches) and failure.launch not in self.ended_launches and failure.time < ended

    def _with_way_to_end(self, found: Finding) -> Finding:
        key = _KEYS_THAT_END.get(found.rule)
        if not key or self._request.profile[key] == "end":
            return found
        way = f"--set {key}=end, such a job is ended"
        return found._replace(fix=f"{found.fix}. With {way}" if found.fix else f"with {way}")

    def say(self, found: Finding, *, before_job: bool = False) -> None:
        """A finding that may also have been made before the job is printed only once."""
        levels = {} if found.severity is Severity.ERROR else self._request.profile.table("rules")
        weighed = weigh(preflight.located([found], self._facts), levels)
        is_further = any(said.rule == found.rule != "rank-failed" for said in self.findings) and not before_job
        self.findings += weighed
        if self.ended_launches or is_further:  # a script's next launch may fail in the same way, or a job hang again
            messages.plainly(weighed, self._request.verbosity)
            return
        is_detached = self._facts.position is Position.DAEMON and linux.read_link("/proc/self/fd/2") == os.devnull
        with messages.on_stderr_of(self._view.pids if is_detached else ()):
            messages.findings(
                weighed, self._facts, self._plan.state_dir, self._request.verbosity, afterwards=not before_job
            )
