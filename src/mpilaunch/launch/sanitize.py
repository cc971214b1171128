"""`mpilaunch.sanitize()`: a launch whose job is the process that is already running."""

from __future__ import annotations

import os
import signal
import sys
import warnings

from mpilaunch.agent.prepare import Prepared
from mpilaunch.errors import REFUSED, Error
from mpilaunch.facts import execute
from mpilaunch.facts.judge import Judged
from mpilaunch.injected.hook import sitecustomize as hook
from mpilaunch.integrations import launchers, mpi
from mpilaunch.launch import fallback, sequence
from mpilaunch.launch.fallback import Trouble
from mpilaunch.model.finding import errors
from mpilaunch.model.plan import Plan
from mpilaunch.model.request import Request
from mpilaunch.plan import python
from mpilaunch.state import marker, record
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
    # If its script is named, MPI's start-up is tried first. That needs the statuses of children, which an
    # ignored SIGCHLD loses.
    can_wait = signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL
    script = [path for path in sys.argv[:1] if can_wait and os.path.isfile(path)]
    chosen = fallback.profile(os.fspath(profile or ""), environ)
    # This Python has started already, so only its children would find a hook in PYTHONPATH.
    without_hook = chosen.changed(dict.fromkeys(python.KEYS, False), "sanitize()")
    request = Request([sys.executable, *script], environ, without_hook, exec=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # of fork() beside a notebook's threads
            judged, prepared = sequence.begin(request)
            if judged.refused:
                raise Error(*(line for finding in errors(judged.findings) for line in finding.lines()), status=REFUSED)
            if prepared:
                judged = _hand_over(request, judged, prepared)
    except Error:
        raise
    except Exception as error:
        fallback.give_up(request, error)
        return {}
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _apply(judged.plan)
    if chosen["python.abort_on_exception"]:
        hook.abort_on_exception()
    return dict(_applied)


def _has_started_mpi() -> bool:
    module = sys.modules.get("mpi4py.MPI")
    return bool(module and module.Is_initialized()) or mpi.is_initialised(processes.maps(os.getpid()))


def _hand_over(request: Request, judged: Judged, prepared: Prepared) -> Judged:
    try:
        facts = judged.facts
        sequence.hand_over(prepared, keeps_stderr=facts.is_rank and launchers.of(facts).ranks_need_exec)
    except Trouble as trouble:
        sequence.tell(request, judged, [trouble.finding])
        return fallback.without_directories(request, judged)
    prepared.record.close()
    # /proc shows the environment that a process started with, so our forks will lack the job's marker.
    # They inherit this new lock instead, which keeps the directories for as long as any of them lives.
    record.Record.join(os.path.dirname(prepared.record.path), prepared.record.id)
    return judged


def _apply(plan: Plan) -> None:
    execute.raise_limits(plan.limits)
    tempfile, before = sys.modules.get("tempfile"), os.environ.get("TMPDIR")
    for change in plan.changes:
        _applied[change.name] = change.value
        if change.value is None:
            os.environ.pop(change.name, None)
        else:
            os.environ[change.name] = change.value
    # tempfile remembers its first choice. One that the program made itself stays.
    if tempfile and "TMPDIR" in _applied and tempfile.tempdir in (before, "/tmp", "/var/tmp", os.getcwd()):
        tempfile.tempdir = None  # type: ignore[attr-defined]
