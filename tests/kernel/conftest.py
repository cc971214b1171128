"""These tests need the machine that scripts/test-kernel boots. Inside it, each has a sandbox, like a system test."""

import subprocess
from pathlib import Path

import pytest

from system.conftest import memory_cgroup, pytest_pyfunc_call  # noqa: F401


@pytest.fixture(scope="session", autouse=True)
def emulated_machine():
    """They load modules and add devices, which must not happen to a real machine."""
    if "mpilaunch.tests" not in Path("/proc/cmdline").read_text().split():
        pytest.exit("run these tests with scripts/test-kernel", 2)
    assert Path("/proc/sys/kernel/yama/ptrace_scope").read_text() == "1\n"


@pytest.fixture(scope="session")
def rdma_network():
    """A descriptor of the network that has the Soft-RoCE device. That driver works only in the first namespace."""
    script = """
        modprobe --all rdma_rxe rdma_ucm ib_uverbs
        ip link set lo up
        ip link add fabric type dummy
        ip address add 10.99.0.1/24 dev fabric
        ip link set fabric up
        rdma link add rxe0 type rxe netdev fabric
        chmod a+rw /dev/infiniband/*
    """
    subprocess.run(["bash", "-ec", script], check=True)
    with open("/proc/self/ns/net") as namespace:
        yield namespace.fileno()
