"""Ranks that go wrong as ordered. The last rank is the culprit, and the others wait for it in a barrier.

Arguments: the fault, and "torch" to use torch.distributed in place of mpi4py.
"""

import ctypes
import os
import signal
import sys
import time

if sys.argv[2:] == ["torch"]:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    rank, size, barrier = dist.get_rank(), dist.get_world_size(), dist.barrier

    def receive():
        dist.recv(torch.zeros(1), 0)  # waits: deadlock
else:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    rank, size, barrier = world.rank, world.size, world.Barrier

    def receive():
        world.recv(source=0)  # waits: deadlock


barrier()
os.write(1, f"ready {rank} {os.getpid()}\n".encode())
time.sleep(1)  # real jobs live long enough to be seen
fault = sys.argv[1] if rank == size - 1 else ""
if fault == "deadlock":
    receive()
if fault == "raise":
    raise ValueError("bad \x1b[31mbatch")  # fails: raise
if fault == "exit":
    sys.exit("no such data set")
if fault == "SIGSEGV":
    ctypes.string_at(0)
if fault == "SIGKILL":
    os.kill(os.getpid(), signal.SIGKILL)
barrier()  # the others wait
