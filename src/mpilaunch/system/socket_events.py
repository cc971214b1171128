"""When other processes read from their sockets and close them, in the kernel's own order.

inotify tells that without holding a socket open, and shows none of its data. It takes no right to trace.
"""

from __future__ import annotations

import ctypes
import os
import struct
from contextlib import suppress

READ, CLOSED = 0x1, 0x8  # IN_ACCESS and IN_CLOSE_WRITE; only read() and readv() count, and not at the stream's end
_EVENT = struct.Struct("i12x")  # it begins with the watch's number; only a directory's events have a name too

_libc = ctypes.CDLL(None, use_errno=True)


class SocketEvents:
    def __init__(self) -> None:
        """Raises OSError if the user has too many already."""
        self._fd = _checked(_libc.inotify_init1(os.O_CLOEXEC | os.O_NONBLOCK))

    def watch(self, pid: int, fd: int, event: int) -> int:
        """Return the number by which `take` will know it. Raises OSError if it cannot be watched."""
        return _checked(_libc.inotify_add_watch(self._fd, f"/proc/{pid}/fd/{fd}".encode(), event))

    def take(self) -> list[int]:
        """Return the numbers of the watches that have had events since the last time. -1 stands for lost ones."""
        numbers = []
        with suppress(BlockingIOError):
            while True:
                numbers += [number for (number,) in _EVENT.iter_unpack(os.read(self._fd, 2**16))]
        return numbers

    def close(self) -> None:
        os.close(self._fd)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
