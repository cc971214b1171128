"""Two ranks of PyTorch, with a planted fault. The second argument is the backend."""

import json
import os
import resource
import subprocess
import sys
import threading

import torch
import torch.distributed as dist


def are_gpus_free() -> bool:
    """A rank takes some hundred megabytes of its GPU, which another job there might need."""
    query = ["nvidia-smi", "--query-compute-apps=gpu_uuid", "--format=csv,noheader"]
    try:
        busy = subprocess.run(query, capture_output=True, text=True, timeout=10).stdout
    except (OSError, subprocess.TimeoutExpired):
        return True  # no way to tell, as on AMD's GPUs
    used = map(torch.cuda.get_device_properties, range(min(2, torch.cuda.device_count())))
    return not any(f"GPU-{getattr(gpu, 'uuid', '')}" in busy for gpu in used)


def describe() -> "dict[str, str]":
    found = {"PyTorch": str(torch.__version__), "backend": "gloo"}
    if torch.cuda.is_available() and dist.is_nccl_available():
        found["PyTorch"] += f", with NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}"
        found["GPUs"] = f"{torch.cuda.device_count()} x {torch.cuda.get_device_name(0)}"
        if are_gpus_free():
            found["backend"] = "nccl"
        else:
            found["GPUs"] += "; in use by another process, so the drill keeps off them"
    return found


def choose_gpu(rank: int) -> "torch.device":
    count = torch.cuda.device_count()
    if int(os.environ.get("LOCAL_WORLD_SIZE", "1")) > count:
        # NCCL refuses two ranks on one GPU, unless it takes them for two hosts.
        os.environ.update(NCCL_HOSTID=f"drill-{rank}", NCCL_SOCKET_IFNAME="lo")
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % count)
    torch.cuda.set_device(device)
    return device


def plant(fault: str, backend: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.environ["TORCH_FR_BUFFER_SIZE"] = "0"  # else a dump could replace that of a real job, in the home directory
    os.environ.pop("TORCH_NCCL_TRACE_BUFFER_SIZE", None)
    os.environ.pop("TORCH_NCCL_DEBUG_INFO_PIPE_FILE", None)
    rank = int(os.environ["RANK"])
    number = torch.ones(1, device=choose_gpu(rank) if backend == "nccl" else "cpu")
    dist.init_process_group(backend)
    other_group = dist.new_group()
    for group in (None, other_group):  # NCCL connects at a group's first call
        dist.all_reduce(number, group=group)
        number.item()
    print("drill: planted", flush=True)
    # Gloo waits in the collective, and NCCL only where the result is needed.
    if rank == 0:
        dist.all_reduce(number)  # deadlock: rank 0
        number.item()  # deadlock: rank 0
    elif fault == "deadlock":
        dist.all_reduce(number, group=other_group)  # deadlock: rank 1
        number.item()  # deadlock: rank 1
    elif fault == "stuck":
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()  # stuck: rank 1
    else:
        raise RuntimeError("this is only a drill")  # crash: rank 1


if sys.argv[1] == "describe":
    print(f"drill: {json.dumps(describe())}\n", end="")  # in one piece, since two nodes may print it at once
else:
    plant(*sys.argv[1:])
