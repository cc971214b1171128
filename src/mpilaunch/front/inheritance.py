"""The state that mpilaunch was started in, and that the job must get: variables, signals and limits."""

from __future__ import annotations

import os
import resource

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Iterable
else:
    import _signal as signal

# The shell in mpilaunch's command (bin/mpilaunch) saves the variables that it changes under this prefix.
_SAVED = "_MPL_"
_ADDED_BY_BASH = ("_", "SHLVL", "PWD", "OLDPWD")
_HIDDEN_FROM_BASH = ("PWD", "OLDPWD", "LC_ALL")  # these are saved as empty if they were not set

_mask: set[int] | None = None
_ignores_children = False


def own_environ() -> dict[str, str]:
    """Return the variables that mpilaunch was given. Python adds LC_CTYPE to its own, so they are read from /proc."""
    try:
        with open("/proc/self/environ", "rb") as block:
            return parse_environ(block.read())
    except OSError:
        return _before_shell(dict(os.environ))


def parse_environ(block: bytes) -> dict[str, str]:
    environ: dict[str, str] = {}
    for entry in os.fsdecode(block).split("\0"):
        name, equals, value = entry.partition("=")
        if name and equals:
            environ.setdefault(name, value)
    return _before_shell(environ)


def _before_shell(environ: dict[str, str]) -> dict[str, str]:
    if f"{_SAVED}PWD" not in environ:
        return environ
    saved = {name.removeprefix(_SAVED): value for name, value in environ.items() if name.startswith(_SAVED)}
    kept = {
        name: value for name, value in environ.items() if not name.startswith(_SAVED) and name not in _ADDED_BY_BASH
    }
    return kept | {name: value for name, value in saved.items() if value or name not in _HIDDEN_FROM_BASH}


def take_signals() -> None:
    """Note the signal state for the job, before mpilaunch changes it for itself. Only the first call counts."""
    global _mask, _ignores_children
    if _mask is None:
        _mask = set(signal.pthread_sigmask(signal.SIG_BLOCK, ()))
        # While SIGCHLD is ignored the kernel reaps our children, and their statuses are lost.
        _ignores_children = signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN


def restore_signals() -> None:
    # Python ignores these two before our code runs. One may be pending, because a write of ours failed while
    # it was blocked. Ignoring it once more discards it, or it would kill the job.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_IGN)
        signal.signal(number, signal.SIG_DFL)
    if _ignores_children:
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, _mask or ())


def die_of_interrupt() -> None:
    """Undo Python's handler for SIGINT, which would print a traceback."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)


def set_soft_limits(limits: Iterable[tuple[int, int]]) -> None:
    """Each is the number of a resource, and its value."""
    for which, value in limits:
        try:
            resource.setrlimit(which, (value, resource.getrlimit(which)[1]))
        except (OSError, ValueError):
            continue


def fill_standard_descriptors() -> None:
    """Keep our own files off 0, 1 and 2 where those are closed. The job still finds them closed."""
    try:
        while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
            pass
    except OSError:
        return
    os.close(fd)
