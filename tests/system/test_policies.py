"""Session directories, segments, variables, parameters and limits."""

import os
import re
from pathlib import Path

import pytest

from harness import (
    MPIS,
    ONE,
    OPEN_MPIS,
    TWO,
    Job,
    changes,
    files,
    job_environment,
    leftovers,
    plan,
    run,
    shell,
    worlds,
    write,
)
from sandbox import mount


@pytest.mark.slow
def test_the_example_trains_alike_alone_and_with_two_ranks():
    losses = [
        run(f"mpilaunch --profile gpu-node {launcher} python /mnt/examples/train.py", "ompi5").quietly_succeeds().out
        for launcher in ("", "mpirun -n 2")
    ]
    assert losses[0].replace("1 rank", "2 rank") == losses[1]
    assert float(losses[0].split()[3]) < 0.011  # the noise in the data has a variance of 0.01
    assert leftovers() == []


@pytest.mark.slow
@pytest.mark.parametrize("stack", OPEN_MPIS)
@pytest.mark.parametrize("option", ["", "--set shm.dir=/var/tmp"])
def test_where_session_files_and_segments_are(stack, option):
    job = Job(f"mpilaunch {option} mpirun -n 2 python $JOBS/hold.py go", stack)
    job.ranks(2)
    found = files()
    segments = [path for path in found if "_segment." in path]
    assert len(segments) == 2
    assert all(path.startswith("/var/tmp/mpilaunch-0/" if option else "/dev/shm/") for path in segments)
    assert [path for path in found if re.fullmatch(r"/tmp/mpilaunch-0/\w+\.session/.*hwloc\.sm", path)]
    assert not [path for path in found if path.startswith("/tmp/ompi")]
    write("go", "exit")
    assert worlds(job.quietly_succeeds()) == TWO
    assert leftovers() == []


@pytest.mark.slow
@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_segments_leave_a_tiny_dev_shm(stack):
    mount("-o", "remount,size=8k", "/dev/shm")
    line = "mpirun -n 2 python $JOBS/hello.py"
    bare = run(line, stack)
    assert bare.status or "shared-memory" in bare.err or "shared memory" in bare.err
    run("mpilaunch clean --older-than 0")
    job = run(f"mpilaunch {line}", stack).succeeds()
    assert worlds(job) == TWO
    assert "[shm-too-small]" in job.err
    assert all(line.startswith("mpilaunch:") for line in job.err.splitlines())


@pytest.mark.slow
@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_a_script_that_starts_a_container_keeps_shared_memory(stack):
    container = "bwrap --dev-bind / / --tmpfs /tmp --tmpfs /var/tmp --tmpfs /dev/shm"
    write("job.sh", f"#!/bin/sh\n{container} mpirun --mca btl self,vader -n 2 python $JOBS/hello.py")
    assert worlds(run("mpilaunch --set shm.dir=/var/tmp ./job.sh", stack).succeeds()) == TWO


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("btl_tcp_if_exclude=eth9", "btl_tcp_if_include lo"), ("orte_tmpdir_base=/tmp", "orte_remote_tmpdir_base /tmp")],
)
def test_a_parameter_is_left_out_beside_its_rival(ours, theirs):
    program = "python $JOBS/hello.py" if "btl" in ours else "true"
    line = f"mpirun --mca btl self,tcp --mca {theirs} -n 2 {program}"
    write("job.sh", f"#!/bin/sh\n{line}")
    assert run(f"env OMPI_MCA_{ours} ./job.sh").status != 0
    for command in (line, "./job.sh"):
        run(f"mpilaunch --set mca.{ours} {command}").quietly_succeeds()
        run(f"mpilaunch {command}").quietly_succeeds()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("stack", "shown"), [("ompi4", "single_copy_mechanism:value:none"), ("ompi5", "smsc:value:^cma")]
)
def test_one_spelling_serves_both_versions(stack, shown):
    option = "--set mca.btl_vader_single_copy_mechanism=none"
    assert shown in run(f"mpilaunch {option} ompi_info --all --parsable", stack).succeeds().out
    assert worlds(run(f"mpilaunch {option} mpirun -n 2 python $JOBS/hello.py", stack).quietly_succeeds()) == TWO


def test_the_users_parameters_win_and_exclusions_merge():
    write("/mnt/home/root/.openmpi/mca-params.conf", "# mine\ncoll_tuned_priority = 5\n")
    options = "".join(
        f"--set mca.{each} " for each in ("coll_tuned_priority=9", "a_b=1", "btl_sm_c=1", "d_e=1", "btl=^tcp")
    )
    made = changes(f"{options} mpirun --mca a_b 2 -n 1 true", env={"OMPI_MCA_btl_vader_c": "2"})
    ours = {name: value for name, value in made.items() if name.startswith("OMPI_MCA_") and "tmpdir" not in name}
    assert ours == {"OMPI_MCA_d_e": "1", "OMPI_MCA_btl": "^uct,openib,ofi,tcp"}  # the first three are Debian's
    assert "tmpdir_base" not in str(changes("true", env={"PRTE_MCA_prte_tmpdir_base": "/var/tmp"}).keys())


def test_variables_and_limits():
    profile = "env:\n  set: {A: NO}\n  default: {B: 0700, C: 1.10}\n  unset: [D]\nlimits: {nofile: 900, core: max}"
    write("p.yaml", profile)
    got = job_environment("-p p.yaml", env={"A": "mine", "B": "mine", "D": "mine"})
    assert [got.get(name) for name in "ABCD"] == ["NO", "mine", "1.10", None]
    for before, after in ((100, 900), (1000, 1000)):
        assert shell(f"ulimit -Sn {before}; mpilaunch -p p.yaml sh -c 'ulimit -Sn'").succeeds().out == f"{after}\n"
    assert (
        shell("ulimit -n 500; ulimit -Sn 99; mpilaunch -p p.yaml sh -c 'ulimit -Sn'").quietly_succeeds().out == "500\n"
    )


@pytest.mark.parametrize("profile", ["default", "container", "ci", "cpu-node", "gpu-node"])
def test_built_in_profiles_run_quietly_and_set_no_thread_count(profile):
    run(f"mpilaunch -p {profile} true").quietly_succeeds()
    assert not [name for name in job_environment(f"-p {profile}") if "THREADS" in name]
    assert leftovers() == []


def test_a_dry_run_explains_itself_and_changes_nothing():
    write("p.yaml", "env:\n  set:\n    A: b c")
    options = {"env": {"TMPDIR": "/mnt/work/new"}}
    text = run("mpilaunch --dry-run -p p.yaml touch ran", **options).quietly_succeeds().out
    assert "set A='b c'  # the profile sets it (env.set.A, p.yaml:3)" in text
    made = plan("-p p.yaml touch ran", **options)
    assert made["version"] == 1 and made["findings"] == []
    assert all(change["reason"] and change["origin"] for change in made["changes"])
    assert os.listdir() == ["p.yaml"] and os.listdir("/tmp") == []
    assert "mpilaunch: set A='b c'  # the profile" in run("mpilaunch -v -p p.yaml true").succeeds().err


@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
def test_ranks_share_directories_and_speak_once(stack):
    mount("-o", "remount,size=20m", "/dev/shm")
    script = "touch $TMPDIR/$$; until [ $(ls $TMPDIR | wc -l) = 2 ]; do sleep 0.01; done; python $JOBS/hello.py"
    job = Job(["mpirun", "-n", "2", "mpilaunch", "--set", "tmpdir.mode=private", "sh", "-c", script], stack)
    assert worlds(job.succeeds()) == TWO
    assert job.err.count("[shm-too-small]") == 1


def test_two_findings_of_one_rule_are_both_printed():
    variables = {"GLOO_SOCKET_IFNAME": "none1", "NCCL_SOCKET_IFNAME": "none2"}
    job = run("mpilaunch -v mpirun -n 1 true", env=variables).succeeds()
    assert all(f"{name} names" in job.err for name in variables), job


@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
def test_positions(stack):
    assert plan("python -c pass", stack=stack)["position"] == "singleton"
    assert plan("env A=1 mpirun -n 2 true", stack=stack)["position"] == "launcher"
    assert run("mpirun -n 1 mpilaunch --dry-run --json true", stack).json["position"] == "rank"
    assert worlds(run("mpilaunch mpirun -n 2 mpilaunch python $JOBS/hello.py", stack).quietly_succeeds()) == TWO
    assert worlds(run("mpilaunch --expect singleton mpilaunch python $JOBS/hello.py", stack).quietly_succeeds()) == ONE
    assert leftovers() == []


@pytest.mark.sample(1)
@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
def test_a_wrapped_rank_leaves_the_launchers_status_as_it_is(stack):
    for ending in ("os._exit(3)", "os.kill(os.getpid(), 11)", "MPI.COMM_WORLD.Abort(5)", "sys.exit(4)"):
        write("end.py", f"import os, sys\nfrom mpi4py import MPI\n{ending}")
        assert (
            run("mpirun -n 1 mpilaunch python end.py", stack).status == run("mpirun -n 1 python end.py", stack).status
        )


@pytest.mark.parametrize("squat", ["directory", "link", "file"])
def test_another_user_who_takes_the_name_gains_and_blocks_nothing(squat):
    write("/mnt/home/alice/precious", "data")
    command = {"directory": "mkdir -m 777", "link": "ln -s /mnt/home/alice", "file": "touch"}[squat]
    run(f"{command} /tmp/mpilaunch-2001", user="bob").succeeds()
    for _ in range(2):
        tmpdir = job_environment("--set tmpdir.mode=private", user="alice")["TMPDIR"]
    home = Path(tmpdir).parent
    assert home.name.startswith("mpilaunch-2001.") and home.stat().st_uid == 2001
    assert sorted(os.listdir("/tmp")) == ["mpilaunch-2001", home.name]
    assert sorted(os.listdir("/mnt/home/alice")) == [".local", "precious"]  # the first has her history
