"""What mpilaunch's own forked processes have in common."""

from __future__ import annotations

import gc
import os
import signal
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress

from mpilaunch.system import linux, processes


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


def fork_detached(work: Callable[[], int | None]) -> None:
    """Run work in a grandchild, which passes to init because the child in between ends at once."""

    def in_between() -> None:
        fork(work)

    child = fork(in_between)
    with suppress(ChildProcessError):  # a program that calls sanitize() may ignore SIGCHLD
        os.waitpid(child, 0)


def become_helper(name: str, keep: Iterable[int], arguments: Sequence[str] = ()) -> None:
    """Let go of the job's descriptors and working directory, block all signals, and take another name.

    A reader of the job's output would wait for us otherwise, and `pkill mpilaunch` would hit the helpers too.
    """
    signal.pthread_sigmask(signal.SIG_BLOCK, linux.ALL_SIGNALS)
    linux.rename_self(name, arguments)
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
