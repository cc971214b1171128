"""Each kind of failure, made for real. `explain` names it from the bare output, and wrapped it is gone or named."""

import os
import time
from pathlib import Path
from typing import NamedTuple

import pytest

from batch import SLURMD
from cluster import Cluster
from harness import files, kill, named, run, shell, ungarbled, until, write
from sandbox import STACKS

pytestmark = pytest.mark.slow
HELLO = "python $JOBS/hello.py"
STEP = "export SLURM_JOB_ID=1 SLURM_JOBID=1 SLURM_NODELIST=head SLURM_STEP_ID=0"
REPAIRED, NAMED = "repaired", "named"
SPAWN = "import multiprocessing as m, os; c = m.get_context('spawn'); lock = c.Lock(); os.system('rm /dev/shm/sem.*')"
X_SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 6001))
open("up", "w").close()
why = b"Authorization required, but no authorization protocol specified\\n"
while True:
    with server.accept()[0] as client:
        client.recv(99)
        client.send(bytes([0, len(why), 11, 0, 0, 0, len(why) // 4, 0]) + why)
"""


class Case(NamedTuple):
    rule: str
    outcome: str
    command: str
    setup: str = ":"
    stack: str = "ompi4"
    options: str = ""
    user: str = "root"


CASES = [
    Case("launcher-mismatch", NAMED, f"mpirun.mpich -n 2 {HELLO}"),
    Case("srun-pmi-mismatch", NAMED, HELLO, f"{STEP} SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=2"),
    Case("singleton-in-slurm-step", REPAIRED, HELLO, STEP),
    Case("nested-mpi-env", REPAIRED, f"mpirun -n 2 {HELLO}", "export OMPI_UNIVERSE_SIZE=1"),
    Case("mixed-install", NAMED, HELLO, f"export OPAL_PREFIX={STACKS}/ompi5"),
    Case("run-as-root", NAMED, f"mpirun -n 2 {HELLO}", "unset OMPI_ALLOW_RUN_AS_ROOT"),
    Case("no-home", REPAIRED, HELLO, "unset HOME", "ompi5"),
    Case("not-enough-slots", NAMED, "mpirun -n 2000 true", stack="ompi5"),
    Case(
        "no-ssh-agent",
        REPAIRED,
        HELLO,
        f"mkdir -p b; ln -sf /usr/bin/orted b; PATH=$PWD/b:{STACKS}/bin:{STACKS}/ompi4/bin",
    ),
    Case(
        "remote-daemon-missing",
        NAMED,
        "mpirun --mca plm_rsh_agent $PWD/agent -H other true",
        """printf '#!/bin/sh\\nshift; PATH=/none /bin/bash -c "$*"' >agent; chmod +x agent""",
        options="--set nodes.wrap=false",
    ),
    Case(
        "pmix-gds",
        REPAIRED,
        f"mpirun -n 2 sh -c 'find $PMIX_SERVER_TMPDIR -name dstore_sm.lock -delete; {HELLO}'",
        options="--set env.default.PMIX_MCA_gds=hash",
    ),
    Case("pmix-psec", NAMED, f"mpirun -n 2 env PMIX_SECURITY_MODE=munge {HELLO}"),
    Case("shm-too-small", NAMED, f"{HELLO}; exit", "mount -o remount,size=64k /dev/shm", "mpich"),
    Case(
        "tmpdir-too-long",
        REPAIRED,
        "python $JOBS/manager.py",
        f"export TMPDIR=$PWD/{'x' * 100}; mkdir -p $TMPDIR",
    ),
    Case("tmpdir-unusable", NAMED, f"mpirun -n 2 {HELLO}", "mount -t tmpfs -o ro x /var/tmp; export TMPDIR=/var/tmp"),
    Case("cma-denied", REPAIRED, "mpirun -n 2 python $JOBS/bulk.py", "gcc -o deny $JOBS/deny_cma.c; AROUND=./deny"),
    Case(
        "cma-denied",
        REPAIRED,
        "mpirun -n 2 python $JOBS/bulk.py",
        "gcc -o deny $JOBS/deny_cma.c; AROUND=./deny",
        "mpich",
    ),
    Case("hwloc-gl", REPAIRED, HELLO, "[ -e up ] || python x.py & until [ -e up ]; do sleep 0.05; done"),
    Case("no-network-interface", NAMED, f"mpirun -n 2 {HELLO}", "ip link set lo down", "ompi5"),
    Case(
        "thread-oversubscription",
        REPAIRED,
        "mpirun.mpich -n $(nproc) prlimit --nproc=1 python -c 'import numpy'",
        stack="ompi5",
        options="-p gpu-node",
        user="alice",
    ),
    Case("nofile-low", REPAIRED, "python $JOBS/loader.py many", "ulimit -Sn 128", "torch", "-p cpu-node"),
    Case(
        "master-port-in-use",
        NAMED,
        "torchrun --master-port 29500 --no-python true",
        "python -m http.server 29500 2>/dev/null & until ss -Hltn | grep -q 29500; do sleep 0.05; done",
        "torch",
    ),
]


def explained(job):
    write("log", job.out + job.err)
    return [each["rule"] for each in run("mpilaunch explain --json log").json["findings"]]


@pytest.mark.sample(10)
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.rule}-{case.stack}")
def test_failure(case):
    write("x.py", X_SERVER)
    bare, wrapped = (
        ungarbled(shell, f"{case.setup}\n$AROUND {wrapper} {case.command}", case.stack, case.user)
        for wrapper in ("", f"mpilaunch {case.options}")
    )
    assert case.rule in explained(bare)[: 2 if case.rule == "singleton-in-slurm-step" else 1], bare
    if case.outcome == REPAIRED:
        wrapped.quietly_succeeds()
    else:
        assert f"[{case.rule}]" in wrapped.err, wrapped
        assert case.rule in explained(wrapped)


def test_session_dir_race():
    """The race is forced: one launch is stopped between making the shared directory and its own."""

    def race(wrapper):
        trace = write("trace", "")
        stop = f"strace -o {trace} -e trace=mkdir -e inject=mkdir:when=3:signal=STOP"
        job = shell(f"{wrapper} {stop} mpirun -n 1 true")
        # The process's state cannot tell: strace stops it for a moment at every system call.
        until(lambda: "stopped by SIGSTOP" in trace.read_text() or job.status is not None)
        stopped = named("mpirun")
        shell(f"{wrapper} mpirun -n 1 true").succeeds()
        for process in stopped if job.status is None else ():
            process.resume()
        return job.wait()

    assert explained(race(""))[0] == "session-dir-race"
    assert race("mpilaunch").succeeds().err in ("", "mpirun: Forwarding signal 18 to job\n")  # the test's own CONT


def test_vader_unlink_warning():
    def cleaned_by(cleaner):
        write("go", "")
        job = shell("mpirun -n 2 python $JOBS/hold.py go").says("ready", 2)
        shell(f"{cleaner}; echo exit >go").succeeds()
        return job

    bare = ungarbled(cleaned_by, "rm /dev/shm/*").succeeds()
    assert ("unlink(2)" in bare.err, explained(bare)) == (True, ["vader-unlink-warning"])
    cleaned_by("mpilaunch clean --older-than 0").quietly_succeeds()


def test_remove_ipc():
    """logind's deletion is imitated, and so are the files that show that it runs."""
    job = run(["python", "-c", f"{SPAWN}; c.Process(target=id, args=(lock,)).start()"])
    until(lambda: "SemLock" in job.err)
    assert explained(job)[0] == "remove-ipc"
    os.makedirs("/run/systemd/seats")
    doctor = f"env PATH=/none {STACKS}/bin/mpilaunch doctor"
    assert "[remove-ipc]" in run(doctor, user="alice").succeeds().out
    assert "[remove-ipc]" not in run(doctor).succeeds().out


def test_shm_leftovers():
    shell("mount -o remount,size=96m /dev/shm").succeeds()
    fill = "import torch; torch.ones(15 * 2**20).share_memory_()"
    keep = "import mmap, os; fd = os.open('/dev/shm/nccl-abcdef', os.O_CREAT | os.O_RDWR); os.write(fd, bytes(2**26))"
    run(["python", "-c", keep]).succeeds()
    assert "shm-leftovers" in explained(run(["python", "-c", fill], "torch"))
    assert "take up 64 MiB [shm-leftovers]" in run("mpilaunch doctor").out
    run("mpilaunch clean --older-than 0").succeeds()
    run(["python", "-c", fill], "torch").quietly_succeeds()


def test_the_doctors_advice_frees_what_it_counted_and_nothing_else():
    failed = "mpilaunch --set tmpdir.mode=private sh -c 'touch $TMPDIR/checkpoint; echo $TMPDIR/checkpoint; exit 1'"
    checkpoint = run(failed).out.strip()
    dead, live = (write(f"/dev/shm/nccl-{name}", "x" * 4096, 0o600) for name in ("abcdef", "ghijkl"))
    with open(live):
        for path in files():
            os.utime(path, (time.time() - 120,) * 2)
        fixes = {each["rule"]: each["fix"] for each in run("mpilaunch doctor --json").json["findings"]}
        run(fixes["shm-leftovers"].split("`")[1]).succeeds()
    assert (dead.exists(), live.exists(), os.path.exists(checkpoint)) == (False, True, True)


def test_hostname_unresolvable():
    shell("hostname nowhere").succeeds()
    line = "torchrun --nproc-per-node 1 $JOBS/ddp.py"
    bare = shell(f"exec {line}", "torch")
    until(lambda: "gai error" in bare.err, bare)
    bare.kill_tree()
    assert explained(bare)[0] == "hostname-unresolvable"
    assert "weights" in shell(f"mpilaunch {line}", "torch").succeeds().out


def test_sighup_despite_nohup():
    line = "nohup mpilaunch torchrun --no-python sh -c 'touch up; sleep 99' >log.txt 2>&1"
    terminal = shell(f'exec script -qc "{line}" /dev/null', "torch", stdin=os.pipe()[0])
    until(Path("up").exists, terminal)
    assert "[sighup-despite-nohup]" in Path("log.txt").read_text()
    kill(named("script"))
    until(lambda: not named("mpilaunch"), Path("log.txt").read_text)
    found = run("mpilaunch explain --json log.txt").json["findings"][0]
    assert (found["rule"], "got signal: 1" in found["message"]) == ("sighup-despite-nohup", True)


def test_oom_kill(memory_cgroup):
    hog = "mpirun -n 1 python -c 'b\"x\" * 2**30'"
    bare, wrapped = (shell(f"echo $$ >{memory_cgroup}/cgroup.procs; {w} {hog}").wait() for w in ("", "mpilaunch"))
    assert explained(bare) == ["oom-kill"]
    assert (bare.status, wrapped.status) == (137, 137)
    assert "killed 1 process in the job's cgroup for want of memory [oom-kill]" in wrapped.err
    assert "256 MiB" in wrapped.err
    assert "oom-kill" not in run(["mpilaunch", "sh", "-c", "kill -9 $$"]).err, "signal 9 alone is no proof"


def test_slurm_nested(freezer):
    Cluster(freezer).start_slurm(affinity=True, slurmd_environment=SLURMD)
    # What a step on CPUs that this node lacks would have exported.
    outer = "SLURM_STEP_ID=0 SLURM_CPU_BIND=quiet,mask_cpu:0x100000000 SLURM_CPU_BIND_LIST=0x100000000"
    assert explained(shell(f"{outer} srun -c 2 true").wait())[0] == "slurm-nested"
    shell(f"{outer} mpilaunch srun -c 2 true").quietly_succeeds()
    rivals = "SLURM_MEM_PER_CPU=10 SLURM_MEM_PER_NODE=10"
    assert explained(shell(f"{rivals} srun true").wait()) == ["slurm-nested"]
    assert "rival memory variables [slurm-nested]" in shell(f"{rivals} mpilaunch srun true").wait().err


def test_wrong_interface(freezer):
    cluster = Cluster(freezer).start_sshd()
    for name in ("n1", "n2"):
        bridge = "ip link add docker0 type bridge; ip link add v type veth; ip link set v master docker0 up"
        cluster.on(name, f"{bridge}; ip link set veth0 up; ip addr add 172.17.0.1/16 dev docker0").succeeds()
        cluster.on(name, "ip link set docker0 up").succeeds()
    line = f"mpirun -H n1,n2 {{}} {STACKS}/ompi4/bin/python $JOBS/bulk.py"
    job = cluster.on("n1", "mpilaunch " + line.format(""), "alice")
    until(lambda: "unexpected" in job.err or "another" in job.err, job)
    write("log", "\n".join(each for each in job.err.splitlines() if not each.startswith("mpilaunch:")))
    assert run("mpilaunch explain --json log").json["findings"][0]["rule"] == "wrong-interface"
    fix = job.err.partition("fix: add: ")[2].splitlines()[0]
    job.kill_tree()
    assert "received" in cluster.on("n1", "mpilaunch " + line.format(fix), "alice").quietly_succeeds().out
