"""A singleton that has MPICH start a launcher, and then aborts."""

import os
import sys
import time

from mpi4py import MPI

print("universe", MPI.COMM_WORLD.Get_attr(MPI.UNIVERSE_SIZE), flush=True)
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
MPI.COMM_WORLD.Abort(3)
