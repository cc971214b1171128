"""What to tell a training job that has failed for lack of its variables."""

from __future__ import annotations

from collections.abc import Iterable

from mpilaunch import masking
from mpilaunch.integrations import frameworks, launchers
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request

_RULE = "torch-env-missing"
_HIGHEST_OWN_STATUS = 128  # one above it stands for a signal


def for_this_job(found: Iterable[Finding], facts: Facts, plan: Plan, request: Request, status: int) -> list[Finding]:
    kept = [each for each in found if each.rule != _RULE or not _is_left_to_rank_0(facts, plan, status)]
    return [_specific(each, facts, request) if each.rule == _RULE else each for each in kept]


def _is_left_to_rank_0(facts: Facts, plan: Plan, status: int) -> bool:
    """Under a scheduler's launcher every rank lives to fail alike. An mpirun may end rank 0 before it does."""
    launcher = launchers.of(facts)
    if launcher.ends_all_at_first_failure(facts.command, facts.environ):
        return False
    if facts.is_rank:
        return facts.rank.info.rank != 0
    has_killed = not 0 < status <= _HIGHEST_OWN_STATUS
    return facts.wrapper in plan.argv and not has_killed


def _specific(found: Finding, facts: Facts, request: Request) -> Finding:
    launcher = launchers.of(facts)
    used = [each.framework.name for each in facts.programs if each.framework]
    names = ",".join(dict.fromkeys(used or frameworks.NAMES))
    if (launcher.wraps_ranks or launcher.own_starter or request.role) and not request.profile["frameworks.env"]:
        title = launcher.title or "the launcher"
        message = f"{title} does not set the variables by which this program's ranks find each other"
        return found._replace(message=message, fix=f"give mpilaunch --set frameworks.env={names}")
    if used and not launcher.name:
        message = "this program was started without a launcher, and needs the variables that one would set"
        return found._replace(message=message, fix=f"run: mpilaunch -n auto {masking.command_line(request.argv)}")
    return found
