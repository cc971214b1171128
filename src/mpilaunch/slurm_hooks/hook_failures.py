"""How often this node's hooks have failed since it started, for `slurm status`, `doctor` and the metrics.

Each failure of a root hook is a line in a file of root's, which the hook's shell script can append to when Python
does not start. A task prolog runs as the user, so it leaves a note that the job's epilog passes on.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

from mpilaunch.clean import remove
from mpilaunch.model.site import HookFailures
from mpilaunch.slurm_hooks import job_tmpdir
from mpilaunch.state import state_dirs
from mpilaunch.system import files
from mpilaunch.text import whole_number

PREFIX = f"{job_tmpdir.RUN}/failures."  # and the host's name
_NOTE_BYTES = 1000
_FILE_BYTES = 2**24


def add(hook: str) -> None:
    with suppress(OSError):
        job_tmpdir.own_directory()
        with open(PREFIX + os.uname().nodename, "a") as file:
            os.fchmod(file.fileno(), 0o644)
            file.write(f"{int(time.time())} {hook}\n")


def read() -> dict[str, HookFailures]:
    found: dict[str, HookFailures] = {}
    for line in os.fsdecode(files.head(PREFIX + os.uname().nodename, _FILE_BYTES)).splitlines():
        moment, _, hook = line.partition(" ")
        if (seconds := whole_number(moment)) is not None:
            found[hook] = HookFailures(found[hook].times + 1 if hook in found else 1, time.time() - seconds)
    return found


def leave_note(allocation: str, message: str) -> None:
    with suppress(IndexError, OSError):
        state_dir = (state_dirs.of_user(os.geteuid()) or [state_dirs.choose("/tmp")])[0]
        state_dirs.make(state_dir)
        state_dirs.make_private(f"{state_dir}/cache")
        with open(_note(state_dir, allocation), "w", errors="backslashreplace") as file:
            file.write(message)


def take_notes(allocation: str, uid: int) -> list[str]:
    """The user may have put anything there, so it is read with that user's rights, and only as text."""
    notes = []
    for state_dir in state_dirs.of_user(uid, thorough=True):
        with suppress(OSError), remove.as_owner(uid):
            fd = os.open(_note(state_dir, allocation), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY)
            try:
                notes.append(os.fsdecode(os.read(fd, _NOTE_BYTES)))
            finally:
                os.close(fd)
            os.unlink(_note(state_dir, allocation))
    return notes


def _note(state_dir: str, allocation: str) -> str:
    return f"{state_dir}/cache/task-prolog-{allocation}"
