"""Being a command's parent, so that it gets each signal once.

Every signal is blocked and taken one at a time in one loop, so no call is ever interrupted and no work happens in a
handler.

The command stays in our process group, since a group of its own would break pipelines, Ctrl-Z in scripts and
group-wide STOP and KILL. So it gets a group signal directly, and must not get it again from us. siginfo does not say
how a signal was addressed. The witness does: it is an idle member of the group with every signal blocked, and a signal
that it has too went to the group.

The witness also shows the command's words as its own. So `pkill -f train.py`, which signals the job and mpilaunch one
by one, signals the witness too, while `pkill mpilaunch` does not.
"""

from __future__ import annotations

import os
import select
import time

from mpilaunch.front import own_process

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable, Sequence
else:
    import _signal as signal

INTERRUPTS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
_REMEMBERED = 4096
_LAG_SECONDS = 0.02  # Slurm signals a job's processes one by one, so the witness may get its copy just after ours
_ANSWER_SECONDS = 0.5
_EXITING = 0x4  # among the kernel's flags for a process


class Parent:
    def __init__(self, command: Sequence[str], exec_job: Callable[[], int]) -> None:
        """Fork the command, which waits for `release`. Signals must be blocked."""
        self.status: int | None = None
        self.reaped: dict[int, int] = {}  # the wait statuses of our latest children, by pid
        self.began = time.monotonic()
        self.was_interrupted = False  # someone has asked the job to end
        self.was_cut_short = False  # and not with a signal that it was started to ignore, as by nohup
        self.missed_interrupt = 0  # one that came for the command, which ended before we could pass it on
        self._last_notice = -float("inf")  # when it was last told to save its work
        self.group = os.getpgrp()  # the one that our caller knows
        gate, self._gate = os.pipe()
        parent = os.getpid()

        def child() -> int:
            own_process.die_with(parent)
            os.close(self._gate)
            return exec_job() if os.read(gate, 1) else 1

        own_process.adopt_orphans()
        self.pid = own_process.fork(child)
        os.close(gate)
        try:
            self.witness = Witness(command)
        except OSError:
            os.close(self._gate)
            os.waitpid(self.pid, 0)
            raise

    def release(self) -> None:
        try:
            os.write(self._gate, b"!")
        except BrokenPipeError:
            pass
        os.close(self._gate)

    def wait(self, seconds: float) -> int | None:
        """Return the command's wait status, or None if it is still running after that time."""
        until = time.monotonic() + seconds
        while self.reap() is None and (left := until - time.monotonic()) > 0:
            self.take_signal(left)
        return self.status

    def take_signal(self, seconds: float) -> None:
        # Being stopped ends the wait without a signal, and one that has come since must go before any reaping.
        received = own_process.next_signal(seconds) or own_process.next_signal(0)
        if not received:
            return
        number, code, sender = received
        if sender == os.getpid() or (number == signal.SIGCHLD and code > 0):
            return
        self.was_interrupted |= number in INTERRUPTS
        self.was_cut_short |= number in INTERRUPTS and signal.getsignal(number) != signal.SIG_IGN
        if number in _NOTICES:
            self._last_notice = time.monotonic()
        try:
            self.pass_on(number, sender, went_to_group=self._went_to_group(number, sender))
        except OSError:  # the command is a setuid program
            return

    def had_notice(self, seconds: float) -> bool:
        """Return whether it was told to save its work within that time. It may have died before we took our copy."""
        is_pending = not set(signal.sigpending()).isdisjoint(_NOTICES)
        return is_pending or time.monotonic() < self._last_notice + seconds

    def _went_to_group(self, number: int, sender: int) -> bool:
        if not self.witness.saw(number, sender):
            return False
        # `timeout` signals the pid and then the group. Bare, the job would see one signal.
        twin = signal.sigtimedwait([number], 0) if number < signal.SIGRTMIN else None
        return not twin or self.witness.saw(number, twin.si_pid, wait=False) or twin.si_pid == sender

    def pass_on(self, number: int, sender: int, *, went_to_group: bool) -> None:
        if sender == self.pid:
            if not went_to_group and os.getppid():
                os.kill(os.getppid(), number)  # the job means its caller
        elif not went_to_group or os.getpgid(self.pid) != self.group:
            self.send(number)

    def send(self, number: int) -> None:
        if number in INTERRUPTS and signal.getsignal(number) != signal.SIG_IGN and _is_exiting(self.pid):
            self.missed_interrupt = number
        os.kill(self.pid, number)

    def reap(self) -> int | None:
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED)
            except ChildProcessError:
                return self.status
            if not pid:
                return self.status
            if os.WIFSTOPPED(status):
                self.note_stop(pid, os.WSTOPSIG(status))
                continue
            self.reaped[pid] = status
            if len(self.reaped) > _REMEMBERED:
                del self.reaped[next(iter(self.reaped))]
            if pid == self.pid and self.status is None:
                self.status = status

    def note_stop(self, pid: int, number: int) -> None:
        """A child has been stopped by that signal. No launcher cares, but a shell does."""


def _is_exiting(child: int) -> bool:
    """From its call of exit on it takes no signal, though freeing its memory may take long."""
    try:
        with open(f"/proc/{child}/stat", "rb") as stat:
            return bool(int(stat.read().rpartition(b") ")[2].split()[6]) & _EXITING)
    except OSError:
        return False


class Witness:
    def __init__(self, command: Sequence[str]) -> None:
        questions, self._ask = os.pipe()
        self._answers, reply = os.pipe()
        parent = os.getpid()
        self.pid = own_process.fork(lambda: _answer(parent, questions, reply, command))
        os.close(questions)
        os.close(reply)
        self._is_dismissed = False

    def saw(self, number: int, sender: int, *, wait: bool = True) -> bool:
        """If the witness has died the answer is no: twice is better than never."""
        try:
            os.write(self._ask, bytes([number, wait]))
            answer = select.poll()
            answer.register(self._answers, select.POLLIN)
            while not answer.poll(_ANSWER_SECONDS * 1000):
                os.kill(self.pid, signal.SIGCONT)  # the group was stopped, and only we were continued
            return os.read(self._answers, 32) == b"%d" % sender
        except OSError:
            return False

    def dismiss(self) -> None:
        if self._is_dismissed:
            return
        self._is_dismissed = True
        os.close(self._ask)
        os.close(self._answers)
        try:
            # Only while it is our unreaped child is the pid still the witness's.
            if os.waitpid(self.pid, os.WNOHANG)[0] == 0:
                os.kill(self.pid, signal.SIGKILL)
                os.waitpid(self.pid, 0)
        except ChildProcessError:
            return


def _answer(parent: int, questions: int, reply: int, command: Sequence[str]) -> None:
    own_process.die_with(parent)
    own_process.become_helper(own_process.WITNESS_NAME, (questions, reply), command)
    while question := os.read(questions, 2):
        number, wait = question
        # Real-time signals queue up, and waiting for each would hold back a long burst.
        seen = signal.sigtimedwait([number], _LAG_SECONDS if wait and number < signal.SIGRTMIN else 0)
        os.write(reply, b"%d" % seen.si_pid if seen else b"no")
