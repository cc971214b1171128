"""Giving up on work that does not return.

`mounts.answers` keeps mpilaunch off file systems that are known to hang. This is for all that cannot be
foreseen. A signal cannot end a call that waits for a dead server, so the work runs in a thread, which the
caller leaves behind.
"""

from __future__ import annotations

import errno
import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from mpilaunch.front import own_process

Result = TypeVar("Result")
_TICK = 0.25


class _Abandoned(BaseException):
    """Ends work that has woken up after its caller gave up. It is no Exception, so that nothing swallows it."""


class _Worker(threading.Thread):
    def __init__(self, work: Callable[[], object], seconds: float) -> None:
        super().__init__(daemon=True)
        self._work = work
        self.seconds = self.seconds_left = seconds
        self.is_abandoned = False
        self.result: list[object] = []
        self.error: BaseException | None = None

    def run(self) -> None:
        try:
            self.result.append(self._work())
        except BaseException as error:
            self.error = error


def start_thread(thread: threading.Thread) -> bool:
    """Start it so that it takes no signal that is meant for the caller. Return False if a limit forbids a thread."""
    mask = own_process.block_signals()
    try:
        thread.start()
    except RuntimeError:
        return False
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return True


def within(seconds: float, work: Callable[[], Result]) -> Result:
    """The work's result, or its exception. Raises TimeoutError if it takes that long without a sign of life."""
    worker = _Worker(work, seconds)
    umask = os.umask(0o077)
    os.umask(umask)
    if not start_thread(worker):
        return work()
    # Ticks are counted in place of reading a clock, so that time spent stopped by Ctrl-Z does not count.
    while worker.is_alive():
        if worker.seconds_left <= 0:
            worker.is_abandoned = True
            os.umask(umask)  # the work may be stuck in a mkdir, with a umask that the job must not inherit
            raise TimeoutError(errno.ETIMEDOUT, f"the step made no progress for {seconds:g}s")
        worker.join(_TICK)
        worker.seconds_left -= _TICK
    if worker.error:
        raise worker.error
    return worker.result[0]  # type: ignore[return-value]


@contextmanager
def extended(seconds: float) -> Iterator[None]:
    """Around a wait that has a bound of its own, so that it does not count against the deadline."""
    worker = threading.current_thread()
    if isinstance(worker, _Worker):
        renew()
        worker.seconds_left += seconds
    try:
        yield
    finally:
        if isinstance(worker, _Worker):
            worker.seconds_left = worker.seconds


def renew() -> None:
    """Long work calls this as it goes, so that only a single step of it can run out of time."""
    worker = threading.current_thread()
    if isinstance(worker, _Worker):
        if worker.is_abandoned:
            raise _Abandoned
        worker.seconds_left = worker.seconds
