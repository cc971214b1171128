"""The detached process that cleans up when mpilaunch cannot: after SIGKILL, and with --exec.

It also stays for as long as something that the job left running uses the job's directories.
"""

from __future__ import annotations

import os
import select
import signal
import time
from contextlib import suppress

from mpilaunch.clean import job, kinds, leftovers, remove, survey_files
from mpilaunch.clean.remove import Remover
from mpilaunch.launch.prepare import Prepared
from mpilaunch.state.record import Unreadable
from mpilaunch.supervise import forks
from mpilaunch.system import linux, processes
from mpilaunch.system.processes import Process

_POLL_SECONDS = 0.25  # only where there is no pidfd
_WATCHED = 32
_PROXY_SECONDS = 10


def start(prepared: Prepared, *, detach: bool, under_hydra: bool = False) -> Process | None:
    """Without detach it is our child, which we can reap even where pid 1 reaps nothing.

    With --exec it must be detached, or the job would have a child that it knows nothing about.
    Hydra waits for a rank's stderr to close, so holding that keeps Slurm from ending the step, and
    the watcher with it, too early.
    """
    pidfd = linux.open_pidfd(os.getpid())
    ready, tell = os.pipe()
    proxies = [each for each in processes.ancestors() if each.name in kinds.DAEMONS] if under_hydra else []

    def watch() -> None:
        os.setsid()
        os.write(tell, b"%d" % os.getpid())
        forks.withdraw(
            kinds.WATCHER, (prepared.record.fd, -1 if pidfd is None else pidfd, *prepared.locks, *[2] * under_hydra)
        )
        if _watch(prepared, pidfd) and proxies:
            _after_proxy(proxies[0])

    try:
        if detach:
            with suppress(ChildProcessError):  # a program that calls sanitize() may ignore SIGCHLD
                os.waitpid(forks.fork(lambda: forks.fork(watch) * 0), 0)
        else:
            forks.fork(watch)
    finally:
        for fd in filter(None, (tell, pidfd)):
            os.close(fd)
    # Until it has left our process group, a SIGKILL to the group would take it too.
    answer = os.read(ready, 32)
    os.close(ready)
    return processes.read(int(answer)) if answer else None


def dismiss(watcher: Process | None) -> None:
    if watcher:
        remove.send(watcher.pid, watcher.start, signal.SIGKILL)
        if watcher.ppid == os.getpid():
            with suppress(ChildProcessError):
                os.waitpid(watcher.pid, 0)
        processes.wait_gone([watcher], 1)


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
    """Any of them may be a daemon, whose end turns its ranks into leftovers."""
    roots = [each for each in users if all(each.ppid != other.pid for other in users)][:_WATCHED]
    pidfds = [fd for each in roots if (fd := linux.open_pidfd(each.pid)) is not None]
    while roots and all(processes.is_alive(each.pid, each.start) for each in roots):
        ended = select.poll()
        for fd in pidfds:
            ended.register(fd, select.POLLIN)
        ended.poll(None if len(pidfds) == len(roots) else 4000 * _POLL_SECONDS)
    for fd in pidfds:
        os.close(fd)


def _after_proxy(proxy: Process) -> None:
    """Hydra's proxy makes a file before its first rank, holds it past its last, and leaves it if cancelled."""
    os.dup2(0, 2)
    since = time.time() - proxy.age - 0.02  # file times lag by a tick
    processes.wait_gone([proxy], _PROXY_SECONDS)
    found = survey_files.segments("/tmp", kinds.TMP_SEGMENTS)
    leftovers.files(Remover(), [f for f in found if f.stat.st_uid == os.geteuid() and f.stat.st_mtime >= since], [])


def _watch(prepared: Prepared, pidfd: int | None) -> bool:
    """Return whether it fell to this watcher to finish the job."""
    held, launch = prepared.record, prepared.launch
    status = _wait(launch.pid, launch.start, pidfd)
    with suppress(Unreadable):
        recorded = held.read()
        for pid, start in [recorded.commands[launch.pid]] if launch.pid in recorded.commands else []:
            remove.send(pid, start, signal.SIGKILL)  # a setuid program has lost its parent-death signal
            _wait(pid, start, None)
        if (launch.pid, launch.start) in recorded.unended:
            held.note("end", pid=launch.pid, success=status == 0)
    remover = Remover()
    while held.take():
        remains = job.finish(held, remover, prepared.host, prepared.segments, pids=[launch.pid])
        if not remains.users and remains.seconds <= 0:
            return True
        held.share()
        os.dup2(0, 2)
        _outlive_any(remains.users)
        time.sleep(0.05 if remains.users else remains.seconds)
    return False
