"""Deciding what a failed trial means.

A failure refuses the job only with a control: the same trial, without mpilaunch's changes, must fail too.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from mpilaunch.inspection import node
from mpilaunch.launch import trial
from mpilaunch.launch.judge import Judged
from mpilaunch.launch.narrowing import Narrowing
from mpilaunch.launch.trial_design import Design
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.machine import Node
from mpilaunch.model.profile import Profile
from mpilaunch.model.program import InspectedProgram
from mpilaunch.model.trial import Trial
from mpilaunch.rules import trial as rules
from mpilaunch.rules import values
from mpilaunch.state.machine import LocalMachine


class Verdict(NamedTuple):
    fault: Finding | None
    output: str = ""
    is_ours: bool = False  # it fails only with the plan's changes
    was_chance: bool = False


def try_out(
    judged: Judged, inspected: InspectedProgram, designed: Design, profile: Profile, *, seeks_cause: bool
) -> Verdict:
    facts, plan, _ = judged
    result, output = trial.run(facts, designed, profile)
    fault = rules.judge(facts, inspected, result, plan.environ)
    if not fault:
        return Verdict(None, output)
    if not (rules.needs_control(result) and trial.run(facts, designed, profile, bare=True)[0].passed):
        if seeks_cause:
            fault = with_cause(fault, result, facts, inspected, profile, everywhere=designed.everywhere)
        return Verdict(fault)
    if result.status is not None and trial.run(facts, designed, profile)[0].passed:
        return Verdict(fault, was_chance=True)
    return Verdict(rules.changes_dropped(fault), is_ours=True)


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
    if profile.table("rules").get(fault.rule) == "off" or not rules.may_be_a_setting(fault, failed):
        return fault
    search = Narrowing(facts, inspected, profile, everywhere=everywhere, tell=tell)
    culprits = search.culprits(failed, timeouts * profile["verify.timeout"])
    if not culprits:
        return fault
    environ, names = facts.variables(facts.environ), {each.name for each in culprits.settings}
    here = node.with_devices(facts.node or Node(), facts, LocalMachine(environ), thorough=True)
    misfits = [each.finding for each in values.misfits(facts, here, environ) if not names.isdisjoint(each.names)]
    return rules.with_culprits(fault, culprits, misfits)
