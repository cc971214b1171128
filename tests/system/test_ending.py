"""Ending takes proof that a launch cannot go on, and only that launch is ended."""

import json
import os
import re
import signal
import socket
from pathlib import Path

import pytest

import batch
from cluster import Cluster
from harness import Job, becomes_clean, run, shell, until, write
from sandbox import STACKS, tmpfs

pytestmark = pytest.mark.slow
GPU_NODE = "mpilaunch -p gpu-node"
START = "import os, sys, threading, time\nfrom mpi4py import MPI\nworld = MPI.COMM_WORLD\nworld.Barrier()\n"
TORCH = "import os, time, torch.distributed as dist\nrank = int(os.environ['RANK'])\n"
CASES = START + "if world.rank and sys.argv[1] == 'bad': raise ValueError\nworld.Barrier()\nworld.rank or print('ran')"
LEAVES = """
#include <mpi.h>
int main(void) {
    int rank;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 0) MPI_Barrier(MPI_COMM_WORLD);
    MPI_Finalize();
    return 0;
}
"""
RESTARTED = TORCH + (
    "attempt = os.environ['TORCHELASTIC_RESTART_COUNT']\n"
    "dist.init_process_group('gloo', f'file:///mnt/work/store{os.getppid()}.{attempt}', rank=rank, world_size=3)\n"
    "dist.barrier(); time.sleep(1)\n"
    "if attempt == '0':\n"
    "    if rank < 2: dist.recv(__import__('torch').zeros(1), 1 - rank)\n"
    "    os.kill(os.getppid(), 19); os.write(2, b'dying under %d\\n' % os.getppid()); os._exit(1)\n"
    "rank or print('finished')\n"
)
CHECKPOINTS = TORCH + (
    "import signal\n"
    "signal.signal(signal.SIGUSR1, lambda *_: (open(f'saved.{rank}', 'a').write('once'), time.sleep(1), os._exit(0)))\n"
    "os.write(1, b'ready\\n')\n"
    "time.sleep(600)\n"
)
# Lightning saves inside its signal handler, behind a barrier, so it hangs, bare too, if the signal finds one rank
# in Python and the other in an all-reduce. Both ranks therefore wait for the signal in their second step.
LIGHTNING = """\
import os, time, lightning, torch
class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)
    def training_step(self, batch, index):
        if index == 1:
            os.write(1, b"ready\\n")
            while True:
                time.sleep(0.1)
        return self.layer(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
trainer = lightning.Trainer(accelerator="cpu", devices=2 // nodes, num_nodes=nodes, strategy="ddp", logger=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.zeros(10000, 1)))
"""


@pytest.mark.sample(2)
@pytest.mark.parametrize(("stack", "launcher"), [("ompi4", "mpirun"), ("ompi5", "mpirun"), ("mpich", "mpiexec")])
def test_a_script_goes_on_after_a_launch_that_was_ended(stack, launcher):
    write("job.py", CASES)
    loop = "#!/bin/bash\nfor c in %s; do timeout %s " + launcher + " -n 2 python job.py $c || echo skipped; done\n"
    write("bare.sh", loop % ("bad good", "4"))
    assert run("./bare.sh", stack).succeeds().out.endswith("ran\n")
    write("run.sh", loop % ("bad bad good", "1h"))
    job = run(f"{GPU_NODE} --set watch.silence=2s ./run.sh", stack)
    assert job.status == 0 and re.findall("^(skipped|ran)$", job.out, re.M) == ["skipped", "skipped", "ran"], job
    assert job.err.count("[rank-failed]") == 2, job


def test_a_launch_beside_the_ended_one_goes_on():
    """Under Hydra, each process of an Open MPI program is rank 0 of 1."""
    wrong = f"mpiexec -n 2 {STACKS}/ompi5/bin/python $JOBS/hold.py never"
    write(
        "run.sh", f"#!/bin/bash\nmpiexec -n 2 python $JOBS/hold.py go &\n{wrong}\necho exit >go; wait $! && echo both\n"
    )
    job = run("mpilaunch --strict ./run.sh", "mpich")
    assert job.status == 125 and job.out.endswith("both\n") and "[launcher-mismatch]" in job.err, job


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("options", "ending", "status"),
    [
        ("--stall-timeout 2s", "echo after", 124),
        ("--set watch.deadlock=end", "echo after", 0),
        ("--set watch.deadlock=end", "status=$?; echo after; exit $status", 124),
        ("--set watch.deadlock=end", "echo after; exit 7", 7),
    ],
)
def test_a_script_keeps_its_own_status_unless_an_option_promises_one(options, ending, status):
    write("run.sh", f"#!/bin/bash\nmpiexec -n 2 python $JOBS/faults.py deadlock\n{ending}\n")
    job = run(f"mpilaunch --set watch.silence=2s {options} ./run.sh", "mpich")
    assert job.status == status and job.out.endswith("after\n") and "rank-failed" not in job.err, job
    becomes_clean()


@pytest.mark.long
def test_a_rank_that_has_left_early_is_told_of_long_before_a_deadlock_would_be():
    # Like tqdm's monitor, this thread outlasts the interpreter.
    monitor = "if world.rank: threading.Thread(target=threading.Event().wait, args=(600,), daemon=True).start()\n"
    write("job.py", START + monitor + "if world.rank: raise SystemExit('no data')\nworld.Barrier()")
    bare = Job("mpiexec -n 2 python job.py", "mpich")
    until(lambda: "no data" in bare.err, bare)
    job = run("mpilaunch --report report.json -n 2 python job.py", "mpich")
    assert bare.status is None, "it does not hang bare"
    assert job.status == 1 and "rank 1 on head left early; it waits in MPI_Finalize; rank 0 is in" in job.err, job
    first = json.loads(Path("report.json").read_text())["first_failure"]
    assert (first["rank"], first["status"], first["signal"]) == (1, None, None)


def test_a_failure_is_not_told_to_the_next_torchrun_on_that_port():
    joined = TORCH + "dist.init_process_group('gloo'); dist.barrier(); rank or time.sleep(600)\n"
    write("crashes.py", joined + "os.kill(os.getpid(), 11)")
    write("raises.py", joined + "raise ValueError('its own')")
    line = f"{GPU_NODE} --report report.json torchrun --master-port 29500 --nproc-per-node 2"
    assert "SIGSEGV" in run(f"{line} crashes.py", "torch").err
    job = run(f"{line} raises.py", "torch")
    first = json.loads(Path("report.json").read_text())["first_failure"]
    assert (job.status, first["signal"]) == (1, None) and "SIGSEGV" not in job.err, job


def test_a_rank_may_finish_while_another_waits_for_its_event_loop():
    waiting = (
        "if world.rank == 0:\n"
        "    import asyncio; loop = asyncio.new_event_loop()\n"
        "    def poll(): world.send(1, 0) if os.path.exists('go') else loop.call_later(1, poll)\n"
        "    loop.call_soon(poll); threading.Thread(target=loop.run_forever, daemon=True).start()\n"
        "    world.recv(); print('done')\n"
    )
    write("job.py", START + waiting)
    write("go", "")
    assert run("mpiexec -n 2 python job.py", "mpich").succeeds().out == "done\n"
    os.unlink("go")
    job = Job(f"{GPU_NODE} --set watch.silence=2s mpiexec -n 2 python job.py", "mpich")
    until(lambda: "[deadlock]" in job.err, job)  # a warning, which shows that the watch has looked
    write("go", "")
    assert job.wait().succeeds().out == "done\n" and "[rank-failed]" not in job.err, job


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("stack", "compiler", "where"),
    [("mpich", "env MPICH_CC=gcc mpicc", ""), ("ompi4", "mpicc.openmpi", " at leaves.c:8")],
)
def test_a_compiled_rank_that_has_left_early_is_named(stack, compiler, where):
    write("leaves.c", LEAVES)
    run(f"{compiler} -g leaves.c -o leaves", stack).succeeds()
    job = run("mpilaunch --set watch.silence=2s -n 2 ./leaves", stack)
    assert job.status == 1 and f"rank 1 on head left early{where}; it waits" in job.err, job


def test_torchrun_gets_to_restart_its_workers():
    """It is stopped for a while, as if its --monitor-interval were long."""
    write("job.py", RESTARTED)
    line = "torchrun --standalone --nproc-per-node 3 --max-restarts 2 job.py"
    for wrapper, told in (("", "dying"), (GPU_NODE, "rank 2 on head died first")):
        job = Job(f"{wrapper} {line}", "torch")
        until(lambda: told in job.err, job)  # noqa: B023
        os.kill(int(re.search(r"dying under (\d+)", job.err)[1]), signal.SIGCONT)
        assert job.succeeds().out == "finished\n", job


def test_a_job_that_is_built_to_survive_a_rank_goes_on(freezer):
    """Rank 0 waits for rank 1's result, until a timer of its own gives up on it."""
    script = """
time.sleep(1)
if world.rank: os._exit(3)
def give_up():
    print('saved', flush=True)
    os._exit(0)
threading.Timer(8, give_up).start()
world.recv(source=1)
"""
    write("job.py", START + script)
    cluster = Cluster(freezer).start_slurm()
    line = "srun --mpi=pmi2 -N1 -n2 python job.py"
    jobs = [cluster.on("n1", f"{wrapper} {line}", "alice", "mpich") for wrapper in ("", GPU_NODE)]
    assert [job.wait().out for job in jobs] == ["saved\n"] * 2 and "rank 1 on" in jobs[1].err, jobs


@pytest.mark.sample(1)
@pytest.mark.parametrize("launcher", ["mpiexec -disable-auto-cleanup -n 2", "srun --mpi=pmi2 -K0 -N2"])
def test_a_launcher_that_was_told_to_go_on_without_a_rank_is_left_to_it(freezer, launcher):
    write("job.py", START + "time.sleep(1)\nif world.rank: os._exit(3)\nworld.recv(source=1)")
    line = f"{GPU_NODE} --set watch.silence=2s --timeout 12s {launcher} python job.py"
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").wait()
    assert job.status == 124 and "[rank-failed]" in job.err and "[time-limit]" in job.err, job


@pytest.mark.parametrize("wrapper", ["mpiexec -n 2", f"{GPU_NODE} mpiexec -n 2", f"{GPU_NODE} -n 2"])
def test_a_rank_may_fail_while_another_saves(wrapper):
    saves = "with open('out', 'w') as out:\n    for _ in range(30): out.write('x'); out.flush(); time.sleep(0.1)"
    write("job.py", START + f"if world.rank: raise ValueError\n{saves}")
    job = run(f"{wrapper} python job.py", "mpich")
    assert (job.status, Path("out").read_text()) == (1, "x" * 30), job


@pytest.mark.sample(2)
@pytest.mark.parametrize("launcher", ["", "mpiexec -n 2"])
@pytest.mark.parametrize(
    "gpu", ["device = open('/dev/nvidia0')", "ctypes.CDLL('./libcuda.so.1')"], ids=["device", "driver"]
)
def test_a_stall_timeout_spares_a_job_that_may_be_waiting_for_its_gpu(launcher, gpu):
    """The GPU is invented: an empty file in the place of the device, or an empty library in that of the driver."""
    shell(
        "gcc -shared -x c /dev/null -o libcuda.so.1; mkdir dev; cp -a /dev/null /dev/zero /dev/*random dev"
    ).succeeds()
    write("dev/nvidia0", "")
    tmpfs("dev/shm")
    shell("mount --rbind dev /dev").succeeds()
    write("job.py", f"import ctypes, sys, time\nif sys.argv[1] == 'gpu': {gpu}\ntime.sleep(9); print('done')")
    line = f"mpilaunch --stall-timeout 2s --set watch.silence=2s {launcher} python job.py"
    idle, working = Job(f"{line} none", "mpich"), Job(f"{line} gpu", "mpich")
    assert idle.wait().status == 124, idle
    assert "done" in working.succeeds().out and working.err.count("[watch-incomplete]") == 1, working
    assert "may be waiting for its GPU" in working.err


def test_a_stall_timeout_spares_a_job_whose_work_runs_over_plain_ssh(freezer):
    work = "ssh n2 \"timeout 8 sh -c 'while :; do :; done' >sorted\"; echo exit >go"
    write("run.sh", f"#!/bin/bash\nmkfifo go\nmpiexec -n 2 cat go &\n{work}\nwait; echo done\n")
    line = "mpilaunch --stall-timeout 2s --set watch.silence=2s ./run.sh"
    job = Cluster(freezer).start_sshd().on("n1", line, "alice", "mpich").succeeds()
    assert job.out.endswith("done\n") and re.search(r"ssh \(pid \d+\) may be waiting for work", job.err), job


def test_a_stall_timeout_spares_a_program_that_speaks_ssh_itself():
    code = "import socket, time; held = socket.create_connection(('localhost', 22)); time.sleep(4)"
    with socket.create_server(("localhost", 22)):
        job = run(["mpilaunch", "--stall-timeout", "1s", "--set", "watch.silence=1s", "python", "-c", code])
    assert job.status == 0 and "may be waiting for work elsewhere" in job.err, job


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "survivor",
    ["while True: pass", "time.sleep(600)", "dist.init_process_group('gloo')"],
    ids=["spins", "is-stuck", "starts"],
)
def test_a_training_job_with_a_dead_rank_gives_up_its_allocation(freezer, survivor):
    write("job.py", TORCH + f"if rank: time.sleep(2); raise ValueError('no data')\n{survivor}")
    Cluster(freezer).start_slurm()
    bare = batch.submit("srun sh -c '[ $SLURM_PROCID = 0 ] && exec sleep 600'", options="-N2")
    batch.prints(bare, "task 1: Exited with exit code 1")
    number = batch.submit("mpilaunch -n auto python job.py; echo status $?", "torch", "-N2 --ntasks-per-node 1")
    output = batch.completes(number)
    assert re.search("rank 1 on n2 died first: ValueError: no data", output) and "status 1\n" in output, output
    assert run(f"squeue -h -j {bare} -o %T").out == "RUNNING\n", "srun does not hold it bare"


@pytest.mark.sample(2)
@pytest.mark.parametrize("to", ["", "--batch"], ids=["steps", "batch"])
@pytest.mark.parametrize("shape", ["-N1 --ntasks-per-node 2", "-N2 --ntasks-per-node 1"])
def test_slurms_warning_reaches_each_rank_once(freezer, shape, to):
    """scancel sends it the way that --signal does."""
    write("train.py", CHECKPOINTS)
    Cluster(freezer).start_slurm()
    number = batch.submit("exec mpilaunch -n auto python train.py", "torch", shape)
    batch.prints(number, "ready", 2)
    run(f"scancel --signal=USR1 {to} {number}").succeeds()
    batch.completes(number)
    assert [path.read_text() for path in sorted(Path().glob("saved.*"))] == ["once"] * 2


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", ["-N1 --ntasks-per-node 2", "-N1 -n1 -c2", "-N2 --ntasks-per-node 1"])
def test_lightning_requeues_its_job(freezer, shape):
    write("train.py", LIGHTNING)
    Cluster(freezer).start_slurm()
    number = batch.submit(f"exec mpilaunch -n 2 {STACKS}/torch/bin/python train.py", "torch", f"--requeue {shape}")
    batch.prints(number, "ready", 2)
    run(f"scancel --signal=USR1 --batch {number}").succeeds()
    until(lambda: "Restarts=1" in run(f"scontrol show job {number}").out, lambda: batch.output(number))
    assert list(Path().glob("hpc_ckpt_*.ckpt"))


def test_on_one_node_a_batch_script_keeps_its_choice_of_gpus_and_its_parallel_trainings(freezer):
    write("job.py", TORCH + "print(os.environ['CUDA_VISIBLE_DEVICES'], flush=True)\nopen('meet', os.environ['MODE'])")
    prolog = write("prolog", "#!/bin/sh\necho export CUDA_VISIBLE_DEVICES=0,1\n")  # as Slurm's gres plugin does
    Cluster(freezer).start_slurm(f"TaskProlog={prolog.resolve()}")
    script = """mkfifo meet; export SLURM_GPUS_ON_NODE=2
        MODE=r CUDA_VISIBLE_DEVICES=0 mpilaunch -n 1 python job.py &
        MODE=w CUDA_VISIBLE_DEVICES=1 mpilaunch -n 1 python job.py; wait"""
    assert sorted(batch.completes(batch.submit(script, "torch", "-N1 -n1")).split()) == ["0", "1"]


@pytest.mark.parametrize("size", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_a_training_job_under_hydra_ends_with_its_dead_rank(freezer, size):
    """With four, the dead rank's node has another, so its proxy stays."""
    saves = "import signal; signal.signal(15, lambda *_: (time.sleep(1), open(f'saved.{rank}', 'w'), os._exit(0)))\n"
    fails = f"if rank == {size - 1}: time.sleep(2); raise ValueError('no data')\n"
    write("job.py", f"import os, time\nrank = int(os.environ['RANK'])\n{saves}{fails}time.sleep(600)")
    line = f"mpilaunch -n {size} --as torch --hosts n1:{size // 2},n2:{size // 2} python job.py"
    job = Cluster(freezer).start_sshd().on("n1", line, "alice", "mpich").wait()
    assert job.status == 1 and f"rank {size - 1} on n2 died first: ValueError: no data" in job.err, job
    assert len(list(Path().glob("saved.*"))) == size - 1, job


def test_a_scripts_launch_that_was_ended_leaves_no_segment_on_other_nodes(freezer):
    write("job.py", START + "if world.rank: raise ValueError\nworld.Barrier()")
    write("run.sh", f"#!/bin/bash\nmpiexec -hosts n1,n2 -n 2 {STACKS}/mpich/bin/python /mnt/work/job.py; echo end")
    cluster = Cluster(freezer).start_sshd()
    job = cluster.on("n1", f"{GPU_NODE} --set watch.silence=2s ./run.sh", "alice", "mpich").succeeds()
    until(lambda: cluster.leftovers() == [], job)


@pytest.mark.exhaustive
def test_a_rank_that_left_early_is_named_while_a_logger_writes():
    write("logger.py", "import time\nwhile True: print(flush=True); time.sleep(0.1)")
    starts = "import subprocess; subprocess.Popen([sys.executable, 'logger.py'], stdout=open('log', 'w'))"
    write("job.py", f"{START}if world.rank: sys.exit('x')\n{starts}\nworld.Barrier()")
    job = Job(f"{GPU_NODE} --set watch.silence=2s mpiexec -n 2 python job.py", "mpich")
    until(lambda: "it is not ended, since a child of a rank is still at work" in job.err, job)
    assert re.search(r"warning: rank 1 on \S+ left early", job.err) and job.process.poll() is None, job
