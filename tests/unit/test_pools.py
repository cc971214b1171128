"""Which programs are one master with a pool of workers. The programs are invented."""

import pytest

from mpilaunch.facts import pools

START = "from mpi4py import MPI\nfrom mpi4py.futures import MPIPoolExecutor\n"


@pytest.mark.parametrize(
    ("source", "is_master"),
    [
        (START + "with MPIPoolExecutor() as pool: pool.map(abs, [1])", True),
        ("import mpi4py.futures as f\nf.MPIPoolExecutor()", True),
        (START + "def task():\n    comm = MPI.COMM_WORLD\n    print(comm.Get_rank(), comm.size)", True),
        (START + "if MPI.COMM_WORLD.rank == 0:\n    MPIPoolExecutor()", False),
        (START + "comm, n = MPI.COMM_WORLD, 1\nme = comm.Get_rank()\nif me == 0: pass", False),
        (START + "comm = MPI.COMM_WORLD\ncomm.bcast(1)", False),
        (START + "solve(comm=MPI.COMM_WORLD)", False),
        (START + "mine = files[MPI.COMM_WORLD.rank :: 4]", False),
        (START + "from mpi4py.futures import MPICommExecutor", False),
        (START + "from petsc4py import PETSc", False),
        ("from mpi4py import MPI  # no MPIPoolExecutor", False),
        (START + "print 'old'", False),
    ],
)
def test_a_program_whose_ranks_all_take_part_is_no_master(source, is_master):
    assert pools.is_master([source.encode()]) == is_master
