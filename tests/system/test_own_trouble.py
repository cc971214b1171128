"""Trouble of mpilaunch's own costs a job one warning, and never its run."""

import json
import os
from pathlib import Path

import pytest

from harness import ONE, TWO, Job, becomes_clean, run, shell, worlds, write
from sandbox import STACKS, tmpfs

FAULTY = f"{STACKS}/product/bin/python $JOBS/faulty.py"
JOB = "sh -c 'echo ran; exit 3'"
# One function of each step before the job, in their order.
STEPS = (
    "profile.lookup:load",
    "clean.sweep:run",
    "facts.command:parse",
    "system.disks:gather",
    "facts.programs:gather",
    "plan.planner:make",
    "checks.preflight:check",
    "trial.verify:verify",
    "agent.prepare:prepare",
    "agent.cleanup_daemon:spawn",
)
# The fallbacks need these too.
BASICS = ("system.host:gather", "integrations.launchers:read_rank", "model.finding:weigh")
FAULTS = pytest.mark.parametrize("fault", ["raise", "stall"])


def ran_with_one_warning(job):
    assert (job.wait().status, job.out) == (3, "ran\n"), job
    assert (job.err.count("warning:"), job.err.count("[own-trouble]")) == (1, 1), job


@FAULTS
@pytest.mark.parametrize("mode", ["", "--exec", "--timeout 1h --report report.json"])
def test_the_job_runs_whichever_step_fails(fault, mode):
    assert run(JOB).status == 3
    # A parent starts its daemon without a deadline, since that takes only a fork.
    for step in STEPS[:-1] if fault == "stall" and mode != "--exec" else STEPS:
        ran_with_one_warning(Job(f"{FAULTY} {step} {fault} {mode} {JOB}"))
    run("mpilaunch true").quietly_succeeds()
    becomes_clean()


@FAULTS
def test_a_program_that_calls_sanitize_goes_on(fault):
    for step in STEPS:
        ran_with_one_warning(Job(f"{FAULTY} {step} {fault} sanitize"))


def test_the_job_runs_even_if_the_fallback_fails():
    for step in BASICS:
        for words in (JOB, f"--timeout 1h {JOB}", "sanitize"):
            ran_with_one_warning(Job(f"{FAULTY} {step} raise {words}"))
        assert run(f"{FAULTY} {step} raise --strict {JOB}").status == 125


@FAULTS
def test_a_time_limit_and_a_report_outlast_a_failed_plan(fault):
    job = run(f"{FAULTY} plan.planner:make {fault} --timeout 0.2s --report report.json sleep 600")
    report = json.loads(Path("report.json").read_text())
    assert (job.status, report["status"]) == (124, 124), job
    assert "own-trouble" in [each["rule"] for each in report["findings"]]


def test_a_stalled_mkdir_leaves_the_umask_as_it_was():
    for wrapper in ("", f"{FAULTY} os:makedirs stall", f"{FAULTY} os:makedirs stall --exec"):
        assert run(f"{wrapper} sh -c umask").succeeds().out == "0022\n"


def test_strict_and_expect_refuse():
    for step in STEPS:
        job = run(f"{FAULTY} {step} raise --strict {JOB}")
        assert (job.status, job.out, "[own-trouble]" in job.err) == (125, "", True), job
    for step in ("facts.command:parse", "facts.programs:gather", "trial.verify:verify", *BASICS):
        job = run(f"{FAULTY} {step} raise --expect singleton {JOB}")
        assert (job.status, job.out, "[own-trouble]" in job.err) == (125, "", True), job
    becomes_clean()


@pytest.mark.slow
@FAULTS
def test_ranks_run_and_only_one_of_them_warns(fault):
    assert worlds(run("mpiexec -n 2 python $JOBS/hello.py", "mpich").succeeds()) == TWO
    for step in ("profile.lookup:load", "facts.command:parse", "agent.prepare:prepare", STEPS[-1]):
        job = run(f"mpiexec -n 2 {FAULTY} {step} {fault} python $JOBS/hello.py", "mpich").succeeds()
        assert (worlds(job), job.err.count("[own-trouble]")) == (TWO, 1), job


def test_a_rank_on_another_node_runs_whatever_fails():
    line = run("mpilaunch --dry-run --json srun true").json["command"]
    (forwarded,) = [word for word in line if word.startswith("--forwarded=")]
    for step in ("plan.payload:decode", "profile.lookup:from_defaults", "plan.planner:make", *BASICS):
        job = run(f"{FAULTY} {step} raise {forwarded} -- {JOB}")
        assert (job.status, job.out) == (3, "ran\n"), job


def test_a_deleted_working_directory():
    for command in ("python -m this", "python -c 'import this'", "mpiexec --version"):
        bare, wrapped = (
            shell(f"mkdir gone; cd gone; rmdir ../gone; {wrapper} {command}", "mpich").wait()
            for wrapper in ("", "mpilaunch")
        )
        assert (wrapped.status, wrapped.out) == (bare.status, bare.out), wrapped
        assert wrapped.err.count("warning:") <= 1, wrapped


@pytest.mark.parametrize("limit", ["-f 0", "-n 8", "-s 256", "-v 400000"])
def test_tight_limits(limit):
    for wrapper in ("", "mpilaunch", "mpilaunch --exec", "mpilaunch --timeout 1h"):
        job = shell(f"set -o pipefail; (ulimit {limit}; exec {wrapper} echo ran) 2>&1 | cat").succeeds()
        assert job.out.endswith("ran\n") and job.out.count("warning:") <= 1, job


def test_a_script_with_a_long_chain_of_calls():
    write("chain.py", "class A:\n    def f(self): return self\nA()" + ".f()" * 1100 + "\nprint('ran')\n")
    functions = "".join(f"def f{number}(): f{number + 1}()\n" for number in range(1100))
    write("calls.py", f"import sys\nsys.setrecursionlimit(9999)\n{functions}def f1100(): print('ran')\nf0()\n")
    for wrapper in ("", "mpilaunch"):
        for script in ("chain.py", "calls.py"):
            assert run(f"{wrapper} python {script}").quietly_succeeds().out == "ran\n"


@pytest.mark.slow
def test_a_trial_may_be_given_a_month():
    for wrapper in ("", "mpilaunch --set verify.timeout=30d"):
        assert worlds(run(f"{wrapper} python $JOBS/hello.py", "mpich").quietly_succeeds()) == ONE


def test_a_typo_in_site_yaml_stops_neither_a_job_nor_clean():
    tmpfs("/mnt/upper")
    shell("mkdir /mnt/upper/{etc,work}").succeeds()
    shell("mount -t overlay -o lowerdir=/etc,upperdir=/mnt/upper/etc,workdir=/mnt/upper/work overlay /etc").succeeds()
    write("/etc/mpilaunch/site.yaml", "tmpdri: {mode: auto}\n")
    job = run(f"mpilaunch {JOB}")
    assert (job.status, job.out, job.err.count("warning:"), "tmpdri" in job.err) == (3, "ran\n", 1, True), job
    run("mpilaunch clean").succeeds()


def test_a_warning_into_a_broken_pipe_does_not_kill_the_job():
    reader, writer = os.pipe()
    os.close(reader)
    for wrapper in ("", "mpilaunch", "mpilaunch --exec", "mpilaunch --exec -v"):
        job = run(f"{wrapper} {JOB}", env={"TMPDIR": "/proc"}, stderr=writer)
        assert (job.status, job.out) == (3, "ran\n"), job
    assert "warning:" in run(f"mpilaunch {JOB}", env={"TMPDIR": "/proc"}).err


def test_a_limit_on_the_size_of_files_is_named():
    job = shell("(ulimit -f 0; mpilaunch echo ran 2>&1) | cat").succeeds()
    assert "`ulimit -f`" in job.out and job.out.endswith("ran\n"), job
