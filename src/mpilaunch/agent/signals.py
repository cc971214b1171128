"""The parent of a whole job. Unlike a rank's, it may be a shell's job, or stand in front of an mpirun."""

from __future__ import annotations

import math
import os
import signal
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from mpilaunch.clean import remove
from mpilaunch.front.parent import INTERRUPTS, Parent
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import ProcessRole
from mpilaunch.processes import roles
from mpilaunch.processes.roles import Member
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.system import processes, stops


class Supervisor(Parent):
    def __init__(self, command: Sequence[str], exec_job: Callable[[], int], term_wait: float, *, apart: bool) -> None:
        """With `apart`, the job may kill its own process group, so we must be in another to report its status."""
        super().__init__(command, exec_job)
        self._term_wait, self._term_due = term_wait, math.inf
        self._has_left = self._has_moved_job = False
        self.mirrors_stops = True
        self.on_warning: Callable[[], None] | None = None  # for a signal on which a job may save
        if apart:
            self._separate()

    def _separate(self) -> None:
        """It is least felt if we are the one who leaves, but a session's leader cannot."""
        with suppress(OSError):
            if os.getsid(0) != os.getpid():
                os.setpgid(self.witness.pid, self.witness.pid)
                os.setpgid(0, self.witness.pid)
                self._has_left = True
            elif (us := processes.read(os.getpid())) and not us.terminal:  # else the job would lose its terminal
                os.setpgid(self.pid, self.pid)
                self._has_moved_job = True

    def take_signal(self, seconds: float) -> None:
        if time.monotonic() >= self._term_due:
            self._term_due, self._term_wait = math.inf, 0
            os.kill(self.pid, signal.SIGTERM)
        super().take_signal(max(0, min(seconds, self._term_due - time.monotonic())))

    def pass_on(self, number: int, sender: int, *, went_to_group: bool) -> None:
        if self.on_warning and number in (*INTERRUPTS, signal.SIGUSR1, signal.SIGUSR2):
            self.on_warning()
        if went_to_group and self._has_moved_job and sender != self.pid:
            os.killpg(self.pid, number)
        else:
            super().pass_on(number, sender, went_to_group=went_to_group)

    def send(self, number: int) -> None:
        """Open MPI kills its ranks within seconds of a TERM, and version 5 has no setting for that.

        So with `mpi.term_wait` the ranks get the TERM from us, and their mpirun or daemon only when the wait is over.
        """
        if number == signal.SIGTERM and self._term_wait and _warn_ranks(self.pid):
            self._term_due = min(self._term_due, time.monotonic() + self._term_wait)
        else:
            super().send(number)

    def note_stop(self, pid: int, number: int) -> None:
        """A shell takes the terminal back only when its own child stops."""
        is_ours = self.mirrors_stops and pid == self.pid and number in stops.OF_TERMINAL
        if not is_ours or signal.SIGCONT in signal.sigpending():
            return
        if signal.sigtimedwait([number], 0):
            self.witness.saw(number, 0, wait=False)
        self._join(self.group)  # the shell will continue that group
        os.kill(os.getpid(), number)
        # A CONT from now on cancels the pending stop; one that came earlier shows in the job's state.
        with stops.allowed(self._is_stopped) as is_due:
            if is_due:
                previous = signal.signal(number, signal.SIG_DFL)
                signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
                signal.pthread_sigmask(signal.SIG_BLOCK, [number])
                signal.signal(number, previous)
        if self._has_left and (job := processes.read(self.pid)) and job.state != "T":
            signal.sigtimedwait([signal.SIGCONT], 0)  # it went to the group, so the job has had it
        self._join(self.witness.pid)  # only now, or the job's next stop would make that CONT look like ours alone

    def _is_stopped(self) -> bool:
        job = processes.read(self.pid)
        return job is not None and job.state == "T"

    def _join(self, group: int) -> None:
        if self._has_left:
            with suppress(OSError):
                os.setpgid(0, group)


def _warn_ranks(command: int) -> bool:
    """Send TERM to the ranks that the command would give no time, and return whether there were any."""
    snapshot = ProcessSnapshot()
    queue = [snapshot.processes[command]] if command in snapshot.processes else []
    ranks = []
    for process in queue:
        if roles.may_start_ranks(process):  # prted runs below a second prted
            queue += snapshot.children(process.pid)
        elif process.pid != command and _needs_warning(snapshot.member(process)):
            ranks.append(process)
    for rank in ranks:
        remove.send_to_group(rank, signal.SIGTERM)
    return bool(ranks)


def _needs_warning(member: Member) -> bool:
    return roles.role(member) is ProcessRole.RANK and launchers.get(member.rank.launcher).kills_ranks_on_term
