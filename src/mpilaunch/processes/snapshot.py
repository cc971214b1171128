"""One look at the process table, with details read on demand.

Take it after listing the files that it is to judge: then each file's creator is in it, or dead.
"""

from __future__ import annotations

import math
import re
import time
from collections.abc import Iterable
from functools import cached_property

from mpilaunch.processes import identity, roles
from mpilaunch.processes.roles import Member
from mpilaunch.state import marker
from mpilaunch.system import hidden, linux, processes
from mpilaunch.system.processes import Process

_RECENT_SECONDS = 2
_MOMENT_SECONDS = 0.05  # about as long as reading a large table takes


class ProcessSnapshot:
    def __init__(self, earlier: ProcessSnapshot | None = None) -> None:
        """If the earlier one turns out to have been read a moment before, its sleeping processes are not read again.

        One of those may have woken and become a launcher meanwhile, as it may while any large table is being read.
        """
        self._earlier = earlier
        self.began = processes.ticks()  # a process that started earlier is in the table, or dead
        self._read_at = -math.inf
        self._identities: dict[int, tuple[int | None, list[int]]] = {}
        self._environs: dict[int, dict[str, str]] = {}
        self._marked: dict[int, dict[str, list[Process]]] = {}  # by user and job
        self._loaded: dict[tuple[int, bytes], list[Process]] = {}

    def renewed(self) -> ProcessSnapshot:
        """For judging many jobs in a row: this one while it is recent, and then a new one."""
        return self if processes.age_of(self.began) < _RECENT_SECONDS else ProcessSnapshot()

    @cached_property
    def processes(self) -> dict[int, Process]:
        found = processes.table(self._earlier._still_asleep() if self._earlier else ())
        self._read_at = time.monotonic()
        return found

    def _still_asleep(self) -> list[Process]:
        """Launchers and daemons are left out, since one may just have been ended."""
        if time.monotonic() > self._read_at + _MOMENT_SECONDS:
            return []
        return [
            process for process in self.processes.values() if process.is_asleep and not roles.may_start_ranks(process)
        ]

    def _identity(self, pid: int) -> tuple[int | None, list[int]]:
        if pid not in self._identities:
            self._identities[pid] = processes.identity(pid)
        return self._identities[pid]

    @cached_property
    def _working_directories(self) -> dict[int, str]:
        return {pid: linux.read_link(f"/proc/{pid}/cwd") + "/" for pid in self.processes}

    @cached_property
    def _children(self) -> dict[int, list[Process]]:
        found: dict[int, list[Process]] = {}
        for process in self.processes.values():
            found.setdefault(process.ppid, []).append(process)
        return found

    @cached_property
    def _aliases(self) -> dict[int, list[Process]]:
        found: dict[int, list[Process]] = {}
        for pid, process in self.processes.items():
            for alias in set(self._identity(pid)[1]):
                found.setdefault(alias, []).append(process)
        return found

    def uid(self, pid: int) -> int | None:
        return self._identity(pid)[0]

    def owned_by(self, uid: int) -> list[Process]:
        return [process for pid, process in self.processes.items() if self.uid(pid) == uid]

    def known_as(self, pid: int) -> list[Process]:
        """The processes that have this pid in our namespace or in any inside it."""
        return self._aliases.get(pid, [])

    def children(self, pid: int) -> list[Process]:
        return self._children.get(pid, [])

    def with_descendants(self, roots: Iterable[Process]) -> list[Process]:
        found = {process.pid: process for process in roots}
        queue = list(found)
        for pid in queue:
            new = {child.pid: child for child in self.children(pid) if child.pid not in found}
            found |= new
            queue += new
        return list(found.values())

    def environ(self, pid: int) -> dict[str, str]:
        if pid not in self._environs:
            self._environs[pid] = processes.environ(pid)
        return self._environs[pid]

    def member(self, process: Process) -> Member:
        return identity.member(process, self.environ(process.pid))

    def marked(self, job_id: str, uid: int, since: int = 0) -> list[Process]:
        """Processes that started before that tick are passed over."""
        by_job = self._marked.get(uid)
        if by_job is None:
            by_job = self._by_job(uid, since)
            if not since:  # then it is whole, and serves for the user's other jobs too
                self._marked[uid] = by_job
        return [process for process in by_job.get(job_id, ()) if process.start >= since]

    def _by_job(self, uid: int, since: int) -> dict[str, list[Process]]:
        found: dict[str, list[Process]] = {}
        for process in self.processes.values():
            if process.start >= since and self.uid(process.pid) == uid:
                for job_id in set(marker.jobs(self.environ(process.pid))):
                    found.setdefault(job_id, []).append(process)
        return found

    def is_going(self, process: Process) -> bool:
        """Too far gone to show whose it is: exiting, or dead since the snapshot, which still lists its children."""
        if self.environ(process.pid):
            return False
        now = processes.read(process.pid)
        return now.is_exiting if now and now.alive else bool(self.children(process.pid))

    def working_in(self, paths: list[str], uid: int) -> list[Process]:
        inside = tuple(path + "/" for path in paths)
        pids = [pid for pid, directory in self._working_directories.items() if directory.startswith(inside)]
        return [self.processes[pid] for pid in pids if self.uid(pid) == uid]

    def having_loaded(self, library: bytes, uid: int) -> list[Process]:
        if (uid, library) not in self._loaded:
            search = re.compile(library).search
            self._loaded[uid, library] = [p for p in self.owned_by(uid) if search(processes.maps(p.pid))]
        return self._loaded[uid, library]

    def running(self, libraries: bytes, uid: int, *, only_awake: bool = False) -> list[Process]:
        """With any launcher or daemon too, which may be a static build, and any process whose maps are closed to us."""
        everyone = self.processes.values()
        named = [process for process in everyone if roles.may_start_ranks(process) and self.uid(process.pid) == uid]
        if only_awake:
            own = [process for process in everyone if not process.is_asleep and self.uid(process.pid) == uid]
            loaded = [process for process in own if re.search(libraries, processes.maps(process.pid))]
        else:
            own, loaded = self.owned_by(uid), self.having_loaded(libraries, uid)
        return named + loaded + [process for process in own if hidden.is_of_another_group(process.pid)]
