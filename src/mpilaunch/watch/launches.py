"""Launchers that wait for something which will not come: their own step's CPUs, or a node that does not report."""

from __future__ import annotations

from collections.abc import Sequence

from mpilaunch.integrations import launchers
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Request
from mpilaunch.model.watch import JoinState
from mpilaunch.processes import roles
from mpilaunch.processes.roles import Member
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import processes
from mpilaunch.watch import answer, judging
from mpilaunch.watch.tracker import Tracker
from mpilaunch.watch.verdicts import Verdicts

_MOST_QUESTIONS = 3  # to a scheduler, which a farm of waiting steps must not flood


class LaunchCheck:
    def __init__(self, request: Request, facts: Facts, tracker: Tracker, verdicts: Verdicts) -> None:
        self._request, self._facts, self._tracker, self._verdicts = request, facts, tracker, verdicts
        self._asked: set[int] = set()
        self._has_tried_logins = False

    def step(self, running_launchers: Sequence[Member]) -> None:
        for member in running_launchers:
            if member.process.name in launchers.REMOTE_PROCESS_NAMES:
                self._check_queue(member)
            elif member.process.age > self._request.profile["verify.timeout"] / 2 and not self._has_tried_logins:
                self._has_tried_logins = True
                self._check_logins()

    def _check_queue(self, launcher: Member) -> None:
        """Such a launcher forks a helper once it has been given its resources."""
        pid = launcher.process.pid
        has_started = any(member.process.ppid == pid for member in self._tracker.members.values())
        if has_started or pid in self._asked or len(self._asked) >= _MOST_QUESTIONS:
            return
        if self._facts.is_rank and pid not in processes.descendants(*self._tracker.roots):
            return  # its own rank's agent will see to it
        self._asked.add(pid)
        machine = LocalMachine(launcher.environ)
        found = launchers.behind(launcher.process.name, "", machine).blocker(processes.argv(pid), machine)
        # It may have started while the scheduler was asked.
        if found and processes.descendants(pid) <= {pid} and processes.is_alive(pid, launcher.process.start):
            self._verdicts.act(found, None, ())

    def _check_logins(self) -> None:
        facts, ranks, members = self._facts, self._tracker.ranks, list(self._tracker.members.values())
        has_formed = judging.is_all_here(ranks) or any(rank.join_state is JoinState.JOINED for rank in ranks)
        if has_formed or not facts.spans_nodes or self._request.profile["verify.mode"] == "never":
            return
        machine = LocalMachine(facts.environ | dict(facts.command.head.variables))
        logins = launchers.get(facts.command.launcher).logins(facts, machine)
        peers = answer.peers(members)
        carriers = [member.process.pid for member in members if member.process.name in roles.CARRIERS]
        if not logins or len(peers) >= len(logins.hosts):
            return
        if not carriers and (self._tracker.seen or peers):
            return  # the launch has got somewhere, and no login is under way
        if carriers:
            # The list may name more hosts than the job needs, and the launcher leaves those alone.
            named = {word.rpartition("@")[2] for pid in carriers for word in processes.argv(pid)}
            logins = logins._replace(hosts=[host for host in logins.hosts if host.rpartition("@")[2] in named])
        from mpilaunch.watch import reach  # a launch that works does not pay for this import

        # With no node connected, and none at fault in an earlier step, only the way back is left.
        found = reach.check(logins, machine.environ, has_failed_to_report=not peers)
        if len(answer.peers(list(self._tracker.members.values()))) <= len(peers):
            for finding in found:
                self._verdicts.act(finding, None, ())
