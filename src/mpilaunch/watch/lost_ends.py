"""Which rank failed first, among ends whose statuses are lost. hangups.py tells which of them were unprompted."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Sequence

from mpilaunch.integrations.launchers.base import Launcher
from mpilaunch.model.watch import Failure
from mpilaunch.processes import blame
from mpilaunch.processes.blame import Blame

_SAME_MOMENT = 0.15  # in seconds; Open MPI lets the other ranks live for at least a quarter of a second
_SIGNAL_BASE = 128


def first(ends: Sequence[Failure], size: int | None, launcher: Launcher) -> Failure | None:
    """Return the end with which a launch's failure began, if that is certain. Its failures are among the ends."""
    unprompted = sorted((end for end in ends if end.is_unprompted), key=lambda end: end.time)
    # A rank of which nothing is known may be the cause, as when its node has gone down.
    if len({end.rank for end in ends}) != size:
        return None
    if not unprompted:
        return _missed_by_others(ends)
    earliest, *later = unprompted
    if launcher.kills_at_once:
        # The ends are milliseconds apart, so the nodes' clocks may only object.
        has_rival = bool(later) or any(end.host != earliest.host and end.time < earliest.time for end in ends)
    else:
        # Ranks that go together have been ended together, and one that has called MPI_Abort goes before the others.
        has_rival = any(end.time < earliest.time + _SAME_MOMENT for end in later) or any(
            end.time < earliest.time - _SAME_MOMENT for end in ends
        )
    return None if has_rival else earliest


def _missed_by_others(ends: Sequence[Failure]) -> Failure | None:
    """Return the first lost end, if a rank has raised that its peer is gone, and no other failure has a cause."""
    lost = sorted((end for end in ends if end.status is None), key=lambda end: end.time)
    known = [end for end in ends if end.status is not None]
    have_followed = all(blame.of(end) is Blame.FOLLOWED for end in known) and any(end.cause for end in known)
    if not (lost and have_followed) or any(end.time < lost[0].time + _SAME_MOMENT for end in lost[1:]):
        return None
    # Of several, the first must also have gone before it was missed. A single one may just have been noticed late.
    is_in_time = len(lost) == 1 or all(lost[0].time < end.time + _SAME_MOMENT for end in known)
    return lost[0] if is_in_time else None


def explained(end: Failure, launcher: Launcher, launchers_status: int | None) -> Failure:
    """Return it with what its launcher's status tells. The only cause that it can have so far is an OOM kill."""
    if launchers_status is not None and end.is_unprompted and not launcher.kills_at_once:
        # Such a launcher exits with the status of the first to fail.
        is_signal = launchers_status - _SIGNAL_BASE in signal.valid_signals()
        status = _SIGNAL_BASE - launchers_status if is_signal else launchers_status
        return end._replace(status=status, cause=end.cause if status == -signal.SIGKILL else "")
    if end.cause:
        return end._replace(status=-signal.SIGKILL)
    if not end.is_unprompted:
        return end._replace(cause=f"another rank lost its connection to it, and only {launcher.title} has its status")
    cause = "it never reached MPI_Finalize"
    # Hydra mixes the statuses of all ranks, and gives a signal as its bare number.
    if launchers_status in (*blame.CRASHES, signal.SIGKILL):
        name = signal.Signals(launchers_status).name
        cause += f", and {launcher.title} exited with {launchers_status}, the number of {name}"
    return end._replace(cause=cause)


def may_follow(failure: Failure, lost: Iterable[Failure]) -> bool:
    """Return whether it may have died of the end of a rank whose status is lost."""
    has_rival = any(end.launch == failure.launch and end.rank != failure.rank for end in lost)
    return has_rival and blame.of(failure) is Blame.MAY_HAVE_FOLLOWED
