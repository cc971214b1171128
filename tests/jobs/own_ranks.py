"""A program that starts its own two ranks on each node. The last rank goes wrong as ordered.

Arguments: how the ranks are started, and the fault.
"""

import os
import signal
import sys
import threading
import time

import torch
import torch.distributed as dist
import torch.multiprocessing as mp

HOW, FAULT = sys.argv[1:3]
NODE, NODES = int(os.environ.get("SLURM_PROCID", 0)), int(os.environ.get("SLURM_NTASKS", 1))
SIZE, HOST = 2 * NODES, "n1" if NODES > 1 else "127.0.0.1"


def train(*_):
    rank = dist.get_rank()
    batches = iter(torch.utils.data.DataLoader(range(99), num_workers=1, multiprocessing_context="fork"))
    next(batches)
    dist.barrier()
    os.write(1, f"ready {rank} {os.getpid()}\n".encode())
    time.sleep(2)  # real jobs live long enough to be seen
    fault = FAULT if rank == SIZE - 1 else ""
    if fault == "deadlock":
        dist.recv(torch.zeros(1), 0)
    if fault == "frozen":
        threading.Event().wait()
    if fault == "raise":
        raise ValueError("bad batch")  # fails
    if fault == "SIGKILL":
        os.kill(os.getpid(), signal.SIGKILL)
    if fault == "uneven":
        dist.barrier()
    dist.barrier()
    dist.destroy_process_group()


def join(index, port=29511):
    rank = 2 * NODE + index
    if f"late{rank}" == FAULT:
        os.write(1, f"late {os.getpid()}\n".encode())
        threading.Event().wait()
    os.write(1, f"joining {os.getpid()}\n".encode())
    dist.init_process_group("gloo", f"tcp://{HOST}:{port}", rank=rank, world_size=SIZE)
    train()


def by_hand():
    ranks = [mp.Process(target=join, args=(index,)) for index in range(2)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    return max(abs(rank.exitcode) for rank in ranks)


if __name__ == "__main__":
    if HOW in ("spawn", "fork", "forkserver"):
        with mp.Manager(), mp.Pool(2):
            mp.start_processes(join, nprocs=2, start_method=HOW)
    elif HOW == "two-groups":
        for group in [mp.start_processes(join, (port,), 2, join=False, start_method="fork") for port in (29511, 29512)]:
            group.join()
    elif HOW == "replaced":
        first = mp.Process(target=join, args=(0,))
        first.start()
        killed = mp.Process(target=time.sleep, args=(99,))
        killed.start()
        time.sleep(3)  # rank 0 waits for it
        killed.kill()
        time.sleep(4)
        mp.Process(target=join, args=(1,)).start()
        first.join()
    elif HOW == "by-hand":
        sys.exit(by_hand())
    elif HOW == "handled":
        by_hand()
        FAULT = "none"
        sys.exit(by_hand())
    elif HOW == "variables":
        dist.init_process_group("gloo")
        train()
    elif HOW == "notebook":
        import accelerate

        accelerate.notebook_launcher(lambda: (dist.init_process_group("gloo"), train()), num_processes=2)
    else:
        import lightning
        from lightning.fabric.plugins.environments import LightningEnvironment

        if NODES > 1:
            os.environ.update(NODE_RANK=str(NODE), MASTER_ADDR="n1", MASTER_PORT="29511")
        plugins = [LightningEnvironment()]
        lightning.Fabric(accelerator="cpu", strategy=HOW, devices=2, num_nodes=NODES, plugins=plugins).launch(train)
