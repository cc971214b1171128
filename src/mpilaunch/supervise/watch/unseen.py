"""Judging a launch whose ranks ran on other nodes, and had ended before those could be asked.

Its launcher ran here. So it gets the checks that it would have got with mpilaunch in front of it.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import NamedTuple

from mpilaunch.inspection import gather
from mpilaunch.inspection.roles import Member
from mpilaunch.model.finding import Finding, errors
from mpilaunch.model.request import Request
from mpilaunch.rules import startup
from mpilaunch.system import linux, processes

_MOST_LAUNCHES = 8


class _Launch(NamedTuple):
    argv: list[str]
    environ: dict[str, str]
    directory: str


class UnseenLaunches:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._launches: dict[int, _Launch] = {}

    def note(self, launchers: Iterable[Member]) -> None:
        for each in launchers:
            pid = each.process.pid
            if pid not in self._launches and len(self._launches) < _MOST_LAUNCHES and not each.process.is_fork:
                self._launches[pid] = _Launch(processes.argv(pid), each.environ, linux.read_link(f"/proc/{pid}/cwd"))

    def judge(self, otherwise: Finding) -> Finding | None:
        """None if one of them provably formed a job of the expected size."""
        faults: list[Finding] = []
        for launch in self._launches.values():
            try:
                found = self._check(launch)
            except (LookupError, OSError):  # it had gone before it was read
                continue
            if found == []:
                return None
            faults += errors(found or ())
        return faults[0] if faults else otherwise

    def _check(self, launch: _Launch) -> list[Finding] | None:
        """None if its command line does not tell its size."""
        own = os.getcwd()
        os.chdir(launch.directory)
        try:
            facts = gather.facts(Request(launch.argv, launch.environ, self._request.profile, self._request.expect))
        finally:
            os.chdir(own)
        return startup.check(facts, launch.environ) if facts.size and facts.programs else None
