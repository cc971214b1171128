"""`--stall-timeout`: telling that a job has done nothing for a while."""

from __future__ import annotations

import os
import time

from mpilaunch.integrations import launchers, prefixes, schedulers
from mpilaunch.system import linux
from mpilaunch.system.processes import Process

_IDLE_SHARE = 0.02  # of one core
_TICKS = os.sysconf("SC_CLK_TCK")
# While one of these runs, the work may be going on where we cannot see it.
_STAND_INS = (
    *(command.split()[0] for launcher in launchers.ALL if launcher.is_remote for command in launcher.commands),
    *schedulers.SUBMIT_COMMANDS,
    *prefixes.REMOTE_SHELLS,
    *prefixes.CONTAINER_CLIENTS,
)


class Stall:
    """Any doubt counts as work: a process that comes, goes or is stopped, or a pause of our own."""

    def __init__(self, seconds: float) -> None:
        self.seconds, self.pause = seconds, min(max(seconds / 8, 0.1), 15)
        self._state: object = None
        self._cpu = 0
        self._since = self._looked = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._looked + self.pause

    def is_over(self, members: list[Process]) -> bool:
        now = time.monotonic()
        state = {(each.pid, each.start): linux.read(f"/proc/{each.pid}/io") for each in members}
        cpu = sum(each.cpu for each in members)
        unclear = now - self._looked > 2 * self.pause + 1 or any(
            p.state in "Tt" or p.name in _STAND_INS for p in members
        )
        if unclear or state != self._state or cpu - self._cpu > max(2, _IDLE_SHARE * self.seconds * _TICKS):
            self._state, self._cpu, self._since = state, cpu, now
        self._looked = now
        return now - self._since >= self.seconds
