"""Working jobs that look like deadlocks. The last rank does as the argument says, and the others wait for it."""

import os
import subprocess
import sys
import threading
import time

from mpi4py import MPI

SECONDS = 5
world = MPI.COMM_WORLD
last = world.size - 1
is_busy = world.rank == last


def repeat(step):
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        step()


def python():
    if is_busy:
        repeat(lambda: sum(range(10**5)))


def numpy():
    import numpy as np

    values = np.ones(2**22)
    if is_busy:
        repeat(values.copy)  # nearly all of it is the C library's memcpy


def sleep():
    if is_busy:
        time.sleep(SECONDS)


def checkpoint():
    def save():
        with open("checkpoint", "wb") as file:
            file.write(bytes(2**20))
            os.fsync(file.fileno())
        time.sleep(0.7)

    if is_busy:
        repeat(save)


def slow_ping_pong():
    for _ in range(SECONDS):
        if is_busy:
            world.recv(source=0)
        time.sleep(0.5)
        world.send(0, last - world.rank)
        if not is_busy:
            world.recv(source=last)
        time.sleep(0.5 * is_busy)


def in_background(work):
    """The main threads all wait, until a worker thread sends what it has been working on."""
    if is_busy:
        threading.Thread(target=lambda: (work(), world.send(0, 0))).start()
    elif world.rank == 0:
        world.recv(source=last)


def thread():
    in_background(python)


def sleeping_thread():
    in_background(sleep)


def timer():
    if is_busy:
        threading.Timer(SECONDS, world.send, (0, 0)).start()
    elif world.rank == 0:
        world.recv(source=last)


def timed_wait():
    in_background(lambda: threading.Event().wait(SECONDS))


def child():
    code = f"import time\nwhile time.monotonic() < {time.monotonic() + SECONDS}: pass"
    in_background(lambda: subprocess.run([sys.executable, "-c", code], check=True))


def command():
    if is_busy:
        subprocess.run(["sleep", str(SECONDS)], check=True)


def spawned():
    """These ranks wait for a worker of another MPI_COMM_WORLD, which sleeps."""
    info = MPI.Info.Create({"host": sys.argv[2]} if sys.argv[2:] else {})
    world.Spawn(sys.executable, [__file__, "worker"], 1, info).Barrier()


def worker():
    sleep()
    MPI.Comm.Get_parent().Barrier()


def manager():
    """Two spawned workers wait for their next task."""
    workers = MPI.COMM_SELF.Spawn(sys.executable, [__file__, "idle_worker"], 2)
    sleep()
    workers.Barrier()


def idle_worker():
    MPI.Comm.Get_parent().Barrier()


def large_reduction():
    data, end = bytearray(2**27), time.monotonic() + SECONDS
    while not data[0]:
        data[0] = time.monotonic() > end
        world.Allreduce(MPI.IN_PLACE, [data, MPI.UNSIGNED_CHAR], MPI.MAX)


def one_sided():
    """Reading a shared window changes nothing, and the reader is nearly always inside MPI."""
    window, copy = MPI.Win.Allocate(2**24, comm=world), bytearray(2**24)
    if is_busy:
        window.Lock(0)
        repeat(lambda: (window.Get(copy, 0), window.Flush(0)))
        window.Unlock(0)
    window.Free()


def mpi_io():
    file, data = MPI.File.Open(world, "data", MPI.MODE_CREATE | MPI.MODE_RDWR), bytes(2**24)
    if is_busy:
        repeat(lambda: file.Write_at(0, data))
    file.Close()


def sparse_window():
    window = MPI.Win.Allocate_shared(2**29, comm=world)
    window.Shared_query(world.rank)[0][0] = 1
    world.Barrier()
    before = os.statvfs("/dev/shm").f_bfree
    sleep()
    world.Barrier()
    grown = (before - os.statvfs("/dev/shm").f_bfree) * os.statvfs("/dev/shm").f_frsize
    assert grown < 2**20, grown
    window.Free()


def server():
    port = MPI.Open_port() if world.rank == 0 else None
    world.Accept(port)


globals()[sys.argv[1]]()
world.Barrier()
if "THEN_HANG" in os.environ:
    os.write(2, b"the work is done\n")
    world.Recv(bytearray(1), tag=77)
