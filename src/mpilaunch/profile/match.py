"""A profile's `match`: whether it is meant for this machine and this job."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property

from mpilaunch.integrations import gpus, host_lists, schedulers
from mpilaunch.integrations.schedulers.base import JobQueue
from mpilaunch.model.request import Setting
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import host

_ASKING_SECONDS = 3


class Situation:
    """Each fact is gathered only if a condition asks for it."""

    def __init__(self, environ: Mapping[str, str], requested: Callable[[], JobQueue | None]) -> None:
        self._machine, self._requested = LocalMachine(environ, timeout=_ASKING_SECONDS), requested

    @cached_property
    def _asked(self) -> JobQueue | None:
        """Of the job that the command will make, if it makes one."""
        return self._requested()

    @cached_property
    def _placement(self) -> JobQueue:
        return self._asked or schedulers.placement(self._machine)

    def holds(self, condition: str, wanted: bool | list[str]) -> bool:
        if condition == "gpu":
            return bool(gpus.present(self._machine)) == wanted
        if isinstance(wanted, bool):  # the only other such condition is `container`
            return host.in_container(self._machine.environ) == wanted
        if condition == "hostname":
            name = os.uname().nodename
            return any(
                host_lists.matches_pattern(pattern, own) for own in (name, name.partition(".")[0]) for pattern in wanted
            )
        if condition == "feature":
            actual = self._asked.features if self._asked else schedulers.node_features(self._machine)
        else:
            actual = (getattr(self._placement, condition),)
        return any(fnmatchcase(word, pattern) for word in actual if word for pattern in wanted)


def fits(settings: Mapping[str, Setting], situation: Situation) -> bool:
    """Every condition must hold, and there must be one."""
    conditions = {key[len("match.") :]: setting.value for key, setting in settings.items() if key.startswith("match.")}
    return bool(conditions) and all(situation.holds(name, wanted) for name, wanted in conditions.items())
