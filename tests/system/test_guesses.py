"""Jobs that work bare, and that a guess about their launch could break. Each is run bare first."""

import re
from itertools import product
from pathlib import Path

import pytest

from batch import SLURMD, completes, submit
from cluster import Cluster
from harness import MPIS, ONE, OPEN_MPIS, TWO, Job, changes, job_environment, plan, run, worlds, write
from matrix import compile_hello
from sandbox import STACKS, replace

PRIVATE = "--set tmpdir.mode=private"
PROFILE = "--set env.set.FROM_PROFILE=yes"
TORCHRUN = f"{STACKS}/torch/bin/torchrun"


def both(line, stack="ompi4", options="", **arguments):
    """Run it bare and wrapped. Both must succeed and print the same lines, and mpilaunch must say nothing."""
    bare = run(line, stack, **arguments).succeeds()
    wrapped = run(f"mpilaunch {options} {line}", stack, **arguments).succeeds()
    assert sorted(wrapped.out.splitlines()) == sorted(bare.out.splitlines()), wrapped
    assert "mpilaunch:" not in wrapped.err, wrapped
    return wrapped


def stand_in(name, script):
    """A program that is not installed here. Return the variables that put it on PATH."""
    write(f"/mnt/work/bin/{name}", f"#!/bin/bash\n{script}\n")
    return {"PATH": f"/mnt/work/bin:{STACKS}/bin:{STACKS}/mpich/bin:/usr/bin:/bin"}


# The trial


@pytest.mark.slow
def test_hydra_in_an_allocation_of_a_current_slurm(freezer):
    Cluster(freezer).start_slurm(slurmd_environment=SLURMD)
    compile_hello("mpich")
    lines = [f"{wrap} mpiexec {how} -n 2 ./hello" for how in ("", "-launcher slurm") for wrap in ("", "mpilaunch -v")]
    script = "\n".join(["set -e", "test $HYDRA_BOOTSTRAP = slurm", *lines])
    for number in [submit(script, "mpich", f"-N {nodes} -n 2") for nodes in (1, 2)]:
        said = completes(number)
        assert said.count("of 2 sum 2") == 2 * len(lines), said
        assert not re.search(r"warning:|\[unverified\]", said), said


@pytest.mark.slow
def test_an_import_that_may_not_start_mpi_refuses_nothing():
    scripts = (
        "import sys\nif __name__ == '__main__' and '--mpi' in sys.argv:\n    from mpi4py import MPI\n",
        "import mpi4py\nmpi4py.rc.initialize = False\nfrom mpi4py import MPI\nMPI.Get_version()\n",
        "import os\nos.environ['MPI4PY_RC_INITIALIZE'] = '0'\nfrom mpi4py import MPI\nMPI.Get_version()\n",
        "import settings\nfrom mpi4py import MPI\nMPI.Get_version()\n",
    )
    write("settings.py", "import mpi4py\nmpi4py.rc(initialize=False)\n")
    for script in scripts:
        write("app.py", script + "print('ran')\n")
        for wrapper in ("", "mpilaunch"):  # the launcher is Open MPI's, and the library MPICH
            assert run(f"{wrapper} mpirun.openmpi -n 2 python app.py", "mpich").succeeds().out.count("ran") == 2


@pytest.mark.slow
def test_a_module_that_puts_mpis_variables_right_is_not_refused():
    write("settings.py", "import os\nos.environ['OMPI_MCA_pml'] = 'ob1'\n")
    write("app.py", "import settings\n" + Path("/mnt/jobs/hello.py").read_text())
    for wrapper in ("", "mpilaunch"):
        assert worlds(run(f"{wrapper} python app.py", "ompi5", env={"OMPI_MCA_pml": "missing"}).succeeds()) == ONE


@pytest.mark.slow
def test_accelerate_may_start_an_mpirun():
    variables = stand_in("accelerate", 'exec mpiexec -n 2 python "${@: -1}"')
    line = "accelerate launch --mpirun_hostfile=hosts --num_processes 2 $JOBS/hello.py"
    assert worlds(both(line, "mpich", env=variables)) == TWO


@pytest.mark.slow
def test_changes_that_break_mpi_are_dropped():
    compile_hello("ompi5")
    for line, world in (("./hello", ONE), ("mpirun -n 2 ./hello", TWO)):
        assert worlds(run(line, "ompi5").succeeds()) == world
        job = run(f"mpilaunch --set mca.pml=missing {line}", "ompi5").succeeds()
        assert (worlds(job), job.err.count("warning:"), "[changes-dropped]" in job.err) == (world, 1, True), job
    assert run("mpilaunch --strict --set mca.pml=missing ./hello", "ompi5").status == 125
    # The control fails too, so this is a refusal.
    assert run("./hello", "ompi5", env={"OMPI_MCA_pml": "missing"}).status
    assert run("mpilaunch ./hello", "ompi5", env={"OMPI_MCA_pml": "missing"}).status == 125


@pytest.mark.slow
def test_a_trial_never_takes_the_place_of_a_rank():
    compile_hello("mpich")
    # With -pmi-port, ranks have no PMI_RANK. The second line stands for a launcher that gives no rank at all.
    restore = "import os\nos.environ['PMI_RANK'] = os.environ['MPI_LOCALRANKID']\n"
    write("app.py", restore + Path("/mnt/jobs/hello.py").read_text())
    for line in ("mpiexec -pmi-port -n 2 {} ./hello", "mpiexec -n 2 env -u PMI_RANK {} python app.py"):
        for wrapper in ("", "mpilaunch"):
            assert worlds(run(line.format(wrapper), "mpich").quietly_succeeds()) == TWO
    ranks = run("mpiexec -pmi-port -n 1 mpilaunch --dry-run --json ./hello", "mpich")
    assert ranks.json["position"] == "rank"


# Command lines


@pytest.mark.slow
def test_sruns_options(freezer):
    Cluster(freezer).start_slurm(slurmd_environment=SLURMD)
    compile_hello("mpich")
    for options in ("--wckey test", "-lN 2 --part main"):
        both(f"srun -n 2 {options} /bin/echo hi")
    assert worlds(run("srun -n 2 --mincpus 1 ./hello", "mpich").succeeds()) == ONE * 2
    assert worlds(run("mpilaunch srun -n 2 --mincpus 1 ./hello", "mpich").succeeds()) == TWO
    # Slurm 22.05 has yet to learn this name for none, so only the plan can be shown on every version.
    findings = plan("srun -n 2 --mpi=openmpi ./hello", stack="mpich")["findings"]
    assert [(each["rule"], each["severity"]) for each in findings] == [("srun-pmi-mismatch", "error")]


@pytest.mark.slow
def test_hydras_outfile_and_open_mpis_debug_switch(freezer):
    Cluster(freezer).start_sshd()
    for number, wrapper in enumerate(("", "mpilaunch")):
        run(f"{wrapper} mpiexec -hosts n1,n2 -outfile /mnt/work/{number} echo hi", "mpich", "alice").succeeds()
        assert Path(str(number)).read_text() == "hi\n" * 2
    both("mpirun -d -n 2 echo hi", options="--expect 2 --skip unverified")


def test_nothing_is_rewritten_or_assumed_after_an_unknown_option():
    for name in ("srun", "mpiexec.hydra", "orterun", "prterun"):
        variables = stand_in(name, 'echo "$@" $TMPDIR $OMPI_MCA_mtl $OMPI_MCA_orte_launch_agent')
        line = f"{name} -n 2 --site-option echo python $JOBS/hello.py"
        words = run(line, env=variables).succeeds().out.split()
        assert run(f"mpilaunch {PRIVATE} {line}", env=variables).quietly_succeeds().out.split() == [*words, "/tmp"]


def test_its_own_options_are_read_when_it_wraps_itself():
    inner = "mpilaunch --stall-timeout 1h --report report.json"
    assert plan(f"{inner} mpiexec -n 2 true", stack="mpich")["position"] == "launcher"
    both(f"{inner} mpiexec -n 2 echo hi", "mpich")


@pytest.mark.slow
def test_a_variable_called_job_id_is_no_allocation():
    assert "OMPI_MCA_mtl" in changes("mpirun -n 2 python $JOBS/hello.py", env={"JOB_ID": "7"})


def test_a_submitted_job_gets_no_directory_that_goes_when_the_command_returns():
    for command in ("flux submit", "flux batch", "qrsh"):
        variables = stand_in(command.split()[0], "echo ${TMPDIR:-/tmp} $OMPI_MCA_orte_tmpdir_base")
        both(f"{command} ./job.sh", options=PRIVATE, env=variables)


def test_a_docstring_or_a_comment_submits_nothing():
    write("app.py", '"""Start this with sbatch."""\nimport os  # or salloc\nprint(os.environ["TMPDIR"])\n')
    write("app.sh", "#!/bin/sh\n# Start this with sbatch.\necho $TMPDIR\n")
    for line in ("python app.py", "./app.sh"):
        assert run(f"mpilaunch {PRIVATE} {line}").quietly_succeeds().out.startswith("/tmp/mpilaunch-0/")
    assert job_environment()["TMPDIR"] == "/tmp"


# The user's settings, and other nodes


@pytest.mark.slow
def test_a_tune_file_is_the_users_choice():
    compile_hello("ompi4", "witness.c", "witness")
    for words in ("--mca btl self,tcp", "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include tcp"):
        write("tune", f"{words} --mca btl_tcp_if_include lo\n")
        line = "mpirun --tune tune -n 2 ./witness 0"
        jobs = [run(f"{wrapper} {line}").succeeds() for wrapper in ("", "mpilaunch")]
        bare, wrapped = (set(re.findall(r"component \w+ selected|Using \w+ btl", job.err)) for job in jobs)
        assert bare and bare == wrapped
        assert not {"OMPI_MCA_btl", "OMPI_MCA_mtl"} & changes(line).keys()


@pytest.mark.slow
def test_hosts_that_no_host_option_names(freezer):
    Cluster(freezer).start_sshd()
    write("ranks", "rank 0=n1 slot=0\nrank 1=n2 slot=0\n")
    write("hosts", "n1\nn2\n")
    write("hydra.conf", "-f /mnt/work/hosts\n")
    script = write("/mnt/work/where", '#!/bin/sh\ntest -d "${TMPDIR:-/tmp}" && echo $(hostname) $OMPI_MCA_mtl\n')
    for stack, options, variables in (
        ("ompi4", "--mca rmaps_rank_file_path ranks", {}),
        ("mpich", "-launcher ssh", {"COBALT_NODEFILE": "/mnt/work/hosts"}),
        ("mpich", "", {"HYDRA_CONFIG_FILE": "/mnt/work/hydra.conf"}),
    ):
        line = f"mpiexec {options} -n 2"
        job = both(f"{line} {script}", stack, PRIVATE, user="alice", env=variables)
        assert sorted(job.out.split()) == ["n1", "n2"]
        planned = changes(f"{PRIVATE} {line} python $JOBS/hello.py", stack=stack, env=variables)
        assert "OMPI_MCA_mtl" not in planned and planned["TMPDIR"] == "/tmp"


@pytest.mark.slow
def test_allowing_more_ranks_than_cores_moves_none_to_another_node(freezer):
    Cluster(freezer).start_sshd()
    for stack, options in (("ompi4", ""), ("ompi5", ""), ("ompi5", "--rank-by fill")):
        for wrapper in ("", "mpilaunch --set mpi.oversubscribe=true"):
            # Open MPI 5's mpirun now and then hangs after ranks that end at once, so its end is not waited for.
            job = Job(f"{wrapper} mpirun {options} -H n1,n2 -n 2 hostname", stack, user="alice").says("\n", 2)
            assert sorted(job.out.split()) == ["n1", "n2"] and "mpilaunch:" not in job.err, job


def test_torchrun_on_several_nodes_gets_no_loopback_address():
    replace("/etc/hosts", "127.0.0.1 localhost\n")
    assert changes(f"{TORCHRUN} train.py")["PET_LOCAL_ADDR"] == "127.0.0.1"
    for options, variables in (("--nnode=2", {}), ("", {"PET_NNODES": "2"}), ("--invented 2", {})):
        assert "PET_LOCAL_ADDR" not in changes(f"{TORCHRUN} {options} train.py", env=variables)


@pytest.mark.sample(1)
@pytest.mark.slow
@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_tcsh_as_the_login_shell(freezer, stack):
    replace("/etc/passwd", Path("/etc/passwd").read_text().replace("alice:/bin/bash", "alice:/usr/bin/tcsh"))
    cluster = Cluster(freezer).start_sshd()
    script = write("/mnt/work/where", "#!/bin/sh\necho $(hostname)$FROM_PROFILE ${MPILAUNCH_JOB:+wrapped}\n")
    # With a radix of one, n1's daemon starts n2's.
    tree = {"ompi4": "--mca routed_radix 1", "ompi5": "--prtemca rml_base_radix 1"}[stack]
    for options in ("", tree):
        line = f"mpirun {options} -H n1,n2 {script}"
        assert sorted(run(line, stack, "alice").succeeds().out.splitlines()) == ["n1", "n2"]
        job = run(f"mpilaunch {PROFILE} {line}", stack, "alice").quietly_succeeds()
        assert sorted(job.out.splitlines()) == ["n1yes wrapped", "n2yes wrapped"]
    cluster.becomes_clean()


@pytest.mark.slow
def test_a_node_with_a_broken_package_runs_its_ranks_bare(freezer):
    cluster = Cluster(freezer)
    (package,) = (STACKS / "product").glob("lib/*/site-packages/mpilaunch")
    cluster.on("n2", f"mount -t tmpfs tmpfs {package}/plan").succeeds()
    assert cluster.on("n2", "mpilaunch true").wait().status
    cluster.start_sshd().start_slurm(slurmd_environment=SLURMD)
    forms = ("{} mpiexec -host n1,n2", "salloc -Q -N 2 --ntasks-per-node 1 {} mpiexec")
    for stack, form in (("mpich", "{} srun -N 2"), *product(MPIS, forms)):
        for wrapper in ("", "mpilaunch"):
            job = run(f"{form.format(wrapper)} -n 2 hostname", stack, "alice").succeeds()
            assert sorted(job.out.split()) == ["n1", "n2"], job
