"""What the job's parent does once the command has ended, or has run out of time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from mpilaunch.clean import job, kinds
from mpilaunch.clean.remove import Remover
from mpilaunch.clean.snapshot import ProcessSnapshot
from mpilaunch.clean.survey_processes import Roots
from mpilaunch.integrations import launchers
from mpilaunch.model import helpers
from mpilaunch.model.enums import ItemKind, Position
from mpilaunch.model.outcome import Item
from mpilaunch.state import marker
from mpilaunch.supervise import cleanup_daemon, forks
from mpilaunch.supervise.cleanup_daemon import WatchMaker
from mpilaunch.supervise.prepared import Prepared
from mpilaunch.system.processes import Process


class JobProcesses:
    """The job's processes as its parent and subreaper knows them."""

    def __init__(self, prepared: Prepared, late_watch: WatchMaker | None = None) -> None:
        """The late watch is for the processes that outlive the command."""
        self.prepared, self._late_watch = prepared, late_watch
        self.remover = Remover()
        self.command = 0
        # After `exec mpilaunch` the shell's children are ours too, and their orphans come to us.
        self._has_strangers = forks.has_children()
        self._is_rank = prepared.launch.position == Position.RANK
        self._daemon: Process | None = None

    @classmethod
    def of_running(cls, prepared: Prepared, command: int) -> JobProcesses:
        """For a further rank, which had no children before it started its command."""
        members = cls(prepared)
        members.command, members._has_strangers = command, False
        return members

    def start_cleanup_daemon(self) -> None:
        # A launcher kills a rank's whole tree at once, so there the daemon must not be our child.
        self._daemon = cleanup_daemon.start(self.prepared, detach=self._is_rank)

    def _roots(self, snapshot: ProcessSnapshot) -> Roots:
        children = [each for each in snapshot.children(os.getpid()) if each.name != helpers.SIGNAL_DETECTOR]
        children = [each for each in children if not self._daemon or each.pid != self._daemon.pid]
        if not self._has_strangers:
            return Roots(children, [])
        job_id = self.prepared.record.id
        own = [c for c in children if c.pid == self.command or job_id in marker.jobs(snapshot.environ(c.pid))]
        return Roots(own, [each for each in children if each not in own and snapshot.is_going(each)])

    def current(self) -> list[Process]:
        snapshot = ProcessSnapshot()
        members = snapshot.with_descendants(self._roots(snapshot).proven)
        return [each for each in members if each.name not in kinds.HELPER_NAMES]

    def end_processes(self, *, whole: bool = False, was_killed: bool = False) -> list[Process]:
        ending = job.Ending(self.prepared.launch, self.prepared.host.uid, self._roots, whole, was_killed)
        return job.end_processes(self.remover, ending)

    def end_inner_daemon(self) -> None:
        """A signal ends only the outer of two nested daemons. What the inner one's ranks leave is judged later."""
        names = [launcher.inner_daemon for launcher in launchers.ALL if launcher.inner_daemon]
        inner = [each for each in self._roots(ProcessSnapshot()).proven if each.name in names]
        doomed = [(each, "its outer daemon was killed") for each in inner]
        self.remover.end(doomed, self.prepared.host.uid, self.prepared.launch.grace)

    def close(self, *, success: bool, was_killed: bool = False, pids: Iterable[int] = ()) -> None:
        """Clean up, or leave the daemon to do it when the last user of the job's directories ends."""
        prepared, held = self.prepared, self.prepared.record
        held.note("end", pid=os.getpid(), success=success, killed=was_killed)
        if not self._is_rank:
            # With the daemon gone, one system call tells whether there is anything to search for.
            cleanup_daemon.dismiss(self._daemon)
            self._daemon = None
        survivors = []
        if forks.has_children():
            self._daemon = self._daemon or cleanup_daemon.start(prepared, detach=False, watch=self._late_watch)
            # Nothing outlives pid 1, not even the daemon.
            survivors = self.end_processes(whole=os.getpid() == 1, was_killed=was_killed)
        left = job.Leftovers()
        is_last = held.take()
        if is_last:
            known = None if self._is_rank else survivors  # other ranks' orphans are not our children
            left = job.finish(held, self.remover, prepared.host, prepared.segments, survivors=known, pids=pids)
        if left.users or left.seconds > 0:
            held.share()
            self._daemon = self._daemon or cleanup_daemon.start(prepared, detach=False, watch=self._late_watch)
        elif is_last or not prepared.offer:  # else further ranks may need it
            cleanup_daemon.dismiss(self._daemon)


def leaks(items: Iterable[Item]) -> list[Item]:
    """What the job should have cleaned up itself."""
    return [item for item in items if item.kind is ItemKind.PROCESS or _is_leaked_segment(item)]


def _is_leaked_segment(item: Item) -> bool:
    name = os.path.basename(item.name)
    is_routine = any(kind.routine and re.fullmatch(kind.routine, name) for kind in kinds.SEGMENTS)
    return item.kind is ItemKind.SEGMENT and item.removed and not is_routine
