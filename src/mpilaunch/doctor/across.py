"""Trying MPI across nodes with one rank on each, and finding by halving the nodes that make it fail.

A node may fail by itself, or only with others, as when its network is at fault. The second kind ends in a pair
whose nodes each pass alone, and a third node then tells which of the two it is.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

from mpilaunch.doctor import examination, fleet
from mpilaunch.doctor.examination import Probe, ProbeResult
from mpilaunch.facts import judge
from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model.finding import Finding
from mpilaunch.model.request import Profile, Request
from mpilaunch.model.site import Suspects
from mpilaunch.model.trial import Trial
from mpilaunch.state.machine import LocalMachine
from mpilaunch.text import plural
from mpilaunch.trial import running, trial_design

_NAME = "across nodes"
Group = tuple[str, ...]
MAX_TRIALS = 48  # enough for two faulty nodes among a thousand
_MAX_FAILURES = 24  # each may take a trial's whole time limit


class _CannotTry(Exception):
    """No trial could be designed."""


def examine(
    hosts: Sequence[str], argv: list[str], environ: dict[str, str], profile: Profile, tell: Callable[[str], None]
) -> tuple[Probe, list[Finding]]:
    """The launcher and the program are those that `doctor` finds on this node."""
    if len(hosts) < 2:
        return Probe(_NAME, ProbeResult.SKIPPED, note="fewer than two nodes have answered with an MPI"), []
    here = examination.examine(argv, environ, profile, tell)
    if not (here.library and here.launcher) or here.facts.is_rank:
        why = "this is a rank" if here.facts.is_rank else "this node has no MPI with a launcher to start it"
        return Probe(_NAME, ProbeResult.SKIPPED, note=why), []
    program = launchers.alone(here.facts.command, here.facts.command.programs[0], environ)
    profile = profile.changed({"verify.mode": "auto", "mpi.allow_root": True, "nodes.wrap": True}, "doctor")
    results: dict[tuple[str, ...], Trial] = {}

    def passes(group: Sequence[str]) -> bool:
        tell(f"trying MPI across {plural(len(group), 'node')}")
        results[tuple(group)] = _try(here.launcher, group, program, environ, profile)
        return results[tuple(group)].passed

    try:
        suspects = suspect_nodes(hosts, passes)
    except _CannotTry:
        return Probe(_NAME, ProbeResult.SKIPPED, note="this launch cannot be tried"), []
    findings = [fleet.cannot_join(suspect, results[suspect.failed_with], len(hosts)) for suspect in suspects]
    return Probe(_NAME, ProbeResult.FAILED if findings else ProbeResult.PASSED, results[tuple(hosts)].seconds), findings


def _try(launcher: str, hosts: Sequence[str], program: list[str], environ: dict[str, str], profile: Profile) -> Trial:
    machine = LocalMachine(environ)
    kind = launchers.behind("mpirun", launcher, machine)
    # Called by its path, a launcher may put its own directory first in PATH, and so find another srun than a job would.
    if schedulers.allocation(environ).id and machine.which(os.path.basename(launcher)) == launcher:
        launcher = os.path.basename(launcher)
    argv = [launcher, *kind.options_for_one_rank_on_each(hosts), *program]
    facts = judge.judge(Request(argv, environ, profile, dry_run=True)).facts
    designed = trial_design.design(facts, facts.programs[0], everywhere=True) if facts.programs else None
    if not designed:
        raise _CannotTry
    return running.run(facts, designed, profile)[0]


class _OutOfTrials(Exception):
    pass


def suspect_nodes(hosts: Sequence[str], passes: Callable[[Sequence[str]], bool]) -> list[Suspects]:
    search = _Search(tuple(hosts), passes)
    return [] if search.passes(tuple(hosts)) else list(search.within(tuple(hosts)))


def _halves(group: Group) -> tuple[Group, Group]:
    return group[: len(group) // 2], group[len(group) // 2 :]


def _smallest(group: Group, fails: Callable[[Group], bool]) -> Group:
    """Halve it for as long as one of the halves still fails."""
    while len(group) > 1 and (half := next(filter(fails, _halves(group)), None)):
        group = half
    return group


class _Search:
    def __init__(self, hosts: Group, passes: Callable[[Sequence[str]], bool]) -> None:
        self._hosts, self._passes = hosts, passes
        self._results: dict[Group, bool] = {}

    def passes(self, group: Group) -> bool:
        if group not in self._results:
            if len(self._results) >= MAX_TRIALS or list(self._results.values()).count(False) >= _MAX_FAILURES:
                raise _OutOfTrials
            self._results[group] = self._passes(group)
        return self._results[group]

    def within(self, group: Group) -> Iterator[Suspects]:
        """The group is known to fail."""
        if len(group) == 1:
            yield Suspects(group, group)
            return
        try:
            failing = [half for half in _halves(group) if not self.passes(half)]
            if not failing:
                yield self._between(*_halves(group))
        except _OutOfTrials:
            yield Suspects(group, group)
            return
        for half in failing:
            yield from self.within(half)

    def _between(self, first: Group, second: Group) -> Suspects:
        """Each side passes alone, and they fail together."""
        first = _smallest(first, lambda part: not self.passes(part + second))
        second = _smallest(second, lambda part: not self.passes(first + part))
        both = first + second
        proven = [host for group, passed in self._results.items() if passed and len(group) > 1 for host in group]
        third = next((host for host in (*proven, *self._hosts) if host not in both), None)
        if third and len(both) == 2:
            failing = tuple(host for host in both if not self.passes((host, third)))
            return Suspects(failing or both, both)
        return Suspects(both, both)
