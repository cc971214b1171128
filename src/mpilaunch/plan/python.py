"""What injected/sitecustomize.py is to do in the job's own Python."""

from __future__ import annotations

from mpilaunch.model.facts import Facts
from mpilaunch.model.plan import Plan
from mpilaunch.model.profile import Profile
from mpilaunch.system import files

ABORT = "MPILAUNCH_ABORT"
STACK_SIGNAL = 61  # a real-time signal, far from those that libraries take


def inject(plan: Plan, facts: Facts, profile: Profile) -> None:
    wishes = {
        "abort_on_exception": (ABORT, "1", "an uncaught exception in one rank must end all ranks"),
        "stacks": ("MPILAUNCH_STACKS", str(STACK_SIGNAL), "shows where each process is when a limit ends the job"),
    }
    for key, (variable, value, reason) in wishes.items():
        if profile[f"python.{key}"] and not facts.command.container and (key != "stacks" or facts.has_limit):
            origin = profile.origin(f"python.{key}")
            paths = plan.environ["PYTHONPATH"].split(":") if plan.environ.get("PYTHONPATH") else []
            plan.set(variable, value, reason, origin, local=True)
            if files.INJECTED not in paths:
                plan.set("PYTHONPATH", ":".join([files.INJECTED, *paths]), reason, origin, local=True)
