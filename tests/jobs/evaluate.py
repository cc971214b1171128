"""Rank 0 evaluates for some seconds, while the others wait for it in dist.barrier().

With "restart", rank 1 fails in the first attempt. With "hang", all ranks then sleep for ever.
"""

import os
import sys
import time

import torch
import torch.distributed as dist

attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
store, rank, size = next(dist.rendezvous("env://"))
dist.init_process_group("gloo", store=dist.PrefixStore(attempt, store), rank=rank, world_size=size)
dist.barrier()
if "restart" in sys.argv and attempt == "0":
    time.sleep(1.5)  # long enough to be seen
    if rank == 1:
        raise ValueError("only the first time")
if "hang" in sys.argv:
    time.sleep(3600)
end = time.monotonic() + (2 if "restart" in sys.argv else 6)
while rank == 0 and time.monotonic() < end:
    torch.ones(200, 200) @ torch.ones(200, 200)
dist.barrier()
dist.destroy_process_group()
os.write(1, b"finished\n")
