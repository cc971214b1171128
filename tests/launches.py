"""The launches that scripts/record-cases records, each on the real stacks in a machine of its own.

In a line, `mpilaunch` is where the facts are taken. Hardware is synthetic, and so are the variables of
schedulers other than Slurm. A launcher that is named in `stand_ins` is an empty script.
"""

from typing import NamedTuple

import matrix
from mpilaunch.model.enums import Position
from mpilaunch.plan import payload

HELLO = "python $JOBS/hello.py"
OWN_PLACES = "--set tmpdir.mode=private --set shm.dir=/var/tmp"
LONG_TMPDIR = f"mkdir {'x' * 190}; export TMPDIR=$PWD/{'x' * 190};"
TO_DAEMON = payload.encode(payload.Payload(Position.DAEMON, "0123456789ab", "default", {"verify.mode": "never"}))


class Launch(NamedTuple):
    line: str
    stack: str = "ompi5"
    slurm: bool = False
    hardware: tuple = ()
    gpus: int = 0
    stand_ins: tuple = ()


def _matrix():
    for title, launcher in matrix.LAUNCHERS.items():
        name = title.lower().replace("open mpi ", "ompi").replace(" --mpi=", "-").replace(" ", "-")
        for stack in matrix.LIBRARIES:
            slurm = launcher.startswith("srun")
            yield f"{name}-outside-{stack}", Launch(f"mpilaunch {launcher} -n 2 {HELLO}", stack, slurm)
            yield f"{name}-inside-{stack}", Launch(f"{launcher} -n 2 mpilaunch {HELLO}", stack, slurm)


LAUNCHES = {
    **dict(_matrix()),
    **{f"singleton-{stack}": Launch(f"mpilaunch {HELLO}", stack) for stack in matrix.LIBRARIES},
    "singleton-script": Launch("echo '#!/bin/sh' >run.sh; chmod +x run.sh; mpilaunch ./run.sh"),
    "singleton-private": Launch(f"mpilaunch {OWN_PLACES} {HELLO}"),
    "singleton-long-tmpdir": Launch(f"{LONG_TMPDIR} mpilaunch {HELLO}"),
    "singleton-in-singleton": Launch(f"python $JOBS/nest.py mpilaunch {HELLO}", "ompi4"),
    "daemon": Launch(f"mpilaunch --forwarded {TO_DAEMON} -- env orted -mca ess env", "ompi4"),
    "hook": Launch("SLURM_JOB_ID=7 TMPDIR=/tmp mpilaunch slurm task-prolog"),
    # Other nodes
    "hosts-ompi4": Launch(f"mpilaunch mpirun -H n1,n2 {HELLO}", "ompi4"),
    "hosts-ompi5": Launch(f"mpilaunch mpirun -H n1,n2 {HELLO}"),
    "hosts-mpich": Launch(f"mpilaunch mpiexec -hosts n1,n2 {HELLO}", "mpich"),
    "hostfile": Launch(f"mpilaunch mpirun --hostfile hosts {HELLO}"),
    "allocation-ompi5": Launch(f"salloc -Q -N 2 mpilaunch mpirun {HELLO}", slurm=True),
    "allocation-mpich": Launch(f"salloc -Q -N 2 mpilaunch mpiexec {HELLO}", "mpich", slurm=True),
    "allocation-singleton": Launch(f"SLURM_JOB_ID=1 mpilaunch {HELLO}"),
    "allocation-pbs": Launch(f"PBS_JOBID=1 mpilaunch {HELLO}"),
    "unknown-option": Launch(f"mpilaunch {OWN_PLACES} mpirun --invented word -n 2 {HELLO}"),
    "torchrun": Launch("mpilaunch -p gpu-node torchrun --nproc-per-node 2 $JOBS/ddp.py", "torch"),
    "torchrun-two-nodes": Launch("hostname nowhere; PET_NNODES=2 mpilaunch torchrun $JOBS/ddp.py", "torch"),
    "torchrun-with-mpi4py": Launch("mpilaunch torchrun --nproc-per-node 2 $JOBS/hello.py", stand_ins=("torchrun",)),
    "charmrun": Launch(f"mpilaunch {OWN_PLACES} charmrun +n4 ++nodelist hosts /bin/true", stand_ins=("charmrun",)),
    # A transport that the user has chosen is left alone.
    "transport-flag": Launch(f"mpilaunch mpirun --mca pml cm {HELLO}"),
    "transport-exported": Launch(f"mpilaunch mpirun -x FI_PROVIDER=tcp {HELLO}"),
    "transport-libfabric": Launch(f"FI_PROVIDER=tcp mpilaunch {HELLO}"),
    "transport-btl": Launch(f"OMPI_MCA_btl=self,tcp mpilaunch {HELLO}"),
    "transport-provider": Launch(f"OMPI_MCA_mtl_ofi_provider_include=tcp mpilaunch {HELLO}"),
    "transport-ucx-mpich": Launch(f"UCX_TLS=tcp mpilaunch {HELLO}", "mpich"),
    "transport-infiniband": Launch(f"mpilaunch mpirun -n 2 {HELLO}", hardware=("infiniband",)),
    # Containers and submitted jobs get no path that only this job has.
    **{
        f"{name}{ending}": Launch(f"{before} mpilaunch {OWN_PLACES} {command}")
        for name, command in {
            "container": "bwrap --dev-bind / / true",
            "container-ranks": "mpirun -n 2 bwrap --dev-bind / / true",
            "submitted": "sbatch job.sh",
        }.items()
        for ending, before in {"": "", "-long-tmpdir": LONG_TMPDIR}.items()
    },
    "gpus-too-few": Launch("echo 'print(\"nccl\")' >t.py; mpilaunch mpiexec -n 3 python t.py", "mpich", gpus=2),
    "gpus-one-per-rank": Launch("mpiexec -n 1 mpilaunch --set gpus.one_per_rank=true true", "mpich", gpus=2),
}
