"""Running a short-lived helper program."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mpilaunch.front import own_process
from mpilaunch.system import deadline

_LONGEST_WAIT = 86400  # poll() cannot count to a month
_running: set[int] = set()


def output_of(argv: Sequence[str], environ: Mapping[str, str], timeout: float, stdin: bytes = b"") -> str | None:
    """What it prints, or None if it could not finish. It never sees the job's stdin."""
    output, status = _run(argv, environ, timeout, stdin)
    return None if status is None else output


def failure_of(argv: Sequence[str], environ: Mapping[str, str], timeout: float) -> str:
    """Empty if it succeeds, and otherwise the last thing that it said."""
    output, status = _run(argv, environ, timeout, b"")
    if status == 0:
        return ""
    last_line = output.strip().rpartition("\n")[2]
    return last_line or ("it did not start, or did not finish" if status is None else f"it ended with status {status}")


def partial_output(argv: Sequence[str], environ: Mapping[str, str], timeout: float) -> str:
    """What it has printed by the time it ends, or is ended."""
    return _run(argv, environ, timeout, b"")[0]


def end_all() -> bool:
    """End the helpers that other threads are waiting for. Return whether there were any."""
    pids = list(_running)
    for pid in pids:
        _end(pid)
    return bool(pids)


def _end(pid: int) -> None:
    """With whatever it has started. Until it is reaped, its pid names that group and no other."""
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)


def _run(argv: Sequence[str], environ: Mapping[str, str], timeout: float, stdin: bytes) -> tuple[str, int | None]:
    import subprocess  # most launches find their answers in the cache, and do not pay for this import

    parent = os.getpid()

    def prepare() -> None:
        own_process.die_with(parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    try:
        # A session of its own keeps it away from the terminal, and from signals that are meant for the job.
        helper = subprocess.Popen(argv, env=environ, preexec_fn=prepare, start_new_session=True, **pipes)  # type: ignore[call-overload]
    except (OSError, ValueError, subprocess.SubprocessError):
        return "", None
    _running.add(helper.pid)
    try:
        with deadline.extended(timeout):
            return os.fsdecode(helper.communicate(stdin, min(timeout, _LONGEST_WAIT))[0]), helper.returncode
    except subprocess.TimeoutExpired as expired:
        _end(helper.pid)
        with suppress(subprocess.TimeoutExpired):
            helper.wait(1)
        return os.fsdecode(expired.output or b""), None
    finally:
        _running.discard(helper.pid)
