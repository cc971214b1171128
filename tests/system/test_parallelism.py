"""A job gets the parallelism that was asked for, or is told that it has not."""

import re
from pathlib import Path

import psutil
import pytest

import machines
from cluster import Cluster
from harness import ONE, PATIENCE, TWO, Job, changes, plan, run, shell, until, worlds, write
from sandbox import JOBS, STACKS

pytestmark = pytest.mark.slow
TORCHRUN = "torchrun --standalone --nproc-per-node 2"
ACCELERATE = "$JOBS/with_accelerate.py"
HELLO = "python $JOBS/hello.py"
PLAIN = """import sys, torch
if "--ddp" in sys.argv:
    torch.distributed.init_process_group()
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
optimizer = torch.optim.AdamW(model.parameters())
while "stop" in sys.argv:
    model(torch.ones(256, 256)).sum().backward()
"""


def fix_of(text):
    return re.search(r"start it with: (mpilaunch .*)", text)[1]


def children(job):
    """Return the command lines of mpilaunch's own children."""
    own = psutil.process_iter(["ppid", "cmdline"])
    return [process.info["cmdline"] or [] for process in own if process.info["ppid"] == job.pid]


def batch(cluster, options, script, stack, **arguments):
    """Return what that batch script has printed, as a job's `out`."""
    write("job.sh", f"#!/bin/bash\n{script}\n")
    # sbatch --wait would ask only after 2 s, and then after 10 s.
    line = f"sbatch --quiet {options} -o out job.sh && while squeue -h | grep -q .; do sleep 0.2; done; cat out"
    shell("chmod a+rwx .").succeeds()
    return cluster.on("n1", line, "alice", stack, **arguments).succeeds()


@pytest.mark.sample(1)
@pytest.mark.parametrize("program", [ACCELERATE, "$JOBS/with_trainer.py"])
def test_accelerate_joins_on_cpus(program):
    machines.bare_metal()
    env = {"PYTHONPATH": str(next(STACKS.glob("transformers/lib/*/site-packages")))} if "trainer" in program else {}
    bare = run(f"{TORCHRUN} {program}", "torch", env=env).succeeds()
    assert worlds(bare) == ONE + ONE, bare
    job = run(f"mpilaunch -n 2 python {program}", "torch", env=env).succeeds()
    assert worlds(job) == TWO and "mpilaunch:" not in job.err, job


@pytest.mark.exhaustive
def test_accelerate_joins_on_the_cpus_of_two_nodes(freezer):
    machines.bare_metal()
    cluster, line = Cluster(freezer).start_slurm(), f"mpilaunch -n auto python {ACCELERATE}"
    job = batch(cluster, "-N2", line, "torch")
    assert worlds(job) == TWO and "mpilaunch:" not in job.out, job
    apart = batch(cluster, "-N2", f"ACCELERATE_USE_CPU=false {line}", "torch")
    assert worlds(apart) == ONE + ONE and apart.out.count("[ranks-not-joined]") == 1, apart


def test_cpus_are_chosen_only_where_there_is_nothing_else():
    def chosen(words=f"-n 2 python {ACCELERATE}", **variables):
        return changes(words, stack="torch", env=variables).get("ACCELERATE_USE_CPU")

    machines.bare_metal()
    write("/dev/dri/renderD128", "")  # a laptop's graphics
    assert chosen() == "true"
    assert chosen(ACCELERATE_USE_CPU="false") is chosen(f"{TORCHRUN} {ACCELERATE}") is None
    for device in ("/dev/dxg", "/dev/davinci0"):
        path = write(device, "")
        assert chosen() is None
        path.unlink()
    machines.add_gpus("0")
    assert chosen() is None and chosen(CUDA_VISIBLE_DEVICES="") == "true"


def test_copies_that_have_finished_without_joining_are_told_of():
    machines.bare_metal()
    write("train.py", PLAIN)
    job = run(f"mpilaunch {TORCHRUN} train.py", "torch").succeeds()
    assert job.err.count("[ranks-not-joined]") == 1 and "2 copies of `python train.py`" in job.err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("start", "status"),
    [
        (f"mpilaunch {TORCHRUN}", 0),
        (f"mpilaunch --expect 2 {TORCHRUN}", 125),
        (f"ACCELERATE_USE_CPU=0 mpilaunch --strict -n 2 {STACKS}/torch/bin/python", 125),
    ],
)
def test_a_short_job_of_accelerate_that_has_not_joined(start, status):
    machines.bare_metal()
    job = shell(f"{start} {ACCELERATE}", "torch").wait()
    assert job.status == status and job.err.count("[ranks-not-joined]") == 1, job
    assert "fix: export ACCELERATE_USE_CPU=true" in job.err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("strict", "program"), [("", f"{JOBS}/with_accelerate.py"), ("", "one_is_late.py"), ("--strict", "plain.py")]
)
def test_copies_that_train_without_having_joined_are_told_of_at_once(strict, program):
    write("plain.py", PLAIN)
    late = "import os, time, accelerate\ntime.sleep(10 * int(os.environ['RANK']))\n"  # rank 0 is seen to wait for it
    write("one_is_late.py", late + (JOBS / "with_accelerate.py").read_text())
    write("train.sh", f"#!/bin/sh\n{TORCHRUN} {program} stop\n")  # no rank has the hook
    job = Job(f"mpilaunch {strict} --set watch.silence=4s ./train.sh", "torch")
    # Only a stack of the backward pass is a proof, and stacks are read ever less often.
    until(lambda: "[ranks-not-joined]" in job.err, job, 4 * PATIENCE)
    assert "trains already" in job.err, job
    if not strict:
        write("stop", "")
    assert job.wait().status == (125 if strict else 0) and job.err.count("[ranks-not-joined]") == 1, job


@pytest.mark.exhaustive
def test_ranks_that_join_late_and_for_a_moment_and_a_farm_are_left_alone():
    late = "import os, time, torch\nwhile not os.path.exists('go'):\n    time.sleep(0.1)\n"
    write("train.py", late + (JOBS / "gloo.py").read_text())
    job = Job(f"mpilaunch --strict --set watch.silence=4s {TORCHRUN} train.py", "torch")
    until(lambda: any("unwind.main" in word for child in children(job) for word in child), job)  # a stack is read
    write("go", "")
    assert worlds(job.succeeds()) == TWO and "mpilaunch:" not in job.err, job
    write("farm.py", "import os, torch\nprint('shard', os.environ['RANK'])\n")
    job = run(f"mpilaunch --strict {TORCHRUN} farm.py", "torch").succeeds()
    assert job.out.count("shard") == 2 and "mpilaunch:" not in job.err, job


@pytest.mark.exhaustive
def test_ranks_that_only_infer_need_not_join():
    write("common.py", "import torch\ndef set_up():\n    torch.distributed.init_process_group()\n")
    write("infer.py", "import common, torch\nprint(torch.nn.Linear(1, 1)(torch.ones(1)))\n")
    job = run(f"mpilaunch --strict {TORCHRUN} infer.py", "torch").succeeds()
    assert "mpilaunch:" not in job.err, job
    assert "[ranks-not-joined]" in run(f"mpilaunch --expect 2 {TORCHRUN} infer.py", "torch").err


@pytest.mark.exhaustive
def test_a_group_whose_threads_have_no_names_is_a_group():
    """So are all groups in PyTorch 2.3. Here a backend without threads stands in for them."""
    source = """import os, torch, torch.distributed as dist, torch.testing._internal.distributed.fake_pg
rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
dist.init_process_group("fake", store=dist.TCPStore(os.environ["MASTER_ADDR"], port), rank=rank, world_size=2)
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
for step in range(400):
    model(torch.ones(256, 256)).sum().backward()
"""
    write("train.py", source)
    job = run(f"mpilaunch --strict --set watch.silence=4s {TORCHRUN} train.py", "torch").succeeds()
    assert "mpilaunch:" not in job.err, job


@pytest.mark.exhaustive
def test_ranks_of_accelerate_that_have_left_their_group_may_train_on_alone():
    """As in the test above, the group has no threads to show."""
    source = """import os, time, accelerate, torch, torch.distributed as dist
import torch.testing._internal.distributed.fake_pg
rank, port = int(os.environ["RANK"]), int(os.environ["MASTER_PORT"])
model = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(8)))
store = dist.TCPStore(os.environ["MASTER_ADDR"], port)
dist.init_process_group("fake", store=store, rank=rank, world_size=2)
def train(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        model(torch.ones(256, 256)).sum().backward()
if not dist.is_initialized():
    accelerate.Accelerator()
train(6)
dist.destroy_process_group()
del store
train(20)
"""
    write("train.py", source)
    write("train.sh", f"#!/bin/sh\n{TORCHRUN} train.py\n")  # no rank has the hook
    job = run("mpilaunch --strict --set watch.silence=4s ./train.sh", "torch").succeeds()
    assert "mpilaunch:" not in job.err, job


@pytest.mark.exhaustive
def test_accelerate_that_uses_its_group_is_left_alone():
    machines.bare_metal()
    job = Job(f"mpilaunch --strict --set watch.silence=4s -n 2 python {ACCELERATE} stop", "torch")
    until(lambda: "trained" in job.out, job)
    write("stop", "")
    assert worlds(job.succeeds()) == TWO and "mpilaunch:" not in job.err, job


def test_an_idle_node_is_told_of_with_a_line_that_uses_it(freezer):
    cluster = Cluster(freezer).start_slurm()
    assert worlds(batch(cluster, "-N2", HELLO, "mpich")) == ONE
    job = batch(cluster, "-N2", f"mpilaunch {HELLO}", "mpich")
    assert job.out.count("[allocation-unused]") == 1 and "runs on n1 alone, and not on n2" in job.out, job
    mended = batch(cluster, "-N2", fix_of(job.out), "mpich")
    assert worlds(mended) == TWO and "mpilaunch:" not in mended.out, mended
    # The same command is a serial phase here.
    phases = batch(cluster, "-N2", f"mpilaunch {HELLO}\n{fix_of(job.out)}", "mpich")
    assert worlds(phases) == sorted(ONE + TWO) and "mpilaunch:" not in phases.out, phases


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "script", "said"),
    [
        ("-N1 -n3", f"mpilaunch {HELLO}", "has 3 tasks"),
        ("-N2", f"exec mpilaunch {HELLO}", "has 2 nodes"),
        ("-N1 -n1 -c3", f"mpilaunch {HELLO}", ""),
        ("-N2", "mpilaunch python -c 'print(1)'", ""),
        ("-N2", f"mpilaunch {HELLO}\nsrun --mpi=pmi2 {HELLO}", ""),
        ("-N2", f"mpilaunch bash -c '{HELLO}; srun --mpi=pmi2 {HELLO}'", ""),
        ("-N1 -n2", f"for seed in 1 2; do mpilaunch {HELLO} & done; wait", ""),
        ("-N1 -n2", f"for seed in 1 2; do mpilaunch {HELLO} & pids+=($!); done; wait", ""),
        ("-N1 -n2", f"mpilaunch {HELLO} --help", ""),
        ("-N1 -n2", f"seq 2 | xargs -P2 -n1 mpilaunch {HELLO}", ""),
        ("-N2", f"printf 'cd /\\nmpilaunch {HELLO}\\nsrun true\\n' > inner.sh; exec sh inner.sh", ""),
        ("-N2", f"srun -N1 -n1 mpilaunch {HELLO}", ""),
    ],
)
def test_what_counts_as_an_unused_allocation(freezer, options, script, said):
    job = batch(Cluster(freezer).start_slurm(), options, script, "mpich")
    assert worlds(job) or job.out == "1\n", job
    assert said in job.out and job.out.count("mpilaunch: warning") == bool(said), job


@pytest.mark.exhaustive
@pytest.mark.parametrize("stack", ["ompi4", "ompi5", "mpich"])
def test_a_script_that_runs_one_rank_is_told_while_it_runs(freezer, stack):
    write("solve.sh", f"#!/bin/sh\npython {JOBS}/hold.py go\n")
    job = Cluster(freezer).start_slurm().on("n1", "salloc -Q -N2 mpilaunch ./solve.sh", "alice", stack)
    until(lambda: "fix:" in job.err, job)
    write("go", "on")
    assert fix_of(job.succeeds().err) == f"mpilaunch -n auto --as mpi python {JOBS}/hold.py go", job
    assert job.err.count("[allocation-unused]") == 1, job


@pytest.mark.exhaustive
@pytest.mark.parametrize("program", [f"python {ACCELERATE}", f"{TORCHRUN} $JOBS/gloo.py"])
def test_a_training_on_one_of_two_nodes(freezer, program):
    machines.bare_metal()
    cluster = Cluster(freezer).start_slurm()
    job = batch(cluster, "-N2", f"mpilaunch {program}", "torch")
    assert job.out.count("[allocation-unused]") == 1, job
    assert worlds(batch(cluster, "-N2", fix_of(job.out), "torch")) == TWO


@pytest.mark.exhaustive
def test_one_rank_on_two_gpus(freezer):
    machines.bare_metal()
    write("/dev/nvidia0", "")  # a node's own /proc has none of the driver's files
    write("bin/nvidia-smi", "#!/bin/sh\nprintf 'GPU %s: Invented (UUID: GPU-%s)\\n' 0 0 1 1\n")
    alone = "dist.init_process_group('gloo', 'tcp://127.0.0.1:29555', rank=0, world_size=1)"
    write("train.py", f"import torch.distributed as dist\n{alone}\n")
    job = batch(
        Cluster(freezer).start_slurm(),
        "-n1 -c2",
        "PATH=$PWD/bin:$PATH CUDA_VISIBLE_DEVICES=0,1 mpilaunch python train.py",
        "torch",
    )
    assert "has 2 GPUs on n1" in job.out and fix_of(job.out) == "mpilaunch -n 2 python train.py", job


@pytest.mark.exhaustive
def test_lightning_in_a_job_of_one_task(freezer):
    cluster, program = Cluster(freezer).start_slurm(), "python $JOBS/with_lightning.py 1 2"
    assert worlds(batch(cluster, "-n1", program, "torch")) == ONE
    job = batch(cluster, "-n1", f"mpilaunch {program}", "torch")
    assert job.out.count("[slurm-task-count]") == 1 and "rank 0 of 1, since job 2 has one task" in job.out, job
    for options, script in (("--ntasks-per-node=2", fix_of(job.out)), ("-n1 -c2 -J bash", f"mpilaunch {program}")):
        mended = batch(cluster, options, script, "torch")
        assert worlds(mended) == TWO and "mpilaunch:" not in mended.out, mended


@pytest.mark.exhaustive
def test_a_program_that_starts_its_own_ranks_fills_a_node_but_no_more(freezer):
    source = """import torch, torch.distributed as dist
def work(rank):
    dist.init_process_group("gloo", "tcp://127.0.0.1:29557", rank=rank, world_size=2)
    dist.barrier()
    print("joined", flush=True)
    dist.destroy_process_group()
if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
"""
    write("train.py", source)
    cluster = Cluster(freezer).start_slurm()
    job = batch(cluster, "-N1 -n2", "mpilaunch python train.py", "torch")
    assert job.out.count("joined") == 2 and "mpilaunch:" not in job.out, job
    assert "fix: ask for one node" in batch(cluster, "-N2", "mpilaunch python train.py", "torch").out


@pytest.mark.exhaustive
def test_lightning_that_waits_for_tasks_which_nobody_starts(freezer):
    cluster = Cluster(freezer).start_slurm()
    shell("chmod a+rwx .").succeeds()
    line = "sbatch -Q --ntasks-per-node=2 -o out --wrap 'mpilaunch python $JOBS/with_lightning.py 1 2'"
    cluster.on("n1", line, "alice", "torch").succeeds()
    printed = until(lambda: Path("out").exists() and "fix:" in (text := Path("out").read_text()) and text)
    until(lambda: "MEMBER: 1/2" in Path("out").read_text())
    assert "Lightning waits for the 2 tasks of job 1" in printed and printed.count("mpilaunch: warning") == 1, printed
    assert fix_of(printed) == f"mpilaunch -n auto python {JOBS}/with_lightning.py 1 2"


POOL = """#!/usr/bin/env python
from mpi4py import MPI
from mpi4py.futures import MPIPoolExecutor

def where():
    return MPI.COMM_WORLD.Get_rank(), MPI.COMM_WORLD.Get_size()

if __name__ == "__main__":
    with MPIPoolExecutor(1) as pool:
        print("worker", *pool.submit(where).result())
"""


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", ["mpich", "ompi4", "ompi5"])
@pytest.mark.parametrize("words", ["python -u pool.py", "./pool.py", "nice python -m pool"])
def test_a_pool_has_one_master(stack, words):
    write("pool.py", POOL)
    if stack == "mpich":
        assert run(f"mpiexec -n 2 {words}", stack).succeeds().out.count("worker") == 2
    assert run(f"mpilaunch -n 2 {words}", stack).quietly_succeeds().out == "worker 1 2\n"
    assert "mpi4py.futures" not in plan(f"-n 1 {words}", stack=stack)["launch"]["line"]


def test_the_gpus_of_wsl_are_counted_or_asked_for():
    """WSL is imitated: it has /dev/dxg, no files of NVIDIA's driver, and an nvidia-smi."""
    machines.bare_metal()
    write("/dev/dxg", "")
    words = "--profile gpu-node -n auto --as mpi true"
    job = run(f"mpilaunch {words}")
    assert job.status == 125 and "nothing tells how many" in job.err and "-n 1" in job.err, job
    run("mpilaunch --profile gpu-node -n 1 --as mpi true").quietly_succeeds()
    assert plan(words, env={"CUDA_VISIBLE_DEVICES": ""})["launch"]["ranks"] > 1
    write("/mnt/wsl/nvidia-smi", "#!/bin/sh\necho 'GPU 0: NVIDIA GeForce RTX 4070 (UUID: GPU-5e1f)'\n")
    assert shell(f"PATH=$PATH:/mnt/wsl mpilaunch --dry-run --json {words}").succeeds().json["launch"]["ranks"] == 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", ["mpich", "ompi5"])
def test_each_rank_of_jax_is_given_its_own_gpu(stack):
    machines.bare_metal()
    write("show.sh", '#!/bin/sh\necho "$RANK:$JAX_LOCAL_DEVICE_IDS"\n')

    def shown(ranks, options=""):
        line = f"mpilaunch --set frameworks.env=torch,jax {options} mpiexec -n {ranks} ./show.sh"
        return sorted(run(line, stack).succeeds().out.split())

    assert shown(2) == ["0:", "1:"]
    machines.add_gpus("0", "1")
    assert shown(2) == ["0:0", "1:1"] and shown(1) == ["0:"]
    assert shown(2, "--set gpus.one_per_rank=true --set frameworks.env=jax") == [":0", ":0"]


@pytest.mark.exhaustive
def test_jax_takes_that_gpu():
    """The GPUs are invented files, so this shows which ones JAX would open."""
    machines.bare_metal()
    machines.add_gpus("0", "1")
    source = """import os, jax
rank = int(os.environ["PMI_RANK"])
jax.distributed.initialize("127.0.0.1:29556", 2, rank)
os.write(1, f"{rank}:{jax.config.values['jax_cuda_visible_devices']}\\n".encode())
"""
    write("job.py", source)
    line = f"mpiexec -n 2 {STACKS}/torch/bin/python job.py"
    assert sorted(run(line, "mpich").succeeds().out.split()) == ["0:all", "1:all"]
    assert sorted(run(f"mpilaunch --set frameworks.env=jax {line}", "mpich").succeeds().out.split()) == ["0:0", "1:1"]
