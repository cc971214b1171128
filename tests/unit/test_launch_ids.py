"""An order to end a launch goes by its id, so two launches must never share one. The variables are invented."""

import os
from types import SimpleNamespace

from mpilaunch.processes import identity


def key(monkeypatch, host, **variables):
    monkeypatch.setattr(os, "uname", lambda: SimpleNamespace(nodename=host))
    return identity.of_process(os.getpid(), {name: str(value) for name, value in variables.items()}).job_key


def test_open_mpi_4_jobs_whose_short_namespaces_collide(monkeypatch):
    same = {"OMPI_COMM_WORLD_RANK": 0, "OMPI_COMM_WORLD_SIZE": 4, "OMPI_COMM_WORLD_LOCAL_SIZE": 2, "PMIX_NAMESPACE": 7}
    one, other = ({**same, "OMPI_MCA_orte_precondition_transports": random} for random in ("9eb4", "0927"))
    assert key(monkeypatch, "n1", **one) == key(monkeypatch, "n2", **one) != key(monkeypatch, "n1", **other)


def test_default_torchruns_on_two_nodes(monkeypatch):
    same = {"RANK": 0, "LOCAL_WORLD_SIZE": 2, "TORCHELASTIC_RUN_ID": "none", "MASTER_PORT": 29500}
    assert key(monkeypatch, "n1", WORLD_SIZE=2, **same) != key(monkeypatch, "n2", WORLD_SIZE=2, **same)
    assert key(monkeypatch, "n1", WORLD_SIZE=4, **same) == key(monkeypatch, "n2", WORLD_SIZE=4, **same)
