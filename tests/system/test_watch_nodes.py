"""Finding all nodes of a job and no others. What has not been found must not count as idle."""

import re
from pathlib import Path

import pytest

from cluster import Cluster
from harness import until, write
from sandbox import STACKS

pytestmark = pytest.mark.slow
WRAP = "mpilaunch --set watch.silence=1s"
STALL = "mpilaunch --stall-timeout 2s"
HIDDEN = "PartitionName=hidden Nodes=ALL State=UP Hidden=YES"
# It runs for 10 s, and computes only on n2.
WORK = f"{STACKS}/mpich/bin/python $JOBS/busy_on.py n2"


def replace_command(name, body):
    """Return the setting of PATH with which it is found."""
    write(f"bin/{name}", f"#!/bin/sh\n{body}\n")
    return "env PATH=$PWD/bin:$PATH"


def test_no_step_is_made_in_other_jobs_from_the_same_shell(freezer):
    write(
        "shell.sh",
        """sbatch -N2 --wrap 'touch batch; exec sleep 600'
        srun -N2 sh -c 'touch srun; exec sleep 600' &>/dev/null &
        until [ -e batch -a -e srun ]; do sleep 0.1; done
        mpilaunch --set watch.silence=1s --set watch.deadlock=end sh -c '
            srun --mpi=pmi2 -N2 python $JOBS/faults.py deadlock'
        for job in 1 2; do
            srun --jobid=$job --overlap -N1 -n1 sh -c 'echo next step: $SLURM_JOB_ID.$SLURM_STEP_ID'
        done
        kill -9 $!""",
    )
    job = Cluster(freezer).start_slurm().on("n1", "bash shell.sh", "alice", "mpich").wait()
    assert "rank 1 is in Recv" in job.err, job
    assert re.findall("next step: (.*)", job.out) == ["1.0", "2.1"], job


@pytest.mark.exhaustive
def test_the_nodes_of_a_job_that_srun_is_told_to_use_are_found(freezer):
    cluster = Cluster(freezer).start_slurm()
    cluster.on("n2", "sbatch -N2 --wrap 'touch began; exec sleep 600'", "alice").succeeds()
    until(Path("began").exists)
    line = "mpilaunch --timeout 10s srun --jobid=1 --overlap --mpi=pmi2 -N2 python $JOBS/faults.py deadlock"
    job = cluster.on("n1", line, "alice", "mpich").wait()
    assert "rank 0 on n1\n" in job.err and "rank 1 on n2\n" in job.err, job


PARTS = "salloc -N1 -w n1 : -N1 -w n2"
HETEROGENEOUS = {
    "outside-an-allocation": "{wrap} srun --mpi=pmi2 -N1 -w n1 {program} : -N1 -w n2 {program}",
    "inside": PARTS + " {wrap} srun --mpi=pmi2 {program} : {program}",
    "behind-a-script": PARTS + " {wrap} sh -c 'srun --mpi=pmi2 {program} : {program}; exit'",
}


@pytest.mark.sample(1)
@pytest.mark.parametrize("line", HETEROGENEOUS.values(), ids=HETEROGENEOUS)
def test_a_deadlock_across_the_parts_of_a_heterogeneous_job_is_found(freezer, line):
    line = line.format(wrap=f"{WRAP} --set watch.deadlock=end", program="python $JOBS/faults.py deadlock")
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").wait()
    assert "[deadlock]" in job.err and "rank 1 on n2\n" in job.err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize("line", HETEROGENEOUS.values(), ids=HETEROGENEOUS)
def test_work_in_another_part_of_a_heterogeneous_job_counts(freezer, line):
    line = line.format(wrap="mpilaunch --stall-timeout 2s", program="python $JOBS/busy_child.py")
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").succeeds()
    assert "mpilaunch:" not in job.err, job


@pytest.mark.exhaustive
def test_all_nodes_of_a_heterogeneous_job_are_those_of_every_part(freezer):
    job = Cluster(freezer).start_slurm().on("n1", f"{PARTS} mpilaunch ps --nodes all", "alice").succeeds()
    assert job.out == "n[1-2]: no MPI jobs\n", job


@pytest.mark.exhaustive
def test_a_job_does_not_have_the_parts_of_the_one_that_has_submitted_it(freezer):
    line = f"{PARTS} sbatch -Q --wait -N1 -w n2 -o nodes --wrap 'mpilaunch ps --nodes all'"
    Cluster(freezer).start_slurm().on("n1", line, "alice").succeeds()
    assert Path("nodes").read_text() == "n2: no MPI jobs\n"


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    "line",
    [
        f"{PARTS} -p hidden {STALL} srun {WORK} : {WORK}",
        f"{PARTS} -p hidden {{broken}} {STALL} sh -c 'srun {WORK} : {WORK}; exit'",
        f"{STALL} sh -c 'srun -N1 -w n1 {WORK} : -N1 -w n2 -p hidden {WORK}; exit'",
        f"SQUEUE_PARTITION=main {STALL} sh -c 'srun -N1 -w n1 {WORK} : -N1 -w n2 -p hidden {WORK}; exit'",
        f"{{broken}} {STALL} sh -c 'srun -N2 {WORK}; exit'",
    ],
    ids=["hidden-part", "no-squeue", "hidden-part-of-srun", "filtered-part-of-srun", "no-squeue-for-srun"],
)
def test_a_node_that_squeue_would_leave_out_is_not_idle(freezer, line):
    cluster = Cluster(freezer).start_slurm(HIDDEN)
    job = cluster.on("n1", line.format(broken=replace_command("squeue", "exit 1")), "alice", "mpich").succeeds()
    assert "mpilaunch:" not in job.err, job


SLOTS = "salloc -N2 --ntasks-per-node=2"
SIDE_BY_SIDE = {
    "srun": (SLOTS, "srun -N1 -n2 -w {host}", "mpich"),
    "srun-alone": ("", "srun -N1 -n2 -w {host}", "mpich"),
    "hydra-in-slurm": (SLOTS, "mpiexec -n 2 -hosts {host}", "mpich"),
    "hydra": ("", "mpiexec -n 2 -hosts {host}", "mpich"),
}
# These do not pass on the variable by which a rank on another node is known as the job's.
UNMARKED = {
    "open-mpi": ("", "mpirun -n 2 -H {host}:2", "ompi4"),
    "no-export": (SLOTS, "srun $([ {host} = n1 ] || echo --export=NONE) -N1 -n2 -w {host}", "mpich"),
}


def side_by_side(freezer, way, work):
    allocation, launcher, stack = (SIDE_BY_SIDE | UNMARKED)[way]
    script = "".join(f"{launcher.format(host=host)} {work} & " for host in ("n1", "n2")) + "wait"
    cluster = Cluster(freezer).start_slurm().start_sshd()
    return cluster.on("n1", f"{allocation} {STALL} sh -c '{script}'", "alice", stack).wait()


@pytest.mark.sample(1)
@pytest.mark.parametrize("way", [*SIDE_BY_SIDE, *UNMARKED])
def test_an_idle_launch_here_is_no_stall_while_another_works_elsewhere(freezer, way):
    job = side_by_side(freezer, way, WORK)
    assert job.out.count("done") == 4 and "[stalled]" not in job.err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", SIDE_BY_SIDE)
def test_two_idle_launches_on_two_nodes_are_a_stall(freezer, way):
    job = side_by_side(freezer, way, "sleep 600")
    assert job.status == 124 and "[stalled]" in job.err and "on n2" in job.err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", UNMARKED)
def test_an_idle_launch_without_the_jobs_variables_does_not_keep_it_alive(freezer, way):
    job = side_by_side(freezer, way, "/bin/sleep 600")
    assert job.status == 124 and "[stalled]" in job.err, job


@pytest.mark.exhaustive
def test_output_is_work_in_a_launch_without_the_jobs_variables(freezer):
    script = f"srun -N1 -n2 -w n1 sleep 10 & srun --export=NONE -N1 -n2 -w n2 {WORK} slowly; wait"
    job = Cluster(freezer).start_slurm().on("n1", f"{SLOTS} {STALL} sh -c '{script}'", "alice").succeeds()
    assert job.out.count("done") == 2, job


DEADLOCK = "srun --mpi=pmi2 -N1 -n2 -w n1 python $JOBS/faults.py deadlock"


@pytest.mark.exhaustive
def test_a_deadlock_beside_a_launch_without_the_jobs_variables_is_ended_after_that_launch(freezer):
    script = f"srun --export=NONE -N1 -n2 -w n2 {WORK} & {DEADLOCK}; wait"
    line = f"{SLOTS} {WRAP} --set watch.deadlock=end sh -c '{script}'"
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").wait()
    assert job.status == 0 and "[deadlock]" in job.err and job.out.count("done") == 2, job


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("allocation", "script"),
    [
        (SLOTS, f"{DEADLOCK} & first=$!; {DEADLOCK} & wait $! && exit; wait $first"),
        ("", f"srun --begin=now+1hour true & {DEADLOCK}"),
        (
            "salloc -N2",
            "srun -N1 -n1 -w n1 mpiexec -launcher fork -hosts n1 -n 2 python $JOBS/faults.py deadlock; exit",
        ),
    ],
    ids=["a-step-waits", "a-job-waits", "a-launcher-is-a-task"],
)
def test_a_launcher_without_ranks_of_its_own_hides_no_deadlock(freezer, allocation, script):
    line = f"{allocation} {WRAP} --set watch.deadlock=end sh -c '{script}'"
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").wait()
    assert job.status == 124 and "[deadlock]" in job.err, job


@pytest.mark.exhaustive
def test_a_deadlock_in_a_hidden_partition_is_found(freezer):
    script = "srun -p hidden --mpi=pmi2 -N2 python $JOBS/faults.py deadlock; exit"
    cluster = Cluster(freezer).start_slurm(HIDDEN)
    job = cluster.on("n1", f"{WRAP} --set watch.deadlock=end sh -c '{script}'", "alice", "mpich").wait()
    assert "[deadlock]" in job.err and "rank 1 on n2\n" in job.err, job


@pytest.mark.exhaustive
def test_a_time_limit_waits_only_once_for_an_scontrol_that_hangs(freezer):
    cluster = Cluster(freezer).start_slurm()
    # Calls that are cut short when the watch stops cost no time, and do not count.
    log = "/mnt/work/questions"
    hanging = replace_command("scontrol", f"echo asked >> {log}; sleep 8; echo waited >> {log}; exec sleep 600")
    script = "srun --mpi=pmi2 -N2 python $JOBS/faults.py deadlock; exit"
    job = cluster.on("n1", f"{hanging} mpilaunch --timeout 5s sh -c '{script}'", "alice", "mpich").wait()
    assert job.status == 124 and "rank 1 on n2\n" in job.err, job
    calls = Path(log).read_text().split()
    assert "asked" in calls and calls.count("waited") <= 1, calls
