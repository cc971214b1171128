"""What an agent says once a command has ended: why it failed, and what it has left."""

from __future__ import annotations

import os
import re
import signal
import time
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from mpilaunch.agent.prepare import Prepared
from mpilaunch.checks import preflight
from mpilaunch.clean import kinds
from mpilaunch.errors import REFUSED, describe
from mpilaunch.explain import postmortem
from mpilaunch.explain.postmortem import ResourceMonitor
from mpilaunch.facts.judge import Judged
from mpilaunch.model.enums import ItemKind
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, weigh
from mpilaunch.model.machine import SHM
from mpilaunch.model.outcome import Ending, Item, NodeComparison, Outcome
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.output import messages
from mpilaunch.state.record import Record
from mpilaunch.system import deadline, linux, mounts
from mpilaunch.system.processes import Process
from mpilaunch.text import say

if TYPE_CHECKING:
    from mpilaunch.history.recorder import Recorder
    from mpilaunch.watch.thread import Watch

Result = TypeVar("Result")
STEP_SECONDS = 10


def guarded(step: str, work: Callable[[], Result], request: Request) -> Result | None:
    """Once the job has started, nothing that goes wrong here may end it or change its status."""
    try:
        return deadline.within(STEP_SECONDS, work)
    except Exception as error:
        tell_trouble(step, error, request)
        return None


def tell_trouble(step: str, error: Exception, request: Request) -> None:
    trouble = weigh([preflight.own_trouble(step, describe(error))], request.profile.table("rules"))
    messages.plainly(trouble, request.verbosity)


class Recording:
    """Makes a run's recorder when it is first needed, so that the job does not wait for that."""

    def __init__(self, request: Request, judged: Judged, began: float) -> None:
        self._request, self._judged, self._began, self._ready = request, judged, began, time.monotonic()
        self._directory = linux.read_link("/proc/self/cwd") or "/"  # a detached agent leaves it

    @cached_property
    def recorder(self) -> Recorder | None:
        is_wanted = self._request.report or (self._request.profile["history.keep"] and not self._request.role)
        return guarded("keep this run's report and history", self._make, self._request) if is_wanted else None

    def _make(self) -> Recorder:
        from mpilaunch.history.recorder import Recorder

        return Recorder(self._request, self._judged, self._began, self._ready, self._directory)


def watched_directories(facts: Facts, prepared: Prepared) -> list[str]:
    """A shared file system is left out, since it could hang the loop that passes signals on."""
    tmpdir = prepared.launch.tmpdir
    local = [disk.path for disk in facts.disks.values() if not disk.shared and mounts.is_local(disk.path)]
    holding = [path for path in local if tmpdir == path or tmpdir.startswith(f"{path}/mpilaunch-")]
    return [*filter(mounts.is_local, [SHM]), *holding[:1]]


def has_followed(own_status: int | None, status: int) -> bool:
    """Return whether a rank was ended for another's crash. It has that one's status then, and nothing to add."""
    return status > SIGNAL_BASE and postmortem.was_asked_to_end(own_status or 0)


class FollowedJob(NamedTuple):
    """What an agent knows of its job."""

    request: Request
    facts: Facts
    plan: Plan
    monitor: ResourceMonitor
    watch: Watch | None = None
    compare_nodes: NodeComparison | None = None

    def make_watch(self, held: Record, roots: Sequence[int]) -> Watch:
        from mpilaunch.watch.thread import Watch  # only now, so that the job does not wait for it

        return Watch(self.request, self.facts, self.plan, held, roots)

    def explain(
        self, ending: Ending, limit: Finding | None, find_members: Callable[[], list[Process]]
    ) -> list[Finding]:
        """Say why it failed, and return what was said. This comes before cleaning, which takes evidence away."""
        step, request, found = "examine the failed job", self.request, []
        if limit:
            limit = guarded(step, partial(self._with_places, limit, find_members), request) or limit
        if not postmortem.was_asked_to_end(ending.status):
            first, kill = ending.first_failure, self.watch.oom_kill if self.watch else None
            killed_pid = first.pid if first and first.signal == signal.SIGKILL else None
            shortages = guarded(step, partial(postmortem.shortages, self.monitor, kill, killed_pid), request) or []
            found = guarded(step, partial(self._causes, ending, shortages), request) or shortages
        found += [limit] if limit else []
        found = weigh(preflight.located(found, self.facts), request.profile.table("rules"))
        messages.findings(found, self.facts, self.plan.state_dir, request.verbosity, afterwards=True)
        return found

    def _with_places(self, limit: Finding, find_members: Callable[[], list[Process]]) -> Finding:
        places = (self.watch and self.watch.picture()) or postmortem.whereabouts(find_members())
        return limit._replace(evidence=tuple(places))

    def _causes(self, ending: Ending, shortages: list[Finding]) -> list[Finding]:
        from mpilaunch.explain import causes  # a short job that succeeds does not pay for these imports

        found = causes.of(self.facts, self.plan, ending, self.monitor, shortages, self.compare_nodes)
        return causes.with_framework_advice(found, self.facts, self.plan, self.request, ending.status)


def with_cleanup(outcome: Outcome, items: Sequence[Item], request: Request) -> Outcome:
    """Say what was cleaned up, and apply --fail-on-leak."""
    messages.cleaned(items, request.verbosity)
    leaks = [item for item in items if request.fail_on_leak and _is_leak(item)]
    if leaks:
        say(f"--fail-on-leak: the job left {', '.join(item.name for item in leaks)}")
    return outcome._replace(status=outcome.status or (REFUSED if leaks else 0), items=tuple(items))


def _is_leak(item: Item) -> bool:
    """Return whether the job should have cleaned it up itself."""
    name = os.path.basename(item.name)
    is_routine = any(kind.routine and re.fullmatch(kind.routine, name) for kind in kinds.SEGMENTS)
    return item.kind is ItemKind.PROCESS or (item.kind is ItemKind.SEGMENT and item.removed and not is_routine)
