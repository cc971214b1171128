"""What a failed job ran short of; and where its processes were when a limit ended it."""

from __future__ import annotations

import os
import signal

from mpilaunch import text, units
from mpilaunch.clean import kinds, survey_files
from mpilaunch.diagnose import waits
from mpilaunch.diagnose.resources import ResourceMonitor
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import SHM
from mpilaunch.model.watch import Frame
from mpilaunch.system import cgroups, processes
from mpilaunch.system.processes import Process

_ASKED_TO_END = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE)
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
    from mpilaunch.diagnose import stacks  # a job that meets no limit does not pay for this import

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
        lines += [f"  {frame.label}" for frame in stack]
    return lines


def _ranked(process: Process) -> str:
    place = launchers.read_rank(processes.environ(process.pid))
    return f"rank {place.info.rank}: " if place.launcher else ""
