"""Synthetic hardware for a sandbox. The files are invented, after the drivers' documentation."""

from pathlib import Path

from harness import write
from sandbox import mount, tmpfs

SIGNS = {
    "infiniband": ["/sys/class/infiniband/mlx5_0/node_type", "/dev/infiniband/uverbs0"],
    "efa": ["/sys/class/infiniband/rdmap16s27/node_type"],
    "omni-path": ["/dev/hfi1_0"],
    "slingshot": ["/sys/class/cxi/cxi0/dev"],
    "nvidia": ["/dev/nvidiactl"],
    "xpmem": ["/dev/xpmem"],
    "amd": ["/dev/kfd"],
}


def bare_metal():
    """A machine without fabrics or GPUs, whatever the real one has."""
    tmpfs("/mnt/dev", "mode=755")
    for name in ("null", "zero", "full", "random", "urandom", "tty", "ptmx", "pts", "shm"):
        place = Path("/mnt/dev", name)
        place.mkdir() if Path("/dev", name).is_dir() else place.touch()
        mount("--bind", f"/dev/{name}", place)
    Path("/mnt/dev/fd").symlink_to("/proc/self/fd")
    mount("--move", "/mnt/dev", "/dev")
    for path in ("/sys/class", "/sys/module", "/sys/bus/pci/devices", "/proc/driver"):
        tmpfs(path)
    Path("/sys/class/net").mkdir()


def add(kind):
    for path in SIGNS[kind]:
        write(path, "")


def add_gpus(*near):
    for minor, cpus in enumerate(near):
        write(f"/dev/nvidia{minor}", "")
        write(
            f"/proc/driver/nvidia/gpus/0000:0{minor}:00.0/information",
            f"GPU UUID: \t GPU-{minor}\nDevice Minor: \t {minor}\n",
        )
        write(f"/sys/bus/pci/devices/0000:0{minor}:00.0/local_cpulist", f"{cpus}\n")
