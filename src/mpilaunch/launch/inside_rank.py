"""A rank that has planned for itself: it adds to the node's plan, and starts or joins the node's agent."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from mpilaunch.explain.postmortem import ResourceMonitor
from mpilaunch.facts import execute, gather, judge
from mpilaunch.facts.judge import Judged
from mpilaunch.front import node_plan
from mpilaunch.front import rank as front
from mpilaunch.front.node_plan import PlanFile
from mpilaunch.integrations import frameworks, launchers
from mpilaunch.launch.fallback import Trouble, attempt
from mpilaunch.model.enums import Verbosity
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Request
from mpilaunch.output import documents, messages
from mpilaunch.plan import places
from mpilaunch.state import marker, record
from mpilaunch.state.cache import Cache
from mpilaunch.system import deadline, files, host

if TYPE_CHECKING:
    from mpilaunch.agent.aftermath import Recording
    from mpilaunch.agent.prepare import Prepared
    from mpilaunch.front.node_plan import NodePlan, Recipe

# Slurm's first task differs from the others. Beyond that, ranks that differ had better plan side by side.
_MOST_RECIPES = 2


def has_parent(request: Request, facts: Facts) -> bool:
    """Return whether mpilaunch stays as the rank's parent. That can change the status which a launcher reports."""
    return request.needs_parent or not (request.exec or launchers.of(facts).ranks_need_exec)


def run_supervised(request: Request) -> None:
    """For a rank on the node of the mpilaunch in front of its launcher, which only needs its own variables.

    This returns only if the rank has to be launched in full, as when the outer launch has no record.
    """
    try:
        judged = attempt("give this rank its variables", lambda: _plan_supervised(request))
    except Trouble:
        return
    if judged:
        execute.exec_job(judged.plan.argv, judged.plan.environ, judged.plan.limits)


def _plan_supervised(request: Request) -> Judged | None:
    facts = gather.facts(request)
    outer_record = record.path_of(facts.outer[-1]) if facts.outer else ""
    if not outer_record:
        return None
    # It is planned as a part of the outer job, and as if it could have no directories of its own.
    judged = judge.from_facts(request, facts._replace(job=facts.outer[-1], host=facts.host._replace(supervised=False)))
    messages.findings(judged.findings, facts, judged.plan.state_dir, request.verbosity)
    if judged.refused:
        return None
    if (plan_file := front.plan_file) and plan_file.is_locked:
        known = plan_file.read() or {"agent": None, "record": outer_record, "recipes": [], "is_complete": False}
        _publish(plan_file, known, _recipe(request, judged, has_parent=False))
        plan_file.unlock()
    return judged


def join_agent(request: Request, judged: Judged, prepared: Prepared, recording: Recording) -> front.Agent:
    """Start the agent first, unless another rank has. Signals must be blocked."""
    plan_file, known = _node_plan(prepared)
    stays = has_parent(request, judged.facts)
    try:
        if known and known["agent"]:
            pid, start = known["agent"]
        else:
            pid, start = _start_agent(request, judged, prepared, plan_file, recording)
        agent = front.Agent(pid, start, prepared.record.fd)
        agent.join(judged.facts.rank.info.rank, has_parent=stays)
        if known:
            prepared.record.release()  # the agent holds it for all of its ranks
        if plan_file:
            known = known or {
                "agent": (pid, start),
                "record": prepared.record.path,
                "recipes": [],
                "is_complete": False,
            }
            _publish(plan_file, known, _recipe(request, judged, has_parent=stays))
        return agent
    finally:
        if plan_file:
            plan_file.give_up()


def _node_plan(prepared: Prepared) -> tuple[PlanFile | None, NodePlan | None]:
    """Return the locked file and what it holds, or no file for a rank that is on its own."""
    plan_file = front.plan_file
    if not plan_file:
        return None, None
    with suppress(OSError), deadline.extended(node_plan.LOCK_SECONDS):
        if prepared.record.path and plan_file.lock():
            known = plan_file.read()
            # A DVM's daemon may start the same words for several jobs.
            if not known or (known["agent"] and known["record"] == prepared.record.path):
                return plan_file, known
    plan_file.give_up()
    return None, None


def _start_agent(
    request: Request, judged: Judged, prepared: Prepared, plan_file: PlanFile | None, recording: Recording
) -> tuple[int, int]:
    # A supervised rank does not pay for these imports.
    from mpilaunch.agent import aftermath, cleanup_daemon, rank_agent

    prepared.record.make_shareable()
    monitor = ResourceMonitor(aftermath.watched_directories(judged.facts, prepared))
    own_file = plan_file and PlanFile(plan_file.path)
    serve = partial(
        rank_agent.serve,
        aftermath.FollowedJob(request, judged.facts, judged.plan, monitor),
        prepared,
        own_file,
        recording,
    )
    kept = [fd for fd in (2, documents.report_descriptor(request.report), monitor.exceptions) if fd is not None]
    agent = cleanup_daemon.spawn(prepared, serve, kept, detach=True)
    if not agent:
        raise ChildProcessError(0, "the agent has died at once")
    return agent.pid, agent.start


def _publish(plan_file: PlanFile, known: NodePlan, recipe: Recipe | None) -> None:
    """A plan that cannot be written reads as none."""
    if known["is_complete"]:
        return
    is_first = not known["recipes"]
    with suppress(OSError):
        if is_first:
            record.append(known["record"], "plan", name=os.path.basename(plan_file.path))
        known["recipes"] += [recipe] if recipe else []
        known["is_complete"] = not recipe or len(known["recipes"]) >= _MOST_RECIPES
        plan_file.write(known)
        if is_first:
            Cache(plan_file.state_dir).prune()


def _recipe(request: Request, judged: Judged, *, has_parent: bool) -> Recipe | None:
    """Return None if this plan is no guide to another rank's, as when each gets a GPU."""
    facts, plan, _ = judged
    launcher = launchers.of(facts)
    names = launcher.rank_variables
    path = execute.locate(plan.argv[0], plan.environ)
    is_own = facts.gpu or facts.stalled or facts.trouble or request.verbosity is Verbosity.VERBOSE
    if is_own or not (names and names.rank in facts.environ and _can_exec(path)):
        return None
    ours = marker.replaced(plan.environ)
    sources = {
        variable: getattr(names, field)
        for framework in frameworks.ALL
        for variable, field in framework.copied_variables.items()
        if variable in ours
    }
    if any(facts.environ.get(source) != plan.environ[variable] for variable, source in sources.items()):
        return None
    the_same = (*launcher.job_variables, *launcher.node_variables, names.size, names.local_size)
    the_same += tuple(places.named_variables(request.profile))  # as in /nvme$SLURM_LOCALID
    recipe: Recipe = {
        "assumed": 0,
        "varying": [name for name in facts.environ if launchers.varies_by_rank(name) and name not in the_same],
        "rank_variables": (names.rank, names.local_rank),
        # Only rank 0 can tell that the other nodes will look for it in vain.
        "except_rank_0": bool(facts.rendezvous) and facts.size != facts.local_size,
        "path": path,
        "argv": list(plan.argv),
        "changes": {change.name: change.value for change in plan.changes},
        "sources": sources,
        "limits": host.by_number(plan.limits),
        "has_parent": has_parent,
    }
    recipe["assumed"] = node_plan.circumstances(facts.environ, recipe)
    return recipe


def _can_exec(path: str) -> bool:
    """Return whether the kernel will run it as it is. Anything else takes a shell, or an explanation."""
    interpreter = files.shebang(path)
    return os.path.exists(interpreter[0]) if interpreter else files.head(path, 4) == b"\x7fELF"
