"""What the job's parent does once the command has ended, or has run out of time."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from mpilaunch.clean import job, kinds
from mpilaunch.clean.remove import Item, Remover
from mpilaunch.clean.snapshot import ProcessSnapshot
from mpilaunch.clean.survey_processes import Roots
from mpilaunch.launch.prepare import Prepared
from mpilaunch.state import marker
from mpilaunch.supervise import cleanup_daemon, forks
from mpilaunch.system.processes import Process


class JobProcesses:
    """The job's processes as its parent and subreaper knows them."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.remover = Remover()
        self.command = 0
        # After `exec mpilaunch` the shell's children are ours too, and their orphans come to us.
        self._has_strangers = forks.has_children()
        self._is_rank = prepared.launch.position == "rank"
        # Launchers kill a rank's whole tree, and leave it no time to clean up.
        self._watcher = cleanup_daemon.start(prepared, detach=self._is_rank)

    def _roots(self, snapshot: ProcessSnapshot) -> Roots:
        children = [each for each in snapshot.children(os.getpid()) if each.name != kinds.WITNESS]
        children = [each for each in children if not self._watcher or each.pid != self._watcher.pid]
        if not self._has_strangers:
            return Roots(children, [])
        job_id = self.prepared.record.id
        own = [c for c in children if c.pid == self.command or job_id in marker.jobs(snapshot.environ(c.pid))]
        return Roots(own, [each for each in children if each not in own and snapshot.is_going(each)])

    def members(self) -> list[Process]:
        snapshot = ProcessSnapshot()
        members = snapshot.with_descendants(self._roots(snapshot).proven)
        return [each for each in members if each.name not in kinds.HELPER_NAMES]

    def end_processes(self, *, whole: bool = False) -> list[Process]:
        return job.end_processes(self.remover, self.prepared.launch, self.prepared.host.uid, self._roots, whole=whole)

    def end_inner_daemon(self) -> None:
        """Only the daemon: what its ranks leave is then judged as after any job."""
        inner = [each for each in self._roots(ProcessSnapshot()).proven if each.name == "prted"]
        doomed = [(each, "its outer daemon was killed") for each in inner]
        self.remover.end(doomed, self.prepared.host.uid, self.prepared.launch.grace)

    def close(self, *, success: bool, pids: Iterable[int] = ()) -> list[Item]:
        """Clean up, or leave the watcher to do it when the last user of the job's directories ends."""
        prepared, held = self.prepared, self.prepared.record
        held.note("end", pid=os.getpid(), success=success)
        if not self._is_rank:
            # With the watcher gone, one system call tells whether there is anything to search for.
            cleanup_daemon.dismiss(self._watcher)
            self._watcher = None
        survivors = []
        if forks.has_children():
            self._watcher = self._watcher or cleanup_daemon.start(prepared, detach=False)
            survivors = self.end_processes(whole=os.getpid() == 1)  # nothing outlives pid 1, not even the watcher
        remains = job.Leftovers()
        if held.take():
            known = None if self._is_rank else survivors  # other ranks' orphans are not our children
            remains = job.finish(held, self.remover, prepared.host, prepared.segments, survivors=known, pids=pids)
        if remains.users or remains.seconds > 0:
            held.share()
            self._watcher = self._watcher or cleanup_daemon.start(prepared, detach=False)
        else:
            cleanup_daemon.dismiss(self._watcher)
        return self.remover.items


def leaks(items: Iterable[Item]) -> list[Item]:
    """What the job should have cleaned up itself."""
    return [
        item
        for item in items
        if item.kind == "process"
        or (
            item.kind == "segment"
            and item.removed
            and not re.fullmatch(kinds.ROUTINE_SEGMENT, os.path.basename(item.name))
        )
    ]
