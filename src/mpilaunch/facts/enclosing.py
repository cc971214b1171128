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
from mpilaunch.system import files, linux, processes

_WAITING_PREFIXES = ("time", "timeout")  # they stay as the parent of their one command
_SCRIPT_DESCRIPTORS = (255, 10)  # bash's and dash's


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
        parsed = command.parse([shell, *_arguments(ancestor.pid)], profile, facts.environ)
        found |= gather.hints_of(parsed, Position.SINGLETON, profile, facts.environ, Cache("")).hints
    return found


def _arguments(shell: int) -> list[str]:
    """A script may have changed its directory since it was named, but the shell still has it open."""
    opened = (linux.read_link(f"/proc/{shell}/fd/{fd}") for fd in _SCRIPT_DESCRIPTORS)
    arguments = processes.argv(shell)[1:]
    names = {os.path.basename(word) for word in arguments}
    return [path for path in opened if os.path.basename(path) in names and files.is_file(path)][:1] or arguments
