"""Finding the setting behind a failed trial. No rule names any of these, so only the trials can tell."""

import re
import subprocess
from pathlib import Path

import pytest

from harness import ONE, TWO, leftovers, run, shell, worlds, write
from sandbox import REPOSITORY

pytestmark = pytest.mark.slow
HELLO = "python $JOBS/hello.py"
FAMILIES = ("OMPI_MCA_site_", "PMIX_MCA_site_", "PRTE_MCA_site_", "MPIR_CVAR_SITE_", "I_MPI_SITE_", "LD_SITE_")
FURTHER = pytest.mark.exhaustive


def among_harmless(faulty):
    harmless = [(f"{FAMILIES[n % len(FAMILIES)]}{n}", "1") for n in range(100)]
    return dict([*harmless[:61], *faulty.items(), *harmless[61:]])


def fix_of(job):
    return re.search(r"fix: (.*)", job.out + job.err)[1]


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("stack", "launcher", "name", "value"),
    [
        ("ompi4", "", "OMPI_MCA_shmem", "nothing"),
        ("ompi5", "mpirun -n 2", "PRTE_MCA_odls", "nothing"),
        ("mpich", "mpiexec -n 2", "MPIR_CVAR_CH4_NETMOD", "nothing"),
        ("mpich", "", "MPIR_CVAR_CH4_NUM_VCIS", "many"),
        ("ompi5", "mpirun -n 2", "PMIX_MCA_bfrops", "nothing"),
        pytest.param("ompi4", "mpirun -n 2", "OMPI_MCA_coll", "self", marks=FURTHER),
    ],
)
def test_one_faulty_variable_among_a_hundred(stack, launcher, name, value):
    variables = among_harmless({name: value})
    assert not worlds(run(f"{launcher} {HELLO}", stack, env=variables))
    job = run(f"mpilaunch --set verify.timeout=50s {launcher} {HELLO}", stack, env=variables)
    assert f"MPI starts once you remove {name}={value}" in job.err, job
    assert fix_of(job) == f"unset {name}"
    mended = shell(f"{fix_of(job)}; mpilaunch {launcher} {HELLO}", stack, env=variables).quietly_succeeds()
    assert worlds(mended) == (TWO if launcher else ONE)
    assert leftovers() == []


def test_no_source_file_names_those_variables():
    names = "MCA_shmem|MCA_odls\\b|CH4_NETMOD|NUM_VCIS|bfrops"
    assert subprocess.run(["grep", "-rE", "--include=*.py", names, "src"], cwd=REPOSITORY).returncode == 1


def test_two_faults_in_an_option_and_a_file():
    text = "# mine\nbtl_base_warn_component_unused = 0\npml = nothing\n"
    path = write("/mnt/home/root/.openmpi/mca-params.conf", text)
    job = run(f"mpilaunch mpirun --mca coll self --mca mpi_param_check 1 -n 2 {HELLO}", "ompi5")
    # Open MPI 5's mpirun sometimes hangs after such a failure, so the rule is startup-failure or startup-hang.
    assert f"MPI starts once you remove --mca coll self and pml=nothing in {path} [startup-" in job.err, job
    assert "its pml components are " in job.err
    assert fix_of(job) == f"leave out --mca coll self; remove the line of pml from {path}"
    assert (job.status, path.read_text()) == (125, text)


def test_a_needed_variable_does_not_hide_the_faulty_one():
    """Without any of them, the singleton fails in another way."""
    shell("echo 'pml = nothing' >site.conf; mount --bind site.conf /etc/openmpi/openmpi-mca-params.conf").succeeds()
    variables = {"OMPI_MCA_pml": "ob1", "OMPI_MCA_shmem": "nothing"}
    job = run(f"mpilaunch {HELLO}", env=variables)
    assert "MPI starts once you remove OMPI_MCA_shmem=nothing" in job.err, job


def test_a_variable_that_makes_mpi_hang():
    code = "#include <unistd.h>\nint MPI_Init_thread() { return pause(); }\n"
    write("hang.c", code)
    shell("gcc -shared -fPIC -o hang.so hang.c").succeeds()
    variables = {"LD_PRELOAD": "/mnt/work/hang.so", "MPIR_CVAR_SITE": "1"}
    write("p.yaml", "verify: {timeout: 2s}")
    job = run("mpilaunch doctor -p p.yaml", "mpich", env=variables)
    assert "MPI starts once you remove LD_PRELOAD=/mnt/work/hang.so [startup-hang]" in job.out, job
    assert leftovers() == []


def test_no_setting_is_blamed_for_a_fault_of_the_install():
    # Open MPI 4 garbles its own messages at random, which would make each failure look different.
    broken = '/usr/bin/mpirun --mca pml nothing "$@" 2>/dev/null || echo no transport >&2'
    write("mpirun", f"#!/bin/sh\necho . >>calls\n{broken}\nexit 1\n")
    write("orted", "")
    job = run(f"mpilaunch ./mpirun -n 2 {HELLO}", env=among_harmless({}))
    assert (job.status, "[startup-failure]" in job.err, "starts once" in job.err) == (125, True, False), job
    assert len(Path("calls").read_text().split()) <= 12, "a search that makes no difference ends at once"
