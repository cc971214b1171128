"""Rank 1 takes longer over each batch than the others, which spend their time waiting for it."""

import time

from mpi4py import MPI

world = MPI.COMM_WORLD


def augment():
    time.sleep(0.2 if world.rank == 1 else 0.02)


while True:
    augment()
    world.Barrier()
