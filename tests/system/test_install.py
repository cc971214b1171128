"""Each way of installing, and unfriendly places to run in."""

import os
import signal
from pathlib import Path

import psutil
import pytest

from harness import ONE, TWO, Job, becomes_clean, files, run, shell, worlds, write
from sandbox import STACKS, mount, tmpfs

MAIN_JOB = "--profile gpu-node python /mnt/examples/train.py"
PIP = "/usr/bin/python3 -m venv /mnt/venv; /mnt/venv/bin/pip install -q"
COMMIT = "git init -q; git add .; git -c user.name=test -c user.email=test@example.org commit -qm test"
UV = f"{STACKS}/torch/bin/uv tool install -q --python /usr/bin/python3 --no-index --find-links {STACKS}/wheels"
PIPX = "PIPX_HOME=/mnt/venv/pipx PIPX_BIN_DIR=/mnt/venv/bin pipx install"
FROM_GIT = f"tar xf {STACKS}/dist/*.tar.gz; cd mpilaunch-*; {COMMIT}; {{}} git+file://localhost$PWD; rm -r $PWD"
WAYS = {
    "wheel": f"{PIP} {STACKS}/dist/*.whl",
    "sdist": f"{PIP} {STACKS}/dist/*.tar.gz",
    "git": FROM_GIT.format(PIP),
    "pipx": f"{PIPX} {STACKS}/dist/*.whl",
    "pipx-git": FROM_GIT.format(PIPX),
    "uv-git": FROM_GIT.format(f"UV_TOOL_DIR=/mnt/venv/tools UV_TOOL_BIN_DIR=/mnt/venv/bin {UV}"),
    # For a directory with a space in its name, uv writes a shell's line into a script, and not the interpreter's.
    "uv": f"UV_TOOL_DIR='/mnt/venv/my tools' UV_TOOL_BIN_DIR=/mnt/venv/bin {UV} {STACKS}/dist/*.whl",
    "prefix": f"{STACKS}/ompi4/bin/pip install -q --prefix /mnt/venv {STACKS}/dist/*.whl",
}


@pytest.mark.sample(1)
@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_the_main_job_runs_from_a_read_only_install(way):
    tmpfs("/mnt/venv", "mode=755")
    shell(f"set -e; {WAYS[way]}", env={"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": f"{STACKS}/wheels"}).succeeds()
    mount("-o", "remount,ro", "/mnt/venv")
    assert "1 rank(s): loss 0.0" in run(f"/mnt/venv/bin/mpilaunch {MAIN_JOB}", "ompi5", "alice").quietly_succeeds().out
    with_home = run("/mnt/venv/bin/mpilaunch -p gpu-node printenv PYTHONHOME", env={"PYTHONHOME": "/opt/python"})
    assert with_home.quietly_succeeds().out == "/opt/python\n"
    for name in ("mpilaunch/py.typed", "man1/mpilaunch.1", "completions/mpilaunch", "licenses/LICENSE"):
        assert list(Path("/mnt/venv").rglob(name)), name


@pytest.mark.slow
@pytest.mark.parametrize("home", [None, "/usr", "/no/such"])
def test_without_a_usable_home_or_a_passwd_entry(home):
    stranger = "setpriv --reuid 54321 --regid 54321 --clear-groups mpilaunch"
    options = {"stack": "ompi5", "env": {"HOME": home, "USER": None}}
    assert "loss" in run(f"{stranger} --set tmpdir.mode=private {MAIN_JOB}", **options).quietly_succeeds().out
    for words in ("clean", "ps", "env", "profile list"):
        run(f"{stranger} {words}", **options).quietly_succeeds()
    assert files() == []


@pytest.mark.slow
def test_as_pid_1_of_a_container():
    first = "unshare --pid --fork --mount-proc mpilaunch -p container"
    assert worlds(run(f"{first} python $JOBS/hello.py").quietly_succeeds()) == ONE
    assert worlds(run(f"{first} mpirun -n 2 python $JOBS/hello.py").quietly_succeeds()) == TWO
    job = Job(f"{first} python $JOBS/hold.py go").says("ready")
    psutil.Process(job.pid).children()[0].terminate()  # as `docker stop` does; bare, pid 1 would ignore it
    assert job.wait().status == 128 + signal.SIGTERM
    becomes_clean()


def test_help_fits_a_screen_and_the_man_page_renders():
    for command in ("", "doctor", "explain", "clean", "ps", "env", "profile", "slurm"):
        lines = run(f"mpilaunch {command} --help").quietly_succeeds().out.splitlines()
        assert len(lines) <= (30 if command else 42) and max(map(len, lines)) <= 80, command
    assert run("mpilaunch --version").out.startswith("mpilaunch 0.")
    page = run(f"man --warnings -l {STACKS}/product/share/man/man1/mpilaunch.1").quietly_succeeds().out
    assert all(word in page for word in ("--stall-timeout", "--older-than", "tmpdir.mode", "MPILAUNCH_DISABLE"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("doct", "doctor"),
        ("--sta", "--stall-timeout"),
        ("-p gp", "gpu-node"),
        ("--verify al", "always"),
        ("--set a = b --skip hwl", "hwloc-gl"),
        ("-p ci orte-clea", "orte-clean"),
        ("python --sta", ""),
        ("clean --ol", "--older-than"),
        ("profile sc", "schema"),
        ("env --format c", "csh"),
    ],
)
def test_bash_completion(line, expected):
    write("/mnt/home/root/.config/mpilaunch/profiles/$(touch pwned).yaml", "")
    source = f". {STACKS}/product/share/bash-completion/completions/mpilaunch"
    call = f"COMP_WORDS=(mpilaunch {line}); COMP_CWORD={len(line.split())}; _mpilaunch; echo ${{COMPREPLY[*]}}"
    assert set(shell(f"{source}; {call}").quietly_succeeds().out.split()) == set(expected.split())
    assert not os.path.exists("pwned")
