"""What `mpilaunch doctor` finds out. It changes nothing but the cache of trials."""

from __future__ import annotations

import os
import string
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.checks import preflight, values
from mpilaunch.choose import placement, topology
from mpilaunch.clean import clean_all
from mpilaunch.doctor import bare, site
from mpilaunch.facts import gather, judge, library, node
from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.enums import ItemKind, MpiUse, Severity, Word
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding, weigh
from mpilaunch.model.machine import Node
from mpilaunch.model.outcome import Item
from mpilaunch.model.program import Library
from mpilaunch.model.request import Profile, Request
from mpilaunch.model.site import Topology
from mpilaunch.model.start import Placed, Placement, Resources
from mpilaunch.model.trial import Trial
from mpilaunch.plan import places
from mpilaunch.processes import ranks
from mpilaunch.state.cache import Cache
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import files, host, mounts, processes
from mpilaunch.trial import control, judging, other_nodes, running, trial_design

_PYTHONS = ("python", "python3")
_NO_MPI = ["/bin/true"]
_HWLOC_SECONDS = 5
_SEARCH_TIMEOUTS = 6  # times verify.timeout, for finding the setting behind a failed trial
_SINGLETON, _TWO_RANKS = "singleton", "two ranks"


class ProbeResult(Word):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"


class Probe(NamedTuple):
    name: str
    result: ProbeResult
    seconds: float | None = None
    note: str = ""


class Report(NamedTuple):
    facts: Facts
    node: Node
    topology: Topology
    library: Library | None
    launcher: str
    probes: list[Probe]
    leftovers: list[Item]
    findings: list[Finding]


def examine(argv: list[str], environ: dict[str, str], profile: Profile, tell: Callable[[str], None]) -> Report:
    tell("asking the file systems")
    # A launch touches only what it needs, but a job may use any of these.
    searched = [*environ.get("PATH", "").split(":"), *environ.get("LD_LIBRARY_PATH", "").split(":")]
    for path in filter(None, [*places.all_candidates(profile, environ), host.home(environ), *searched]):
        mounts.answers(path)
    tell("looking for MPI")
    profile = profile.changed({"verify.mode": "auto"}, "doctor")
    if not argv:  # a health check runs as root, and it is the node that is in question
        profile = profile.changed({"mpi.allow_root": True}, "doctor")
    program = argv or _stand_in(environ, profile)
    facts, plan, found = judge.judge(Request(program, environ, profile, dry_run=True))
    used = _library(facts, plan.environ, profile) if program != _NO_MPI else None
    launcher = _launcher(facts, used)
    probes, faults = _probes(facts, used, launcher, profile, tell)
    if not (used and any(program.python for program in facts.programs)):
        for python in [argv] if argv else _python_stand_ins(environ):
            faults += _unloadable(python, environ, profile, tell)
    if launchers.of(facts).is_mpirun and facts.spans_nodes and not facts.stalled:
        tell("comparing the nodes")
        faults += other_nodes.compare(facts, profile)
    tell("reading the topology")
    seconds = min(_HWLOC_SECONDS, profile["verify.timeout"])
    layout = topology.gather((used and used.hwloc) or topology.SYSTEM_HWLOC, plan.environ, seconds)
    here = node.gather(facts, LocalMachine(plan.environ), thorough=True)
    tell("looking for leftovers")
    scope = clean_all.scope(profile, environ)._replace(older_than=0)
    dead = [item for item in clean_all.clean(facts.host, scope, dry_run=True) if item.removed]
    # The user has asked, so a value that does not fit is a warning even where a launch would keep quiet.
    faults += [
        misfit.finding._replace(severity=Severity.WARNING)
        for misfit in values.misfits(facts, here, facts.variables(plan.environ))
    ]
    found = [*faults, *found, *preflight.check_node(facts, here, plan)]
    found += bare.check(facts, plan, profile, has_command=bool(argv))
    found += [*site.check(site.gather_services(facts.host.uid), here, layout, plan.environ), *_leftovers(dead)]
    distinct: dict[tuple[str, str], Finding] = {}
    for said in found:  # both trials may say the same
        distinct.setdefault((said.rule, said.message), said)
    weighed = weigh(preflight.located(distinct.values(), facts), profile.table("rules"))
    return Report(facts, here, layout, used, launcher, probes, dead, weighed)


def _stand_in(environ: dict[str, str], profile: Profile) -> list[str]:
    """A program that would load the MPI which the user's own would. It is never run."""
    candidates = _python_stand_ins(environ)
    if beside := os.path.dirname(files.which("mpirun", environ)):
        compiled = [f"{beside}/{library.info_command}" for library in mpi.ALL if library.info_command]
        candidates += [[path] for path in compiled if files.is_file(path)]
    for argv in candidates:
        if _library(gather.facts(Request(argv, environ, profile, dry_run=True)), environ, profile):
            return argv
    return _NO_MPI


def _python_stand_ins(environ: dict[str, str]) -> list[list[str]]:
    pythons = [path for name in _PYTHONS if (path := files.which(name, environ))]
    return [[python, "-c", "from mpi4py import MPI"] for python in pythons[:1]]


def _library(facts: Facts, environ: dict[str, str], profile: Profile) -> Library | None:
    for inspected in facts.programs:
        if inspected.can_be_tried:
            return library.of(facts.command, inspected, environ, Cache(""), profile["verify.timeout"])
    return None


def _launcher(facts: Facts, used: Library | None) -> str:
    """The one that the user would get, which need not be the library's own."""
    if launchers.get(facts.command.launcher).is_mpirun:
        return files.which(facts.command.head.argv[0], facts.environ)
    return files.which("mpirun", facts.environ) or (used.launcher if used else "")


def _probes(
    facts: Facts, used: Library | None, launcher: str, profile: Profile, tell: Callable[[str], None]
) -> tuple[list[Probe], list[Finding]]:
    if why := _obstacle(facts, used):
        return [Probe(name, ProbeResult.SKIPPED, note=why) for name in (_SINGLETON, _TWO_RANKS)], []
    command = facts.command
    alone = launchers.alone(command, command.programs[0], facts.environ)
    together = list(command.argv) if launchers.get(command.launcher).is_mpirun else [launcher, "-n", "2", *alone]
    probes: list[Probe] = []
    faults: list[Finding] = []
    for name, argv in ((_SINGLETON, alone), (_TWO_RANKS, together)):
        if not argv[0]:
            probes.append(Probe(name, ProbeResult.SKIPPED, note="there is no mpirun"))
            continue
        tell(f"trying {name}")
        own, plan, _ = judge.judge(Request(argv, facts.environ, profile, dry_run=True))
        designed = trial_design.design(own, own.programs[0], everywhere=False) if own.programs else None
        if not designed:
            probes.append(Probe(name, ProbeResult.SKIPPED, note="this launch cannot be tried"))
            continue
        result, _ = running.run(own, designed, profile)
        if fault := judging.judge(own, own.programs[0], result, plan.environ):
            if all(finding.rule != fault.rule for finding in faults):  # else the first trial has told it
                faults.append(_with_cause(fault, result, own, profile, lambda step: tell(f"finding the cause: {step}")))
            probes.append(Probe(name, ProbeResult.FAILED, result.seconds, fault.rule))
        else:
            probes.append(Probe(name, ProbeResult.PASSED, result.seconds))
    return probes, faults


def _with_cause(fault: Finding, failed: Trial, facts: Facts, profile: Profile, tell: Callable[[str], None]) -> Finding:
    return control.with_cause(fault, failed, facts, facts.programs[0], profile, timeouts=_SEARCH_TIMEOUTS, tell=tell)


def _unloadable(
    argv: list[str], environ: dict[str, str], profile: Profile, tell: Callable[[str], None]
) -> list[Finding]:
    """For a Python whose mpi4py finds no MPI. Another MPI on this node would be no help to it."""
    facts = gather.facts(Request(argv, environ, profile, dry_run=True))
    inspected = next((program for program in facts.programs if program.python), None)
    if not inspected or facts.stalled or (inspected.use is MpiUse.UNUSED):
        return []
    absent = library.obstacle(facts.command, inspected, facts.variables(environ), profile["verify.timeout"])
    if not judging.lacks_library(absent):
        return []
    fault = judging.no_library(absent, Severity.ERROR)
    return [_with_cause(fault, Trial(0, absent=absent), facts, profile, tell)]


def _obstacle(facts: Facts, used: Library | None) -> str:
    if not used:
        return "no MPI library was found"
    if facts.stalled:
        return "a file system does not answer"
    return "this is a rank; use sbatch --wrap, or an srun --pty shell" if facts.is_rank else ""


def _leftovers(dead: list[Item]) -> Iterator[Finding]:
    orphans = [f"{item.name} (pid {item.pid}): {item.reason}" for item in dead if item.kind is ItemKind.PROCESS]
    if orphans:
        yield finding("orphan-processes", Severity.WARNING, "processes of dead jobs are still running", *orphans[:3])
    size = sum(item.bytes for item in dead)
    if size:
        message = f"dead jobs' files take up {units.format_size(size)}"
        # Plain `clean` spares young files, which are counted here; 0 would take failed jobs' TMPDIRs too.
        yield finding("shm-leftovers", Severity.WARNING, message, fix="run `mpilaunch clean --older-than 1s`")


def placements(facts: Facts, profile: Profile) -> list[Placement]:
    here, host = node.gather_resources(facts.environ), (facts.host.name,)
    running = _running(here)
    # They may well run on CPUs that we ourselves may not use.
    cpus = frozenset[int]().union(*(placed.cpus for placed in running), *(core.cpus for core in here.cores))
    found = [Placement(host, here._replace(cores=node.cores(cpus)), running, "running now")]
    if facts.command.launcher and facts.local_size and facts.local_size <= placement.MOST_RANKS:
        policy = launchers.of(facts).binding(facts, facts.environ)
        planned = placement.on_node(range(facts.local_size), here, policy, facts, profile)
        found = [*(found if running else ()), Placement(host, here, planned, placement.describe(policy))]
    return found


def _running(here: Resources) -> tuple[Placed, ...]:
    members = {process.pid: ranks.member(process) for process in processes.table().values() if ranks.is_ours(process)}
    views = ranks.of(members.values())
    launches = list(dict.fromkeys(rank.launch for rank in views))
    placed = []
    for rank in views:
        letter = string.ascii_lowercase[launches.index(rank.launch) % 26] if len(launches) > 1 else ""
        visible = node.visible_gpus(members[rank.pid].environ) if here.gpus else ()
        with suppress(OSError):  # it has ended
            cpus = frozenset(os.sched_getaffinity(rank.pid))
            placed.append(Placed(rank.rank, cpus, visible[0].name if len(visible) == 1 else "", letter))
    return tuple(placed)
