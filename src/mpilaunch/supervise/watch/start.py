"""Whether the ranks that really run have formed one job, of the expected size."""

from __future__ import annotations

from collections.abc import Sequence

from mpilaunch.errors import REFUSED
from mpilaunch.inspection.roles import Member
from mpilaunch.model.enums import Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, weigh
from mpilaunch.model.request import Request
from mpilaunch.model.watch import RankView
from mpilaunch.rules import running
from mpilaunch.supervise.watch.unseen import UnseenLaunches
from mpilaunch.supervise.watch.verdicts import Verdicts


class StartCheck:
    def __init__(self, request: Request, facts: Facts, verdicts: Verdicts) -> None:
        self._request, self._facts, self._verdicts = request, facts, verdicts
        self._unseen = UnseenLaunches(request)

    def note(self, remote_launchers: Sequence[Member]) -> None:
        if self._request.expect:
            self._unseen.note(remote_launchers)

    def step(self, ranks: Sequence[RankView]) -> None:
        for launch in dict.fromkeys(rank.launch for rank in ranks):
            found = self._weighed(self._fault([rank for rank in ranks if rank.launch == launch]))
            if found and launch not in self._verdicts.ended_launches:
                is_error = found.severity is Severity.ERROR
                news = None if self._has_been_said(found) else found
                self._verdicts.act(news, REFUSED if is_error else None, [launch], before_job=not is_error)

    def conclude(self, seen: Sequence[RankView]) -> None:
        """A short job may end between two looks. --expect takes what was seen of it, and never passes on nothing."""
        found, expect = self._fault(seen), self._request.expect
        if expect and not found:
            found = running.unseen(seen, self._facts, expect)
            found = self._unseen.judge(found) if found and not seen else found
        found = self._weighed(found)
        if found and not self._has_been_said(found):
            self._verdicts.say(found, before_job=found.severity is not Severity.ERROR)
            if found.severity is Severity.ERROR:
                self._verdicts.end_with = REFUSED

    def _fault(self, ranks: Sequence[RankView]) -> Finding | None:
        expect = self._request.expect
        return running.singletons(ranks) or (running.wrong_size(ranks, expect) if expect else None)

    def _weighed(self, found: Finding | None) -> Finding | None:
        """Return the finding with the severity that the user wants, unless its rule is off."""
        if found and self._request.expect:
            found = found._replace(severity=Severity.ERROR)
        weighed = weigh(filter(None, [found]), self._request.profile.table("rules"), strict=self._request.strict)
        return weighed[0] if weighed else None

    def _has_been_said(self, found: Finding) -> bool:
        return any(said.rule == found.rule for said in self._verdicts.findings)
