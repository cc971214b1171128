"""The remote shells with which a launcher has reached its nodes, read from the running processes.

An option, a variable or a parameter file may have named the shell, and a script may have added to it. Its process
shows the outcome of all that, with the name by which the launcher knows the host.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from mpilaunch.integrations import launchers, schedulers
from mpilaunch.processes import roles
from mpilaunch.system import linux, processes
from mpilaunch.system.processes import Process

_DAEMON = re.compile(rf"(?:^|[\s/\"'])(?:{'|'.join(launchers.DAEMON_NAMES)})(?:$|[\s\"'])")
_LINK_ARGUMENTS = tuple(word for launcher in launchers.ALL for word in launcher.link_arguments)
# A second task of these would need a slot of its own, and its failure could be the job's.
_SCHEDULERS_OWN = (*schedulers.SUBMIT_COMMANDS, *launchers.REMOTE_PROCESS_NAMES, "pbs_tmrsh")
_PLAIN_SSH = (["ssh"], ["ssh", "-x"])


class RemoteShell(NamedTuple):
    words: tuple[str, ...]  # all that comes before the remote command
    directory: str = "/"
    environ: Mapping[str, str] = {}

    @property
    def host(self) -> str:
        """A script may have made itself another program, such as `kubectl exec POD -- sh -c`, with the host inside."""
        return self.words[-1] if self.ends_in_host else " ".join(self.words)

    @property
    def ends_in_host(self) -> bool:
        return not self.words[-1].startswith("-")

    @property
    def is_plain_ssh(self) -> bool:
        return [os.path.basename(self.words[0]), *self.words[1:-1]] in _PLAIN_SSH

    def to(self, host: str) -> RemoteShell:
        return self._replace(words=(*self.words[:-1], host))

    def running(self, command: str) -> list[str]:
        """Return the arguments that run a shell's command line there. Its words may name files by relative paths."""
        return ["/bin/sh", "-c", 'cd "$0"; exec "$@"', self.directory, *self.words, command]


def words_before_daemon(argv: Sequence[str]) -> tuple[str, ...]:
    """Return the remote shell's own words, or none if these arguments start no launcher's daemon on another node."""
    at = next((at for at, word in enumerate(argv) if _DAEMON.search(word)), 0)
    is_linked = any(link in word for word in argv[at:] for link in _LINK_ARGUMENTS)
    is_schedulers = any(os.path.basename(word) in _SCHEDULERS_OWN for word in argv[:2])
    return tuple(argv[:at]) if at > 1 and is_linked and not is_schedulers else ()


def among(job: Iterable[Process]) -> Iterator[RemoteShell]:
    """Yield those that a launcher among these processes is running."""
    known = list(job)
    starters = {process.pid for process in known if roles.may_start_ranks(process)}
    for process in known:
        if process.ppid in starters and (words := words_before_daemon(processes.argv(process.pid))):
            yield RemoteShell(words, linux.read_link(f"/proc/{process.pid}/cwd"), processes.environ(process.pid))
