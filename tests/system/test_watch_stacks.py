"""Where the ranks are: the deadlock warning, the time limits and `ps --stacks`."""

import re
import time

import pytest

from cluster import Cluster
from harness import Job, alive, run, until, write
from sandbox import STACKS

pytestmark = pytest.mark.slow
WRAP = "mpilaunch --set watch.silence=1s"
IN_C = "rank 0 is in Barrier (deadlock.c:15); rank 1 is in Recv (deadlock.c:6)"
IN_FORTRAN = "rank 0 is in Barrier (deadlock.f90:9); rank 1 is in Recv (deadlock.f90:8)"
PROGRAM = "/mnt/work/deadlock"


def build(compiler="mpicc.openmpi", source="deadlock.c"):
    run(f"{compiler} -g -o {PROGRAM} $JOBS/{source}").succeeds()


def tree(first, second):
    """A pattern for the tree of deadlock.c, with ranks 0 and 1 on these hosts."""
    lines = (
        f"rank 0 on {first}",
        "main (deadlock.c:15)",
        "MPI_Barrier",
        f"rank 1 on {second}",
        "main (deadlock.c:14)",
        "fetch (deadlock.c:6)",
        "MPI_Recv",
    )
    return "\n(?:mpilaunch:)? +".join(map(re.escape, lines))


def ps_shows(text, options="--stacks", cluster=None, node=None):
    seen = []

    def shows():
        line = f"mpilaunch ps {options}"
        seen.append((cluster.on(node, line, "alice") if cluster else Job(line, user="alice")).succeeds())
        return text in seen[-1].out

    until(shows, lambda: seen[-1])
    return seen[-1]


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("compiler", "source", "launcher", "sentence"),
    [
        ("mpicc.openmpi", "deadlock.c", "mpirun.openmpi", IN_C),
        (f"env MPICH_CC=gcc {STACKS}/mpich/bin/mpicc", "deadlock.c", f"{STACKS}/mpich/bin/mpiexec", IN_C),
        ("mpif90.openmpi", "deadlock.f90", "mpirun.openmpi", IN_FORTRAN),
    ],
    ids=["c", "c-mpich", "fortran"],
)
def test_a_deadlock_is_warned_of_once_and_the_job_goes_on(compiler, source, launcher, sentence):
    build(compiler, source)
    job = Job(f"{WRAP} {launcher} -n 2 {PROGRAM}", user="alice")
    until(lambda: sentence in job.err, job)
    ps_shows("deadlocked", "")
    time.sleep(3)  # three times watch.silence
    assert job.status is None and job.err.count("[deadlock]") == 1, job


def test_a_silence_of_0_finds_no_deadlock_and_leaves_the_stall_timeout_working():
    line = "mpilaunch --set watch.silence=0 --set watch.deadlock=end --stall-timeout 2s mpirun -n 2"
    job = run(f"{line} python -c 'from mpi4py import MPI; import time; time.sleep(999)'", user="alice")
    assert job.status == 124 and re.findall(r"\[([a-z-]+)\]$", job.err, re.MULTILINE) == ["stalled"], job
    assert "no rank has done anything" in job.err, job


def test_the_timeout_shows_the_tree_with_cpp_names_as_they_were_written():
    run(f"mpicxx.openmpi -g -o {PROGRAM} -x c++ $JOBS/deadlock.c").succeeds()
    job = run(f"mpilaunch --timeout 6s mpirun -n 2 {PROGRAM}", user="alice")
    assert job.status == 124 and re.search(tree("head", "head"), job.err), job


def test_the_stall_timeout_fires_under_a_default_torchrun():
    job = run("mpilaunch --stall-timeout 2s torchrun --nproc-per-node 2 $JOBS/evaluate.py hang", "torch", "alice")
    assert job.status == 124 and re.search(r"all 2 are sleeping \(evaluate.py:\d+\).*\[stalled\]", job.err), job


def test_the_timeout_shows_the_tree_of_all_nodes(freezer):
    build()
    job = Cluster(freezer).start_sshd().on("n1", f"mpilaunch --timeout 8s mpirun -H n1,n2 {PROGRAM}", "alice").wait()
    assert job.status == 124 and IN_C in job.err and re.search(tree("n1", "n2"), job.err), job


@pytest.mark.parametrize("wrapper", ["mpilaunch", ""], ids=["wrapped", "bare"])
def test_ps_shows_the_stacks_and_leaves_the_job_running(wrapper):
    build()
    job = Job(f"{wrapper} mpirun -n 2 {PROGRAM}", user="alice")
    text = ps_shows("[deadlock]").out
    assert IN_C in text and re.search(tree("head", "head"), text), text
    found = ps_shows('"deadlock"', "--stacks --json").json
    assert [(each["rank"], each["call"], each["where"]) for each in found["ranks"]] == [
        (0, "Barrier", "deadlock.c:15"),
        (1, "Recv", "deadlock.c:6"),
    ]
    assert [frame["function"] for frame in found["ranks"][1]["stack"]] == ["main", "fetch", "MPI_Recv"]
    assert all(alive(each["pid"]) for each in found["ranks"]) and (job.status, job.err) == (None, ""), job


@pytest.mark.sample(1)
@pytest.mark.parametrize("wrapper", ["mpilaunch", ""], ids=["wrapped", "bare"])
@pytest.mark.parametrize("launcher", ["mpirun -H n1,n2", "srun --mpi=pmix -N2"], ids=["ssh", "slurm"])
def test_ps_asks_the_other_nodes(freezer, launcher, wrapper):
    build()
    cluster, has_slurm = Cluster(freezer), "srun" in launcher
    cluster.start_slurm() if has_slurm else cluster.start_sshd()
    if has_slurm:
        cluster.add_login_node()
    # Slurm knows the job by the session that started it, whose leader must therefore be on that node.
    job = cluster.on("login" if has_slurm else "n1", f"setsid -w {wrapper} {launcher} {PROGRAM}", "alice")
    places = [("n1", "")]
    if has_slurm:
        number = until(lambda: run("squeue -h -t running -o %i").out.strip(), job)
        places += [("login", ""), ("login", f"--job {number}"), (None, f"--job {number}")]
    for node, options in places:
        text = ps_shows("[deadlock]", f"--stacks {options}", cluster, node).out
        assert IN_C in text and len(re.findall(tree("n1", "n2"), text)) == 1, text
    assert job.status is None, job


@pytest.mark.sample(1)
@pytest.mark.long
@pytest.mark.parametrize(
    ("launcher", "daemon"),
    [("mpirun -H n1,n2", "sshd"), ("srun --mpi=pmix -N2", "slurmd"), ("mpirun -H n1,n2", None)],
    ids=["sshd-stopped", "slurmd-stopped", "no-mpilaunch"],
)
def test_a_node_that_gives_no_answer_is_unknown_and_ends_nothing(freezer, launcher, daemon):
    cluster = Cluster(freezer)
    cluster.start_slurm() if "srun" in launcher else cluster.start_sshd()
    if not daemon:
        cluster.on("n2", f"mount -t tmpfs tmpfs {STACKS}/product").succeeds()
    code = "import os, time\nfrom mpi4py import MPI\nMPI.COMM_WORLD.Barrier()\nprint('ready', flush=True)\n"
    write("late.py", code + "while not os.path.exists('go'): time.sleep(0.1)\nMPI.COMM_WORLD.recv()\n")
    line = f"{WRAP} --set watch.deadlock=end {launcher} {STACKS}/ompi4/bin/python /mnt/work/late.py"
    job = cluster.on("n1", line, "alice").says("ready", 2)
    if daemon:
        cluster.on("n2", f"kill -STOP $(pgrep -o -x {daemon})").succeeds()
    write("go", "")
    text = ps_shows("rank 0 is in Recv", "--stacks", cluster, "n1").out
    assert "unknown: n2 did not answer" in text, text
    time.sleep(0 if daemon else 4)  # a stopped node has taken its time already
    assert job.status is None and "[deadlock]" not in job.err, job


def test_where_only_the_agent_may_trace_it_reads_the_stacks_for_ps():
    """As under Yama's mode 1."""
    build()
    run("gcc -o deny $JOBS/deny_ptrace.c").succeeds()
    job = Job(f"mpilaunch mpirun -n 2 {PROGRAM}", user="alice")
    shown = []

    def shows_tree():
        shown.append(run("./deny mpilaunch ps --stacks", user="alice").succeeds().out)
        return re.search(tree("head", "head"), shown[-1])

    until(shows_tree, lambda: (job, shown[-1]))
    assert "forbidden" not in shown[-1], shown[-1]


def test_where_ptrace_is_forbidden_that_is_said_once():
    run("gcc -o deny $JOBS/deny_ptrace.c").succeeds()
    line = f"./deny {WRAP} --set watch.deadlock=end mpirun -n 2 python $JOBS/faults.py deadlock"
    job = Job(line, user="alice")
    until(lambda: "ptrace is forbidden" in job.err, job)
    assert "receive (faults.py:" in job.err, job
    text = run("./deny mpilaunch ps --stacks", user="alice").succeeds().out
    assert text.count("ptrace is forbidden") == 1 and "receive (faults.py:" in text, text
    time.sleep(3)  # three times watch.silence
    assert job.status is None and job.err.count("ptrace is forbidden") == 1, job


def test_ps_does_not_take_the_launcher_of_wrapped_ranks_for_a_rank():
    job = Job("mpiexec -n 2 mpilaunch python $JOBS/hold.py go", "mpich")
    pids = job.ranks(2)
    shown = run("mpilaunch ps --stacks --json", "mpich").succeeds().json
    assert sorted(rank["pid"] for rank in shown["ranks"]) == sorted(pids), shown


def test_those_who_look_at_the_same_time_see_the_same():
    job = Job("mpilaunch mpiexec -n 2 python $JOBS/faults.py deadlock", "mpich", "alice")
    job.ranks(2)
    ps_shows("rank 1 is in Recv")
    looks = [Job("mpilaunch ps --stacks", user="alice") for _ in range(3)]
    assert all("rank 1 is in Recv" in each.succeeds().out for each in looks), looks


def test_names_stay_text_and_values_stay_private():
    code = """\
from mpi4py import MPI
def wait(password):
    MPI.COMM_WORLD.recv()
wait.__code__ = wait.__code__.replace(co_name="N", co_qualname="N", co_filename="N.py")
wait("hunter" + str(2))
""".replace('"N', '"red\\x1b[31m\\nforged')
    job = Job(f"{WRAP} mpirun -n 2 python {write('names.py', code)}", user="alice")
    until(lambda: "[deadlock]" in job.err, job)
    for text in (job.err, ps_shows("forged").out):
        assert "red\\x1b[31m\\nforged" in text and "\x1b" not in text and "\nforged" not in text, text
        assert "hunter2" not in text
    assert "hunter2" not in ps_shows("forged", "--stacks --json").out


@pytest.mark.exhaustive
def test_a_nodes_only_rank_is_watched_though_it_maps_no_segment(freezer):
    run("mpicc -g -o app $JOBS/deadlock.c", "ompi5").succeeds()
    line = "mpilaunch --set watch.silence=1s --set watch.deadlock=end srun --mpi=pmix -N2 ./app"
    assert "[deadlock]" in Cluster(freezer).start_slurm().on("n1", line, "alice", "ompi5").wait().err


@pytest.mark.parametrize(
    "line",
    [
        "mpilaunch --timeout 10s {srun}",
        pytest.param("mpilaunch --timeout 10s sh job.sh", marks=pytest.mark.exhaustive),
        pytest.param("mpilaunch --timeout 10s salloc -N2 {srun}", marks=pytest.mark.exhaustive),
        pytest.param("salloc -N2 mpilaunch --timeout 10s {srun}", marks=pytest.mark.exhaustive),
        pytest.param("salloc -N2 mpilaunch --timeout 10s sh job.sh", marks=pytest.mark.exhaustive),
    ],
)
def test_the_timeout_shows_the_ranks_that_srun_has_started_on_its_own_node(freezer, line):
    srun = "srun --mpi=pmi2 -N2 python $JOBS/faults.py deadlock"
    write("job.sh", srun)
    line = line.format(srun=srun)
    job = Cluster(freezer).start_slurm().on("n1", line, "alice", "mpich").wait()
    assert "rank 0 on n1\n" in job.err and "rank 1 on n2\n" in job.err, job


@pytest.mark.exhaustive
def test_ps_shows_a_job_once_where_srun_and_a_rank_share_a_node(freezer):
    cluster = Cluster(freezer).start_slurm()
    cluster.on("n1", "mpilaunch srun --mpi=pmi2 -N2 python $JOBS/faults.py deadlock", "alice", "mpich").says("ready", 2)
    assert ps_shows("rank 1 is in Recv", cluster=cluster, node="n1").out.count("rank 1 on n2") == 1


@pytest.mark.exhaustive
def test_a_python_rank_that_sleeps_in_finalize_is_shown_there():
    write("job.py", "from mpi4py import MPI\nif MPI.COMM_WORLD.rank: raise SystemExit(1)\nMPI.COMM_WORLD.Barrier()")
    Job("mpilaunch --set watch.silence=1s mpiexec -n 2 python job.py", "mpich")
    until(lambda: "rank 1 on head left early; it waits in MPI_Finalize" in run("mpilaunch ps --stacks").out)
