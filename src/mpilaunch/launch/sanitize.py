"""`mpilaunch.sanitize()`: a launch whose job is the process that is already running."""

from __future__ import annotations

import os
import re
import signal
import sys
import warnings

from mpilaunch.errors import REFUSED, Error
from mpilaunch.injected import sitecustomize
from mpilaunch.inspection import rank
from mpilaunch.launch import sequence
from mpilaunch.launch.prepare import Prepared
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.plan import python
from mpilaunch.profile import lookup
from mpilaunch.state import marker, record
from mpilaunch.supervise import cleanup_daemon, execute
from mpilaunch.system import processes

_TOO_LATE = (
    "mpilaunch.sanitize() came after MPI_Init and changed nothing; call it before `from mpi4py import MPI`"
    " (in a notebook, restart the kernel first)"
)
_applied: dict[str, str | None] = {}


def sanitize(profile: str | os.PathLike[str] | None) -> dict[str, str | None]:
    environ = dict(os.environ)
    if _applied or marker.is_disabled(environ):  # a notebook's first cell is run again and again
        return dict(_applied)
    if _has_started_mpi():
        warnings.warn(_TOO_LATE, RuntimeWarning, stacklevel=3)
        return {}
    # With its script named, MPI's start-up is tried first. That needs children's statuses.
    can_wait = signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL
    script = [path for path in sys.argv[:1] if can_wait and os.path.isfile(path)]
    request = Request([sys.executable, *script], environ, lookup.load(os.fspath(profile or ""), environ), exec=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of fork() beside a notebook's threads
            judged, prepared = sequence.begin(request)
            if judged.refused:
                errors = [each for each in judged.findings if each.severity == "error"]
                raise Error(*(line for each in errors for line in each.lines()), status=REFUSED)
            if prepared:
                _hand_to_watcher(prepared, under_hydra=judged.facts.is_hydra_rank)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _apply(judged.plan)
    return dict(_applied)


def _has_started_mpi() -> bool:
    mpi = sys.modules.get("mpi4py.MPI")
    return bool((mpi and mpi.Is_initialized()) or re.search(rank.INITIALISED, processes.maps(os.getpid())))


def _hand_to_watcher(prepared: Prepared, *, under_hydra: bool) -> None:
    cleanup_daemon.start(prepared, detach=True, under_hydra=under_hydra)
    prepared.record.close()
    # /proc shows no marker for our forks. A lock of our own, which they inherit, keeps their directories.
    record.Record.join(os.path.dirname(prepared.record.path), prepared.record.id)


def _apply(plan: Plan) -> None:
    execute.raise_limits(plan.limits)
    tempfile, before = sys.modules.get("tempfile"), os.environ.get("TMPDIR")
    for name, change in plan.changes.items():
        _applied[name] = change.value
        if change.value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = change.value
    # tempfile remembers its first choice. One that the program made itself stays.
    if tempfile and "TMPDIR" in plan.changes and tempfile.tempdir in (before, "/tmp", "/var/tmp", os.getcwd()):
        tempfile.tempdir = None  # type: ignore[attr-defined]
    if python.ABORT in plan.changes:
        sitecustomize.abort_on_exception()
