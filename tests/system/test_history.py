"""Every run can be asked about afterwards, a failure says what has changed, and no job pays for that."""

import json
import os
import re
import signal
import stat
from functools import partial
from pathlib import Path

import jsonschema
import psutil
import pytest

from batch import completes, ended, output, prints, submit
from cluster import Cluster
from harness import Job, becomes_clean, kill, run, shell, until, write
from sandbox import REPOSITORY, STACKS, mount, tmpfs
from stalling import STALLED, serve, stall

HISTORY = Path("/mnt/home/root/.local/state/mpilaunch")
SCHEMA = json.loads((REPOSITORY / "share/mpilaunch/report.schema.json").read_text())
RULE = "[changed-since-success]"
# It goes on until its entry shows that mpilaunch has looked at it, and then fails if it is told to.
PROGRAM = """
import ctypes, glob, os, time
from mpi4py import MPI
import solver
ctypes.CDLL("libsolve.so")
world, entry = MPI.COMM_WORLD, os.path.expanduser("~/.local/state/mpilaunch/*-open.json")

def is_seen():
    try:
        return any("libsolve" in open(path).read() for path in glob.glob(entry))
    except FileNotFoundError:
        return False

while not is_seen():
    time.sleep(0.05)
world.Barrier()
if world.rank == 1 and os.path.exists("/mnt/work/fail"):
    raise RuntimeError("it has diverged")
world.Barrier()
"""
PYTHON = f"{STACKS}/ompi4/bin/python"
SOLVE = f"mpirun -n 2 {PYTHON} -m mpi4py /mnt/work/solve.py"
USUAL = {"PYTHONPATH": "/mnt/work/site", "LD_LIBRARY_PATH": "/mnt/work/old", "LOADEDMODULES": "gcc/12:fftw/3.3.8"}


def runs(**options):
    return run("mpilaunch ps --past --json", **options).quietly_succeeds().json["runs"]


def story(name="last", **options):
    return run(f"mpilaunch explain --job {name}", **options).quietly_succeeds().out


def changes(job):
    (line,) = [line for line in job.err.splitlines() if line.endswith(RULE)]
    return line.removesuffix(RULE).partition("since then: ")[2].strip().split("; ")


def closed(schema):
    """So that a field which the schema lacks is an error too."""
    if isinstance(schema, dict):
        inner = {name: closed(part) for name, part in schema.items()}
        return inner | ({"additionalProperties": False} if "required" in schema else {})
    return schema


def install_program():
    write("solve.py", PROGRAM)
    write("site/solver/__init__.py", "")
    write("site/solver-1.4.dist-info/METADATA", "Name: solver\nVersion: 1.4\n")
    shell("mkdir old new; gcc -shared -x c /dev/null -o old/libsolve.so; cp old/libsolve.so new/").succeeds()


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize(
    ("change", "variables", "options", "told"),
    [
        ("mv site/solver-1.4.dist-info site/solver-2.0.dist-info", {}, "", "solver 1.4 → 2.0"),
        ("", {"NCCL_IB_HCA": "mlx5_1"}, "", "NCCL_IB_HCA is new (mlx5_1)"),
        (
            "",
            {"LD_LIBRARY_PATH": "/mnt/work/new"},
            "",
            "libsolve /mnt/work/old/libsolve.so → /mnt/work/new/libsolve.so",
        ),
        ("", {"LOADEDMODULES": "gcc/12:fftw/3.3.10", "FI_PROVIDER": "tcp"}, "", "module fftw 3.3.8 → 3.3.10"),
        ("", {}, "-p cpu-node", "the profile default → cpu-node"),
    ],
    ids=["package", "variable", "library", "module", "profile"],
)
def test_a_change_is_named_first(change, variables, options, told):
    install_program()
    run(f"mpilaunch {SOLVE}", env=USUAL).quietly_succeeds()
    shell(f"touch fail; {change}").succeeds()
    job = run(f"mpilaunch {options} {SOLVE}", env=USUAL | variables)
    assert job.status and changes(job)[0] == told, job
    assert "solver" in runs()[0]["setup"]["loaded_packages"], "it is pure Python"
    assert told in story() and "the culprit is rank 1 on head: RuntimeError: it has diverged" in story()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_new_node_is_named_first(freezer):
    cluster = Cluster(freezer).start_sshd()
    install_program()

    def on(hosts):
        exports = "-x PYTHONPATH -x LD_LIBRARY_PATH"
        line = SOLVE.replace("-n 2", f"-n 2 -H {hosts} {exports}")
        return cluster.on("n1", f"mpilaunch {line}", env=USUAL).wait()

    on("n1:2").succeeds()
    write("fail", "")
    job = on("n1,n2")
    assert changes(job)[0] == "rank 1 ran on n2, which no successful run has used", job


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("stack", "line"),
    [
        ("ompi4", "mpilaunch mpirun -n 2 python"),
        ("mpich", "mpiexec -n 2 mpilaunch python"),
        ("ompi5", "mpilaunch mpirun -n 2 python"),
        ("ompi4", "mpirun -n 2 mpilaunch python"),
        ("ompi5", "mpirun -n 2 mpilaunch python"),
        ("mpich", "mpilaunch -n 2 python"),
        ("impi", "mpilaunch mpirun -n 2 python"),
        ("impi", "mpirun -n 2 mpilaunch python"),
    ],
)
def test_two_successes_in_a_row_do_not_differ(stack, line):
    install_program()
    for _ in range(2):
        run(f"{line} solve.py", stack, env=USUAL).quietly_succeeds()
    until(lambda: [entry["outcome"] for entry in runs()] == ["succeeded"] * 2, runs)
    second, first = runs()
    setup = second["setup"]
    assert (setup["size"], setup["nodes"], setup["packages"]["solver"]) == (2, ["head"], "1.4"), setup
    assert "mpi4py" in setup["loaded_packages"] and any("libmpi" in name for name in setup["libraries"]), setup
    assert setup["transports"] == ["shared memory"]
    assert [rank["rank"] for rank in second["ranks"] if rank["peak_bytes"] > 2**23] == [0, 1]
    assert story(f"{second['job']} --against {first['job']}").endswith(":\n  nothing recorded differs\n")


def test_only_a_change_of_code_is_not_told_after_an_exception_but_is_after_a_crash():
    git = "git -c user.name=a -c user.email=a@b"
    shell(f"echo pass >job.py; git init -q; git add job.py; {git} commit -qm one; git pack-refs --all").succeeds()
    run("mpilaunch python job.py").quietly_succeeds()
    shell(f"echo 1/0 >job.py; {git} commit -qam two").succeeds()
    new, old = run("git log --format=%H").out.split()
    raised = run("mpilaunch python job.py --fast")
    assert raised.status == 1 and "mpilaunch" not in raised.err, raised
    failure, success = runs()
    assert (success["setup"]["program"]["commit"], failure["setup"]["program"]["commit"]) == (old, new)
    assert f"--against {success['job']} shows 3 differences" in story()
    write("job.py", "import os; os.abort()")
    assert changes(run("mpilaunch python job.py")) == [f"commit {old[:9]} → {new[:9]}"]
    assert RULE not in run("mpilaunch --skip changed-since-success python job.py").err


def test_the_python_in_which_a_rank_begins_as_mpilaunch_is_not_the_programs():
    """The script stands for a start that is slow on a busy node."""
    python = f"{STACKS}/ompi4/bin/python"
    write("job.py", "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\n")
    write("_mpilaunch", f"import os, time\ntime.sleep(1)\nos.execv({python!r}, [{python!r}, 'job.py'])\n")
    job = Job(f"mpilaunch sh -c 'exec {STACKS}/product/bin/python -IS ./_mpilaunch'")
    until(lambda: [entry["setup"]["interpreter"] for entry in runs()] == [python], runs)
    write("go", "")
    job.succeeds()


def test_what_a_script_exports_is_compared():
    waiting = "until grep -qs NCCL_ALGO ~/.local/state/mpilaunch/*-open.json; do sleep 0.05; done"
    program = f'python -c "import os, sys; os.system(sys.argv[1])" "{waiting}"'
    write("job.sh", f"#!/bin/bash\nexport NCCL_ALGO=$(cat algorithm)\n{program}\ntest $NCCL_ALGO = ring\n")
    assert shell("echo ring >algorithm; mpilaunch ./job.sh").wait().status == 0
    assert changes(shell("echo tree >algorithm; mpilaunch ./job.sh").wait()) == ["NCCL_ALGO ring → tree"]


@pytest.mark.slow
def test_a_hang_is_told_with_its_changes_and_survives_a_kill():
    write("job.py", "import os\nfrom mpi4py import MPI\nif 'UCX_TLS' in os.environ: MPI.COMM_WORLD.recv()")
    line = "mpilaunch --set watch.silence=1s mpirun -n 2 python job.py"
    run(line).quietly_succeeds()
    job = Job(line, env={"UCX_TLS": "tcp", "OMP_NUM_THREADS": "1"})
    until(lambda: RULE in job.err and any(len(entry["findings"]) > 1 for entry in runs()), job)
    assert changes(job) == ["UCX_TLS is new (tcp)", "OMP_NUM_THREADS is new (1)"]
    until(lambda: RULE in story() and "running (deadlock)" in run("mpilaunch ps --past").out)
    assert "it is still running" in story()
    job.kill_tree()
    assert "killed (deadlock)" in run("mpilaunch ps --past").out
    assert all(text in story() for text in ("was killed", "[deadlock]", "job.py:3", "UCX_TLS is new")), story()


@pytest.mark.slow
@pytest.mark.sample(1)
@pytest.mark.parametrize("end", ["node", "cancel", "limit"])
@pytest.mark.parametrize(
    "line", ["mpilaunch {} srun --mpi=pmix", "srun --mpi=pmix mpilaunch {}", "mpilaunch {} mpirun"]
)
def test_a_deadlocked_batch_job_is_explained_from_the_head_node(freezer, end, line):
    cluster = Cluster(freezer).start_slurm()
    number = submit(f"{line.format('--set watch.silence=2s')} python $JOBS/faults.py deadlock", options="-N 2 -t 5")
    prints(number, "[deadlock]")
    until(lambda: "unfinished (deadlock)" in run("mpilaunch ps --past", user="alice").out, lambda: output(number))
    assert "it is still running, or" in story(number, user="alice")
    if end == "node":
        kill([*cluster.processes("n1"), cluster.daemon("n1", "slurmd")])
        # The controller would take minutes to notice.
        run(f"scontrol update JobId={number} Requeue=0").succeeds()
        run("scontrol update NodeName=n1 State=DOWN Reason=dead").succeeds()
    else:
        run(f"scancel {number}" if end == "cancel" else f"scontrol update JobId={number} EndTime=now").succeeds()
    state = {"cancel": "CANCELLED", "limit": "TIMEOUT", "node": "NODE_FAIL"}[end]
    assert ended(number) == state
    told = story(number, user="alice")
    for text in (f"job {number} is {state}", "2 ranks on n[1-2]", "[deadlock]", "faults.py:", f"/{number}.out"):
        assert text in told, told
    assert end != "limit" or "time limit" in told.lower(), told
    assert len(runs(user="alice")) == 1
    listed = partial(run, "mpilaunch ps --past", user="alice")
    until(lambda: re.search(r"killed \(deadlock\)|hung", listed().out), lambda: f"{listed()}\n{runs(user='alice')}")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_under_the_hooks_only_the_launch_has_an_entry(freezer):
    run("mpilaunch slurm install --dir /run/hooks --log /mnt/hooks.log").succeeds()
    lines = [f"{key}=/run/hooks/{name}" for key, name in (("TaskProlog", "task-prolog"), ("Epilog", "epilog"))]
    Cluster(freezer).start_slurm(*lines)
    script = "test $MPILAUNCH_JOB && srun true && mpilaunch sh -c 'mpilaunch true; exit $SLURM_ARRAY_TASK_ID'"
    number = submit(script, options="-N 1 --array=0,3")
    until(lambda: not run("squeue -h").out)
    assert sorted((entry["run"]["element"], entry["status"]) for entry in runs(user="alice")) == [
        (f"{number}_0", 0),
        (f"{number}_3", 3),
    ]
    assert not runs()
    told = story(number, user="alice")
    assert told.startswith(f"job {number}_3 (") and f"2 runs have the id {number}" in told, told
    assert "it succeeded" in story(f"{number}_0", user="alice")


@pytest.mark.slow
@pytest.mark.exhaustive
def test_sruns_ranks_are_looked_at_on_the_batch_jobs_node(freezer):
    Cluster(freezer).start_slurm()
    install_program()
    line = "mpilaunch srun --mpi=pmix python solve.py"
    completes(submit(f"{line}; LD_LIBRARY_PATH=/mnt/work/new {line}", env=USUAL))
    second, first = runs(user="alice")
    assert [(rank["rank"], rank["host"]) for rank in first["ranks"] if rank["peak_bytes"] > 2**23][:2] == [
        (0, "n1"),
        (1, "n1"),
    ]
    assert "mpi4py" in first["setup"]["loaded_packages"] and first["setup"]["nodes"] == ["n[1-2]"]
    assert story(f"{second['job']} --against {first['job']}", user="alice").splitlines()[1:] == [
        "  libsolve /mnt/work/old/libsolve.so → /mnt/work/new/libsolve.so",
        "  LD_LIBRARY_PATH has gained /mnt/work/new and lost /mnt/work/old",
    ]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_one_nodes_success_is_not_taken_for_the_jobs(freezer):
    Cluster(freezer).start_slurm()

    def task(script, variables=""):
        write("task.sh", script)
        number = submit(f"{variables} srun mpilaunch sh task.sh; exit 9", options="-N 2")
        ended(number)
        return number

    waiting = "until grep -qs succeeded ~/.local/state/mpilaunch/*; do sleep 0.05; done"
    number = task(f"test $SLURM_PROCID = 0 || {{ {waiting}; exit 1; }}")
    assert "succeeded (on n1)" in run("mpilaunch ps --past", user="alice").out
    assert "Slurm says that a step of its job has failed" in story(number, user="alice")
    assert RULE not in output(task("exit 3", "NCCL_ALGO=tree"))

    good = task("true")
    assert "how those on other nodes ended is not recorded" in story(good, user="alice")
    assert f"(job {good}, at least on n1); since then: NCCL_ALGO" in output(task("exit 3", "NCCL_ALGO=tree"))


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_job_that_srun_has_made_is_known_by_its_id(freezer):
    cluster = Cluster(freezer).start_slurm()
    cluster.add_login_node()
    job = cluster.on("login", "mpilaunch srun -N 2 --mpi=pmix python $JOBS/hold.py order", "alice")
    job.says("ready 0").says("ready 1")
    until(lambda: [entry for entry in runs(user="alice") if entry["run"]["allocation"]], job)
    write("order", "abort")
    assert job.wait().status
    (entry,) = runs(user="alice")
    assert (entry["run"]["allocation"], entry["run"]["cluster"], entry["setup"]["nodes"]) == ("1", "lab", ["n[1-2]"])
    assert "with 2 ranks on n[1-2]" in story("1", user="alice")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("launch", ["mpilaunch mpirun -H n1,n2", "salloc -Q -N 2 mpilaunch srun --mpi=pmix"])
def test_a_failed_job_has_the_memory_of_the_ranks_on_other_nodes(freezer, launch):
    cluster = Cluster(freezer).start_slurm() if "srun" in launch else Cluster(freezer).start_sshd()
    job = cluster.on("n1", f"{launch} {PYTHON} /mnt/jobs/hold.py /mnt/work/order", "alice")
    job.says("ready 0").says("ready 1")
    for node in ("n1", "n2") if "srun" in launch else ("n2",):
        until(lambda: cluster.on(node, "grep -rq peak_bytes /tmp/mpilaunch-*").wait().status == 0, job)  # noqa: B023
    write("order", "abort")
    assert job.wait().status
    (entry,) = runs(user="alice")
    assert [(rank["rank"], rank["host"]) for rank in entry["ranks"] if rank["peak_bytes"]] == [(0, "n1"), (1, "n2")]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_another_clusters_job_is_not_asked_about(freezer):
    Cluster(freezer).start_slurm()
    for name, cluster in (("7", "lab"), ("8", "other")):
        variables = {"SLURM_JOB_ID": name, "SLURM_CLUSTER_NAME": cluster}
        job = Job("mpilaunch sleep 600", env=variables)
        until(lambda: run(f"mpilaunch ps --past --job {name} --json").json["runs"], job)  # noqa: B023
        kill([psutil.Process(job.pid)])
        job.wait()
    assert "Slurm no longer knows job 7" in story("7") and "Slurm" not in story("8")


@pytest.mark.exhaustive
def test_a_job_that_ends_well_when_it_is_told_to_has_not_succeeded():
    job = Job("mpilaunch sh -c 'trap \"exit 0\" TERM; echo ready; while :; do sleep 0.05; done'")
    until(lambda: "ready" in job.out and runs())
    until(lambda: re.search(r" [1-9][\d.]*s +running", run("mpilaunch ps --past").out))  # its entry is older
    job.process.send_signal(signal.SIGTERM)
    assert job.wait().status == 0
    assert [(entry["outcome"], entry["status"]) for entry in runs()] == [("interrupted", 0)]


@pytest.mark.exhaustive
def test_a_job_that_outlives_a_hangup_has_succeeded():
    job = Job("nohup mpilaunch sh -c 'echo ready; until test -e go; do sleep 0.05; done'")
    until(lambda: "ready" in job.out and runs())
    job.process.send_signal(signal.SIGHUP)
    write("go", "")
    assert (job.wait().status, runs()[0]["outcome"]) == (0, "succeeded")


@pytest.mark.exhaustive
def test_a_loop_of_commands_pushes_out_no_last_success():
    run("mpilaunch /bin/echo").succeeds()
    shell('for i in $(seq 5); do mpilaunch --set history.keep=4 sh -c ": $i"; done').quietly_succeeds()
    assert [entry["command"][0] for entry in runs()] == ["sh", "sh", "sh", "/bin/echo"]


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_home_that_answers_again_gets_the_entry():
    server = serve()
    stall(server)
    reader, writer = os.pipe()
    job = Job("mpilaunch sh -c 'echo ready; read line'", env={"HOME": STALLED}, stdin=reader)
    until(lambda: "ready" in job.out)
    server.process.send_signal(signal.SIGCONT)
    until(lambda: list(Path(STALLED).rglob("*-open.json")))
    os.write(writer, b"\n")
    assert job.wait().status == 0 and list(Path(STALLED).rglob("*-ok.json"))


def test_each_outcome_is_listed_and_fits_the_schema():
    run("mpilaunch --report report.json true").quietly_succeeds()
    run("mpilaunch sh -c 'exit 3'")
    run("mpilaunch python -c 'import os; os.abort()'")
    run("mpilaunch --timeout 0.1s sleep 600")
    run("mpilaunch --expect 2 true")
    job = Job("mpilaunch sleep 600")
    unfinished = until(lambda: [entry for entry in runs() if entry["status"] is None])
    job.process.send_signal(signal.SIGTERM)
    job.wait()
    rows = [re.split(r"  +", line)[5:] for line in run("mpilaunch ps --past").out.splitlines()]
    assert rows == [
        ["OUTCOME", "COMMAND"],
        ["interrupted", "sleep 600"],
        ["refused", "true"],
        ["timed-out", "sleep 600"],
        ["failed (SIGABRT)", "python -c import os; os.abort()"],
        ["failed (3)", "sh -c exit 3"],
        ["succeeded", "true"],
    ]
    for document in (json.loads(Path("report.json").read_text()), *unfinished, *runs()):
        jsonschema.validate(document, closed(SCHEMA))
    assert {stat.S_IMODE(path.stat().st_mode) for path in HISTORY.iterdir()} == {0o600}
    assert stat.S_IMODE(HISTORY.stat().st_mode) == 0o700


def test_a_job_that_takes_our_process_has_an_entry():
    run("mpilaunch --exec sh -c 'exit 3'")
    becomes_clean()
    (entry,) = runs()
    assert (entry["outcome"], entry["status"]) in (("failed", 3), ("ended", None))  # the second before Linux 6.15


def test_a_log_counts_only_while_it_is_the_runs_own():
    write("job.sh", '#!/bin/sh\necho "$1"; exit 1\n')
    shell("mpilaunch --skip tmpdir-too-long ./job.sh 'OSError: AF_UNIX path too long' >job.log").wait()
    shell("mpilaunch --skip oom-kill ./job.sh 'Exceeded job memory limit' >>job.log").wait()
    second, first = (entry["job"] for entry in runs())
    assert re.search(r"AF_UNIX.*job.log:1", story(first)) and "oom-kill" not in story(first)
    assert "job.log:2" in story(second[:6]) and "AF_UNIX" not in story(second)
    write("job.log", "Exceeded job memory limit, in another run that has printed more than the first\n")
    assert "has been overwritten" in story(first) and "job.log:1" not in story(first)


def test_an_entry_has_no_secret_and_no_unknown_variable():
    variables = {"HF_TOKEN": "hunter2-a", "NCCL_NET": "x-hunter2-a", "TF_API_KEY": "hunter2-b", "PLAIN": "hunter2-c"}
    options = "--set env.set.OTHER=hunter2-d --set mca.some_password=hunter2-g"
    waiting = "until grep -qs NCCL_PROTO ~/.local/state/mpilaunch/*-open.json; do sleep 0.05; done"
    write("job.sh", '#!/bin/sh\nexport DB_PASS=hunter2-e NCCL_PROTO=y-hunter2-e\nexec python -c "$@"\n')
    words = f"'import os; os.system(\"{waiting}\")' --token hunter2-f"
    run(f"mpilaunch {options} ./job.sh {words}", env=variables).succeeds()
    (path,) = HISTORY.iterdir()
    setup = json.loads(path.read_text())["setup"]
    assert (setup["variables"]["NCCL_NET"], setup["program_variables"]["NCCL_PROTO"]) == ("x-(hidden)", "y-(hidden)")
    assert re.findall(r".{60}hunter2.{9}", path.read_text()) == []


def test_the_history_is_bounded_and_keeps_other_programs_last_successes():
    run("mpilaunch echo").succeeds()
    foreign = write(HISTORY / "notes.json", "{}")
    abandoned = write(f"{next(HISTORY.glob('*-ok.json'))}.part", "{")
    os.utime(abandoned, (0, 0))
    task = "SLURM_JOB_ID=$((100 + i)) SLURM_ARRAY_JOB_ID=100 SLURM_ARRAY_TASK_ID=$i mpilaunch --set history.keep=4"
    shell(f'for i in $(seq 8); do {task} sh -c ": $i" & done; wait').quietly_succeeds()
    shell("mpilaunch --set history.keep=4 true $(seq -f %02000g 200)").quietly_succeeds()
    programs = [entry["command"][0] for entry in runs()]
    assert (programs, foreign.exists(), abandoned.exists()) == (["true", "sh", "sh", "echo"], True, False)
    assert runs()[0]["is_truncated"] and max(path.stat().st_size for path in HISTORY.iterdir()) <= 2**17


def test_it_can_be_switched_off_or_moved():
    run("mpilaunch --set history.keep=0 true").quietly_succeeds()
    run("mpilaunch --set history.keep=0 sh -c 'mpilaunch true; :'").quietly_succeeds()  # an inner launch has no entry
    run("mpilaunch --dry-run true").succeeds()
    assert os.listdir("/mnt/home/root") == []
    run("mpilaunch true", env={"XDG_STATE_HOME": "/mnt/work/state"}).quietly_succeeds()
    write("p.yaml", "history: {dir: /mnt/work/runs}")
    run("mpilaunch -p p.yaml true").quietly_succeeds()
    assert len(os.listdir("state/mpilaunch")) == len(run("mpilaunch ps --past -p p.yaml --json").json["runs"]) == 1
    assert "no run has left an entry" in run("mpilaunch ps --past").out


@pytest.mark.parametrize("fault", ["missing", "unset", "read-only", "full", "another user's"])
def test_a_home_that_cannot_be_used_costs_nothing(fault):
    home = {"missing": "/mnt/missing", "unset": None, "another user's": "/mnt/home/alice"}.get(fault, "/mnt/small")
    tmpfs("/mnt/small", "size=4k")
    if fault == "full":
        write("/mnt/small/data", "x" * 4096)
    elif fault == "read-only":
        mount("-o", "remount,ro", "/mnt/small")
    job = run("mpilaunch sh -c 'echo ran; exit 3'", env={"HOME": home})
    assert (job.status, job.out, job.err) == (3, "ran\n", "")
    assert not os.path.exists("/mnt/missing") and os.listdir("/mnt/home/alice") == []
    assert [path.name for path in Path("/mnt/small").rglob("*") if path.is_file()] == ["data"] * (fault == "full")
    assert fault != "full" or os.path.isdir("/mnt/small/.local/state/mpilaunch"), "it has not even tried"


def test_a_home_that_stalls_during_the_job_is_not_told_of():
    server = serve()
    reader, writer = os.pipe()
    job = Job("mpilaunch --set cleanup.processes=all sh -c 'read line; exit 3'", env={"HOME": STALLED}, stdin=reader)
    until(lambda: list(Path(STALLED).rglob("*-open.json")))
    stall(server)
    os.write(writer, b"\n")
    assert (job.wait().status, job.err) == (3, ""), job
    becomes_clean(besides=[server.pid])


def test_bad_questions_and_damaged_entries():
    def refused(words):
        job = run(f"mpilaunch {words}")
        assert job.status == 2 and "report it" not in job.err, job
        return job.err

    assert "no run has left an entry" in refused("explain --job last")
    run("mpilaunch true").succeeds()
    (path,) = HISTORY.iterdir()
    edited = json.dumps(json.loads(path.read_text()) | {"command": None})
    for number, text in enumerate(("", "[]", '{"job": 1}', path.read_text()[:200], edited)):
        write(path.with_name(f"999999999999{number}{path.name[13:]}"), text)
    assert len(runs()) == 1 and "it succeeded" in story()
    assert "explain --job 4711" in refused("explain 4711")
    assert "ps --past" in refused("explain --job 4711")
    assert "--against goes with --job" in refused("explain --against last")
    assert "for running jobs" in refused("ps --past --stacks")
    os.chmod(HISTORY.parent, 0o700)
    assert "cannot read the history" in run("mpilaunch ps --past", user="alice", env={"HOME": "/mnt/home/root"}).err


GROWING = """
import multiprocessing, os, sys, time
from mpi4py import MPI

ballast = b"x" * 2**25  # the kernel kills the largest process, which mpilaunch would be

def grow(keep):
    while True:
        keep(b"x" * 2**22)
        time.sleep(0.03)

if MPI.COMM_WORLD.rank == 1 and sys.argv[1] == "rank":
    grow([].append)
elif MPI.COMM_WORLD.rank == 1 and sys.argv[1] == "files":
    file = os.open("/dev/shm", os.O_TMPFILE | os.O_WRONLY)
    grow(lambda block: os.write(file, block))
elif MPI.COMM_WORLD.rank == 1:
    worker = multiprocessing.get_context("fork").Process(target=grow, args=([].append,))
    worker.start()
    worker.join()
    raise RuntimeError("its worker has died")
MPI.COMM_WORLD.Barrier()
"""


@pytest.mark.slow
@pytest.mark.sample(2)
@pytest.mark.parametrize("launch", ["mpilaunch mpirun -n 2", "mpirun -n 2 mpilaunch"])
@pytest.mark.parametrize(
    ("taker", "victim", "holder"),
    [
        ("rank", "rank 1 on head", "2 ranks"),
        ("worker", "a worker of rank 1 on head", "1 worker"),
        ("files", "rank", "/dev/shm"),
    ],
)
def test_who_took_the_memory(memory_cgroup, launch, taker, victim, holder):
    write("job.py", GROWING)
    line = f"{launch} python -m mpi4py job.py {taker}"
    job = shell(f"echo $$ >{memory_cgroup}/cgroup.procs; {line}", "ompi4").wait()
    for told in (job.err, story()):
        assert re.search(rf"(it killed|ended then was) {victim}", told), told
        assert re.search(rf"held by {holder}[^(]*\(\d\d\d(\.\d)? MiB\)", told), told
        growth = r"had [\d.]+ MiB of the 256 MiB that the job may use, and was growing by [\d.]+ .iB each"
        assert re.search(growth, told) if taker != "files" else "keep less in /dev/shm" in told, told


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_lone_process_is_no_other_process(memory_cgroup):
    write("job.py", "import time\nkept = [b'x' * 2**25]\nwhile True: kept.append(b'x' * 2**22); time.sleep(0.03)")
    job = shell(f"echo $$ >{memory_cgroup}/cgroup.procs; mpilaunch python job.py").wait()
    assert "the memory was held by 1 process (" in job.err, job


LEAKING_LOADER = """
import time, torch

class Leaking(torch.utils.data.IterableDataset):
    def __iter__(self):
        kept = []
        while True:
            kept.append(b"x" * 2**23)
            time.sleep(0.03)
            yield 0

for _ in torch.utils.data.DataLoader(Leaking(), num_workers=1):
    pass
"""


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_leaking_loader_worker_is_named(memory_cgroup):
    write("job.py", LEAKING_LOADER)
    limit = next(path for name in ("limit_in_bytes", "max") if (path := memory_cgroup / f"memory.{name}").exists())
    limit.write_text("1G")
    job = shell(f"echo $$ >{memory_cgroup}/cgroup.procs; mpilaunch python job.py", "torch").wait()
    assert "a loader worker on head" in job.err and "of the 1 GiB that the job may use" in job.err, job
