"""What mpilaunch does to its own processes: forking, naming and ending them, and taking their signals."""

from __future__ import annotations

import ctypes
import gc
import os

from mpilaunch.front import inheritance

TYPE_CHECKING = False
if TYPE_CHECKING:
    import signal
    from collections.abc import Callable, Iterable, Sequence
    from typing import NoReturn
else:
    import _signal as signal

# Users see these names in `ps`.
AGENT_NAME = "mpl-watcher"
WITNESS_NAME = "mpl-witness"
TRIAL_NAME = "mpl-trial"

ALL_SIGNALS = frozenset(range(1, signal.NSIG)) - {32, 33}  # glibc keeps two for itself

_PR_SET_PDEATHSIG = 1
_PR_SET_DUMPABLE = 4
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_PR_SET_PTRACER = 0x59616D61

_libc = ctypes.CDLL(None)


def _prctl(option: int, value: int | bytes) -> None:
    zero = ctypes.c_ulong(0)
    _libc.prctl(option, ctypes.c_ulong(value) if isinstance(value, int) else value, zero, zero, zero)


def adopt_orphans() -> None:
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def set_dumpable(is_dumpable: bool) -> None:
    """Allow or forbid a core file. RLIMIT_CORE would not do: it is ignored where core_pattern is a pipe."""
    _prctl(_PR_SET_DUMPABLE, is_dumpable)


def admit_tracer(pid: int) -> None:
    """Under Yama's mode 1, let that process and its descendants trace this one. It lasts through an exec."""
    _prctl(_PR_SET_PTRACER, pid)


def die_with(parent: int) -> None:
    """Have this freshly forked child killed when its parent ends, even if it already has."""
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        os._exit(128 + signal.SIGKILL)


def rename(name: str, arguments: Sequence[str] = ()) -> None:
    """Change both the name and the command line that ps and pkill see. Of too many arguments, the last ones stay."""
    _prctl(_PR_SET_NAME, name.encode())
    with open("/proc/self/stat", "rb") as stat:
        fields = stat.read().rpartition(b")")[2].split()
    start, end = map(int, fields[45:47] or (0, 0))
    if end > start:
        room, tail = end - start - 1, os.fsencode("\0".join(arguments))
        title = name.encode() + b"\0" + tail[max(0, len(tail) + len(name) + 1 - room) :]
        ctypes.memset(start, 0, end - start)
        ctypes.memmove(start, title, min(len(title), room))


def block_signals() -> set[int]:
    """Block all of them in this thread, and return the mask that it had."""
    return set(signal.pthread_sigmask(signal.SIG_BLOCK, ALL_SIGNALS))


def next_signal(seconds: float) -> tuple[int, int, int] | None:
    """Take any pending signal, and return its number, code and sender.

    signal.sigtimedwait returns uninitialised memory if the process is stopped past the deadline.
    """
    everything, info = (ctypes.c_char * 128)(), (ctypes.c_int * 32)()
    _libc.sigfillset(everything)
    limit = (ctypes.c_long * 2)(int(seconds), int(seconds % 1 * 1e9))
    if _libc.sigtimedwait(everything, info, limit) < 0:
        return None
    return info[0], info[2], info[4 if ctypes.sizeof(ctypes.c_void_p) == 8 else 3]


def fork(work: Callable[[], int | None]) -> int:
    """Run work in a child that never returns into the caller's code."""
    pid = os.fork()
    if pid:
        return pid
    gc.freeze()  # under sanitize(), a finalizer of the program's could delete its files
    status = 1
    try:
        status = work() or 0
    finally:
        os._exit(status)


def become_helper(name: str, keep: Iterable[int], arguments: Sequence[str] = ()) -> None:
    """Let go of the job's descriptors and working directory, block all signals, and take another name.

    A reader of the job's output would wait for us otherwise, and `pkill mpilaunch` would hit the helpers too.
    """
    block_signals()
    rename(name, arguments)
    os.chdir("/")
    close_all_but(keep)
    inheritance.fill_standard_descriptors()


def close_all_but(keep: Iterable[int]) -> None:
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - set(keep):
        os.closerange(fd, fd + 1)  # it ignores the one that the listing itself has used


def has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def leave(status: int) -> NoReturn:
    """Exit. A negative status is a signal to die of, so that the caller sees what it would see bare."""
    if status < 0:
        set_dumpable(False)
        if -status in ALL_SIGNALS and -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        os.kill(os.getpid(), -status)
        status = 128 - status  # pid 1 cannot signal itself
    os._exit(status)
