"""A secret that the job did not print is never shown, and a profile's values are on no command line."""

import json
import os
import re
import stat
import zlib
from contextlib import suppress
from pathlib import Path

import pytest

from cluster import NODES, Cluster
from harness import Job, run, shell, until, write
from sandbox import USERS

SECRET = "hunter2"
WITHHOLDING = """
import os, sys, time
from mpi4py import MPI
sys.excepthook = lambda *_: print("failed", file=sys.stderr)
if MPI.COMM_WORLD.rank:
    raise RuntimeError(f"no login with {os.environ['HF_TOKEN']} at https://me:hunter2-b@host")
MPI.COMM_WORLD.Barrier()
"""
WORDS = "--api-key=hunter2-a --token 'hunter2 b' https://host/?token=hunter2-c hunter2-d --max-tokens 512 false"
VARIABLES = {"HF_TOKEN": "hunter2-d", "TOKENIZERS_PARALLELISM": "false"}
PROFILE = """
env:
  set: {DB_PASS: hunter2-a, PLAIN: "hunter2-b; it's $a=b", OMPI_MCA_store_password: hunter2-c}
  default: {FALLBACK: hunter2-d}
  prepend: {LIST: hunter2-e}
"""
SIMPLE = 'env: {set: {DB_PASS: hunter2-a, PLAIN: "hunter2-b; it\'s $a=b"}, default: {FALLBACK: hunter2-d}}'
EXPECTED = {"DB_PASS": "hunter2-a", "PLAIN": "hunter2-b; it's $a=b", "FALLBACK": "hunter2-d"}
RANK = "#!/bin/sh\nenv -0 >/mnt/work/new.$$.$(uname -n); cd /mnt/work; mv new.$$.$(uname -n) env.$$.$(uname -n)\n"
WAITING = "while ! test -e go; do sleep 0.05; done\n"


def private_profile(text):
    os.chown(write("p.yaml", text, 0o600), USERS["alice"], -1)


@pytest.mark.slow
def test_an_exception_that_the_program_withholds_keeps_its_secrets():
    write("job.py", WITHHOLDING)
    bare = Job("mpirun -n 2 python job.py", env=VARIABLES)
    until(lambda: "failed" in bare.err, bare)
    bare.kill_tree()
    assert SECRET not in bare.err
    job = run("mpilaunch --report r.json -n 2 python job.py", env=VARIABLES)
    assert "no login with (hidden) at https://(hidden)@host" in job.err, job
    assert SECRET not in job.err + Path("r.json").read_text()


def test_plans_and_reports_have_no_secret():
    private_profile("env: {set: {DB_PASS: hunter2-a}}")
    command = f"env WANDB_API_KEY=hunter2-e mpirun -x DB_PWD=hunter2-f -n 1 true {WORDS}"
    assert run(command, user="alice").quietly_succeeds().out == ""
    for options in ("--dry-run", "--dry-run --json", "-v --report r.json", "--expect 2"):
        job = run(f"mpilaunch --profile ./p.yaml {options} {command}", user="alice", env=VARIABLES)
        assert job.out + job.err and SECRET not in job.out + job.err, job
    report = Path("r.json")
    assert SECRET not in report.read_text() and stat.S_IMODE(report.stat().st_mode) == 0o600
    assert json.loads(report.read_text())["command"][-3:] == ["--max-tokens", "512", "false"]
    for form in ("", "--json"):
        assert SECRET not in run(f"mpilaunch profile show ./p.yaml {form}", user="alice").succeeds().out
    for form in ("sh", "json"):
        assert "hunter2-a" in run(f"mpilaunch env --profile ./p.yaml --format {form}", user="alice").out


def test_the_line_of_a_dry_run_can_be_pasted():
    command = "-n 1 --as mpi echo --token=hunter2-d"
    line = run(f"mpilaunch --dry-run --json {command}", env=VARIABLES).succeeds().json["launch"]["line"]
    assert SECRET not in line
    assert shell(line, env=VARIABLES).succeeds().out == "--token=hunter2-d\n"


def test_ps_and_explain_have_no_secret():
    write("rank", f"#!/bin/sh\necho ready\n{WAITING}")
    job = Job(f"mpirun -n 1 ./rank {WORDS}", user="alice", env=VARIABLES).says("ready")
    for form in ("", "--json"):
        listed = run(f"mpilaunch ps --all-users {form}").succeeds()
        assert "./rank" in listed.out and "hunt" not in listed.out, listed
    write("go", "")
    job.succeeds()
    # The quotation is cut in the middle of the URL.
    write("log", f"OSError: AF_UNIX path too long {'.' * 140} https://me:{SECRET * 9}@host\n")
    for form in ("", "--json"):
        explained = run(f"mpilaunch explain {form} log")
        assert "AF_UNIX" in explained.out and SECRET not in explained.out, explained


def decoded(text):
    """With all that is in hex, packed or not."""
    parts = [text]
    for digits in re.findall(r"(?:[0-9a-f]{2}){8,}", text):
        parts.append(os.fsdecode(bytes.fromhex(digits)))
        with suppress(zlib.error):
            parts.append(zlib.decompress(bytes.fromhex(digits)).decode())
    return "\n".join(parts)


def ranks_and_command_lines(cluster, line, stack):
    """The variables of two ranks, and what another user can read on both nodes while they run."""
    for path in (*Path().glob("env.*"), *Path().glob("go")):
        path.unlink()
    job = cluster.on("n1", line, "alice", stack)
    until(lambda: len(list(Path().glob("env.*"))) == 2 or job.status is not None, job)
    seen = "".join(cluster.on(name, "ps -eww -o args", "bob").succeeds().out for name in NODES)
    write("go", "")
    job.quietly_succeeds()
    assert sorted(path.suffix for path in Path().glob("env.*")) == [".n1", ".n2"]
    entries = (path.read_text().split("\0")[:-1] for path in Path().glob("env.*"))
    return [dict(entry.split("=", 1) for entry in own) for own in entries], decoded(seen)


@pytest.mark.slow
@pytest.mark.sample(4)
@pytest.mark.parametrize(
    ("stack", "launcher"),
    [
        ("ompi4", "mpirun -n 2 -host n1,n2"),
        ("ompi5", "mpirun -n 1 -host n1 /mnt/work/rank : -n 1 -host n2"),
        ("mpich", "srun -N 2 --export=NONE"),
        ("mpich", "mpiexec -genvnone -n 2 -host n1,n2"),
        ("ompi4", "mpirun -n 1 -host n1 /mnt/work/rank : -n 1 -host n2"),
        ("ompi4", "mpirun --mca mca_base_env_list USER -n 2 -host n1,n2"),
        ("ompi5", "mpirun -x USER -n 2 -host n1,n2 --"),
        ("mpich", "mpiexec -n 2 -host n1,n2"),
        ("mpich", "mpiexec -n 2 -host n1,n2 -envlist USER"),
        ("mpich", "env HYDRA_ENV=none mpiexec -n 2 -host n1,n2"),
        ("mpich", "srun -N 2"),
        *((stack, "salloc -Q -N 2 -n 2 {} mpirun -n 2") for stack in ("ompi4", "ompi5", "mpich")),
    ],
)
def test_a_profiles_values_reach_every_rank_and_no_command_line(freezer, stack, launcher):
    cluster = Cluster(freezer)
    if launcher.startswith(("srun", "salloc")):
        cluster.start_slurm()
    else:
        cluster.start_sshd()
    write("rank", RANK + WAITING)
    line = f"{launcher if '{}' in launcher else '{} ' + launcher} /mnt/work/rank"
    assert SECRET not in ranks_and_command_lines(cluster, "export DB_PASS=hunter2; " + line.format(""), stack)[1]
    more = {"LIST": "hunter2-e", "OMPI_MCA_store_password": "hunter2-c"}
    for profile, expected in ((SIMPLE, EXPECTED), (PROFILE, EXPECTED | more)):
        private_profile(profile)
        ranks, seen = ranks_and_command_lines(cluster, line.format("mpilaunch --profile ./p.yaml"), stack)
        assert "--forwarded" in seen or "mpl-watcher" in seen
        assert SECRET not in seen
        for variables in ranks:
            assert {name: variables.get(name) for name in expected} == expected
            assert not [name for name in variables if "MPILAUNCH_SECRETS" in name]
