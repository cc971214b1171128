"""Why a job failed, where there is evidence.

The job's streams are never touched. Its last words come from the exceptions that its Python processes pass up,
from what the watch knows of its ranks, and from a log file if there happens to be one.
"""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress

from mpilaunch import masking, units
from mpilaunch.checks import preflight, values
from mpilaunch.clean import kinds, survey_files
from mpilaunch.explain import crash, explanation, logs
from mpilaunch.explain.postmortem import ResourceMonitor
from mpilaunch.facts import node
from mpilaunch.integrations import frameworks, launchers
from mpilaunch.model.catalogue import RULES, Role
from mpilaunch.model.enums import Severity
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.machine import SHM, Node
from mpilaunch.model.outcome import Ending, NodeComparison
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.model.watch import JoinState
from mpilaunch.processes import notes
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import files, linux, memory, processes, sockets
from mpilaunch.text import plural

_OUTPUT_BYTES = 2**18
_RECENT_SECONDS = 60  # an older exception is not why the job has ended
_COPY_SECONDS = 0.05  # for a `tee` to write the job's last lines
_START_SECONDS = 30
_NOT_FOUND = ("program-not-found", "library-missing", "mpi-library-missing", "module-missing")
_NAMED = 4  # segments
_TIMEOUTS = ("collective-timeout", "rendezvous-failed")  # a stuck rank explains these
_RULE = "torch-env-missing"


def of(
    facts: Facts,
    plan: Plan,
    ending: Ending,
    monitor: ResourceMonitor,
    shortages: Sequence[Finding],
    compare_nodes: NodeComparison | None,
) -> list[Finding]:
    """Call it before cleaning, which takes evidence away."""
    words = _last_words(monitor, ending)
    # An exception may never have been printed, so a quotation must not give away what is in it.
    told, _, lines, last_error = logs.explanation_of(masking.masked(words, plan.environ))
    told = [finding for finding in told if RULES[finding.rule].role is not Role.SEQUEL]
    if "rank-stuck" in ending.rules:
        told = [finding for finding in told if finding.rule not in _TIMEOUTS]
    settings = _settings(facts, plan, ending, _best_readings(told, lines))
    found = [*shortages, *settings]
    general = [] if settings else _from_words(facts, plan, told)
    general = [finding for finding in general if all(finding.rule != other.rule for other in found)]
    known = (*ending.rules, *(finding.rule for finding in found + general))
    differences = compare_nodes(ending._replace(rules=known), words) if compare_nodes else []
    found += differences or _withheld(facts, told) or general
    found += crash.findings(facts, plan, ending.status, ending.first_failure, is_explained=bool(found))
    return (found or _buried(last_error, facts, ending)) + _stray_segments(monitor.began)


def _last_words(monitor: ResourceMonitor, ending: Ending) -> str:
    if monitor.copies:
        time.sleep(_COPY_SECONDS)
    parts = []
    for path, start in (monitor.outputs | monitor.copies).items():
        with suppress(OSError), open(path, "rb") as file:
            file.seek(max(start, os.fstat(file.fileno()).st_size - _OUTPUT_BYTES))
            parts.append(file.read(_OUTPUT_BYTES).decode(errors="replace"))
    if ending.first_failure:
        parts.append(ending.first_failure.cause)
    parts += [note.text for note in notes.passed_up() if note.time > time.time() - _RECENT_SECONDS]
    return "\n".join(dict.fromkeys(parts))


def _from_words(facts: Facts, plan: Plan, told: Sequence[Finding]) -> list[Finding]:
    """A phrase that has other causes too counts if the facts of this launch point the same way."""
    suspected = {finding.rule: finding for finding in preflight.check(facts, plan)} if told else {}
    for found in told:
        if found.severity is Severity.WARNING:
            return [_with_interfaces(found)]
        if found.rule in suspected:
            fact = suspected[found.rule]
            return [fact._replace(severity=Severity.WARNING, evidence=(*fact.evidence, found.message))]
        if found.rule == explanation.PROGRAM_ERROR:
            break  # what came after it has only followed
    return []


def _with_interfaces(found: Finding) -> Finding:
    """For a name that the program has set itself, and that mpilaunch therefore has not seen."""
    if found.rule != "no-such-device":
        return found
    return found._replace(
        evidence=(*found.evidence, f"{os.uname().nodename} has {', '.join(sockets.interface_names())}")
    )


def _settings(facts: Facts, plan: Plan, ending: Ending, said: set[str]) -> list[Finding]:
    """A setting that does not fit is the cause if the job's words agree; or if its MPI did not start."""
    environ, first = facts.variables(plan.environ), ending.first_failure
    is_elsewhere = first.host != facts.host.name if first else facts.command.is_remote
    if is_elsewhere or facts.command.container:
        return []
    # Only a rank gets no trial, which would have shown that MPI starts in spite of the setting.
    has_begun = facts.uses_mpi or bool(first and first.join_state is JoinState.LOADED)
    has_passed = ending.seconds > _START_SECONDS or bool(first and first.cause)
    may_not_have_started = facts.is_rank and has_begun and not (has_passed or said)
    # Open MPI 5 looks joined before it has chosen its components. Then only a fatal setting counts, for one rank.
    looks_joined = bool(first and first.join_state is JoinState.JOINED)
    is_first = bool(first and first.rank == facts.rank.info.rank)
    has_failed_to_start = "startup-failure" in said or (may_not_have_started and not looks_joined)
    is_worth_asking = has_failed_to_start or bool(said) or (may_not_have_started and is_first)
    here = node.with_devices(facts.node or Node(), facts, LocalMachine(environ), thorough=is_worth_asking)
    found = []
    for misfit in values.misfits(facts, here, environ):
        has_stopped_mpi = (has_failed_to_start and misfit.can_stop_mpi) or (may_not_have_started and misfit.is_fatal)
        if has_stopped_mpi or not said.isdisjoint((misfit.finding.rule, *misfit.explains)):
            found.append(misfit.finding._replace(severity=Severity.WARNING))
    return found


def _best_readings(told: Sequence[Finding], lines: Mapping[str, int]) -> set[str]:
    """The rules, without the hints at a line that a likelier rule has already explained."""
    explained: set[int | None] = set()
    rules = set()
    for found in told:
        line = lines.get(found.rule)
        if found.severity is Severity.WARNING or line is None or line not in explained:
            rules.add(found.rule)
        explained.add(line)
    return rules


def _buried(last_error: Finding | None, facts: Facts, ending: Ending) -> list[Finding]:
    """A launcher's words bury it. Without one, it is the last thing that the user has read."""
    first = ending.first_failure
    if not (last_error and (first or facts.command.launcher)) or (first and first.where) or ending.was_interrupted:
        return []
    return [last_error._replace(severity=Severity.WARNING)]


def _withheld(facts: Facts, told: Sequence[Finding]) -> list[Finding]:
    """Where the nodes cannot be compared: inside a rank, or outside an allocation."""
    launcher = launchers.of(facts)
    setting = launcher.withholds_environment(facts.command, facts.environ)
    if not (setting and any(finding.rule in _NOT_FOUND for finding in told)):
        return []
    message = f"with {setting}, {launcher.title} does not pass on your variables"
    return [finding("nodes-differ", Severity.WARNING, message, fix=f"add: {launcher.forwarding(['PATH'])}")]


def _stray_segments(since: float) -> list[Finding]:
    """Files of no known kind are never removed, since nothing proves whose they are."""
    sizes = {}
    for path in (os.path.join(SHM, name) for name in files.entries(SHM)):
        with suppress(OSError):
            status = os.lstat(path)
            is_own = stat.S_ISREG(status.st_mode) and status.st_uid == os.geteuid()
            if is_own and status.st_size and (linux.birth_time(path) or status.st_ctime) >= since:
                sizes[path] = status.st_size
    if not sizes:
        return []
    spoken_for = {file.path for file in survey_files.segments(kinds.SEGMENTS)} | _in_use()
    # Another job may have unlinked its file meanwhile, and then neither of those searches has found it.
    stray = sorted(filter(os.path.lexists, sizes.keys() - spoken_for), key=lambda path: -sizes[path])
    if not stray:
        return []
    total = units.format_size(sum(sizes[path] for path in stray))
    message = f"{plural(len(stray), 'file')} appeared in {SHM} while the job ran, and will keep {total} of memory"
    lines = [f"{path} ({units.format_size(sizes[path])})" for path in stray[:_NAMED]]
    lines += [f"and {len(stray) - _NAMED} more"] if stray[_NAMED:] else []
    fix = "remove them if nobody needs them; or name their pattern in cleanup.held_segments, and mpilaunch will"
    return [finding("shm-leftovers", Severity.WARNING, message, *lines, fix=fix)]


def _in_use() -> set[str]:
    found: set[str] = set()
    for pid in processes.table():
        found.update(processes.descriptors(pid).values(), (mapping.path for mapping in memory.mappings(pid, SHM)))
    return found


def with_framework_advice(
    found: Iterable[Finding], facts: Facts, plan: Plan, request: Request, status: int
) -> list[Finding]:
    kept = [finding for finding in found if finding.rule != _RULE or not _is_left_to_rank_0(facts, plan, status)]
    return [_specific(finding, facts, request) if finding.rule == _RULE else finding for finding in kept]


def _is_left_to_rank_0(facts: Facts, plan: Plan, status: int) -> bool:
    """Under a scheduler's launcher every rank lives to fail alike. An mpirun may end rank 0 before it does."""
    launcher = launchers.of(facts)
    if launcher.ends_all_at_first_failure(facts.command, facts.environ):
        return False
    if facts.is_rank:
        return facts.rank.info.rank != 0
    has_killed = not 0 < status <= SIGNAL_BASE
    return facts.wrapper in plan.argv and not has_killed


def _specific(found: Finding, facts: Facts, request: Request) -> Finding:
    launcher = launchers.of(facts)
    used = [program.framework.name for program in facts.programs if program.framework]
    names = ",".join(dict.fromkeys(used or frameworks.NAMES))
    if (launcher.wraps_ranks or launcher.own_starter or request.role) and not request.profile["frameworks.env"]:
        title = launcher.title or "the launcher"
        message = f"{title} does not set the variables by which this program's ranks find each other"
        return found._replace(message=message, fix=f"give mpilaunch --set frameworks.env={names}")
    if used and not launcher.name:
        message = "this program was started without a launcher, and needs the variables that one would set"
        return found._replace(message=message, fix=f"run: mpilaunch -n auto {masking.command_line(request.argv)}")
    return found
