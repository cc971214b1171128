"""Seeded data-parallel training on CPUs. Given a file's name, it waits for that file before it ends."""

import os
import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
torch.manual_seed(dist.get_rank())
for _ in range(20):
    model.zero_grad()
    model(torch.randn(16, 8)).square().mean().backward()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter -= 0.1 * parameter.grad
if dist.get_rank() == 0:
    print("weights", model.module.weight.tolist(), flush=True)
while sys.argv[1:] and not os.path.exists(sys.argv[1]):
    time.sleep(0.05)
dist.barrier()
dist.destroy_process_group()
