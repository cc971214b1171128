"""Walking a tree that someone may be changing, without ever leaving it.

Every step is relative to a directory descriptor, follows no link and crosses no mount. Only one
directory is open at a time, so depth costs no descriptors; the way back up is checked by inode.
"""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mpilaunch.system import deadline as step_deadline
from mpilaunch.system import linux

Entry = tuple[int, str, os.stat_result]  # a directory's descriptor, a name in it, and what that was
_DIRECTORY = os.O_DIRECTORY | os.O_NOFOLLOW


class _Level(NamedTuple):
    """A directory that the walk is inside."""

    name: str
    status: os.stat_result
    unvisited: list[str]


def _expect(found: os.stat_result, expected: os.stat_result) -> None:
    if not os.path.samestat(found, expected) or found.st_uid != expected.st_uid:
        raise OSError(errno.ESTALE, "it was replaced meanwhile")


@contextmanager
def parent_of(path: str, expected: os.stat_result) -> Iterator[tuple[int, str]]:
    """The directory and the name under which path is still the file that was looked at."""
    directory, name = os.path.split(path)
    fd = os.open(directory, os.O_PATH | os.O_DIRECTORY)
    try:
        _expect(os.lstat(name, dir_fd=fd), expected)
        yield fd, name
    finally:
        os.close(fd)


@contextmanager
def opened(parent: int | None, name: str, expected: os.stat_result) -> Iterator[int]:
    """A regular file; if a FIFO has taken its place, this neither blocks nor reads."""
    fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=parent)
    try:
        _expect(os.fstat(fd), expected)
        yield fd
    finally:
        os.close(fd)


def _enter(parent: int, name: str, expected: os.stat_result, mount: bytes, *, unlock: bool) -> int:
    handle = os.open(name, os.O_PATH | _DIRECTORY, dir_fd=parent)
    try:
        _expect(os.fstat(handle), expected)
        if linux.mount_id(handle) != mount:
            raise OSError(errno.EXDEV, "something is mounted there")
        if unlock and expected.st_mode & 0o700 != 0o700 and expected.st_uid == os.geteuid():
            os.chmod(f"/proc/self/fd/{handle}", 0o700)
        return os.open(".", os.O_RDONLY | _DIRECTORY, dir_fd=handle)
    finally:
        os.close(handle)


def below(
    parent: int, name: str, top: os.stat_result, deadline: float, *, unlock: bool = False
) -> Generator[Entry, None, None]:
    """Everything inside a directory, contents before their directory. Raises OSError at any obstacle."""
    mount = linux.mount_id(parent)
    fd = _enter(parent, name, top, mount, unlock=unlock)
    try:
        stack = [_Level(name, top, os.listdir(fd))]
        while stack[-1].unvisited or len(stack) > 1:
            step_deadline.renew()
            if time.monotonic() > deadline:
                raise OSError(errno.ETIME, "there was no time to finish")
            if not stack[-1].unvisited:
                name, found, _ = stack.pop()
                fd, left = os.open("..", os.O_RDONLY | _DIRECTORY, dir_fd=fd), fd
                os.close(left)
                _expect(os.fstat(fd), stack[-1].status)
                yield fd, name, found
                continue
            name = stack[-1].unvisited.pop()
            try:
                found = os.lstat(name, dir_fd=fd)
                if stat.S_ISDIR(found.st_mode):
                    fd, left = _enter(fd, name, found, mount, unlock=unlock), fd
                    os.close(left)
                    stack.append(_Level(name, found, os.listdir(fd)))
                    continue
            except FileNotFoundError:
                continue
            yield fd, name, found
    finally:
        os.close(fd)
