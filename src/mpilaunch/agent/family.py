"""The processes below a command's parent, which adopts their orphans."""

from __future__ import annotations

import os

from mpilaunch.agent.prepare import Prepared
from mpilaunch.clean import job
from mpilaunch.clean.remove import Remover
from mpilaunch.clean.survey_processes import Roots
from mpilaunch.front import own_process
from mpilaunch.integrations import launchers
from mpilaunch.processes import roles
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.state import marker
from mpilaunch.system.processes import Process


class Family:
    def __init__(self, prepared: Prepared, parent: int) -> None:
        """Make it before the parent has forked, if that is this process."""
        self._prepared, self._parent = prepared, parent
        self.remover = Remover()
        self.command = self.daemon_pid = 0
        # After `exec mpilaunch` the shell's children are the parent's too, and their orphans come to it.
        self._may_have_strangers = parent != os.getpid() or own_process.has_children()

    def _roots(self, snapshot: ProcessSnapshot) -> Roots:
        children = [child for child in snapshot.children(self._parent) if not self._is_own_helper(child)]
        if not self._may_have_strangers:
            return Roots(children, [])
        job_id = self._prepared.record.id
        own = [
            child
            for child in children
            if child.pid == self.command or job_id in marker.jobs(snapshot.environ(child.pid))
        ]
        return Roots(own, [child for child in children if child not in own and snapshot.is_going(child)])

    def _is_own_helper(self, child: Process) -> bool:
        """An inner launch's clean-up daemon may have been adopted, and is a part of the job."""
        return child.name == own_process.WITNESS_NAME or child.pid == self.daemon_pid

    def current(self) -> list[Process]:
        snapshot = ProcessSnapshot()
        members = snapshot.with_descendants(self._roots(snapshot).proven)
        return [member for member in members if member.name not in roles.HELPER_NAMES]

    def end(self, *, whole: bool = False, was_killed: bool = False) -> list[Process]:
        """End the leftovers among them, or all. Return those that live on."""
        ending = job.EndScope(self._prepared.launch, self._prepared.host.uid, self._roots, whole, was_killed)
        return job.end_processes(self.remover, ending)

    def end_inner_daemon(self) -> None:
        """A signal ends only the outer of two nested daemons. What the inner one's ranks leave is judged later."""
        names = [launcher.inner_daemon for launcher in launchers.ALL if launcher.inner_daemon]
        inner = [root for root in self._roots(ProcessSnapshot()).proven if root.name in names]
        doomed = [(daemon, "its outer daemon was killed") for daemon in inner]
        self.remover.end(doomed, self._prepared.host.uid, self._prepared.launch.grace)
