"""Which programs are one master with a pool of workers. The programs are invented."""

import pytest

from mpilaunch.facts import pools

START = "from mpi4py import MPI\nfrom mpi4py.futures import MPIPoolExecutor\npool = MPIPoolExecutor()\n"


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
        (START + "from mpi4py.MPI import COMM_WORLD as comm\ncomm.allreduce(1)", False),
        (START + "comm: MPI.Comm = MPI.COMM_WORLD\ncomm.allreduce(1)", False),
        (START + "def solve(comm=MPI.COMM_WORLD):\n    comm.allreduce(1)", False),
        (START + "def world():\n    return MPI.COMM_WORLD", False),
        (START + "comm = given or MPI.COMM_WORLD", False),
        (START + "world = MPI.COMM_WORLD\ncomm = world\ncomm.Barrier()", False),
        (START + "is_root = MPI.COMM_WORLD.rank == 0\nif is_root: pass", False),
        (START + "first = 8 * MPI.COMM_WORLD.Get_rank()\nlast = first + 8\nmine = files[:last]", False),
        ("from mpi4py.futures import MPIPoolExecutor\nfrom lammps import lammps\nlammps()", False),
        ("from mpi4py.futures import MPIPoolExecutor as Pool\nPool()", True),
    ],
)
def test_a_program_whose_ranks_all_take_part_is_no_master(source, is_master):
    assert pools.is_master([source.encode()]) == is_master
