"""A job is refused only for the library that it really loads, and only if it is certain to load one."""

import re
from pathlib import Path

import pytest

from cluster import Cluster
from harness import ONE, TWO, Job, run, until, worlds, write
from sandbox import JOBS, STACKS

pytestmark = pytest.mark.slow
OMPI5, HYDRA = f"{STACKS}/ompi5/bin/mpirun", f"{STACKS}/mpich/bin/mpiexec"
PYTHON = "/mnt/work/env/bin/python"
INTERPRETER = (
    "int Py_BytesMain(int, char **);\nint main(int count, char **words) { return Py_BytesMain(count, words); }"
)
OPTIONAL = """
import os, sys, time
if "--mpi" in sys.argv:
    from mpi4py import MPI
    os.write(1, f"rank {MPI.COMM_WORLD.rank} of {MPI.COMM_WORLD.size} sum 1\\n".encode())
    while not os.path.exists("go"):
        time.sleep(0.05)
"""


def environment():
    """It has mpi4py, which takes the system's Open MPI 4 unless another library has been loaded."""
    run(f"{STACKS}/ompi4/bin/python -m venv --without-pip env").succeeds()
    site = next(Path("env/lib").glob("python*/site-packages")).absolute()
    write(site / "more.pth", str(next((STACKS / "ompi4/lib").glob("python*/site-packages"))))
    return site


def extension(path, stack, *flags):
    write(path.parent / "__init__.py", "")
    link = f"-I{STACKS}/{stack}/include -L{STACKS}/{stack}/lib -lmpi -DINIT=PyInit_{path.stem}"
    run(f"gcc -shared -fPIC $JOBS/extension.c {link} {' '.join(flags)} -o {path}").succeeds()


def chosen(program, **options):
    return run(f"mpilaunch --dry-run --json -n 2 {program}", **options).succeeds().json["launch"]["command"][0]


def test_the_interpreters_own_search_path_counts():
    # As in conda, where only the interpreter's RPATH leads petsc4py to its library.
    site = environment()
    extension(site / "petsc4py/PETSc.so", "ompi5")
    write("python.c", INTERPRETER)
    Path(PYTHON).unlink()
    rpath = f"-Wl,--disable-new-dtags,-rpath,{STACKS}/ompi5/lib"
    run(f"gcc python.c -l:lib{site.parent.name}.so.1.0 {rpath} -o {PYTHON}").succeeds()
    assert "=> /lib/" in run(f"sh -c 'ldd {site}/petsc4py/PETSc.so | grep libmpi'").out.replace("/usr", "")
    write("solve.py", "from petsc4py import PETSc\n")
    program = f"{PYTHON} solve.py"
    assert worlds(run(f"{OMPI5} -n 2 {program}").succeeds()) == TWO
    Path("imported").unlink()

    assert chosen(program) == OMPI5
    refused = run(f"mpilaunch {HYDRA} -n 2 {program}")
    assert refused.status == 125 and "it loads Open MPI 5" in refused.err, refused
    assert not Path("imported").exists(), "asking must run nothing that could start MPI"
    assert worlds(run(f"mpilaunch {OMPI5} -n 2 {program}").quietly_succeeds()) == TWO


def test_the_build_that_a_package_chooses_counts():
    site = environment()
    for stack in ("mpich", "ompi5"):
        extension(site / f"petsc4py/{stack}/PETSc.so", stack, f"-Wl,-rpath,{STACKS}/{stack}/lib")
    write(site / "petsc4py/__init__.py", "import os\n__path__.append(f'{__path__[0]}/' + os.environ['PETSC_ARCH'])")
    program = f"{PYTHON} -c 'from petsc4py import PETSc'"
    assert worlds(run(f"{OMPI5} -n 2 {program}", env={"PETSC_ARCH": "ompi5"}).succeeds()) == TWO
    assert [chosen(program, env={"PETSC_ARCH": stack}) for stack in ("ompi5", "mpich")] == [OMPI5, HYDRA]


def test_an_earlier_import_decides_which_library_mpi4py_gets():
    site = environment()
    extension(site / "h5py/core.so", "ompi5", "-DIDLE", f"-Wl,-rpath,{STACKS}/ompi5/lib")
    write(site / "h5py/__init__.py", "from . import core\n")
    hello = (JOBS / "hello.py").read_text() + "print(MPI.Get_library_version())\n"
    write("data.py", "import json, h5py\n")
    write("first.py", f"import data\n{hello}")
    write("last.py", f"{hello}import data\n")
    write("maybe.py", f"import sys\nif sys.argv[1:]:\n    import h5py\n{hello}")
    assert "Open MPI v5" in run(f"{OMPI5} -n 2 {PYTHON} first.py").succeeds().out

    assert [chosen(f"{PYTHON} {name}.py") for name in ("first", "last")] == [OMPI5, "/usr/bin/mpirun.openmpi"]
    assert worlds(run(f"mpilaunch {OMPI5} -n 2 {PYTHON} first.py").quietly_succeeds()) == TWO
    assert worlds(run(f"mpilaunch {OMPI5} -n 2 {PYTHON} maybe.py h5py").quietly_succeeds()) == TWO


def is_told_only_once_it_happens(start):
    write("job.py", OPTIONAL)
    start("").quietly_succeeds()
    job = start("--mpi").says("rank", 2)
    until(lambda: "fix:" in job.err, job)
    write("go", "")
    assert worlds(job.succeeds()) == ONE * 2
    assert len(re.findall(r"warning: .*-mismatch\]", job.err)) == 1 and "in a trial" not in job.err, job


@pytest.mark.sample(2)
@pytest.mark.parametrize(
    "launch",
    [
        f"mpilaunch -n 2 --as torch --set launcher.command={HYDRA}",
        f"mpilaunch {HYDRA} -n 2",
        f"{HYDRA} -n 2 mpilaunch",
    ],
    ids=["as-torch", "outside", "inside"],
)
def test_an_import_that_may_never_run_is_left_to_the_watch(launch):
    write("job.py", OPTIONAL)
    run(f"{HYDRA} -n 2 python job.py").quietly_succeeds()
    is_told_only_once_it_happens(lambda option: Job(f"{launch} python job.py {option}"))


@pytest.mark.sample(1)
@pytest.mark.parametrize("launch", ["mpilaunch srun -n 2", "srun -n 2 mpilaunch"], ids=["outside", "inside"])
def test_so_it_is_under_srun(freezer, launch):
    cluster = Cluster(freezer).start_slurm()
    write("job.py", OPTIONAL)
    cluster.on("n1", "srun -n 2 python job.py", "alice", "mpich").quietly_succeeds()
    is_told_only_once_it_happens(lambda option: cluster.on("n1", f"{launch} python job.py {option}", "alice", "mpich"))


def test_srun_may_give_its_tasks_another_library(freezer):
    cluster = Cluster(freezer).start_slurm()
    line = f"srun -n 2 --mpi=pmi2 --export=ALL,MPI4PY_LIBMPI={STACKS}/mpich/lib/libmpi.so.12 python $JOBS/hello.py"
    for wrapper in ("", "mpilaunch"):
        assert worlds(cluster.on("n1", f"{wrapper} {line}", "alice").succeeds()) == TWO
