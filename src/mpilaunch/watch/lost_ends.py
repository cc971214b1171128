"""Which rank failed first, among ends whose statuses are lost. hangups.py tells which of them were unprompted."""

from __future__ import annotations

import signal
from collections.abc import Iterable, Sequence

from mpilaunch.integrations.launchers.base import Launcher
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.watch import Failure
from mpilaunch.processes import blame
from mpilaunch.processes.blame import SAME_MOMENT, Blame

_NOTICING_SECONDS = 5  # a rank may take so long to miss its peer


def first(
    ends: Sequence[Failure], size: int | None, launcher: Launcher, launchers_status: int | None = None
) -> Failure | None:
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
    elif _tells_of_crash(launchers_status) and all(end.host == earliest.host for end in ends):
        # So the launcher has not ended them all. One daemon's hang-ups keep their order, however late we read them.
        has_rival = bool(later)
    else:
        # It must have gone well before all others, but for those that are known to have died of it.
        others = [end for end in ends if end.rank != earliest.rank and not _has_followed(end)]
        has_rival = any(end.time < earliest.time + SAME_MOMENT for end in others)
    return None if has_rival else earliest


def _tells_of_crash(launchers_status: int | None) -> bool:
    return (launchers_status or 0) - SIGNAL_BASE in blame.CRASHES


def _has_followed(end: Failure) -> bool:
    """Return whether it seems to have died for want of a peer.

    A rank that got TERM does not count, since its launcher may have ended all ranks together.
    """
    return end.status is not None and blame.of(end) >= Blame.MAY_HAVE_FOLLOWED and not blame.was_told_to_end(end)


def _missed_by_others(ends: Sequence[Failure]) -> Failure | None:
    """Return the first lost end, if a rank has raised that its peer is gone, and no other failure has a cause."""
    lost = sorted((end for end in ends if end.status is None), key=lambda end: end.time)
    known = [end for end in ends if end.status is not None]
    have_followed = all(blame.of(end) is Blame.FOLLOWED for end in known) and any(end.cause for end in known)
    if not (lost and have_followed) or any(end.time < lost[0].time + SAME_MOMENT for end in lost[1:]):
        return None
    # Of several, the first must also have gone before it was missed. A single one may just have been noticed late.
    is_in_time = len(lost) == 1 or all(lost[0].time < end.time + SAME_MOMENT for end in known)
    return lost[0] if is_in_time else None


def explained(end: Failure, launcher: Launcher, launchers_status: int | None) -> Failure | None:
    """Return it with what its launcher's status tells, or None if it need not have failed.

    The only cause that it can have so far is an OOM kill. Behind a script, the launcher's status is unknown.
    """
    passes_status_on = end.is_unprompted and not launcher.kills_at_once
    if passes_status_on and _tells_of_crash(launchers_status):
        return end._replace(status=SIGNAL_BASE - (launchers_status or 0), cause="")
    if end.cause:
        return end._replace(status=-signal.SIGKILL)
    if not end.is_unprompted:
        return end._replace(cause=f"another rank lost its connection to it, and only {launcher.title} has its status")
    if launchers_status in launcher.timeout_statuses or (passes_status_on and launchers_status is None):
        return None
    if passes_status_on and launchers_status == SIGNAL_BASE + signal.SIGKILL:
        return end._replace(status=-signal.SIGKILL)
    # Any other status may be the launcher's own. Hydra mixes those of all ranks, and gives a signal as its bare number.
    cause = "it never reached MPI_Finalize"
    if passes_status_on:
        cause += f", and {launcher.title} exited with {launchers_status}"
    elif launchers_status in blame.CRASHES:
        name = signal.Signals(launchers_status).name
        cause += f", and {launcher.title} exited with {launchers_status}, the number of {name}"
    return end._replace(cause=cause)


def may_follow(failure: Failure, lost: Iterable[Failure]) -> bool:
    """Return whether it may have died of the end of a rank whose status is lost."""
    rivals = [end for end in lost if end.launch == failure.launch and end.rank != failure.rank]
    if blame.of(failure) is Blame.MAY_HAVE_FOLLOWED:
        return bool(rivals)
    # A compiled rank that has lost its peer may exit with any status.
    is_bare_exit = not (failure.cause or failure.signal)
    return is_bare_exit and any(-SAME_MOMENT < failure.time - end.time < _NOTICING_SECONDS for end in rivals)
