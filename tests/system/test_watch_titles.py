"""Ranks that overwrite their variables with a title. Without python.stacks they are like a compiled program's."""

import re

import pytest

from cluster import Cluster
from harness import run, write

pytestmark = pytest.mark.slow
WRAP = "mpilaunch --set watch.silence=1s --set watch.deadlock=end"
NO_COPY = "--set python.stacks=false"
SRUN = "srun --mpi=pmi2 -N2 python $JOBS/titled.py"


def is_ended_for_deadlock(job):
    assert job.wait().status == 124 and "rank 1 is in Recv" in job.err, job


@pytest.mark.parametrize(("options", "seconds"), [("", 0), (NO_COPY, 4)])
def test_their_deadlock_is_found(options, seconds):
    is_ended_for_deadlock(run(f"{WRAP} {options} mpiexec -n 2 python $JOBS/titled.py {seconds} deadlock", "mpich"))


def test_their_deadlock_is_found_and_ended_on_other_nodes(freezer):
    cluster = Cluster(freezer).start_slurm()
    is_ended_for_deadlock(cluster.on("n1", f"{WRAP} {SRUN} 0 deadlock", "alice", "mpich"))
    cluster.becomes_clean()


@pytest.mark.parametrize("options", [NO_COPY, pytest.param("", marks=pytest.mark.exhaustive)])
def test_one_that_computes_on_another_node_is_not_taken_for_gone(freezer, options):
    write("job.sh", f"#!/bin/sh\n{SRUN} 0.1 compute\n")
    job = Cluster(freezer).start_slurm().on("n1", f"salloc -Q -N2 {WRAP} {options} ./job.sh", "alice", "mpich")
    said = set(re.findall(r"\[([a-z-]+)\]$", job.succeeds().err, re.MULTILINE))
    assert said <= {"watch-incomplete", "rank-stuck"}, job


@pytest.mark.long
@pytest.mark.parametrize(
    "line",
    [
        "{wrap} {srun} {program}",
        pytest.param("salloc -Q -N2 {wrap} ./job.sh", marks=pytest.mark.exhaustive),
        pytest.param("{srun} {wrap} {program}", marks=pytest.mark.exhaustive),
    ],
)
def test_the_work_of_a_child_without_variables_counts_on_other_nodes(freezer, line):
    wrap, srun, program = "mpilaunch --stall-timeout 2s", "srun --mpi=pmi2 -N2", "python $JOBS/busy_child.py"
    write("job.sh", f"#!/bin/sh\n{srun} {program}\n")
    line = line.format(wrap=wrap, srun=srun, program=program)
    Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").quietly_succeeds()
