"""The first failure as a user meets it: with the default profile, in reports, and beyond two Python ranks."""

import json
import re
from pathlib import Path

import pytest

from cluster import Cluster
from harness import Job, alive, run, shell, until, write
from sandbox import forget_exit_statuses
from system.test_terminal import Terminal

pytestmark = pytest.mark.slow
WRAP = "mpilaunch --report report.json"
FOUR = "mpirun --oversubscribe -n 4"
TORCHRUN = "torchrun --standalone --nproc-per-node"
START = """\
import os, sys, time
from mpi4py import MPI
world = MPI.COMM_WORLD
world.Barrier()
time.sleep(1)
"""
CRASH = """
#include <mpi.h>
#include <unistd.h>
int main(void) {
    int rank;
    MPI_Init(0, 0);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    sleep(2);
    if (rank == 2) *(volatile int *)0 = 1;
    MPI_Barrier(MPI_COMM_WORLD);
}
"""
LOADER = """\
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
def crash(batch):
    os.kill(os.getpid(), 9)
if dist.get_rank() == 1:
    list(torch.utils.data.DataLoader([1], num_workers=1, collate_fn=crash))
dist.barrier()
"""


def said(job):
    return re.findall(r"mpilaunch: \w+: (.*) \[rank-failed\]", job.err)


def report():
    return json.loads(Path("report.json").read_text())


def blames(job, rank, cause):
    assert len(said(job)) == 1 and re.match(f"rank {rank} on \\w+ \\w+ first: .*{cause}", said(job)[0]), job
    assert report()["first_failure"]["rank"] == rank


@pytest.mark.parametrize("launch", ["mpilaunch srun --mpi=pmi2 -N2", "srun --mpi=pmi2 -N2 mpilaunch"])
def test_by_default_a_killed_rank_is_named_and_the_job_left_alone(freezer, launch):
    cluster = Cluster(freezer).start_slurm()
    job = cluster.on("n1", f"{launch} python $JOBS/faults.py SIGKILL", "alice", "mpich")
    until(lambda: said(job), job)
    waiting = [each for each in cluster.processes("n1") if each.info["cmdline"][:1] == ["python"]]
    assert job.status is None and len(waiting) == 1 and alive(waiting[0].pid), job
    run("scancel 1").succeeds()
    assert len(said(job.wait())) == 1 and "rank 1 on n2 died first: SIGKILL" in said(job)[0], job


def test_a_report_from_inside_has_the_failed_ranks_status(freezer):
    write("job.py", START + "sys.exit(3 * world.rank)")
    job = Cluster(freezer).start_slurm().on("n1", f"srun --mpi=pmi2 -N2 {WRAP} python job.py", "alice", "mpich").wait()
    first = report()["first_failure"]
    assert (job.status, report()["status"]) == (3, 3), job
    assert (first["rank"], first["host"], first["status"], first["where"]) == (1, "n2", 3, None)


def test_a_killed_loader_worker_is_put_down_to_its_rank_and_not_to_those_that_lost_it():
    write("job.py", LOADER)
    blames(run(f"{WRAP} {TORCHRUN} 2 job.py", "torch"), 1, "RuntimeError: DataLoader worker")


def test_the_oom_killer_is_named(memory_cgroup):
    write("job.py", START + "if world.rank: b'x' * 2**30\nworld.Barrier()")
    job = shell(f"echo $$ >{memory_cgroup}/cgroup.procs; {WRAP} mpirun -n 2 python job.py").wait()
    blames(job, 1, "for want of memory")


@pytest.mark.parametrize(("stack", "launcher"), [("ompi4", FOUR), ("mpich", "mpiexec -n 4")])
def test_one_of_four_ranks_is_blamed(stack, launcher):
    blames(run(f"{WRAP} {launcher} python $JOBS/faults.py SIGKILL", stack), 3, "SIGKILL")


def test_a_c_rank_that_crashes():
    write("crash.c", CRASH)
    run("mpicc.openmpi crash.c -o crash").succeeds()
    blames(run(f"{WRAP} {FOUR} ./crash"), 2, "SIGSEGV")


@pytest.mark.exhaustive
@pytest.mark.parametrize("stack", ["ompi4", "ompi5"])
def test_before_linux_6_15_a_rank_is_named_only_if_it_ended_before_the_others_had_finished(stack):
    forget_exit_statuses()
    blames(run(f"{WRAP} {FOUR} python $JOBS/faults.py SIGKILL", stack), 3, "SIGKILL")
    write("job.py", START + "rank = world.rank\nMPI.Finalize()\nif rank: time.sleep(1); sys.exit(3)")
    job = run(f"{WRAP} mpirun -n 2 python job.py", stack)
    assert job.status == 3 and (report()["first_failure"] or {"rank": 1})["rank"] == 1, job


def test_a_rank_with_its_own_exception_hook_is_named_and_its_launch_ended():
    write("job.py", START + "if world.rank: sys.excepthook = print; 1 / 0\nworld.Barrier()")
    job = run(f"{WRAP} --set watch.rank_failure=end mpirun -n 2 python job.py")
    blames(job, 1, "ZeroDivisionError.* at job.py:6")
    assert job.status == 1, job


def test_a_failure_that_a_rank_has_survived_is_not_the_first():
    """Rank 0's wrapper and rank 0 itself each run a helper that fails."""
    helper = "import threading; threading.Timer(1, int).start(); import missing"
    write("rank.sh", '#!/bin/bash\n[ $PMI_RANK = 0 ] && timeout 0.5 sleep 5\n"$@"\nexit $?\n')
    write("job.py", START + f"world.rank or os.system('python -c \"{helper}\"')\nworld.Barrier()\n")
    with open("job.py", "a") as file:
        file.write("if world.rank: os.abort()\nworld.Barrier()")
    # Hydra leaves the others waiting if it happens to reap a script before it sees its connection close.
    blames(run(f"{WRAP} --set watch.rank_failure=end mpiexec -n 2 ./rank.sh python job.py", "mpich"), 1, "SIGABRT")


def test_no_rank_is_blamed_for_the_kill_that_follows_mpi_abort():
    write("job.py", START + "if world.rank == 2: world.Abort(7)\nworld.Barrier()")
    job = run(f"{WRAP} mpiexec -n 3 python job.py", "mpich")
    assert job.status == 7 and "SIGKILL" not in "".join(said(job)), job


@pytest.mark.parametrize(
    "launch",
    [
        "{} srun --mpi=pmi2 -N2",
        pytest.param("{} mpiexec -hosts n1,n2 -n 2", marks=pytest.mark.exhaustive),
        pytest.param("srun --mpi=pmi2 -N2 {}", marks=pytest.mark.exhaustive),
    ],
)
def test_the_others_may_wait_for_a_rank_that_has_exited_with_status_0(freezer, launch):
    """As after Fortran's STOP."""
    write("job.py", START + "if world.rank: os._exit(0)\nworld.Barrier()")
    cluster = Cluster(freezer)
    cluster.start_slurm() if "srun" in launch else cluster.start_sshd()
    line = launch.format("mpilaunch --set watch.silence=1s --set watch.deadlock=end")
    job = cluster.on("n1", f"{line} python job.py", "alice", "mpich").wait()
    assert job.status and "rank 0 is in Barrier (job.py:7); rank 1 has exited with status 0 [deadlock]" in job.err, job


def test_it_needs_no_log_file():
    line = "mpilaunch mpiexec -n 2 python $JOBS/faults.py SIGSEGV"
    expected = "rank 1 on head died first: "
    assert expected in shell(f"{line} 2>&1 | cat", "mpich").wait().out
    Terminal("mpich").type(f"{line}\n").expect(expected)


def test_it_can_be_turned_off():
    job = run("mpilaunch --set watch.rank_failure=off mpiexec -n 2 python $JOBS/faults.py SIGSEGV", "mpich")
    assert job.status and "rank-failed" not in job.err, job


def test_a_job_that_succeeds_has_no_first_failure():
    Job(f"{WRAP} mpirun -n 2 python $JOBS/faults.py none").quietly_succeeds()
    assert report()["first_failure"] is None


@pytest.mark.parametrize(
    ("fault", "told"),
    [
        ("raise", "rank 1 on n2 left early"),
        pytest.param("SIGSEGV", "; rank 1 is gone [deadlock]", marks=pytest.mark.exhaustive),
    ],
)
def test_a_rank_on_another_node_may_fail_behind_a_script(freezer, fault, told):
    write("run.sh", f"#!/bin/sh\nsrun --mpi=pmi2 -N2 python $JOBS/faults.py {fault}\nexit $?\n")
    line = "salloc -N2 mpilaunch --set watch.silence=1s --set watch.deadlock=end --set watch.rank_failure=end ./run.sh"
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").wait()
    assert job.status and told in job.err, job


@pytest.mark.exhaustive
def test_a_rank_is_not_blamed_for_losing_one_that_nobody_followed(freezer):
    write("crash.c", CRASH.replace("== 2", "== 1"))
    run("mpicc crash.c -o crash", "ompi5").succeeds()
    write("run.sh", "#!/bin/sh\nmpirun -H n1,n2 ./crash\nexit $?\n")
    job = Cluster(freezer).start_sshd().on("n1", f"{WRAP} ./run.sh", "alice", "ompi5").wait()
    assert job.status and "rank 0" not in "".join(said(job)), job


@pytest.mark.exhaustive
def test_a_deadlock_is_not_put_down_to_an_earlier_launch():
    launch = "mpirun -n 2 python $JOBS/faults.py"
    write("run.sh", f"#!/bin/sh\n{launch} SIGKILL || {launch} deadlock\n")
    job = run(f"{WRAP} --set watch.silence=1s --set watch.deadlock=end ./run.sh")
    assert (job.status, report()["first_failure"]) == (124, None), job


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("launch", "fault"),
    [("{} mpiexec -n 2", "raise"), ("srun --mpi=pmi2 -N2 {}", "SIGKILL"), ("{} srun --mpi=pmi2 -N2", "SIGKILL")],
)
def test_a_skipped_rule_does_not_end_the_job(freezer, launch, fault):
    wrapper = "mpilaunch --set watch.rank_failure=end --set watch.silence=1s --skip rank-failed --timeout 12s"
    cluster = Cluster(freezer).start_slurm()
    job = cluster.on("n1", f"{launch.format(wrapper)} python $JOBS/faults.py {fault}", "alice", "mpich").wait()
    assert "[time-limit]" in job.err and not said(job), job


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("options", "fault"), [("--skip deadlock", "deadlock"), ("--skip rank-failed", "raise"), ("", "raise")]
)
def test_a_stall_timeout_ends_a_job_with_an_error_whatever_is_skipped_or_was_said(options, fault):
    wrapper = f"mpilaunch --set watch.silence=1s --stall-timeout 4s --timeout 40s {options}"
    job = run(f"{wrapper} mpiexec -n 2 python /mnt/jobs/faults.py {fault}", "mpich")
    assert job.status == 124 and "mpilaunch: error: " in job.err and "[time-limit]" not in job.err, job


def test_a_rank_whose_wrapper_takes_long_to_start_it_is_seen():
    """As on a cold file system. The wrapper has mpilaunch's name, and so is no rank until it execs."""
    write("slow/mpilaunch", '#!/bin/bash\n[ $PMI_RANK = 1 ] || read -t 4 <> <(:)\nexec "$@"\n')
    launch = "mpiexec -n 2 slow/mpilaunch python /mnt/jobs/faults.py raise"
    job = run(f"{WRAP} --set watch.rank_failure=end --timeout 40s {launch}", "mpich")
    assert job.status == 1 and "rank 0 is in Barrier" in said(job)[0], job


def test_a_script_that_becomes_a_launcher_late_is_watched():
    write("late.sh", "#!/bin/bash\nread -t 3 <> <(:)\nexec mpiexec -n 2 python /mnt/jobs/faults.py raise\n")
    job = run(f"{WRAP} --set watch.rank_failure=end --timeout 40s ./late.sh", "mpich")
    assert job.status == 1 and "rank 0 is in Barrier" in said(job)[0], job


@pytest.mark.sample(1)
@pytest.mark.parametrize("options", ["--skip rank-failed", "--set watch.rank_failure=off"])
def test_without_the_rule_for_failed_ranks_those_who_wait_for_one_are_a_deadlock(options):
    job = Job(f"mpilaunch --set watch.silence=1s {options} mpiexec -n 2 python /mnt/jobs/faults.py raise", "mpich")
    until(lambda: "[deadlock]" in job.err, job)
    assert not said(job), job


FAULTY_SAMPLE = """\
import torch, torch.distributed as dist
class Samples(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, index): raise ValueError("corrupt sample")
dist.init_process_group("gloo")
if dist.get_rank() == 1:
    list(torch.utils.data.DataLoader(Samples(), num_workers=1))
dist.barrier()
"""


@pytest.mark.slow
def test_an_exception_in_a_loader_worker_is_told_with_its_own_message_and_line():
    write("job.py", FAULTY_SAMPLE)
    job = run("mpilaunch torchrun --standalone --nproc-per-node 2 job.py", "torch")
    assert "rank 1 on head died first: ValueError: corrupt sample at job.py:4" in job.err, job
