"""The interface of a scheduler's prolog, task prolog and epilog. A launch never loads this file."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mpilaunch.integrations.machine import Machine
from mpilaunch.model.plan import Change


class HookedJob(NamedTuple):
    """The job that a prolog or an epilog runs for."""

    uid: int
    id: str  # of the part that this hook runs for, if the job has several
    allocation: str  # the id under which its launches know it
    record: str  # the id of its record, which is the same on every node
    earlier_record: str  # the one that an earlier version may have given it
    spans_nodes: bool
    may_have_script: bool  # a batch script runs before any of its steps


class Task(NamedTuple):
    """What a task prolog runs for."""

    allocation: str
    records: tuple[str, ...]  # the id of the job's record, then those that an earlier version may have given it
    spans_nodes: bool
    is_script: bool  # the batch script, and not a step
    is_from_script: bool  # it has a batch script's variables


class Hooks:
    """How a scheduler runs its hooks. The methods that read an environment raise Error outside a hook."""

    settings: Mapping[str, str] = {}  # for each hook, the key in the scheduler's configuration
    configuration_name = ""
    usual_directory = ""
    early_prolog_setting = ""  # makes the prolog run on every node as soon as the job has it
    reload_command = ""  # has the scheduler read its configuration again
    advice: tuple[str, ...] = ()  # printed after an installation

    def configuration(self, machine: Machine) -> str:
        """The scheduler's configuration file, if there is one."""
        raise NotImplementedError

    def configured(self, hook: str, machine: Machine) -> list[str]:
        """The files or patterns that the configuration names for that hook."""
        raise NotImplementedError

    def in_effect(self, hook: str, machine: Machine) -> list[str] | None:
        """The same for the running controller, which may not have read a change yet. None if it does not answer."""
        raise NotImplementedError

    def has_early_prolog(self, machine: Machine) -> bool:
        raise NotImplementedError

    def time_limit(self, hook: str, machine: Machine) -> int | None:
        """The seconds after which the scheduler kills that hook, and drains the node."""
        raise NotImplementedError

    def hazard(self, hook: str, machine: Machine) -> str:
        """Why jobs at this site would fail if that hook were configured, whatever it did."""
        raise NotImplementedError

    def jobs_with_own_hooks(self, titles: Iterable[str], machine: Machine) -> list[str]:
        """Of the `task_parent`s with these command lines, the jobs that run the epilog which they began with."""
        raise NotImplementedError

    def is_run_as(self, hook: str, environ: Mapping[str, str]) -> bool:
        """False if the scheduler says that it is running another kind of hook."""
        raise NotImplementedError

    def task(self, environ: Mapping[str, str], parent_title: str) -> Task:
        """The title is the command line of the scheduler's `task_parent` above this process, if that can be seen."""
        raise NotImplementedError

    def job(self, environ: Mapping[str, str]) -> HookedJob:
        raise NotImplementedError

    def task_environment(self, environ: Mapping[str, str]) -> dict[str, str]:
        """From a prolog's variables, those that each of the job's tasks will have too."""
        raise NotImplementedError

    def task_command(self, change: Change) -> str | None:
        """The line with which a task prolog makes a change; None if it cannot."""
        raise NotImplementedError

    def broadcast(self, task: Task, source: str, target: str, machine: Machine) -> tuple[list[str], dict[str, str]]:
        """The command and environment that copy a file to all of the job's nodes, or fail, without starting a step."""
        raise NotImplementedError

    def has_succeeded(self, machine: Machine) -> bool:
        """In an epilog. False if that is not known."""
        raise NotImplementedError
