"""A failure's message has this job's numbers, addresses and words. Each failure is first shown bare."""

import os
import re
import signal
from pathlib import Path

import pytest

from cluster import Cluster
from harness import Job, clean, files, kill, named, run, shell, until, write
from sandbox import STACKS

pytestmark = pytest.mark.slow
EAGER = "mpilaunch --set watch.silence=2s"
JOINS = "import os, torch.distributed as dist\nrank = int(os.environ['RANK'])\n{}\n"
LOST_ATOMS = """\
lattice fcc 0.8442
region box block 0 4 0 4 0 4
boundary f f f
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 100 1
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
fix 1 all nve
thermo 10
run 1000
"""
LISTENS = """\
import os, signal, multiprocessing.connection as connection
listener = connection.Listener()
print("ready", flush=True)
{}
"""


def explained(job):
    write("log", job.out + job.err)
    return run("mpilaunch explain --json log").json["findings"][0]


def hang_of(job):
    """Return the message and the fix."""
    return until(
        lambda: re.search(r"warning: (.*) \[(?:deadlock|watch-incomplete)\]\n(?:.*\n)*?.*fix: (.*)", job.err), job
    ).groups()


def add_docker_bridges(cluster):
    for name in ("n1", "n2"):
        bridge = "ip link add docker0 type bridge; ip link add v type veth; ip link set v master docker0 up"
        address = "ip link set veth0 up; ip addr add 172.17.0.1/16 dev docker0; ip link set docker0 up"
        cluster.on(name, f"{bridge}; {address}").succeeds()


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("rank=rank, world_size=4", "the program passes world_size=4, but torchrun started 2"),
        ("rank=rank, world_size=3 + rank", "the ranks disagree on world_size: 3 in rank 0; 4 in rank 1"),
        ("rank=0, world_size=2", "ranks 0-1 each pass rank=0"),
        ("f'tcp://localhost:{29600 + rank}', rank=rank, world_size=2", "localhost:29600 in rank 0; localhost:29601"),
    ],
)
def test_ranks_that_cannot_meet_are_shown_the_numbers_that_disagree(arguments, said):
    write("join.py", JOINS.format(f"dist.init_process_group('gloo', {arguments})"))
    message, fix = hang_of(Job(f"{EAGER} torchrun --standalone --nproc-per-node 2 join.py", "torch"))
    assert said in message and "calls match" not in fix


@pytest.mark.exhaustive
def test_ranks_on_two_nodes_cannot_meet_at_localhost(freezer):
    given = "'gloo', 'tcp://localhost:29600', rank=int(os.environ['SLURM_PROCID']), world_size=2"
    write("join.py", f"import os, torch.distributed as dist\ndist.init_process_group({given})\n")
    job = Cluster(freezer).start_slurm().on("n1", f"{EAGER} srun -N2 python join.py", "alice", "torch")
    message, fix = hang_of(job)
    assert "rank 1 on n2 cannot find rank 0 at localhost:29600" in message and "MASTER_ADDR=n1" in fix


@pytest.mark.sample(1)
@pytest.mark.parametrize("stack", ["ompi4", "ompi5"])
@pytest.mark.parametrize("program", ["bulk.py", "hello.py"])
def test_a_bridge_on_the_compute_nodes_only(freezer, stack, program):
    cluster = Cluster(freezer).start_sshd()
    add_docker_bridges(cluster)
    launcher = "mpirun" if stack == "ompi4" else f"{STACKS}/{stack}/bin/mpirun"
    line = f"{EAGER} {launcher} -H n1,n2 -n 2 {STACKS}/{stack}/bin/python $JOBS/{program}"
    job = cluster.on(None, line, "alice", stack)
    message, fix = hang_of(job)
    assert "docker0 has the address 172.17.0.1 on each of n[1-2]" in message
    job.kill_tree()
    assert cluster.on(None, f"{fix.split()[1].rstrip('.;')} {line}", "alice", stack).quietly_succeeds().out


@pytest.mark.exhaustive
@pytest.mark.parametrize("option", ["--mca btl_tcp_if_include eth0", ""], ids=["by an option", "by a file"])
def test_a_bridge_that_is_not_used_is_not_blamed(freezer, option):
    cluster = Cluster(freezer).start_sshd()
    add_docker_bridges(cluster)
    program = f"{STACKS}/ompi4/bin/python $JOBS/faults.py deadlock"
    write("/mnt/home/alice/.openmpi/mca-params.conf", "" if option else "btl_tcp_if_exclude = lo,docker0\n")
    message, fix = hang_of(cluster.on(None, f"{EAGER} mpirun -H n1,n2 {option} {program}", "alice"))
    assert "docker0" not in message and "calls match" in fix


@pytest.mark.exhaustive
def test_a_network_that_one_node_does_not_answer_in(freezer):
    cluster = Cluster(freezer).start_sshd()
    for name, peer, number in (("n1", 2, 1), ("n2", 1, 2)):
        link = f"ip link add eth1 type veth; ip addr add 10.88.0.{number}/24 dev eth1; ip link set eth1 up"
        silent = f"ip link set veth0 up; ip neigh add 10.88.0.{peer} lladdr 02:00:00:00:00:09 dev eth1"
        cluster.on(name, f"{link}; {silent}").succeeds()
    line = f"mpilaunch --set watch.silence=12s mpirun -H n1,n2 {STACKS}/ompi4/bin/python $JOBS/bulk.py"
    message, fix = hang_of(cluster.on(None, line, "alice"))
    assert "gets no answer from 10.88.0." in message and "OMPI_MCA_btl_tcp_if_include=eth0" in fix


def test_communicators_that_are_never_freed():
    write("dup.py", "from mpi4py import MPI\nkept = []\nwhile True:\n    kept.append(MPI.COMM_WORLD.Dup())\n")
    assert "all 2048 communicators" in explained(run("mpiexec -n 2 python dup.py", "mpich"))["message"]
    job = shell("mpilaunch mpiexec -n 2 python dup.py 2>&1 | cat", "mpich").wait()
    assert re.search(r"died first: Exception: Too many communicators \(0/2048 .* at dup.py:4", job.out), job
    assert "[mpi-limit]" in job.out and "fix: free each communicator" in job.out, job


def test_lammps_is_quoted():
    line, quoted = f"mpirun -n 2 lmp -in {write('in.lost', LOST_ATOMS)}", 'stopped with "ERROR: Lost atoms: original'
    assert quoted in explained(run(line))["message"]
    job = run(f"mpilaunch {line}")
    assert job.status == 1 and quoted in job.err.splitlines()[-1], job


@pytest.mark.exhaustive
def test_srun_kills_the_tasks_that_outlast_its_wait(freezer):
    cluster, line = Cluster(freezer).start_slurm(), "srun -N2 -W1 sh -c '[ $SLURM_PROCID = 0 ] || sleep 99'"
    assert "another had finished 1 s before" in explained(cluster.on("n1", line, "alice").wait())["message"]
    job = cluster.on("n1", f"mpilaunch {line} >job.log 2>&1; cat job.log", "alice").wait()
    assert "[launcher-ended]" in job.out and "oom-kill" not in job.out, job


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the instruction is one of x86's")
@pytest.mark.parametrize("launcher", ["", "mpirun -n 2"])
def test_an_instruction_that_the_processor_lacks(launcher):
    code = '#include <mpi.h>\n#include <unistd.h>\nint main() { MPI_Init(0, 0); sleep(1); asm("pfadd %mm0, %mm1"); }\n'
    run(f"mpicc.openmpi -o old {write('old.c', code)}").succeeds()  # 3DNow!, which no processor has had since 2011
    assert run(f"{launcher} ./old").status in (-signal.SIGILL, 128 + signal.SIGILL)
    job = run(f"mpilaunch {launcher} ./old")
    model = " ".join(re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[1].split())
    assert f"built for another processor than this {model}" in job.err and "gdb" not in job.err, job


def test_a_killed_job_is_not_sent_to_a_debugger():
    job = run("mpilaunch sh -c 'kill -9 $$'")
    assert "died of SIGKILL" in job.err and "fix:" not in job.err, job


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("variables", "said", "fix"),
    [
        ("GLOO_SOCKET_IFNAME=docker0 MASTER_ADDR=n1", "Gloo could not reach another rank at 172.17.0.1", "GLOO_SOCKET"),
        ("GLOO_SOCKET_IFNAME=lo MASTER_ADDR=n1", "another rank at 127.0.0.1", "GLOO_SOCKET_IFNAME"),
        ("MASTER_ADDR=head", "no rendezvous answered at head:29500", "MASTER_ADDR"),
    ],
)
def test_the_log_of_ranks_that_never_connect(freezer, variables, said, fix):
    cluster = Cluster(freezer)
    add_docker_bridges(cluster)
    write("join.py", JOINS.format("import datetime\ndist.init_process_group('gloo', timeout=datetime.timedelta(0, 9))"))
    line = f"{variables} MASTER_PORT=29500 WORLD_SIZE=2 RANK={{}} python join.py"
    jobs = [cluster.on(name, line.format(rank), "alice", "torch") for rank, name in enumerate(("n1", "n2"))]
    found = explained(
        until(lambda: next((job for job in jobs if job.status and "29500" * ("head" in variables) in job.err), None))
    )
    assert said in found["message"] and fix in found["fix"], found


def sockets_directories():
    return [path for path in files() if re.fullmatch(r"/tmp/pymp-\w+", path)]


@pytest.mark.exhaustive
def test_clean_removes_the_sockets_of_killed_loaders():
    code = """\
import signal, torch
batches = iter(torch.utils.data.DataLoader(torch.ones(99, 4), num_workers=2))
next(batches), next(batches), print("ready", flush=True), signal.pause()
"""
    job = Job(["python", "-c", code], "torch", "alice").says("ready")
    assert len(sockets_directories()) == 2 and all(item["verdict"] != "removed" for item in clean(user="alice"))
    assert len(sockets_directories()) == 2
    job.kill_tree()
    clean(user="alice")
    assert not sockets_directories()


def test_a_killed_jobs_sockets_go_with_it_and_a_live_neighbours_stay():
    Job(["python", "-c", LISTENS.format("signal.pause()")], user="alice").says("ready")
    neighbours = sockets_directories()
    write("dies.py", LISTENS.format("os.kill(os.getpid(), signal.SIGKILL)"))
    run("mpilaunch python dies.py", user="alice").says("ready")
    assert sockets_directories() == neighbours
    run("python dies.py", user="alice")
    assert len(sockets_directories()) == 2
    clean(user="alice")
    assert sockets_directories() == neighbours


@pytest.mark.parametrize(
    "code",
    [
        "util.get_temp_dir(); time.sleep(0.3); child = Process(target=listen); child.start(); child.join()",
        "forkserver.ensure_running(); os.kill(forkserver._forkserver._forkserver_pid, 9)",
    ],
    ids=["its worker was killed", "its fork server was killed"],
)
def test_a_dead_socket_in_a_live_processs_directory_stays(code):
    start = """\
import os, signal, time
from multiprocessing import Process, connection, forkserver, util
def listen():
    listener = connection.Listener()
    os.kill(os.getpid(), signal.SIGKILL)
"""
    Job(["python", "-c", f"{start}{code}\nprint('ready', flush=True); signal.pause()"], user="alice").says("ready")
    until(lambda: "pymp-" not in Path("/proc/net/unix").read_text())
    (item,) = (item for item in clean(user="alice") if "pymp-" in item["name"])
    assert "its owner may be python" in item["reason"] and sockets_directories()
    kill(named("python"))
    clean(user="alice")
    assert not sockets_directories()


@pytest.mark.exhaustive
def test_a_directory_stays_whose_owner_closes_its_socket_during_the_survey():
    code = """\
import os, signal, multiprocessing.connection as connection
listener = connection.Listener()
print(listener.address, flush=True)
while not os.path.exists("listed"):
    os.sched_yield()
listener.close()
print("closed", flush=True)
signal.pause()
"""
    survey = """\
import os
from mpilaunch.clean import socket_directories
(found,) = socket_directories.find(["/tmp"])
open("listed", "w").close()
while os.listdir(found.path):
    os.sched_yield()
print(socket_directories._Survey().judge(found).remove)
"""
    Job(["python", "-c", code]).says("pymp-")
    assert run([f"{STACKS}/product/bin/python", "-c", survey]).succeeds().out == "False\n"


def test_ps_shows_the_script_of_a_long_command():
    options = "--oversubscribe --bind-to none --mca btl self,vader --mca pml ob1 -x PATH -n 2"
    Job(f"mpilaunch mpirun {options} {STACKS}/ompi4/bin/python -u $JOBS/hold.py go --rate 0.1").ranks(2)
    assert re.search(r"mpirun \.\.\. python -u hold.py go", run("mpilaunch ps").succeeds().out)
