"""Ordinary jobs give the same results with and without the hooks, however those are set up or broken."""

import json
import os
import re
from pathlib import Path

import pytest

import releases
from batch import SLURMD, completes, requeue, start_again, submit
from cluster import NODES, Cluster
from corpus import SCRIPTS
from harness import printed_to, run, until, write
from sandbox import STACKS, USERS

pytestmark = pytest.mark.slow
LINES = ("Prolog=/mnt/hooks/prolog", "TaskProlog=/mnt/hooks/task-prolog", "Epilog=/mnt/hooks/epilog")
ALLOC = "PrologFlags=Alloc"
PRODUCT = STACKS / "product"
SLURMS_REMARKS = re.compile(r".*(?:DUE TO JOB REQUEUE|Prolog hung on node).*\n")
SAMPLE = ("sbcast", "cd", "ssh", "export-none", "heterogeneous")


def install(options=""):
    run(f"mpilaunch slurm install --dir /mnt/hooks --log /mnt/log {options}").quietly_succeeds()


def outputs(name):
    return sorted(Path(name).glob("slurm-*.out"), key=lambda path: list(map(int, re.findall(r"\d+", path.name))))


def results(names):
    """Submit the scripts all at once, as an ordinary user, and return what each has printed."""
    numbers = {}
    for name in sorted(names, key="requeue".__ne__):  # that one first, since it is waited for
        out = Path("/mnt/work", name)
        out.mkdir()
        os.chown(out, USERS["alice"], USERS["alice"])
        path = write(out / "job", f"#!/bin/bash\n{SCRIPTS[name].text}\n")
        line = f"sbatch --parsable -D {out} --open-mode append {SCRIPTS[name].options} {path}"
        numbers[name] = run(line, user="alice", env={"OUT": str(out), "F": name}).succeeds().out.strip()
    if "requeue" in names:
        until(Path("requeue/requeue").exists, lambda: run("squeue").out)
        requeue(numbers["requeue"])
        start_again(numbers["requeue"])
    while waiting := run("squeue -h -o %i").out:
        until(lambda: run("squeue -h -o %i").out != waiting, lambda: run("squeue").out)
    assert run("sinfo -h -R").succeeds().out == ""
    printed = {name: SLURMS_REMARKS.sub("", "".join(map(printed_to, outputs(name)))) for name in names}
    ended = [line.split() for line in run("squeue -h -t all -o '%T %Z'").succeeds().out.splitlines()]
    failed = {Path(directory).name for state, directory in ended if state != "COMPLETED"}
    assert ended and not failed, "".join(f"{name}: {printed.get(name)}" for name in failed)
    return printed


def expected(names):
    return {name: SCRIPTS[name].expected for name in names}


def log():
    return [json.loads(line) for line in Path("/mnt/log").read_text().splitlines()]


def tmpdirs(options="-N 2"):
    """That of the script, and those of its two tasks."""
    return completes(submit("echo $TMPDIR; srun printenv TMPDIR", options=options)).split()


@pytest.mark.long
@pytest.mark.parametrize(
    "setup",
    [
        "hooks",
        *(pytest.param(setup, marks=pytest.mark.exhaustive) for setup in ("bare", "hooks-without-alloc", "log-only")),
    ],
)
def test_ordinary_scripts_print_what_they_print_without_hooks(freezer, setup):
    cluster = Cluster(freezer).start_sshd()
    if setup != "bare":
        install("--log-only" if setup == "log-only" else "")
    lines = {"bare": (), "hooks-without-alloc": LINES}.get(setup, (*LINES, ALLOC))
    cluster.start_slurm(*lines, slurmd_environment=SLURMD)
    assert len(SCRIPTS) >= 25
    assert results(SCRIPTS) == expected(SCRIPTS)
    if setup == "hooks":
        assert [each for each in log() if each["event"] == "failure"] == []
        assert len({each["what"] for each in log() if each["what"].endswith(".tmp")}) >= len(SCRIPTS)
        assert [each for each in cluster.leftovers() if "mpilaunch-" in each] == []
        assert os.listdir("/run/mpilaunch") == []


@pytest.mark.sample(1)
@pytest.mark.parametrize("release", releases.STORED)
def test_a_releases_scripts_work_without_a_change_to_slurm_conf(freezer, release):
    cluster = Cluster(freezer).start_sshd()
    releases.install_hooks(release)
    cluster.start_slurm(*LINES)
    assert results(SAMPLE) == expected(SAMPLE)
    assert tmpdirs() == ["/tmp"] * 3
    assert tmpdirs("-N 1")[0].startswith("/tmp/mpilaunch-2001/")


def test_every_kind_of_job_gets_one_directory_on_all_of_its_nodes(freezer):
    cluster = Cluster(freezer)
    # The script starts as soon as its own node is ready.
    late = write("/mnt/site/late", "#!/bin/sh\n[ $SLURMD_NODENAME$SLURM_JOB_ID != n21 ] || /bin/sleep 1\n")
    install(f"--chain-prolog {late}")
    cluster.start_slurm(*LINES, ALLOC)
    for found in (tmpdirs(), run("srun -N2 printenv TMPDIR", user="alice").succeeds().out.split()):
        assert len(set(found)) == 1 and found[0].startswith("/tmp/mpilaunch-2001/"), (found, log())
    assert completes(submit("srun sh -c 'ls -A $TMPDIR; stat -c %U:%a $TMPDIR'", options="-N2")) == "alice:700\n" * 2

    # This script inherits a step's number.
    run(["srun", "sbatch", "-N2", "-o", "inner", "--wrap", "echo $TMPDIR"], user="alice").succeeds()
    assert until(lambda: os.path.exists("inner") and Path("inner").read_text()).startswith("/tmp/mpilaunch-2001/")

    # Bare, Hydra gives every rank the first node's variables.
    line = "mpirun sh -c 'test -d $TMPDIR && echo $TMPDIR'"
    found = completes(submit(f"echo $TMPDIR; {line}; mpilaunch {line}", "mpich", "-N2")).split()
    assert found == [found[0]] * 5
    cluster.becomes_clean()


def replace_python(text):
    """On one node, the hooks get this script in place of their interpreter."""
    script = write("/mnt/site/python", f"#!/bin/sh\n{text}\n")
    return f"mount -t tmpfs -o mode=755 tmpfs {PRODUCT}/bin; cp {script} {PRODUCT}/bin/python; cp {script} {PRODUCT}/bin/python3"  # noqa: E501


def faults():
    return {
        "missing": lambda: f"mount -t tmpfs tmpfs {PRODUCT}",
        "half-upgraded": lambda: f"mount --bind /dev/null {PRODUCT}/lib/*/site-packages/mpilaunch/slurm_hooks/hooks.py",
        "crashing": lambda: replace_python("echo 'it \"broke\" \\' >&2; kill -SEGV $$"),
        "hanging": lambda: replace_python('case "$*" in *epilog*) exit 1 ;; esac; exec /bin/sleep 600'),
        "full": lambda: "mount -t tmpfs -o size=512k,mode=1777 tmpfs /tmp",
        "name-taken": lambda: "install -d -o bob -m 777 /tmp/mpilaunch-2001",
    }


@pytest.mark.parametrize(
    ("fault", "node"),
    [
        pytest.param(fault, node, marks=() if (fault, node) == ("crashing", "n2") else pytest.mark.exhaustive)
        for fault in faults()
        for node in NODES
    ],
)
def test_a_broken_hook_on_one_node_costs_no_job_and_no_node(freezer, fault, node):
    cluster = Cluster(freezer).start_sshd()
    install()
    cluster.on(node, faults()[fault]()).succeeds()
    cluster.start_slurm(*LINES, ALLOC)
    names = {"hanging": SAMPLE[:1]}.get(fault, (*SAMPLE[:4], "nested-from-n2"))
    assert results(names) == expected(names)
    if fault not in ("full", "name-taken"):
        failures = [each for each in log() if each["event"] == "failure"]
        assert {each["host"] for each in failures} == {node}
        assert {each["by"] for each in failures} >= {"prolog", "epilog"}
        assert {each["user"] for each in failures} == {"alice"}
        assert " prolog\n" in Path(f"/run/mpilaunch/failures.{node}").read_text()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("release", "module"), [(None, "__main__"), ("4429f5c", "clean/survey_files")])
def test_a_hook_that_hangs_ends_within_the_sites_time_limit(freezer, release, module):
    """That release's scripts know of no limit, so they are safe only once Python has come as far as the hook."""
    cluster = Cluster(freezer).start_slurm(*LINES, "PrologEpilogTimeout=8")
    releases.install_hooks(release) if release else install()
    (path,) = PRODUCT.glob(f"lib/*/site-packages/mpilaunch/{module}.py")
    hang = "import time\ndef segments(known): time.sleep(600)\n"
    text = path.read_text() + hang if release else hang + "segments(())\n"
    cluster.on("n1", f"mount --bind {write('/mnt/site/hang.py', text)} {path}").succeeds()
    assert results(["one-node"]) == expected(["one-node"])
    assert "epilog" in {each["by"] for each in log() if each["event"] == "failure"}
