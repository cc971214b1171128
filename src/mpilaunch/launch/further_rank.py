"""A rank that gets its plan from the first rank of its node. supervise/keeper.py is the other side.

A node may have hundreds of ranks, so this loads only what it takes to be a command's parent. The rest of mpilaunch is
loaded if the rank fails, leaves processes behind, or loses its keeper.
"""

from __future__ import annotations

import gc
import os
import select
import signal
from contextlib import suppress
from typing import Any

from mpilaunch.diagnose.resources import ResourceMonitor
from mpilaunch.supervise import forks, inheritance, seat
from mpilaunch.supervise.inheritance import Signals
from mpilaunch.supervise.seat import Channel
from mpilaunch.supervise.signal_loop import Supervisor
from mpilaunch.system import deadline, linux, processes

_ANSWER_SECONDS = 3
_CLEANING_SECONDS = 60
_LOADING_SECONDS = 10
_LONGEST_PAUSE = 1


def run(channel: Channel, orders: dict[str, Any]) -> int:
    """The exit status, or minus the signal to die of."""
    forks.fill_standard_descriptors()
    signals = inheritance.take_signals()
    if not orders["has_parent"]:
        return _exec_job(orders, signals)
    signal.pthread_sigmask(signal.SIG_BLOCK, linux.ALL_SIGNALS)
    try:
        parent = _Parent(channel, orders, signals)
    except Exception:  # such as a limit on processes; the keeper still cleans up
        return _exec_job(orders, signals)
    return parent.stay()


def _exec_job(orders: dict[str, Any], signals: Signals) -> int:
    """Return only if the command cannot be run."""
    inheritance.set_soft_limits(orders["limits"])
    inheritance.restore_signals(signals)
    with suppress(OSError):
        os.execve(orders["path"], orders["argv"], orders["environ"])
    # It may be a script without a #! line. If not, the user is told why.
    from mpilaunch.supervise import execute

    return execute.exec_or_explain(orders["argv"], orders["environ"], signals)


class _Parent:
    def __init__(self, channel: Channel, orders: dict[str, Any], signals: Signals) -> None:
        self._channel, self._launch = channel, orders["launch"]
        self._install = _install()
        self._monitor = ResourceMonitor(orders["directories"])
        linux.adopt_orphans()
        self._job = Supervisor(orders["argv"], lambda: _exec_job(orders, signals))

    def stay(self) -> int:
        job = self._job
        started = processes.read(job.pid)
        self._channel.send((seat.STARTED, (job.pid, started.start if started else 0)))
        job.release()
        if self._wait_until_needed() and (status := self._go_on_in_full()) is not None:
            return status
        while job.wait(self._monitor.look()) is None:
            pass
        assert job.status is not None
        job.detector.dismiss()
        if job.status or forks.has_children():
            self._ask(seat.ENDED, _ANSWER_SECONDS)
            if (status := self._go_on_in_full()) is not None:
                return status
        if last_words := self._ask(seat.DONE, _CLEANING_SECONDS):
            with suppress(OSError):
                os.write(2, last_words)
        return os.waitstatus_to_exitcode(job.status)

    def _wait_until_needed(self) -> bool:
        """True if the keeper has called or gone, and false if the command has ended before that."""
        news = select.poll()
        news.register(self._channel.fd, select.POLLIN)
        while self._job.wait(min(self._monitor.look(), _LONGEST_PAUSE)) is None:
            if news.poll(0):
                return True
        return False

    def _ask(self, word: str, seconds: float) -> Any:
        self._channel.send((word, self._job.status))
        while (answer := self._channel.receive(seconds)) == seat.WAKE:
            pass
        return answer

    def _go_on_in_full(self) -> int | None:
        """None if the rest of mpilaunch cannot be loaded. It is tried only once."""

        def load() -> Any:
            if not self._launch or _install() != self._install:
                return None
            gc.enable()
            from mpilaunch.launch import sequence

            return sequence.rejoin(self._launch)

        try:
            go_on = deadline.within(_LOADING_SECONDS, load)
        except Exception:
            go_on = None
        self._launch = b""
        if not go_on:
            return None
        self._ask(seat.JOINED, _ANSWER_SECONDS)
        return int(go_on(self._job, self._monitor))


def _install() -> tuple[int, int]:
    """A week later mpilaunch may have been upgraded, and its files would not fit the code that is running."""
    found = os.stat(__file__)
    return found.st_ino, found.st_mtime_ns
