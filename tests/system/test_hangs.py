"""Hangs as users have them: one stuck rank, GPUs, fabrics, polling loops, and threads that never rest."""

import json
import os
import re
import signal
from pathlib import Path

import pytest

import batch
from cluster import Cluster
from harness import Job, becomes_clean, run, shell, until, write
from sandbox import JOBS, STACKS, tmpfs
from stalling import serve, stall

pytestmark = pytest.mark.slow
WRAP = "mpilaunch --report report.json --grace 1 --set watch.silence=2s --set watch.patience=4s"
ENDING = f"{WRAP} --set watch.stuck=end --set watch.deadlock=end"
MPIRUN = {"ompi4": "mpirun -n 2", "ompi5": "mpirun -n 2", "mpich": "mpiexec -n 2"}
TORCHRUN = "torchrun --standalone --nproc-per-node 2"
STUCK = "$JOBS/stuck.py"
THREADS = "polling logging spinning"
FROZEN = {
    "lock": "it waits on a lock or queue in lock",
    "flock": r"it waits for the lock on /mnt/work/held.lock, which flock \(pid \d+\) has, in flock",
    "stalled": r"it waits for /mnt/scratch/data on /mnt/scratch \(fuse\) in stalled",
    "stopped": "it has been stopped in stopped",
    "child": r"it waits in child(?=.* for its worker flock \(pid \d+\), which waits for the lock on /mnt/work/held)",
}
SLOW = {"sleeps": "it sleeps", "computes": "it computes", "terminal": "it waits for the terminal"}
# It makes one call again and again, from one line.
ONE_COLLECTIVE = """
#include <mpi.h>
int main(void) {
    static double values[1 << 16];
    MPI_Init(0, 0);
    for (double end = MPI_Wtime() + 8; !values[0]; MPI_Allreduce(MPI_IN_PLACE, values, 1 << 16, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD))
        values[0] = MPI_Wtime() > end;
    return MPI_Finalize();
}
"""  # noqa: E501
OPENMP = """#include <mpi.h>
#include <omp.h>
int main(void) {
    int provided, rank, value;
    MPI_Init_thread(0, 0, MPI_THREAD_MULTIPLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    #pragma omp parallel num_threads(3)
    if (omp_get_thread_num() == 2)
        MPI_Recv(&value, 1, MPI_INT, 1 - rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return MPI_Finalize();
}
"""
H5PY = """import h5py
from mpi4py import MPI
with h5py.File("data.h5", "w", driver="mpio", comm=MPI.COMM_WORLD) as file:
    if MPI.COMM_WORLD.rank == 0:
        file.create_dataset("x", (1000,))
    file.create_dataset("y", (10,))
"""
POLLS = """import time
from mpi4py import MPI
request = MPI.COMM_WORLD.Irecv(bytearray(1))
while not {}:
    {}
"""
# An invented answer of NCCL's RAS service, in the form of version 2.28. The last rank is one collective behind.
RAS = """import json, os, runpy, socket, sys, threading
def serve(server):
    while True:
        connection = server.accept()[0]
        with connection, connection.makefile("rw") as lines:
            while "STATUS" not in lines.readline():
                print("OK", file=lines, flush=True)
            pids = [int(open(f"pid.{rank}").read()) for rank in (0, 1)]
            ranks = [{"pid": pid, "collective_counts": {"AllReduce": 7 - rank}} for rank, pid in enumerate(pids)]
            json.dump({"communicators": [{"ranks": ranks}]}, lines)
print(os.getpid(), file=open(f"pid.{os.environ['RANK']}", "w"), flush=True)
def named(server):
    __import__("ctypes").CDLL(None).prctl(15, b"NCCL RAS")
    serve(server)
threading.Thread(target=named, args=[socket.create_server(("127.0.0.1", 28028), reuse_port=True)], daemon=True).start()
runpy.run_path(os.environ["JOBS"] + "/stuck.py")
"""


def line_of(comment, name="stuck.py"):
    lines = (JOBS / name).read_text().splitlines()
    return f"{name}:{next(number for number, line in enumerate(lines, 1) if line.endswith(f'# {comment}'))}"


def report():
    return json.loads(Path("report.json").read_text())


def prepare(fault=""):
    run("gcc -O2 -shared -fPIC $JOBS/gpu_driver.c -o libcuda.so.1").succeeds()
    if fault in ("flock", "filelock", "child"):
        Job("flock held.lock sh -c 'echo held; exec sleep 999'").says("held")
    if fault == "stalled":
        stall(serve())


def move_port_counter():
    """An invented InfiniBand port, on which other jobs send about 40 MB a second."""
    tmpfs("/sys/class")
    counter = write("/sys/class/infiniband/mlx5_0/ports/1/counters/port_xmit_data", "0")
    shell(f"for ((i = 0; ; i++)); do echo ${{i}}000000 >{counter}.new; mv {counter}.new {counter}; sleep 0.1; done")


def told(job, rule):
    until(lambda: f"[{rule}]" in job.err and "fix: " in job.err.partition(f"[{rule}]")[2], job)
    return next(line for line in job.err.splitlines() if line.endswith(f"[{rule}]"))


def names_culprit(job, fault, deed, host="head", rank=1):
    message = told(job, "rank-stuck")
    assert re.search(rf"rank {rank} on {host} holds up the job: {deed}.*\({line_of(fault)}\)", message), job


@pytest.mark.sample(3)
@pytest.mark.parametrize("stack", MPIRUN)
@pytest.mark.parametrize("fault", FROZEN)
def test_a_frozen_rank_is_named_with_what_it_waits_on_and_the_job_is_ended(fault, stack):
    prepare(fault)
    job = run(f"{ENDING} {MPIRUN[stack]} python {STUCK} mpi {fault}", stack)
    names_culprit(job, fault, FROZEN[fault])
    culprit = report()["culprit"]
    assert (job.status, culprit["rank"], culprit["where"]) == (124, 1, line_of(fault)), job
    assert [found["ranks"] for found in report()["findings"] if found["rule"] == "rank-stuck"] == [[1]]
    assert "rank 1 on head holds up the job" in job.err.splitlines()[-1], job


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", MPIRUN)
@pytest.mark.parametrize("fault", SLOW)
def test_a_slow_rank_is_named_once_and_never_ended(fault, stack):
    job = Job(f"{ENDING} {MPIRUN[stack]} sh -c 'sleep 999 | python {STUCK} mpi {fault}'", stack)
    names_culprit(job, fault, SLOW[fault])
    job.process.terminate()
    assert "it was ended while it stood still" in job.wait().err and job.err.count("[rank-stuck]") == 1, job


@pytest.mark.sample(1)
@pytest.mark.parametrize("fault", [*FROZEN, "diverged"])
@pytest.mark.parametrize("backend", ["mpi", "gloo", "lookalike"])
def test_busy_threads_and_a_busy_fabric_hide_no_hang(backend, fault):
    prepare(fault)
    move_port_counter()
    launcher, stack = (MPIRUN["mpich"] + " python", "mpich") if backend == "mpi" else (TORCHRUN, "torch")
    job = Job(f"{WRAP} --set watch.patience=0 {launcher} {STUCK} {backend} {fault} {THREADS}", stack)
    if fault != "diverged":
        names_culprit(job, fault, FROZEN[fault])
    elif backend != "lookalike":
        told(job, "deadlock")
        assert line_of("diverged") in job.err, job
    else:
        told(job, "deadlock")


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "launch",
    [
        f"{WRAP} --set watch.stuck=end mpiexec -hosts n1,n2",
        f"{WRAP} --set watch.stuck=end srun --mpi=pmi2 -N2",
        f"srun --mpi=pmi2 -N2 {WRAP} --set watch.stuck=end",
    ],
    ids=["ssh", "srun", "inside"],
)
def test_the_frozen_rank_may_be_on_another_node(freezer, launch):
    cluster = Cluster(freezer)
    cluster.start_slurm() if "srun" in launch else cluster.start_sshd()
    job = cluster.on("n1", f"{launch} {STACKS}/mpich/bin/python {STUCK} mpi lock", "alice", "mpich").wait()
    names_culprit(job, "lock", FROZEN["lock"], host="n2")
    assert (job.status, report()["culprit"]["host"]) == (124, "n2"), job
    assert "rank-stuck" in [found["rule"] for found in report()["findings"]]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "launcher", [TORCHRUN, "env RANK=0 WORLD_SIZE=1 MASTER_ADDR=localhost MASTER_PORT=29500 python"]
)
def test_a_loader_worker_on_a_lock_is_shown_with_its_own_stack(launcher):
    job = run(f"{ENDING} {launcher} {STUCK} gloo loader", "torch")
    deed = r".* waits for its worker pt_data_worker \(pid \d+\), which waits on a lock or queue in \S*__getitem__"
    names_culprit(job, "loader", deed, rank=int(launcher == TORCHRUN))
    assert job.status == 124 and "start workers with 'spawn'" in job.err, job
    assert re.search(rf"a worker of rank \d\n(.*\n)*.*> \S*__getitem__ \({line_of('loader')}\)", job.err), job


@pytest.mark.exhaustive
def test_a_lock_file_that_a_library_polls_is_named_with_its_holder():
    prepare("filelock")
    job = Job(f"{WRAP} {TORCHRUN} {STUCK} gloo filelock", "torch")
    names_culprit(job, "filelock", r"it waits for the lock on /mnt/work/held.lock, which \w+ \(pid \d+\) has,")


@pytest.mark.exhaustive
@pytest.mark.parametrize("late", [1, 0])
def test_a_rank_that_never_joins_is_named(late):
    job = Job(f"{WRAP} --set watch.patience=0 {TORCHRUN} {STUCK} gloo lock", "torch", env={"LATE": str(late)})
    assert f"1 of 2 has joined; rank {late} on head is in lock ({line_of('lock')})" in told(job, "rank-stuck"), job


@pytest.mark.long
@pytest.mark.sample(1)
@pytest.mark.parametrize("backend", ["lookalike", "gloo"])
def test_the_culprit_is_named_when_its_victim_dies_first(backend):
    """With the defaults, and a timeout that comes before the warning would."""
    prepare()
    line = f"mpilaunch --report report.json {TORCHRUN} {STUCK} {backend} lock >log 2>&1"
    shell(line, "torch", env={"TIMEOUT": "20"}).wait()
    last, found = Path("log").read_text().splitlines()[-1], report()
    assert "rank 0 gave up waiting; rank 1 on head holds up the job" in last, Path("log").read_text()
    assert (found["first_failure"]["rank"], found["culprit"]["rank"], found["culprit"]["where"]) == (
        0,
        1,
        line_of("lock"),
    )
    assert run("mpilaunch explain --json log").json["culprit"]["rank"] == 1, Path("log").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize("option", ["--set watch.stuck=end", "--stall-timeout 3s"])
def test_a_gpu_job_with_a_frozen_rank_is_ended(option):
    prepare()
    job = run(f"{WRAP} {option} {TORCHRUN} {STUCK} lookalike lock", "torch")
    assert job.status == 124 and "rank 0 is waiting for the GPU" in told(job, "rank-stuck"), job


@pytest.mark.sample(1)
@pytest.mark.parametrize("service", ["own", "shared", "none"])
def test_ranks_that_all_wait_for_their_gpus_are_ended_only_on_nccls_own_counts(service):
    prepare()
    code = "import socket; s = socket.create_server(('127.0.0.1', 28028), reuse_port=True); print(); s.accept()"
    stranger = Job(["python", "-uc", code]).says("\n") if service == "shared" else None
    program = STUCK if service == "none" else write("ras.py", RAS)
    job = Job(f"{ENDING} {TORCHRUN} {program} lookalike diverged", "torch")
    if service == "own":
        assert job.wait().status == 124 and "rank 1 has launched fewer collectives" in job.err, job
    else:
        told(job, "deadlock")
        assert "not ended, since a wait for a GPU may be a long kernel" in job.err and job.status is None, job
        assert not stranger or stranger.status is None, "another job's service was asked"


@pytest.mark.sample(1)
@pytest.mark.parametrize("kernel", ["0.1", "0.5"])
def test_a_job_may_spend_99_percent_of_its_time_waiting_for_its_gpu(kernel):
    prepare()
    steps = {"KERNEL": kernel, "STEPS": str(int(9 / float(kernel)))}
    job = Job(
        f"{ENDING} --set watch.patience=10s --stall-timeout 4s {TORCHRUN} {STUCK} lookalike none", "torch", env=steps
    ).succeeds()
    assert "mpilaunch:" not in job.err and report()["watch_samples"], job


@pytest.mark.sample(1)
@pytest.mark.parametrize(("stack", "compiler"), [("ompi4", "mpicc.openmpi"), ("mpich", "env MPICH_CC=gcc mpicc")])
def test_a_job_may_spend_all_of_its_time_in_one_collective(freezer, stack, compiler):
    run(f"{compiler} -O2 {write('loop.c', ONE_COLLECTIVE)} -o loop", stack).succeeds()
    line = f"{ENDING} --set watch.silence=1s srun --mpi={'pmix' if stack == 'ompi4' else 'pmi2'} -N2 ./loop"
    Cluster(freezer).start_slurm().on("n1", line, "alice", stack).quietly_succeeds()


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", MPIRUN)
def test_any_thread_of_an_openmp_program_may_be_the_one_that_waits(stack):
    run(f"env MPICH_CC=gcc mpicc -g -fopenmp {write('team.c', OPENMP)} -o team", stack).succeeds()
    job = run(f"{ENDING} {MPIRUN[stack]} ./team", stack)
    assert job.status == 124 and "all 2 are in Recv (team.c:9)" in told(job, "deadlock"), job


def test_a_barrier_inside_mpi_io_is_a_wait():
    job = Job(f"{WRAP} mpirun -n 2 /usr/bin/python3 {write('save.py', H5PY)}")
    assert re.search(r"in File_\w+ \(save.py:3\)", told(job, "deadlock")), job


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", MPIRUN)
@pytest.mark.parametrize(
    ("poll", "body"), [("request.Test()", "pass"), ("MPI.COMM_WORLD.Iprobe()", "time.sleep(0.01)")]
)
def test_ranks_that_all_poll_are_told_of_and_not_ended(stack, poll, body):
    job = Job(f"{ENDING} {MPIRUN[stack]} python {write('poll.py', POLLS.format(poll, body))}", stack)
    assert re.search(
        r"warning: no rank has been seen to get past its line.* polling \(poll.py:[45]\)", told(job, "rank-stuck")
    ), job


def test_ctrl_c_says_where_a_hung_job_stood():
    job = Job(f"{WRAP} mpirun -n 2 python {STUCK} mpi lock")
    told(job, "rank-stuck")
    os.killpg(job.pid, signal.SIGINT)
    last = job.wait().err.splitlines()[-1]
    assert "it was ended while it stood still; rank 1 on head holds up the job" in last, job
    becomes_clean()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("arguments", "said"),
    [("lock", "it met its time limit while it stood still; rank 1 on n2"), ("none", "was still at work when it met")],
)
def test_the_schedulers_time_limit_says_whether_the_job_got_on(freezer, arguments, said):
    Cluster(freezer).start_slurm()
    # The default limits: with short ones, a healthy job on a busy machine may really stand still at its end.
    steps = 3 if arguments == "lock" else 10**9
    script = f"STEPS={steps} exec mpilaunch srun --mpi=pmi2 python {STUCK} mpi {arguments}"
    number = batch.submit(script, "mpich", "-N2 --time 1")
    until_limit = ["sh", "-c", f"while squeue -h -j {number} | grep -q .; do sleep 1; done"]
    Job(until_limit).wait(200)
    assert "DUE TO TIME LIMIT" in batch.output(number) and said in batch.output(number), batch.output(number)


def test_a_sample_names_the_straggler():
    code = "import time\nfrom mpi4py import MPI\nworld = MPI.COMM_WORLD\nprint('ready', flush=True)\n"
    code += "def augment():\n    time.sleep(0.2)\nwhile True:\n    world.rank and augment()\n    world.Barrier()\n"
    Job(f"mpiexec -n 2 python {write('slow.py', code)}", "mpich").says("ready", 2)
    text = run("mpilaunch ps --stacks --sample 2s").succeeds().out
    assert re.search(r"0  head  #{25,}\.* +\d+%  \d+.* MiB\n +1  head  #{0,5}\.", text), text
    assert re.search(r"rank 1 on head is the straggler: .* in augment \(slow.py:6\)", text), text


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "command",
    [
        "python -m http.server --bind 127.0.0.1 0",
        "python -c 'import threading; threading.Event().wait()'",
        "python -c 'breakpoint()'",
        "python -c 'import multiprocessing, time; pool = multiprocessing.Pool(2); pool.map(time.sleep, [99])'",
        "bash",
    ],
    ids=["server", "event", "pdb", "pool", "shell"],
)
def test_a_process_that_nobody_waits_for_may_rest(command):
    reader, _ = os.pipe()
    job = run(f"{ENDING} --set watch.silence=1s --set watch.patience=1s --timeout 3s {command}", stdin=reader)
    assert [found["rule"] for found in report()["findings"]] == ["time-limit"] and report()["watch_samples"], job


def test_a_job_of_one_process_has_a_first_failure_too():
    job = run(f"mpilaunch --report report.json python {write('one.py', 'import json; json.loads(None)')}")
    first = report()["first_failure"]
    assert (first["rank"], first["where"], first["cause"][:9]) == (
        0,
        "one.py:1",
        "TypeError",
    ) and "mpilaunch" not in job.err


FED = """import concurrent.futures, queue, threading, time
from mpi4py import MPI
batches = queue.Queue()
def download():
    for _ in range(25):
        time.sleep(0.2)
if MPI.COMM_WORLD.rank:
    {}
else:
    threading.Thread(target=time.sleep, args=[999], daemon=True).start()
MPI.COMM_WORLD.Barrier()
"""


def test_a_rank_may_wait_for_its_own_thread():
    program = write("fed.py", FED.format("concurrent.futures.ThreadPoolExecutor().submit(download).result()"))
    Job(f"{ENDING} --set watch.patience=1m mpiexec -n 2 python {program}", "mpich").quietly_succeeds()


def test_a_waiting_ranks_sleeping_thread_hides_no_frozen_rank():
    job = Job(
        f"{WRAP} --set watch.patience=0 mpiexec -n 2 python {write('fed.py', FED.format('batches.get()'))}", "mpich"
    )
    assert "rank 1 on head holds up the job: it waits on a lock or queue" in told(job, "rank-stuck"), job


LIGHTNING = """import sys, threading, lightning, torch
class Data(torch.utils.data.Dataset):
    def __init__(self, rank):
        self.rank = rank
    def __len__(self):
        return 8 + 4 * (sys.argv[1] == "uneven" and self.rank == 0)
    def __getitem__(self, index):
        if sys.argv[1] == "loader" and self.rank == 1 and index == 5:
            threading.Event().wait()
        return torch.zeros(1)
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch, index):
        return self.layer(batch).sum()
    def train_dataloader(self):
        return torch.utils.data.DataLoader(Data(self.global_rank), num_workers=1)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
options = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, use_distributed_sampler=False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **options)
trainer.fit(Model())
trainer.test(Model()) if sys.argv[1] == "loader" else trainer.strategy.barrier()
"""


@pytest.mark.long
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("fault", "said"),
    [
        (
            "loader",
            r"rank 1 on head holds up .* its worker .* \(train.py:9\); rank 0 is waiting for gradients",
        ),
        ("uneven", r"rank 0 is in broadcast \(train.py:23\); rank 1 is in barrier \(train.py:24\)"),
    ],
)
def test_the_headline_command_names_a_hang_of_lightnings_own_ranks(fault, said):
    job = run(f"{ENDING} --set watch.patience=1m -p gpu-node python {write('train.py', LIGHTNING)} {fault}", "torch")
    assert job.status == 124 and re.search(said, job.err), job


@pytest.mark.long
@pytest.mark.exhaustive
def test_the_culprit_is_named_when_slurm_kills_its_agent_for_a_victim_on_another_node(freezer):
    prepare()
    line = f"salloc -Q -N2 mpilaunch --report report.json -n 2 python {STUCK} lookalike lock"
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "torch", {"TIMEOUT": "15"}).wait()
    assert "rank 0 gave up waiting; rank 1 on n2 holds up the job" in job.err, job
    assert (report()["first_failure"]["rank"], report()["culprit"]["where"]) == (0, line_of("lock"))


def test_a_job_that_ends_by_itself_after_a_wait_is_not_said_to_have_hung():
    code = "import time\nfrom mpi4py import MPI\nworld = MPI.COMM_WORLD\n"
    code += "if world.rank: time.sleep(3); world.Abort(3)\nworld.Barrier()"
    job = run(f"{WRAP} --set watch.patience=1m mpiexec -n 2 python {write('abort.py', code)}", "mpich")
    assert job.status == 3 and "stood still" not in job.err and report()["watch_samples"], job


@pytest.mark.long
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "launch",
    [
        "mpilaunch -p gpu-node --set frameworks.env=torch --report report.json srun -N2",
        "srun -N2 mpilaunch -p gpu-node --set frameworks.env=torch --report report.json",
    ],
)
def test_a_frozen_rank_does_not_keep_the_allocation_after_its_victim_has_died(freezer, launch):
    job = (
        Cluster(freezer)
        .start_slurm()
        .on("n1", f"{launch} python {STUCK} gloo lock", "alice", "torch", {"TIMEOUT": "20"})
    )
    assert job.wait(90).status and (report()["culprit"]["rank"], report()["first_failure"]["rank"]) == (1, 0), job


@pytest.mark.exhaustive
def test_a_rank_may_read_from_a_child_that_naps():
    child = "import time\\nfor _ in range(30): time.sleep(0.2)"
    reads = f"import subprocess as s; s.Popen(['python', '-c', '{child}'], stdout=s.PIPE).stdout.read()"
    Job(
        f"{ENDING} --set watch.patience=1m mpiexec -n 2 python {write('fed.py', FED.format(reads))}", "mpich"
    ).quietly_succeeds()


COMPILES = """import torch, torch.distributed as dist
dist.init_process_group("gloo")
if dist.get_rank():
    torch.compile(lambda values: values.sin() + 1)(torch.ones(8))
dist.barrier()
"""


@pytest.mark.long
@pytest.mark.exhaustive
def test_ranks_may_wait_while_one_compiles():
    job = Job(f"{ENDING} --set watch.patience=0 {TORCHRUN} {write('compiles.py', COMPILES)}", "torch").wait(300)
    assert job.status == 0 and "mpilaunch:" not in job.err and report()["watch_samples"], job
