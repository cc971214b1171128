"""Which rank failed first, and which only followed. The agent and the reader of logs both give it `Failure` records.

When one rank dies, the others lose their peer or are ended by the launcher, often within a millisecond. So the time
decides only among ends that are equally likely to be the cause.
"""

from __future__ import annotations

import re
import signal
from collections.abc import Iterable, Sequence
from enum import IntEnum

from mpilaunch.integrations import mpi
from mpilaunch.model.watch import Failure

CRASHES = (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT)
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
    told_to_end = [failure for failure in failed if was_told_to_end(failure)]
    first = min((failure for failure in failed if not _has_outstayed(failure, told_to_end)), key=order, default=None)
    return first if first and of(first) is not Blame.FOLLOWED else None


def _has_outstayed(failure: Failure, told_to_end: Sequence[Failure]) -> bool:
    """Return whether it is the KILL for a rank that has outlived its launcher's TERM, of which another has died."""
    if failure.signal != signal.SIGKILL or failure.cause or failure.logged:
        return False
    since = (failure.time - other.time for other in told_to_end if other.launch == failure.launch)
    return any(_SHORTEST_GRACE < seconds < _LONGEST_GRACE for seconds in since)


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
    # A shell adds 128 to a signal's number. Many programs exit with 2, so that is never taken for SIGINT.
    is_from_shell = (failure.status or 0) - 128 in _REQUESTS_TO_END
    return failure.signal in _REQUESTS_TO_END or is_from_shell or may_be_by(failure, signal.SIGTERM)
