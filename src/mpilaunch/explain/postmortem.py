"""What a job runs short of, noted while it runs and judged once it has failed; and where it was at a time limit."""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING

from mpilaunch import text, units
from mpilaunch.clean import kinds, survey_files
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Severity
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import SHM
from mpilaunch.model.watch import Frame
from mpilaunch.processes import notes, waits
from mpilaunch.system import cgroups, files, linux, processes
from mpilaunch.system.processes import Process

if TYPE_CHECKING:
    from mpilaunch.processes.memory_use import Kill

_SIBLINGS = 4  # a pipeline's processes are among its shell's latest children
_FILL_RATE = 2**31  # bytes a second; a file system is looked at about as often as it could fill up
_ASKED_TO_END = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE)
_NAMED = 4  # of the processes that have the same stack


class FreeSpace:
    """The least free space that a directory had. A failed job frees its files as it exits."""

    def __init__(self, path: str) -> None:
        self.path, self.size = path, 0
        self.least = self.last = self._free()

    def _free(self) -> int:
        with suppress(OSError):
            found = os.statvfs(self.path)
            self.size = found.f_blocks * found.f_frsize
            if self.size:
                has_inodes = found.f_favail or not found.f_files
                return found.f_bavail * found.f_frsize if has_inodes else 0
        return 2**62

    def measure(self) -> None:
        self.last = self._free()
        self.least = min(self.least, self.last)

    @property
    def ran_full(self) -> bool:
        return self.least < min(self.size // 50, 2**24)


class ResourceMonitor:
    def __init__(self, paths: list[str]) -> None:
        self.began, self._since = time.time(), time.monotonic()
        self.spaces = [FreeSpace(path) for path in dict.fromkeys(paths)]
        self.oom_kills = cgroups.oom_kills()
        streams = ("/proc/self/fd/2", "/proc/self/fd/1")
        self.outputs = {path: os.path.getsize(path) for path in streams if os.path.isfile(path)}
        self.exceptions: int | None = None
        with suppress(OSError):
            # The hook finds it by its name.
            self.exceptions = linux.memory_file(notes.PASSED_UP_FILE)
        self.copies = _copies(streams)

    def measure(self) -> float:
        """Return how long the next measurement can wait."""
        for space in self.spaces:
            space.measure()
        shortest = 0.02 if time.monotonic() - self._since < 30 else 0.2
        return min(2, max(shortest, min((space.last for space in self.spaces), default=2**62) / _FILL_RATE))


def _copies(streams: Iterable[str]) -> dict[str, int]:
    """The files to which a `tee` beside us copies our output, and their present sizes."""
    pipes = {target for target in map(linux.read_link, streams) if target.startswith("pipe:")}
    found: dict[str, int] = {}
    for parent in (os.getppid(), os.getpid()) if pipes else ():
        for pid in linux.read(f"/proc/{parent}/task/{parent}/children").split()[-_SIBLINGS:]:
            process = f"/proc/{int(pid)}"
            if linux.read(f"{process}/comm") == b"tee\n" and linux.read_link(f"{process}/fd/0") in pipes:
                targets = [path for fd, path in processes.descriptors(int(pid)).items() if fd > 2]
                found |= {path: os.path.getsize(path) for path in targets[:1] if files.is_file(path)}
    return found


def was_asked_to_end(code: int) -> bool:
    return -code in _ASKED_TO_END or code - SIGNAL_BASE in _ASKED_TO_END


def shortages(monitor: ResourceMonitor, kill: Kill | None, killed_pid: int | None) -> list[Finding]:
    """Call it before cleaning, which takes evidence away. The pid is of a process that has died of SIGKILL."""
    monitor.measure()
    found = []
    for space in monitor.spaces:
        evidence = _unbacked(monitor.began) if space.path == SHM else []
        if space.ran_full:
            evidence.append(f"only {units.format_size(space.least)} were free at one time")
        if evidence:
            rule = "shm-too-small" if space.path == SHM else "tmpdir-unusable"
            message = f"{space.path} ({units.format_size(space.size)}) ran full while the job ran"
            found.append(finding(rule, Severity.WARNING, message, *evidence))
    if (kills := cgroups.oom_kills() - monitor.oom_kills) > 0:
        found.append(_oom_finding(kills, kill, killed_pid))
    return found


def _oom_finding(count: int, kill: Kill | None, killed_pid: int | None) -> Finding:
    evidence = kill.lines(killed_pid) if kill else []
    if not evidence and (limit := cgroups.memory_limit()):
        evidence = [f"its limit is {units.format_size(limit)}"]
    is_shared = kill and kill.is_of_shared_memory
    fix = f"keep less in {SHM}, whose files count as the job's memory, or ask for more memory" if is_shared else ""
    message = f"the kernel killed {text.plural(count, 'process')} in the job's cgroup for want of memory"
    return finding("oom-kill", Severity.WARNING, message, *evidence, fix=fix)


def _unbacked(since: float) -> list[str]:
    """PyTorch sizes a segment and then reserves its pages; if that fails, the file stays without any."""
    return [
        f"{file.path} found no room for its {units.format_size(file.stat.st_size)}"
        for file in survey_files.segments(kind for kind in kinds.SEGMENTS if kind.is_sized_first)
        if file.stat.st_uid == os.geteuid()
        and file.stat.st_mtime >= since
        and file.stat.st_size
        and not file.stat.st_blocks
    ][:1]


def whereabouts(members: list[Process]) -> list[str]:
    """Processes with the same stack are listed together, so that a hundred ranks fit on a screen."""
    from mpilaunch.watch import stack_tree, stacks  # a job that meets no limit does not pay for this import

    lines = [connection.text for connection in waits.connections(members)]
    frames = stacks.python_frames([process.pid for process in members])
    groups: dict[tuple[Frame, ...], list[Process]] = {}
    for process in members:
        groups.setdefault(frames.get(process.pid, ()), []).append(process)
    lines += map(waits.sleeping_place, groups.pop((), []))
    for stack, group in groups.items():
        lines += [_ranked(process) + waits.sleeping_place(process) for process in group[:_NAMED]]
        if len(group) > _NAMED:
            lines.append(f"and {len(group) - _NAMED} more")
        lines += [f"  {label}" for label in stack_tree.labels(stack)]
    return lines


def _ranked(process: Process) -> str:
    place = launchers.read_rank(processes.environ(process.pid))
    return f"rank {place.info.rank}: " if place.launcher else ""
