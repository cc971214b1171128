"""`mpilaunch -n` against its schedulers. Slurm is real; PBS, Flux and Slingshot are imitated, after their sources."""

import re
import shutil
from pathlib import Path

import pytest

from cluster import SLURM, Cluster
from harness import TWO, changes, environment, run, shell, until, worlds, write
from sandbox import JOBS, STACKS, mount

HELLO = "python $JOBS/hello.py"
SHOW = '#!/bin/sh\necho "$(hostname) $RANK $MASTER_ADDR $CUDA_VISIBLE_DEVICES"\n'


@pytest.mark.slow
def test_a_job_of_tasks_for_each_gpu(freezer):
    cluster = Cluster(freezer)
    # Slurm only needs devices of some kind.
    write(SLURM / "etc/gres.conf", "Name=gpu File=/dev/zero,/dev/full\n")
    cluster.start_slurm("GresTypes=gpu", nodes="NodeName=n[1-2] Gres=gpu:2")
    write("show.sh", SHOW)

    def in_job(line):
        return cluster.on("n2", f"salloc -Q -N1 -w n1 --gpus=2 --ntasks-per-gpu=1 {line}", "alice", "mpich").wait()

    assert "mutually exclusive" in in_job("srun --ntasks-per-node=2 true").err
    assert worlds(in_job(f"mpilaunch -n auto {HELLO}").quietly_succeeds()) == TWO
    # An MPI program keeps the binding of a plain srun. A training program asks for the GPU of its local rank.
    bare = sorted(line.split()[-1] for line in in_job("srun ./show.sh").succeeds().out.splitlines())
    for options, gpus in (("--as mpi", bare), ("--as torch", ["0,1", "0,1"])):
        job = in_job(f"mpilaunch --set launcher.command=srun -n auto {options} ./show.sh")
        assert sorted(line.split()[-1] for line in job.succeeds().out.splitlines()) == gpus, job
    assert bare == ["0", "1"]


@pytest.mark.slow
def test_nodes_whose_names_in_slurm_are_no_hosts(freezer):
    cluster = Cluster(freezer).start_slurm(nodes="NodeName=node[1-2] NodeHostname=n[1-2]")
    write("meet.sh", '#!/bin/sh\necho "$MASTER_ADDR:$MASTER_PORT"; getent hosts "$MASTER_ADDR" >/dev/null\n')
    bare = cluster.on("n1", "salloc -Q -N2 env MASTER_ADDR=node1 srun ./meet.sh", "alice").wait()
    assert bare.status == 2, bare
    for line in ("mpilaunch -n 2 --as torch", "srun mpilaunch --set frameworks.env=torch"):
        job = cluster.on("n1", f"salloc -Q -N2 {line} ./meet.sh", "alice", "torch").quietly_succeeds()
        first, second = job.out.split()
        assert first == second and first.startswith("n1:"), job


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(("version", "has_option"), [("23.02.1", True), ("22.05.8", False)])
def test_a_question_takes_nothing_of_slingshot(freezer, version, has_option):
    """The real srun runs the step. It is only mpilaunch that reads another slurm.conf, and is told that version."""
    cluster = Cluster(freezer).start_slurm()
    write("/mnt/site/slurm.conf", "SwitchType=switch/hpe_slingshot\n")
    srun = f"""#!/bin/sh
[ "$1" != --version ] || exec echo slurm {version}
echo "$@" >> /mnt/site/steps
SLURM_CONF=/etc/slurm/slurm.conf exec {shutil.which("srun", path=environment()["PATH"])} "$@"
"""
    write("/mnt/site/srun", srun)
    steps = write("/mnt/site/steps", "", 0o666)
    ask = "env PATH=/mnt/site:$PATH SLURM_CONF=/mnt/site/slurm.conf mpilaunch clean --nodes all"
    cluster.on("n1", f"salloc -Q -N2 {ask}", "alice").succeeds()
    assert "--overlap" in steps.read_text() and ("--network=no_vni" in steps.read_text()) == has_option


def pbs_job(chunk, *, lines, threads):
    """Return the variables of a job on this host. `chunk` is the end of its exec_host, which qstat breaks anywhere."""
    host = run("hostname").out.strip()
    write("nodefile", f"{host}\n" * lines)
    shown = f"Job Id: 7.head\n    Job_Name = solve\n    exec_host = {host}/0\n\t{chunk}\n    Hold_Types = n\n"
    write("/mnt/pbs/qstat", f"#!/bin/sh\n[ \"$*\" = '-f 7.head' ] && printf '%s' '{shown}'\n")
    counts = dict.fromkeys(("NCPUS", "OMP_NUM_THREADS"), str(threads))
    return {"PBS_JOBID": "7.head", "PBS_NODEFILE": "nodefile", "PATH": f"/mnt/pbs:{environment()['PATH']}", **counts}


@pytest.mark.slow
def test_pbs_gives_threads_and_no_count_of_cpus():
    show = "--as mpi printenv"

    def threads(line, variables):
        job = shell(f"taskset -c 0,1 {line}", env=variables).quietly_succeeds()
        return re.findall(r"^OMP_NUM_THREADS=(.*)", job.out, re.MULTILINE)

    # select=1:ncpus=2:ompthreads=1
    job = run(f"mpilaunch -n 2 {HELLO}", env=pbs_job("*2", lines=1, threads=1))
    assert worlds(job.quietly_succeeds()) == TWO
    assert (
        "which has 2 CPUs in this allocation"
        in run(f"mpilaunch -n 3 {HELLO}", env=pbs_job("*2", lines=1, threads=1)).err
    )
    # select=1:ncpus=2:mpiprocs=2
    variables = pbs_job("*2", lines=2, threads=2)
    assert threads("mpirun -n 2 printenv", variables) == ["2", "2"]
    for line in (f"-n auto {show}", "--profile gpu-node mpirun -n 2 /usr/bin/printenv"):
        assert threads(f"mpilaunch {line}", variables) == ["1", "1"]
    assert "OMP_NUM_THREADS" not in changes(f"-n auto {show}", env=variables | {"OMP_NUM_THREADS": "3"})
    # select=1:ncpus=16:mpiprocs=2:ompthreads=4
    assert "OMP_NUM_THREADS" not in changes(f"-n auto {show}", env=pbs_job("*16", lines=2, threads=4))


def test_doctor_finds_an_epilog_that_is_never_run():
    def skipped():
        found = run("mpilaunch doctor --json").json["findings"]
        return [finding["message"] for finding in found if finding["rule"] == "epilog-skipped"]

    Path("/mnt/etc/upper").mkdir(parents=True), Path("/mnt/etc/work").mkdir()
    mount("-t", "overlay", "-o", "lowerdir=/etc,upperdir=/mnt/etc/upper,workdir=/mnt/etc/work", "overlay", "/etc")
    epilogs = STACKS / "product/share/mpilaunch/epilogs"
    write("/etc/pbs.conf", "PBS_HOME=/mnt/pbs\n")
    write("/mnt/pbs/mom_priv/epilogue", (epilogs / "pbs").read_text())
    write("/etc/flux/system/housekeeping.d/mpilaunch", (epilogs / "flux").read_text())
    write("/mnt/pbs/mom_priv/hooks/pbs_cgroups.HK", "enabled=false\nevent=execjob_begin,execjob_epilogue\n")
    assert skipped() == []
    write("/mnt/pbs/mom_priv/hooks/pbs_cgroups.HK", "event=execjob_begin,execjob_epilogue\n")
    write("/etc/flux/system/housekeeping", "#!/bin/sh\nsync\n")
    pbs, flux = skipped()
    assert "the hook pbs_cgroups" in pbs and "since /etc/flux/system/housekeeping exists" in flux


def flux_job(freezer):
    """Return a function that runs a line in a batch script of Flux's. The nodes have no sshd."""
    cluster = Cluster(freezer)
    write("/mnt/flux/bin/flux", (JOBS / "flux.py").read_text())
    Path("/mnt/flux").chmod(0o777)
    for node in ("n1", "n2"):
        cluster.on(node, "exec /mnt/flux/bin/flux broker", "alice").says("up")
    instance = "export PATH=/mnt/flux/bin:$PATH FLUX_URI=local:///mnt/flux FLUX_ENCLOSING_ID=f2Xk"
    return lambda line, stack="mpich": cluster.on("n1", f"{instance}; {line}", "alice", stack)


@pytest.mark.slow
def test_under_flux_it_is_flux_that_starts_the_ranks(freezer):
    in_job = flux_job(freezer)
    assert worlds(in_job(f"flux run -N2 -n2 {HELLO}").succeeds()) == TWO
    assert worlds(in_job(f"mpilaunch -n 2 {HELLO}").quietly_succeeds()) == TWO
    write("show.sh", '#!/bin/sh\necho "$(hostname) $RANK $LOCAL_RANK $GROUP_RANK $MASTER_ADDR"\n')
    shown = sorted(in_job("mpilaunch -n auto --as torch ./show.sh").quietly_succeeds().out.splitlines())
    assert shown == ["n1 0 0 0 n1", "n1 1 1 0 n1", "n2 2 0 1 n1", "n2 3 1 1 n1"]

    def line():
        return in_job(f"mpilaunch --dry-run --json -n 2 {HELLO}", "ompi5").succeeds().json["launch"]["line"]

    assert "flux run" not in line()  # Open MPI 5 speaks only PMIx
    write("/mnt/flux/plugins/pmix.so", "")
    assert re.match("flux run .*--setopt=pmi=pmix", line())


@pytest.mark.slow
@pytest.mark.exhaustive
def test_pytorch_runs_under_flux(freezer):
    assert worlds(flux_job(freezer)("mpilaunch -n 2 python $JOBS/gloo.py", "torch").succeeds()) == TWO


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("command", ["flux run -N2 -n2 python stuck.py", "./job.sh"])
def test_the_ranks_of_flux_run_are_watched_on_every_node(freezer, command):
    write("stuck.py", "from mpi4py import MPI\nMPI.COMM_WORLD.recv(source=1 - MPI.COMM_WORLD.rank)\n")
    write("job.sh", "#!/bin/sh\nflux run -N2 -n2 python stuck.py\n")
    job = flux_job(freezer)(f"mpilaunch --set watch.silence=2s --set watch.deadlock=end {command}")
    until(lambda: "[deadlock]" in job.err, job)
    assert job.wait().status and "n[1-2]" in job.err and "stuck.py:2" in job.err, job
