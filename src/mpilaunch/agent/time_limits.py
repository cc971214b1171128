"""`--timeout`, and `--stall-timeout` for a job without ranks to watch."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from mpilaunch import units
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding, weigh
from mpilaunch.model.request import Request
from mpilaunch.output import messages
from mpilaunch.system.processes import Process

if TYPE_CHECKING:
    from mpilaunch.watch.thread import Watch


class TimeLimits:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._until = time.monotonic() + (request.timeout or math.inf)
        self._stall = None
        if request.stall_timeout:
            from mpilaunch.watch.stall import Stall  # other jobs do not pay for this import

            self._stall = Stall(request.stall_timeout, request.profile["watch.silence"])

    @property
    def pause(self) -> float:
        """How long the next call of `reached` can wait."""
        return min(self._until - time.monotonic(), self._stall.pause if self._stall else math.inf)

    def lift(self) -> None:
        self._until, self._stall = math.inf, None

    def reached(self, watch: Watch | None, find_members: Callable[[], list[Process]]) -> Finding | None:
        """Return the limit for which the job is to be ended, if there is one."""
        request, stall = self._request, self._stall
        if time.monotonic() >= self._until:
            message = f"the time limit of {units.format_duration(request.timeout or 0)} is over; ending the job"
            return finding("time-limit", Severity.ERROR, message)
        if stall and stall.is_due and not (watch and watch.judges_stalls) and (found := stall.look(find_members())):
            if found.severity is Severity.ERROR:
                return found
            messages.plainly(weigh([found], request.profile.table("rules")), request.verbosity)
        return None
