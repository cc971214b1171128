"""Starts a command from inside an MPI process."""

import subprocess
import sys

from mpi4py import MPI

sys.exit(subprocess.call(sys.argv[1:]) if MPI.COMM_WORLD.rank == 0 else 0)
