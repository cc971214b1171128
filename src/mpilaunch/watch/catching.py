"""Catching threads where they are, without cutting a system call short, and a first idea of what they are in."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mpilaunch.model.watch import Activity
from mpilaunch.state.cache import Cache
from mpilaunch.system import threads
from mpilaunch.system.memory import AddressSpace
from mpilaunch.watch import calls

_SPIN_SECONDS = 0.05
_TURN_SECONDS = 3
_KERNEL_LOOKS, _KERNEL_TICKS = 40, 25


class Caught(NamedTuple):
    activity: Activity  # as far as the scheduler shows it
    space: AddressSpace
    sample: threads.Sample | None = None
    is_forbidden: bool = False

    def libraries(self) -> Iterator[str]:
        """Yield those that its stack points into, the innermost first. Some are left from earlier calls."""
        if self.sample:
            for address in (self.sample.program_counter, *self.sample.words()):
                if library := self.space.code_at(address):
                    yield library

    @property
    def library(self) -> str:
        """The one that it runs in, or that has called the system's. This takes no unwinding, and is only a hint."""
        if self.sample and not self.space.code_at(self.sample.program_counter):
            return ""  # code that was compiled on the fly
        return next((library for library in self.libraries() if not calls.is_system(library)), "")

    @property
    def only_spins(self) -> bool:
        """Whether it is in a library's polling loop."""
        library = self.library
        return (
            bool(self.sample and self.sample.is_yielding) or calls.is_communication(library) or calls.is_openmp(library)
        )


def catch(spaces: Mapping[int, AddressSpace]) -> dict[int, Caught]:
    """Catch the threads with those ids.

    Watchers take turns: to one of them, a rank that another stops for a moment would seem to sleep.
    """
    if not spaces:
        return {}
    with Cache.existing().turn(["catching ranks"], _TURN_SECONDS):
        before = {thread: threads.status(thread) for thread in spaces}
        in_kernel = _working_in_kernel([thread for thread in spaces if before[thread].state == "R"])
        return {thread: _catch(thread, space, before[thread], thread in in_kernel) for thread, space in spaces.items()}


def _catch(thread: int, space: AddressSpace, before: threads.Status, is_in_kernel: bool) -> Caught:
    """One that has slept since `before` may be about to do so again, so it is stopped only if it does not."""
    now = threads.status(thread)
    if now.state in "Tt" or now.is_traced:
        return Caught(Activity.STOPPED, space)
    spins = now.sleeps == before.sleeps and now.state == before.state == "R"
    if spins and is_in_kernel:
        return Caught(Activity.WORKING, space)
    try:
        sample = threads.sample(thread, space, spins=spins)
        if not sample and not spins and threads.status(thread).state == "R" and not _working_in_kernel([thread]):
            spins, sample = True, threads.sample(thread, space, spins=True)
    except OSError:
        return Caught(Activity.UNKNOWN, space, is_forbidden=True)
    return Caught(Activity.WORKING if spins or not sample else Activity.SLEEPING, space, sample)


def _working_in_kernel(running: list[int]) -> set[int]:
    """Return those whose time all goes into long system calls. A stop would make such a read or write return early."""
    before = {thread: threads.ticks(thread) for thread in running}
    left, system = set(running), dict[int, int]()
    for _ in range(_KERNEL_LOOKS if running else 0):
        time.sleep(_SPIN_SECONDS)
        left = {
            thread
            for thread in left
            if threads.status(thread).state == "R" and threads.ticks(thread).user == before[thread].user
        }
        system = {thread: threads.ticks(thread).system - before[thread].system for thread in left}
        if all(ticks >= _KERNEL_TICKS for ticks in system.values()):
            break
    return {thread for thread, ticks in system.items() if ticks > 2}  # with fewer, it has hardly been given the CPU
