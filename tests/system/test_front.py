"""Ranks that take the node's plan and share its agent must not be any the worse for it."""

import os
import re
import signal
import time
from pathlib import Path

import psutil
import pytest

from cluster import Cluster
from harness import Job, alive, becomes_clean, files, kill, named, run, shell, ungarbled, until, write
from sandbox import STACKS

pytestmark = pytest.mark.slow
LAUNCHES = {
    "ompi4": ("ompi4", "mpirun --oversubscribe --bind-to none -n 3"),
    "ompi5": ("ompi5", "mpirun --oversubscribe --bind-to none -n 3"),
    "hydra": ("mpich", "mpiexec -n 3"),
    "srun": ("mpich", "srun -Q --mpi=pmi2 -w n1 -N1 -n3"),
}
WITH_AND_WITHOUT_PARENT = pytest.mark.parametrize("name", ["ompi4", "hydra"])
RANK = "${PMIX_RANK:-$PMI_RANK}"
PLANS = "/tmp/mpilaunch-$UID/cache/*.plan"
# Rank 0 comes first here, so that both of the others take its plan.
IN_TURN = f"""#!/bin/bash
until [ {RANK} = 0 ] || compgen -G "{PLANS}" >/dev/null; do sleep 0.02; done
ulimit -Sn 500
exec mpilaunch "$@"
"""
SLOW_FIRST = f"""#!/bin/bash
stop="until grep -qs '^lock:.*WRITE' /proc/$$/fdinfo/200; do :; done; kill -STOP $$; touch stopped"
[ {RANK} != 0 ] || setsid -f bash -c "$stop" </dev/null >/dev/null 2>&1
until [ {RANK} = 0 ] || test -e stopped; do sleep 0.02; done
exec mpilaunch "$@"
"""
WAITING = f"echo ready {RANK} $$; until test -e go.{RANK}; do sleep 0.05; done"


def start(name, words, cluster=None, before=""):
    stack, launcher = LAUNCHES[name]
    write("in-turn", IN_TURN)
    line = f"exec {before} {launcher} ./in-turn {words}"
    return cluster.on("n1", line, "alice", stack) if cluster else shell(line, stack, "alice")


def cluster_for(name, freezer):
    return Cluster(freezer).start_slurm() if name == "srun" else None


def let_go(*ranks):
    for rank in ranks:
        write(f"go.{rank}", "")


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_rank_gets_what_it_would_have_planned_itself(freezer, name):
    cluster = cluster_for(name, freezer)
    settings = "--set tmpdir.mode=private --set frameworks.env=torch --set limits.nofile=999 --set threads.share=true"

    def state(options):
        for path in Path().glob("go.*"):
            path.unlink()
        script = f"(env; ulimit -n; grep -e SigBlk -e SigIgn /proc/self/status; ls /proc/self/fd) >state; {WAITING}"
        script = script.replace(">state", f">state.{RANK}")
        job = start(name, f"{settings} {options} sh -c '{script}'", cluster)
        job.ranks(3)
        agents = len(named("mpl-watcher"))
        (record,) = Path(f"/proc/{named('mpl-watcher')[0].pid}/root/tmp").glob("mpilaunch-*/*.job")
        planners = record.read_text().count('"event": "launch"')
        let_go(0, 1, 2)
        job.succeeds()
        cluster.becomes_clean() if cluster else becomes_clean()
        lines = Path("state.2").read_text().splitlines()
        # Ids and ports differ from launch to launch.
        ours = [line for line in lines if not line.startswith(("OMPI_", "PMI", "SLURM", "MPILAUNCH_REP", "MASTER_P"))]
        return (agents, planners), sorted(re.sub(r"\b[0-9a-f]{12}\b", "ID", line) for line in ours), len(lines)

    shared, own = state(""), state("-v")
    # Slurm gives only a node's first task a TMPDIR, so the second has to plan too.
    assert (shared[0], own[0]) == ((1, 2 if cluster else 1), (1, 3))
    assert shared[1:] == own[1:] and {"RANK=2", "999"} <= set(shared[1])


def test_a_rank_that_takes_the_plan_loads_only_the_front():
    job = start("ompi4", f"sh -c '{WAITING}'", before="strace -ff -e trace=openat -o calls")
    parents = [psutil.Process(pid).ppid() for pid in job.ranks(3)]
    let_go(0, 1, 2)
    job.quietly_succeeds()
    first, _, further = (
        set(re.findall(r"packages/mpilaunch/(\w+)/", Path(f"calls.{pid}").read_text())) for pid in parents
    )
    assert len(first) > 5 and further == {"front", "__pycache__"}


def test_ranks_with_mpilaunch_in_front_of_their_launcher_leave_no_process_and_no_plan():
    script = "echo $RANK $LOCAL_RANK $WORLD_SIZE $PMI_RANK >got.$RANK; mpilaunch printenv RANK >again.$RANK"
    job = Job(
        ["mpilaunch", "--set", "mpi.oversubscribe=true", "-n", "3", "--as", "mpi", "sh", "-c", f"{script}; {WAITING}"],
        "mpich",
    ).says("ready", 3)
    assert len(named("mpilaunch")) == 1 and len(list(Path("/tmp").glob("*/cache/*.plan"))) == 1
    let_go(0, 1, 2)
    job.quietly_succeeds()
    assert [Path(f"got.{rank}").read_text() for rank in range(3)] == [f"{rank} {rank} 3 {rank}\n" for rank in range(3)]
    assert Path("again.2").read_text() == "2\n"
    assert not list(Path("/tmp").glob("*/cache/*.plan"))


@WITH_AND_WITHOUT_PARENT
@pytest.mark.parametrize(
    ("words", "status", "said"), [("--timeot 1h true", 125, "--timeout"), ("trian", 127, "command not found")]
)
def test_an_error_is_printed_once(name, words, status, said):
    stack, launcher = LAUNCHES[name]
    for _ in range(2):
        job = ungarbled(Job, f"{launcher} mpilaunch {words}", stack)
        assert (job.status, job.err.count(said)) == (status, 1), job


def test_each_launch_in_a_ranks_script_has_its_own_limit_and_streams():
    """Rank 0's first pipe must end, although rank 1 is still in the same launch."""
    write("task", f"#!/bin/sh\ntest {RANK} = 0 || until test -e second; do sleep 0.05; done\n")
    script = f"mpilaunch --timeout 1h ./task 2>&1 | cat; test {RANK} = 1 || mpilaunch touch second"
    Job([*LAUNCHES["hydra"][1].split()[:-1], "2", "bash", "-c", script], "mpich").quietly_succeeds()
    becomes_clean()


def test_a_time_limit_inside_the_ranks_ends_all_of_them_at_once():
    job = start("ompi4", f"""--timeout 2s --grace 2s sh -c 'trap "" TERM; setsid sleep 999 & {WAITING}'""")
    assert (job.wait().status, job.err.count("[time-limit]")) == (124, 1), job
    becomes_clean()


@pytest.mark.sample(2)
@pytest.mark.parametrize("name", LAUNCHES)
@pytest.mark.parametrize("fault", ["raise", "exit", "SIGSEGV", "SIGKILL", "deadlock"])
def test_its_fault_is_put_down_to_it(freezer, name, fault):
    cluster = cluster_for(name, freezer)
    # At the usual pace, one look that a busy machine spoils puts the next off for half a minute.
    watch = "--set watch.silence=2s --set watch.deadlock=end" if fault in ("deadlock", "exit") else ""
    job = start(name, f"--set watch.rank_failure=end {watch} python $JOBS/faults.py {fault}", cluster)
    job.wait_or_kill_mpirun() if name == "ompi4" else job.wait()
    (said,) = re.findall(r"mpilaunch: \w+: (.*)\[(?:deadlock|rank-failed)\]", job.err)
    assert job.status and re.search(r"rank 2 (on \w+ (died first|failed first|left early)|is in Recv)", said), job
    assert fault not in ("raise", "deadlock") or "faults.py:" in said, job
    until(lambda: not (cluster.processes("n1") if cluster else named("mpilaunch", "mpl-watcher", "python")))


@pytest.mark.parametrize("name", ["hydra", "srun"])
def test_the_last_rank_to_end_finds_its_directory_and_leaves_nothing(freezer, name):
    cluster = cluster_for(name, freezer)
    script = f"{WAITING}; test -w $TMPDIR && echo wrote"
    job = start(name, f"--set tmpdir.mode=private --set env.unset=TMPDIR sh -c '{script}'", cluster)
    job.ranks(3)
    for rank in range(3):
        let_go(rank)
        job.says("wrote", rank + 1)
    job.quietly_succeeds()
    assert (cluster.files("n1") if cluster else files()) == []


@pytest.mark.parametrize("options", ["--set tmpdir.mode=private", "--set tmpdir.candidates=/var/tmp --timeout 1h"])
def test_a_nodes_tasks_share_the_tmpdir_that_slurm_gives_only_to_the_first(freezer, options):
    job = start("srun", f"{options} printenv TMPDIR", cluster_for("srun", freezer))
    assert job.quietly_succeeds().out == "/tmp\n" * 3


@WITH_AND_WITHOUT_PARENT
def test_nothing_is_left_when_all_ranks_are_killed(name):
    job = start(name, "python $JOBS/hold.py go")
    job.ranks(3)
    kill([psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)])
    job.wait()
    until(lambda: not named("mpl-watcher"))
    assert not [path for path in files() if "mpilaunch" in path or path.startswith("/dev/shm")]


@WITH_AND_WITHOUT_PARENT
def test_the_job_outlives_its_agent(name):
    job = start(name, f"--set tmpdir.mode=private sh -c '{WAITING}; touch $TMPDIR/x'")
    job.ranks(3)
    kill(named("mpl-watcher"))
    let_go(0)
    run("mpilaunch clean --older-than 0", user="alice").succeeds()
    let_go(1, 2)
    job.succeeds()
    run("mpilaunch clean --older-than 0", user="alice").succeeds()
    assert not [path for path in files() if path.endswith(".job")]


@pytest.mark.long
def test_ranks_that_have_given_up_on_a_slow_first_rank_leave_nothing(freezer):
    cluster = cluster_for("srun", freezer)
    write("slow", SLOW_FIRST)
    line = f"{LAUNCHES['srun'][1]} ./slow sh -c '{WAITING}'"
    job = cluster.on("n1", line, "alice", "mpich").says("ready", 2)
    (first,) = [each for each in named("mpilaunch") if each.status() == psutil.STATUS_STOPPED]
    first.resume()
    job.says("ready", 3)
    let_go(0)
    until(lambda: not alive(first.pid))
    let_go(1, 2)
    job.quietly_succeeds()
    assert cluster.files("n1") == []


def test_a_signal_reaches_its_command_once_and_its_status_is_passed_up(freezer):
    cluster = cluster_for("srun", freezer)
    job = start("srun", f"""sh -c 'trap "echo got; exit 7" USR1; {WAITING}'""", cluster)
    job.ranks(3)
    # A helper that has just been forked still has mpilaunch's name, so the wrapper is known by its child.
    wrappers = [each for each in named("mpilaunch") if set(each.children()) & set(named("sh"))]
    max(wrappers, key=lambda each: each.pid).send_signal(signal.SIGUSR1)
    job.says("got")
    let_go(0, 1, 2)
    assert (job.wait().status, job.out.count("got")) == (7, 1), job
    cluster.becomes_clean()


def test_a_rank_with_another_variable_plans_for_itself():
    write("start", f'#!/bin/bash\n[ {RANK} != 2 ] || export TMPDIR=/var/tmp\nexec ./in-turn "$@"\n')
    write("in-turn", IN_TURN)
    job = Job(f"""{LAUNCHES["ompi4"][1]} ./start sh -c 'echo {RANK} has $TMPDIR; {WAITING}'""")
    job.ranks(3)
    assert len(named("mpl-watcher")) == 1 and "1 has /tmp\n" in job.out and "2 has /var/tmp\n" in job.out
    let_go(0, 1, 2)
    job.quietly_succeeds()


def test_a_plan_in_a_directory_of_another_user_is_not_read():
    shell("mkdir -m 777 -p /tmp/mpilaunch-2001/cache", user="bob").succeeds()
    assert run("mpiexec -n 3 mpilaunch echo ran", "mpich", "alice").quietly_succeeds().out == "ran\n" * 3
    assert os.listdir("/tmp/mpilaunch-2001/cache") == []


def test_a_rank_that_fails_after_an_upgrade_keeps_its_status():
    job = start("ompi4", f"sh -c '{WAITING}; test {RANK} != 2'")
    ranks = job.ranks(3)
    (package,) = STACKS.glob("product/lib/*/site-packages/mpilaunch")
    shell(f"mount -t tmpfs tmpfs {package}").succeeds()
    let_go(0, 1)
    until(lambda: not any(map(alive, ranks[:2])))
    let_go(2)
    assert job.wait().status == 1 and "Traceback" not in job.err, job
    becomes_clean()


def test_a_last_rank_with_something_to_say_keeps_its_status_after_an_upgrade():
    script = f"{WAITING}; touch $TMPDIR/x; test {RANK} != 2 || exit 3"
    job = start("ompi4", f"--set tmpdir.mode=private sh -c '{script}'")
    parents = [psutil.Process(pid).ppid() for pid in job.ranks(3)]
    (package,) = STACKS.glob("product/lib/*/site-packages/mpilaunch")
    shell(f"mount -t tmpfs tmpfs {package}").succeeds()
    let_go(0, 1)
    until(lambda: not any(map(alive, parents[:2])))
    let_go(2)
    assert job.wait().status == 3 and "is kept" in job.err and "Traceback" not in job.err, job


def words_for_other_nodes():
    line = run("mpilaunch --dry-run --json mpiexec -hosts a,b -n 2 true", "mpich").json["command"]
    return line[line.index("/bin/bash") : -1]


@pytest.mark.parametrize(
    "broken",
    [
        "bin/_mpilaunch",
        "bin/python3",
        "lib/*/site-packages/mpilaunch",
        *(
            f"lib/*/site-packages/mpilaunch/{name}.py"
            for name in ("front/rank", "system/linux", "cli/options", "agent/parent", "version")
        ),
    ],
)
def test_ranks_run_bare_where_the_install_is_broken_or_of_another_version(broken):
    words, program = words_for_other_nodes(), ["sh", "-c", "grep SigIgn /proc/self/status; echo job=$MPILAUNCH_JOB"]
    bare = Job(["mpiexec", "-n", "3", *program], "mpich").succeeds()
    assert "job=\n" not in Job(["mpiexec", "-n", "3", *words, *program], "mpich").succeeds().out
    (path,) = STACKS.glob(f"product/{broken}")
    shell(f"cp -a {STACKS}/product /mnt/copy && mount --bind /mnt/copy {STACKS}/product").succeeds()
    shell(f"rm -r {path}").succeeds()
    if path.suffix:
        write(path, '__version__ = "9"' if path.stem == "version" else "import missing_module")
    job = Job(["mpiexec", "-n", "3", *words, *program], "mpich").succeeds()
    assert sorted(job.out.splitlines()) == sorted(bare.out.splitlines())
    assert "Traceback" not in job.err and job.err.count("running without") <= 1, job


def test_a_directory_that_is_named_after_the_rank_is_not_another_ranks():
    shell("mkdir -m 777 /var/tmp/{0,1,2}").succeeds()
    job = start("hydra", f"--set 'tmpdir.candidates=/var/tmp/$PMI_RANK' sh -c 'echo {RANK} has $TMPDIR; {WAITING}'")
    job.ranks(3)
    let_go(0, 1, 2)
    assert all(f"{rank} has /var/tmp/{rank}\n" in job.succeeds().out for rank in range(3)), job


def test_a_low_limit_on_descriptors_costs_neither_the_shared_agent_nor_a_file():
    job = shell(f"ulimit -n 100; exec mpiexec -n 3 mpilaunch sh -c '{WAITING}'", "mpich", "alice")
    job.ranks(3)
    assert len(named("mpl-watcher")) == 1
    let_go(0, 1, 2)
    job.quietly_succeeds()
    assert not list(Path("/tmp").glob("*/cache/*.plan"))


def test_the_reader_of_a_pipe_sees_that_a_rank_has_closed_it():
    write("task", "#!/bin/sh\nexec >&-; until test -e read; do sleep 0.05; done\n")
    Job(["mpirun", "-n", "1", "sh", "-c", "mpilaunch ./task | { cat; touch read; }"]).quietly_succeeds()


def test_a_segment_stays_for_a_process_that_the_last_rank_has_left_running():
    reader = """python -c 'import signal; print("reads", flush=True); signal.pause()'"""
    write("task", f"#!/bin/sh\necho x >/dev/shm/torch_$$_123_0\n({reader} 2>&1 </dev/null &) | head -1\n")
    run("mpirun -n 1 mpilaunch ./task", user="alice").quietly_succeeds()
    assert os.listdir("/dev/shm")
    kill(named("python"))
    becomes_clean()


def test_a_rank_does_not_wait_for_anothers_leftovers():
    script = f"""test {RANK} != 0 || {{ trap "" TERM; sleep 999 >/dev/null 2>&1 & }}; {WAITING}"""
    job = start("ompi4", f"--grace 1h --set cleanup.processes=all sh -c '{script}'")
    ranks = job.ranks(3)
    parents = [psutil.Process(pid).ppid() for pid in ranks]
    let_go(0)
    until(lambda: not alive(ranks[0]))
    let_go(1, 2)
    began = time.monotonic()
    until(lambda: not any(map(alive, parents[1:])))
    assert time.monotonic() - began < 30, "they have only given up on the agent"
    kill(named("sleep"))
    job.succeeds()
    becomes_clean()


def test_a_stopped_agent_is_continued_and_mpirun_hears_of_the_first_failure_first():
    job = start("ompi4", f"sh -c '{WAITING}; exit $((3 + {RANK}))'")
    job.ranks(3)
    (agent,) = named("mpl-watcher")
    (record,) = Path("/tmp").glob("mpilaunch-*/*.job")
    agent.suspend()
    let_go(2)
    until(lambda: not record.exists() or '"exit"' in record.read_text())
    let_go(0)
    assert job.wait(30).status == 5, job
    becomes_clean()


def test_a_rank_that_ends_before_its_term_is_passed_on_does_not_succeed(freezer):
    """Slurm 26.05 sends one to the task alone after MPI_Abort, and the program runs on."""
    cluster = cluster_for("srun", freezer)
    job = start("srun", f"sh -c '{WAITING}'", cluster)
    job.ranks(3)
    wrapper = next(process for process in named("mpilaunch") if set(process.children()) & set(named("sh")))
    (command,) = set(wrapper.children()) & set(named("sh"))
    wrapper.suspend()
    until(lambda: wrapper.status() == "stopped")
    wrapper.terminate()
    let_go(0, 1, 2)
    until(lambda: command.status() == "zombie")
    wrapper.resume()
    assert job.wait().status == 128 + signal.SIGTERM, job
    cluster.becomes_clean()
