"""Seeing to the end of a launch that is not our child, and may not have been able to say that it has ended."""

from __future__ import annotations

import os
import select
import signal
import time
from contextlib import suppress

from mpilaunch.clean import remove
from mpilaunch.state.record import Launch, Record, Unreadable
from mpilaunch.system import linux, processes

_POLL_SECONDS = 0.25  # only where there is no pidfd
_SIGNAL_BASE = 128


def wait(pid: int, start: int, pidfd: int | None) -> int | None:
    """Return the process's wait status if the kernel still has it."""
    if pidfd is not None and processes.is_alive(pid, start):
        ended = select.poll()
        ended.register(pidfd, select.POLLIN)
        ended.poll()
    pause = 0.005
    while (found := processes.read(pid)) and found.start == start:
        if not found.alive:
            return found.status
        time.sleep(pause)
        pause = min(pause * 1.1, _POLL_SECONDS)
    return None if pidfd is None else linux.reaped_status(pidfd)


def was_killed(status: int | None) -> bool:
    """Return whether a wait status tells of a signal. A shell or a launcher reports its child's as 128 + N."""
    return status is not None and (os.WIFSIGNALED(status) or os.WEXITSTATUS(status) - _SIGNAL_BASE in range(1, 32))


def end_command(pid: int, start: int) -> None:
    """A setuid program has lost its parent-death signal."""
    remove.send(pid, start, signal.SIGKILL)
    wait(pid, start, None)


def close(held: Record, launch: Launch, status: int | None) -> None:
    """End its command, and note its end if it has not done so itself."""
    with suppress(Unreadable):
        recorded = held.read()
        if launch.pid in recorded.commands:
            end_command(*recorded.commands[launch.pid])
        if (launch.pid, launch.start) in recorded.unended:
            # A parent that has not noted its end was killed, and its command with it.
            killed = was_killed(status) or launch.pid in recorded.commands
            held.note("end", pid=launch.pid, success=status == 0, killed=killed)
