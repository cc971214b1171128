"""Jobs whose messages all go through an RDMA device: Open MPI, on libfabric's verbs provider and Soft-RoCE."""

import ctypes
import json
import resource
from pathlib import Path

from harness import Job, run, until, write

# libfabric's queues must be smaller than by default to fit this device.
MPIRUN = """mpirun --oversubscribe -n 2 --mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include verbs --mca btl self
    -x FI_UNIVERSE_SIZE=2 -x FI_OFI_RXM_USE_SRX=0"""
WRAP = """mpilaunch --verify never --report report.json
    --set watch.silence=5s --set watch.patience=5m --set watch.deadlock=end"""
# It makes one call again and again for as many seconds as it is told. With a further argument, it then deadlocks.
EXCHANGE = """#include <mpi.h>
#include <stdlib.h>
int main(int argc, char **argv) {
    static double values[1024];
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (double end = MPI_Wtime() + atof(argv[1]); !values[0];) {
        values[0] = MPI_Wtime() > end;
        MPI_Allreduce(MPI_IN_PLACE, values, 1024, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    }
    if (argc > 2 && rank == 1) MPI_Recv(&rank, 1, MPI_INT, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
"""


def packets():
    return int(Path("/sys/class/infiniband/rxe0/ports/1/hw_counters/rcvd_pkts").read_text())


def start(network, arguments):
    assert ctypes.CDLL(None).setns(network, 0) == 0
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY, resource.RLIM_INFINITY))
    write("exchange.c", EXCHANGE)
    run("mpicc.openmpi -g -o exchange exchange.c").succeeds()
    return Job(f"{WRAP} {MPIRUN} ./exchange {arguments}", user="alice")


def test_a_healthy_job_is_looked_at_and_hears_nothing(rdma_network):
    before = packets()
    job = start(rdma_network, "60").succeeds()
    report = json.loads(Path("report.json").read_text())
    assert "mpilaunch:" not in job.err and report["watch_samples"] and packets() > before + 1000, job


def test_a_deadlock_is_named_and_ended(rdma_network):
    before = packets()
    job = start(rdma_network, "3 deadlock")
    until(lambda: "mpilaunch:" in job.err, job)
    assert "rank 0 is in Barrier (exchange.c:13); rank 1 is in Recv (exchange.c:12) [deadlock]" in job.wait().err, job
    assert job.status == 124 and packets() > before, job
