"""Which MPI rank has died by itself, where the kernel keeps no status to tell that.

Before Linux 6.15 a rank's status is lost once its launcher has reaped it. A parent in between would change the status
that Hydra reports, and a tracer would stop the rank at every signal. The order of the ends alone proves nothing,
since the first to go may have finished well.

But each rank has a connection to its launcher's daemon, and the daemon reads a message before every end that is in
order: the rank's own MPI_Finalize, any rank's MPI_Abort, or the launcher's order to kill. So a connection that closes
while the daemon has heard nothing is that of a rank which has died **unprompted**. One thing looks the same: a daemon
that has lost its launcher kills its ranks without a message. lost_ends.py allows for that.
"""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.integrations import launchers
from mpilaunch.model.watch import JoinState, RankView
from mpilaunch.processes import ranks, roles
from mpilaunch.processes.roles import Member
from mpilaunch.system import linux, processes, socket_events
from mpilaunch.system.socket_events import SocketEvents

# A daemon may take seconds to act on a message. But a young job has only just stopped talking to it.
_SHORTEST_QUIET, _LONGEST_QUIET, _AGE_SHARE = 0.2, 5, 0.25
_MOST_LAUNCHES = 4  # each takes one of the user's 128 inotify instances


class Link(NamedTuple):
    """A rank's connection to its daemon."""

    pid: int
    fd: int
    socket: str  # as /proc names it

    @property
    def is_held(self) -> bool:
        process = processes.read(self.pid)
        is_there = linux.read_link(f"/proc/{self.pid}/fd/{self.fd}") == self.socket
        return is_there and process is not None and not process.is_exiting


class Daemon:
    """One daemon's connections to its ranks."""

    def __init__(self, pid: int, *, kills_at_once: bool) -> None:
        self._pid, self._kills_at_once = pid, kills_at_once
        self._events = SocketEvents()
        self._links: dict[int, Link] = {}  # by the number of each one's watch
        self._began = self._heard = time.monotonic()
        self._is_quiet = self._has_lost_rank = False
        self._hung_up: dict[int, bool] = {}  # by pid: whether that was unprompted

    def watch(self, links: Iterable[Link]) -> None:
        self._links = {self._events.watch(link.pid, link.fd, socket_events.CLOSED): link for link in links}
        self._listen()

    def _listen(self) -> None:
        for fd, target in processes.descriptors(self._pid).items():
            if target.startswith("socket:"):
                with suppress(FileNotFoundError):
                    self._events.watch(self._pid, fd, socket_events.READ | socket_events.CLOSED)

    def step(self) -> None:
        self._take_events()
        now = time.monotonic()
        needed = min(max(_AGE_SHARE * (now - self._began), _SHORTEST_QUIET), _LONGEST_QUIET)
        if not self._is_quiet and now > self._heard + needed and all(link.is_held for link in self._links.values()):
            self._listen()
            self._is_quiet = True

    def _take_events(self) -> None:
        for number in self._events.take():
            if link := self._links.get(number):
                self._note_hangup(link.pid)
            else:
                self._is_quiet, self._heard = False, time.monotonic()

    def _note_hangup(self, pid: int) -> None:
        self._hung_up.setdefault(pid, self._is_quiet and not (self._kills_at_once and self._hung_up))

    def was_unprompted(self, pid: int, *, are_links_shared: bool) -> bool:
        """Ask it once for each rank that has died, in the order of their deaths."""
        self._take_events()
        self._note_hangup(pid)
        # Where a child keeps the first one's link open, that of a rank which was killed for it may close sooner.
        may_follow = are_links_shared and self._kills_at_once and self._has_lost_rank
        self._has_lost_rank = True
        return self._hung_up[pid] and not may_follow

    def close(self) -> None:
        self._events.close()


class Hangups:
    """The daemons of this node's MPI ranks. One that cannot be watched whole accuses nobody."""

    def __init__(self) -> None:
        self._is_needed = not linux.keeps_reaped_statuses()
        self._daemons: dict[str, Daemon] = {}  # by launch
        self._tried: set[int] = set()  # the pids of the ranks whose links have been looked for

    def step(self, found: Sequence[RankView], members: Mapping[int, Member]) -> None:
        if not self._is_needed:
            return
        by_launch: dict[str, list[RankView]] = {}
        for rank in found:
            by_launch.setdefault(rank.launch, []).append(rank)
        for launch in self._daemons.keys() - by_launch.keys():
            self._drop(launch)
        for launch, own in by_launch.items():
            try:
                if any(rank.pid not in self._tried for rank in own):
                    self._drop(launch)
                    self._watch(own, members)
                elif launch in self._daemons:
                    self._daemons[launch].step()
            except OSError:
                self._drop(launch)
        self._tried &= {rank.pid for rank in found}

    def _watch(self, own: Sequence[RankView], members: Mapping[int, Member]) -> None:
        launcher = launchers.get(own[0].launcher)
        if not launcher.daemon_uses_read or any(rank.join_state is not JoinState.JOINED for rank in own):
            return
        self._tried.update(rank.pid for rank in own)
        starter = next(filter(roles.may_start_ranks, processes.ancestors(own[0].pid)), None)
        links = ranks.links_to_launcher([members[rank.pid] for rank in own])
        if starter and len(links) == len(own) and len(self._daemons) < _MOST_LAUNCHES:
            daemon = self._daemons[own[0].launch] = Daemon(starter.pid, kills_at_once=launcher.kills_at_once)
            daemon.watch(Link(pid, fd, linux.read_link(f"/proc/{pid}/fd/{fd}")) for pid, fd in links.items())

    def _drop(self, launch: str) -> None:
        if daemon := self._daemons.pop(launch, None):
            daemon.close()

    def was_unprompted(self, rank: RankView, members: Iterable[Member]) -> bool:
        """For a rank that has died."""
        daemon = self._daemons.get(rank.launch)
        if not daemon or rank.pid not in self._tried:
            return False
        pids = {member.process.pid for member in members if member.launch == rank.launch}
        return daemon.was_unprompted(rank.pid, are_links_shared=not pids <= self._tried)
