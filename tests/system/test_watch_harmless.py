"""Working jobs that look like deadlocks. The watch is as eager as it can be set, and must leave them alone."""

import json
import os
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from cluster import Cluster
from harness import Job, add_interface, run, shell, until, write
from sandbox import STACKS

pytestmark = pytest.mark.slow
# Its patience outlasts these jobs, whose ranks do wait for a slow one.
WRAP = (
    "mpilaunch --report watched.json --set watch.silence=1s --set watch.patience=1m"
    " --set watch.deadlock=end --set watch.stuck=end --set watch.rank_failure=end"
)
STALL = "--stall-timeout 2s"
HEALTHY = "python $JOBS/healthy.py"
MPIRUN = {"ompi4": "mpirun --oversubscribe", "ompi5": "mpirun --oversubscribe", "mpich": "mpiexec"}
LAMMPS = """\
lattice fcc 0.8442
region box block 0 8 0 8 0 8
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 1.44 1
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
fix 1 all nve
timer timeout 0:00:04 every 10
run 100000000
"""
LATE_SENDER = """
#include <mpi.h>
#include <poll.h>
#include <pthread.h>
static int value;
static void *send_late(void *unused) {
    poll(0, 0, 6000);
    MPI_Send(&value, 1, MPI_INT, 0, 0, MPI_COMM_WORLD);
    return 0;
}
int main(void) {
    int provided, rank;
    pthread_t thread;
    MPI_Init_thread(0, 0, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank) pthread_create(&thread, 0, send_late, 0);
    else MPI_Recv(&value, 1, MPI_INT, 1, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank) pthread_join(thread, 0);
    MPI_Finalize();
}
"""


def is_left_alone(job):
    assert "mpilaunch:" not in job.succeeds().err, job
    assert json.loads(Path("watched.json").read_text())["watch_samples"], "the watch has never looked"


def test_silence_counts_only_if_the_watch_has_looked():
    off = " ".join(f"--set watch.{key}=off" for key in ("deadlock", "stuck", "rank_failure"))
    job = Job(f"{WRAP} {off} mpiexec -n 2 python $JOBS/faults.py none", "mpich")
    with pytest.raises(AssertionError, match="never looked"):
        is_left_alone(job)


def test_the_watch_that_has_left_a_job_alone_names_its_later_deadlock():
    job = Job(f"{WRAP} mpiexec -n 2 {HEALTHY} python", "mpich", "alice", {"THEN_HANG": "1"}).wait()
    before, _, after = job.err.rpartition("the work is done\n")
    assert job.status == 124 and "mpilaunch:" not in before and "[deadlock]" in after, job


@pytest.mark.sample(5)
@pytest.mark.parametrize(
    ("stack", "work", "options"),
    [
        ("ompi5", "numpy", STALL),
        ("mpich", "checkpoint", STALL),
        ("ompi4", "slow_ping_pong", STALL),
        ("mpich", "child", STALL),
        ("ompi4", "command", ""),
        ("mpich", "spawned", ""),
        ("ompi5", "large_reduction", STALL),
        ("mpich", "one_sided", STALL),
        ("ompi4", "mpi_io", STALL),
        ("ompi5", "sparse_window", ""),
    ],
)
def test_ranks_may_wait_while_something_goes_on(stack, work, options):
    add_interface()
    is_left_alone(Job(f"{WRAP} {options} {MPIRUN[stack]} -n 2 {HEALTHY} {work}", stack, "alice"))


@pytest.mark.exhaustive
def test_a_compiled_programs_thread_may_sleep_before_it_sends():
    run(f"mpicc.openmpi -pthread -o app {write('app.c', LATE_SENDER)}").succeeds()
    is_left_alone(Job(f"{WRAP} mpirun -n 2 ./app", user="alice"))


def test_spawned_workers_may_wait_for_their_manager():
    add_interface()
    is_left_alone(Job(f"{WRAP} {MPIRUN['ompi4']} -n 1 {HEALTHY} manager", user="alice"))


@pytest.mark.sample(1)
@pytest.mark.parametrize("work", ["timer", "sleeping_thread", "timed_wait"])
def test_a_thread_may_feed_the_ranks_after_a_long_sleep(work):
    is_left_alone(Job(f"{WRAP} mpiexec -n 2 {HEALTHY} {work}", "mpich", "alice"))


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("stack", "line"),
    [
        ("ompi4", f"{WRAP} {STALL} mpirun -H n1,n2 {HEALTHY} python"),
        ("ompi4", f"{WRAP} mpirun -H n1:2,n2 -n 2 {HEALTHY} spawned n2"),
        ("mpich", f"srun --mpi=pmi2 -N2 -n2 {WRAP} {STALL} {HEALTHY} thread"),
    ],
    ids=["ssh", "spawned", "srun"],
)
def test_the_busy_rank_may_be_on_another_node(freezer, stack, line):
    cluster = Cluster(freezer)
    cluster.start_slurm() if "srun" in line else cluster.start_sshd()
    is_left_alone(cluster.on("n1", line.replace("python $", f"{STACKS}/{stack}/bin/python $"), "alice", stack))


def test_a_torch_rank_may_wait_while_another_evaluates():
    line = f"torchrun --standalone --nproc-per-node 2 --no-python {WRAP} {STALL} python $JOBS/evaluate.py"
    is_left_alone(Job(line, "torch", "alice"))


def test_torchrun_may_restart_its_ranks():
    line = f"{WRAP} torchrun --standalone --nproc-per-node 2 --max-restarts 1 $JOBS/evaluate.py restart"
    job = Job(line, "torch", "alice").succeeds()
    assert job.out.count("finished") == 2 and "[deadlock]" not in job.err, job


@pytest.mark.parametrize("call", ["epoll_wait", "mixed", "getrandom"])
def test_no_system_call_is_cut_short(call):
    run("mpicc.openmpi -g -o undisturbed $JOBS/undisturbed.c").succeeds()
    job = Job(f"{WRAP} mpirun -n 2 ./undisturbed {call}", user="alice").says("ready", 2)
    for _ in range(3):
        assert "1 on head\n" in run("mpilaunch ps --stacks", user="alice").succeeds().out, job
    Path("done").touch()
    is_left_alone(job)


STOPS = """\
import sys
from mpilaunch.system import memory, threads

pid = int(sys.argv[1])
print(sum(bool(threads.sample(pid, memory.AddressSpace(pid), spins=True)) for _ in range(20)))
"""


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="only there can a call be made again")
@pytest.mark.parametrize("call", ["libc.getrandom(buffer, SIZE, 0)", "libc.read(device, buffer, SIZE)"])
def test_a_read_of_random_bytes_is_whole_even_if_its_thread_is_stopped(call):
    code = f"""\
import ctypes, os
SIZE = 2**22
libc, buffer, device = ctypes.CDLL(None), ctypes.create_string_buffer(SIZE), os.open("/dev/urandom", os.O_RDONLY)
print("ready", flush=True)
while not os.path.exists("done"):
    assert {call} == SIZE
"""
    job = Job(["python", "-c", code]).says("ready")
    assert run([f"{STACKS}/product/bin/python", "-c", STOPS, str(job.pid)]).succeeds().out == "20\n", job
    Path("done").touch()
    job.succeeds()


def start_ping_pong(script="exec {}"):
    """It goes on until the file "done" appears."""
    code = """\
import os
from mpi4py import MPI
os.write(1, f"ready {MPI.COMM_WORLD.rank} {os.getpid()}\\n".encode())
while not MPI.COMM_WORLD.allreduce(os.path.exists("done")):
    pass
"""
    job = shell(script.format(f"{WRAP} {STALL} mpirun -n 2 python {write('loop.py', code)}"), user="alice")
    return job, job.ranks(2)


def test_a_job_may_be_stopped():
    job, ranks = start_ping_pong()
    stopped = [job.pid, *(each.pid for each in psutil.Process(job.pid).children(recursive=True))]
    for pid in stopped:
        os.kill(pid, signal.SIGSTOP)
    time.sleep(4)
    assert "stopped" in run("mpilaunch ps --stacks", user="alice").succeeds().out
    assert psutil.Process(ranks[1]).status() == psutil.STATUS_STOPPED
    for pid in stopped:
        os.kill(pid, signal.SIGCONT)
    Path("done").touch()
    is_left_alone(job)


def test_a_job_may_be_stopped_with_ctrl_z():
    job, ranks = start_ping_pong("set -m; {} & set +m; until [ -e done ]; do sleep 0.1; done; wait -f $!")
    group = os.getpgid(psutil.Process(ranks[0]).ppid())
    os.killpg(group, signal.SIGTSTP)
    until(lambda: psutil.Process(ranks[0]).status() == psutil.STATUS_STOPPED, job)
    time.sleep(4)
    os.killpg(group, signal.SIGCONT)
    Path("done").touch()
    is_left_alone(job)


def test_a_debugger_may_hold_a_rank():
    job, ranks = start_ping_pong()
    debugger = until(
        lambda: "ptrace:" not in (gdb := run(f"gdb -batch -readnever -p {ranks[1]} -ex 'shell sleep 4'")).err and gdb
    )
    assert "detached" in debugger.out, debugger
    Path("done").touch()
    is_left_alone(job)


def test_a_server_that_waits_for_a_client_is_at_most_warned():
    add_interface()
    job = Job(f"{WRAP} {STALL} mpirun -n 2 {HEALTHY} server", user="alice")
    until(lambda: "[deadlock]" in job.err, job)
    time.sleep(3)
    assert job.status is None and job.err.count("mpilaunch: warning") == 1, job


def test_a_task_farm_goes_on_after_one_task_has_failed(freezer):
    cluster = Cluster(freezer).start_slurm()
    write("task", '#!/bin/sh\nsleep 1\n[ "$SLURM_PROCID" = 1 ] && exit 3\nsleep 4\necho finished\n')
    job = cluster.on("n1", f"{WRAP} srun -N2 -n3 ./task", "alice").wait()
    assert (job.status, job.out.count("finished")) == (3, 2), job


def test_a_script_may_work_while_its_ranks_wait_for_it():
    write("wait.py", "from mpi4py import MPI\nimport sys\nMPI.COMM_WORLD.rank or sys.stdin.read()\n")
    work = "import time\nend = time.time() + 6\nwhile time.time() < end: pass\n"
    write("run.sh", f"#!/bin/sh\npython {write('work.py', work)} | mpirun -n 2 python wait.py\n")
    is_left_alone(shell(f"{WRAP} {STALL} ./run.sh", user="alice"))


def test_lammps():
    is_left_alone(Job(f"{WRAP} {STALL} mpirun -n 2 lmp -screen none -in {write('in.melt', LAMMPS)}", user="alice"))


GLANCES = """\
import sys
from mpilaunch.processes import ranks
from mpilaunch.watch.pulse import Pulses
from mpilaunch.model.watch import Question

found = ranks.of(ranks.members(Question(), map(int, sys.argv[1:])))
pulses = Pulses(hint_seconds=600)
for _ in sys.stdin:
    pulses.take(found, {})
    print(pulses.has_traffic, flush=True)
"""
# A signal sets the ranks off, since reading or writing a file would itself count as movement.
ON_SIGNAL = """\
import os, signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
from mpi4py import MPI

world = MPI.COMM_WORLD
for _ in range(100):
    world.allreduce(1)
os.write(1, f"ready {world.rank} {os.getpid()}\\n".encode())
while signal.sigwait([signal.SIGUSR1]):
    world.allreduce(1)
    os.mkdir(f"done-{world.rank}")
"""


@pytest.mark.parametrize("stack", MPIRUN)
def test_a_glance_sees_one_small_message_so_that_no_stack_is_read(stack):
    pids = Job(f"{MPIRUN[stack]} -n 2 python {write('talk.py', ON_SIGNAL)}", stack).ranks(2)
    watch = Job([f"{STACKS}/product/bin/python", "-c", GLANCES, *map(str, pids)], stdin=subprocess.PIPE, bufsize=0)

    def glance():
        before = watch.out.count("\n")
        watch.process.stdin.write(b"\n")
        return watch.says("\n", before + 1).out.split()[-1]

    for _ in range(3):
        until(lambda: glance() == "False", watch)
        for pid in pids:
            os.kill(pid, signal.SIGUSR1)
        until(lambda: len(list(Path().glob("done-*"))) == 2)
        assert glance() == "True"
        for done in Path().glob("done-*"):
            done.rmdir()
