"""A bug on purpose: rank 1 forks its loader's worker while a lock is held, so the worker's copy is never released."""

import multiprocessing
import threading

from mpi4py import MPI

world = MPI.COMM_WORLD
fork = multiprocessing.get_context("fork")
batches = fork.Queue()
cache_lock = threading.Lock()


def load():
    for sample in range(10):
        with cache_lock:
            batches.put(sample)


worker = fork.Process(target=load, daemon=True)
if world.rank == 1:
    with cache_lock:  # in a real job, another thread happens to have it just then
        worker.start()
else:
    worker.start()

for _ in range(10):
    batches.get()
    world.Barrier()
