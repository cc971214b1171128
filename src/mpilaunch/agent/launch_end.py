"""Seeing to the end of a launch that is not our child, and may not have been able to say that it has ended."""

from __future__ import annotations

import os
import select
import signal
import time
from contextlib import suppress

from mpilaunch.clean import remove
from mpilaunch.state.record import Record, Unreadable
from mpilaunch.system import linux, processes

_POLL_SECONDS = 0.25  # only where there is no pidfd
_SIGNAL_BASE = 128


def status(pid: int, start: int, pidfd: int | None) -> int | None:
    """Wait for the process to end. Return its exit code or minus its signal, if the kernel still has that."""
    if pidfd is not None and processes.is_alive(pid, start):
        ended = select.poll()
        ended.register(pidfd, select.POLLIN)
        ended.poll()
    pause = 0.005
    while (found := processes.read(pid)) and found.start == start:
        if not found.alive:
            return os.waitstatus_to_exitcode(found.status)
        time.sleep(pause)
        pause = min(pause * 1.1, _POLL_SECONDS)
    reaped = None if pidfd is None else linux.reaped_status(pidfd)
    return None if reaped is None else os.waitstatus_to_exitcode(reaped)


def was_killed(own_status: int | None) -> bool:
    """Return whether a status tells of a signal. A shell or a launcher reports its child's as 128 + N."""
    return own_status is not None and (own_status < 0 or own_status - _SIGNAL_BASE in range(1, 32))


def close(held: Record, pid: int, start: int, own_status: int | None) -> None:
    """End its command, and note its end if it has not done so itself."""
    with suppress(Unreadable):
        recorded = held.read()
        if pid in recorded.commands:  # a setuid program has lost its parent-death signal
            remove.send(*recorded.commands[pid], signal.SIGKILL)
            status(*recorded.commands[pid], None)
        if (pid, start) in recorded.unended:
            # A parent that has not noted its end was killed, and its command with it.
            killed = was_killed(own_status) or pid in recorded.commands
            held.note("end", pid=pid, success=own_status == 0, killed=killed)
