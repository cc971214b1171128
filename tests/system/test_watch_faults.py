"""Every fault under every launcher, on one node and on two, must be put down to the right rank and host."""

import json
import re
from pathlib import Path

import pytest

from cluster import NODES, Cluster
from harness import TWO, Job, run, until, worlds, write
from sandbox import JOBS, STACKS

pytestmark = pytest.mark.slow
WRAP = f"{STACKS}/bin/mpilaunch --set watch.deadlock=end --set watch.rank_failure=end --report report.json"
FAULTS = ("deadlock", "raise", "exit", "SIGSEGV", "SIGKILL")
CAUSES = {"raise": "ValueError: bad", "exit": "left early|exit status 1"}
TORCHRUN = "torchrun --rdzv-backend c10d --rdzv-endpoint n1:29400"
CRASH = """#include <mpi.h>
#include <signal.h>
#include <unistd.h>
int main(void) {
    int rank;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    sleep(1); /* real jobs live long enough to be seen */
    if (rank == 1) raise(SIGSEGV);
    return MPI_Barrier(MPI_COMM_WORLD);
}
"""
STOP_DAEMON_AND_RAISE = """\
import os, signal
from mpi4py import MPI
MPI.COMM_WORLD.Barrier()
if MPI.COMM_WORLD.rank:
    os.kill(os.getppid(), signal.SIGSTOP)
    raise ValueError
MPI.COMM_WORLD.Barrier()
"""
# Each launch is typed on n1. With two nodes, rank 1 runs on n2.
LAUNCHES = {
    "ompi4-1": ("ompi4", "{wrap} mpirun --bind-to none -n 2"),
    "ompi4-2": ("ompi4", "{wrap} mpirun --bind-to none -H n1,n2"),
    "ompi5-1": ("ompi5", "{wrap} mpirun --bind-to none -n 2"),
    "ompi5-2": ("ompi5", "{wrap} mpirun --bind-to none -H n1,n2"),
    "hydra-1": ("mpich", "{wrap} mpiexec -n 2"),
    "hydra-2": ("mpich", "{wrap} mpiexec -hosts n1,n2 -n 2"),
    "srun-1": ("mpich", "{wrap} srun --mpi=pmi2 -w n1 -N1 -n2"),
    "srun-2": ("mpich", "{wrap} srun --mpi=pmi2 -N2 -n2"),
    "torchrun-1": ("torch", "{wrap} torchrun --standalone --nproc-per-node 2 --no-python"),
    "torchrun-2": ("torch", f"{{wrap}} srun -N2 -n2 {TORCHRUN} --nnodes 2 --no-python"),
    "inside-ompi4-2": ("ompi4", "mpirun --bind-to none -H n1,n2 {wrap}"),
    "inside-hydra-2": ("mpich", "mpiexec -hosts n1,n2 -n 2 {wrap}"),
    "inside-srun-2": ("mpich", "srun --mpi=pmi2 -N2 -n2 {wrap}"),
}


def line_of(remark):
    lines = (JOBS / "faults.py").read_text().splitlines()
    return [f"faults.py:{number}" for number, line in enumerate(lines, 1) if line.endswith(f"# {remark}")]


@pytest.mark.sample(5)
@pytest.mark.parametrize("name", LAUNCHES)
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_put_down_to_its_rank_and_host(freezer, name, fault):
    stack, launch = LAUNCHES[name]
    cluster = Cluster(freezer)
    cluster.start_slurm() if "srun" in launch else cluster.start_sshd()
    program = f"{STACKS}/{stack}/bin/python $JOBS/faults.py {fault} {'torch' if stack == 'torch' else ''}"
    wrap = f"{WRAP} --set watch.silence=2s" if fault in ("deadlock", "exit") else WRAP
    job = cluster.on("n1", f"{launch.format(wrap=wrap)} {program}", "alice", stack)
    job.wait_or_kill_mpirun() if name == "inside-ompi4-2" else job.wait()
    host = "n2" if name.endswith("2") else "n1"
    said = re.findall(r"mpilaunch: \w+: .*\[(?:deadlock|rank-failed)\]", job.err)
    assert job.status and len(said) == 1, job
    if fault == "deadlock":
        assert re.search(r"rank 1 is in [Rr]ecv \((.+?)\)", said[0])[1] in line_of("waits: deadlock"), job
        assert re.search(r"rank 0 is in [Bb]arrier \((.+?)\)", said[0])[1] in line_of("the others wait"), job
        assert f"rank 1 on {host}\n" in job.err, job
    else:
        assert re.search(f"rank 1 on {host} (died first|failed first|left early)", said[0]), job
        assert re.search(CAUSES.get(fault, fault), said[0]) and "\x1b" not in said[0], job
        assert all(f"at {place}" in said[0] for place in line_of(f"fails: {fault}")), job
        report = Path("report.json")
        first = until(lambda: json.loads(report.read_text() or "{}").get("first_failure"), report.read_text)
        assert (first["rank"], first["host"]) == (1, host) and json.loads(report.read_text())["status"], first
    until(lambda: not any(map(cluster.processes, NODES)), cluster.leftovers)


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", ["mpich", "ompi4", "ompi5"])
@pytest.mark.parametrize("hosts", ["n1,n2", "n2:2"])
def test_a_job_that_is_ended_from_another_node_has_the_failed_ranks_status(freezer, stack, hosts):
    launcher = "mpiexec -hosts" if stack == "mpich" else "mpirun --bind-to none -H"
    line = f"{WRAP} {launcher} {hosts} -n 2 {STACKS}/{stack}/bin/python $JOBS/faults.py raise"
    job = Cluster(freezer).start_sshd().on("n1", line, "alice", stack).wait()
    assert job.status == 1 and "rank 1 on n2 failed first" in job.err, job


def test_a_daemon_that_hangs_over_its_ended_ranks_is_ended_too(freezer):
    """Open MPI 4's does so by itself now and then. Here it is stopped."""
    cluster = Cluster(freezer).start_sshd()
    write("job.py", STOP_DAEMON_AND_RAISE)
    job = cluster.on("n1", f"{WRAP} mpirun --bind-to none -H n2:2 {STACKS}/ompi4/bin/python job.py", "alice").wait()
    assert job.status == 1 and "rank 1 on n2 failed first" in job.err, job
    cluster.becomes_clean()


def test_the_helper_that_carries_the_order_to_end_is_not_taken_for_a_rank(freezer):
    """Hydra kills the ranks of n2 as soon as that of n1 has been ended, and the helper then goes with them."""
    line = f"{WRAP} mpiexec -hosts n1:1,n2:3 -n 4 python $JOBS/faults.py raise"
    job = Cluster(freezer).start_sshd().on("n1", line, "alice", "mpich").wait()
    first = json.loads(Path("report.json").read_text())["first_failure"]
    assert job.status == 1 and first["rank"] == 3 and first["cause"].startswith(CAUSES["raise"]), (job, first)


def test_ranks_that_are_ended_for_a_crash_do_not_tell_of_it_as_their_own(freezer):
    write("crash.c", CRASH)
    run("env MPICH_CC=gcc mpicc -o crash crash.c", "mpich").succeeds()
    line = "srun --label --mpi=pmi2 -N2 -n4 mpilaunch --set watch.rank_failure=end ./crash"
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").wait()
    assert job.status == 139 and re.findall(r"(\d): mpilaunch: .*\[fatal-signal\]", job.err) == ["1"], job


@pytest.mark.parametrize(("size", "remark"), [("2000", "give its dumps to torchfrtrace"), ("0", "switches it off")])
def test_the_stacks_of_an_nccl_job_point_to_the_flight_recorder(size, remark):
    # An invented rank: it only has the name of PyTorch's NCCL watchdog.
    rename = "threading.Thread(target=lambda: (Path('/proc/thread-self/comm').write_text('pt_nccl_watchdg'), wait()))"
    program = "import threading, signal; from pathlib import Path; wait = lambda: (print('up'), signal.pause())"
    write("rank.py", f"{program}\n{rename}.start()\n")
    job = Job("mpilaunch mpirun -n 2 python -u rank.py", env={"TORCH_FR_BUFFER_SIZE": size}).says("up", 2)
    assert remark in run("mpilaunch ps --stacks").succeeds().out, job


@pytest.mark.parametrize(("stack", "launcher"), [("ompi4", "mpirun --bind-to none"), ("mpich", "mpiexec")])
def test_ending_a_job_from_inside_spares_the_same_users_other_job(stack, launcher):
    start = f"{launcher} -n 2 {WRAP} --set watch.silence=2s python"
    neighbour = Job(f"{start} $JOBS/hold.py go", stack, "alice")
    neighbour.ranks(2)
    ended = run(f"{start} $JOBS/faults.py deadlock", stack, "alice")
    assert ended.status and "[deadlock]" in ended.err, ended
    write("go", "exit")
    assert worlds(neighbour.quietly_succeeds()) == TWO


@pytest.mark.exhaustive
def test_ending_one_torchrun_of_a_task_farm_spares_that_on_the_other_node(freezer):
    """Both have the same run id, address and port."""
    cluster = Cluster(freezer).start_slurm()
    torchrun = f"torchrun --master-port 29500 --nproc-per-node 2 --no-python {WRAP} --set watch.silence=2s python"
    write(
        "task.sh",
        f"""#!/bin/sh
        [ $SLURM_PROCID = 1 ] && exec {torchrun} $JOBS/ddp.py go
        until grep -q weights out.1; do sleep 0.1; done
        {torchrun} $JOBS/faults.py deadlock torch || touch go""",
    )
    job = cluster.on("n1", "srun -N2 -o out.%t ./task.sh", "alice", "torch").wait(120)
    assert job.status == 0 and "[deadlock]" in Path("out.0").read_text(), (job, Path("out.1").read_text())
