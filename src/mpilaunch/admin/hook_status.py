"""What `mpilaunch slurm status` finds out: whether each hook is installed, configured and working."""

from __future__ import annotations

import glob
import os

from mpilaunch.admin import hook_failures, hook_script, install
from mpilaunch.errors import Error
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers.hooks import Hooks
from mpilaunch.model.profile import Profile
from mpilaunch.model.site import HookState
from mpilaunch.profile import lookup, sources
from mpilaunch.system import commands, files, linux

_NOBODY = 65534
_START_SECONDS = 10


def directory_in_use(hooks: Hooks, machine: Machine) -> str:
    entries = [entry for hook in hooks.settings for entry in hooks.configured(hook, machine)]
    own = [path for entry in entries for path in glob.glob(entry) if hook_script.read(path)]
    if own:
        return os.path.dirname(os.path.realpath(own[0]))
    # Scripts that have gone missing are known only by their names.
    missing = [each for each in entries if os.path.basename(each) == "task-prolog" and not os.path.lexists(each)]
    return os.path.dirname(missing[0]) if missing else hooks.usual_directory


def gather(hooks: Hooks, directory: str, machine: Machine) -> list[HookState]:
    failures, states = hook_failures.read(), []
    has_controller = True
    for hook, key in hooks.settings.items():
        path = os.path.join(directory, hook)
        script = hook_script.read(path)
        running = hooks.in_effect(hook, machine) if has_controller else None
        has_controller = running is not None
        states.append(
            HookState(
                hook,
                path,
                f"{key}={path}",
                installed=bool(script),
                configured=any(install.runs(entry, path) for entry in hooks.configured(hook, machine)),
                in_effect=None if running is None else any(install.runs(entry, path) for entry in running),
                fault=_fault(hook, path, script) if script else "",
                skipped=_skipped(script) if script else (),
                log_only=bool(script and "--log-only" in script.options),
                chained=tuple(script.chained if script else ()),
                is_outdated=bool(script and not script.reports_failures),
                failures=failures.get(hook),
                hazard=hooks.hazard(hook, machine),
                outlasted_limit=_outlasted(script, hooks.time_limit(hook, machine)) if script else None,
            )
        )
    return states


def _outlasted(script: hook_script.Installed, limit: int | None) -> int | None:
    return limit if limit and (script.kill_seconds or limit) >= limit else None


def _fault(hook: str, path: str, script: hook_script.Installed) -> str:
    """The script is never run, since it would run the site's own hooks."""
    for each in (path, *(chained for chained in script.chained if not hook_script.is_pattern(chained))):
        if not (os.path.isfile(each) and os.stat(each).st_mode & (0o001 if hook == "task-prolog" else 0o111)):
            return f"{each} cannot be run"
    if os.geteuid() == 0 and (weak := files.not_roots(path) or files.not_roots(script.python)):
        return f"others than root can change {weak}"
    if failure := _start_failure(hook, script.python):
        return f"{script.python} cannot run mpilaunch: {failure}"
    try:
        _profile(script)
    except Error as error:
        return error.lines[0]
    log = _value(script, "--log")
    if log and hook != "task-prolog" and not os.path.isdir(os.path.dirname(log)):
        return f"there is no directory for its log, {log}"
    return ""


def _skipped(script: hook_script.Installed) -> tuple[str, ...]:
    try:
        return tuple(line for each in _profile(script).findings for line in each.evidence)
    except Error:  # then the hook cannot work at all
        return ()


def _profile(script: hook_script.Installed) -> Profile:
    return lookup.load(_value(script, "--profile"), {}, reading=sources.Reading(trusted=os.geteuid() == 0))


def _value(script: hook_script.Installed, option: str) -> str | None:
    return dict(zip(script.options, script.options[1:])).get(option)


def _start_failure(hook: str, python: str) -> str:
    """The task prolog has to start for any user."""

    def start() -> str:
        for fd in range(3):  # the child has none open, and a helper's pipes must not take their numbers
            if not os.path.lexists(f"/proc/self/fd/{fd}"):
                os.open(os.devnull, os.O_RDWR)
        if hook == "task-prolog" and os.geteuid() == 0:
            os.setgroups([])
            linux.become(_NOBODY, _NOBODY)
        return commands.failure_of([python, "-I", "-m", "mpilaunch", "slurm", "--help"], {}, _START_SECONDS)

    if not python:
        return "the script has been edited, and calls no Python"
    failure = linux.in_child(start, _START_SECONDS + 2)
    return "it did not answer" if failure is None else failure
