"""Whether a job that runs on this node alone leaves a part of its allocation unused.

Only a program that can run as several ranks is told of, and only if nothing else in the batch script may use the rest.
A job outside an allocation, or with a launcher that knows the allocation, pays nothing for this.
"""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property

from mpilaunch.checks import parallelism
from mpilaunch.checks.parallelism import Usage
from mpilaunch.facts import enclosing, node
from mpilaunch.integrations import gpus, launchers, mpi, schedulers
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model.enums import Hint, Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.request import Request
from mpilaunch.model.start import Granted, ProgramKind
from mpilaunch.processes import notes, own_ranks, roles
from mpilaunch.processes.groups import Stage
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import processes
from mpilaunch.system.processes import Process
from mpilaunch.watch.hangs import limits_of
from mpilaunch.watch.tracker import Tracker

_SHORTEST_PAUSE = 2  # between two checks
_BACK_OFF = 0.2  # the next check comes after this share of the time so far
_MOST_PROGRAMS = 16
_ASKING_SECONDS = 3
_LEAVES_NODE = {Hint.OTHER_NODES, Hint.SUBMITS_JOBS, Hint.SPAWNS, Hint.SHARES_ALLOCATION}


class AllocationCheck:
    def __init__(self, request: Request, facts: Facts, tracker: Tracker) -> None:
        self._request, self._facts, self._tracker = request, facts, tracker
        self._scheduler = schedulers.get(facts.allocation.scheduler)
        self._is_on = bool(facts.allocation.id) and (self._is_alone or self._has_local_launcher)
        self._began = time.monotonic()
        self._next_check = self._began + _SHORTEST_PAUSE
        self._last_stages: dict[int, Stage] = {}  # of the processes in torch.distributed at the last check, by pid
        self._unsaid: Finding | None = None

    @property
    def _is_alone(self) -> bool:
        facts = self._facts
        return (facts.position is Position.SINGLETON or (facts.is_rank and facts.size == 1)) and facts.stays_here

    @property
    def _has_local_launcher(self) -> bool:
        """A training launcher knows nothing of the allocation. With -n, the user has given the size."""
        facts, launcher = self._facts, launchers.get(self._facts.command.launcher)
        is_training = bool(launcher.name) and not (launcher.starts_mpi or launcher.may_start_mpirun)
        return is_training and facts.stays_here and not self._request.profile["frameworks.env"]

    def step(self) -> Finding | None:
        if not self._is_on:
            return None
        members = [member.process for member in self._tracker.members.values()]
        self._is_on = not (self._is_alone and any(map(roles.is_launcher, members)))
        now = time.monotonic()
        if not self._is_on or now < self._next_check:
            return None
        self._next_check = now + max(_SHORTEST_PAUSE, _BACK_OFF * (now - self._began))
        programs = [process for process in members if roles.is_program(process) and not is_shell(process.name)]
        found = self._check(programs[:_MOST_PROGRAMS])
        self._is_on = not found
        return found

    def _check(self, programs: Sequence[Process]) -> Finding | None:
        stages = {process.pid: stage for process in programs if (stage := own_ranks.stage_of(process.pid))}
        is_only = len(stages) == 1 and len(self._tracker.seen) <= 1
        has_lasted, self._last_stages = stages == self._last_stages, stages
        # Rank 0 of a program that starts its own ranks is alone for a moment, so one check proves nothing.
        if is_only and not has_lasted:
            return None
        is_group_of_one = is_only and Stage.JOINED in stages.values()
        if is_only and (found := self._of_scheduler(min(stages), is_waiting=not is_group_of_one)):
            return found
        if not self._may_be_unused:
            return None
        for process in programs:
            if usage := self._usage(process, programs, is_group_of_one=is_group_of_one):
                self._unsaid = parallelism.unused(self._granted, usage, self._facts)
                return self._unsaid if self._is_sure else None
        return None

    def _usage(self, process: Process, programs: Sequence[Process], *, is_group_of_one: bool) -> Usage | None:
        """Return None unless that process shows that it can run as several ranks."""
        maps = processes.maps(process.pid)
        has_mpi, has_torch = mpi.mapped(maps).has_started(maps), b"/libtorch" in maps
        is_training = has_torch and (bool(self._last_stages) or Hint.JOINS_RANKS in self._facts.hints)
        if not (has_mpi or is_training):
            return None
        # Lightning starts MPI only to ask for its size. A training's loader workers are no use of further tasks.
        kind = ProgramKind.TORCH if is_training and not self._facts.uses_mpi else ProgramKind.MPI
        others = [other for other in programs if other != process and not roles.is_helper(other)]
        others = [other for other in others if not (is_training and roles.is_worker(other))]
        is_one_rank = is_group_of_one or not (others or self._last_stages or self._may_start_ranks)
        return Usage(kind, self._words(process.pid), is_one_rank, has_group=is_group_of_one or not has_torch)

    @property
    def _may_start_ranks(self) -> bool:
        facts = self._facts
        return facts.size != 1 if facts.command.launcher else bool(facts.hints & {Hint.STARTS_RANKS, Hint.LIGHTNING})

    @property
    def _is_sure(self) -> bool:
        """A part of a script that could not be read may start a launcher after this phase."""
        facts = self._facts
        patience = limits_of(self._request.profile, None).patience
        return facts.is_visible or not facts.has_unread_calls or time.monotonic() - self._began > patience

    def conclude(self) -> Finding | None:
        """For a job that has succeeded. A short one may have ended before the first check."""
        facts = self._facts
        if not self._is_on:
            return None
        groups = notes.groups()
        has_group = notes.Group.JOINED in groups.values()
        if has_group and len(self._tracker.seen) <= 1 and (found := self._of_scheduler(0, is_waiting=False)):
            return found
        is_parallel = facts.uses_mpi or has_group or (groups and Hint.JOINS_RANKS in facts.hints)
        if self._unsaid or not (is_parallel and self._may_be_unused):
            return self._unsaid
        kind = ProgramKind.MPI if facts.uses_mpi else ProgramKind.TORCH
        may_have_workers = facts.uses_mpi and Hint.MAKES_SOCKETS in facts.hints  # as multiprocessing does
        is_one_rank = not (self._may_start_ranks or may_have_workers) and len(self._tracker.seen) <= 1
        usage = Usage(kind, self._words(0), is_one_rank, has_group or facts.uses_mpi)
        return parallelism.unused(self._granted, usage, facts)

    def _of_scheduler(self, pid: int, *, is_waiting: bool) -> Finding | None:
        if not self._is_alone:
            return None
        return self._scheduler.check_lone_rank(self._facts, self._words(pid), self._gpus, is_waiting=is_waiting)

    def _words(self, pid: int) -> tuple[str, ...]:
        """The program as it was typed, unless a script has started it."""
        command = self._facts.command
        own = processes.argv(pid) if pid and not (self._facts.is_visible or command.launcher) else []
        return tuple(own or launchers.alone(command, command.programs[0], self._facts.environ))

    @cached_property
    def _gpus(self) -> int:
        return len(node.visible_gpus(self._facts.environ))

    @cached_property
    def _granted(self) -> Granted:
        environ = self._facts.environ
        slots = self._scheduler.slots(LocalMachine(environ, timeout=_ASKING_SECONDS))
        # A scheduler names the GPUs that it gives. Any others are only on the node.
        has_gpus = any(vendor.visible_variable in environ for vendor in gpus.ALL)
        return Granted(slots, self._scheduler.asked_tasks(environ), self._gpus if has_gpus else 0)

    @cached_property
    def _may_be_unused(self) -> bool:
        """Whether the allocation is more than one rank's, and this command is all that can use it."""
        facts = self._facts
        if facts.rank.launcher or self._scheduler.is_task(facts.environ) or facts.expect or facts.command.asks_for_help:
            return False
        granted = self._granted
        if max(len(granted.slots), granted.tasks, granted.gpus) <= 1:
            return False
        around = enclosing.hints(facts, self._request.profile)
        others = _LEAVES_NODE if facts.command.launcher else _LEAVES_NODE | {Hint.STARTS_LAUNCHER}
        return others.isdisjoint(facts.hints | around)
