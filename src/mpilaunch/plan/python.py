"""Which processes get the hook, injected/hook/sitecustomize.py, and what it is to do in them.

It travels in PYTHONPATH, which scripts read and extend. So it is added only where the next program of the job's own
is a Python interpreter, in which it takes itself out again.
"""

from __future__ import annotations

from mpilaunch.injected.hook import sitecustomize as hook
from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Hint, Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Draft
from mpilaunch.model.request import Profile

KEYS = ("python.stacks", "python.abort_on_exception")


def _directory(facts: Facts) -> str:
    return f"{facts.injected}/hook"


def withdraw(plan: Draft, facts: Facts) -> None:
    """An mpilaunch above may have meant it for this command, and this one knows better what that is."""
    if hook.VARIABLE not in plan.environ:
        return
    wanted, reason = plan.environ[hook.VARIABLE].split(","), "it was an outer mpilaunch's"
    if "PYTHONPATH" in plan.environ:
        original = hook.path_without_hook(plan.environ["PYTHONPATH"], wanted, _directory(facts))
        plan.set("PYTHONPATH", original, reason, "mpilaunch")
    plan.set(hook.VARIABLE, None, reason, "mpilaunch")


def may_have_hook(facts: Facts) -> bool:
    """Whether nothing but a Python interpreter would get the variables that the command is given."""
    # An mpirun also gives them to the programs that its ranks spawn, which may be anything.
    may_spawn = launchers.get(facts.command.launcher).is_mpirun and Hint.SPAWNS in facts.hints
    return facts.starts_python and not may_spawn


def inject(plan: Draft, facts: Facts, profile: Profile) -> None:
    """Call it once the command line is settled."""
    wanted = _wanted(facts, profile)
    if not (wanted and _reaches_python(plan, facts)):
        return
    if launchers.get(facts.command.launcher).runs_python:
        wanted.append(hook.LAUNCHER)
    theirs = plan.environ.get("PYTHONPATH")
    if theirs == "":
        wanted.append(hook.WAS_EMPTY)
    origin = profile.origin("python.abort_on_exception" if hook.ABORT in wanted else "python.stacks")
    reason = "tells of a fatal exception; Python takes it out again at once"
    plan.set("PYTHONPATH", ":".join(filter(None, [_directory(facts), theirs])), reason, origin, local=True)
    plan.set(hook.VARIABLE, ",".join(wanted), reason, origin, local=True)


def _wanted(facts: Facts, profile: Profile) -> list[str]:
    wanted = [hook.ABORT] if profile["python.abort_on_exception"] else []
    if profile["python.stacks"] and facts.is_watched:
        wanted.append(hook.EXCEPTION)
        has_ranks = facts.position is not Position.SINGLETON
        if has_ranks:
            wanted.append(hook.RANK)
        if has_ranks or facts.has_limit:
            wanted.append(hook.ANY_TRACER if profile["watch.any_tracer"] else hook.OUR_TRACER)
    return wanted


def _reaches_python(plan: Draft, facts: Facts) -> bool:
    if facts.position is Position.DAEMON:
        return True  # where it would not, the first node has switched the keys off
    launcher = launchers.get(facts.command.launcher)
    has_wrapped_ranks = tuple(plan.argv) != facts.command.argv  # each of those adds its own
    # Another node may lack the hook, and there its directory would stay in PYTHONPATH.
    may_travel = not facts.is_confined and launcher.forwards_environment and not launcher.runs_python
    return may_have_hook(facts) and not has_wrapped_ranks and not may_travel
