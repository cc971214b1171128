"""What a failed job ran short of; and where its processes were when a limit ended it."""

from __future__ import annotations

import os
import signal
import time

from mpilaunch import text, units
from mpilaunch.clean import kinds, remove, survey_files
from mpilaunch.diagnose import waits
from mpilaunch.diagnose.resources import ResourceMonitor
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import SHM
from mpilaunch.plan.python import STACK_SIGNAL
from mpilaunch.system import cgroups, deadline, linux, processes
from mpilaunch.system.processes import Process

_ASKED_TO_END = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE)
_STACK_SECONDS = 3
_FRAMES = 12
_NAMED = 4  # of the processes that have the same stack


def was_asked_to_end(code: int) -> bool:
    return -code in _ASKED_TO_END or code - 128 in _ASKED_TO_END


def shortages(monitor: ResourceMonitor) -> list[Finding]:
    """Call it before cleaning, which takes evidence away."""
    monitor.look()
    found = []
    for space in monitor.spaces:
        evidence = _unbacked(monitor.began) if space.path == SHM else []
        if space.ran_full:
            evidence.append(f"only {units.format_size(space.least)} were free at one time")
        if evidence:
            rule = "shm-too-small" if space.path == SHM else "tmpdir-unusable"
            message = f"{space.path} ({units.format_size(space.size)}) ran full while the job ran"
            found.append(finding(rule, Severity.WARNING, message, *evidence))
    kills, limit = cgroups.oom_kills() - monitor.oom_kills, cgroups.memory_limit()
    if kills > 0:
        evidence = [f"its limit is {units.format_size(limit)}"] if limit else []
        message = f"the kernel killed {text.plural(kills, 'process')} in the job's cgroup for want of memory"
        found.append(finding("oom-kill", Severity.WARNING, message, *evidence))
    return found


def _unbacked(since: float) -> list[str]:
    """PyTorch sizes a segment and then reserves its pages; if that fails, the file stays without any."""
    return [
        f"{each.path} found no room for its {units.format_size(each.stat.st_size)}"
        for each in survey_files.segments(kind for kind in kinds.SEGMENTS if kind.is_sized_first)
        if each.stat.st_uid == os.geteuid()
        and each.stat.st_mtime >= since
        and each.stat.st_size
        and not each.stat.st_blocks
    ][:1]


def whereabouts(members: list[Process]) -> list[str]:
    """Processes with the same stack are listed together, so that a hundred ranks fit on a screen."""
    lines = [each.text for each in waits.connections(members)]
    places = {each: waits.sleeping_place(each) for each in members}  # before a signal wakes them
    groups: dict[tuple[str, ...], list[Process]] = {}
    for process, stack in _stacks(members).items():
        groups.setdefault(stack, []).append(process)
    lines += [places[each] for each in groups.pop((), [])]
    for stack, group in groups.items():
        lines += [_ranked(each) + places[each] for each in group[:_NAMED]]
        if len(group) > _NAMED:
            lines.append(f"and {len(group) - _NAMED} more")
        lines += [f"  {frame}" for frame in stack]
    return lines


def _ranked(process: Process) -> str:
    place = launchers.read_rank(processes.environ(process.pid))
    return f"rank {place.info.rank}: " if place.launcher else ""


def _stacks(members: list[Process]) -> dict[Process, tuple[str, ...]]:
    """injected/sitecustomize.py has each Python dump its threads into a file in memory. Forks share that
    file, so they are asked one at a time."""
    found: dict[Process, tuple[str, ...]] = dict.fromkeys(members, ())
    until = time.monotonic() + 5 * _STACK_SECONDS
    for process in members:
        fds = [fd for fd, target in processes.descriptors(process.pid).items() if "memfd:mpilaunch-stack" in target]
        if fds and _catches(process.pid, STACK_SIGNAL) and time.monotonic() <= until:
            found[process] = _main_threads_frames(_request_dump(process, f"/proc/{process.pid}/fd/{fds[0]}"))
    return found


def _catches(pid: int, number: int) -> bool:
    """Whether it has a handler for that signal. Bit 0 of the kernel's mask stands for signal 1."""
    mask = linux.read(f"/proc/{pid}/status").partition(b"SigCgt:")[2].split()[:1]
    return bool(mask and int(mask[0], 16) & (1 << (number - 1)))


def _request_dump(process: Process, path: str) -> bytes:
    """Send the signal, and return what the process then appends to that file."""
    start = len(linux.read(path))
    remove.send(process.pid, process.start, STACK_SIGNAL)
    deadline.renew()
    timeout, dump = time.monotonic() + _STACK_SECONDS, b""
    while time.monotonic() < timeout:
        time.sleep(0.02)
        before, dump = dump, linux.read(path)[start:]
        if dump == before and dump.endswith(b"\n"):
            break
    return dump


def _main_threads_frames(dump: bytes) -> tuple[str, ...]:
    """faulthandler dumps the main thread last."""
    frames = [line.strip() for line in os.fsdecode(dump).rpartition("(most recent call first):\n")[2].splitlines()]
    return tuple(frames if len(frames) <= _FRAMES else [*frames[: _FRAMES - 2], "...", frames[-1]])
