"""Skipping the search for fabrics. Open MPI is real; the hardware is synthetic."""

import re

import pytest

import machines
from harness import OPEN_MPIS, TWO, changes, run, transport, worlds, write
from sandbox import STACKS, tmpfs

HELLO = "python $JOBS/hello.py"


def excluded(words=HELLO, stack="ompi5", **variables):
    return {
        k: v for k, v in changes(words, stack=stack, env=variables).items() if k.endswith(("_mtl", "_btl", "_EVENTS"))
    }


@pytest.mark.slow
@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_absent_fabrics_are_not_opened_and_the_transport_is_the_same(stack):
    def opened(wrapper):
        job = run(f"{wrapper} mpirun --mca mca_base_verbose stdout,level:100 {verbose} -n 2 {HELLO}", stack)
        assert worlds(job.succeeds()) == TWO
        return set(re.findall(r"found loaded component (ofi|psm2?|openib)\b", job.out + job.err))

    machines.bare_metal()
    verbose = "--mca btl_base_verbose 100 --mca mtl_base_verbose 100"
    assert opened("") == opened("mpilaunch --set mpi.skip_absent=no") != set()
    assert opened("mpilaunch") == set()
    assert transport("mpilaunch", stack) == transport("", stack) in ("ob1/vader", "ob1/sm")


@pytest.mark.sample(4)
@pytest.mark.parametrize("kind", [*machines.SIGNS, "no sysfs"])
def test_nothing_is_excluded_where_there_may_be_hardware(kind):
    machines.bare_metal()
    assert excluded() == {"OMPI_MCA_mtl": "^ofi", "OMPI_MCA_btl": "^ofi"}
    machines.add(kind) if kind in machines.SIGNS else tmpfs("/sys")
    assert excluded() == excluded(stack="ompi4") == excluded(stack="mpich") == {}


@pytest.mark.parametrize("sign", ["/etc/slurm/slurm.conf", "/run/munge/munge.socket.2", "bin/sbatch", "bin/qsub"])
def test_nothing_is_excluded_on_a_login_node(sign):
    machines.bare_metal()
    tmpfs("/etc/slurm")
    path = f"/mnt/work/bin:{STACKS}/bin:{STACKS}/ompi5/bin:/usr/bin"
    assert excluded(PATH=path)
    write(sign, "")
    assert excluded(PATH=path) == {}


def test_nothing_is_excluded_where_a_script_could_send_it_elsewhere_or_choose_for_itself():
    machines.bare_metal()
    write("run.sh", f"#!/bin/sh\n{HELLO}")
    write("remote.py", "from mpi4py import MPI\nimport os\nos.system('ssh big mpirun app')")
    write("tuned.py", "import os\nos.environ.setdefault('OMPI_MCA_pml', 'cm')\nfrom mpi4py import MPI")
    for words in ("./run.sh", "python", "python remote.py", "python tuned.py"):
        assert excluded(words) == {}, words
    inner = f"mpilaunch --dry-run mpirun -H a,b {HELLO}"
    write("unread.py", "from mpi4py import MPI\nimport os\nos.system(os.environ['INNER'])")
    assert excluded("python unread.py") == {}
    # A call through the C library is one that mpilaunch does not notice.
    write("outer.py", "from mpi4py import MPI\nimport ctypes, os\nctypes.CDLL(None).system(os.environb[b'INNER'])")
    nested = run("mpilaunch python outer.py", "ompi5", env={"INNER": inner}).succeeds()
    assert "unset OMPI_MCA_mtl" in nested.out


def test_exclusions_are_merged_with_the_librarys_own_file_and_the_users():
    machines.bare_metal()
    assert excluded(stack="ompi4") == {"OMPI_MCA_mtl": "^ofi,psm,psm2"}, "Debian's file excludes the ofi BTL already"
    write("/mnt/home/root/.openmpi/mca-params.conf", "btl = ^uct\n")
    assert excluded(OMPI_MCA_mtl="^x") == {"OMPI_MCA_mtl": "^x,ofi", "OMPI_MCA_btl": "^uct,ofi"}
    for choice in ("pml = cm", "btl = ^tcp", "pml = ^ucx,ob1"):
        write("/mnt/home/root/.openmpi/mca-params.conf", choice)
        assert excluded() == {}
