"""mpilaunch as the job's parent.

Every signal is blocked and taken one at a time in one loop, so no call is ever interrupted and no
work happens in a handler.
"""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from mpilaunch.supervise import forks
from mpilaunch.supervise.group_signals import GroupSignalDetector
from mpilaunch.system import linux, processes, stops

_REMEMBERED = 4096
INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Supervisor:
    def __init__(
        self,
        command: Sequence[str],
        exec_job: Callable[[], int],
        delay_term: Callable[[int], float] | None = None,
        *,
        apart: bool = False,
    ) -> None:
        """Fork the job, which waits for `release`: without the detector, it would get group signals twice.

        `delay_term` is given the job's pid before a TERM is passed on, and returns how long that has to wait.
        With `apart`, the job may kill its own process group, so we must be in another to report its status.
        """
        self.status: int | None = None
        self.reaped: dict[int, int] = {}  # the wait statuses of our latest children, by pid
        self.began = time.monotonic()
        self.was_interrupted = False  # someone has asked the job to end
        self._delay_term, self._term_due = delay_term, math.inf
        gate, self._gate = os.pipe()
        parent = os.getpid()

        def child() -> int:
            linux.die_with(parent)
            os.close(self._gate)
            return exec_job() if os.read(gate, 1) else 1

        self.pid = forks.fork(child)
        os.close(gate)
        try:
            self.detector = GroupSignalDetector(command)
        except OSError:
            os.close(self._gate)
            os.waitpid(self.pid, 0)
            raise
        self._group = os.getpgrp()  # the one that our caller knows
        self._has_left = self._has_moved_job = False
        if apart:
            self._separate()

    def _separate(self) -> None:
        """It is least felt if we are the one who leaves, but a session's leader cannot."""
        with suppress(OSError):
            if os.getsid(0) != os.getpid():
                os.setpgid(self.detector.pid, self.detector.pid)
                os.setpgid(0, self.detector.pid)
                self._has_left = True
            elif (us := processes.read(os.getpid())) and not us.terminal:  # else the job would lose its terminal
                os.setpgid(self.pid, self.pid)
                self._has_moved_job = True

    def release(self) -> None:
        with suppress(BrokenPipeError):
            os.write(self._gate, b"!")
        os.close(self._gate)

    def wait(self, seconds: float) -> int | None:
        """The job's wait status, or None if it is still running after that time."""
        deadline = time.monotonic() + seconds
        while self.reap(mirror=True) is None and (left := deadline - time.monotonic()) > 0:
            if time.monotonic() >= self._term_due:
                self._term_due, self._delay_term = math.inf, None
                os.kill(self.pid, signal.SIGTERM)
            if received := linux.next_signal(max(0, min(left, self._term_due - time.monotonic()))):
                self._pass_on(*received)
        return self.status

    def reap(self, *, mirror: bool = False) -> int | None:
        with suppress(ChildProcessError):
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                pid, status = found
                if not os.WIFSTOPPED(status):
                    self.reaped[pid] = status
                    if len(self.reaped) > _REMEMBERED:
                        del self.reaped[next(iter(self.reaped))]
                    self.status = status if pid == self.pid and self.status is None else self.status
                elif mirror and pid == self.pid and os.WSTOPSIG(status) in stops.OF_TERMINAL:
                    self._stop_too(os.WSTOPSIG(status))
        return self.status

    def _stop_too(self, number: int) -> None:
        """A shell takes the terminal back only when its own child stops."""
        if signal.SIGCONT in signal.sigpending():
            return
        if signal.sigtimedwait([number], 0):
            self.detector.saw(number, 0, wait=False)
        self._join(self._group)  # the shell will continue that group
        os.kill(os.getpid(), number)
        # A CONT from now on cancels the pending stop; one that came earlier shows in the job's state.
        with stops.allowed(self._is_stopped) as is_due:
            if is_due:
                previous = signal.signal(number, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
                signal.pthread_sigmask(signal.SIG_BLOCK, [number])
                signal.signal(number, previous)
        self._join(self.detector.pid)
        if self._has_left and (job := processes.read(self.pid)) and job.state != "T":
            signal.sigtimedwait([signal.SIGCONT], 0)  # it went to the group, so the job has had it

    def _is_stopped(self) -> bool:
        job = processes.read(self.pid)
        return job is not None and job.state == "T"

    def _join(self, group: int) -> None:
        if self._has_left:
            with suppress(OSError):
                os.setpgid(0, group)

    def _pass_on(self, number: int, code: int, sender: int) -> None:
        if sender == os.getpid() or (number == signal.SIGCHLD and code > 0):
            return
        self.was_interrupted |= number in INTERRUPTS
        to_group = self.detector.saw(number, sender)
        if to_group and number < signal.SIGRTMIN:
            # `timeout` signals the pid and then the group. Bare, the job would see one signal.
            twin = signal.sigtimedwait([number], 0)
            if twin and not self.detector.saw(number, twin.si_pid, wait=False) and twin.si_pid != sender:
                to_group = False
        with suppress(OSError):
            if sender == self.pid and not to_group:
                if os.getppid():
                    os.kill(os.getppid(), number)  # the job means its caller
            elif not to_group:
                self._send(number)
            elif self._has_moved_job and sender != self.pid:
                os.killpg(self.pid, number)
            elif os.getpgid(self.pid) != self._group and sender != self.pid:
                self._send(number)

    def _send(self, number: int) -> None:
        if number == signal.SIGTERM and self._delay_term and (delay := self._delay_term(self.pid)):
            self._term_due = min(self._term_due, time.monotonic() + delay)
        else:
            os.kill(self.pid, number)
