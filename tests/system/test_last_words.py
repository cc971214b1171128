"""What a failed job leaves behind for its user: the status, the report, the last line, and nothing else."""

import json
import re
import signal
from pathlib import Path

import pytest

from batch import ended, output, prints, submit
from cluster import Cluster
from harness import Job, becomes_clean, run, until, write
from sandbox import STACKS, forget_exit_statuses

pytestmark = pytest.mark.slow
FAULTS = "python $JOBS/faults.py"
EAGER = "--set watch.silence=1s --set watch.deadlock=end"


@pytest.mark.parametrize("allocation", ["", "salloc -Q -N2"])
def test_the_report_names_a_rank_that_was_killed_on_another_node(freezer, allocation):
    line = f"{allocation} mpilaunch -p gpu-node --report r.json srun -N2 --mpi=pmix {FAULTS} SIGKILL"
    job = Cluster(freezer).start_slurm().on("n1", line, "alice").wait()
    first = json.loads(Path("r.json").read_text())["first_failure"]
    assert first and (first["rank"], first["host"], first["signal"]) == (1, "n2", signal.SIGKILL), job
    # Outside an allocation, the nodes can no longer be asked once srun has ended.
    assert not allocation or job.err.endswith("mpilaunch: the job failed: rank 1 on n2 died first: SIGKILL\n"), job


@pytest.mark.sample(1)
@pytest.mark.parametrize(("stack", "plugin"), [("ompi4", "pmix"), ("mpich", "pmi2")])
def test_nothing_stays_when_slurm_kills_the_agents_with_an_aborted_step(freezer, stack, plugin):
    cluster = Cluster(freezer).start_slurm()
    write("go", "abort")
    line = f"salloc -Q -N2 -n4 mpilaunch srun --mpi={plugin} python $JOBS/hold.py go"
    job = cluster.on("n1", line, "alice", stack).wait()
    assert job.status and "ready" in job.out, job
    until(lambda: not cluster.processes("n1") + cluster.processes("n2"))
    assert [path for path in cluster.leftovers() if "mpilaunch" in path] == [], job


def test_hydra_exits_with_the_status_of_a_launch_that_was_ended_from_inside():
    job = Job(f"mpiexec -n 2 mpilaunch {EAGER} {FAULTS} deadlock", "mpich", "alice").wait()
    assert (job.status, job.err.count("[deadlock]")) == (124, 1), job
    becomes_clean()


def test_the_last_line_is_ours_when_torchrun_was_ended():
    job = Job(
        f"mpilaunch {EAGER} torchrun --standalone --nproc-per-node 2 $JOBS/faults.py deadlock torch", "torch"
    ).wait()
    *earlier, last = job.err.splitlines()
    assert job.status == 124 and last.startswith("mpilaunch: the job failed: every rank waits"), job
    assert not earlier[-1].startswith("mpilaunch:"), "torchrun has nothing to say any more"


@pytest.mark.parametrize("step", ["watch.tracker:Tracker", "processes.ranks:member"], ids=["start", "later"])
def test_an_agent_says_so_when_its_watch_fails(step):
    faulty = f"{STACKS}/product/bin/python $JOBS/faulty.py {step} raise"
    job = Job(f"mpiexec -n 2 {faulty} python $JOBS/hold.py go", "mpich")
    until(lambda: "[own-trouble]" in job.err, job)
    write("go", "exit")
    assert job.succeeds().err.count("[own-trouble]") == 1 and "watch" in job.err, job
    run("mpilaunch true").quietly_succeeds()
    becomes_clean()


@pytest.mark.sample(1)
@pytest.mark.parametrize("others", ["sys.exit(99)", "signal.signal(10, signal.SIG_DFL); os.kill(os.getpid(), 10)"])
def test_rank_0_saves_after_a_notice_although_the_others_leave_with_an_error(freezer, others):
    program = f"""import os, signal, sys, time
def save(*_):
    if os.environ["SLURM_PROCID"] != "0":
        {others}
    time.sleep(3); open(sys.argv[1], "w"); sys.exit(99)
signal.signal(signal.SIGUSR1, save); print("ready", flush=True); time.sleep(99)"""
    write("train.py", program)
    cluster = Cluster(freezer).start_slurm()
    for name, start in (("bare", "srun"), ("wrapped", "mpilaunch -n auto --per-node 1 --as torch")):
        number = submit(f"exec {start} python train.py {name}", "ompi4", "-N2 --ntasks-per-node 1")
        prints(number, "ready", 2)
        run(f"scancel --signal=USR1 --batch {number}").succeeds()
        assert ended(number) == "FAILED" and Path(name).exists(), output(number)
    cluster.becomes_clean()


def test_the_last_line_names_the_rank_that_died_first():
    job = Job(f"mpilaunch mpiexec -n 2 {FAULTS} SIGSEGV", "mpich").wait()
    assert "mpilaunch: warning: rank 1 on head died first: SIGSEGV" in job.err.splitlines()[-1], job


def test_a_rank_that_hydra_has_killed_is_not_blamed_for_one_whose_status_is_lost():
    forget_exit_statuses()
    job = Job(f"mpiexec -n 3 mpilaunch {FAULTS} SIGSEGV", "mpich").says("ready", 3).wait()
    assert job.status and set(re.findall(r"rank (\d) on head died first", job.err)) <= {"2"}, job
