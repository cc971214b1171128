"""`mpl-watcher`: an agent in a session of its own, which outlives the job.

It cleans up after --exec, and after a parent that was killed. It also stays for as long as something that the job left
running uses the job's directories.
"""

from __future__ import annotations

import math
import os
import select
import signal
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from mpilaunch.agent.prepare import Prepared
from mpilaunch.checks import preflight
from mpilaunch.clean import job, leftovers, remove, survey_files
from mpilaunch.clean.remove import Remover
from mpilaunch.errors import describe
from mpilaunch.front import own_process
from mpilaunch.integrations import launchers
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.outcome import Outcome
from mpilaunch.output import messages
from mpilaunch.processes import roles
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.state.record import Record, Unreadable
from mpilaunch.system import linux, mounts, processes
from mpilaunch.system.processes import Process
from mpilaunch.text import say

if TYPE_CHECKING:
    from mpilaunch.agent.aftermath import Recording
    from mpilaunch.watch.thread import Watch

_USERS_POLL_MILLISECONDS = 1000
_WATCHED = 32
_PROXY_SECONDS = 10
_LONGEST_PAUSE = 30  # between two looks at a worker that lives on
_POLL_SECONDS = 0.25  # only where there is no pidfd


def start(
    prepared: Prepared,
    *,
    detach: bool,
    keeps_stderr: bool = False,
    make_watch: Callable[[int], Watch] | None = None,
    recording: Recording | None = None,
) -> Process | None:
    """Start one that waits for this process to end. `make_watch` is given its pid."""
    launch, pidfd = prepared.launch, linux.open_pidfd(os.getpid())

    def after_launch() -> job.Leftovers | None:
        if make_watch:
            _start_watch(make_watch, launch.pid, prepared)
        began = time.monotonic()
        if recorder := recording and recording.recorder:
            recorder.follow_unwatched(launch.pid)
        status = wait_for_status(launch.pid, launch.start, pidfd)
        close_launch(prepared.record, launch.pid, launch.start, status)
        if recorder:  # before cleaning, since a scheduler is about to kill what is left of the job
            recorder.finish(Outcome(status or 0, seconds=time.monotonic() - began, is_status_known=status is not None))
        return finish(prepared, Remover(), [launch.pid])

    kept = [fd for fd in (pidfd, 2 if keeps_stderr else None) if fd is not None]
    try:
        return spawn(prepared, after_launch, kept, detach=detach)
    finally:
        if pidfd is not None:
            os.close(pidfd)


def spawn(
    prepared: Prepared, serve: Callable[[], job.Leftovers | None], kept: list[int], *, detach: bool
) -> Process | None:
    """Start one that keeps those descriptors. `serve` returns when the job has ended, with the result of `finish`.

    Where the job takes our pid it must be detached, or the job would have a child that it knows nothing about.
    Otherwise it is our child, so that we can reap it even where pid 1 reaps nothing.

    Inside a rank, Slurm would kill it as soon as the launcher's proxy ends. The proxy waits for its ranks' stderr to
    close, so there it keeps that open until it has cleaned up.
    """
    ready, tell = os.pipe()
    proxy = (
        next((process for process in processes.ancestors() if process.name in launchers.DAEMON_NAMES), None)
        if 2 in kept
        else None
    )

    def run() -> None:
        os.setsid()
        os.write(tell, b"%d" % os.getpid())
        own_process.become_helper(own_process.AGENT_NAME, [prepared.record.fd, *prepared.locks, *kept])
        left = serve()
        for fd in kept:  # the job's streams must end with the job
            os.dup2(0, fd)
        if _outlive_users(prepared, left) and proxy:
            _after_proxy(proxy)

    def in_between() -> None:
        own_process.fork(run)  # it passes to init, since this one ends at once

    try:
        child = own_process.fork(in_between if detach else run)
    finally:
        os.close(tell)
    if detach:
        with suppress(ChildProcessError):  # a program that calls sanitize() may ignore SIGCHLD
            os.waitpid(child, 0)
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


def finish(
    prepared: Prepared, remover: Remover, pids: Iterable[int], survivors: list[Process] | None = None
) -> job.Leftovers | None:
    """Clean up, and return what has to wait. Return None if another launch still has a part in the job."""
    held = prepared.record
    if not held.take():
        return None
    mounts.refresh()
    left = job.finish(held, remover, prepared.host, prepared.segments, survivors=survivors, pids=pids)
    if left.remain:
        held.share()
    return left


def _outlive_users(prepared: Prepared, left: job.Leftovers | None) -> bool:
    """Return whether it fell to this daemon to finish the job."""
    remover, began = Remover(), time.monotonic()
    while left and left.remain:
        _outlive_any(left.users, min((time.monotonic() - began) / 4, _LONGEST_PAUSE))
        time.sleep(0.05 if left.users else left.seconds)
        left = finish(prepared, remover, [prepared.launch.pid])
    return left is not None


def _outlive_any(users: tuple[Process, ...], seconds: float) -> None:
    """Wait until one of them has ended. It may be a launcher's daemon, whose end turns its ranks into leftovers.

    A worker becomes a leftover by falling idle, so where there is one, the wait ends after that many seconds.
    """
    roots = [user for user in users if all(user.ppid != other.pid for other in users)][:_WATCHED]
    pidfds = [fd for root in roots if (fd := linux.open_pidfd(root.pid)) is not None]
    until = time.monotonic() + (seconds if any(map(roles.is_worker, users)) else math.inf)
    while roots and all(processes.is_alive(root.pid, root.start) for root in roots) and time.monotonic() < until:
        ended = select.poll()
        for fd in pidfds:
            ended.register(fd, select.POLLIN)
        ended.poll(None if len(pidfds) == len(roots) and until == math.inf else _USERS_POLL_MILLISECONDS)
    for fd in pidfds:
        os.close(fd)


def _after_proxy(proxy: Process) -> None:
    """A proxy holds a file from before its first rank until after its last, and leaves it if it is cancelled."""
    segments = [kind for launcher in launchers.ALL if proxy.name in launcher.daemon_names for kind in launcher.segments]
    if not segments:
        return
    since = time.time() - proxy.age - 0.02  # file times lag by a tick
    processes.wait_gone([proxy], _PROXY_SECONDS)
    found = [file for file in survey_files.segments(segments) if file.stat.st_uid == os.geteuid()]
    leftovers.files(Remover(), [file for file in found if file.stat.st_mtime >= since], [])


def _start_watch(make_watch: Callable[[int], Watch], root: int, prepared: Prepared) -> None:
    try:
        make_watch(root).start()
    except Exception as error:
        members = ProcessSnapshot().marked(prepared.record.id, prepared.host.uid)
        with messages.on_stderr_of(member.pid for member in members):
            say(*preflight.own_trouble("watch the job", describe(error)).lines())


def wait_for_status(pid: int, start: int, pidfd: int | None) -> int | None:
    """Wait for the process to end. Return its exit code or minus its signal, if the kernel still has that."""
    if pidfd is not None and processes.is_alive(pid, start):
        ended = select.poll()
        ended.register(pidfd, select.POLLIN)
        ended.poll()
    pause = 0.005
    while (found := processes.read(pid)) and found.start == start:
        if not found.alive:
            return os.waitstatus_to_exitcode(found.status)
        time.sleep(pause)
        pause = min(pause * 1.1, _POLL_SECONDS)
    reaped = None if pidfd is None else linux.reaped_status(pidfd)
    return None if reaped is None else os.waitstatus_to_exitcode(reaped)


def was_killed(own_status: int | None) -> bool:
    """Return whether a status tells of a signal. A shell or a launcher reports its child's as 128 + N."""
    return own_status is not None and (own_status < 0 or own_status - SIGNAL_BASE in range(1, 32))


def close_launch(held: Record, pid: int, start: int, own_status: int | None) -> None:
    """End its command, and note its end if it has not done so itself."""
    with suppress(Unreadable):
        recorded = held.read()
        if pid in recorded.commands:  # a setuid program has lost its parent-death signal
            remove.send(*recorded.commands[pid], signal.SIGKILL)
            wait_for_status(*recorded.commands[pid], None)
        if (pid, start) in recorded.unended:
            # A parent that has not noted its end was killed, and its command with it.
            killed = was_killed(own_status) or pid in recorded.commands
            held.note("end", pid=pid, success=own_status == 0, killed=killed)
