"""An MPI job that waits for a file, and then ends as that file says: exit, raise or abort."""

import os
import sys
import time
from pathlib import Path

from mpi4py import MPI

world = MPI.COMM_WORLD
world.Barrier()
os.write(1, f"ready {world.rank} {os.getpid()}\n".encode())
order = Path(sys.argv[1])
while not order.exists() or not order.read_text():
    time.sleep(0.02)
if order.read_text() == "raise":
    raise RuntimeError("as ordered")
if order.read_text() == "abort" and world.rank == 0:
    world.Abort(3)
os.write(1, f"rank {world.rank} of {world.size} sum {world.allreduce(1)}\n".encode())
