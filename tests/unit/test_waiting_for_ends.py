"""How long cleaning waits for what may end by itself. The processes and the clock are invented."""

from types import SimpleNamespace

from mpilaunch.clean import job
from mpilaunch.clean.remove import Remover
from mpilaunch.clean.survey_processes import SuspectProcess
from mpilaunch.model.enums import ProcessRole


def test_a_helper_that_stays_does_not_get_the_time_of_an_ssh_that_has_gone(monkeypatch):
    now = 0

    def wait_gone(waited, seconds):
        nonlocal now
        now += 0.5 if waited[0].name == "ssh" else max(seconds, 0)

    monkeypatch.setattr(job.time, "monotonic", lambda: now)
    monkeypatch.setattr(job.processes, "wait_gone", wait_gone)
    kinds = {"ssh": ProcessRole.CARRIER, "mpl-watcher": ProcessRole.HELPER}
    passing = [SuspectProcess(SimpleNamespace(name=name, ppid=1), role) for name, role in kinds.items()]
    job._wait_for(passing, Remover(), SimpleNamespace(launch=SimpleNamespace(grace=5)))
    assert now == 1
