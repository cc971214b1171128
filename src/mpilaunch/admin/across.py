"""Trying MPI_Init and an allreduce across nodes, with one rank on each."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

from mpilaunch.admin import doctor, narrowing
from mpilaunch.admin.doctor import Probe, Result
from mpilaunch.integrations import launchers, schedulers
from mpilaunch.launch import judge, trial, trial_design
from mpilaunch.model.finding import Finding
from mpilaunch.model.profile import Profile
from mpilaunch.model.request import Request
from mpilaunch.model.trial import Trial
from mpilaunch.rules import fleet as rules
from mpilaunch.state.machine import LocalMachine
from mpilaunch.text import plural

_NAME = "across nodes"


class _CannotTry(Exception):
    """No trial could be designed."""


def examine(
    hosts: Sequence[str], argv: list[str], environ: dict[str, str], profile: Profile, tell: Callable[[str], None]
) -> tuple[Probe, list[Finding]]:
    """The launcher and the program are those that `doctor` finds on this node."""
    if len(hosts) < 2:
        return Probe(_NAME, Result.SKIPPED, note="fewer than two nodes have answered with an MPI"), []
    here = doctor.examine(argv, environ, profile, tell)
    if not (here.library and here.launcher) or here.facts.is_rank:
        why = "this is a rank" if here.facts.is_rank else "this node has no MPI with a launcher to start it"
        return Probe(_NAME, Result.SKIPPED, note=why), []
    program = launchers.alone(here.facts.command, here.facts.command.programs[0], environ)
    profile = profile.changed({"verify.mode": "auto", "mpi.allow_root": True, "nodes.wrap": True}, "doctor")
    results: dict[tuple[str, ...], Trial] = {}

    def passes(group: Sequence[str]) -> bool:
        tell(f"trying MPI across {plural(len(group), 'node')}")
        results[tuple(group)] = _try(here.launcher, group, program, environ, profile)
        return results[tuple(group)].passed

    try:
        suspects = narrowing.suspects(hosts, passes)
    except _CannotTry:
        return Probe(_NAME, Result.SKIPPED, note="this launch cannot be tried"), []
    findings = [rules.cannot_join(each, results[each.failed_with], len(hosts)) for each in suspects]
    return Probe(_NAME, Result.FAILED if findings else Result.PASSED, results[tuple(hosts)].seconds), findings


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
    return trial.run(facts, designed, profile)[0]
