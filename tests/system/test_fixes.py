"""Each rule that can be reproduced here: `explain` names it from the bare log, and the fix that it prints works."""

from typing import NamedTuple

import pytest

from harness import TWO, run, shell, ungarbled, worlds, write
from sandbox import STACKS

pytestmark = pytest.mark.slow
HELLO = "python $JOBS/hello.py"
MPIRUN = f"mpirun -n 2 {HELLO}"
DDP = "torchrun --nproc-per-node 1"


class Fix(NamedTuple):
    rule: str
    failing: str
    advice: str  # words of the printed fix
    mended: str  # the same job, after following them; `{}` stands for those words
    stack: str = "ompi4"
    setup: str = ":"


SAMPLE = [
    Fix("mixed-install", MPIRUN, "unset OPAL_PREFIX", "{}; " + MPIRUN, setup=f"export OPAL_PREFIX={STACKS}/ompi5"),
    Fix(
        "run-as-root",
        MPIRUN,
        "--set mpi.allow_root=true",
        "mpilaunch {} " + MPIRUN,
        "ompi5",
        "unset OMPI_ALLOW_RUN_AS_ROOT",
    ),
    Fix(
        "not-enough-slots",
        f"mpirun -H localhost -n 2 {HELLO}",
        "--set mpi.oversubscribe=true",
        f"mpilaunch {{}} mpirun -H localhost -n 2 {HELLO}",
    ),
    Fix("no-network-interface", MPIRUN, "ip link set lo up", "{}; " + MPIRUN, "ompi5", "ip link set lo down"),
    Fix("component-missing", f"OMPI_MCA_btl=nothing {MPIRUN}", "take it out of the _MCA_ variable", MPIRUN),
    Fix(
        "peers-unreachable",
        f"OMPI_MCA_btl=vader {MPIRUN.replace('hello', 'own')}",
        "keep self in btl",
        f"OMPI_MCA_btl=vader,self {MPIRUN.replace('hello', 'own')}",
    ),
    Fix(
        "bad-hostfile",
        f"echo localhost slots= >h; mpirun --hostfile h {HELLO}",
        "HOST slots=N",
        f"echo localhost slots=2 >h; mpirun --hostfile h {HELLO}",
    ),
    Fix(
        "unknown-launcher-option",
        f"mpiexec -x A=1 -n 2 {HELLO}",
        "spell the option its way",
        f"mpiexec -genv A 1 -n 2 {HELLO}",
        "mpich",
    ),
    Fix(
        "program-not-found",
        "mpiexec -n 2 app $JOBS/hello.py",
        "its full path",
        f"mpiexec -n 2 {STACKS}/mpich/bin/{HELLO}",
        "mpich",
    ),
    Fix("workdir-missing", f"mpiexec -wdir /none -n 2 {HELLO}", "-wdir", f"mpiexec {{}} /mnt -n 2 {HELLO}", "mpich"),
]
FURTHER = [
    Fix("no-home", MPIRUN, "set HOME", f"HOME=/ {MPIRUN}", "ompi5", "unset HOME"),
    Fix("nested-mpi-env", MPIRUN, "through mpilaunch", f"mpilaunch {MPIRUN}", setup="export OMPI_UNIVERSE_SIZE=1"),
    Fix("no-ssh-agent", MPIRUN, "OMPI_MCA_plm=^rsh", "{} " + MPIRUN, setup="mount --bind /dev/null /usr/bin/ssh"),
    Fix(
        "pmix-psec",
        f"mpirun -n 2 env PMIX_SECURITY_MODE=munge,native {HELLO}",
        "PMIX_MCA_psec=native",
        f"{{}} mpirun -n 2 env PMIX_SECURITY_MODE=munge,native {HELLO}",
        "ompi5",
    ),
    Fix(
        "shm-too-small",
        MPIRUN,
        "enlarge /dev/shm",
        f"mount -o remount,size=1g /dev/shm; {MPIRUN}",
        "mpich",
        "mount -o remount,size=64k /dev/shm",
    ),
    Fix(
        "tmpdir-unusable",
        MPIRUN,
        "set TMPDIR",
        f"TMPDIR=/tmp {MPIRUN}",
        setup="mount -t tmpfs -o ro x /var/tmp; export TMPDIR=/var/tmp",
    ),
    Fix(
        "tmpdir-too-long",
        f"mkdir {'x' * 99}; TMPDIR=$PWD/{'x' * 99} python $JOBS/manager.py",
        "at most 73 bytes",
        f"mkdir {'x' * 63}; TMPDIR=$PWD/{'x' * 63} python $JOBS/manager.py && {MPIRUN}",
    ),
    Fix(
        "cma-denied",
        "./deny mpirun -n 2 python $JOBS/bulk.py",
        "OMPI_MCA_btl_vader_single_copy_mechanism=none",
        f"{{}} ./deny mpirun -n 2 python $JOBS/bulk.py && {MPIRUN}",
        setup="gcc -o deny $JOBS/deny_cma.c",
    ),
    Fix(
        "binding-failed",
        f"mpirun --oversubscribe --bind-to core -n $(($(nproc) + 1)) {HELLO}",
        "--bind-to none",
        f"mpirun --oversubscribe {{}} -n $(($(nproc) + 1)) true && {MPIRUN}",
    ),
    Fix("invalid-parameter", f"OMPI_MCA_btl=self,^tcp {MPIRUN}", "correct the setting", f"OMPI_MCA_btl=^tcp {MPIRUN}"),
    Fix("fabric-unavailable", f"UCX_TLS=rc {MPIRUN}", "unset UCX_TLS", f"export UCX_TLS=rc; {{}}; {MPIRUN}", "mpich"),
    Fix(
        "module-missing",
        f"mpirun -n 2 {STACKS}/product/bin/{HELLO}",
        "name the interpreter by its full path",
        f"mpirun -n 2 {STACKS}/ompi4/bin/{HELLO}",
    ),
    Fix(
        "master-port-in-use",
        f"{DDP} --master-port 29500 $JOBS/ddp.py",
        "--standalone",
        f"{DDP} {{}} $JOBS/ddp.py",
        "torch",
        "python -m http.server 29500 >/dev/null 2>&1 & until ss -Hltn | grep -q 29500; do sleep 0.05; done",
    ),
    Fix(
        "local-rank-argument",
        "python -m torch.distributed.launch --nproc-per-node 1 strict.py",
        "start it with torchrun",
        f"{DDP} strict.py",
        "torch",
        "(echo 'import argparse; argparse.ArgumentParser().parse_args()'; cat $JOBS/ddp.py) >strict.py",
    ),
    Fix(
        "backend-missing",
        f"sed s/gloo/nccl/ $JOBS/ddp.py >n.py; {DDP} n.py",
        "use the gloo backend",
        f"{DDP} $JOBS/ddp.py",
        "torch",
    ),
]


@pytest.mark.parametrize(
    "fix", [*SAMPLE, *(pytest.param(each, marks=pytest.mark.exhaustive) for each in FURTHER)], ids=lambda fix: fix.rule
)
def test_the_printed_fix_works(fix):
    write("/mnt/jobs/own.py", "from mpi4py import MPI\nMPI.COMM_SELF.sendrecv(1, 0)\nimport hello\n")
    bare = ungarbled(shell, f"{fix.setup}\n{fix.failing}", fix.stack)
    write("log", bare.out + bare.err)
    found = run("mpilaunch explain --json log").json["findings"]
    assert [each["rule"] for each in found[:1]] == [fix.rule], bare
    assert fix.advice in found[0]["fix"]
    mended = shell(f"{fix.setup}\n{fix.mended.replace('{}', fix.advice)}", fix.stack).succeeds()
    assert worlds(mended) == TWO or "weights" in mended.out, mended
