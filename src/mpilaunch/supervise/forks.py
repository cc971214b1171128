"""What mpilaunch's own forked processes have in common."""

from __future__ import annotations

import gc
import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress

from mpilaunch.system import linux, processes

ALL_SIGNALS = frozenset(range(1, signal.NSIG)) - {32, 33}  # glibc keeps two for itself


def fork(work: Callable[[], int | None]) -> int:
    """Run work in a child that never returns into the caller's code."""
    pid = os.fork()
    if pid:
        return pid
    gc.freeze()  # under sanitize(), a finalizer of the program's could delete its files
    status = 1
    try:
        status = work() or 0
    finally:
        os._exit(status)


def withdraw(name: str, keep: Iterable[int]) -> None:
    """Hold nothing of the job's: no pipe that a reader waits on, no directory, and not its name.

    With mpilaunch's name, `pkill mpilaunch` would hit the helpers too.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS)
    linux.rename_self(name)
    os.chdir("/")
    close_all_but(keep)
    fill_standard_descriptors()


def close_all_but(keep: Iterable[int]) -> None:
    for fd in processes.descriptors("self").keys() - set(keep):
        with suppress(OSError):
            os.close(fd)


def fill_standard_descriptors() -> None:
    """Keep our own files off 0, 1 and 2 where those are closed. The job still finds them closed."""
    with suppress(OSError):
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass
        os.close(fd)


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
