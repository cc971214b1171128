"""Whether the ranks that really run have formed one job, of the expected size."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from mpilaunch.checks import startup
from mpilaunch.errors import REFUSED
from mpilaunch.facts import gather
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, errors, weigh
from mpilaunch.model.request import Request
from mpilaunch.model.watch import RankView
from mpilaunch.processes.roles import Member
from mpilaunch.system import linux, processes
from mpilaunch.watch import judging
from mpilaunch.watch.allocation import AllocationCheck
from mpilaunch.watch.joining import JoinCheck
from mpilaunch.watch.tracker import Tracker
from mpilaunch.watch.verdicts import Verdicts

_MOST_LAUNCHES = 8


class StartCheck:
    def __init__(self, request: Request, facts: Facts, tracker: Tracker, verdicts: Verdicts) -> None:
        self._request, self._facts, self._verdicts = request, facts, verdicts
        self._unseen = UnseenLaunches(request)
        self._joining = JoinCheck(request, facts, tracker)
        self._allocation = AllocationCheck(request, facts, tracker)

    def note(self, remote_launchers: Sequence[Member]) -> None:
        if self._request.expect:
            self._unseen.note(remote_launchers)

    def step(self, ranks: Sequence[RankView]) -> None:
        ranks = self._judged(ranks)
        for launch in dict.fromkeys(rank.launch for rank in ranks):
            self._act(self._fault([rank for rank in ranks if rank.launch == launch]), launch)

    def step_here(self) -> None:
        """The checks that only this node's processes can answer."""
        if unjoined := self._joining.step():
            self._act(*unjoined)
        self._verdicts.act(self._allocation.step(), None, (), before_job=True)

    def _act(self, fault: Finding | None, launch: str) -> None:
        found = self._weighed(fault)
        if found and launch not in self._verdicts.ended_launches:
            is_error = found.severity is Severity.ERROR
            news = None if self._has_been_said(found) else found
            self._verdicts.act(news, REFUSED if is_error else None, [launch], before_job=not is_error)

    def conclude(self, seen: Sequence[RankView], *, has_succeeded: bool) -> None:
        """A short job may end between two checks. --expect takes what was seen of it, and never passes on nothing."""
        seen = self._judged(seen)
        found, expect = self._fault(seen), self._request.expect
        if expect and not found:
            found = judging.unseen(seen, self._facts, expect)
            found = self._unseen.judge(found) if found and not seen else found
        if has_succeeded:
            found = found or self._joining.conclude()
            if unused := self._allocation.conclude():
                self._verdicts.say(unused, before_job=True)
        found = self._weighed(found)
        if found and not self._has_been_said(found):
            self._verdicts.say(found, before_job=found.severity is not Severity.ERROR)
            if found.severity is Severity.ERROR:
                self._verdicts.end_with = REFUSED

    def _judged(self, ranks: Sequence[RankView]) -> list[RankView]:
        """Ranks that the program has started itself can meet --expect, but not fail it: it may count the tasks."""
        own = launchers.OWN_PROGRAM.name
        return [rank for rank in ranks if rank.launcher != own or rank.size == self._request.expect]

    def _fault(self, ranks: Sequence[RankView]) -> Finding | None:
        expect = self._request.expect
        return judging.singletons(ranks) or (judging.wrong_size(ranks, expect) if expect else None)

    def _weighed(self, found: Finding | None) -> Finding | None:
        """Return the finding with the severity that the user wants, unless its rule is off."""
        if found and self._request.expect:
            found = found._replace(severity=Severity.ERROR)
        weighed = weigh(filter(None, [found]), self._request.profile.table("rules"), strict=self._request.strict)
        return weighed[0] if weighed else None

    def _has_been_said(self, found: Finding) -> bool:
        return any(said.rule == found.rule for said in self._verdicts.findings)


class _Launch(NamedTuple):
    argv: list[str]
    environ: dict[str, str]
    directory: str


class UnseenLaunches:
    """Launches whose ranks ran on other nodes, and had ended before those could be asked.

    Their launchers ran here. So they get the checks that they would have got with mpilaunch in front of them.
    """

    def __init__(self, request: Request) -> None:
        self._request = request
        self._launches: dict[int, _Launch] = {}

    def note(self, running: Iterable[Member]) -> None:
        for member in running:
            pid = member.process.pid
            if pid not in self._launches and len(self._launches) < _MOST_LAUNCHES and not member.process.is_fork:
                self._launches[pid] = _Launch(processes.argv(pid), member.environ, linux.read_link(f"/proc/{pid}/cwd"))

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
