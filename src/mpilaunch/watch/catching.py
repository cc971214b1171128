"""Catching threads where they are, without cutting a system call short, and a first idea of what they are in."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

from mpilaunch.model.watch import Activity
from mpilaunch.state.cache import Cache
from mpilaunch.system import linux, threads
from mpilaunch.system.memory import AddressSpace
from mpilaunch.watch import calls

_SPIN_SECONDS = 0.05
_TURN_SECONDS = 3
_CALLERS = 3
_LARGE_TRANSFER = 2**16  # bytes in one call
_YIELDS_EACH_TICK = 20  # the scheduler takes the CPU from a thread less often than that
_KERNEL_SAMPLES, _KERNEL_TICKS = 40, 25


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
        running = self.space.code_at(self.sample.program_counter) if self.sample else ""
        if not calls.is_system(running):
            return running
        # The system's frames have gaps, with addresses from earlier calls in them.
        near = list(islice((library for library in self.libraries() if not calls.is_system(library)), _CALLERS))
        return next((library for library in near if calls.may_wait_in(library)), near[0] if near else "")

    @property
    def only_spins(self) -> bool:
        """Whether it is in a library's polling loop."""
        return bool(self.sample and self.sample.is_yielding) or calls.may_wait_in(self.library)


def catch(spaces: Mapping[int, AddressSpace]) -> dict[int, Caught]:
    """Catch the threads with those ids.

    Watchers take turns: to one of them, a rank that another stops for a moment would seem to sleep.
    """
    if not spaces:
        return {}
    with Cache.existing().turn(["catching ranks"], _TURN_SECONDS):
        before = {thread: threads.status(thread) for thread in spaces}
        running = {thread: _transfers(thread) for thread in spaces if before[thread].state == "R"}
        in_kernel = _working_in_kernel(list(running))
        in_kernel |= {
            thread for thread, earlier in running.items() if _makes_large_transfers(earlier, _transfers(thread))
        }
        return {thread: _catch(thread, space, before[thread], thread in in_kernel) for thread, space in spaces.items()}


def _transfers(thread: int) -> tuple[int, int]:
    """Return the bytes that it has read and written, and in how many calls."""
    counts = [int(count) for count in linux.read(f"/proc/{thread}/task/{thread}/io").split()[1:8:2]]
    return sum(counts[:2]), sum(counts[2:])


def _makes_large_transfers(before: tuple[int, int], after: tuple[int, int]) -> bool:
    """Then it may be in the midst of the next one. MPI over TCP makes many small ones while it waits."""
    return after[0] - before[0] > _LARGE_TRANSFER * max(after[1] - before[1], 1)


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
    """Return those that are not seen outside long system calls. A stop would make a read or write return early."""
    before = {thread: (threads.ticks(thread), threads.status(thread)) for thread in running}

    def system_ticks(thread: int) -> int | None:
        """Return None once it has been seen outside. Rounding may add one tick to the user's time."""
        (old_ticks, old), ticks, now = before[thread], threads.ticks(thread), threads.status(thread)
        user, system = ticks.user - old_ticks.user, ticks.system - old_ticks.system
        has_yielded = now.preemptions - old.preemptions > _YIELDS_EACH_TICK * (system + 1)
        return None if now.state != "R" or user > 1 or has_yielded else system

    left = dict.fromkeys(running, 0)
    for _ in range(_KERNEL_SAMPLES):
        if all(ticks >= _KERNEL_TICKS for ticks in left.values()):
            break
        time.sleep(_SPIN_SECONDS)
        left = {thread: ticks for thread in left if (ticks := system_ticks(thread)) is not None}
    return set(left)
