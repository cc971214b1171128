import os

from mpi4py import MPI

world = MPI.COMM_WORLD
os.write(1, f"rank {world.rank} of {world.size} sum {world.allreduce(1)}\n".encode())
