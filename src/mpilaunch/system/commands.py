"""Running a short-lived helper program."""

from __future__ import annotations

import errno
import os
import signal
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from mpilaunch.front import own_process
from mpilaunch.system import deadline

if TYPE_CHECKING:
    from subprocess import Popen

LONGEST_WAIT = 86400  # poll() cannot count to a month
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


def start(argv: Sequence[str], environ: Mapping[str, str], *, has_input: bool = False) -> Popen[bytes]:
    """Return a helper whose stdout and stderr are one pipe, or raise OSError. The caller must `finish` it."""
    import subprocess  # most launches find their answers in the cache, and do not pay for this import

    parent = os.getpid()

    def prepare() -> None:
        own_process.die_with(parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    try:
        helper = subprocess.Popen(
            argv,
            env=environ,
            stdin=subprocess.PIPE if has_input else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            preexec_fn=prepare,
            start_new_session=True,  # away from the terminal, and from signals that are meant for the job
        )
    except (ValueError, subprocess.SubprocessError) as error:
        raise OSError(errno.EINVAL, str(error)) from error
    _running.add(helper.pid)
    return helper


def finish(helper: Popen[bytes], seconds: float = 0) -> None:
    """End the helper, unless it ends by itself in that time. With no time, what it has left running goes too."""
    from subprocess import TimeoutExpired

    try:
        if seconds > 0:
            with suppress(TimeoutExpired):
                helper.wait(seconds)
        if helper.returncode is None:
            _end(helper.pid)
            with suppress(TimeoutExpired):
                helper.wait(1)
    finally:
        _running.discard(helper.pid)
        if helper.stdout:
            helper.stdout.close()


def _run(argv: Sequence[str], environ: Mapping[str, str], timeout: float, stdin: bytes) -> tuple[str, int | None]:
    from subprocess import TimeoutExpired

    try:
        helper = start(argv, environ, has_input=True)
    except OSError:
        return "", None
    try:
        with deadline.extended(timeout):
            return os.fsdecode(helper.communicate(stdin, min(timeout, LONGEST_WAIT))[0]), helper.returncode
    except TimeoutExpired as expired:
        return os.fsdecode(expired.output or b""), None
    finally:
        finish(helper)
