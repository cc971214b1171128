"""Which rank failed first, and which only followed. The agent and the reader of logs both give it `Failure` records.

When one rank dies, the others lose their peer or are ended by the launcher, often within a millisecond. So the time
decides only among ends that are equally likely to be the cause.
"""

from __future__ import annotations

import re
import signal
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from enum import IntEnum

from mpilaunch.integrations import mpi
from mpilaunch.model.exit_status import SIGNAL_BASE
from mpilaunch.model.watch import Failure

_FAULTS = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE)  # the kernel's answers to a rank's own act
CRASHES = (*_FAULTS, signal.SIGABRT)
SAME_MOMENT = 0.15  # in seconds; Open MPI lets the other ranks live for at least a quarter of a second
LOST_PEER = re.compile(
    r"Connection (?:closed|reset) by (?:remote )?peer|Broken pipe|remote process exited|Socket closed"
    r"|ncclRemoteError|MPI_ERR_PROC_FAILED|Process failure|SignalException"
)
# How a communication library raises those. Python's own sockets and pipes may lead anywhere, such as to a download.
_LIBRARY_ERROR = re.compile(r"\w*RuntimeError|Dist\w*Error|Exception|SignalException")
# How PyTorch gives up waiting for other ranks. DistBackendError and DistStoreError alone may be any other error.
TIMED_OUT = re.compile(
    r"Timed out waiting \d+ ?ms for \w+ operation"  # Gloo
    r"|collective operation timeout|ran for \d+ milliseconds before timing out"  # NCCL's watchdog, or a blocking wait
    r"|(?:failed to pass|successfully reached) monitoredBarrier"
    r"|Timed out after \d+ seconds waiting for clients|Timed out initializing process group"  # at the start
    r"|wait timeout after \d+ ?ms|Socket Timeout"  # for a key that another rank should have put in the store
)
_NETWORK_ERROR = "DistNetworkError"  # also for a port that is taken, which `explain` has to name
_SHORTEST_GRACE, _LONGEST_GRACE = 0.1, 60  # in seconds, between a launcher's TERM and its KILL
_REQUESTS_TO_END = (signal.SIGTERM, signal.SIGINT)
_SENT_BY_LAUNCHERS = (*_REQUESTS_TO_END, signal.SIGHUP, signal.SIGPIPE)


class Blame(IntEnum):
    """How likely a rank's end is the cause of the others'. The likeliest sorts first."""

    CRASH = 0  # only in a log, whose order is not that of the ends
    OWN = 1
    MAY_HAVE_FOLLOWED = 2
    UNCLEAR = 3  # a launcher has printed a number that may be an exit code or a signal
    FOLLOWED = 4  # it lost its peer, or was told to end


def of(failure: Failure) -> Blame:
    has_lost_peer = bool(LOST_PEER.search(failure.cause)) or _NETWORK_ERROR in failure.cause
    if was_told_to_end(failure) or (has_lost_peer and _LIBRARY_ERROR.match(failure.cause)):
        return Blame.FOLLOWED
    may_be_aborted = failure.status in mpi.get(failure.library).lost_peer_statuses and not failure.cause
    if failure.may_be_launchers or may_be_aborted or has_lost_peer:
        return Blame.MAY_HAVE_FOLLOWED
    if failure.logged and failure.signal in (*CRASHES, signal.SIGKILL):
        return Blame.CRASH
    is_unclear = failure.logged and (may_be_by(failure, signal.SIGKILL) or may_be_by(failure, signal.SIGSEGV))
    return Blame.UNCLEAR if is_unclear else Blame.OWN


def order(failure: Failure) -> tuple[Blame, bool, float]:
    """Return the key by which the first failure sorts first. A launcher's own timing counts for more than a log's."""
    return of(failure), not (failure.logged and failure.logged.is_root), failure.time


def first_failure(failures: Iterable[Failure]) -> Failure | None:
    """Return the likeliest cause, or None if all of them only followed."""
    failed = [failure for failure in failures if failure.status != 0]
    told_to_end = _times_by_launch(filter(was_told_to_end, failed))
    faults = _times_by_launch(filter(_is_fault, failed))
    candidates = [
        failure
        for failure in failed
        if not _has_outstayed(failure, told_to_end.get(failure.launch, ()))
        and not _has_overtaken(failure, faults.get(failure.launch, ()))
    ]
    first = min(candidates, key=order, default=None)
    return first if first and of(first) is not Blame.FOLLOWED else None


def _times_by_launch(failures: Iterable[Failure]) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {}
    for failure in sorted(failures, key=lambda failure: failure.time):
        times.setdefault(failure.launch, []).append(failure.time)
    return times


def _is_any_between(times: Sequence[float], earliest: float, latest: float) -> bool:
    return bisect_right(times, earliest) < bisect_right(times, latest)


def _is_fault(failure: Failure) -> bool:
    """Return whether the kernel has ended it, for its own act or for want of memory. No lost peer does that."""
    is_oom_kill = failure.signal == signal.SIGKILL and bool(failure.cause)
    return (failure.signal in _FAULTS or is_oom_kill) and not failure.logged and of(failure) is Blame.OWN


def _has_outstayed(failure: Failure, told_to_end: Sequence[float]) -> bool:
    """Return whether it is the KILL for a rank that has outlived its launcher's TERM, of which another has died."""
    is_bare_kill = failure.signal == signal.SIGKILL and not (failure.cause or failure.logged)
    return is_bare_kill and _is_any_between(told_to_end, failure.time - _LONGEST_GRACE, failure.time - _SHORTEST_GRACE)


def _has_overtaken(failure: Failure, faults: Sequence[float]) -> bool:
    """Return whether it has gone without a cause, a moment before another rank was seen to have died of a fault.

    A dying rank's connections close before its death shows, so a peer that exits or aborts at that may be gone sooner.
    """
    is_bare = failure.signal in (0, signal.SIGABRT) and not (failure.cause or failure.logged)
    return is_bare and _is_any_between(faults, failure.time, failure.time + SAME_MOMENT)


def has_timed_out(failure: Failure) -> bool:
    """Return whether it gave up waiting for other ranks. Then it is a victim, even if it died first."""
    return bool(TIMED_OUT.search(failure.cause))


def may_have_timed_out(failure: Failure) -> bool:
    """NCCL's watchdog aborts a rank that has waited too long, and leaves no exception."""
    return has_timed_out(failure) or (failure.signal == signal.SIGABRT and not failure.cause)


def may_be_by(failure: Failure, number: int) -> bool:
    """Return whether that signal may have ended it."""
    may_be_signal = bool(failure.logged and failure.logged.status_may_be_signal)
    return failure.signal == number or (may_be_signal and failure.status == number)


def was_told_to_end(failure: Failure) -> bool:
    if not failure.logged:
        return failure.signal in _SENT_BY_LAUNCHERS and not failure.cause
    # Many programs exit with 2, so that is never taken for SIGINT.
    is_from_shell = (failure.status or 0) - SIGNAL_BASE in _REQUESTS_TO_END
    return failure.signal in _REQUESTS_TO_END or is_from_shell or may_be_by(failure, signal.SIGTERM)
