"""A DataLoader with two workers: loader.py big|hang|wait|many."""

import sys
import time

import torch

mode = sys.argv[1]


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 400

    def __getitem__(self, index):
        if mode == "hang" and index == 3:
            time.sleep(3600)  # the worker hangs here
        return torch.ones(10 * 2**20 if mode == "big" else 4)


if mode == "wait":
    torch.multiprocessing.set_sharing_strategy("file_system")
kept = []
for batch in torch.utils.data.DataLoader(Data(), num_workers=2):
    kept.append(batch)
    if mode == "wait" and len(kept) == 2:  # one from each worker
        print("ready", flush=True)
        time.sleep(3600)
