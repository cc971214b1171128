"""The placements that `doctor` draws: of the user's ranks on this node, and of the command that it is given."""

from __future__ import annotations

import os
import string
from contextlib import suppress

from mpilaunch.choose import placement
from mpilaunch.facts import resources
from mpilaunch.integrations import launchers
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Profile
from mpilaunch.model.start import Placed, Placement, Resources
from mpilaunch.processes import ranks
from mpilaunch.system import processes


def gather(facts: Facts, profile: Profile) -> list[Placement]:
    here, host = resources.gather(facts.environ), (facts.host.name,)
    running = _running(here)
    # They may well run on CPUs that we ourselves may not use.
    cpus = frozenset[int]().union(*(placed.cpus for placed in running), *(core.cpus for core in here.cores))
    found = [Placement(host, here._replace(cores=resources.cores(cpus)), running, "running now")]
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
        visible = resources.visible_gpus(members[rank.pid].environ) if here.gpus else ()
        with suppress(OSError):  # it has ended
            cpus = frozenset(os.sched_getaffinity(rank.pid))
            placed.append(Placed(rank.rank, cpus, visible[0].name if len(visible) == 1 else "", letter))
    return tuple(placed)
