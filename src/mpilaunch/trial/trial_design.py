"""The command that stands in for the job's in a trial."""

from __future__ import annotations

from typing import NamedTuple

from mpilaunch.facts import library
from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model.facts import Facts
from mpilaunch.model.program import InspectedProgram, Variables

# The endings of variables whose planned value is different for every job, and has no bearing on a local trial.
ONE_JOB_ONLY = tuple(ending for launcher in launchers.ALL for ending in launcher.one_launch_variables)


class Design(NamedTuple):
    """The command that stands in for the job's."""

    argv: list[str]
    ranks: int  # 0 if the launcher decides
    everywhere: bool
    has_all_options: bool = True


def design(facts: Facts, inspected: InspectedProgram, *, everywhere: bool) -> Design | None:
    """None if this launch cannot be tried."""
    head = facts.command.head
    program = _env(inspected.program.variables) + library.probe_words(inspected, "start")
    if not facts.command.launcher:
        # If this is a rank after all, a trial would take its place in the job. Stale variables are removed by the plan.
        may_be_rank = launchers.may_connect(facts.variables(facts.environ)) and not facts.rank.stale
        return None if may_be_rank else Design(program, 1, everywhere)
    launcher = launchers.of(facts)
    launch = launcher.trial(facts, everywhere=everywhere)
    if not launch:
        return None
    variables = tuple(pair for pair in head.variables if everywhere or not leads_off_node(facts, pair[0]))
    argv = [*_env(variables), *head.selectors, head.argv[0], *launch.options, *program]
    return Design(argv, launch.ranks, everywhere, launch.has_all_options)


def on_each_node(facts: Facts, words: list[str], failed_host: str) -> Design | None:
    """Has the job's own launcher run these words once on each node, with the variables that it gives the ranks."""
    head, options = facts.command.head, launchers.of(facts).once_on_each_node(facts, failed_host)
    if options is None:
        return None
    program = [*_env(facts.command.programs[0].variables), *words]
    return Design([*_env(head.variables), *head.selectors, head.argv[0], *options, *program], 0, everywhere=True)


def _env(variables: Variables) -> list[str]:
    return ["env", *map("=".join, variables)] if variables else []


def leads_off_node(facts: Facts, variable: str) -> bool:
    return schedulers.is_own_variable(variable) or launchers.of(facts).leads_off_node(variable)
