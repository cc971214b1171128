"""Rank 1 waits for a batch that nothing is going to put into its queue, and the others wait for rank 1."""

import queue

from mpi4py import MPI

world = MPI.COMM_WORLD
batches = queue.Queue()


def load():
    return batches.get() if world.rank == 1 else 1


load()
world.Barrier()
