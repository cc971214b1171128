"""The hook in a rank's Python must not show, and the job's own Python settings must not act on mpilaunch."""

import os
from pathlib import Path

import pytest

from cluster import Cluster
from harness import MODES, job_environment, run, shell, write
from sandbox import STACKS

GPU_NODE = "mpilaunch -p gpu-node"
PYTHON = f"{STACKS}/mpich/bin/python"
INSIDE = """\
import builtins, faulthandler, os, subprocess, sys
seen = [
    [os.environ.get(name) for name in ("PYTHONPATH", "MPILAUNCH_HOOK")],
    subprocess.getoutput("echo ${PYTHONPATH-unset}"),
    sys.path,
    [getattr(finder, "__name__", type(finder).__name__) for finder in sys.meta_path],
    getattr(sys.modules.get("sitecustomize"), "__file__", None),
    [type(each).__name__ for each in (sys.exit, sys.excepthook, faulthandler.enable, type(builtins.exit).__call__)],
    sys.excepthook is sys.__excepthook__,
    faulthandler.is_enabled(),
    [line for line in open("/proc/self/status") if line.startswith("SigCgt")],
]
os.write(1, f"{seen}\\n".encode())
"""
# Like wandb's: it tells from the hooks whether it has to show the traceback itself.
OWN_HOOK = """\
import sys, traceback
original = sys.excepthook
def hook(*error):
    traceback.print_exception(*error)
    if original is not sys.__excepthook__:
        original(*error)
sys.excepthook = hook
raise ValueError("only once")
"""
EMBEDDING = """
#include <dlfcn.h>
#include <mpi.h>
#include <stdio.h>
int main(void) {
    MPI_Init(0, 0);
    void *python = dlopen("libpython%s.so", RTLD_NOW | RTLD_GLOBAL);
    ((void (*)(void))dlsym(python, "Py_Initialize"))();
    int (*run)(const char *) = dlsym(python, "PyRun_SimpleString");
    run("import sys; sys.path.append('%s'); from mpi4py import MPI");
    run("raise ValueError('survived')");
    ((void (*)(void))dlsym(python, "Py_Finalize"))();
    puts("went on");
    return MPI_Finalize();
}
"""


def same_as_bare(line, wrapper=GPU_NODE, stack="mpich", **options):
    bare = shell(line.format(""), stack, **options).succeeds()
    wrapped = shell(line.format(wrapper), stack, **options).succeeds()
    assert sorted(wrapped.out.splitlines()) == sorted(bare.out.splitlines()) != [], (bare, wrapped)
    return wrapped


@pytest.mark.parametrize("launcher", ["", "mpiexec -n 2"])
@pytest.mark.parametrize(
    "script",
    [
        "export PYTHONPATH=$PYTHONPATH:src; python src/main.py",
        "export PYTHONPATH=${PYTHONPATH:-.}; python src/main.py",
    ],
)
def test_a_script_sees_the_pythonpath_that_it_would_see_bare(launcher, script):
    write("own.py", "print('found')")
    write("src/main.py", "import own")
    write("run.sh", f"#!/bin/bash\n{script}\n")
    same_as_bare(f"{{}} {launcher} ./run.sh")


@pytest.mark.sample(6)
@pytest.mark.parametrize("value", [None, "", ":src", "/a::/b"])
@pytest.mark.parametrize(
    "line",
    [
        "{} python inside.py",
        "{} ./inside.py",
        "{} mpiexec -n 2 python inside.py",
        "mpiexec -n 2 {} python inside.py",
        "{0} mpiexec -n 2 {0} nice python inside.py",
        "{} mpiexec -n 1 python inside.py : -n 1 sh -c 'echo ${{PYTHONPATH-unset}}'",
        "{} mpiexec -n 2 python -E inside.py",
        "{} mpiexec -n 2 shims/python inside.py",
    ],
)
def test_a_program_and_its_children_see_nothing_of_the_hook(line, value):
    write("inside.py", f"#!/usr/bin/env python\n{INSIDE}")
    write("shims/python", f'#!/bin/sh\necho "shim: ${{PYTHONPATH-unset}}"\nexec {PYTHON} "$@"\n')
    same_as_bare(line, f"{GPU_NODE} --set python.abort_on_exception=true", env={"PYTHONPATH": value})


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("program", ["inside.py", "--no-python sh -c 'echo ${{PYTHONPATH-unset}}'"])
def test_torchruns_ranks_see_nothing_of_it(program):
    write("inside.py", INSIDE)
    same_as_bare(f"{{}} torchrun --standalone --nproc-per-node 2 {program}", stack="torch")


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("program", [f"{PYTHON} inside.py", "sh -c 'echo ${PYTHONPATH-unset}'"], ids=["python", "sh"])
@pytest.mark.parametrize("launcher", ["mpirun -H n1,n2", "mpirun -x PYTHONPATH -H n1,n2", "srun -N2"])
def test_ranks_on_other_nodes_see_nothing_of_it(freezer, launcher, program):
    write("inside.py", INSIDE)
    cluster = Cluster(freezer)
    cluster.start_slurm() if "srun" in launcher else cluster.start_sshd()
    bare, wrapped = (
        cluster.on("n1", f"PYTHONPATH=:src {wrapper} {launcher} {program}", "alice").succeeds()
        for wrapper in ("", "mpilaunch")
    )
    assert sorted(wrapped.out.splitlines()) == sorted(bare.out.splitlines()) != []


def test_the_jobs_own_sitecustomize_runs_and_is_the_one_that_is_imported():
    write("lib/sitecustomize.py", "import os; print('own', os.environ['PYTHONPATH'])")
    write("inside.py", INSIDE)
    assert "own lib\n" in same_as_bare("{} python inside.py", env={"PYTHONPATH": "lib"}).out


@pytest.mark.parametrize(
    "line", ["python -m coverage run job.py", "coverage run job.py", "sh -c 'coverage run job.py'"]
)
def test_coverage_counts_only_the_programs_files(line):
    write("job.py", "import sys\nsys.exit(0)\n")
    report = same_as_bare(f"{{}} {line}; coverage report", stack="ompi4").out
    assert "100%" in report.splitlines()[-1] and "sitecustomize" not in report


def test_a_programs_own_exception_hook_prints_once():
    write("job.py", OWN_HOOK)
    for wrapper in ("", GPU_NODE, f"{GPU_NODE} --set python.abort_on_exception=true"):
        job = run(f"{wrapper} python job.py")
        assert (job.status, job.err.count("ValueError: only once")) == (1, 1), job


@pytest.mark.slow
def test_a_program_that_embeds_python_survives_an_exception():
    packages = next(Path(STACKS, "ompi4/lib").glob("python*/site-packages"))
    write("app.c", EMBEDDING % (packages.parent.name.removeprefix("python"), packages))
    run("mpicc.openmpi app.c -o app").succeeds()
    wrapper = f"{GPU_NODE} --set python.abort_on_exception=true"
    assert same_as_bare("{} mpirun -n 2 ./app", wrapper, "ompi4").out == "went on\n" * 2


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("stack", "launch"),
    [
        ("mpich", "-n 2 python"),
        ("impi", "mpirun -n 2 python"),
        ("ompi5", "mpirun -n 2 env A=b timeout 1h python -u"),
        ("torch", "-n 2 python"),
        ("torch", "torchrun --standalone --nproc-per-node 2"),
        ("torch", "python -m torch.distributed.run --standalone --nproc-per-node 2"),
    ],
)
def test_a_rank_that_is_started_directly_tells_of_its_exception(stack, launch):
    start = "import torch.distributed as d; d.init_process_group('gloo'); rank, wait = d.get_rank(), d.barrier"
    if stack != "torch":
        start = "from mpi4py import MPI; rank, wait = MPI.COMM_WORLD.rank, MPI.COMM_WORLD.Barrier"
    write("train.py", f"{start}\nwait()\nif rank: raise FloatingPointError('loss is nan')\nwait()\n")
    job = run(f"{GPU_NODE} {launch} train.py", stack)
    assert job.status == 1 and " first: FloatingPointError: loss is nan at train.py:3" in job.err, job


@MODES
@pytest.mark.parametrize("disabled", [None, "1"])
def test_the_jobs_python_settings_do_not_act_on_mpilaunch(mode, disabled):
    for name in ("enum", "re", "sitecustomize", "usercustomize", "yaml", "mpilaunch"):
        write(f"lib/{name}.py", "raise SystemExit('shadowed')")
    settings = {
        "PYTHONHOME": "/opt/apps/python/3.8",
        "PYTHONPATH": "/mnt/work/lib",
        "PYTHONVERBOSE": "1",
        "PYTHONWARNINGS": "error",
        "PYTHONINSPECT": "1",
        "BASH_FUNC_module%%": "() { echo loaded; }",
        "MPILAUNCH_DISABLE": disabled,
    }
    line = f"{{}} {mode} bash -c 'module; env | grep ^PYTHON'"
    bare = shell(line.replace(mode, "", 1).format(""), env=settings).quietly_succeeds()
    wrapped = shell(line.format(GPU_NODE), env=settings).quietly_succeeds()
    assert sorted(wrapped.out.splitlines()) == sorted(bare.out.splitlines()) and "loaded" in bare.out


@pytest.mark.slow
def test_they_do_not_act_on_its_helpers_or_on_other_nodes(freezer):
    """The stacks take one more run of mpilaunch's interpreter on each node, and the question to n2 another."""
    write("lib/enum.py", "raise SystemExit('shadowed')")
    settings = "PYTHONHOME=/missing PYTHONPATH=/mnt/work/lib"
    wrapper = "mpilaunch --set watch.silence=1s --set watch.deadlock=end"
    line = f"{settings} {wrapper} mpiexec -hosts n1,n2 -n 2 {PYTHON} -E $JOBS/faults.py deadlock"
    job = Cluster(freezer).start_sshd().on("n1", line, "alice", "mpich").wait()
    assert job.status == 124 and "rank 1 is in Recv (faults.py:" in job.err, job


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"PWD": "/elsewhere", "OLDPWD": "/missing", "SHLVL": "7", "_": "x", "LC_ALL": "xx_XX.UTF-8"},
        {"PS1": "$ ", "PS4": "$(touch pwned)", "IFS": "x", "OPTIND": "3", "RANDOM": "4", "UID": "5", "PPID": "6"},
        {
            "SHELLOPTS": "xtrace",
            "BASHOPTS": "extglob",
            "BASH_ENV": "/mnt/work/rc",
            "POSIXLY_CORRECT": "1",
            "TMOUT": "x",
        },
        {"LC_CTYPE": "UTF-8", "LANG": "xx", "a-b": "1", "1x": "a\nb", "HOSTNAME": "", "GLOBIGNORE": "*", "LINENO": "1"},
    ],
    ids=["none", "directories", "shell", "options", "odd"],
)
def test_the_shell_that_starts_mpilaunch_changes_no_variable(variables):
    write("rc", "touch pwned")
    bare = dict(entry.split("=", 1) for entry in run("env -0", env=variables).out.split("\0") if entry)
    disabled = {"MPILAUNCH_DISABLE": "1"}
    assert job_environment(env=variables | disabled) == bare | disabled
    run("mpilaunch true", env=variables).quietly_succeeds()
    assert not os.path.exists("pwned")
