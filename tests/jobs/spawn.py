import sys

from mpi4py import MPI

parent = MPI.Comm.Get_parent()
if parent == MPI.COMM_NULL:
    child = MPI.COMM_SELF.Spawn(sys.executable, [__file__], 1)
    print("answer", child.recv(source=0))
    child.Disconnect()
else:
    parent.send(42, dest=0)
    parent.Disconnect()
