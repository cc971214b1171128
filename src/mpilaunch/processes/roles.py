"""One record for a process, and the one role that it has in a job.

The watch, `ps`, `clean` and the signal loop all ask here. A role says what a process looks like. It is no proof, since
every child of a rank inherits its variables: `clean` asks for more before it ends one (clean/survey_processes.py).

The predicates that take a `Process` go by its name alone, and so are cheap enough for a whole process table.
"""

from __future__ import annotations

import os
from typing import NamedTuple

from mpilaunch.front import own_process
from mpilaunch.integrations import launchers, prefixes
from mpilaunch.model.enums import ProcessRole
from mpilaunch.model.rank import Place, Rank
from mpilaunch.system import linux, processes
from mpilaunch.system.processes import Process

# mpirun starts its daemons through these, and may end just before they do.
CARRIERS = (
    *prefixes.REMOTE_SHELLS,
    *(name for launcher in launchers.ALL if launcher.carries_daemons for name in launcher.process_names),
)
# These clean up after their clients and then end; killing them would leak what they look after.
HELPER_NAMES = ("torch_shm_manag", own_process.AGENT_NAME, own_process.WITNESS_NAME, own_process.TRIAL_NAME)
_HELPER_ARGUMENTS = ("resource_tracker import main", "semaphore_tracker import main")
_FORK_SERVER_ARGUMENT = "from multiprocessing.forkserver import"  # its workers are forks, and so have it too
_WORKER_ARGUMENTS = ("--multiprocessing-fork", _FORK_SERVER_ARGUMENT, "loky.backend.popen_loky")
LOADER_NAMES = ("pt_data_worker",)
_STARTERS = (*launchers.PROCESS_NAMES, *launchers.DAEMON_NAMES)
_NO_PROGRAMS = (*_STARTERS, *HELPER_NAMES, "mpilaunch")


class Member(NamedTuple):
    """A process, with the variables that it was started with and what those say."""

    process: Process
    environ: dict[str, str]
    rank: Rank
    launch: str  # empty unless it has a rank's variables, or a place
    place: Place | None = None  # it counts for more than the variables

    @property
    def looks_like_rank(self) -> bool:
        """Whether it has a rank's variables, and is no fork of the process that was given them."""
        return bool(self.launch) and not self.process.is_fork

    @property
    def may_be_rank(self) -> bool:
        """Whether it may be the one that communicates for its rank. A spawned worker may, and our own wrapper not."""
        return self.place.is_rank if self.place else self.looks_like_rank and is_program(self.process)


def role(member: Member) -> ProcessRole:
    """Return the first role that fits. A rank's helpers and workers have its variables too, so RANK comes last."""
    process = member.process
    if is_daemon(process):
        return ProcessRole.DAEMON
    if is_helper(process):
        return ProcessRole.HELPER
    if _carries_daemon(process):
        return ProcessRole.CARRIER
    if is_worker(process):
        return ProcessRole.WORKER
    if is_launcher(process):
        return ProcessRole.LAUNCHER
    return ProcessRole.RANK if member.looks_like_rank else ProcessRole.OTHER


def is_launcher(process: Process) -> bool:
    return process.name.startswith(launchers.PROCESS_NAMES)


def is_daemon(process: Process) -> bool:
    return process.name in launchers.DAEMON_NAMES


def may_start_ranks(process: Process) -> bool:
    """Return whether its name begins like a launcher's or a daemon's."""
    return process.name.startswith(_STARTERS)


def is_program(process: Process) -> bool:
    """Return whether it may run the job's own code, unlike a launcher, a daemon, a helper or mpilaunch."""
    return not process.name.startswith(_NO_PROGRAMS)


def _first_words(process: Process) -> str:
    return " ".join(processes.argv(process.pid)[:8])


def _carries_daemon(process: Process) -> bool:
    line = " ".join(processes.argv(process.pid)) if process.name in CARRIERS else ""
    return any(f"{name} " in line for name in launchers.DAEMON_NAMES)


def is_helper(process: Process) -> bool:
    """Return whether it only looks after other processes, and ends by itself just after the last of them."""
    line = _first_words(process)
    return process.name in HELPER_NAMES or any(words in line for words in _HELPER_ARGUMENTS) or is_fork_server(process)


def is_fork_server(process: Process) -> bool:
    return not process.is_fork and _FORK_SERVER_ARGUMENT in _first_words(process)


def is_worker(process: Process) -> bool:
    line = _first_words(process)
    if process.session == process.pid:  # it made itself a daemon on purpose
        return False
    if process.name in LOADER_NAMES or any(words in line for words in _WORKER_ARGUMENTS):
        return True
    if not process.is_fork or "python" not in os.path.basename(linux.read_link(f"/proc/{process.pid}/exe")):
        return False
    # multiprocessing gives a forked child /dev/null as a new sys.stdin, and one end of each of two pipes.
    # A plain os.fork() gets neither.
    found = set()
    for fd, target in processes.descriptors(process.pid).items():
        flags = int(linux.descriptor_field(process.pid, fd, b"flags") or b"0", 8)
        if fd > 2 and flags & os.O_CLOEXEC:
            found.add((target.partition(":")[0], flags & os.O_ACCMODE))
    return found >= {("/dev/null", os.O_RDONLY), ("pipe", os.O_RDONLY), ("pipe", os.O_WRONLY)}
