"""What `mpilaunch slurm status` finds out: whether each hook is installed, configured and working."""

from __future__ import annotations

import glob
import json
import os
from collections.abc import Iterator, Mapping, Sequence

from mpilaunch import units
from mpilaunch.errors import Error
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.enums import Severity
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.site import HookFailures, HookState
from mpilaunch.profile import lookup, sources
from mpilaunch.slurm_hooks import hook_failures, hook_script, install, protocol
from mpilaunch.system import commands, files, linux
from mpilaunch.text import plural

_NOBODY = 65534
_START_SECONDS = 10
_RECENT_SECONDS = 3600


def directory_in_use(machine: Machine) -> str:
    entries = [entry for hook in protocol.KEYS for entry in protocol.configured(hook, machine)]
    own = [path for entry in entries for path in glob.glob(entry) if hook_script.read(path)]
    if own:
        return os.path.dirname(os.path.realpath(own[0]))
    # Scripts that have gone missing are known only by their names.
    missing = [entry for entry in entries if os.path.basename(entry) == "task-prolog" and not os.path.lexists(entry)]
    return os.path.dirname(missing[0]) if missing else protocol.USUAL_DIRECTORY


def gather(directory: str, machine: Machine) -> list[HookState]:
    failures, states = hook_failures.read(), []
    has_controller = True
    for hook, key in protocol.KEYS.items():
        path = os.path.join(directory, hook)
        script = hook_script.read(path)
        running = protocol.in_effect(hook, machine) if has_controller else None
        has_controller = running is not None
        fault, skipped = _check(hook, path, script) if script else ("", ())
        states.append(
            HookState(
                hook,
                path,
                f"{key}={path}",
                installed=bool(script),
                configured=any(install.runs(entry, path) for entry in protocol.configured(hook, machine)),
                in_effect=None if running is None else any(install.runs(entry, path) for entry in running),
                fault=fault,
                skipped=skipped,
                log_only=bool(script and "--log-only" in script.options),
                chained=tuple(script.chained if script else ()),
                is_outdated=bool(script and not script.reports_failures),
                failures=failures.get(hook),
                hazard=protocol.hazard(hook, machine),
                outlasted_limit=_outlasted(script, protocol.time_limit(hook, machine)) if script else None,
            )
        )
    return states


def _outlasted(script: hook_script.InstalledHook, limit: int | None) -> int | None:
    return limit if limit and (script.kill_seconds or limit) >= limit else None


def _check(hook: str, path: str, script: hook_script.InstalledHook) -> tuple[str, tuple[str, ...]]:
    """Why the hook cannot work, and the faults of profile files that it works without."""
    if fault := _script_fault(hook, path, script):
        return fault, ()  # root must not open a file that an untrusted script names
    values = dict(zip(script.options, script.options[1:]))
    name = values.get("--profile")
    fault, skipped = _profile_faults(name)
    if hook == "task-prolog" and os.geteuid() == 0 and not (fault or skipped):
        fault, skipped = _profile_faults_for_users(name)
    log = values.get("--log", "") if hook != "task-prolog" else ""
    return fault or (log and _log_fault(log)), skipped


def _profile_faults(name: str | None) -> tuple[str, tuple[str, ...]]:
    try:
        profile = lookup.load(name, {}, reading=sources.ProfileReader(trusted=os.geteuid() == 0))
    except Error as error:
        return error.lines[0], ()
    return "", tuple(line for finding in profile.findings for line in finding.evidence)


def _profile_faults_for_users(name: str | None) -> tuple[str, tuple[str, ...]]:
    """The task prolog reads its profile as the job's user, who may be kept out of a file that root can read."""

    def read() -> str:
        _become_nobody()
        return json.dumps(_profile_faults(name))

    answer = linux.in_child(read, _START_SECONDS)
    fault, skipped = json.loads(answer) if answer else ("reading its profile does not finish", [])
    return fault and f"for users, {fault}", tuple(f"for users, {line}" for line in skipped)


def _log_fault(path: str) -> str:
    if os.path.isdir(path):
        return f"its log, {path}, is a directory"
    return "" if os.path.isdir(os.path.dirname(path)) else f"there is no directory for its log, {path}"


def _become_nobody() -> None:
    os.setgroups([])
    linux.become(_NOBODY, _NOBODY)


def _script_fault(hook: str, path: str, script: hook_script.InstalledHook) -> str:
    """The script is never run, since it would run the site's own hooks."""
    for program in (path, *(chained for chained in script.chained if not hook_script.is_pattern(chained))):
        if not (os.path.isfile(program) and os.stat(program).st_mode & (0o001 if hook == "task-prolog" else 0o111)):
            return f"{program} cannot be run"
    if hook == "task-prolog" and (closed := files.closed_to_others(path)):
        return f"tasks fail for the users whom the mode of {closed} keeps out"
    if os.geteuid() == 0 and (weak := files.not_roots(path) or files.not_roots(script.python)):
        return f"others than root can change {weak}"
    if failure := _start_failure(hook, script.python):
        return f"{script.python} cannot run mpilaunch: {failure}"
    return ""


def _start_failure(hook: str, python: str) -> str:
    """The task prolog has to start for any user."""

    def start() -> str:
        for fd in range(3):  # the child has none open, and a helper's pipes must not take their numbers
            if not os.path.lexists(f"/proc/self/fd/{fd}"):
                os.open(os.devnull, os.O_RDWR)
        if hook == "task-prolog" and os.geteuid() == 0:
            _become_nobody()
        return commands.failure_of([python, "-I", "-m", "mpilaunch", "slurm", "--help"], {}, _START_SECONDS)

    if not python:
        return "the script has been edited, and calls no Python"
    failure = linux.in_child(start, _START_SECONDS + 2)
    return "it did not answer" if failure is None else failure


def failed_runs(failures: Mapping[str, HookFailures]) -> Iterator[Finding]:
    for hook, (times, seconds) in failures.items():
        if seconds < _RECENT_SECONDS:
            ago = units.format_duration(max(round(seconds), 1))
            message = f"the {hook} has failed {plural(times, 'time')} since this node started, last {ago} ago"
            yield finding("hook-failed", Severity.WARNING, message)


def check(states: Sequence[HookState], *, has_early_prolog: bool) -> Iterator[Finding]:
    file = protocol.CONFIGURATION_NAME
    for state in states:
        if not state.installed and (state.configured or state.in_effect):
            message = f"the scheduler is told to run {state.path}, which is missing or not mpilaunch's"
            yield finding("hook-failed", Severity.ERROR, message, fix="run `mpilaunch slurm install` on this node")
        elif not state.installed:
            yield finding("hook-inactive", Severity.ERROR, f"there is no {state.hook} at {state.path}")
        elif state.hazard and not state.configured:
            message = f"the {state.hook} is left out, so jobs get neither a private TMPDIR nor the profile's variables"
            yield finding(
                "hook-inactive", Severity.INFO, message, state.hazard, fix="have jobs call mpilaunch themselves"
            )
        elif not state.configured:
            message = f"the {state.hook} is installed, but not configured"
            yield finding("hook-inactive", Severity.ERROR, message, fix=f"add {state.line} to {file}")
        elif state.in_effect is False:
            message, fix = f"the scheduler does not run the {state.hook} yet", f"run `{protocol.RELOAD_COMMAND}`"
            yield finding("hook-inactive", Severity.ERROR, message, fix=fix)
        if state.hazard and state.configured:
            message, fix = f"the {state.hook} may make jobs fail", f"take {state.line} out of {file}"
            yield finding("hook-failed", Severity.WARNING, message, state.hazard, fix=fix)
        if state.outlasted_limit:
            limit = units.format_duration(state.outlasted_limit)
            message = f"if its Python hangs, the {state.hook} outlasts the scheduler's {limit}, which drains the node"
            yield finding("hook-failed", Severity.WARNING, message, fix="run `mpilaunch slurm install` again")
        if state.fault:
            fix = "mend that, or run `mpilaunch slurm install` again"
            yield finding("hook-failed", Severity.ERROR, f"the {state.hook} cannot work", state.fault, fix=fix)
    if skipped := dict.fromkeys(line for state in states for line in state.skipped):
        yield finding("profile-skipped", Severity.ERROR, "the hooks work without a faulty file", *skipped)
    yield from failed_runs({state.hook: state.failures for state in states if state.failures})
    if any(state.is_outdated for state in states):
        message = "an earlier release wrote these scripts; they work, but log nothing if mpilaunch cannot start"
        yield finding("hook-inactive", Severity.INFO, message, fix="run `mpilaunch slurm install` again")
    if not has_early_prolog and any(state.configured for state in states):
        message = "jobs of several nodes get no private TMPDIR"
        yield finding("hook-inactive", Severity.INFO, message, fix=f"add {protocol.EARLY_PROLOG} to {file}")
