"""A parent and a spawned rank. With `linger`, the rank outlives its parent until it is killed."""

import signal
import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    child = MPI.COMM_SELF.Spawn(sys.executable, sys.argv, 1)
    print("answer", child.recv(source=0))
    child.Disconnect()
else:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    parent.send(42, dest=0)
    parent.Disconnect()
    while "linger" in sys.argv:
        signal.pause()
