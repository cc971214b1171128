"""The detached process that cleans up when mpilaunch cannot: after SIGKILL, and with --exec.

It also stays for as long as something that the job left running uses the job's directories.
"""

from __future__ import annotations

import math
import os
import select
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from mpilaunch.clean import job, kinds, leftovers, remove, survey_files, survey_processes
from mpilaunch.clean.remove import Remover
from mpilaunch.integrations import launchers
from mpilaunch.model import helpers
from mpilaunch.model.enums import Position
from mpilaunch.supervise import forks, launch_end, seat
from mpilaunch.supervise.prepared import Offer, Prepared
from mpilaunch.system import linux, mounts, processes
from mpilaunch.system.processes import Process

if TYPE_CHECKING:
    from mpilaunch.supervise.keeper import Keeper
    from mpilaunch.supervise.watch.thread import Watch

WatchMaker = Callable[[int], "Watch"]  # it is given the pid that the job's processes descend from
_USERS_POLL_MILLISECONDS = 1000
_WATCHED = 32
_PROXY_SECONDS = 10
_LONGEST_PAUSE = 30  # between two looks at a worker that lives on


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
    offer = prepared.offer if seat.held() else None  # a second daemon of one launch has no seat to serve
    if offer:
        kept.append(offer.seat)
    proxy = None
    if outlive_launcher:
        kept.append(2)
        proxy = next((each for each in processes.ancestors() if each.name in kinds.DAEMONS), None)

    def serve() -> None:
        os.setsid()
        os.write(tell, b"%d" % os.getpid())
        forks.become_helper(helpers.CLEANUP_DAEMON, kept)
        keeper = _started_keeper(offer) if offer else None
        if _clean_after(prepared, pidfd, _started(watch, prepared.launch.pid), keeper) and proxy:
            _after_proxy(proxy)

    try:
        if detach:
            forks.fork_detached(serve)
        else:
            forks.fork(serve)
    finally:
        seat.give_up()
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


def _outlive_any(users: tuple[Process, ...], seconds: float) -> None:
    """Wait until one of them has ended. It may be a launcher's daemon, whose end turns its ranks into leftovers.

    A worker becomes a leftover by falling idle, so where there is one, the wait ends after that many seconds.
    """
    roots = [user for user in users if all(user.ppid != other.pid for other in users)][:_WATCHED]
    pidfds = [fd for root in roots if (fd := linux.open_pidfd(root.pid)) is not None]
    until = time.monotonic() + (seconds if any(map(survey_processes.is_worker, users)) else math.inf)
    while roots and all(processes.is_alive(root.pid, root.start) for root in roots) and time.monotonic() < until:
        ended = select.poll()
        for fd in pidfds:
            ended.register(fd, select.POLLIN)
        ended.poll(None if len(pidfds) == len(roots) and until == math.inf else _USERS_POLL_MILLISECONDS)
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


def _started_keeper(offer: Offer) -> Keeper | None:
    try:
        from mpilaunch.supervise.keeper import Keeper  # only a node with several ranks pays for this import

        keeper = Keeper(offer)
        keeper.start()
    except Exception:  # each of them plans for itself
        seat.give_up()
        return None
    return keeper


def _clean_after(prepared: Prepared, pidfd: int | None, watch: Watch | None, keeper: Keeper | None) -> bool:
    """Return whether it fell to this daemon to finish the job."""
    held, launch = prepared.record, prepared.launch
    status = launch_end.wait(launch.pid, launch.start, pidfd)
    if watch and launch.position == Position.RANK:
        with suppress(Exception):
            watch.stop()
            watch.conclude_for_execed_rank(status)
    launch_end.close(held, launch, status)
    if keeper:
        held.release()
        keeper.finish()
    remover, began = Remover(), time.monotonic()
    while held.take():
        mounts.refresh()
        left = job.finish(
            held, remover, prepared.host, prepared.segments, pids=[launch.pid, *(keeper.pids if keeper else ())]
        )
        if not left.users and left.seconds <= 0:
            if watch:
                watch.stop()
            return True
        held.share()
        os.dup2(0, 2)
        _outlive_any(left.users, min((time.monotonic() - began) / 4, _LONGEST_PAUSE))
        time.sleep(0.05 if left.users else left.seconds)
    return False
