"""A file system that has stopped answering, as NFS does, holds up no job that would not have used it."""

import os
import signal
from pathlib import Path

import pytest

from harness import TWO, Job, becomes_clean, environment, run, until, worlds
from stalling import STALLED, serve, stall

JOB = "sh -c 'echo ran; exit 3'"


def all_run(cases):
    """Each case is mpilaunch's options and the variables. They run together, since each waits for its deadline."""
    for _, variables in cases:
        assert run(JOB, env=variables).status == 3
    jobs = [Job(f"mpilaunch {options} {JOB}", env=variables) for options, variables in cases]
    for job in jobs:
        assert (job.wait().status, job.out) == (3, "ran\n"), job
        assert job.err.count("warning:") <= 1 and "[own-trouble]" not in job.err, job
    return jobs


def names_it(job, path=STALLED):
    return any(path in line and "[filesystem-stalled]" in line for line in job.err.splitlines())


def test_a_stalled_path_in_the_environment_or_the_profile():
    stall(serve())
    os.symlink(f"{STALLED}/inner", "link")
    last_in_path = {"PATH": f"{environment()['PATH']}:{STALLED}/bin"}
    second, *needed, _ = all_run(
        [
            (f"--set tmpdir.candidates=/tmp,{STALLED}", {}),
            (f"--set tmpdir.candidates={STALLED},/tmp", {}),
            (f"--set session_dir.candidates={STALLED},/tmp --exec", {}),
            (f"--set shm.dir={STALLED} --skip shm-too-small", {}),
            ("", {"HOME": STALLED}),
            ("--timeout 1h", {"TMPDIR": STALLED}),
            ("", {"MPILAUNCH_PROFILE_PATH": STALLED}),
            ("", last_in_path),
        ]
    )
    assert second.err == "", "a candidate that is not needed is not looked at"
    assert all(map(names_it, needed)), needed
    (linked,) = all_run([("", {"TMPDIR": "/mnt/work/link"})])
    assert names_it(linked, "/mnt/work/link"), linked


def test_a_stalled_working_directory():
    server = serve()
    os.chdir(STALLED)
    stall(server)
    (unread,) = all_run([("", {})])
    assert unread.err == "", "a command that names no file there needs no look at it"
    job = run("mpilaunch sh -c 'echo ran; exit 3; ./script.sh'")
    assert (job.status, job.out) == (3, "ran\n") and names_it(job), job


@pytest.mark.parametrize("path", ["/var/tmp", "/tmp", "/dev/shm"])
def test_a_stalled_system_directory(path):
    stall(serve(path))
    commands = [Job(f"mpilaunch {command}") for command in ("clean", "ps", "doctor", "env")]
    limited = Job("mpilaunch --timeout 0.2s sleep 600")
    all_run([("", {}), ("--exec", {}), ("--set tmpdir.mode=private", {})])
    assert limited.wait().status == 124, limited
    clean, ps, doctor, env = (job.wait() for job in commands)
    assert (clean.status, ps.status, env.status) == (0, 0, 0), commands
    assert "[filesystem-stalled]" in doctor.out and path in doctor.out, doctor


def test_doctor_clean_and_ps_with_a_stalled_home_path_and_tmpdir():
    stall(serve())
    cases = ({"HOME": STALLED}, {"TMPDIR": STALLED}, {"PATH": f"{environment()['PATH']}:{STALLED}"})
    others = [Job(f"mpilaunch {command}", env=variables) for command in ("clean", "ps") for variables in cases]
    for doctor in [Job("mpilaunch doctor --json", env=variables) for variables in cases]:
        messages = [each["message"] for each in doctor.wait().json["findings"] if each["rule"] == "filesystem-stalled"]
        assert len(messages) == 1 and STALLED in messages[0], doctor
    for job in others:
        job.succeeds()


@pytest.mark.parametrize("options", ["", "--exec", f"--set tmpdir.mode=private --set tmpdir.candidates={STALLED}"])
def test_a_tmpdir_that_stalls_during_the_job(options):
    server = serve()
    variables = {} if "private" in options else {"TMPDIR": STALLED}
    script = """sh -c 'cd "$TMPDIR"; echo >file; echo ready; read line'"""
    reader, _ = os.pipe()
    bare = Job(script, env={"TMPDIR": STALLED}, stdin=reader)
    jobs = [bare, Job(f"mpilaunch {options} {script}", env=variables, stdin=reader)]
    for job in jobs:
        job.says("ready")
    stall(server)
    later = [Job(f"mpilaunch {command}") for command in ("ps", "clean --older-than 0")]
    for job in jobs:
        job.process.terminate()
        assert job.wait().status == -signal.SIGTERM, job
    later += [Job(f"mpilaunch {command}") for command in ("true", "ps", "clean --older-than 0")]
    for job in later:
        job.succeeds()
    server.process.send_signal(signal.SIGCONT)
    until(lambda: run("mpilaunch clean --older-than 0").succeeds() and not list(Path(STALLED).glob("*/*.tmp")))
    becomes_clean(besides=[server.pid])


@pytest.mark.slow
def test_an_mpi_job_with_a_stalled_last_path_entry():
    stall(serve())
    variables = {"PATH": f"{environment('mpich')['PATH']}:{STALLED}"}
    lines = ("mpiexec -n 2", "mpilaunch mpiexec -n 2", "mpiexec -n 2 mpilaunch")
    for job in [Job(f"{line} python $JOBS/hello.py", "mpich", env=variables) for line in lines]:
        assert worlds(job.succeeds()) == TWO and job.err.count("warning:") <= 1, job
