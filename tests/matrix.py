"""Every launcher with every MPI library, bare and wrapped. Its results are the table in docs/startup.md."""

import re
import shlex

from harness import ONE, TWO, Job, run, worlds
from sandbox import STACKS

LIBRARIES = {"ompi4": "Open MPI 4", "ompi5": "Open MPI 5", "mpich": "MPICH", "impi": "Intel MPI"}
LAUNCHERS = {
    "Open MPI 4 mpirun": "/usr/bin/mpirun.openmpi",
    "Open MPI 5 mpirun": f"{STACKS}/ompi5/bin/mpirun",
    "MPICH mpiexec": f"{STACKS}/mpich/bin/mpiexec",
    "Intel mpiexec": f"{STACKS}/impi/bin/mpiexec",
    "srun": "srun",
    **{f"srun --mpi={plugin}": f"srun --mpi={plugin}" for plugin in ("none", "pmi2", "pmix")},
}


def compile_hello(stack, source="hello.c", program="hello"):
    if stack == "ompi4":
        run(f"mpicc.openmpi $JOBS/{source} -o {program}").succeeds()
        return
    headers = STACKS / ("mpich" if stack == "impi" else stack) / "include"  # Intel's wheel has MPICH's ABI, no headers
    lib = STACKS / stack / "lib"
    name = "libmpi.so.40" if stack == "ompi5" else "libmpi.so.12"
    run(f"gcc -I{headers} $JOBS/{source} -o {program} -L{lib} -l:{name} -Wl,-rpath,{lib}").succeeds()


def row(launcher, stack):
    """What happens bare, with mpilaunch outside the launcher, and with it inside the ranks."""
    start = f"{LAUNCHERS[launcher]} -n 2"
    compile_hello(stack)
    results = set()
    for program in ("python $JOBS/hello.py", "./hello"):
        bare = _bare(Job(f"{start} {program}", stack, user="alice").wait())
        lines = (f"mpilaunch {start} {program}", f"{start} mpilaunch {program}")
        results.add((bare, *(_wrapped(Job(line, stack, user="alice").wait(), bare, stack) for line in lines)))
    assert len(results) == 1, f"Python and C differ: {results}"
    return f"| {launcher} | {LIBRARIES[stack]} | {' | '.join(results.pop())} |"


def _bare(job):
    if job.status == 0:
        assert worlds(job) in (TWO, ONE * 2), job
    return "fails" if job.status else "works" if worlds(job) == TWO else "**singletons**"


def _wrapped(job, bare, stack):
    if job.status == 0:
        assert worlds(job) == TWO and "mpilaunch:" not in job.err, job
        return "works" if bare == "works" else "repaired"
    assert bare != "works" and not worlds(job), job
    (rule,) = re.findall(r"mpilaunch: error: .*\[(.+)\]", job.err)
    (fix,) = re.findall(r"fix: .*run: (.*)", job.err)
    assert job.status == 125 or job.argv[0] != "mpilaunch", job
    assert worlds(run(shlex.split(fix), stack, user="alice").succeeds()) == TWO
    return f"`{rule}`"
