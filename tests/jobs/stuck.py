"""A training loop in which the last rank goes wrong: stuck.py BACKEND FAULT [THREAD...]

The backends are mpi, gloo, nccl (all ranks on the first GPU), and lookalike: Gloo, with NCCL's threads, and a wait in
gpu_driver.c in place of each collective. A test finds a line by the comment at its end.
"""

import ctypes
import fcntl
import os
import signal
import subprocess
import sys
import threading
import time
from datetime import timedelta

backend, fault, *beside = sys.argv[1:]
libc = ctypes.CDLL(None)
TIMEOUT = float(os.environ.get("TIMEOUT", "600"))
STEPS = int(os.environ.get("STEPS", "3"))
KERNEL = float(os.environ.get("KERNEL", "0.01"))
FOR_EVER = 9999
HELD = threading.Lock()


def lock():
    HELD.acquire()
    HELD.acquire()  # lock


def flock():
    with open("held.lock") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # flock


def filelock():
    from filelock import FileLock

    FileLock(os.path.abspath("held.lock")).acquire()  # filelock


def stalled():
    os.stat("/mnt/scratch/data")  # stalled


def stopped():
    os.kill(os.getpid(), signal.SIGSTOP)  # stopped


def sleeps():
    time.sleep(FOR_EVER)  # sleeps


def computes():
    while True: pass  # fmt: skip  # noqa: E701  # computes


def child():
    subprocess.run(["flock", "held.lock", "true"])  # child


def terminal():
    input()  # terminal


class Data:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        with HELD:  # loader
            return index


def loader():
    """Its workers are forked while the lock is held."""
    from torch.utils.data import DataLoader

    with HELD:
        batches = iter(DataLoader(Data(), num_workers=2))
    next(batches)


def diverged():
    synchronize(FOR_EVER, other_group)  # diverged


def repeat(step, seconds):
    while True:
        step()
        time.sleep(seconds)


def heartbeat(store):
    libc.prctl(15, b"pt_nccl_heartbt")
    repeat(lambda: store.check(["exception_dump"]), 1)


def watchdog():
    libc.prctl(15, b"pt_nccl_watchdg")
    time.sleep(TIMEOUT)
    libc.abort()


def start(target, *arguments):
    threading.Thread(target=target, args=arguments, daemon=True).start()


if backend == "mpi":
    from mpi4py import MPI

    rank, size, other_group = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.size, MPI.COMM_WORLD.Dup()

    def synchronize(_seconds, group=MPI.COMM_WORLD):
        group.Barrier()
else:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    # NCCL lets ranks share a GPU only if it takes them to be on different hosts.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo")
    import torch
    import torch.distributed as dist

    if os.environ.get("LATE") == str(rank):
        globals()[fault]()
    dist.init_process_group("nccl" if backend == "nccl" else "gloo", timeout=timedelta(seconds=TIMEOUT))
    values, other_group = torch.ones(4, device="cuda" if backend == "nccl" else "cpu"), dist.new_group()
    dist.all_reduce(values, group=other_group)

    def synchronize(seconds, group=None):
        if backend == "lookalike":
            driver.cuStreamSynchronize(ctypes.c_double(seconds))
            return
        dist.all_reduce(values, group=group)
        values[0].item()


if backend == "lookalike" or "spinning" in beside:
    driver = ctypes.CDLL("./libcuda.so.1")
    libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, driver.spin, None)
if backend == "lookalike":
    start(heartbeat, dist.distributed_c10d._get_default_store())
if "polling" in beside:
    start(repeat, lambda: os.path.exists("stop"), 0.05)
if "logging" in beside:
    start(repeat, lambda: print("alive", file=open(f"log.{rank}", "a")), 0.05)  # noqa: SIM115

for _ in range(STEPS):
    synchronize(KERNEL)
    sum(range(int(KERNEL * 10**6)))  # about a hundredth of the time
os.write(1, f"ready {rank} {os.getpid()}\n".encode())
if fault != "none":
    if rank == size - 1:
        globals()[fault]()
    elif backend == "lookalike":
        start(watchdog)
    synchronize(FOR_EVER)
