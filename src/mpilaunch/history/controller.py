"""What the scheduler's controller knows of an earlier run, and its entry cannot."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import dropwhile

from mpilaunch.history import changes
from mpilaunch.integrations import schedulers
from mpilaunch.model.history import Run
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import deadline

SECONDS = 5
_MOST_DOUBTED = 3  # each costs a question


def proof_of_end(run: Run, environ: Mapping[str, str], seconds: float = SECONDS) -> str:
    client = _client(run, environ, seconds)
    return (client and schedulers.get(run.run.scheduler).proof_of_end(run.run.allocation, client)) or ""


def proof_of_failure(run: Run, environ: Mapping[str, str]) -> str:
    """For a run of which only one node's success is recorded."""
    client = _client(run, environ, SECONDS) if changes.is_one_nodes_success(run) else None
    if not client:
        return ""
    with deadline.extended(2 * SECONDS):
        return schedulers.get(run.run.scheduler).proof_of_failure(run.run.allocation, run.run.step, client)


def from_last_real_success(successes: Sequence[Run], environ: Mapping[str, str]) -> list[Run]:
    """Return them without the newest ones that have failed on another node."""
    newest = list(dropwhile(lambda run: proof_of_failure(run, environ), successes[:_MOST_DOUBTED]))
    older = successes[_MOST_DOUBTED:]
    return [*newest, *(run for run in older if newest or not changes.is_one_nodes_success(run))]


def _client(run: Run, environ: Mapping[str, str], seconds: float) -> LocalMachine | None:
    """Return None for another cluster's run. Its id would mean another job here."""
    scheduler = schedulers.get(run.run.scheduler)
    client = LocalMachine(scheduler.client_environment(environ), timeout=seconds)
    here = scheduler.cluster(client)
    return None if here and run.run.cluster not in ("", here) else client
