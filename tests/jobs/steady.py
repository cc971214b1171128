"""A healthy MPI job without end: a little work, and a message, over and over."""

import os
import time

from mpi4py import MPI

world = MPI.COMM_WORLD
os.write(1, f"ready {world.rank} {os.getpid()}\n".encode())
while True:
    time.sleep(0.1)
    world.allreduce(1)
