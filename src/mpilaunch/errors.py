"""Errors that reach the user as a message, and the exit statuses of the contract."""

from __future__ import annotations

import errno  # it is built in, so sys.path cannot hide it

TIME_LIMIT = 124
REFUSED = 125
NOT_EXECUTABLE = 126
NOT_FOUND = 127
BAD_INPUT = 2


class Error(Exception):
    """A failure whose text names the cause and the way forward.

    Without a status of its own it ends a run with REFUSED and other commands with BAD_INPUT.
    """

    def __init__(self, *lines: str, status: int | None = None) -> None:
        super().__init__("\n".join(lines))
        self.lines = lines  # kept apart, so that a newline in a user's text is never taken for ours
        self.status = status


class CommandNotFound(Error):
    def __init__(self, word: str, message: str) -> None:
        super().__init__(message, status=NOT_FOUND)
        self.word = word


def describe(error: BaseException) -> str:
    """One line for any exception. For a bug, it says where."""
    from mpilaunch import masking  # only now, since this file is imported before sys.path is tidied

    if isinstance(error, Error):
        return "; ".join(error.lines)
    if isinstance(error, OSError) and error.errno == errno.EFBIG:
        return "a file would have grown past the limit that `ulimit -f` sets"
    if isinstance(error, OSError):
        return f"{error.strerror} ({error.filename})" if error.filename else str(error.strerror)
    if isinstance(error, MemoryError):
        return "there was not enough memory; see `ulimit -d` and `ulimit -v`"
    frame = error.__traceback__
    while frame and frame.tb_next:
        frame = frame.tb_next
    where = f" at {frame.tb_frame.f_code.co_filename}:{frame.tb_lineno}" if frame else ""
    return f"a bug in mpilaunch: {masking.masked(repr(error)):.200}{where}"
