"""`--timeout`. The watch sees to `--stall-timeout`."""

from __future__ import annotations

import math
import time

from mpilaunch import units
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding


class TimeLimit:
    def __init__(self, seconds: float | None) -> None:
        self._seconds = seconds or math.inf
        self._until = time.monotonic() + self._seconds

    @property
    def pause(self) -> float:
        """How long the next call of `reached` can wait."""
        return self._until - time.monotonic()

    def lift(self) -> None:
        self._until = math.inf

    def reached(self) -> Finding | None:
        if self.pause > 0:
            return None
        message = f"the time limit of {units.format_duration(self._seconds)} is over; ending the job"
        return finding("time-limit", Severity.ERROR, message)
