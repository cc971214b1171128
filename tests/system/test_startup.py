"""Verifying MPI's start-up, and the repairs that need no permission."""

import os
import pty
import re
import shutil
import signal
from pathlib import Path

import pytest

import matrix
from cluster import Cluster
from harness import (
    MPIS,
    ONE,
    OPEN_MPIS,
    TWO,
    Job,
    add_interface,
    becomes_clean,
    environment,
    hanging_on_6006,
    leftovers,
    named,
    plan,
    run,
    shell,
    silent_listener,
    ungarbled,
    until,
    worlds,
    write,
)
from sandbox import JOBS, STACKS, replace

pytestmark = pytest.mark.slow
HELLO = "python $JOBS/hello.py"
HYDRA = "mpirun.mpich -n 2"


def traced(line, *arguments, **options):
    """The job, and the programs that were started for it."""
    job = run(f"strace -f -qq -s 200 -e trace=execve -e signal=none -z -o /mnt/trace {line}", *arguments, **options)
    return job, Path("/mnt/trace").read_text().splitlines()


def trials(line, *arguments, **options):
    job, started = traced(line, *arguments, **options)
    job.quietly_succeeds()
    return any('probe.py", "start"' in each for each in started)


def refused(job, rule):
    assert job.wait().status == 125 and re.search(rf"error: .*\[{rule}\]", job.err) and job.out == "", job
    return job.err


@pytest.mark.sample(1)
@pytest.mark.parametrize("launcher", ["", "mpirun -n 2"])
def test_a_pass_is_cached_until_something_that_matters_changes(launcher):
    line = f"mpilaunch {launcher} {HELLO}"
    assert not trials(f"mpilaunch --verify never {launcher} {HELLO}", "mpich")
    assert [trials(line, "mpich") for _ in range(2)] == [True, False]
    assert not trials(line, "mpich", env={"UNRELATED": "1"})
    assert trials(line, "mpich", env={"UCX_LOG_LEVEL": "error"})
    assert trials(f"mpilaunch --verify always {launcher} {HELLO}", "mpich")
    assert not trials(f"mpilaunch --dry-run --verify always {launcher} {HELLO}", "mpich")
    assert leftovers() == []


@pytest.mark.sample(1)
@pytest.mark.parametrize(
    ("stack", "directory"), [("ompi4", "/etc/openmpi"), ("ompi5", STACKS / "ompi5/etc")], ids=OPEN_MPIS
)
def test_a_cached_pass_depends_on_the_librarys_own_parameter_file(stack, directory):
    assert [trials(f"mpilaunch {HELLO}", stack) for _ in range(2)] == [True, False]
    path = Path(directory, "openmpi-mca-params.conf")
    replace(path, path.read_text() + "mpi_param_check = 1\n")
    assert trials(f"mpilaunch {HELLO}", stack)


def test_a_program_without_mpi_starts_nothing_else():
    write("plain.py", "import json  # not: import mpi4py.MPI")
    assert len(traced("mpilaunch python plain.py")[1]) == len(traced("mpilaunch --version")[1]) + 1


@pytest.mark.sample(1)
@pytest.mark.parametrize("program", [HELLO, "./hello"])
def test_swapping_the_library_under_a_cached_pass_is_noticed(program):
    os.mkdir("lib")
    variables = {"LD_LIBRARY_PATH": "/mnt/work/lib"}
    if program == HELLO:
        variables["MPI4PY_LIBMPI"] = "/mnt/work/lib"
        os.symlink("/usr/lib/x86_64-linux-gnu/libmpi.so.40", "lib/libmpi.so")
    else:
        shutil.copy(JOBS / "hello.c", ".")
        run(f"gcc -I{STACKS}/mpich/include hello.c -o hello {STACKS}/mpich/lib/libmpi.so.12").succeeds()
        os.symlink(STACKS / "mpich/lib/libmpi.so.12", "lib/libmpi.so.12")
    line = f"mpilaunch {'mpirun -n 2' if program == HELLO else HYDRA} {program}"
    variables["LD_LIBRARY_PATH"] += f":{STACKS}/mpich/lib/mpich"
    assert worlds(run(line, env=variables).quietly_succeeds()) == TWO
    (link,) = Path("lib").iterdir()
    link.unlink()
    link.symlink_to(
        STACKS / "mpich/lib/libmpi.so.12" if program == HELLO else "/usr/lib/x86_64-linux-gnu/libmpich.so.12"
    )
    if program == HELLO:
        assert "MPICH 5" in refused(run(line, env=variables), "launcher-mismatch")
    else:  # one MPICH for another still works, but has to be tried again
        assert trials(line, env=variables)


@pytest.mark.sample(1)
@pytest.mark.parametrize("launcher", ["", "mpirun -n 2"])
def test_a_hang_on_6006_is_named_even_after_a_cached_pass(launcher):
    line = f"mpilaunch --set hwloc.exclude= {launcher} {HELLO}"
    run(line).quietly_succeeds()
    with silent_listener():
        message = refused(run(line), "hwloc-gl")
    assert re.search(rf"(orted|mpirun) -> \S*127.0.0.1:6006, held by \S+ \(pid {os.getpid()}\)", message)
    assert leftovers() == []


def test_a_hang_on_a_file_is_named():
    os.mkfifo("stuck.conf")
    writer = os.open("stuck.conf", os.O_RDWR)
    variables = {"OMPI_MCA_mca_base_param_files": "/mnt/work/stuck.conf"}
    message = refused(run(f"mpilaunch --set verify.timeout=2s mpirun -n 2 {HELLO}", env=variables), "startup-hang")
    os.close(writer)
    assert re.search(r"mpirun \(pid \d+\) is in state S.* on /mnt/work/stuck.conf", message)
    assert leftovers() == []


def test_a_slow_interpreter_is_no_reason_to_refuse():
    write("site/sitecustomize.py", "import sys, time\nif 'probe.py' in ' '.join(sys.orig_argv): time.sleep(600)")
    job = run(f"mpilaunch --set verify.timeout=1s {HELLO}", env={"PYTHONPATH": "site"}).succeeds()
    assert worlds(job) == ONE and re.search(r"warning: .*\[startup-hang\]", job.err)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_trial_leaves_nothing(number):
    with silent_listener():
        job = Job(f"mpilaunch --set hwloc.exclude= {HELLO}")
        until(hanging_on_6006)
        os.killpg(job.pid, number)
        assert (job.wait().status, job.err) == (-number, "")
        becomes_clean()


def test_a_failing_init_is_refused_unless_the_program_may_mend_it():
    broken = {"env": {"OMPI_MCA_pml": "nonsense"}}
    assert "nonsense" in refused(ungarbled(run, f"mpilaunch {HELLO}", **broken), "startup-failure")
    write("mends.py", "import os\ndel os.environ['OMPI_MCA_pml']\n" + (JOBS / "hello.py").read_text())
    assert worlds(run("mpilaunch python mends.py", **broken).succeeds()) == ONE


@pytest.mark.parametrize(
    ("message", "repeated"),
    [("ORTE_ERROR_LOG: Out of resource in file ../../../orte/util/show_help.c at line 501", True), ("broken", False)],
    ids=["lost", "whole"],
)
def test_a_trial_is_repeated_only_if_open_mpi_lost_its_message(message, repeated):
    """The real loss comes by chance, so two trials imitate it, with the real words. The second may be a control."""
    is_early = "os.environ.get('PMIX_RANK') == '0' and not os.path.exists('twice')"
    fail = f"os.mkdir('twice' if os.path.exists('once') else 'once'); os.write(2, b'{message}'); os._exit(1)"
    write("site/sitecustomize.py", f"import os\nif {is_early}: {fail}")
    job = run(f"mpilaunch --expect 2 mpirun -n 2 {HELLO}", env={"PYTHONPATH": "/mnt/work/site"})
    assert Path("twice").exists() and (job.status, worlds(job)) == ((0, TWO) if repeated else (125, [])), job


def test_a_trial_leaves_the_jobs_stdin_and_output_files_alone():
    write("reads.py", "from mpi4py import MPI\nif MPI.COMM_WORLD.rank == 0: print(input())")
    line = "mpilaunch --verify always mpirun --output-filename out -n 2 python reads.py"
    assert shell(f"echo typed | {line}").quietly_succeeds().out == "typed\n"
    assert not [path for path in Path("out").rglob("std*") if "probe" in path.read_text()]


@pytest.mark.sample(4)
@pytest.mark.parametrize(
    "program",
    [
        "env A=1 nice -n 1 taskset -c 0 python -u -W ignore $JOBS/hello.py",
        "./shebang",
        "python -m package.main",
        "python -m mpi4py $JOBS/hello.py",
        "python -c 'from mpi4py import MPI'",
        "uv run --with x python $JOBS/hello.py",
        "ours --level 3 python $JOBS/hello.py",
        "true : -n 1 python $JOBS/hello.py",
    ],
)
def test_a_mismatch_is_seen_through(program):
    write("shebang", "#!/usr/bin/env python\n" + (JOBS / "hello.py").read_text())
    write("package/main.py", "def main():\n    from . import comm\nif __name__ == '__main__':\n    main()")
    write("package/comm.py", "from mpi4py import MPI")
    write("bin/uv", '#!/bin/sh\nshift 3; exec "$@"')  # stand-ins that take options as the real ones do
    write("bin/ours", '#!/bin/sh\nshift 2; exec "$@"')
    variables = {"PATH": "/mnt/work/bin:" + environment()["PATH"]}
    line = f"mpilaunch --set commands.prefixes.ours=--level {HYDRA} {program}"
    refused(run(line, env=variables), "launcher-mismatch")


def test_without_proof_of_use_a_mismatch_is_only_info():
    write("maybe.py", "import sys\nif sys.argv[1:]:\n    from mpi4py import MPI")
    write("plain.py", "print('ran')")
    assert re.search(r"info: .*\[launcher-mismatch\]", run(f"mpilaunch -v {HYDRA} python maybe.py").succeeds().err)
    run(f"mpilaunch {HYDRA} python plain.py").quietly_succeeds()
    run(f"mpilaunch {HYDRA} hostname").quietly_succeeds()
    refused(run(f"mpilaunch --expect 2 {HYDRA} python plain.py"), "launcher-mismatch")
    assert worlds(run(f"mpilaunch --skip launcher-mismatch {HYDRA} {HELLO}").succeeds()) == ONE * 2


def test_expect():
    write("job.sh", f"#!/bin/sh\n{HELLO}")
    assert worlds(run("mpilaunch mpirun -n 2 ./job.sh").quietly_succeeds()) == TWO
    assert [each["rule"] for each in plan("mpirun -n 2 ./job.sh")["findings"]] == ["unverified"]
    assert worlds(run("mpilaunch --expect 2 mpirun -n 2 ./job.sh").quietly_succeeds()) == TWO
    refused(run(f"mpilaunch --expect 4 mpirun -n 2 {HELLO}"), "unexpected-size")
    assert "mpilaunch -n 2 python" in refused(run(f"mpilaunch --expect 2 {HELLO}"), "unexpected-size")
    assert run(f"mpirun -n 2 mpilaunch --expect singleton {HELLO}").err.count("[unexpected-size]") == 1
    for line in (f"mpilaunch --expect 2 mpirun -n 2 {HELLO}", f"mpirun -n 2 mpilaunch --expect 2 {HELLO}"):
        assert worlds(run(line).quietly_succeeds()) == TWO


def test_the_users_program_is_never_run_to_find_out():
    write("main.c", '#include <stdio.h>\n#include <mpi.h>\nint main() { fopen("ran", "w"); return MPI_Init(0, 0); }')
    run("mpicc.openmpi main.c -o main").succeeds()
    write("main.py", "open('ran', 'w')\nfrom mpi4py import MPI")
    for program in ("./main", "python main.py"):
        refused(run(f"mpilaunch {HYDRA} {program}"), "launcher-mismatch")
    assert not os.path.exists("ran")


def test_many_ranks_ask_once_and_never_call_mpi_init():
    write("many.py", "import sys\nif sys.argv[1:]:\n    from mpi4py import MPI")
    job, started = traced("mpirun -n 16 mpilaunch python many.py", "mpich")
    job.quietly_succeeds()
    assert [re.search(r'probe.py", "(\w+)', each)[1] for each in started if "probe.py" in each] == ["look"]


@pytest.mark.sample(2)
@pytest.mark.parametrize("stack", MPIS)
@pytest.mark.parametrize("outer", ["", "mpirun -n 2"], ids=["in-singleton", "in-rank"])
@pytest.mark.parametrize(
    ("inner", "world"), [("", ONE), ("mpirun --bind-to none -n 2", TWO)], ids=["singleton", "mpirun"]
)
def test_starting_mpi_from_inside_mpi(stack, outer, inner, world):
    if (stack == "ompi4" and (outer or inner)) or (stack == "mpich" and outer and not inner):
        assert worlds(run(f"timeout 10 {outer} python $JOBS/nest.py {inner} {HELLO}", stack)) != world
    job = run(f"{outer} python $JOBS/nest.py mpilaunch {inner} {HELLO}", stack)
    assert worlds(job.quietly_succeeds()) == world


@pytest.mark.parametrize("stack", MPIS)
def test_a_shell_between_launcher_and_mpilaunch_is_still_the_rank(stack):
    assert worlds(run(f"mpirun -n 2 sh -c 'mpilaunch {HELLO}; true'", stack).quietly_succeeds()) == TWO


@pytest.mark.sample(2)
@pytest.mark.parametrize("stack", MPIS)
@pytest.mark.parametrize("program", ["spawn.py", "pool.py"])
def test_spawning_still_works(stack, program):
    add_interface()
    for launcher in ("", "mpirun -n 1"):  # as alice, since Open MPI 5 will not spawn as root
        bare = run(f"{launcher} python $JOBS/{program}", stack, user="alice").succeeds()
        until(lambda: not named("orted", "prte", "mpiexec", "hydra_pmi_proxy", "python"))
        run("mpilaunch clean --older-than 0", user="alice")
        job = run(f"mpilaunch -p gpu-node {launcher} python $JOBS/{program}", stack, user="alice").succeeds()
        assert job.out == bare.out == "answer 42\n" and "mpilaunch:" not in job.err
        becomes_clean()


@pytest.mark.parametrize("stack", OPEN_MPIS)
@pytest.mark.parametrize(("launcher", "world"), [("", ONE), ("mpirun -n 2", TWO)])
def test_no_ssh_is_needed_on_one_node(stack, launcher, world):
    for name in ("mpirun", "orted"):
        write("bin/.keep", "")
        os.symlink(f"/usr/bin/{name}", f"bin/{name}")
    variables = {"PATH": f"{STACKS}/bin:{STACKS}/{stack}/bin:/mnt/work/bin"}
    if stack == "ompi4":
        assert "plm_rsh_agent" in run(f"{launcher} {HELLO}", env=variables).err
    assert worlds(run(f"mpilaunch {launcher} {HELLO}", stack, env=variables).quietly_succeeds()) == world


@pytest.mark.parametrize("stack", OPEN_MPIS)
def test_root_and_oversubscription_are_opt_in(stack):
    no_consent = {"env": {"OMPI_ALLOW_RUN_AS_ROOT": None, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": None}}
    assert "--profile container" in refused(run(f"mpilaunch mpirun -n 2 {HELLO}", stack, **no_consent), "run-as-root")
    assert worlds(run(f"mpilaunch -p container mpirun -n 2 {HELLO}", stack, **no_consent).quietly_succeeds()) == TWO
    many = os.cpu_count() + 1
    job = run(f"mpilaunch -p container mpirun -n {many} {HELLO}", stack, **no_consent)
    assert job.status and "not enough slots" in job.err + job.out
    assert len(worlds(run(f"mpilaunch -p ci mpirun -n {many} {HELLO}", stack, **no_consent).quietly_succeeds())) == many


@pytest.mark.sample(2)
@pytest.mark.parametrize("options", ["-p gpu-node", "--set python.abort_on_exception=true"])
@pytest.mark.parametrize("stack", MPIS)
def test_an_exception_in_one_rank_ends_the_job(stack, options):
    write("one.py", "from mpi4py import MPI\nif MPI.COMM_WORLD.rank: raise KeyError('boom')\nMPI.COMM_WORLD.Barrier()")
    bare = Job("mpirun -n 2 python one.py", stack)
    until(lambda: "boom" in bare.err)
    job = run(f"mpilaunch {options} mpirun -n 2 python one.py", stack)
    assert job.status and "KeyError: 'boom'" in job.err
    assert bare.status is None  # deadlocked, although it had a head start


@pytest.mark.parametrize("stack", ["ompi4", "mpich"])
def test_sys_exit_aborts_nothing_and_the_jobs_sitecustomize_runs(stack):
    write("site/sitecustomize.py", "WORD = 'theirs'")
    report = "time.sleep(0.5); print(sys.modules['sitecustomize'].WORD, [p for p in sys.path if 'injected' in p])"
    write("exit.py", f"import sys, time\nfrom mpi4py import MPI\nif MPI.COMM_WORLD.rank: sys.exit(3)\n{report}")
    job = run(
        "mpilaunch --set python.abort_on_exception=true mpirun -n 2 python exit.py", stack, env={"PYTHONPATH": "site"}
    )
    assert job.status == 3 and job.out.startswith("theirs []\n")


def test_rank_info_under_real_launchers(freezer):
    Cluster(freezer).start_slurm()
    code = "import mpilaunch, os; os.write(1, b'%d %d %d %d;' % mpilaunch.rank_info())"
    program = f'{STACKS}/product/bin/python -c "{code}"'

    def infos(launcher, stack="ompi4"):
        return sorted(run(f"{launcher} {program}", stack, user="alice").succeeds().out.split(";")[:-1])

    assert infos("") == infos("salloc -Q -n 3") == ["0 1 0 1"]
    for stack in matrix.LIBRARIES:
        assert infos("mpirun -n 2", stack) == ["0 2 0 2", "1 2 1 2"]
    assert infos("srun -N 2 -n 3 -m cyclic") == ["0 3 0 2", "1 3 0 1", "2 3 1 2"]
    assert infos("salloc -Q -N 2 mpirun -n 2") == ["0 2 0 1", "1 2 0 1"]


def test_under_slurm(freezer):
    Cluster(freezer).start_slurm()
    alice = {"user": "alice"}

    # One task is a singleton, whatever Open MPI 4 thinks.
    assert run(f"srun -n 1 {HELLO}", **alice).status != 0
    assert worlds(run(f"srun -n 1 mpilaunch {HELLO}", **alice).quietly_succeeds()) == ONE
    for start in ("", "mpilaunch --skip allocation-unused"):
        terminal, theirs = pty.openpty()
        job = Job(
            f"srun -n 2 --pty bash -c '[ ! -t 0 ] || {start} {HELLO} >out 2>&1; exit'",
            stdin=theirs,
            stdout=theirs,
            **alice,
        ).wait()
        assert (Path("out").read_text() == "rank 0 of 1 sum 1\n") == (job.status == 0) == bool(start)
        os.close(terminal)

    # mpi4py is installed, and even imported, but the job finds its peers without it.
    write("torch/distributed.py", "")
    write("train.py", "import torch.distributed\nfrom mpi4py import MPI")
    write("plain.py", "import torch.distributed")
    for line in ("mpilaunch srun -n 2", "srun -n 2 mpilaunch"):
        run(f"{line} python plain.py", **alice).quietly_succeeds()
        run(f"{line} python train.py", "mpich", **alice).succeeds()


def test_auto_starts_no_slurm_job_and_contacts_no_other_host(freezer):
    Cluster(freezer).start_slurm().start_sshd()
    for line, tool in (("srun -N 2", "srun"), ("mpirun -host n1,n2 -n 2", "ssh")):
        for verify in ("auto", "always"):
            job, started = traced(f"mpilaunch --verify {verify} {line} {HELLO}", "mpich", user="alice")
            assert worlds(job.quietly_succeeds()) == TWO
            calls = [each for each in started if f'/{tool}"' in each.split(",")[0]]
            # The watch asks the job's own nodes if the job is slow to form. That is no trial.
            calls = [each for each in calls if "--mpi=list" not in each and "--question" not in each]
            assert len(calls) == (1 if tool == "srun" else 2) * (1 if verify == "auto" else 2), calls
