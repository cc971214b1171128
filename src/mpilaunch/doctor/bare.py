"""What `doctor` tells of faults that a wrapped job never meets, or meets only with some programs."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator

from mpilaunch import units
from mpilaunch.model.catalogue import RULES
from mpilaunch.model.enums import Hint, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import SHM
from mpilaunch.model.plan import Change, Plan
from mpilaunch.model.request import Profile

# Other checks tell of these repairs, or they are made just in case.
_TOLD_ELSEWHERE = ("cma-denied", "tmpdir-too-long")


def check(facts: Facts, plan: Plan, profile: Profile, *, has_command: bool) -> list[Finding]:
    return [*_long_tmpdir(facts, plan, profile), *_repairs(plan), *_small_shm(facts, plan, profile, has_command)]


def _long_tmpdir(facts: Facts, plan: Plan, profile: Profile) -> Iterator[Finding]:
    length, limit = len(os.fsencode(facts.environ.get("TMPDIR", ""))), profile["tmpdir.max_length"]
    if length > limit >= len(os.fsencode(plan.environ.get("TMPDIR", ""))):
        message = f"TMPDIR has {length} bytes, so without mpilaunch, multiprocessing and PyTorch cannot make sockets"
        yield finding("tmpdir-too-long", Severity.WARNING, message, "mpilaunch repairs it, with a short link")


def _repairs(plan: Plan) -> Iterator[Finding]:
    """A change whose origin is a rule keeps that rule's failure from happening."""
    by_rule: dict[str, list[Change]] = {}
    for change in plan.changes:
        if change.origin in RULES and change.origin not in _TOLD_ELSEWHERE:
            by_rule.setdefault(change.origin, []).append(change)
    for rule, changes in by_rule.items():
        removed = [change.name for change in changes if change.value is None]
        steps = [f"sets {change.name}={shlex.quote(change.value)}" for change in changes if change.value is not None]
        steps += [f"removes {', '.join(removed[:4])}{' and more' if removed[4:] else ''}"] if removed else []
        message = f"without mpilaunch, a job may fail here: {changes[0].reason}"
        yield finding(rule, Severity.INFO, message, RULES[rule].what, f"mpilaunch repairs it: it {' and '.join(steps)}")


def _small_shm(facts: Facts, plan: Plan, profile: Profile, has_command: bool) -> Iterator[Finding]:
    """A launch is warned only if its program shows a need, but a node has to suit any program of its profile."""
    shm, wanted = facts.disks[SHM], profile["shm.wanted"]
    is_told = any(finding.rule == "shm-too-small" for finding in plan.findings)
    if shm.free < wanted and not (is_told or shm.stalled):
        message = (
            f"{SHM} has only {units.format_size(shm.free)} free, and the profile wants {units.format_size(wanted)}"
        )
        evidence = "loader workers and NCCL may exhaust it, and mpilaunch cannot move their segments"
        is_spared = has_command and facts.is_visible and Hint.NEEDS_SHARED_MEMORY not in facts.hints
        yield finding("shm-too-small", Severity.INFO if is_spared else Severity.WARNING, message, evidence)
