"""Deciding what a failed trial means.

A failure refuses the job only with a control: the same trial, without mpilaunch's changes, must fail too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from mpilaunch.checks import values
from mpilaunch.facts import node
from mpilaunch.facts.judge import Judged
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.machine import Node
from mpilaunch.model.program import InspectedProgram
from mpilaunch.model.request import Profile
from mpilaunch.model.trial import Trial
from mpilaunch.state.machine import LocalMachine
from mpilaunch.trial import judging, running
from mpilaunch.trial.narrowing import Narrowing
from mpilaunch.trial.trial_design import Design


class TrialVerdict(NamedTuple):
    fault: Finding | None
    output: str = ""
    is_ours: bool = False  # it fails only with the plan's changes
    was_chance: bool = False


def try_out(
    judged: Judged, inspected: InspectedProgram, designed: Design, profile: Profile, *, seeks_cause: bool
) -> TrialVerdict:
    facts, plan, _ = judged
    result, output = running.run(facts, designed, profile)
    fault = judging.judge(facts, inspected, result, plan.environ)
    if not fault:
        return TrialVerdict(None, output)
    if not (judging.needs_control(result) and running.run(facts, designed, profile, bare=True)[0].passed):
        if seeks_cause:
            fault = with_cause(fault, result, facts, inspected, profile, everywhere=designed.everywhere)
        return TrialVerdict(fault)
    if result.status is not None and running.run(facts, designed, profile)[0].passed:
        return TrialVerdict(fault, was_chance=True)
    return TrialVerdict(judging.changes_dropped(fault), is_ours=True)


def with_cause(
    fault: Finding,
    failed: Trial,
    facts: Facts,
    inspected: InspectedProgram,
    profile: Profile,
    *,
    everywhere: bool = False,
    timeouts: int = 1,
    tell: Callable[[str], None] = lambda step: None,
) -> Finding:
    """Name the user's setting behind a failed trial, if there is one. That takes up to `timeouts` times the timeout."""
    if profile.table("rules").get(fault.rule) == "off" or not judging.may_be_a_setting(fault, failed):
        return fault
    search = Narrowing(facts, inspected, profile, everywhere=everywhere, tell=tell)
    culprits = search.culprits(failed, timeouts * profile["verify.timeout"])
    if not culprits:
        return fault
    environ, names = facts.variables(facts.environ), {suspect.name for suspect in culprits.settings}
    here = node.with_devices(facts.node or Node(), facts, LocalMachine(environ), thorough=True)
    misfits = [misfit.finding for misfit in values.misfits(facts, here, environ) if not names.isdisjoint(misfit.names)]
    return judging.with_culprits(fault, culprits, misfits)
