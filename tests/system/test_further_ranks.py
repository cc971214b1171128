"""The first rank on a node plans for the further ones, and they must not be any the worse for it."""

import os
import re
import signal
from pathlib import Path

import psutil
import pytest

from cluster import Cluster
from harness import Job, alive, becomes_clean, files, kill, named, run, shell, until, write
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
# Rank 0 is never a further rank. It comes first here, so that both of the others are.
IN_TURN = f"""#!/bin/bash
until [ {RANK} = 0 ] || grep -q @mpilaunch /proc/net/unix; do sleep 0.02; done
ulimit -Sn 500
exec mpilaunch "$@"
"""
SLOW_FIRST = f"""#!/bin/bash
stop="until grep -q @mpilaunch /proc/net/unix; do :; done; kill -STOP $$; touch stopped"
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
def test_a_further_rank_gets_what_it_would_have_planned_itself(freezer, name):
    cluster = cluster_for(name, freezer)
    settings = "--set tmpdir.mode=private --set frameworks.env=torch --set limits.nofile=999 --set threads.share=true"

    def state(options):
        for path in Path().glob("go.*"):
            path.unlink()
        script = f"(env; ulimit -n; grep -e SigBlk -e SigIgn /proc/self/status; ls /proc/self/fd) >state; {WAITING}"
        script = script.replace(">state", f">state.{RANK}")
        job = start(name, f"{settings} {options} sh -c '{script}'", cluster)
        job.ranks(3)
        daemons = len(named("mpl-watcher"))
        let_go(0, 1, 2)
        job.quietly_succeeds()
        cluster.becomes_clean() if cluster else becomes_clean()
        lines = Path("state.2").read_text().splitlines()
        # Ids and ports differ from launch to launch.
        ours = [line for line in lines if not line.startswith(("OMPI_", "PMI", "SLURM", "MPILAUNCH_REP", "MASTER_P"))]
        return daemons, sorted(re.sub(r"\b[0-9a-f]{12}\b", "ID", line) for line in ours), len(lines)

    shared, own = state(""), state("--timeout 1h --set python.stacks=false")
    assert (shared[0], own[0]) == (1, 3)
    assert shared[1:] == own[1:] and {"RANK=2", "999"} <= set(shared[1])


def test_a_further_rank_reads_little_of_the_install():
    job = start("ompi4", f"sh -c '{WAITING}'", before="strace -ff -e trace=%file -o calls")
    parents = [psutil.Process(pid).ppid() for pid in job.ranks(3)]
    let_go(0, 1, 2)
    job.quietly_succeeds()
    first, _, further = (Path(f"calls.{pid}").read_text() for pid in parents)
    assert 0 < further.count("/mpilaunch/") < first.count("/mpilaunch/") / 12
    for lent in ("/signal_loop.", "/ctypes/"):
        assert lent in first and lent not in further


def test_what_a_further_rank_is_sent_does_not_fill_its_socket():
    """Otherwise the keeper would wait for each rank that is slow to read, and the others would give up on it."""
    job = start("ompi4", f"sh -c '{WAITING}'", before="strace -ff -e trace=sendto,sendmsg -o calls")
    job.ranks(3)
    (keeper,) = named("mpl-watcher")
    threads = [each.id for each in keeper.threads()]
    let_go(0, 1, 2)
    job.quietly_succeeds()
    calls = "".join(Path(f"calls.{each}").read_text() for each in threads)
    sizes = [int(size) for size in re.findall(r"^send.* = (\d+)$", calls, re.MULTILINE)]
    assert calls.count("SCM_RIGHTS") == 2 and max(sizes) < 2**16, calls


def test_ranks_are_served_where_no_file_can_hold_the_code():
    job = start("hydra", f"sh -c '{WAITING}'", before="prlimit --fsize=100000")
    job.ranks(3)
    assert len(named("mpl-watcher")) == 1
    let_go(0, 1, 2)
    job.quietly_succeeds()


@pytest.mark.sample(3)
@pytest.mark.parametrize("name", LAUNCHES)
@pytest.mark.parametrize("fault", ["raise", "exit", "SIGSEGV", "SIGKILL", "deadlock"])
def test_its_fault_is_put_down_to_it(freezer, name, fault):
    cluster = cluster_for(name, freezer)
    watch = "--set watch.silence=2s --set watch.deadlock=end" if fault == "deadlock" else ""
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
def test_the_job_outlives_its_keeper(name):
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
    assert len(named("mpl-watcher")) == 2 and "1 has /tmp\n" in job.out and "2 has /var/tmp\n" in job.out
    let_go(0, 1, 2)
    job.quietly_succeeds()


def test_a_stranger_on_the_seat_is_not_listened_to():
    """The first launch shows the seat's name. The second has the same one, since one shell starts both."""
    write("prte", "").unlink()
    os.symlink("/bin/bash", "prte")
    launch = "mpilaunch sh -c 'grep -o @mpilaunch.* /proc/net/unix; true'"
    variables = {"OMPI_COMM_WORLD_RANK": "1", "OMPI_COMM_WORLD_SIZE": "2", "PMIX_NAMESPACE": "invented"}
    script = f"{launch}; until test -e go; do sleep 0.05; done; {launch}; echo ended"
    job = Job(["./prte", "-c", script], user="alice", env=variables).says("\n")
    until(lambda: "@mpilaunch" not in Path("/proc/net/unix").read_text())
    orders = {"path": "/bin/echo", "argv": ["echo", "obeyed"], "environ": {}, "limits": [], "has_parent": False}
    stranger = f"""import marshal, socket
seat = socket.socket(socket.AF_UNIX); seat.bind("\\0" + {job.out.strip()[1:]!r}); seat.listen(); print("up", flush=True)
data = marshal.dumps({orders!r}); caller = seat.accept()[0]; print("called", flush=True)
caller.sendall(b"!" + len(data).to_bytes(4, "big") + data)"""
    other = Job(["python", "-c", stranger], user="bob").says("up")
    write("go", "")
    other.says("called")
    assert "obeyed" not in job.quietly_succeeds().out


def test_a_rank_that_fails_after_an_upgrade_keeps_its_status():
    job = start("ompi4", f"sh -c '{WAITING}; test {RANK} != 2'")
    ranks = job.ranks(3)
    (package,) = STACKS.glob("product/lib/*/site-packages/mpilaunch")
    shell(f"mount -t tmpfs tmpfs {package}").succeeds()
    let_go(0, 1)
    until(lambda: not any(map(alive, ranks[:2])))
    let_go(2)
    assert job.wait().status == 1 and "mpilaunch" not in job.err and "Traceback" not in job.err, job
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


@pytest.mark.parametrize("module", ["system/linux.py", "cli/options.py", "supervise/parent.py"])
def test_a_forwarded_command_runs_where_the_install_is_broken(module):
    (word,) = re.findall(
        r"--forwarded=\S+", run("mpilaunch --dry-run --set nodes.wrap=true mpiexec -hosts a,b -n 2 true", "mpich").out
    )
    (path,) = STACKS.glob(f"product/lib/*/site-packages/mpilaunch/{module}")
    shell(f"mount --bind {write('broken.py', 'import missing_module')} {path}").succeeds()
    job = run(f"mpilaunch {word} -- grep SigIgn /proc/self/status").succeeds()
    assert job.out == run("grep SigIgn /proc/self/status").out


def test_forwarded_ranks_of_one_node_run_where_the_install_is_broken():
    (word,) = re.findall(
        r"--forwarded=\S+", run("mpilaunch --dry-run --set nodes.wrap=true mpiexec -hosts a,b -n 2 true", "mpich").out
    )
    (path,) = STACKS.glob("product/lib/*/site-packages/mpilaunch/supervise/signal_loop.py")
    shell(f"mount --bind {write('broken.py', 'import missing_module')} {path}").succeeds()
    job = run(f"mpiexec -n 3 mpilaunch {word} -- echo ran", "mpich").succeeds()
    assert job.out == "ran\n" * 3 and "Traceback" not in job.err, job
