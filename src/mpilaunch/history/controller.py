"""What the scheduler's controller knows of an earlier run, and its entry cannot."""

from __future__ import annotations

import time
from collections.abc import Iterable, Iterator, Mapping
from itertools import dropwhile

from mpilaunch.history import changes
from mpilaunch.integrations import schedulers
from mpilaunch.model.history import Run
from mpilaunch.state.machine import LocalMachine

SECONDS = 5


def proof_of_end(run: Run, environ: Mapping[str, str], seconds: float = SECONDS) -> str:
    client = _client(run, environ, seconds)
    return (client and schedulers.get(run.run.scheduler).proof_of_end(run.run.allocation, client)) or ""


def proof_of_failure(run: Run, environ: Mapping[str, str], seconds: float = SECONDS) -> str:
    """For a run of which only one node's success is recorded."""
    client, origin = _client(run, environ, seconds) if changes.is_one_nodes_success(run) else None, run.run
    if not client:
        return ""
    return schedulers.get(origin.scheduler).proof_of_failure(origin.allocation, origin.step, origin.started, client)


def without_failed(runs: Iterable[Run], environ: Mapping[str, str], seconds: float = SECONDS) -> Iterator[Run]:
    """Pass over the first of those successes while they prove to have failed on another node, or time runs out."""
    until = time.monotonic() + seconds

    def has_failed(run: Run) -> bool:
        left = until - time.monotonic()
        return left > 0 and bool(proof_of_failure(run, environ, left / 2))  # that may take two questions

    return dropwhile(has_failed, runs)


def _client(run: Run, environ: Mapping[str, str], seconds: float) -> LocalMachine | None:
    """Return None for another cluster's run. Its id would mean another job here."""
    scheduler = schedulers.get(run.run.scheduler)
    client = LocalMachine(scheduler.client_environment(environ), timeout=seconds)
    here = scheduler.cluster(client)
    return None if here and run.run.cluster not in ("", here) else client
