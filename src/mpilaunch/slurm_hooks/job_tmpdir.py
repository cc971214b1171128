"""A batch job's private TMPDIR, which is handed out only if it exists on every node of the job.

A script may copy a file there with sbcast, start a step in it, or reach another node with ssh, all before any
task has run on that node. So on a job of several nodes:

1. Each node's prolog makes the directory, as the job's user. Then root links RUN/NAME to the job's session
   directory, where NAME stands for the job and the TMPDIR's path. No other user can forge that link, unlike
   a directory in /tmp.
2. The batch script's task prolog has the scheduler copy a small file to RUN/NAME on all nodes. That works only if
   every prolog has finished, and has chosen the same path. Slurm starts the script when its own node is ready, so
   this is tried for some seconds. A step would serve too, but it would shift the numbers of the user's steps.
3. A second copy tells the nodes that the directory was handed out, for steps that inherit no variables.

If anything is missing, the whole job keeps the scheduler's TMPDIR. A job without a script has only steps, each
of which runs after its nodes' prologs, so there the prolog says at once that the directory is handed out.
"""

from __future__ import annotations

import hashlib
import os
import time
from collections.abc import Mapping
from contextlib import suppress

from mpilaunch.model.enums import DirectoryKind
from mpilaunch.slurm_hooks import protocol
from mpilaunch.slurm_hooks.protocol import HookedTask
from mpilaunch.state import record, state_dirs
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import commands, files

RUN = "/run/mpilaunch"
_PROBE, _HANDED_OUT = "probe", "handed-out"
_WAIT_SECONDS = 4
_STALE_SECONDS = 3600


def own_directory() -> str:
    """Root's directory for what lasts until the next boot. Raises OSError if others could change it."""
    if not os.path.isdir(RUN):
        os.makedirs(RUN, exist_ok=True)
        os.chmod(RUN, 0o755)
    if weak := files.not_roots(RUN):
        raise PermissionError(0, "others can change it", weak)
    return RUN


def recorded(record_id: str) -> str:
    """The TMPDIR that this user's job has on this node already."""
    job = record.find(record_id)
    paths = [path for path in (job.directories if job else ()) if path.endswith(f".{DirectoryKind.TMP}")]
    return paths[0] if paths else ""


def is_of(tmpdir: str, record_ids: tuple[str, ...]) -> bool:
    names = [f"{record_id}.{DirectoryKind.TMP}" for record_id in record_ids]
    return state_dirs.is_job_path(tmpdir) and os.path.basename(tmpdir) in names


def mailbox(tmpdir: str) -> str:
    """Where the nodes' messages go. The job must find its TMPDIR empty."""
    return f"{os.path.splitext(tmpdir)[0]}.{DirectoryKind.SESSION}"


def announce(record_id: str, tmpdir: str) -> None:
    """As root, once the directory exists."""
    for name in files.entries(own_directory()):
        path = os.path.join(RUN, name)
        with suppress(OSError):  # the link of a job that missed its epilog
            if os.path.islink(path) and not os.path.exists(path) and _age(path) > _STALE_SECONDS:
                os.unlink(path)
    with suppress(FileExistsError):
        os.symlink(mailbox(tmpdir), _link(record_id, tmpdir))


def withdraw(record_id: str) -> None:
    for name in files.entries(RUN):
        if name.startswith(f"{record_id}."):
            with suppress(OSError):
                os.unlink(os.path.join(RUN, name))


def set_handed_out(tmpdir: str, is_so: bool) -> None:
    """On this node. A requeued job must not find the decision of its earlier run."""
    path = os.path.join(mailbox(tmpdir), _HANDED_OUT)
    with suppress(FileNotFoundError):
        os.unlink(path)
    if is_so:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))


def is_handed_out(tmpdir: str) -> bool:
    return os.path.exists(os.path.join(mailbox(tmpdir), _HANDED_OUT))


def hand_out(task: HookedTask, tmpdir: str, environ: Mapping[str, str]) -> str:
    """Steps 2 and 3. Return what stands in the way, if anything does."""
    link, source = _link(task.records[0], tmpdir), os.path.join(mailbox(tmpdir), "message")
    if not os.path.isdir(link):
        return "this node's prolog has not finished it"
    with open(source, "w") as file:
        file.write(f"{tmpdir}\n")

    def copy(name: str, seconds: float) -> str:
        return commands.failure_of(*protocol.broadcast(task, source, f"{link}/{name}", LocalMachine(environ)), seconds)

    until, pause = time.monotonic() + _WAIT_SECONDS, 0.1
    while failure := copy(_PROBE, max(until - time.monotonic(), 1)):
        if time.monotonic() + pause > until:
            return f"not every node has it ({failure})"
        time.sleep(pause)
        pause = min(2 * pause, 1)
    copy(_HANDED_OUT, 2)
    return ""


def _link(record_id: str, tmpdir: str) -> str:
    """The job's owner chooses that path, so its digest must be hard to forge."""
    return f"{RUN}/{record_id}.{hashlib.sha256(os.fsencode(tmpdir)).hexdigest()[:12]}"


def _age(path: str) -> float:
    return time.time() - os.lstat(path).st_mtime
