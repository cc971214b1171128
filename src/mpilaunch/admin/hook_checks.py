"""Judging the state of the hooks."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from mpilaunch import units
from mpilaunch.admin import protocol
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.site import HookFailures, HookState
from mpilaunch.text import plural

_RECENT_SECONDS = 3600


def failed_runs(failures: Mapping[str, HookFailures]) -> Iterator[Finding]:
    for hook, (times, seconds) in failures.items():
        if seconds < _RECENT_SECONDS:
            ago = units.format_duration(max(round(seconds), 1))
            message = f"the {hook} has failed {plural(times, 'time')} since this node started, last {ago} ago"
            yield finding("hook-failed", Severity.WARNING, message)


def check(states: Sequence[HookState], *, has_early_prolog: bool) -> Iterator[Finding]:
    file = protocol.CONFIGURATION_NAME
    for each in states:
        if not each.installed and (each.configured or each.in_effect):
            message = f"the scheduler is told to run {each.path}, which is missing or not mpilaunch's"
            yield finding("hook-failed", Severity.ERROR, message, fix="run `mpilaunch slurm install` on this node")
        elif not each.installed:
            yield finding("hook-inactive", Severity.ERROR, f"there is no {each.hook} at {each.path}")
        elif each.hazard and not each.configured:
            message = f"the {each.hook} is left out, so jobs get neither a private TMPDIR nor the profile's variables"
            yield finding(
                "hook-inactive", Severity.INFO, message, each.hazard, fix="have jobs call mpilaunch themselves"
            )
        elif not each.configured:
            message = f"the {each.hook} is installed, but not configured"
            yield finding("hook-inactive", Severity.ERROR, message, fix=f"add {each.line} to {file}")
        elif each.in_effect is False:
            message, fix = f"the scheduler does not run the {each.hook} yet", f"run `{protocol.RELOAD_COMMAND}`"
            yield finding("hook-inactive", Severity.ERROR, message, fix=fix)
        if each.hazard and each.configured:
            message, fix = f"the {each.hook} may make jobs fail", f"take {each.line} out of {file}"
            yield finding("hook-failed", Severity.WARNING, message, each.hazard, fix=fix)
        if each.outlasted_limit:
            limit = units.format_duration(each.outlasted_limit)
            message = f"if its Python hangs, the {each.hook} outlasts the scheduler's {limit}, which drains the node"
            yield finding("hook-failed", Severity.WARNING, message, fix="run `mpilaunch slurm install` again")
        if each.fault:
            fix = "mend that, or run `mpilaunch slurm install` again"
            yield finding("hook-failed", Severity.ERROR, f"the {each.hook} cannot work", each.fault, fix=fix)
    if skipped := dict.fromkeys(line for each in states for line in each.skipped):
        yield finding("profile-skipped", Severity.ERROR, "the hooks work without a faulty file", *skipped)
    yield from failed_runs({each.hook: each.failures for each in states if each.failures})
    if any(each.is_outdated for each in states):
        message = "an earlier release wrote these scripts; they work, but log nothing if mpilaunch cannot start"
        yield finding("hook-inactive", Severity.INFO, message, fix="run `mpilaunch slurm install` again")
    if not has_early_prolog and any(each.configured for each in states):
        message = "jobs of several nodes get no private TMPDIR"
        yield finding("hook-inactive", Severity.INFO, message, fix=f"add {protocol.EARLY_PROLOG} to {file}")
