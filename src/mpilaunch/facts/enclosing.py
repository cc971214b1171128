"""What else the batch script that has started mpilaunch may do."""

from __future__ import annotations

import os

from mpilaunch.facts import command, gather
from mpilaunch.integrations import schedulers
from mpilaunch.integrations.prefixes import is_shell
from mpilaunch.model.enums import Hint, Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Profile
from mpilaunch.state.cache import Cache
from mpilaunch.system import linux, processes

_WAITING_PREFIXES = ("time", "timeout")  # they stay as the parent of their one command


def hints(facts: Facts, profile: Profile) -> frozenset[Hint]:
    """Return those of the shell scripts above us in the allocation. Any other program there may start many like us."""
    found: frozenset[Hint] = frozenset()
    for ancestor in processes.ancestors():
        if schedulers.allocation(processes.environ(ancestor.pid)) != facts.allocation:
            break
        if ancestor.name in _WAITING_PREFIXES:
            continue
        shell = linux.read_link(f"/proc/{ancestor.pid}/exe")
        if not is_shell(os.path.basename(shell).removesuffix("-static")):
            return found | {Hint.SHARES_ALLOCATION}
        parsed = command.parse([shell, *processes.argv(ancestor.pid)[1:]], profile, facts.environ)
        found |= gather.hints_of(parsed, Position.SINGLETON, profile, facts.environ, Cache("")).hints
    return found
