"""`--stall-timeout`: telling that a job has done nothing for a while."""

from __future__ import annotations

import math
import os
import time

from mpilaunch import units
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.system import linux
from mpilaunch.system.processes import Process
from mpilaunch.watch import judging, progress

_IDLE_SHARE = 0.02  # of one core
_TICKS = os.sysconf("SC_CLK_TCK")


class Stall:
    """Any doubt counts as work: a process that comes, goes or is stopped, or a pause of our own."""

    def __init__(self, seconds: float, silence: float) -> None:
        """After that silence, the user is told once of doubt that keeps the job from being ended."""
        self._doubt_seconds = max(seconds, silence) if silence else math.inf
        self.seconds, self.pause = seconds, min(max(seconds / 8, 0.1), 15)
        self._state: object = None
        self._cpu = 0
        self._since = self._looked = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._looked + self.pause

    def look(self, members: list[Process]) -> Finding | None:
        """Return an error if the job is to be ended, or a warning."""
        idle = self._idle_seconds(members)
        if idle < self.seconds:
            return None
        doubts = [
            sentence
            for process in members
            if (sentence := progress.work_elsewhere(process, sees_ranks=False) or progress.work_on_gpu(process))
        ]
        if not doubts:
            message = f"the job has done nothing for {units.format_duration(self.seconds)}; ending it"
            return finding("stalled", Severity.ERROR, message)
        if idle < self._doubt_seconds:
            return None
        self._doubt_seconds = math.inf
        return judging.unseen_stall(idle, doubts)

    def _idle_seconds(self, members: list[Process]) -> float:
        now = time.monotonic()
        state = {(process.pid, process.start): linux.read(f"/proc/{process.pid}/io") for process in members}
        cpu = sum(member.cpu for member in members)
        unclear = now - self._looked > 2 * self.pause + 1 or any(process.state in "Tt" for process in members)
        if unclear or state != self._state or cpu - self._cpu > max(2, _IDLE_SHARE * self.seconds * _TICKS):
            self._state, self._cpu, self._since = state, cpu, now
        self._looked = now
        return now - self._since
