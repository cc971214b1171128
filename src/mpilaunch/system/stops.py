"""Keeping a terminal's stop away while this process holds another's thread.

A thread that its tracer has stopped goes on only when the tracer lets it, or dies. If Ctrl-Z stopped the tracer
meanwhile, a rank would stand still until `fg`, and its whole job with it. SIGSTOP cannot be put off.
"""

from __future__ import annotations

import _thread  # every rank loads this file, and would pay for `threading`
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager

OF_TERMINAL = (signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU)
_holding = _thread.allocate_lock()


@contextmanager
def postponed() -> Iterator[None]:
    """A stop takes effect after this block. Every other thread blocks these signals, or asks `allowed` first."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, OF_TERMINAL)
    try:
        with _holding:
            yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def allowed(is_wanted: Callable[[], bool]) -> Iterator[bool]:
    """Wait until no thread is held, for as long as the stop is wanted. Yield whether to stop now."""
    while not (has_lock := _holding.acquire(timeout=0.05)) and is_wanted():
        pass
    try:
        yield has_lock and is_wanted()
    finally:
        if has_lock:
            _holding.release()
