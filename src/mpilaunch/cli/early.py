"""What comes before the rest of mpilaunch is loaded, and the one place where it exits."""

from __future__ import annotations

import os
import signal
import warnings
from contextlib import suppress

from mpilaunch.supervise import lent_code, seat

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main(words: list[str]) -> None:
    """For a further rank of a node, this does not return."""
    # Python warns of fork() beside a thread. Our other thread only waits, and holds no lock.
    warnings.simplefilter("ignore", DeprecationWarning)
    admitted = None
    with suppress(Exception):  # the rank plans for itself, and says what is wrong
        admitted = seat.take(words)
        if seat.held():
            lent_code.load_for_lending("mpilaunch.launch.further_rank")
    if not admitted:
        return
    channel, code, orders = admitted
    try:
        lent_code.borrow(code)
        from mpilaunch.launch import further_rank
    except Exception:
        seat.leave(channel)
        return
    del admitted, code  # the rank may stay for a week
    leave(further_rank.run(channel, orders))


def leave(status: int) -> NoReturn:
    """A negative status is a signal to die of, so that the caller sees what it would see bare."""
    if status < 0:
        from mpilaunch.system import linux  # it has been loaded by now

        linux.forbid_core_dump()
        with suppress(OSError, ValueError):
            signal.signal(-status, signal.SIG_DFL)
        with suppress(ValueError):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
        status = 128 - status  # pid 1 cannot signal itself
    os._exit(status)
