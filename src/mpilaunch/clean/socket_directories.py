"""The `pymp-*` directories in which multiprocessing keeps its sockets, and which a killed process leaves.

A process remembers its directory, and so do the workers that it starts. They fail if it is gone when they next need a
socket. So a socket that nobody has bound is not enough: whoever made the directory must be dead too, with its workers.

Its name holds no pid. But a directory that was made together with one of its sockets was made by the process that bound
it, and that process would have removed the socket had it only closed it. A fork server's socket is the exception, since
its parent makes it and lives on.
"""

from __future__ import annotations

import errno
import os
import re
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from mpilaunch.clean import survey_processes, verdict
from mpilaunch.clean.guard import guarded
from mpilaunch.clean.remove import Remover
from mpilaunch.clean.verdict import Verdict
from mpilaunch.model.enums import ItemKind
from mpilaunch.processes import roles
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.system import disks, files, hidden, linux
from mpilaunch.system.processes import Process

_DIRECTORY = re.compile(r"pymp-[a-z0-9_]{8}")
_SOCKET = re.compile(r"listener-[a-z0-9_]{8}|sock-[0-9a-f]{12}")
_TRACKER = b"multiprocessing.resource_tracker"  # the parent of a fork server has one
_TOGETHER_SECONDS = 0.05
_SLACK_SECONDS = 2  # a file's time and a process's age come from different clocks


class SocketDirectory(NamedTuple):
    path: str
    stat: os.stat_result
    born: float | None
    sockets: dict[str, float]  # when each was bound, by its name


def find(bases: Iterable[str]) -> Iterator[SocketDirectory]:
    """Only those that hold sockets of multiprocessing, and nothing else. An empty one shows nothing of its owner."""
    for path in (
        os.path.join(base, name) for base in bases for name in files.entries(base) if _DIRECTORY.fullmatch(name)
    ):
        with suppress(OSError):
            status = os.lstat(path)
            names = os.listdir(path) if stat.S_ISDIR(status.st_mode) else []
            inside = [os.lstat(os.path.join(path, name)) for name in names if _SOCKET.fullmatch(name)]
            if names and len(inside) == len(names) and all(stat.S_ISSOCK(entry.st_mode) for entry in inside):
                sockets = {name: entry.st_mtime for name, entry in zip(names, inside)}
                yield SocketDirectory(path, status, linux.birth_time(path), sockets)


def clean(remover: Remover, listed: list[SocketDirectory], older_than: float = 0) -> None:
    survey = _Survey()
    for found in listed:
        if not remover.within(1):
            return
        with guarded(remover.note, ItemKind.SESSION_DIRECTORY, found.path, found.stat.st_uid):
            judged = verdict.aged(survey.judge(found), time.time() - found.stat.st_mtime, older_than)
            remover.delete(ItemKind.SESSION_DIRECTORY, found.path, found.stat, judged)


def _is_dead(path: str) -> bool:
    """Whether it is still there, and unbound. The kernel turns a datagram socket away, so no listener notices."""
    import socket  # few jobs leave such a directory, and the others do not pay for this import

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as probe, suppress(OSError):
        return probe.connect_ex(path) == errno.ECONNREFUSED
    return False


class _Survey:
    """Make it after listing the directories."""

    def __init__(self) -> None:
        self._snapshot = ProcessSnapshot()

    @cached_property
    def _bound(self) -> set[str]:
        """The names of the directories with a bound socket, in any network namespace that we can see."""
        one_of_each = {linux.read_link(f"/proc/{pid}/ns/net"): pid for pid in self._snapshot.processes}
        pids = (os.getpid(), *one_of_each.values())
        return {name for pid in pids for name in _DIRECTORY.findall(os.fsdecode(linux.read(f"/proc/{pid}/net/unix")))}

    def judge(self, found: SocketDirectory) -> Verdict:
        if os.path.basename(found.path) in self._bound:
            return verdict.keep("a live process listens in it")
        if hidden.may_exist() or not disks.sees_all_users(os.path.dirname(found.path)):
            return verdict.keep("its owner may be a process that is not visible from here")
        pythons = self._snapshot.having_loaded(rb"python", found.stat.st_uid)
        if user := next((process for process in pythons if self._may_know(process, found)), None):
            return verdict.keep(f"its owner may be {user.label}")
        # A live owner may have closed its socket since the listing, or be in a namespace whose table was missed.
        if not all(_is_dead(os.path.join(found.path, name)) for name in found.sockets):
            return verdict.keep("it may still be in use")
        return Verdict(True, "its sockets are dead, and its owner gone")

    def _may_know(self, process: Process, found: SocketDirectory) -> bool:
        if process.name in ("mpilaunch", *roles.HELPER_NAMES):
            return False
        if (process.is_fork or roles.is_worker(process)) and survey_processes.looks_adopted(self._snapshot, process):
            return True
        made = found.born or found.stat.st_mtime
        if process.age + _SLACK_SECONDS < time.time() - made:
            return False
        was_made_by_binder = found.born is not None and min(found.sockets.values()) < found.born + _TOGETHER_SECONDS
        children = (linux.read(f"/proc/{child.pid}/cmdline", 1024) for child in self._snapshot.children(process.pid))
        return not was_made_by_binder or any(_TRACKER in line for line in children)
