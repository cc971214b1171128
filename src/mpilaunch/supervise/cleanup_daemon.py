"""The detached process that cleans up when mpilaunch cannot: after SIGKILL, and with --exec.

It also stays for as long as something that the job left running uses the job's directories.
"""

from __future__ import annotations

import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from mpilaunch.clean import job, kinds, leftovers, remove, survey_files
from mpilaunch.clean.remove import Remover
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Position
from mpilaunch.state.record import Unreadable
from mpilaunch.supervise import forks
from mpilaunch.supervise.prepared import Prepared
from mpilaunch.system import linux, mounts, processes
from mpilaunch.system.processes import Process

if TYPE_CHECKING:
    from mpilaunch.supervise.watch.thread import Watch

WatchMaker = Callable[[int], "Watch"]  # it is given the pid that the job's processes descend from
_POLL_SECONDS = 0.25  # only where there is no pidfd
_USERS_POLL_MILLISECONDS = 1000
_WATCHED = 32
_PROXY_SECONDS = 10


def start(
    prepared: Prepared, *, detach: bool, outlive_launcher: bool = False, watch: WatchMaker | None = None
) -> Process | None:
    """With --exec the daemon must be detached, or the job would have a child that it knows nothing about.

    Otherwise it is our child, so that we can reap it even where pid 1 reaps nothing.

    Inside a rank, Slurm would kill the daemon as soon as the launcher's proxy ends. The proxy waits for its
    ranks' stderr to close, so with outlive_launcher the daemon keeps that open until it has cleaned up.
    """
    pidfd = linux.open_pidfd(os.getpid())
    ready, tell = os.pipe()
    kept = [prepared.record.fd, *prepared.locks]
    if pidfd is not None:
        kept.append(pidfd)
    proxy = None
    if outlive_launcher:
        kept.append(2)
        proxy = next((each for each in processes.ancestors() if each.name in kinds.DAEMONS), None)

    def serve() -> None:
        os.setsid()
        os.write(tell, b"%d" % os.getpid())
        forks.become_helper(kinds.CLEANUP_DAEMON, kept)
        if _clean_after(prepared, pidfd, _started(watch, prepared.launch.pid)) and proxy:
            _after_proxy(proxy)

    try:
        if detach:
            forks.fork_detached(serve)
        else:
            forks.fork(serve)
    finally:
        os.close(tell)
        if pidfd is not None:
            os.close(pidfd)
    # Until it has left our process group, a SIGKILL to the group would take it too.
    answer = os.read(ready, 32)
    os.close(ready)
    return processes.read(int(answer)) if answer else None


def dismiss(daemon: Process | None) -> None:
    if daemon:
        remove.send(daemon.pid, daemon.start, signal.SIGKILL)
        if daemon.ppid == os.getpid():
            with suppress(ChildProcessError):
                os.waitpid(daemon.pid, 0)
        processes.wait_gone([daemon], 1)


def _wait(pid: int, start: int, pidfd: int | None) -> int | None:
    """Wait for a process that is not our child. Return its wait status if the kernel still has it."""
    if pidfd is not None and processes.is_alive(pid, start):
        ended = select.poll()
        ended.register(pidfd, select.POLLIN)
        ended.poll()
    pause = 0.005
    while (found := processes.read(pid)) and found.start == start:
        if not found.alive:
            return found.status
        time.sleep(pause)
        pause = min(pause * 1.1, _POLL_SECONDS)
    return None if pidfd is None else linux.reaped_status(pidfd)


def _outlive_any(users: tuple[Process, ...]) -> None:
    """Wait until one of them has ended. It may be a launcher's daemon, whose end turns its ranks into leftovers."""
    roots = [each for each in users if all(each.ppid != other.pid for other in users)][:_WATCHED]
    pidfds = [fd for each in roots if (fd := linux.open_pidfd(each.pid)) is not None]
    while roots and all(processes.is_alive(each.pid, each.start) for each in roots):
        ended = select.poll()
        for fd in pidfds:
            ended.register(fd, select.POLLIN)
        ended.poll(None if len(pidfds) == len(roots) else _USERS_POLL_MILLISECONDS)
    for fd in pidfds:
        os.close(fd)


def _after_proxy(proxy: Process) -> None:
    """A proxy holds a file from before its first rank until after its last, and leaves it if it is cancelled."""
    os.dup2(0, 2)
    since = time.time() - proxy.age - 0.02  # file times lag by a tick
    processes.wait_gone([proxy], _PROXY_SECONDS)
    found = survey_files.segments(kind for launcher in launchers.ALL for kind in launcher.segments)
    leftovers.files(Remover(), [f for f in found if f.stat.st_uid == os.geteuid() and f.stat.st_mtime >= since], [])


def _started(make: WatchMaker | None, root: int) -> Watch | None:
    """Where no mpilaunch stays as the job's parent, the watch runs here."""
    with suppress(Exception):  # the cleaning matters more
        if make:
            watch = make(root)
            watch.start()
            return watch
    return None


def _clean_after(prepared: Prepared, pidfd: int | None, watch: Watch | None) -> bool:
    """Return whether it fell to this daemon to finish the job."""
    held, launch = prepared.record, prepared.launch
    status = _wait(launch.pid, launch.start, pidfd)
    if watch and launch.position == Position.RANK:
        with suppress(Exception):
            watch.stop()
            watch.conclude_for_execed_rank(status)
    with suppress(Unreadable):
        recorded = held.read()
        for pid, start in [recorded.commands[launch.pid]] if launch.pid in recorded.commands else []:
            remove.send(pid, start, signal.SIGKILL)  # a setuid program has lost its parent-death signal
            _wait(pid, start, None)
        if (launch.pid, launch.start) in recorded.unended:
            held.note("end", pid=launch.pid, success=status == 0)
    remover = Remover()
    while held.take():
        mounts.refresh()
        left = job.finish(held, remover, prepared.host, prepared.segments, pids=[launch.pid])
        if not left.users and left.seconds <= 0:
            if watch:
                watch.stop()
            return True
        held.share()
        os.dup2(0, 2)
        _outlive_any(left.users)
        time.sleep(0.05 if left.users else left.seconds)
    return False
