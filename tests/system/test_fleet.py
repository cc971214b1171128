"""Root's view of every user, the formats for monitoring, many nodes at once, and the files that are shipped for it."""

import json
import os
import pwd
import re
import shlex
import subprocess
from pathlib import Path
from signal import SIGKILL, SIGSTOP

import psutil
import pytest

from batch import SLURMD, completes, output, prints, program, reports, submit
from cluster import Cluster
from harness import Job, alive, files, kill, named, run, shell, write
from sandbox import STACKS, replace, tmpfs

NO_MPI = {"PATH": f"{STACKS}/bin"}
SHARE = STACKS / "product/share/mpilaunch"
SEGMENT = "head -c 8192 /dev/zero >/dev/shm/nccl-aB3dE9"


def faults(report):
    return [
        (each["rule"], each["severity"], each["hosts"]) for each in report["findings"] if each["severity"] != "info"
    ]


def fill(path):
    return f"mount -t tmpfs -o size=2m,mode=1777 tmpfs {path}; cat /dev/zero >{path}/full 2>/dev/null; true"


def promtool(metrics):
    command = [STACKS / "services/usr/bin/promtool", "check", "metrics"]
    checked = subprocess.run(command, input=metrics, text=True, capture_output=True)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, ""), metrics


@pytest.mark.slow
def test_root_sees_every_users_jobs():
    Job("mpilaunch mpirun -n 2 python $JOBS/hold.py go", user="alice").ranks(2)
    Job(["python", "/mnt/jobs/hold.py", "go", "\x1b[2J\nforged"], "mpich", "bob").ranks(1)
    assert "--all-users" in run("mpilaunch ps").quietly_succeeds().out
    jobs = run("mpilaunch ps --all-users --json").quietly_succeeds().json["jobs"]
    assert [(each["user"], each["wrapped"], each["state"], each["ranks"]) for each in jobs] == [
        ("alice", True, "live", 2),
        ("bob", False, "live", 1),
    ]
    table = run("mpilaunch ps --all-users").quietly_succeeds().out
    assert [line.split()[0] for line in table.splitlines()] == ["USER", "alice", "bob"] and "\x1b" not in table
    shown = run(f"mpilaunch ps --all-users --stacks --json --job {jobs[0]['id']}").quietly_succeeds().json
    assert sorted(each["rank"] for each in shown["ranks"]) == [0, 1]
    for command in ("ps", "doctor"):
        refused = run(f"mpilaunch {command} --all-users", user="alice")
        assert (refused.status, "is for root" in refused.err) == (2, True)


def test_root_hears_of_users_leftovers_and_of_a_full_disk_in_every_format():
    assert run("mpilaunch doctor --format nhc", env=NO_MPI).quietly_succeeds().out == "OK: mpilaunch found no fault\n"
    replace("/etc/passwd", Path("/etc/passwd").read_text().replace("bob:", 'b"o\\b:'))
    shell(SEGMENT, user="bob").succeeds()
    report = run("mpilaunch doctor --all-users --json", env=NO_MPI).quietly_succeeds().json
    assert [(each["user"], each["bytes"]) for each in report["leftovers"]] == [('b"o\\b', 8192)]
    assert faults(report) == [("shm-leftovers", "warning", ["head"])]

    shell(fill("/tmp")).succeeds()
    assert run("mpilaunch doctor", env=NO_MPI).status == 1
    line = run("mpilaunch doctor --format nhc", env=NO_MPI)
    assert line.status == 1 and re.fullmatch(r"ERROR: /tmp is full \[tmpdir-unusable\]; [^'\n]*\n", line.out), line
    metrics = run("mpilaunch doctor --format prometheus", env=NO_MPI).out
    promtool(metrics)
    for sample in (
        "healthy 0",
        'leftover_bytes{kind="segment",user="b\\"o\\\\b"} 8192',
        "orphan_processes 0",
        'free_bytes{path="/tmp"} 0',
        'findings{rule="tmpdir-unusable",severity="error"} 1',
        'hook_failures_total{hook="epilog"} 0',
    ):
        assert f"\nmpilaunch_{sample}\n" in metrics
    assert "/dev/shm/nccl-aB3dE9" in files()


def test_one_users_odd_records_neither_blind_root_nor_flood_its_log():
    kept = "mpilaunch --set tmpdir.mode=private --keep-tmp printenv TMPDIR"
    tmpdir = run(kept, user="alice").succeeds().out.strip()
    record = Path(tmpdir).with_suffix(".kept")
    launch = json.loads(record.read_text().splitlines()[0])
    record.write_text(json.dumps({**launch, "keep": "never", "allocation": '"\n' * 10**5}))
    odd = write(record.with_name("0123456789ab.job"), json.dumps({**launch, "start": 10**400}))
    os.chown(odd, record.stat().st_uid, -1)
    run("mpilaunch ps --all-users").quietly_succeeds()
    run("mpilaunch clean --all-users --log /mnt/log").quietly_succeeds()
    assert json.loads(Path("/mnt/log").read_text())["what"] == tmpdir and os.path.getsize("/mnt/log") < 2000


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("doctor --format xml", "not one of nhc, prometheus"),
        ("doctor --format nhc --json", "exclude each other"),
        ("clean --nodes all", "this is none"),
        ("ps --nodes 'n[2-1]'", "faulty range"),
        ("doctor --nodes=-oProxyCommand=x", "not a host's name"),
        ("clean --nodes 'n1;touch x'", "not a host's name"),
        ("slurm uninstall", "say where"),
    ],
)
def test_bad_usage(words, said):
    job = run(f"mpilaunch {words}")
    assert (job.status, said in job.err) == (2, True), job


@pytest.mark.slow
@pytest.mark.long
def test_many_nodes_over_ssh(freezer):
    cluster = Cluster(freezer).start_sshd()

    def on_n1(words, **options):
        return cluster.on("n1", f"mpilaunch {words}", "alice", **options).wait()

    healthy = on_n1("doctor --nodes 'n[1-2]'").quietly_succeeds().out
    assert re.fullmatch(r"n\[1-2\] fine\nMPI across nodes: passed in [\d.]+ s\n", healthy), healthy

    job = cluster.on("n1", f"mpilaunch mpirun --bind-to none -H n1:2,n2:2 {program()}", "alice")
    reports(context=job)
    listed = run("mpilaunch ps --json --nodes n1,n2", user="alice").quietly_succeeds().json["jobs"]
    assert [(each["host"], each["ranks"], each["id"]) for each in listed] == [
        (n, 2, listed[0]["id"]) for n in ("n1", "n2")
    ]
    write("go", "exit")
    job.succeeds()
    cluster.becomes_clean()
    assert on_n1("ps --nodes n1,n2").quietly_succeeds().out == "n[1-2]: no MPI jobs\n"

    cluster.on("n2", SEGMENT, "alice").succeeds()
    log = "/mnt/work/it's $(touch pwned)"
    cleaned = on_n1(f"clean --nodes 'n[1-2],n3' --older-than 0 --log {shlex.quote(log)}")
    assert cleaned.out == "n1: nothing to clean\nn2: removed 1 (8 KiB), kept 0\nn3: unknown\n", cleaned
    assert (cleaned.status, "n3: it did not answer [node-unreachable]" in cleaned.err) == (1, True)
    assert json.loads(Path(log).read_text())["host"] == "n2" and not list(Path("/mnt").rglob("pwned"))


@pytest.mark.slow
def test_the_odd_node_stands_out(freezer):
    cluster = Cluster(freezer).start_sshd()
    other = "cp $(realpath /usr/lib/*/libmpi.so.40) /var/tmp/lib; echo >>/var/tmp/lib"
    cluster.on(
        "n2", f"{other}; mount --bind /var/tmp/lib $(realpath /usr/lib/*/libmpi.so.40); {fill('/dev/shm')}"
    ).succeeds()
    job = shell("script -qec 'mpilaunch doctor --nodes n[1-2]' /dev/null", user="alice", env={"TERM": "xterm"}).wait()
    assert job.status == 1 and "of 2 nodes have answered" in job.out, job
    assert re.search(r"\rn1 fine\r\nn2: /dev/shm is full, .*libmpi differs\r\n", job.out), job


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("stack", ["ompi4", "ompi5", "mpich"])
def test_a_node_that_works_alone_but_not_with_others_is_named(freezer, stack):
    cluster = Cluster(freezer)
    cluster.start_sshd()
    write("p.yaml", "verify: {timeout: 10s}\n", 0o644)
    line = "mpilaunch doctor --json -p ./p.yaml --nodes n1,n2"
    assert faults(cluster.on("n1", line, "alice", stack).quietly_succeeds().json) == []
    # It can be logged in to, but cannot open a connection of its own.
    cluster.on(
        "n2",
        "ip rule add ipproto tcp sport 22 lookup main pref 1; ip rule add prohibit to 10.77.0.11 ipproto tcp pref 2",
    ).succeeds()
    job = cluster.on("n1", line, "alice", stack).wait()
    assert (job.status, faults(job.json)) == (1, [("node-cannot-join", "error", ["n2"])]), job


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize("way", ["ssh", "slurm-stopped", "slurm-killed"])
def test_a_dead_node_costs_only_its_deadline(freezer, way):
    cluster = Cluster(freezer)
    if way == "ssh":
        cluster.start_sshd()
        variables = {}
    else:
        cluster.start_slurm()
        number = submit("echo ready; sleep 600")
        variables = {"SLURM_JOB_ID": number, "SLURM_JOB_NODELIST": "n[1-2]"}
        prints(number, "ready")
    cluster.daemon("n2", "slurmd" if variables else "sshd").send_signal(SIGKILL if way == "slurm-killed" else SIGSTOP)
    report = run("mpilaunch clean --json --dry-run --nodes n1,n2", user="alice", env=variables).json
    assert (report["unknown_hosts"], faults(report)) == (["n2"], [("node-unreachable", "error", ["n2"])])


@pytest.mark.slow
def test_the_nodes_of_an_allocation_need_no_ssh(freezer):
    cluster = Cluster(freezer).start_slurm(slurmd_environment=SLURMD)
    assert completes(submit("mpilaunch doctor --nodes all")).startswith("n[1-2] fine\nMPI across nodes: passed")
    number = submit(f"srun --mpi=pmi2 {program('mpich')}", "mpich")
    reports(context=lambda: output(number))
    shown = run(f"mpilaunch ps --json --nodes all --job {number} --stacks", user="alice").quietly_succeeds().json
    assert {each["host"] for each in shown["jobs"]} == {"n1", "n2"}
    assert sorted(each["rank"] for each in shown["ranks"]) == [0, 1, 2, 3]

    # Root finds the job's nodes from the controller, and reaches them with ssh.
    cluster.start_sshd()
    home = pwd.getpwuid(0).pw_dir
    tmpfs(home, "mode=700")
    shell(f"install -m 600 /mnt/ssh/user {home}/key").succeeds()
    table = run(f"mpilaunch ps --all-users --nodes all --job {number}").quietly_succeeds().out
    assert re.search(r"^n\[1-2\] +alice .* live +", table, re.M), table


def shipped(name):
    return (SHARE / name).read_text().replace("/opt/mpilaunch/", f"{STACKS}/product/")


@pytest.mark.parametrize(
    ("doctor", "verdict"),
    [
        ("echo 'ERROR: /tmp is full'; exit 1", "die 1 check_mpilaunch:  ERROR: /tmp is full"),
        ("echo 'WARNING: a few leftovers'", ""),
        ("echo Traceback >&2; exit 1", "log WARNING"),
        ("exec sleep 600", "log WARNING"),
    ],
)
def test_the_health_check_drains_a_node_only_for_an_error_that_doctor_has_found(doctor, verdict):
    """NHC's own two functions are stood in for."""
    command = write("/mnt/site/mpilaunch", f"#!/bin/sh\n{doctor}\n")
    check = (SHARE / "nhc/mpilaunch.nhc").read_text().replace("/opt/mpilaunch/bin/mpilaunch", str(command))
    job = shell(f'die() {{ echo die "$@"; }}; log() {{ echo log "$@"; }}; TIMEOUT=2\n{check}\ncheck_mpilaunch').wait()
    assert job.out.startswith(verdict) and bool(job.out) == bool(verdict), job
    assert job.status == verdict.startswith("die")


@pytest.mark.exhaustive
def test_many_dead_nodes_do_not_hide_the_live_ones_after_them():
    """The stand-in for ssh gives a dead node up after 6 s, and runs a live one's command here."""
    script = 'for word; do host=$last; last=$word; done; [ "$host" != n200 ] || exec sh -c "$last"'
    write("/mnt/site/ssh", f"#!/bin/sh\n{script}\nsleep 6; echo 'ssh: no route to host' >&2; exit 255\n")
    variables = {"PATH": f"/mnt/site:{STACKS}/bin:/usr/bin:/bin"}
    report = run("mpilaunch clean --json --dry-run --nodes n[001-200]", user="alice", env=variables).json
    assert report["unknown_hosts"] == [f"n{number:03}" for number in range(1, 200)]


def test_the_service_cleans_and_its_log_rotates():
    tmpfs("/var/log", "mode=755")
    shell(SEGMENT + "; touch -d '1 hour ago' /dev/shm/*", user="alice").succeeds()
    command = re.search(r"^ExecStart=(.*)", shipped("systemd/mpilaunch-clean.service"), re.M)[1]
    assert run(command, env={"PATH": "/usr/bin:/bin", "HOME": None}).quietly_succeeds().out == ""
    assert files() == []
    settings = write("/mnt/site/logrotate", shipped("logrotate/mpilaunch"), 0o644)
    run(f"{STACKS}/services/usr/sbin/logrotate --force --state /mnt/state {settings}").quietly_succeeds()
    assert json.loads(Path("/var/log/mpilaunch.log.1").read_text())["user"] == "alice"
    assert os.path.getsize("/var/log/mpilaunch.log") == 0


@pytest.mark.parametrize(("name", "user"), [("pbs", "root"), ("lsf", "alice"), ("lsf", "root"), ("flux", "root")])
def test_the_other_epilogs_clean_when_run_by_hand(name, user):
    """No PBS, LSF or Flux runs them here."""
    tmpfs("/var/log", "mode=755")
    shell(SEGMENT + "; touch -d '1 second ago' /dev/shm/*", user="alice").succeeds()
    run([str(write("/mnt/site/epilog", shipped(f"epilogs/{name}")))], user=user).quietly_succeeds()
    assert files() == []


def test_the_hook_for_pbs_cleans_and_accepts():
    """The module `pbs` is a stand-in."""
    tmpfs("/var/log", "mode=755")
    shell(SEGMENT + "; touch -d '1 second ago' /dev/shm/*", user="alice").succeeds()
    event = "Namespace(job=Namespace(id='7.head'), accept=lambda: print('accepted'))"
    write("/mnt/site/pbs.py", f"from argparse import Namespace\ndef event():\n    return {event}\n")
    hook = write("/mnt/site/hook", shipped("epilogs/pbs-hook"))
    assert run(f"python {hook}").quietly_succeeds().out == "accepted\n" and files() == []


@pytest.mark.slow
def test_an_epilog_ends_the_orphaned_ranks_of_its_own_job_alone():
    ranks = {}
    for element in ("1", "2"):
        variables = {"JOB_ID": "7", "SGE_TASK_ID": element}
        job = shell(
            "nohup sleep 600 & mpiexec -launcher fork -n 2 python $JOBS/hold.py go", "mpich", "alice", variables
        )
        ranks[element] = job.ranks(2)
        kill([each for each in psutil.Process(ranks[element][0]).parents() if each.uids().real])
    run("mpilaunch clean -q --older-than 0 --ended-job 7", user="alice").quietly_succeeds()
    assert all(map(alive, ranks["1"] + ranks["2"]))
    run("mpilaunch clean -q --older-than 0 --ended-job 7.1", user="alice").quietly_succeeds()
    assert list(map(alive, ranks["1"] + ranks["2"])) == [False, False, True, True]
    assert len(named("sleep")) == 2
