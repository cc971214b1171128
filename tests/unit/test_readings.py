"""What is made of a log's particulars. The logs are written after real ones."""

import json
import time

import pytest

import general_text
from mpilaunch.explain import logs
from mpilaunch.model.catalogue import RULES
from mpilaunch.model.finding import Finding

STEPS = "".join(f"step {step}: loss 0.{step}, validation error 0.3\n" for step in range(300))
EXITED = "srun: error: n1: task 0: Exited with exit code 1\n"
KILLED = "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\nsrun: error: n2: task 1: Killed\n"
WAITED = "srun: First task exited 30s ago\nsrun: StepId=7.0 task 1: running\nsrun: StepId=7.0 task 0: exited\n"
GLOO = (
    "RuntimeError: Gloo connectFullMesh failed with [/w/third_party/gloo/gloo/transport/tcp/pair.cc:152] "
    "timed out connecting: SO_ERROR: Connection refused, remote=[{}]:37786$0\n"
)
STORE = "[c10d] The client socket has timed out after 6000ms while trying to connect to ({}, 29500).\n"
STACK = """Abort(607) on node 1 (rank 1 in comm 0): Fatal error in internal_Comm_dup: Other MPI error, error stack:
internal_Comm_dup(98)...............: MPI_Comm_dup(MPI_COMM_WORLD, newcomm=0x7f1f04080600) failed
MPIR_Get_contextid_sparse_group(567): Too many communicators (0/2048 free on this process; ignore_id=0)
"""
# Each log, the rule of its first finding, and words of that finding's message and fix.
LOGS = {
    "few joined": (
        "DistStoreError: Timed out after 7 seconds waiting for clients. 2/4 clients joined.\n",
        ("rendezvous-failed", "expects 4 ranks, and 2 had joined", "start 4 ranks"),
    ),
    "no store": (STORE.format("gpu7"), ("rendezvous-failed", "at gpu7:29500", "MASTER_ADDR")),
    "own store": (STORE.format("localhost"), ("rendezvous-failed", "localhost:29500, which is", "MASTER_ADDR")),
    "store refuses": (
        "[c10d] The client socket has failed to connect to [gpu7]:29500 (errno: 111 - Connection refused).\n",
        ("rendezvous-failed", "gpu7:29500", "port 29500"),
    ),
    "Gloo on a bridge": (GLOO.format("172.17.0.1"), ("peers-unreachable", "at 172.17.0.1", "set GLOO_SOCKET_IFNAME")),
    "Gloo on loopback": (GLOO.format("127.0.1.1"), ("hostname-unresolvable", "at 127.0.1.1", "set GLOO_SOCKET_IFNAME")),
    "NCCL": (
        "n1:7:9 [0] misc/socket.cc:484 NCCL WARN socketStartConnect: Connect to 10.3.0.2<4711> failed : timed out\n",
        ("peers-unreachable", "at 10.3.0.2", "set NCCL_SOCKET_IFNAME"),
    ),
    "communicators": (STACK, ("mpi-limit", "all 2048 communicators", "free each")),
    "a tag": ("internal_Send(235): Invalid tag, value is 2147483647\n", ("mpi-limit", "2147483647", "MPI_TAG_UB")),
    "a rank": (
        "Invalid rank, error stack:\nMPI_Send(9): Invalid rank has value 3 but must be nonnegative and less than 2\n",
        ("mpi-misuse", "rank 3 in a communicator of size 2", "as many ranks"),
    ),
    "srun's wait": (WAITED + KILLED, ("launcher-ended", "srun killed the remaining tasks", "--wait=0")),
    "a failure, then the wait": (EXITED + WAITED + KILLED, ("rank-failed", "rank 0 on n1", "")),
    "scancel": (
        "slurmstepd: error: *** JOB 47 ON n1 CANCELLED AT 2026-03-01T10:00:00 ***\n" + KILLED,
        ("ended-from-outside", "job 47 was cancelled", "sacct -j 47"),
    ),
    "a shell's report": ("job.sh: line 9:  4727 Killed   python train.py\n", ("oom-kill", "SIGKILL", "sacct")),
    "spawn's report": (
        "ProcessExitedException: process 1 terminated with signal SIGSEGV\n",
        ("fatal-signal", "rank 1", "run"),
    ),
    "an abort's signal": (
        "application called MPI_Abort(MPI_COMM_WORLD, 1) - process 0\nsrun: error: n1: task 0: Aborted (core dumped)\n",
        ("rank-failed", "called MPI_Abort", ""),
    ),
    "a large message": (
        '  File "mpi4py/MPI/msgbuffer.pxi", line 230, in x\nOverflowError: value too large to convert to int\n',
        ("mpi-limit", "2147483647", "pkl5"),
    ),
    "a node's failure": (
        "slurmstepd: error: *** JOB 47 ON n1 CANCELLED AT 2026-03-01T10:00:00 DUE TO NODE FAILURE, SEE LOG ***\n",
        ("scheduler-ended", "one of its nodes had failed", "submit it again"),
    ),
    "SIGILL": ("srun: error: n2: task 1: Illegal instruction\n", ("fatal-signal", "another processor", "-march")),
    "LAMMPS": (
        "ERROR: Lost atoms: original 4000 current 3 (src/thermo.cpp:481)\nLast command: run 100\n" + EXITED,
        ("program-error", '"ERROR: Lost atoms: original 4000 current 3 (src/thermo.cpp:481)" (log:301)', ""),
    ),
    "without a launcher": ("solver: error: cannot read mesh.dat\n", ("program-error", "cannot read mesh.dat", "")),
    "buffered": (EXITED + "ERROR: no such basis set\n", ("program-error", "no such basis set", "")),
    "the last of two": ("ERROR: retrying\nstep\nFATAL: diverged\n" + EXITED, ("program-error", "diverged", "")),
    "a heading": (
        "Fatal error:\nThere is no domain decomposition for 7 ranks\n\nFor more, see\n" + EXITED,
        ("program-error", '"Fatal error: There is no domain decomposition for 7 ranks"', ""),
    ),
    "a routine": (
        "   Error in routine cdiaghg (14):\n   S matrix not positive definite\n" + EXITED,
        ("program-error", "cdiaghg (14): S matrix not positive definite", ""),
    ),
    "an error stack": (
        "Fatal error in PMPI_Bcast: Other MPI error, error stack:\nPMPI_Bcast(4)...: MPI_Bcast(count=1) failed\n"
        "MPIR_Bcast(77)..:\nMPID_send(9)....: out of credits\n(unknown)():\n",
        ("program-error", '"Fatal error in PMPI_Bcast: out of credits"', ""),
    ),
    "an exception alone": ("RuntimeError: shapes differ\n", ("program-error", "RuntimeError: shapes differ", "")),
    "a block": (
        "[1]PETSC ERROR: ------ Error Message --------\n[1]PETSC ERROR: Argument out of range\n"
        "[1]PETSC ERROR: See the FAQ\n" + EXITED,
        ("program-error", 'rank 1 stopped with "PETSC ERROR: Argument out of range"', ""),
    ),
    "an error, then the wait": ("ERROR: diverged\n" + EXITED + WAITED + KILLED, ("program-error", "diverged", "")),
    "a retry long before": (
        "[c10d] The server socket on [n1]:29500 is not yet listening, will retry.\n" + STEPS + "ERROR: NaN\n" + EXITED,
        ("program-error", "ERROR: NaN", ""),
    ),
    "no end is reported": ("ERROR: no upload\ndone\n", ("program-error", 'last error was "ERROR: no upload"', "")),
    "a residual": ("ERROR: no convergence, error = 0.5\n" + EXITED, ("program-error", "no convergence", "")),
    "a count": ("ERROR: 3 atoms are missing\n" + EXITED, ("program-error", "3 atoms", "")),
    "an error before a kill": ("ERROR: retrying\nsrun: error: n2: task 1: Killed\n", ("oom-kill", "SIGKILL", "sacct")),
}


def scan(text, size=logs.BLOCK):
    data, scanner = text.encode(), logs.Scanner(own=True)
    scanner.read("log", (data[at : at + size] for at in range(0, len(data), size)))
    return scanner.explain().findings


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("size", [97, 1000, logs.BLOCK])
def test_the_first_finding_has_the_jobs_own_particulars(name, size):
    text, (rule, words, fix) = LOGS[name]
    found = scan(STEPS + text, size)
    assert found[0].rule == rule and words in found[0].message, found
    assert fix in found[0].fix if fix else not found[0].fix, found
    assert rule == "oom-kill" or all(other.rule != "oom-kill" for other in found)


def test_an_error_that_the_job_has_survived_is_not_its_last_word():
    assert scan("ERROR: could not upload the metrics\n" + STEPS) == []
    assert [found.rule for found in scan("ERROR: could not upload the metrics\n" + STEPS + EXITED)] == ["rank-failed"]


@pytest.mark.parametrize(
    "line",
    [
        *("Error: 1.2e-05", "L2 ERROR = 0.3", "MeanSquaredError: 0.02", " RMS ERROR  0.003 eV", "Error: None"),
        *("Error in energy: 1e-9", "ERROR: 0", "NO ERROR DETECTED", "CRITICAL TEMPERATURE = 2.27"),
        "ERROR: ld.so: object 'libx.so' from LD_PRELOAD cannot be preloaded: ignored.",
    ],
)
def test_a_result_is_no_error(line):
    assert scan(f"{STEPS}{line}\n") == []


def test_long_rules_of_dashes_are_read_quickly():
    began = time.process_time()
    scan(("-" * 2000 + "\n") * 60 + EXITED)
    assert time.process_time() - began < 2


def test_a_reading_of_a_hint_keeps_its_doubt():
    assert "does not prove" in " ".join(scan(LOGS["store refuses"][0])[0].evidence)


@pytest.mark.parametrize("rule", [name for name, rule in RULES.items() if rule.signs or rule.hints])
def test_every_phrase_gives_a_message_about_the_job(rule):
    for phrase in (*RULES[rule].signs, *RULES[rule].hints):
        found = scan(phrase.replace("...", " 7 ").rstrip("$") + "\n")
        assert found and not any(general_text.is_general(one.rule, one.message) for one in found), phrase


def test_a_general_message_is_noticed():
    rule = RULES["rank-failed"]
    general = Finding("rank-failed", "warning", f"{rule.what} {rule.why}", "", ())
    assert general_text.in_output(general.lines()[0]) == general_text.in_output(json.dumps(general._asdict())) != []
    assert general_text.in_output(general._replace(message="rank 1 died first").lines()[0]) == []
