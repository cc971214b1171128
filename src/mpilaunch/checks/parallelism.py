"""Whether a job has the parallelism that was asked for: its copies have joined, and it uses its allocation.

Either may be meant, as in a task farm or in a batch script's serial phase. So each finding needs a sign that the job
was to be one parallel whole. watch/joining.py and watch/allocation.py make the observations.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpilaunch import masking
from mpilaunch.integrations import frameworks, launchers, schedulers
from mpilaunch.model.enums import Hint, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.start import Granted, ProgramKind
from mpilaunch.model.watch import RankView
from mpilaunch.text import plural, short_host, shortened

_MOST_NAMED = 4


class Usage(NamedTuple):
    """A program that can run as several ranks, and runs on this node alone."""

    kind: ProgramKind
    argv: tuple[str, ...]
    is_one_rank: bool = True  # else it starts ranks or workers of its own, or may
    has_group: bool = False  # it has started MPI or torch.distributed, so it is meant to have a GPU for each rank


def not_joined(rank: RankView, seen: str, facts: Facts, environ: Mapping[str, str]) -> Finding:
    """`seen` is what that rank did without the others, and `environ` its variables."""
    program = _shown(launchers.alone(facts.command, facts.command.programs[0], facts.environ))
    message = f"{rank.size} copies of `{program}` were started as one job, but they have not joined: each works alone"
    evidence = f"rank {rank.rank} on {rank.host} {seen}"
    has_accelerator = not facts.node or facts.node.may_have_accelerator
    fix = frameworks.get(ProgramKind.TORCH).how_to_join(facts.hints, environ, has_accelerator=has_accelerator)
    found = finding("ranks-not-joined", Severity.WARNING, message, evidence)
    return found._replace(fix=fix, hosts=(rank.host,), ranks=(rank.rank,))


def unused(granted: Granted, usage: Usage, facts: Facts) -> Finding | None:
    here = short_host(facts.host.name)
    job, program = f"job {facts.allocation.id}", _shown(usage.argv)
    if len(granted.slots) > 1:
        own = (here, schedulers.node_name(facts.environ))
        idle = [slots.host for slots in granted.slots if short_host(slots.host) not in own]
        named = ", ".join(idle[:_MOST_NAMED]) + (", ..." if len(idle) > _MOST_NAMED else "")
        message = f"{job} has {len(granted.slots)} nodes, but `{program}` runs on {here} alone, and not on {named}"
    elif usage.is_one_rank and granted.tasks > 1:
        message = f"{job} has {granted.tasks} tasks, but `{program}` runs as one rank"
    elif usage.is_one_rank and usage.has_group and granted.gpus > 1:
        message = f"{job} has {granted.gpus} GPUs on {here}, but `{program}` runs as one rank"
    else:
        return None
    return finding("allocation-unused", Severity.WARNING, message, fix=_way_to_fill(granted, usage, facts))


def _way_to_fill(granted: Granted, usage: Usage, facts: Facts) -> str:
    if (
        usage.kind is ProgramKind.TORCH and Hint.STARTS_RANKS in facts.hints
    ):  # each of several copies would start them all
        return "ask for one node, since the program starts its ranks itself, and only on its own node"
    ranks, cpus = granted.gpus * len(granted.slots), sum(slots.cpus for slots in granted.slots)
    needs_number = granted.gpus > 1 and ranks > sum(slots.tasks for slots in granted.slots)
    is_clear = facts.uses_mpi or any(program.framework for program in facts.programs)
    kind = [] if is_clear else ["--as", str(usage.kind)]
    lacks_cpus = needs_number and 0 < cpus < ranks
    size = str(ranks) if needs_number and not lacks_cpus else "auto"
    line = masking.command_line(["mpilaunch", "-n", size, *kind, *usage.argv])
    if lacks_cpus:
        return f"ask for {plural(granted.gpus, 'task')} on each node, and start it with: {line}"
    return f"start it with: {line}"


def _shown(argv: Sequence[str]) -> str:
    return shortened(masking.command_line(argv), 80)
