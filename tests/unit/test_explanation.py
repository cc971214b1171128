"""`explain` tells the first failure from what followed. These logs were written after real runs' formats."""

import random
import tracemalloc

import pytest

from mpilaunch.explain import logs


def traceback(exception, prefix="", file="train.py", line=17):
    lines = [
        "Traceback (most recent call last):",
        f'  File "/home/a/{file}", line {line}, in <module>',
        "    step()",
        '  File "/env/lib/python3.11/site-packages/torch/nn/module.py", line 99, in forward',
        exception,
    ]
    return "".join(f"{prefix}{each}\n" for each in lines)


def torchrun(rank, code):
    return traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ", file="torchrun") + (
        "Failures:\n[1]:\n  host      : n1\n  rank      : 0 (local_rank: 0)\n  exitcode  : -15 (pid: 7)\n"
        "Root Cause (first observed failure):\n[0]:\n  time      : 2026-01-02_03:04:05\n  host      : n2\n"
        f"  rank      : {rank} (local_rank: 1)\n  exitcode  : {code} (pid: 8)\n"
    )


def scan(text, size=logs.BLOCK):
    data, scanner = text.encode(), logs.Scanner(own=True)
    scanner.read("log", (data[at : at + size] for at in range(0, len(data), size)))
    return scanner.explain().findings


LOST = traceback("RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.2]:4", "[rank0]: ", line=30)
STEPS = "step 1, loss 0.3\n" * 300
HYDRA = "=   BAD TERMINATION OF ONE OF YOUR APPLICATION PROCESSES\n=   {}PID 9 RUNNING AT n2\n=   {}\n"
OWN = "program-error"
# Each log, and its first finding's rule, severity and ranks, and words of its message.
STORIES = {
    "own exception": (
        traceback("ValueError: bad shape", "[rank3]: ") + LOST + torchrun(3, 1),
        (OWN, "info", (3,), "own exception: rank 3 raised ValueError: bad shape, at train.py:17"),
    ),
    "the loser speaks first": (LOST + traceback("KeyError: 'x'", "[rank1]: "), (OWN, "info", (1,), "KeyError")),
    "rank from torchrun": (traceback("KeyError: 'x'") + torchrun(2, 1), (OWN, "info", (2,), "rank 2 raised")),
    "rank from srun": (
        traceback("ZeroDivisionError: division by zero")
        + "srun: error: n2: task 5: Exited with exit code 1\nsrun: error: n1: tasks 0-3: Killed\n",
        (OWN, "info", (5,), "train.py:17"),
    ),
    "rank from Open MPI": (
        traceback("AssertionError")
        + "The first process to do so was:\n\n  Process name: [[41,1],6]\n  Exit code:    1\n",
        (OWN, "info", (6,), "AssertionError"),
    ),
    "chained": (
        traceback("KeyError: 1", "2: ")
        + "2: \n2: During handling of the above exception, another exception occurred:\n2: \n"
        + traceback("my.ConfigProblem: no model", "2: ", line=40),
        (OWN, "info", (2,), "my.ConfigProblem: no model, at train.py:40"),
    ),
    "then the time limit": (
        traceback("TypeError: x", "1: ")
        + "slurmstepd: error: *** JOB 1 ON n1 CANCELLED AT 03:00 DUE TO TIME LIMIT ***\n",
        (OWN, "info", (1,), "TypeError"),
    ),
    "an exception that was survived": (
        traceback("TimeoutError: upload") + STEPS + "*** JOB 1 ON n1 CANCELLED AT 03:00 DUE TO TIME LIMIT ***\n",
        ("scheduler-ended", "warning", (), ""),
    ),
    "a cause that was survived": (
        "Host key verification failed.\n" + STEPS + traceback("TypeError: x"),
        (OWN, "info", (), "own exception"),
    ),
    "an exception with a rule": (
        traceback("OSError: AF_UNIX path too long", "[rank1]: ") + LOST + torchrun(1, 1),
        ("tmpdir-too-long", "warning", (1,), ""),
    ),
    "cause on a later line": (
        traceback("torch.distributed.DistBackendError: NCCL error in: x.cpp:1, unhandled system error", "[rank4]: ")
        + "[rank4]: Last error:\n[rank4]: Error while creating shared memory segment /dev/shm/nccl-a (size 9)\n",
        ("shm-too-small", "warning", (4,), ""),
    ),
    "a leak gives the same phrase": (
        traceback("OSError: [Errno 24] Too many open files"),
        ("nofile-low", "info", (), "does not prove"),
    ),
    "our own clean-up": (
        "mpilaunch: ended orted (pid 9): its owner is dead [orphan-processes]\nSegmentation fault (core dumped)\n",
        ("fatal-signal", "info", (), ""),
    ),
    "a kill is no proof": (LOST + torchrun(7, -9), ("oom-kill", "info", (7,), "may have been")),
    "unless Slurm says so": (
        LOST + "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0\nsrun: error: n2: task 7: Out Of Memory\n",
        ("oom-kill", "warning", (7,), ""),
    ),
    "torchrun without its summary": (
        "E0102 api.py:882] failed (exitcode: -11) local_rank: 3 (pid: 9) of binary: python\n",
        ("fatal-signal", "info", (3,), "SIGSEGV"),
    ),
    "a C++ exception that a rule knows": (
        "terminate called after throwing an instance of 'std::runtime_error'\n  what():  NCCL error in: a.hpp:29\n",
        ("nccl-error", "info", (), ""),
    ),
    "a download is no failure of MPI's network": (
        traceback("urllib.error.URLError: <urlopen error [Errno 101] Network is unreachable>"),
        ("download-failed", "info", (), ""),
    ),
    "a failed login": (
        "Host key verification failed.\nORTE was unable to reliably start one or more daemons.\n",
        ("node-unreachable", "warning", (), ""),
    ),
    "the daemon is missing, and not the program": (
        "[mpiexec@n1] HYDU_create_process (launch.c:1): execvp error on file /a/hydra_pmi_proxy (No such file)\n",
        ("remote-daemon-missing", "warning", (), ""),
    ),
    "told to end": (HYDRA.format("", "EXIT CODE: 15"), ("ended-from-outside", "info", (), "a rank on n2 was told")),
    "a crash below srun's line on the other tasks": (
        "srun: error: n1: tasks 0-3: Terminated\nsrun: error: n2: task 5: Segmentation fault (core dumped)\n",
        ("fatal-signal", "info", (5,), "rank 5 on n2 died of SIGSEGV"),
    ),
    "an exit after srun's line on a killed task": (
        "srun: error: n2: task 1: Killed\n" + LOST + "srun: error: n1: task 0: Exited with exit code 1\n",
        ("oom-kill", "info", (1,), "SIGKILL ended rank 1 on n2"),
    ),
    "a crash after srun's line on a killed task": (
        "srun: error: n2: task 3: Killed\nsrun: error: n1: task 0: Segmentation fault\n",
        ("oom-kill", "info", (3,), "SIGKILL ended rank 3 on n2"),
    ),
    "a cancelled step's task that had to be killed": (
        "slurmstepd: error: *** STEP 7.0 ON n1 CANCELLED AT 2026-01-01T00:00:00 ***\n"
        "srun: error: n1: task 0: Terminated\nsrun: error: n2: task 2: Killed\n",
        ("ended-from-outside", "info", (0,), "Nothing failed first"),
    ),
    "a crash in the step after one that may fail": (
        "srun: error: n1: task 0: Exited with exit code 1\nsrun: error: n2: task 1: Segmentation fault\n",
        ("fatal-signal", "info", (1,), "rank 1 on n2 died of SIGSEGV"),
    ),
    "only Hydra gives TERM as 15": (
        "srun: error: n1: task 0: Exited with exit code 15\n",
        ("rank-failed", "info", (0,), "exited with status 15"),
    ),
    "and KILL as 9": (
        "The first process to do so was:\n\n  Process name: [[41,1],6]\n  Exit code:    9\n",
        ("rank-failed", "info", (6,), "exited with status 9"),
    ),
    "srun repeats Hydra's code": (
        HYDRA.format("", "EXIT CODE: 9") + "srun: error: n1: task 0: Exited with exit code 9\n",
        ("oom-kill", "info", (), "SIGKILL ended a rank on n2"),
    ),
    "a traceback in a box": (
        "╭─ Traceback (most recent call last) ─╮\n│ /home/a/fit.py:8 in main   │\nNameError: x\n",
        (OWN, "info", (), "NameError: x, at fit.py:8"),
    ),
    "Open MPI's crash": (
        "prterun noticed that process rank 1 with PID 5 on node n2 exited on\nsignal 11 (Segmentation fault).\n",
        ("fatal-signal", "info", (1,), "rank 1 on n2 died of SIGSEGV"),
    ),
    "Intel kills the others": (
        HYDRA.format("RANK 0 ", "KILLED BY SIGNAL: 9 (Killed)") + HYDRA.format("RANK 1 ", "KILLED BY SIGNAL: 8 (x)"),
        ("fatal-signal", "info", (1,), "SIGFPE"),
    ),
    "MPICH's crash": (
        HYDRA.format("", "EXIT CODE: 9") + "YOUR APPLICATION TERMINATED WITH THE EXIT STRING: Aborted (signal 6)\n",
        ("fatal-signal", "info", (), "a rank on n2 died of SIGABRT"),
    ),
    "an abort after noise": (
        "No protocol specified\nMPI_ABORT was invoked on rank 12 in communicator MPI_COMM_WORLD\n",
        ("rank-failed", "info", (12,), "called MPI_Abort"),
    ),
    "stuck to a progress line": (
        "\r 40%|####  | 4/10 [00:01<00:02, 3.1it/sBus error\n",
        ("shm-too-small", "info", (), ""),
    ),
    "a rank after a progress line": (
        "\r 40%|####  | 4/10" + traceback("IndexError: 9", "[rank2]: "),
        (OWN, "info", (2,), "IndexError"),
    ),
}


@pytest.mark.parametrize("name", STORIES)
def test_the_first_finding_at_any_block_boundary(name):
    text, (rule, severity, ranks, words) = STORIES[name]
    dice = random.Random(name)
    for size in (logs.BLOCK, *(dice.randrange(200, 6000) for _ in range(4))):
        first = scan(STEPS + text, size)[0]
        assert (first.rule, first.severity, first.ranks) == (rule, severity, ranks)
        assert words in " ".join([first.message, *first.evidence])


def test_a_step_that_is_cancelled_for_an_abort_was_not_ended_from_outside():
    cancelled = "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\n"
    assert [found.rule for found in scan(cancelled)] == ["ended-from-outside"]
    assert [found.rule for found in scan(traceback("RuntimeError: boom") + cancelled)] == [OWN]


def test_what_followed_is_an_info_and_comes_last():
    found = scan(STORIES["then the time limit"][0] + LOST)
    assert [(each.rule, each.severity) for each in found] == [
        (OWN, "info"),
        ("scheduler-ended", "info"),
        ("peer-lost", "info"),
    ]


@pytest.mark.parametrize("size", [300, logs.BLOCK])
def test_a_kill_that_srun_has_announced_does_not_hide_a_crash(size):
    notice = "srun: Job step aborted: Waiting up to 32 seconds for job step to finish.\n"
    ends = "srun: error: n1: task 0: Killed\nsrun: error: n1: task 1: Segmentation fault (core dumped)\n"
    found = {each.rule: each.ranks for each in scan(notice + STEPS + ends, size)}
    assert found["fatal-signal"] == (1,) and "oom-kill" not in found


def test_harmless_lines_name_nothing():
    harmless = (
        "NCCL INFO NET/Plugin: Plugin load returned 2 : libnccl-net.so: cannot open shared object file\n"
        "mca_base_component_repository_open: unable to open mca_mtl_psm: libpsm.so.1: cannot open shared object file\n"
        "NCCL INFO NET/IB : No device found.\nException ignored in: <function f>\n" + traceback("OSError: closed")
    )
    assert scan(harmless) == []


def test_memory_does_not_grow_with_the_log():
    def peak(blocks):
        tracemalloc.start()
        texts = (
            "".join(f"[rank{n}{k}]: Traceback (most recent call last):\n" for k in range(300)) for n in range(blocks)
        )
        logs.Scanner().read("log", (text.encode() for text in texts))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # the phrases are prepared once
    assert peak(24) < 1.5 * peak(8)
