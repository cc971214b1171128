"""A process's role, from its name, arguments and variables. All of them are invented."""

import os

import pytest

from mpilaunch.processes import identity, roles
from mpilaunch.system import processes

RANK = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2"}


@pytest.mark.parametrize(
    ("line", "environ", "role", "may_be_rank"),
    [
        ("python train.py", RANK, "rank", True),
        ("python train.py", {}, "other", False),
        ("mpilaunch python train.py", RANK, "rank", False),
        ("mpirun -n 2 a.out", RANK, "launcher", False),
        ("srun a.out", {}, "launcher", False),
        ("srun orted -mca ess slurm", {}, "carrier", False),
        ("ssh n2 orted -mca ess env", {}, "carrier", False),
        ("ssh n2 ls", {}, "other", False),
        ("orted", RANK, "daemon", False),
        ("torch_shm_manag", RANK, "helper", False),
        ("python -c spawn_main() --multiprocessing-fork", RANK, "worker", True),
    ],
)
def test_role(monkeypatch, line, environ, role, may_be_rank):
    process = processes.read(os.getpid())._replace(name=line.split()[0], flags=0, session=0)
    monkeypatch.setattr(processes, "argv", lambda pid: line.split())
    member = identity.member(process, environ)
    assert (roles.role(member), member.may_be_rank) == (role, may_be_rank)
