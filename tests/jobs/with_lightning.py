"""It prints what tests/jobs/hello.py prints. Its arguments are the nodes, and the ranks on each."""

import os
import sys

import lightning
import torch

fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", num_nodes=int(sys.argv[1]), devices=int(sys.argv[2]))
fabric.launch()
total = fabric.all_reduce(torch.ones(1), reduce_op="sum")
os.write(1, f"rank {fabric.global_rank} of {fabric.world_size} sum {int(total)}\n".encode())
# A thread of Gloo's that is still busy as Python exits aborts the process. Freeing the group waits for them.
if torch.distributed.is_initialized():
    torch.distributed.destroy_process_group()
