"""Running a short-lived helper program."""

from __future__ import annotations

import os
import signal
from collections.abc import Mapping, Sequence

from mpilaunch.system import deadline, linux

_LONGEST_WAIT = 86400  # poll() cannot count to a month


def output_of(argv: Sequence[str], environ: Mapping[str, str], timeout: float) -> str | None:
    """What it prints, or None if it could not finish. It never sees the job's stdin."""
    import subprocess  # most launches find their answers in the cache, and do not pay for this import

    parent = os.getpid()

    def prepare() -> None:
        linux.die_with(parent)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    try:
        with deadline.extended(timeout):
            done = subprocess.run(
                argv,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=min(timeout, _LONGEST_WAIT),
                preexec_fn=prepare,
            )
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return os.fsdecode(done.stdout)
