"""Proof that a batch job has ended, for a node that missed its epilog.

Between its steps a job has no process on a node, so only its scheduler can tell. The scheduler has to say so
in as many words: one that does not answer, or cannot be asked, leaves the job's directories alone.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from functools import cached_property

from mpilaunch.clean import node_daemon
from mpilaunch.integrations import schedulers
from mpilaunch.state.machine import LocalMachine
from mpilaunch.state.record import Job
from mpilaunch.system import processes

_SECONDS = 5  # the record is locked meanwhile, and a task of that job would wait for ten


class Inquiry:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._is_silent = False
        self._unanswered_users: set[int] = set()

    @cached_property
    def _processes(self) -> list[processes.Process]:
        return list(processes.table().values())

    def proof_of_end(self, job: Job) -> str:
        """Empty if the job may still run."""
        scheduler = schedulers.get(schedulers.WITH_HOOKS)
        allocation = job.launches[0].allocation
        parents = [process for process in self._processes if process.name == scheduler.task_parent]
        titles = (" ".join(processes.argv(parent.pid)) for parent in parents)
        is_given_up = self._is_silent or job.uid in self._unanswered_users
        if is_given_up or any(scheduler.is_parent_in(title, allocation) for title in titles):
            return ""
        # Another cluster's controller would say that it does not know the job.
        environ = node_daemon.for_own_cluster(self._environ)
        began = time.monotonic()
        proof = scheduler.proof_of_end(allocation, LocalMachine(environ, timeout=_SECONDS)) if environ else None
        if proof is None:
            # A prompt refusal may be due to the number in this user's record, and says nothing of the others'.
            self._is_silent = time.monotonic() - began >= _SECONDS
            self._unanswered_users.add(job.uid)
        return proof or ""
