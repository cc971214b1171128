"""Failures from public reports, made for real: first bare, then wrapped, and then with the fix that was printed."""

import os
import re
import shutil
from pathlib import Path

import pytest

from cluster import Cluster
from harness import ONE, TWO, add_interface, printed_to, run, shell, ungarbled, until, worlds, write
from sandbox import STACKS, tmpfs

pytestmark = pytest.mark.slow
HELLO = "python $JOBS/hello.py"
FURTHER = pytest.mark.exhaustive


def piped(line, *arguments, **options):
    """With no log file for a post-mortem to read."""
    return shell(f"set -o pipefail; {line} 2>&1 | cat", *arguments, **options).wait()


def fix_of(text, rule):
    return re.search(rf"\[{rule}\]\n(?:.*\n)*?.*fix: (.*)", text)[1]


def explained(job):
    write("log", job.out + job.err)
    return run("mpilaunch explain --json log").json["findings"]


def test_an_interface_that_the_node_lacks():
    line, variables = "torchrun --nproc-per-node 1 $JOBS/ddp.py", {"GLOO_SOCKET_IFNAME": "eth0"}
    bare = run(line, "torch", env=variables)
    assert (bare.status, explained(bare)[0]["rule"]) == (1, "no-such-device")
    job = piped(f"mpilaunch {line}", "torch", env=variables)
    assert "GLOO_SOCKET_IFNAME names eth0, which head does not have [no-such-device]\nmpilaunch:   it has lo" in job.out
    fix = fix_of(job.out, "no-such-device").partition(",")[0]
    assert "weights" in shell(f"{fix}; mpilaunch {line}", "torch", env=variables).succeeds().out


def test_nccls_interface_is_named_only_for_a_job_that_uses_nccl():
    """This PyTorch has no NCCL, so the programs only name it, or repeat its words."""
    variables = {"NCCL_SOCKET_IFNAME": "eth,ib"}
    named = "NCCL_SOCKET_IFNAME names eth, ib, which head does not have"
    assert named in run("mpilaunch python -c 'backend = \"nccl\"'", env=variables).succeeds().err
    run("mpilaunch python -c pass", env=variables).quietly_succeeds()
    assert "mpilaunch" not in piped("mpilaunch python -c 1/0", env=variables).out
    failure = "raise RuntimeError('Last error:\\nBootstrap : no socket interface found')"
    assert named in piped(f'mpilaunch python -c "{failure}"', env=variables).out


@pytest.mark.parametrize("stack", ["ompi5", pytest.param("ompi4", marks=FURTHER)])
def test_ucx_without_a_fabric(stack):
    line, variables = f"mpirun -n 2 {HELLO}", {"OMPI_MCA_pml": "ucx"}
    assert not worlds(run(line, stack, env=variables))
    job = run(f"mpilaunch {line}", stack, env=variables)
    assert "MPI starts once you remove OMPI_MCA_pml=ucx" in job.err, job
    assert "this node has no fabric" in job.err
    assert worlds(shell(f"{fix_of(job.err, 'startup-failure')}; {line}", stack, env=variables).succeeds()) == TWO


def test_a_parameter_of_version_4():
    line, variables = f"mpirun -n {os.cpu_count() + 1} true", {"OMPI_MCA_rmaps_base_oversubscribe": "1"}
    run(line, "ompi4", env=variables).succeeds()
    assert "not enough slots" in run(line, "ompi5", env=variables).err
    job = piped(f"mpilaunch {line}", "ompi5", env=variables)
    assert job.out.count("Open MPI 5 ignores OMPI_MCA_rmaps_base_oversubscribe") == 1, job
    shell(f"{fix_of(job.out, 'parameter-ignored')}; mpilaunch {line}", "ompi5", env=variables).quietly_succeeds()
    run("mpilaunch mpirun -n 1 true", "ompi5", env=variables).quietly_succeeds()


def test_mpi4py_without_its_library():
    shell("for f in $(realpath /usr/lib/*/libmpi{,ch}.so* | sort -u); do mount --bind /dev/null $f; done").succeeds()
    bare = run(HELLO)
    assert (bare.status, explained(bare)[0]["rule"]) == (1, "mpi-library-missing")
    doctor = run("mpilaunch doctor")
    assert (doctor.status, "error: mpi4py is installed, but the MPI library" in doctor.out) == (1, True), doctor
    assert fix_of(doctor.out, "mpi-library-missing").startswith("pip install mpich")
    assert piped(f"mpilaunch {HELLO}").out.startswith("mpilaunch: warning: mpi4py is installed, but the MPI library")
    # The tests have no network. That command's result is this stack, with the same mpi4py.
    assert worlds(run(HELLO, "mpich").succeeds()) == ONE


def test_a_notebook_server_under_mpiexec():
    """The stack that has Jupyter gets MPICH's library."""
    variables = {"MPI4PY_LIBMPI": f"{STACKS}/mpich/lib/libmpi.so.12", "JUPYTER_PATH": "/mnt/work"}
    shutil.copytree("/mnt/configs/jupyter", "kernels/mpilaunch")
    launch = f"{STACKS}/mpich/bin/mpiexec -n 1"
    write("server.py", "import subprocess, sys\nsys.exit(subprocess.run(sys.argv[1:]).returncode)")
    bare = run(f"{launch} python server.py {HELLO}", env=variables)
    assert (worlds(bare), explained(bare)[0]["rule"]) == ([], "pmi-fd-closed")
    assert run(f"{launch} python $JOBS/notebook.py", env=variables).succeeds().out.split()[0] == "1"
    several = run(f"{STACKS}/mpich/bin/mpiexec -n 2 python server.py mpilaunch {HELLO}", env=variables)
    assert (worlds(several), "[pmi-fd-closed]" in several.err) == ([], True), "two ranks must not become singletons"


def test_slurm_steps(freezer):
    cluster = Cluster(freezer).start_slurm()

    def batch(line):
        script = f"export PATH={STACKS}/bin:{STACKS}/ompi4/bin:$PATH\n{line} 2>&1 | cat\necho END"
        write("job.sh", f"#!/bin/bash\n{script}\n")
        Path("out").unlink(missing_ok=True)
        cluster.on("n1", "sbatch -Q -o out --export=NONE job.sh", "alice").succeeds()
        return until(lambda: "END" in (text := printed_to("out")) and text)

    assert "No such file" in batch("srun python -V")
    said = batch("mpilaunch srun python -V")
    assert "with SLURM_EXPORT_ENV=NONE, srun does not pass on PATH; give it --export=ALL" in said
    assert "PATH did not arrive" in said
    assert batch(f"mpilaunch srun {fix_of(said, 'nodes-differ').removeprefix('add: ')} python -V").startswith(
        "Python 3"
    )

    outer = "srun -Q -w n2 -n 1 -c 4"
    bare = cluster.on("n1", f"{outer} timeout 2 srun true", "alice").wait()
    assert bare.status == 124
    job = cluster.on("n1", f"mpilaunch {outer} sh -c 'srun true'", "alice")
    until(lambda: "[slurm-step-waits]" in job.err and "fix: " in job.err, job)
    assert "--overlap" in fix_of(job.err, "slurm-step-waits")
    cluster.on("n1", "scancel -u alice").succeeds()
    cluster.on("n1", f"mpilaunch {outer} sh -c 'srun --overlap true'", "alice").quietly_succeeds()


@FURTHER
def test_a_step_that_only_waits_its_turn_is_left_in_peace(freezer):
    cluster = Cluster(freezer).start_slurm()
    steps = "srun -Q -n 1 -c 4 sleep 6 & srun -Q -n 1 -c 4 sleep 6; wait"
    cluster.on("n1", f"salloc -Q -w n1 -n 4 mpilaunch sh -c '{steps}'", "alice").quietly_succeeds()


def build_with_library():
    write("solver.c", "int solve(void) { return 0; }")
    write("app.c", "int solve(void); int main(void) { return solve(); }")
    shell("mkdir lib; gcc -shared -fPIC -o lib/libsolver.so solver.c; gcc -o app app.c -Llib -lsolver").succeeds()


@pytest.mark.parametrize("stack", ["ompi5", pytest.param("ompi4", marks=FURTHER)])
def test_what_another_node_lacks(freezer, stack):
    cluster = Cluster(freezer).start_sshd()
    build_with_library()
    variables = {"LD_LIBRARY_PATH": "/mnt/work/lib", "DATA_ROOT": "/mnt", "UNUSED": "1"}

    def launch(words, wrapper="mpilaunch"):
        return cluster.on(
            "n1", f"set -o pipefail; {wrapper} mpirun -H n1,n2 {words} 2>&1 | cat", "alice", stack, variables
        ).wait()

    assert launch("./app", "").status == 127
    job = launch("./app")
    assert job.status == 127
    assert "on n2, libsolver.so does not load: LD_LIBRARY_PATH did not arrive" in job.out, job
    assert launch(fix_of(job.out, "nodes-differ").removeprefix("add: ") + " ./app").succeeds().out == ""

    write("read.py", "import os\nos.environ['DATA_ROOT']")
    job = launch("/usr/bin/python3 read.py")
    assert "on n2, DATA_ROOT did not arrive" in job.out, job
    assert fix_of(job.out, "nodes-differ") == "add: -x DATA_ROOT"
    cluster.on("n1", "touch /tmp/input").succeeds()
    assert "on n2, /tmp/input is missing" in launch("cat /tmp/input").out
    assert "mpilaunch" not in launch("false").out, "a job that fails for a reason of its own"


# A rank that fails in its first moment may be gone before the agent on its node has seen it.
RAISES_WHEN_FOLLOWED = """
import glob, os, sys, time

def notes(pid):
    found = set()
    for path in glob.glob(f"/proc/{pid}/fd/*"):
        try:
            if "mpilaunch-notes" in os.readlink(path):
                found.add(path)
        except OSError:
            pass
    return found

if os.uname()[1] == "n2":
    while notes("[0-9]*") == notes(os.getpid()):
        time.sleep(0.02)
    raise RuntimeError(sys.argv[1])
"""


def test_differences_are_not_blamed_for_a_programs_own_fault(freezer):
    cluster = Cluster(freezer).start_sshd()
    variables = {"NCCL_DEBUG": "INFO", "NCCL_IB_DISABLE": "1", "UCX_TLS": "tcp,self"}
    write("bug.py", RAISES_WHEN_FOLLOWED)
    write("save.sh", "test $(uname -n) = n1 && exec touch $1 saved\nuntil test -e saved; do sleep 0.05; done\nexit 3")

    def said(words, wrapper="mpilaunch"):
        line = f"touch /tmp/notes; {wrapper} mpirun -H n1,n2 {words} 2>&1 | cat"
        return cluster.on("n1", line, "alice", "ompi4", variables).wait().out

    assert "nodes-differ" not in said("/usr/bin/python3 bug.py shapes /tmp/notes")
    # Without an agent on its node, nobody sees its exception.
    write("at_once.py", "import os\nassert os.uname()[1] != 'n2'")
    unseen = said("/usr/bin/python3 at_once.py /tmp/notes", "mpilaunch --set nodes.wrap=false")
    assert "AssertionError" in unseen and "nodes-differ" not in unseen, unseen
    assert "nodes-differ" not in said("sh save.sh /tmp/result")
    assert fix_of(said("/usr/bin/python3 bug.py 'NCCL gave up'"), "nodes-differ") == "add: -x NCCL_IB_DISABLE"


def test_a_small_step_is_compared_only_on_its_own_nodes(freezer):
    cluster = Cluster(freezer).start_slurm()
    cluster.on("n1", "touch /tmp/input").succeeds()

    def said(options):
        return cluster.on("n1", f"salloc -Q -N 2 mpilaunch srun {options} grep x /tmp/input", "alice").wait().err

    assert "nodes-differ" not in said("-N 1 -n 1 -w n1")
    assert "nodes-differ" not in said("-n 1")
    assert "on n2, /tmp/input is missing" in said("-N 1 -n 1 -w n2")


@FURTHER
def test_a_host_that_the_job_does_not_need_is_left_alone(freezer):
    cluster = Cluster(freezer).start_sshd()
    line = "mpilaunch --set verify.timeout=2s mpiexec -hosts n1,n2,nowhere -n 2 sleep 5"
    cluster.on("n1", line, "alice", "mpich").quietly_succeeds()


@pytest.mark.parametrize("stack", ["ompi4", pytest.param("ompi5", marks=FURTHER), "mpich"])
def test_each_step_of_reaching_a_node(freezer, stack):
    cluster = Cluster(freezer).start_sshd()
    option = "-hosts" if stack == "mpich" else "-H"

    def said(hosts, more=""):
        job = cluster.on("n1", f"mpilaunch mpiexec {more} {option} n1,{hosts} true 2>&1 | cat", "alice", stack).wait()
        return "".join(re.findall(r"mpilaunch: .*\n", job.out))

    assert said("n2") == ""
    assert "cannot start on nowhere: the name does not resolve" in said("n2,nowhere")
    assert re.search(r"cannot start on head: the login fails.*\n.*Connection refused", said("head"))
    # n2 can answer a login, but can open no connection of its own.
    cluster.on("n2", "ip rule add pref 1 sport 22 lookup main; ip rule add pref 2 to 10.77.0.11 prohibit").succeeds()
    assert "the way back to n1 fails [no-way-back]" in said("n2")
    daemon = {"ompi4": "/usr/bin/orted", "ompi5": f"{STACKS}/ompi5/bin/prted"}.get(
        stack, f"{STACKS}/mpich/bin/hydra_pmi_proxy"
    )
    cluster.on("n2", f"mount --bind /dev/null {daemon}").succeeds()
    assert "cannot start on n2: the login works, but the daemon is missing" in said("n2")


def test_a_launcher_that_waits_for_a_node_is_told_why(freezer):
    cluster = Cluster(freezer).start_sshd()
    # Packets for the first node's other ports vanish, as behind a firewall.
    rules = "ip rule add pref 1 sport 22 lookup main; ip rule add pref 2 lookup 9"
    cluster.on("n2", f"ip route add 10.77.0.11 via 10.77.0.1 table 9; {rules}").succeeds()
    job = cluster.on("n1", "mpilaunch --set verify.timeout=6s mpiexec -hosts n1,n2 true", "alice", "mpich")
    until(lambda: "the way back to n1 fails [no-way-back]" in job.err, job)
    assert job.status is None


@pytest.mark.parametrize("flags", ["-O0", "-O2 -fstack-clash-protection", pytest.param("-O2", marks=FURTHER)])
def test_an_array_that_is_larger_than_the_stack(flags):
    shell(f"gcc {flags} -DMEGABYTES=32 -o app $JOBS/big_frame.c; gcc -DMEGABYTES=1 -o bug $JOBS/big_frame.c").succeeds()
    limit = "ulimit -Ss 8192;"
    assert piped(f"{limit} ./app").status == 139
    for launcher, stack in (("", "ompi4"), ("mpirun -n 2", "ompi4"), ("mpiexec -n 2", "mpich")):
        job = ungarbled(piped, f"{limit} mpilaunch {launcher} ./app", stack)
        assert "the stack is limited to 8 MiB (ulimit -s)" in job.out, job
    if os.uname().machine == "x86_64":
        option = re.match(r"add (--set \S+),", fix_of(job.out, "stack-limit"))[1]
        assert "filled" in piped(f"{limit} mpilaunch {option} mpirun -n 2 ./app").succeeds().out
    assert "[stack-limit]" not in piped(f"{limit} mpilaunch ./bug null").out


def test_a_crashed_jobs_own_segments_are_named_and_kept():
    write("/dev/shm/older", "x")
    code = "import _posixshmem as p, os; os.write(p.shm_open('/solver-7', os.O_CREAT | os.O_RDWR), bytes(2**22))"
    job = piped(f'mpilaunch python -c "{code}; os.abort()"')
    assert "/dev/shm/solver-7 (4 MiB)" in job.out, job
    assert "older" not in job.out
    assert os.path.getsize("/dev/shm/solver-7") == 2**22
    os.unlink("/dev/shm/solver-7")
    assert piped(f'mpilaunch python -c "{code}"').succeeds().out == ""


def test_a_singleton_of_open_mpi_5_spawns_as_root():
    add_interface()
    variables = {"OMPI_ALLOW_RUN_AS_ROOT": None, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": None}
    job = run("mpilaunch python $JOBS/spawn.py", "ompi5", env=variables)
    assert "attempt to run as root" in job.err
    option = fix_of(job.err, "run-as-root").rpartition(" or ")[2]
    assert "answer 42" in run(f"mpilaunch {option} python $JOBS/spawn.py", "ompi5", env=variables).succeeds().out


def test_doctor_tells_what_would_fail_bare():
    variables = {"TMPDIR": "/mnt/work/".ljust(104, "x"), "PATH": f"{STACKS}/bin"}
    os.mkdir(variables["TMPDIR"])
    assert "AF_UNIX path too long" in run("/usr/bin/python3 $JOBS/manager.py", env=variables).err
    tmpfs("/dev/shm", "size=64m")
    report = run("mpilaunch doctor -p gpu-node", env=variables).succeeds().out
    assert re.search(r"TMPDIR has 104 bytes.*\n  mpilaunch repairs it", report), report
    assert "/dev/shm has only 64 MiB free, and the profile wants 512 MiB [shm-too-small]" in report


def test_a_post_mortem_needs_no_log_file():
    write("task.py", "raise RuntimeError('received 0 items of ancdata')")
    for launcher in ("", "mpirun -n 2"):
        job = piped(f"mpilaunch {launcher} python task.py")
        assert (job.status, job.out.count("[nofile-low]")) == (1, 1), job
    assert "mpilaunch" not in piped("mpilaunch python -c 1/0").out
    write("caught.py", "try:\n    import task\nexcept RuntimeError:\n    raise SystemExit(3)")
    assert piped("mpilaunch python caught.py").out == ""


def test_what_a_post_mortem_does_not_repeat():
    write(
        "task.py",
        "import os, sys\nsys.excepthook = lambda *_: None\n"
        "raise OSError('\\x1b]0;x AF_UNIX path too long http://a:b@c ' + os.environ['A_TOKEN'])",
    )
    job = piped("mpilaunch python task.py", env={"A_TOKEN": "sesame"})
    assert 'the job said "OSError: \\x1b]0;x AF_UNIX path too long http://(hidden)@c (hidden)" [' in job.out, job
    assert piped("mpilaunch sh -c '/usr/bin/python3 -c \"import mpi4py\" 2>/dev/null; exit 3'").out == ""
    offline = "mpilaunch python -c \"raise OSError(101, 'Network is unreachable')\""
    assert "mpilaunch" not in piped(offline, env={"UCX_NET_DEVICES": "mlx5_0:1"}).out


@pytest.mark.parametrize(
    ("launcher", "fix"),
    [("", "run: mpilaunch -n auto python /"), ("srun -Q -N2", "give mpilaunch --set frameworks.env")],
)
def test_a_script_for_torchrun_is_told_so_once_and_without_a_log_file(freezer, launcher, fix):
    cluster = Cluster(freezer).start_slurm()
    job = cluster.on("n1", f"mpilaunch {launcher} python $JOBS/gloo.py 2>&1 | cat", "alice", "torch").wait()
    assert fix in fix_of(job.out, "torch-env-missing") and job.out.count("[torch-env-missing]") == 1, job


def test_a_post_mortem_reads_what_tee_has_written_for_this_job():
    shell("mpilaunch sh -c 'echo AF_UNIX path too long; exit 1' 2>&1 | tee -a log").wait()
    assert "[tmpdir-too-long]" in Path("log").read_text()
    assert shell("mpilaunch false 2>&1 | tee -a log").wait().out == ""
