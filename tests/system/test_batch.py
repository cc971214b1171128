"""Wrapped jobs in batch scripts: staging, signals, and jobs that submit jobs."""

import re
from pathlib import Path

import pytest

from batch import PLUGINS, SLURMD, completes, ended, forget, output, prints, program, reports, submit
from cluster import Cluster
from harness import MPIS, OPEN_MPIS, TWO, job_environment, run, shell, until, worlds, write
from sandbox import STACKS, tmpfs

pytestmark = pytest.mark.slow
STAGING = """echo input >"$TMPDIR/in"
mpilaunch -p gpu-node --set tmpdir.mode=private mpirun -n 1 sh -c 'cp "$TMPDIR/in" "$TMPDIR/out"'
cp "$TMPDIR/out" result"""


def test_staging_job_names_and_jobs_that_submit_jobs(freezer):
    cluster = Cluster(freezer).start_slurm(slurmd_environment=SLURMD)
    completes(submit(STAGING, options="-w n1"))
    assert Path("result").read_text() == "input\n"
    assert run("mpilaunch srun printenv SLURM_JOB_NAME", user="alice").succeeds().out == "printenv\n"

    # Each second job starts only after the first has ended, and its directories have gone.
    write("second.sh", f"#!/bin/sh\ntest -d $TMPDIR && mpirun -n 2 {program()}\n")
    write("hidden.sh", "#!/bin/sh\nsbatch --parsable -H -n 2 -w n2 -o %j.out $1\n")
    write("wrapped.sh", f"#!/bin/sh\nmpilaunch mpirun -n 2 {program()}\n")
    write("outer.sh", "#!/bin/sh\n./hidden.sh wrapped.sh\n")
    for command in ("sbatch --parsable -H -n 2 -w n2 -o %j.out second.sh", "./hidden.sh second.sh", "./outer.sh"):
        forget()
        write("go", "exit")
        number = run(f"mpilaunch --set tmpdir.mode=private {command}", user="alice").succeeds().out.strip()
        run(f"scontrol release {number}").succeeds()
        completes(number)
        assert all(each["tmpdir_exists"] and each["segments"] for each in reports(count=2))
    inner = f"mpilaunch mpirun --bind-to none -n 2 {STACKS}/ompi4/bin/python $JOBS/hello.py"
    assert worlds(run(f"mpilaunch salloc -N 2 {inner}", user="alice").succeeds()) == TWO
    until(lambda: cluster.leftovers() == ["n1: /tmp/in", "n1: /tmp/out"], cluster.leftovers)


def test_srun_on_a_node_without_mpilaunch(freezer):
    cluster = Cluster(freezer).start_slurm(slurmd_environment=SLURMD)
    cluster.on("n2", f"mount -t tmpfs tmpfs {STACKS}/product").succeeds()
    write("go", "exit")
    for stack in MPIS:
        for launcher in (f"srun --mpi={PLUGINS[stack]}", "mpirun --bind-to none"):
            assert "mpilaunch:" not in completes(submit(f"mpilaunch {launcher} {program(stack)}", stack))
            assert all(each["sum"] == 4 and each["segments"] for each in reports())
            forget("go.")
    cluster.becomes_clean()


@pytest.mark.long
def test_slurms_warning_signal_reaches_the_job_once(freezer):
    Cluster(freezer).start_slurm(slurmd_environment=SLURMD)
    # With a limit of one minute, a warning one minute before it is due at the controller's next look.
    options = "-n 1 -t 1 --signal=B:USR1@60"
    numbers = [submit(f"exec mpilaunch {each} python $JOBS/save.py USR1", options=options) for each in ("", "mpirun")]
    for number in numbers:
        assert completes(number).count("saved") == 1


def test_after_term_the_job_has_its_time_to_save(freezer):
    Cluster(freezer).start_slurm(slurmd_environment=SLURMD)
    # Saving takes 3 s: more than mpirun allows, and than --grace, but less than Slurm's KillWait.
    lines = {
        "": "saved",
        "mpilaunch --grace 0": "saved",
        "mpirun -n 1": "",
        "mpilaunch --set mpi.term_wait=5s mpirun -n 1": "saved",
    }
    jobs = {
        submit(f"exec {line} python $JOBS/save.py TERM 3", stack, options="-n 1"): expected
        for line, expected in lines.items()
        for stack in (("ompi4", "ompi5") if "mpirun" in line else ("ompi4",))
    }
    for number in jobs:
        prints(number, "ready")
    run(["scancel", *jobs]).succeeds()
    for number, expected in jobs.items():
        assert ended(number) == "CANCELLED"
        assert "".join(re.findall("saved", output(number))) == expected, (number, output(number))


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", MPIS)
def test_a_container_with_its_own_tmp_and_shm_as_the_command_and_as_the_rank(stack):
    write("go", "exit")
    wrap = "mpilaunch --set tmpdir.mode=private --set shm.dir=/var/tmp -q"
    box = "bwrap --dev-bind / / --tmpfs /tmp --tmpfs /var/tmp --tmpfs /dev/shm"
    shell(f"{wrap} {box} mpirun -n 2 {program(stack)}", stack).quietly_succeeds()
    assert all(each["sum"] == 2 and each["tmpdir_exists"] and each["segments"] for each in reports(count=2))
    # Ranks in containers of their own share no memory, bare or wrapped; one rank has nobody to share with.
    bare, *wrapped = (
        worlds(shell(f"PMIX_MCA_gds=hash {line} python $JOBS/hello.py", stack).wait())
        for line in (f"mpirun -n 1 {box}", f"{wrap} mpirun -n 1 {box}", f"mpirun -n 1 {wrap} {box}")
    )
    assert bare == ([] if stack == "ompi5" else [(0, 1, 1)]), "Open MPI 5 needs its launcher's /tmp"
    assert wrapped == [bare, bare]
    # As apptainer does by default: /dev/shm is the host's.
    box = "bwrap --dev-bind / / --tmpfs /var/tmp"
    forget("go.")
    shell(f"{wrap} mpirun -n 2 {box} {program(stack)}", stack).quietly_succeeds()
    assert all(each["sum"] == 2 and each["tmpdir_exists"] and each["segments"] for each in reports(count=2))


@pytest.mark.parametrize(
    "variables",
    [
        {"PBS_JOBID": "7.head", "TMPDIR": "/mnt/local/7"},
        {"LSB_JOBID": "7", "__LSF_JOB_TMPDIR__": "/mnt/local/7"},
        {"JOB_ID": "7", "TMP": "/mnt/local/7"},
        {"FLUX_JOB_ID": "f2Xk", "FLUX_JOB_TMPDIR": "/mnt/local/7"},
    ],
    ids=["pbs", "lsf", "sge", "flux"],
)
def test_other_schedulers_directories_are_used_and_left(variables):
    """The variables are invented, after those schedulers' manuals."""
    tmpfs("/mnt/local")
    staged = write("/mnt/local/7/staged", "data")
    assert job_environment(env=variables)["TMPDIR"] == "/mnt/local/7"
    assert staged.read_text() == "data"


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_the_wait_after_term_covers_every_node_and_ends(freezer, stack):
    Cluster(freezer).start_slurm(slurmd_environment=SLURMD)
    line = "exec mpilaunch --set mpi.term_wait={} mpirun --bind-to none -n {} python $JOBS/save.py TERM {}"
    neighbour = submit(f"exec mpilaunch mpirun --bind-to none -n 4 {program(stack)}", stack)
    reports()
    number = submit(line.format("12s", 4, 3), stack)
    prints(number, "ready", 4)
    run(f"scancel {number}").succeeds()
    assert (ended(number), output(number).count("saved")) == ("CANCELLED", 4), output(number)
    endless = shell(line.format("1s", 1, 3600), stack).says("ready")
    bare = shell("exec mpirun --bind-to none -n 1 python $JOBS/save.py TERM 3600", stack).says("ready")
    endless.process.terminate()
    bare.process.terminate()
    assert endless.wait().status == bare.wait().status != 0
    write("go", "exit")
    assert "mpilaunch:" not in completes(neighbour)


def test_a_killed_outer_daemon_takes_its_inner_one_and_no_other(freezer):
    cluster = Cluster(freezer).start_slurm(slurmd_environment=SLURMD)
    line = "exec mpilaunch mpirun --bind-to none -n 4 "
    neighbour = submit(line + program("ompi5"), "ompi5")
    reports()
    theirs, kept = cluster.processes("n2"), cluster.files("n2")
    number = submit(line + program("ompi5", "other"), "ompi5")
    reports("other")
    # Stopped, the first node keeps the inner daemon's link open and cannot have Slurm kill the step.
    first = [
        each for each in cluster.processes("n1") if each.uids().real and each.environ().get("SLURM_JOB_ID") == number
    ]
    for each in first:
        each.suspend()
    next(each for each in cluster.processes("n2") if each not in theirs and each.name() == "mpilaunch").terminate()

    def others():  # the step's slurmstepd waits for the stopped srun
        return [each.info["name"] for each in cluster.processes("n2") if each not in theirs]

    until(lambda: set(others()) <= {"slurmstepd"}, others)
    assert cluster.files("n2") == kept
    write("go", "exit")
    assert "mpilaunch:" not in completes(neighbour)
