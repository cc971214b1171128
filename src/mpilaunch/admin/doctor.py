"""What `mpilaunch doctor` finds out. It changes nothing but the cache of trials."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.admin import services
from mpilaunch.clean import clean_all
from mpilaunch.clean.remove import Item
from mpilaunch.inspection import gather, library, node, topology
from mpilaunch.inspection.library import Library
from mpilaunch.inspection.topology import Topology
from mpilaunch.launch import sequence, trial_run
from mpilaunch.model import finding
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.profile import Profile
from mpilaunch.model.request import Request
from mpilaunch.rules import node as node_rules
from mpilaunch.rules import site as site_rules
from mpilaunch.rules import trial
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

_PYTHONS = ("python", "python3")
_LINKED_TO_MPI = ("ompi_info", "mpichversion")  # stand-ins for a compiled program
_HWLOC_SECONDS = 5


class Probe(NamedTuple):
    name: str
    result: str  # passed, failed or skipped
    seconds: float | None = None
    note: str = ""


class Examination(NamedTuple):
    facts: Facts
    node: node.Node
    topology: Topology
    library: Library | None
    launcher: str
    probes: list[Probe]
    leftovers: list[Item]
    findings: list[Finding]


def examine(argv: list[str], environ: dict[str, str], profile: Profile, tell: Callable[[str], None]) -> Examination:
    tell("looking for MPI")
    # A health check runs as root, and it is the node that is in question.
    profile = profile.changed({"verify.mode": "auto"} | ({} if argv else {"mpi.allow_root": True}), "doctor")
    program = argv or _stand_in(environ, profile)
    facts, plan, found = sequence.judge(Request(program, environ, profile), dry_run=True)
    used = _library(facts, plan.environ, profile) if program != ["/bin/true"] else None
    launcher = _launcher(facts, used)
    probes, faults = _probes(facts, used, launcher, profile, tell)
    tell("reading the topology")
    seconds = min(_HWLOC_SECONDS, profile["verify.timeout"])
    layout = topology.gather((used and used.hwloc) or topology.SYSTEM_HWLOC, plan.environ, seconds)
    machine = node.gather(facts, plan.environ, gpus=True, thorough=True)
    tell("looking for leftovers")
    scope = clean_all.scope(profile, environ)._replace(older_than=0)
    dead = [item for item in clean_all.clean(facts.host, scope, dry_run=True) if item.removed]
    found += faults + node_rules.check(facts, machine, plan.environ, plan.soft_limits(facts.host))
    found += [*site_rules.check(services.gather(facts.host.uid), machine, layout, plan.environ), *_leftovers(dead)]
    alike = {(each.rule, each.message): each for each in reversed(found)}  # both trials may say the same
    weighed = finding.weigh(reversed(alike.values()), profile.table("rules"))
    return Examination(facts, machine, layout, used, launcher, probes, dead, weighed)


def _stand_in(environ: dict[str, str], profile: Profile) -> list[str]:
    """A program that would load the MPI which the user's own would. It is never run."""
    python = next(filter(None, (files.which(name, environ) for name in _PYTHONS)), "")
    beside = os.path.dirname(files.which("mpirun", environ))
    compiled = [[path] for name in _LINKED_TO_MPI if beside and os.path.isfile(path := f"{beside}/{name}")]
    for argv in [[python, "-c", "from mpi4py import MPI"]] * bool(python) + compiled:
        if _library(gather.facts(argv, environ, profile, dry_run=True), environ, profile):
            return argv
    return ["/bin/true"]


def _library(facts: Facts, environ: dict[str, str], profile: Profile) -> Library | None:
    for subject in facts.subjects:
        if subject.target.python or subject.libmpi:
            words = library.probe_words(subject.target, subject.libmpi, "look")
            return library.identify(words, environ, Cache(""), profile["verify.timeout"], project=False)
    return None


def _launcher(facts: Facts, used: Library | None) -> str:
    """The one that the user would get, which need not be the library's own."""
    if facts.command.family == "mpirun":
        return files.which(facts.command.head.argv[0], facts.environ)
    return files.which("mpirun", facts.environ) or (used.launcher if used else "")


def _probes(
    facts: Facts, used: Library | None, launcher: str, profile: Profile, tell: Callable[[str], None]
) -> tuple[list[Probe], list[Finding]]:
    if not used or facts.position == "rank":
        why = "this is a rank; use sbatch --wrap, or an srun --pty shell" if used else "no MPI library was found"
        return [Probe(name, "skipped", note=why) for name in ("singleton", "two ranks")], []
    program = facts.command.programs[0]
    alone = list(facts.command.argv[program.at : program.end])
    if facts.command.launcher and facts.command.launcher.python:
        alone = ["python", *alone]
    together = list(facts.command.argv) if facts.command.family == "mpirun" else [launcher, "-n", "2", *alone]
    probes, faults = [], []
    for name, argv in (("singleton", alone), ("two ranks", together)):
        if not argv[0]:
            probes.append(Probe(name, "skipped", note="there is no mpirun"))
            continue
        tell(f"trying {name}")
        own, plan, _ = sequence.judge(Request(argv, facts.environ, profile), dry_run=True)
        result, _ = trial_run.attempt(
            own, own.subjects[0], plan.environ, profile, sequence.trial_starter(profile), always=False
        )
        fault = trial.judge(own, own.subjects[0], result, plan.environ)
        faults += [fault] if fault else []
        probes.append(Probe(name, "failed" if fault else "passed", result.seconds, fault.rule if fault else ""))
    return probes, faults


def _leftovers(dead: list[Item]) -> Iterator[Finding]:
    orphans = [f"{item.name} (pid {item.pid}): {item.reason}" for item in dead if item.kind == "process"]
    if orphans:
        yield finding.finding("orphan-processes", "warning", "processes of dead jobs are still running", *orphans[:3])
    size = sum(item.bytes for item in dead)
    if size:
        message = f"dead jobs' files take up {units.format_size(size)}"
        # Plain `clean` spares young files, which are counted here; 0 would take failed jobs' TMPDIRs too.
        yield finding.finding("shm-leftovers", "warning", message, fix="run `mpilaunch clean --older-than 1s`")
