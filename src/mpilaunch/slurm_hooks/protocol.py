"""How Slurm runs its Prolog, TaskProlog and Epilog. What reads an environment raises Error outside a hook."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import NamedTuple

from mpilaunch.errors import Error
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.schedulers import slurm
from mpilaunch.model.plan import Change
from mpilaunch.text import whole_number

KEYS = {"prolog": "Prolog", "task-prolog": "TaskProlog", "epilog": "Epilog"}
CONFIGURATION_NAME = "slurm.conf"
USUAL_DIRECTORY = "/etc/slurm/mpilaunch"
EARLY_PROLOG = "PrologFlags=Alloc"  # makes the prolog run on every node as soon as the job has it
RELOAD_COMMAND = "scontrol reconfigure"
ADVICE = (
    "# slurmstepd loads hwloc before any hook runs, and hangs on a listener on ports 6000-6009.",
    "# Put this in slurmd's own environment (/etc/default/slurmd or /etc/sysconfig/slurmd), and restart it:",
    "#   HWLOC_COMPONENTS=-gl",
)
_CONTEXTS = {"prolog": "prolog_slurmd", "task-prolog": "prolog_task", "epilog": "epilog_slurmd"}
# The others imply the first. So does DeferBatch, but not in 22.05.
_FLAGS_WITH_ALLOC = {"alloc", "contain", "x11", "runinjob", "nohold", "forcerequeueonfail"}
_STREAM_VARIABLES = ("SLURM_JOB_STDIN", "SLURM_JOB_STDOUT", "SLURM_JOB_STDERR")
_HETEROGENEOUS = "heterogeneous job"


class HookedJob(NamedTuple):
    """The job that a prolog or an epilog runs for."""

    uid: int
    id: str  # of the part that this hook runs for, if the job has several
    allocation: str  # the id under which its launches know it
    record: str  # the id of its record, which is the same on every node
    earlier_record: str  # the one that an earlier version may have given it
    spans_nodes: bool
    may_have_script: bool  # a batch script runs before any of its steps


class HookedTask(NamedTuple):
    """What a task prolog runs for."""

    allocation: str
    records: tuple[str, ...]  # the id of the job's record, then those that an earlier version may have given it
    spans_nodes: bool
    is_script: bool  # the batch script, and not a step
    is_from_script: bool  # it has a batch script's variables


def configuration(machine: Machine) -> str:
    """The scheduler's configuration file, if there is one."""
    return slurm.configuration(machine.which("scontrol"), machine)


def configured(hook: str, machine: Machine) -> list[str]:
    """The files or patterns that the configuration names for that hook."""
    path = configuration(machine)
    values = slurm.settings(path, KEYS[hook], machine)
    # From 24.05, every Prolog and Epilog line counts. A later TaskProlog line replaces an earlier one.
    values = values[-1:] if hook == "task-prolog" else values
    return [os.path.normpath(os.path.join(os.path.dirname(path), value)) for value in values]


def in_effect(hook: str, machine: Machine) -> list[str] | None:
    """The same for the running controller, which may not have read a change yet. None if it does not answer."""
    if not (configuration(machine) and machine.which("scontrol")):
        return None
    shown = machine.output([machine.which("scontrol"), "show", "config"], depends_on=None)
    if not re.search(r"^ClusterName\s+=", shown, re.MULTILINE):
        return None
    values = re.findall(rf"^{KEYS[hook]}(?:\[\d+\])?\s+= (\S+)", shown, re.MULTILINE)
    directory = os.path.dirname(configuration(machine))
    return [os.path.normpath(os.path.join(directory, value)) for value in values if value != "(null)"]


def has_early_prolog(machine: Machine) -> bool:
    return bool(_FLAGS_WITH_ALLOC & _flags(machine))


def jobs_with_own_hooks(titles: Iterable[str], machine: Machine) -> list[str]:
    """Of the `task_parent`s with these command lines, the jobs that run the epilog which they began with."""
    jobs = [number for title in titles for number in re.findall(r"\[(\d+)\.extern", title)]
    return jobs if "runinjob" in _flags(machine) else []


def _flags(machine: Machine) -> set[str]:
    return set(slurm.setting(configuration(machine), "PrologFlags", machine).lower().split(","))


def time_limit(hook: str, machine: Machine) -> int | None:
    """The seconds after which the scheduler kills that hook, and drains the node."""
    keys = () if hook == "task-prolog" else (f"{KEYS[hook]}Timeout", "PrologEpilogTimeout")
    limits = (whole_number(slurm.setting(configuration(machine), key, machine)) for key in keys)
    return next(filter(None, limits), None)


def hazard(hook: str, machine: Machine) -> str:
    """Why jobs at this site would fail if that hook were configured, whatever it did."""
    path = configuration(machine)
    if hook != "task-prolog" or not path:
        return ""
    stack = os.path.join(os.path.dirname(path), slurm.setting(path, "PlugStackConfig", machine) or "plugstack.conf")
    if any("pyxis" in os.path.basename(plugin) for plugin in _plugins(stack, machine)):
        return "under pyxis Slurm looks for a TaskProlog inside the container, and fails the task if it is missing"
    return ""


def is_run_as(hook: str, environ: Mapping[str, str]) -> bool:
    """False if the scheduler says that it is running another kind of hook."""
    return environ.get("SLURM_SCRIPT_CONTEXT", _CONTEXTS[hook]) == _CONTEXTS[hook]


def task(environ: Mapping[str, str], parent_title: str) -> HookedTask:
    """The title is the command line of the scheduler's `task_parent` above this process, if that can be seen."""
    number, step = _number(environ, "SLURM_JOB_ID"), whole_number(environ.get("SLURM_STEP_ID"))
    # A script that was submitted from inside a step has inherited that step's number.
    is_script = step is None or step > slurm.LAST_REAL_STEP or f"[{number}.batch" in parent_title
    is_from_script = environ.get("ENVIRONMENT") == "BATCH"
    if "SLURM_HET_SIZE" not in environ:
        return HookedTask(number, (_record_id(number),), _spans_nodes(environ), is_script, is_from_script)
    # A heterogeneous job's tasks all see the leader's id. Earlier versions made a record for each component.
    components = [value for name, value in environ.items() if name.startswith("SLURM_JOB_ID_HET_GROUP_")]
    records = (_record_id(number, _HETEROGENEOUS), *map(_record_id, components))
    return HookedTask(number, records, True, is_script, is_from_script)


def job(environ: Mapping[str, str]) -> HookedJob:
    uid, number = int(_number(environ, "SLURM_JOB_UID")), _number(environ, "SLURM_JOB_ID")
    # From 22.05, the hooks are told the number of a job's restarts, and those of its streams that were named.
    # sbatch always names the input, and srun and salloc name none.
    names_streams = any(name in environ for name in _STREAM_VARIABLES)
    may_have_script = names_streams or "SLURM_JOB_RESTART_COUNT" not in environ
    own = _record_id(number)
    if "SLURM_HET_JOB_ID" not in environ:
        return HookedJob(uid, number, number, own, own, _spans_nodes(environ), may_have_script)
    leader = _number(environ, "SLURM_HET_JOB_ID")
    return HookedJob(uid, number, leader, _record_id(leader, _HETEROGENEOUS), own, True, may_have_script)


def task_environment(environ: Mapping[str, str]) -> dict[str, str]:
    """From a prolog's variables, those that each of the job's tasks will have too."""
    own = {name: value for name, value in environ.items() if name.startswith("SLURM")}
    return own | dict.fromkeys(slurm.Slurm.job_variables, job(environ).allocation)


def task_command(change: Change) -> str | None:
    """The line with which a task prolog makes a change; None if it cannot."""
    # Slurm takes values literally, so a newline would begin another command.
    if "\n" in (change.value or "") or change.name.split() != [change.name]:
        return None
    return f"unset {change.name}" if change.value is None else f"export {change.name}={change.value}"


def broadcast(task: HookedTask, source: str, target: str, machine: Machine) -> tuple[list[str], dict[str, str]]:
    """The command and environment that copy a file to all of the job's nodes, or fail, without starting a step."""
    words = [machine.which("sbcast") or "/usr/bin/sbcast", f"--jobid={task.allocation}", "--force", source, target]
    # A site's BcastParameters=send_libs would have it look for the libraries of a text file.
    return words, slurm.client_environment(machine.environ) | {"SBCAST_SEND_LIBS": "no"}


def has_succeeded(machine: Machine) -> bool:
    """In an epilog. False if that is not known."""
    if "SLURM_JOB_EXIT_CODE" in machine.environ:
        return machine.environ["SLURM_JOB_EXIT_CODE"] == "0"
    jobs = slurm.shown_jobs(_number(machine.environ, "SLURM_JOB_ID"), machine) or []
    return bool(jobs) and all(set(re.findall(r" ExitCode=(\S+)", line)) == {"0:0"} for line in jobs)


def _plugins(path: str, machine: Machine, depth: int = 0) -> Iterator[str]:
    """The SPANK plugins that plugstack.conf loads. Unlike slurm.conf, it may include files by a pattern."""
    for words in (line.partition("#")[0].split() for line in machine.text(path).splitlines()):
        if len(words) > 1 and words[0] != "include":
            yield words[1]
        elif len(words) > 1 and depth < slurm.MAX_INCLUDE_DEPTH:
            directory, pattern = os.path.split(os.path.join(os.path.dirname(path), words[1]))
            for name in machine.entries(directory):
                if fnmatchcase(name, pattern):
                    yield from _plugins(os.path.join(directory, name), machine, depth + 1)


def _spans_nodes(environ: Mapping[str, str]) -> bool:
    """In a step, the count may be the step's own, so the job's list of nodes is read too."""
    hosts = environ.get("SLURM_JOB_NODELIST") or environ.get("SLURM_NODELIST", "")
    return environ.get("SLURM_JOB_NUM_NODES", "1") != "1" or "," in hosts or "[" in hosts


def _record_id(number: str, kind: str = "job") -> str:
    """This formula is part of the stored format, and must not change.

    The id is in the name of the job's TMPDIR. A job outlives an upgrade, its nodes may have different
    versions, and Hydra gives all of them the first node's TMPDIR.
    """
    phrase = os.fsencode(f"the directories of Slurm's {kind} {number}")
    return f"{int.from_bytes(phrase, 'big') % 0xD6E8FEB8668F:012x}"


def _number(environ: Mapping[str, str], name: str) -> str:
    if whole_number(environ.get(name)) is None:
        raise Error(f"{name} is not set to a number; only Slurm should run this hook")
    return environ[name]
