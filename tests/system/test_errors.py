import os

import pytest

from harness import MODES, becomes_clean, leftovers, run, write
from sandbox import STACKS, mount


def fails(line, status, message, **options):
    job = run(line, **options)
    assert (job.status, job.out) == (status, ""), job
    assert message in job.err, job
    assert all(line.startswith("mpilaunch: ") for line in job.err.splitlines()), job
    return job


@MODES
def test_commands_that_cannot_run(mode):
    write("plain", "true", 0o644)
    write("train.py", "", 0o644)
    write("lost", "#!/no/such/python\n")
    write("windows", "#!/bin/sh\r\ntrue\r\n")
    write("binary", "\x7fELF\0\0\0")
    for command, status, message in (
        ("nothing", 127, "nothing: command not found"),
        ("''", 127, "command not found"),
        ("lost", 127, "write ./lost"),
        ("train.py", 127, "write python train.py"),
        ("./nothing", 127, "no such file"),
        ("./plain", 126, "chmod +x"),
        ("/mnt", 126, "is a directory"),
        ("./lost", 127, "interpreter /no/such/python"),
        ("./windows", 127, "Windows line endings"),
        ("./binary", 126, "Exec format error"),
        ("A=1 true", 127, "put it before mpilaunch"),
        ("'true --flag'", 127, "leave out the quotes"),
        ("'a\n\x1b[2Jb'", 127, r"\x1b[2Jb"),
    ):
        assert fails(f"mpilaunch {mode} {command}", status, message).err.count("\n") == 1
        becomes_clean()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("", 125, "no command"),
        ("-n 4 python -c pass", 125, "add --as mpi or --as torch"),
        ("-np 4 ./a", 127, "./a: no such file"),
        ("--profil x true", 125, "did you mean '--profile'"),
        ("--profile", 125, "needs a value"),
        ("-p gpu-nod true", 125, "did you mean 'gpu-node'"),
        ("-p missing.yaml true", 125, "No such file"),
        ("-p bad true", 125, "write ./bad.yaml"),
        ("-p bad.yaml true", 125, "bad.yaml:2: unknown key 'tmpdri'; did you mean 'tmpdir'?"),
        ("--set tmpdir.mode=privat true", 125, "did you mean 'private'"),
        ("--set tmpdir true", 125, "KEY=VALUE"),
        ("--skip hwloc true", 125, "did you mean 'hwloc-gl'"),
        ("--timeout 1:30 true", 125, "not a duration"),
        ("--expect many true", 125, "neither 'singleton' nor"),
        ("--expect 2 true", 125, "[unexpected-size]"),
        ("--expect singleton mpirun -n 2 true", 125, "[unexpected-size]"),
        ("--exec --timeout 5 true", 125, "leave out --exec"),
        ("--exec --fail-on-leak true", 125, "leave out --exec"),
        ("docter", 127, "did you mean 'doctor'"),
        ("version", 127, "did you mean '--version'"),
        ("ps mine", 2, "`mpilaunch ps --help` lists them"),
        ("ps --stacks 123", 2, "mpilaunch ps --job 123"),
        ("--dry-run clean", 127, "the subcommand comes first: mpilaunch clean --dry-run"),
        ("--set NCCL_DEBUG=INFO true", 125, "did you mean 'env.set.NCCL_DEBUG'"),
        ("--set env.NCCL_DEBUG=INFO true", 125, "did you mean 'env.set.NCCL_DEBUG'"),
        ("env --format fish", 2, "not one of sh"),
        ("env A=1 true", 2, "mpilaunch -- env"),
        ("clean all", 2, "mpilaunch -- clean"),
        ("clean --older-than soon", 2, "not a duration"),
        ("profile check bad.yaml", 2, "bad.yaml:2"),
        ("profile check ''", 2, "cannot read"),
        ("profile check gpu-nod", 2, "did you mean 'gpu-node'"),
    ],
)
def test_bad_usage(words, status, message):
    write("bad.yaml", "version: 1\ntmpdri: {mode: private}")
    assert fails(f"mpilaunch {words}", status, message).err.count("\n") <= 3
    assert leftovers() == []


def test_no_usable_directory():
    for path in ("/tmp", "/var/tmp", "/dev/shm"):
        mount("-o", "remount,ro", path)
    job = fails("mpilaunch touch ran", 125, "[tmpdir-unusable]")
    assert "/var/tmp: read-only file system" in job.err and "fix: set TMPDIR" in job.err
    assert os.listdir() == [] and leftovers() == []
    assert job.err.count("[") == 1
    run("mpilaunch --skip tmpdir-unusable true").succeeds()
    run("mpilaunch true", env={"TMPDIR": "/mnt/work"}).succeeds()


def test_severities_can_be_changed():
    options = {"env": {"TMPDIR": "/proc/none"}}
    assert "warning" in run("mpilaunch true", **options).succeeds().err
    fails("mpilaunch --strict true", 125, "error:", **options)
    fails("mpilaunch --set rules.tmpdir-unusable=error true", 125, "error:", **options)
    run("mpilaunch -q true", **options).quietly_succeeds()
    run("mpilaunch --strict --skip tmpdir-unusable true", **options).quietly_succeeds()


def test_options_end_at_the_command():
    assert run("mpilaunch run -q echo -v --help").quietly_succeeds().out == "-v --help\n"
    assert run("mpilaunch -- ps -o comm= 1").quietly_succeeds().out.strip()


def test_without_proc_the_policies_apply_and_the_job_is_execed():
    mount("-t", "tmpfs", "none", "/proc")
    job = run("mpilaunch sh -c 'echo $$ $TMPDIR $HWLOC_COMPONENTS'").quietly_succeeds()
    assert job.out == f"{job.pid} /tmp -gl\n" and os.listdir("/tmp") == []


def test_a_bug_is_a_message_and_not_the_jobs_status():
    write("bug/sitecustomize.py", "import os\nos.statvfs = None")
    start = f"{STACKS}/product/bin/python -m mpilaunch"  # the command would not load that file
    fails(f"{start} sh -c 'exit 3'", 3, "a bug in mpilaunch", env={"PYTHONPATH": "/mnt/work/bug"})
    fails(f"{start} --strict true", 125, "a bug in mpilaunch", env={"PYTHONPATH": "/mnt/work/bug"})
