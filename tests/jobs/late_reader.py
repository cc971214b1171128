"""A child queues a tensor and exits. Its parent reads that when the file `go` appears."""

import os
import time

import torch
import torch.multiprocessing as multiprocessing


def send(queue):
    queue.put(torch.full((1000,), 7.0))


multiprocessing.set_sharing_strategy("file_system")
own = torch.zeros(1).share_memory_()  # this keeps torch_shm_manager alive
queue = multiprocessing.SimpleQueue()
child = multiprocessing.Process(target=send, args=(queue,))
child.start()
child.join()
print("queued by", child.pid, flush=True)
while not os.path.exists("go"):
    time.sleep(0.05)
print("sum", int(queue.get().sum()))
