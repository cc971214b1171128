"""Errors that reach the user as a message, and the exit statuses of the contract."""

from __future__ import annotations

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
        self.lines = lines  # apart, so that a newline in a user's text is never taken for ours
        self.status = status
