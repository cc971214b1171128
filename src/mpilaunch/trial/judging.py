"""Judging a trial of MPI's start-up."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence

from mpilaunch import masking, units
from mpilaunch.checks import startup
from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.enums import Hint, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import SHM
from mpilaunch.model.program import InspectedProgram, SuspectSetting
from mpilaunch.model.trial import Culprits, Trial
from mpilaunch.text import shortened

_NO_SHM, _ENOUGH_SHM = 2**20, 2**28
_NO_LIBRARY = re.compile(r"cannot load MPI library|libmpi\S*: cannot open shared object file")
_FAULTS_OF_THE_NODE = ("run-as-root", "hwloc-gl", "no-network-interface", "shm-too-small")
_GENERAL_FAULTS = ("startup-failure", "startup-hang")
_NAMED = 4  # of the settings in a message
_QUOTED = 6  # lines of MPI's own, once the cause is known


def judge(facts: Facts, inspected: InspectedProgram, trial: Trial, environ: Mapping[str, str]) -> Finding | None:
    """None is a pass. An error needs a trial that was the job's own launch in all that bears on that error."""
    if trial.passed:
        return None
    # Which hosts a launcher uses has no bearing on whether it fits the library, or accepts root.
    if found := _mismatch(facts, inspected, trial, environ) or _refused_root(facts, inspected, trial):
        return found if trial.has_all_options or facts.expect else found._replace(severity=Severity.WARNING)
    # A program that sets MPI's variables may put right what the trial ran into, unless the launcher failed first.
    may_mend = Hint.SETS_MPI_VARIABLES in facts.hints and (trial.library or not facts.command.launcher)
    level = startup.severity(facts, inspected) if trial.faithful and not may_mend else Severity.WARNING
    return _from_node(facts, trial, level) or _from_output(facts, trial, level)


def _mismatch(facts: Facts, inspected: InspectedProgram, trial: Trial, environ: Mapping[str, str]) -> Finding | None:
    launcher = launchers.of(facts)
    if not (trial.library and trial.asked > 1 and launcher.is_mpirun):
        return None
    if 1 in trial.sizes:
        return startup.mismatch(facts, inspected, trial.library, environ, "in a trial, each rank was rank 0 of 1")
    starter = launcher.starter(facts, environ) or launchers.get(trial.launcher).own_starter
    if trial.status is not None and mpi.works(trial.library, starter, environ) is False:
        return startup.mismatch(facts, inspected, trial.library, environ, "in a trial, MPI_Init failed")
    return None


def _refused_root(facts: Facts, inspected: InspectedProgram, trial: Trial) -> Finding | None:
    if not trial.recognised or trial.recognised.rule != "run-as-root":
        return None
    return finding("run-as-root", startup.severity(facts, inspected), "Open MPI's mpirun refuses to run as root")


def _from_node(facts: Facts, trial: Trial, level: Severity) -> Finding | None:
    if trial.x_waits:
        return finding("hwloc-gl", level, "MPI's start-up hangs on a listener that is no X server", *trial.x_waits)
    if trial.status != 0 and facts.node and not facts.node.has_address:
        return finding("no-network-interface", level, "MPI cannot start while no network interface is up")
    shm = facts.disks[SHM]
    is_short = shm.free < (_ENOUGH_SHM if trial.had_bus_error else _NO_SHM)
    if trial.status and trial.library and not shm.missing and is_short:
        message = f"a trial of MPI's start-up dies while {SHM} has only {units.format_size(shm.free)} free"
        return finding("shm-too-small", level, message)
    return None


def _from_output(facts: Facts, trial: Trial, level: Severity) -> Finding:
    is_conclusive = trial.faithful or facts.expect
    if lacks_library(trial.absent) and is_conclusive:
        # The program may yet find one, in a way of its own.
        return no_library(trial.absent, Severity.ERROR if facts.expect else Severity.WARNING)
    if trial.recognised and is_conclusive:
        message = "a trial of MPI's start-up failed"
        return trial.recognised._replace(severity=level, message=message, evidence=trial.remarks[:8])
    if trial.status is None:
        message = f"a trial of MPI's start-up did not finish in {units.format_duration(trial.seconds)}"
        if trial.stuck or not facts.expect:
            return finding("startup-hang", level if trial.stuck else Severity.WARNING, message, *trial.waits)
        return startup.unverified(facts, message)
    if trial.status == 0 and set(trial.sizes) <= {trial.asked} and not trial.absent:
        return startup.unverified(facts, "the trial succeeded, but the launcher did not pass on all of its output")
    if trial.library and not trial.absent and is_conclusive:
        message = f"a minimal program fails with {trial.library.label}"
        level = Severity.ERROR if facts.expect else level
        fix = trial.likely.fix if trial.likely else ""
        return finding("startup-failure", level, message, *trial.remarks[:24], fix=fix)
    return startup.unverified(facts, trial.absent or " ".join(trial.remarks[:3]) or "the trial did not start")


def needs_control(trial: Trial) -> bool:
    """Whether the failure could be ours. One that was only slow, or never came to MPI, would just cost time."""
    if trial.status is None:
        return trial.stuck or bool(trial.x_waits)
    return not trial.absent


def changes_dropped(failure: Finding) -> Finding:
    """For a trial that failed with the plan's changes, and passed without them."""
    message = "MPI starts only without mpilaunch's changes, so the job runs without them"
    return finding("changes-dropped", Severity.WARNING, message, f"with them, {failure.message}", *failure.evidence)


def lacks_library(absent: str) -> bool:
    """Whether mpi4py is there, and could not be loaded for want of an MPI."""
    return bool(_NO_LIBRARY.search(absent))


def no_library(absent: str, level: Severity) -> Finding:
    tried = ", ".join(dict.fromkeys(re.findall(r"libmpi[\w.]*\.so[.\d]*", absent)))
    message = "mpi4py is installed, but the MPI library that it needs is not"
    return finding("mpi-library-missing", level, message, f"it looked for {tried}" if tried else shortened(absent))


def may_be_a_setting(fault: Finding, trial: Trial) -> bool:
    """Whether to search the user's settings for the cause. A slow node would only be made slower."""
    if fault.rule in _FAULTS_OF_THE_NODE or (trial.status is None and not trial.stuck):
        return False
    if fault.severity is not Severity.INFO:
        return True
    # The launcher failed before any rank had begun. The user's placement may just not suit a trial's two ranks.
    return bool(trial.status) and trial.faithful and not (trial.likely and trial.likely.rule == "binding-failed")


def with_culprits(fault: Finding, culprits: Culprits, misfits: Sequence[Finding] = ()) -> Finding:
    """The rule stays the same, so that a level which the user has given it still holds."""
    settings = culprits.settings
    listed = " and ".join(map(_spelled, settings[:_NAMED]))
    if len(settings) > _NAMED:
        listed += f" and {len(settings) - _NAMED} more"
    cure = f"MPI starts once you remove {listed}"
    notes = [line for finding in misfits for line in (finding.message, *finding.evidence)]
    if not culprits.is_smallest:
        notes.insert(0, "time ran out before the harmless ones were told apart; try mpilaunch doctor")
    if fault.severity is Severity.INFO:
        fault = fault._replace(rule="startup-failure", severity=Severity.WARNING, message="the launcher fails")
    if fault.rule in _GENERAL_FAULTS:
        message, evidence = cure, [*notes, f"as things are, {fault.message}"]
    else:
        message, evidence = fault.message, [cure, *notes]
    return finding(fault.rule, fault.severity, message, *evidence, *fault.evidence[:_QUOTED], fix=_removal(settings))


def _spelled(setting: SuspectSetting) -> str:
    if setting.option:
        return shortened(masking.command_line(setting.option.words), 120)
    value = shlex.quote(shortened(masking.masked_value(setting.name, setting.value), 120))
    return f"{setting.name}={value} in {setting.file}" if setting.file else f"{setting.name}={value}"


def _removal(settings: tuple[SuspectSetting, ...]) -> str:
    variables = [suspect.name for suspect in settings if not suspect.option and not suspect.file]
    steps = [f"unset {shlex.join(variables)}"] if variables else []
    steps += [f"leave out {_spelled(suspect)}" for suspect in settings if suspect.option]
    steps += [f"remove the line of {suspect.name} from {suspect.file}" for suspect in settings if suspect.file]
    return "; ".join(steps)
