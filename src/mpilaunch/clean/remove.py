"""The only code that ends processes or deletes files.

Each thing comes here with a verdict, is checked once more to be the same thing, and is deleted with
its owner's rights. Three simpler ways do harm: shutil.rmtree crosses mounts; selecting by name or owner
has cut live jobs at many sites; and a scheduler that fails to answer seems to say "no jobs".
"""

from __future__ import annotations

import errno
import os
import pwd
import re
import signal
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

from mpilaunch.clean import walk
from mpilaunch.clean.survey_workers import WorkerMonitor
from mpilaunch.clean.verdict import Verdict
from mpilaunch.model.enums import ItemKind
from mpilaunch.model.outcome import Item
from mpilaunch.state import record
from mpilaunch.system import linux, processes
from mpilaunch.system.processes import Process

_NO_GROUP = 65534
_KILL_SECONDS = 5  # freeing much memory, or a GPU, takes a while
_OTHERS_GRACE_SECONDS = 30
Listener = Callable[[Item, str, bool], None]  # is told at once of each item, its job, and whether this is a dry run


def send(pid: int, start: int, *signals: int) -> None:
    """Signal the process that started at that time, and no later one that has its pid."""
    pidfd = linux.open_pidfd(pid)
    try:
        with suppress(OSError):
            for number in signals:
                if not processes.is_alive(pid, start):
                    return
                if pidfd is None:
                    os.kill(pid, number)
                else:
                    linux.signal_pidfd(pidfd, number)
    finally:
        if pidfd is not None:
            os.close(pidfd)


def send_to_group(leader: Process, number: int) -> None:
    """As a launcher signals its rank: the group that it leads, or else just the process."""
    if leader.group != leader.pid:
        send(leader.pid, leader.start, number)
    elif processes.is_alive(leader.pid, leader.start):
        with suppress(OSError):
            os.killpg(leader.pid, number)


@contextmanager
def as_owner(uid: int) -> Iterator[None]:
    gid = _NO_GROUP
    if uid != os.geteuid():
        with suppress(KeyError):
            gid = pwd.getpwuid(uid).pw_gid
    with linux.as_user(uid, gid):
        yield


class Remover:
    """Carries out verdicts, and keeps the list of what it did and did not do."""

    def __init__(
        self, *, dry_run: bool = False, seconds: float = float("inf"), listener: Listener | None = None
    ) -> None:
        self.dry_run = dry_run
        self.deadline = time.monotonic() + seconds
        self.items: list[Item] = []
        self.worker_monitor = WorkerMonitor()
        self._listener = listener
        self._job = ""

    @contextmanager
    def working_for(self, job: str) -> Iterator[None]:
        """Whatever is listed inside this block is that job's."""
        self._job = job
        try:
            yield
        finally:
            self._job = ""

    def note(self, item: Item) -> None:
        self.items.append(item)
        if self._listener:
            self._listener(item, self._job, self.dry_run)

    def within(self, seconds: float) -> float:
        return max(0, min(seconds, self.deadline - time.monotonic()))

    def end(self, doomed: Iterable[tuple[Process, str]], uid: int, grace: float) -> None:
        reasons = dict(doomed)
        left: list[Process] = []
        if uid != os.geteuid():  # the user's record names the time, and root has other users to clean up after
            grace = min(_OTHERS_GRACE_SECONDS, grace)
        if not self.dry_run:
            for process in reasons:
                send(process.pid, process.start, signal.SIGTERM, signal.SIGCONT)
            left = processes.wait_gone(reasons, min(grace, self.within(float("inf")) / 2))
            for process in left:
                send(process.pid, process.start, signal.SIGKILL)
            left = processes.wait_gone(left, self.within(_KILL_SECONDS))
        for process, reason in reasons.items():
            reason = "it could not be ended" if process in left else reason
            self.note(Item(ItemKind.PROCESS, process.name, process not in left, reason, uid, pid=process.pid))

    def delete(
        self,
        kind: ItemKind,
        path: str,
        status: os.stat_result,
        verdict: Verdict,
        size: int = 0,
        *,
        contents: bool = True,
    ) -> bool:
        """Return whether it is gone. Without contents, a directory goes only if it is empty."""
        if verdict.remove and not self.dry_run:
            try:
                with as_owner(status.st_uid), walk.parent_of(path, status) as (parent, name):
                    self._delete(parent, name, status, lease=kind is ItemKind.SEGMENT, contents=contents)
            except FileNotFoundError:
                if not os.path.lexists(path):
                    return True
                verdict = Verdict(False, "it changed meanwhile")
            except OSError as error:
                verdict = Verdict(False, f"could not be removed: {(error.strerror or 'error').lower()}")
        self.note(Item(kind, path, verdict.remove, verdict.reason, status.st_uid, size))
        return verdict.remove

    def _delete(self, parent: int, name: str, status: os.stat_result, *, lease: bool, contents: bool) -> None:
        if stat.S_ISDIR(status.st_mode):
            if contents:
                self._empty(parent, name, status)
            os.rmdir(name, dir_fd=parent)
        elif lease:
            # Unlink under the lease: a new job may have taken the same name since the survey.
            with walk.opened(parent, name, status) as fd:
                if linux.is_held(fd) is not False:
                    raise OSError(errno.EBUSY, "it is in use again")
                if os.fstat(fd).st_nlink:
                    os.unlink(name, dir_fd=parent)
        else:
            os.unlink(name, dir_fd=parent)

    def _empty(self, parent: int, name: str, status: os.stat_result) -> None:
        for fd, inner, found in walk.below(parent, name, status, self.deadline, unlock=True):
            with suppress(FileNotFoundError):
                if stat.S_ISDIR(found.st_mode):
                    os.rmdir(inner, dir_fd=fd)
                else:
                    os.unlink(inner, dir_fd=fd)


def retire(path: str, plans: Iterable[str], *, keep: bool) -> None:
    """Remove a finished job's plans, and its record or rename that so that only `clean` looks at it again."""
    for name in plans:
        if re.fullmatch(r"[\w.]+\.plan", name):
            with suppress(FileNotFoundError):
                os.unlink(f"{os.path.dirname(path)}/cache/{name}")
    if keep:
        os.rename(path, os.path.splitext(path)[0] + record.KEPT)
    else:
        os.unlink(path)
