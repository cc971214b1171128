"""How much memory each of a job's processes has, so that an OOM kill can be explained.

The kernel's own account of a kill is in its log, which an ordinary user can seldom read, and a dead process has no
figures. So they are sampled while the job runs, more often as it nears its limit.

A process counts with its anonymous memory, which the kernel cannot drop. Shared memory, which includes the files in
/dev/shm, is counted once for the whole job, since it stays when a process is killed.
"""

from __future__ import annotations

import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from enum import Enum
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model.watch import RankView
from mpilaunch.processes import roles
from mpilaunch.processes.roles import Member
from mpilaunch.system import cgroups, linux
from mpilaunch.system.processes import Process
from mpilaunch.text import plural

_CPU_SHARE = 0.0003  # of one core, for a job that is neither young nor growing
_YOUNG_SHARE = 0.05  # of its age, a job may go between two samples
_SHORTEST_PAUSE = 0.02
_SAMPLES_TO_LIMIT = 4  # a growing job is sampled this often in the time that it needs to reach its limit
_LEAST_HEADROOM = 0.05  # of the limit; the sum may pass it, since forks share pages
_LEVEL_FACTOR = 1.25
_NOISE = 1.01
_DYING_SECONDS = 10
_FIELDS = re.compile(rb"\nVmHWM:\s*(\d+) kB.*?\nRssAnon:\s*(\d+) kB", re.DOTALL)
_SHARED = "/dev/shm and other shared memory"


class ProcessKind(Enum):
    RANK = "rank"
    WORKER = "worker"
    OTHER = "other process"


class ProcessMemory(NamedTuple):
    """One process at one moment."""

    process: Process
    kind: ProcessKind
    rank: int | None  # its own, or that of the rank which it works for
    bytes: int
    growth: str = ""  # in words; only for a kill

    @property
    def label(self) -> str:
        host, process = os.uname().nodename, self.process
        if self.kind is ProcessKind.RANK:
            return f"rank {self.rank} on {host} ({process.name}, pid {process.pid})"
        owner = "" if self.rank is None else f" of rank {self.rank}"
        if self.kind is ProcessKind.WORKER:
            noun = "loader worker" if process.name in roles.LOADER_NAMES else "worker"
            return f"a {noun}{owner} on {host} (pid {process.pid})"
        return f"{process.label} on {host}" + (f", a child{owner}" if owner else "")


class MemorySample(NamedTuple):
    time: float
    uses: dict[int, ProcessMemory]  # by pid
    shared: int

    @property
    def total(self) -> int:
        return self.shared + sum(use.bytes for use in self.uses.values())


class Kill(NamedTuple):
    """The last sample before the cgroup's count of OOM kills rose."""

    before: MemorySample
    noticed: float
    limit: int
    is_nodes_limit: bool
    ended: tuple[ProcessMemory, ...] = ()  # those that were gone first; a launcher ends the others a moment later

    @property
    def is_of_shared_memory(self) -> bool:
        return 2 * self.before.shared > self.before.total

    def figures(self, use: ProcessMemory) -> str:
        """Return how much that process had, of what limit, and how fast it grew."""
        whose = "that the node has" if self.is_nodes_limit else "that the job may use"
        earlier = units.format_duration(max(self.noticed - self.before.time, 0.1))
        had = f"{earlier} before, it had {units.format_size(use.bytes)} of the {units.format_size(self.limit)} {whose}"
        return f"{had}, and {use.growth}" if use.growth else had

    def lines(self, killed_pid: int | None) -> list[str]:
        """The pid is that of a process which is known to have died of SIGKILL."""
        victim = next((use for use in self.ended if use.process.pid == killed_pid), None)
        if victim:
            first = f"it killed {victim.label}"
        elif victim := max(self.ended, key=lambda use: use.bytes, default=None):
            which = "the process" if len(self.ended) == 1 else "the largest of the processes"
            first = f"{which} that ended then was {victim.label}"
        else:
            return []
        return [first, self.figures(victim), f"the memory was held by {', '.join(self._holders())}"]

    def _holders(self) -> list[str]:
        amounts = {_SHARED: self.before.shared}
        for kind in ProcessKind:
            if sizes := [use.bytes for use in self.before.uses.values() if use.kind is kind]:
                is_all = kind is ProcessKind.OTHER and len(sizes) == len(self.before.uses)
                amounts[plural(len(sizes), "process" if is_all else kind.value)] = sum(sizes)
        ordered = sorted(amounts, key=lambda name: -amounts[name])
        return [f"{name} ({units.format_size(amounts[name])})" for name in ordered]


class _Growth:
    """When a process last had each level of memory. That covers a burst and a week's leak in a few dozen numbers."""

    def __init__(self, process: Process) -> None:
        self.identity = (process.start, process.name)
        self.is_worker: bool | None = None
        self._levels = {0: (time.monotonic() - process.age, 0)}
        self._rose = (0.0, 0)  # when it last had more than before, and how much

    def note(self, now: float, size: int) -> None:
        self._levels[_level(size)] = (now, size)
        rose, top = self._rose
        self._rose = (now, size) if size > top * _NOISE else (rose, min(top, size))

    def describe(self, now: float, size: int) -> str:
        lower = [point for level, point in self._levels.items() if level < _level(size) - 1]
        then, smaller = max(lower, default=(now, size))
        rested = now - self._rose[0]
        if now <= then:
            return ""
        if 2 * rested > now - then:
            return f"had not grown for {units.format_duration(max(rested, 0.1))}"
        rate = (size - smaller) / (now - then)
        seconds, unit = next(
            (pair for pair in ((1, "second"), (60, "minute")) if rate * pair[0] >= 2**20), (3600, "hour")
        )
        return f"was growing by {units.format_size(rate * seconds)} each {unit}"


def _level(size: int) -> int:
    return int(math.log(max(size, 1), _LEVEL_FACTOR))


class MemoryUse:
    def __init__(self) -> None:
        group, of_node = cgroups.memory_group(), _of_node(b"MemTotal")
        self._group = group if group and not 0 < of_node < group.limit else None  # else the node runs out first
        self._limit = self._group.limit if self._group else of_node
        self._kills = cgroups.oom_kills()
        self._began = self._due = time.monotonic()
        self._growths: dict[int, _Growth] = {}
        self._highest = 0
        self._last = MemorySample(self._began, {}, 0)
        self.pause = math.inf  # how long the next sample can wait
        self.kill: Kill | None = None
        self.peaks: dict[int, int] = {}  # of resident memory, by rank; a job without ranks has only rank 0
        self.main_pid = 0  # of the lowest rank, or else of the largest program
        self._main_peak = 0.0

    def step(self, members: Mapping[int, Member], ranks: Sequence[RankView]) -> None:
        now, began = time.monotonic(), time.thread_time()
        if now < self._due and self._last.uses.keys() <= members.keys():
            return
        sample = self._sample(now, members, ranks)
        self.note_kills()  # after the sample, since the kernel counts a kill before its victim goes
        if self.kill and not self.kill.ended and now < self.kill.noticed + _DYING_SECONDS:
            ended = [use for pid, use in self.kill.before.uses.items() if pid not in sample.uses]
            self.kill = self.kill._replace(ended=tuple(ended))
        self.pause = self._pause_after(sample)
        self._last, self._growths = sample, {pid: self._growths[pid] for pid in sample.uses}
        for pid, use in sample.uses.items():
            self._growths[pid].note(now, use.bytes)
        affordable = (time.thread_time() - began) / _CPU_SHARE
        self._due = now + min(affordable, _YOUNG_SHARE * (now - self._began), self.pause / 2)

    def note_kills(self) -> None:
        """Keep the last sample if there has been a kill since. A second one soon after it is a part of the same."""
        kills, now = cgroups.oom_kills(), time.monotonic()
        if kills > self._kills and not (self.kill and now < self.kill.noticed + _DYING_SECONDS):
            uses = {
                pid: use._replace(growth=self._growths[pid].describe(self._last.time, use.bytes))
                for pid, use in self._last.uses.items()
            }
            self.kill = Kill(self._last._replace(uses=uses), now, self._limit, is_nodes_limit=not self._group)
        self._kills = kills

    def figures_of(self, pid: int) -> str:
        """For a process that the OOM killer has just ended. Empty if it was never sampled."""
        self.note_kills()
        use = self.kill.before.uses.get(pid) if self.kill else None
        return self.kill.figures(use) if self.kill and use else ""

    def _pause_after(self, sample: MemorySample) -> float:
        """Only a new high counts as growth, so that a job whose memory comes and goes is left in peace."""
        grown, self._highest = sample.total - self._highest, max(self._highest, sample.total)
        if grown <= 0:
            return math.inf
        headroom = max(self._limit - sample.total, _LEAST_HEADROOM * self._limit)
        return max(headroom / grown * (sample.time - self._last.time) / _SAMPLES_TO_LIMIT, _SHORTEST_PAUSE)

    def _sample(self, now: float, members: Mapping[int, Member], ranks: Sequence[RankView]) -> MemorySample:
        numbers = {rank.pid: rank.rank for rank in ranks}
        uses, peaks = {}, {}
        for pid, member in members.items():
            found = _FIELDS.search(linux.read(f"/proc/{pid}/status", 2**12))
            if not found or member.process.name in roles.HELPER_NAMES:
                continue
            peaks[pid], size = (int(kib) * 1024 for kib in found.groups())
            process, growth = member.process, self._growths.get(pid)
            if not growth or growth.identity != (process.start, process.name):
                growth = self._growths[pid] = _Growth(process)
            if growth.is_worker is None or (not growth.is_worker and process.is_fork and process.age < 2):
                growth.is_worker = pid not in numbers and roles.is_worker(process)  # a young fork may yet become one
            kind = ProcessKind.RANK if pid in numbers else ProcessKind.WORKER if growth.is_worker else ProcessKind.OTHER
            uses[pid] = ProcessMemory(process, kind, _rank_above(pid, members, numbers), size)
        self._note_peaks(uses, peaks, numbers)
        return MemorySample(now, uses, self._group.shared() if self._group else _of_node(b"Shmem"))

    def _note_peaks(
        self, uses: Mapping[int, ProcessMemory], peaks: Mapping[int, int], numbers: Mapping[int, int]
    ) -> None:
        ranks = {pid: rank for pid, rank in numbers.items() if pid in peaks}
        if ranks:
            if self._main_peak < math.inf:  # what a script has run so far was no rank
                self.peaks = {}
            self.main_pid, self._main_peak = min(ranks, key=ranks.__getitem__), math.inf
        programs = [pid for pid, use in uses.items() if use.kind is ProcessKind.OTHER and may_be_main(use.process)]
        largest = max(programs, key=peaks.__getitem__, default=0)
        if largest and peaks[largest] >= self._main_peak:
            self.main_pid, self._main_peak = largest, peaks[largest]
            ranks = {largest: 0}
        for pid, rank in ranks.items():
            self.peaks[rank] = max(self.peaks.get(rank, 0), peaks[pid])


def peak_of(pid: int) -> int:
    """Return the most resident memory that it has had."""
    found = _FIELDS.search(linux.read(f"/proc/{pid}/status", 2**12))
    return int(found[1]) * 1024 if found else 0


def may_be_main(process: Process) -> bool:
    return roles.is_program(process) and not is_shell(process.name) and process.name not in roles.CARRIERS


def _rank_above(pid: int, members: Mapping[int, Member], numbers: Mapping[int, int]) -> int | None:
    for _ in members:
        if pid in numbers or pid not in members:
            break
        pid = members[pid].process.ppid
    return numbers.get(pid)


def _of_node(name: bytes) -> int:
    found = re.search(rb"^%b:\s*(\d+) kB" % name, linux.read("/proc/meminfo", 2**12), re.MULTILINE)
    return int(found[1]) * 1024 if found else 0
