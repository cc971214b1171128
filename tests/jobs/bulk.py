"""Sends a message that is large enough for a single-copy mechanism."""

from mpi4py import MPI

world, data = MPI.COMM_WORLD, bytearray(2**22)
if world.rank == 0:
    world.Send(b"x" * len(data), 1)
else:
    world.Recv(data, 0)
    print("received", data.count(b"x"))
