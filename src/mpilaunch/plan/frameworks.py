"""The variables by which a training framework's ranks find each other, under a launcher that sets none."""

from __future__ import annotations

from mpilaunch.integrations import frameworks, launchers
from mpilaunch.model.enums import Hint, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import finding
from mpilaunch.model.plan import Draft
from mpilaunch.model.rank import RankInfo
from mpilaunch.model.request import Profile
from mpilaunch.text import whole_number


def export(plan: Draft, facts: Facts, profile: Profile) -> None:
    _choose_cpus(plan, facts, profile)
    meeting = facts.rendezvous
    if not meeting:
        return
    if not facts.is_rank:
        _check_shared_rank(plan, facts, profile)
        return
    node, info = launchers.of(facts).node_number(facts.environ), facts.rank.info
    info = info._replace(local_size=info.local_size or whole_number(plan.environ.get(frameworks.LOCAL_SIZE)))
    origin, is_ours = profile.origin("frameworks.env"), False
    for name in profile["frameworks.env"]:
        framework = frameworks.get(name)
        variables = framework.variables(info, node, meeting.address, meeting.ports.get(name, 0), plan.environ)
        if framework.local_device_variable and _has_gpu_for_each(info, facts):
            variables[framework.local_device_variable] = info.local_rank
        is_ours |= all(users_value(plan, facts, variable) is None for variable in framework.meeting_variables)
        for variable, value in variables.items():
            if variable in framework.meeting_variables and _has_own_meeting(variable, facts):
                continue
            if value not in (None, "") and users_value(plan, facts, variable) is None:
                plan.set(variable, str(value), f"{name} reads it", origin, local=True)
    if meeting.doubt and is_ours and facts.rank.info.rank == 0:
        message = "the ranks may not find rank 0"
        plan.findings.append(finding("rendezvous-unknown", Severity.WARNING, message, meeting.doubt))


def _has_gpu_for_each(info: RankInfo, facts: Facts) -> bool:
    """A node's only rank is meant to use all of them. A script that chooses its own would number them anew."""
    gpus = facts.node.usable_gpus if facts.node else 0
    return 1 < (info.local_size or 0) <= gpus and Hint.SETS_VISIBLE_GPUS not in facts.hints


def _choose_cpus(plan: Draft, facts: Facts, profile: Profile) -> None:
    """Only where the ranks can use nothing else, and only for them: a job that they submit may get GPUs.

    The ranks of an MPI program may each be meant to train a model of their own.
    """
    is_for_ranks = facts.is_rank or (facts.stays_here and not launchers.of(facts).starts_mpi)
    if not (is_for_ranks and facts.node and (facts.size or 0) > 1) or facts.node.may_have_accelerator:
        return
    if facts.may_submit or facts.uses_mpi or Hint.MPI4PY in facts.hints:
        return
    for framework in map(frameworks.get, profile["frameworks.env"]):
        for name, value in framework.cpu_variables.items():
            reason = "without it, the ranks may each train alone on a node that has no accelerator"
            plan.default(name, value, reason, profile.origin("frameworks.env"), local=True)


def _has_own_meeting(variable: str, facts: Facts) -> bool:
    """Return whether the script itself exports it where it is not set. Asking for it is not enough: the job needs one.

    A script's default address is the local host, which ranks on other nodes cannot use.
    """
    return variable in facts.own_exports and (variable.endswith("_PORT") or facts.size == facts.local_size)


def _check_shared_rank(plan: Draft, facts: Facts, profile: Profile) -> None:
    """The user's values win, but one that is set in front of the launcher is the same for all ranks."""
    if facts.size == 1 or (facts.uses_mpi and not any(program.framework for program in facts.programs)):
        return
    for framework in map(frameworks.get, profile["frameworks.env"]):
        for name in framework.rank_variables[:1]:
            if value := users_value(plan, facts, name):
                message = f"{name}={value} is set already, so every rank would take that for its own"
                plan.findings.append(finding("rank-variable-set", Severity.WARNING, message))


def users_value(plan: Draft, facts: Facts, variable: str) -> str | None:
    """A value that mpilaunch gave the rank of an outer job is not the user's."""
    value = plan.environ.get(variable)
    return None if variable in facts.inherited and facts.inherited[variable][0] == value else value


def users_meeting(plan: Draft, facts: Facts, profile: Profile) -> dict[str, str]:
    """Where the user has said that rank 0 listens. Not every launcher takes that to the other nodes."""
    names = [variable for name in profile["frameworks.env"] for variable in frameworks.get(name).meeting_variables]
    return {name: value for name in names if (value := users_value(plan, facts, name))}
