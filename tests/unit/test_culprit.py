"""After a timeout, `explain` names the rank that the others waited for, and never a victim.

tests/logs has the output of real jobs, with shorter paths: Gloo's from PyTorch 2.13.
The logs in this file were written after those, and after NCCL's lines in public bug reports.
"""

import random
from pathlib import Path

import pytest

from mpilaunch.explain import logs
from mpilaunch.model.watch import Failure
from mpilaunch.processes import blame


def recorded(name):
    return (Path(__file__).parents[1] / "logs" / f"{name}.log").read_text()


def raised(text, prefix=""):
    lines = ["Traceback (most recent call last):", '  File "/home/a/train.py", line 7, in <module>', text]
    return "".join(f"{prefix}{line}\n" for line in lines)


def timeouts(*ranks):
    return "".join(raised(GLOO, f"[rank{rank}]: ") for rank in ranks)


def watchdog(rank, group=0):
    prefix = f"[rank{rank}]:[E101 ProcessGroupNCCL.cpp:688] "
    return (
        f"{prefix}[Rank {rank}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)\n"
        f"{prefix}[PG ID {group} PG GUID 0 Rank {rank}] PG status: last enqueued work: 5, last completed work: 4\n"
        "terminate called after throwing an instance of 'c10::DistBackendError'\n"
        f"  what():  [PG ID {group} Rank {rank}] terminated: Watchdog caught collective operation timeout\n"
    )


def dump_signal(rank, enqueued):
    return (
        f"[rank{rank}]:[PG ID 0 PG GUID 0(default_pg) Rank {rank}] Received a dump signal due to a collective timeout "
        f"from  rank 0. Last enqueued NCCL work: {enqueued}, last completed NCCL work: 4.This is most likely\n"
    )


def summary(host, codes):
    """The first rank is the root cause."""
    root, *others = (f"  host : {host}\n  rank : {rank}\n  exitcode  : {code}\n" for rank, code in codes.items())
    return f"Failures:\n{''.join(others)}Root Cause (first observed failure):\n{root}"


def story(*texts, size=logs.BLOCK):
    scanner = logs.Scanner(own=True)
    for data in map(str.encode, texts):
        scanner.read("log", (data[at : at + size] for at in range(0, len(data), size)))
    return scanner.explain()


GLOO = "RuntimeError: [unbound_buffer.cc:78] Timed out waiting 6000ms for recv operation to complete"
CLIENTS = "torch.distributed.DistStoreError: Timed out after 7 seconds waiting for clients. 3/4 clients joined."
NAMING = "RuntimeError: [Rank 0]: Ranks 1, 3 failed to pass monitoredBarrier in 6000 ms"
LOST = raised("RuntimeError: [pair.cc:534] Connection closed by peer [10.0.0.2]:4", "[rank2]: ")
STUCK = "mpilaunch: warning: rank 1 on n2 holds up the job: it waits on a lock in load (data.py:12) [rank-stuck]\n"
SEVERAL = "mpilaunch: error: ranks 1,3 on n[1-2] hold up the job: they are stopped [rank-stuck]\n"
NOT_JOINED = "mpilaunch: warning: 3 of 4 have joined; rank 3 on n2 is in load (data.py:12) [rank-stuck]\n"
DIED_FIRST = "mpilaunch: error: rank 0 on n1 died first: SIGABRT [rank-failed]\n"
TIME_LIMIT = "*** JOB 1 ON n1 CANCELLED AT 03:00 DUE TO TIME LIMIT ***\nsrun: error: n2: task 0: Killed\n"
STEPS = "step 1, loss 0.3\n" * 300
TIMEOUT = "collective-timeout"
# The logs of each job; the rule of the first finding, the candidates, and words of its message.
JOBS = {
    "Gloo": ([recorded("gloo-rank-1-stuck")], TIMEOUT, (1,), "Ranks 0,2 timed out waiting"),
    "Gloo's start": ([recorded("gloo-rank-2-never-joins")], "rendezvous-failed", (2,), "for rank 2"),
    "ended before its own timeout": ([recorded("gloo-monitored-barrier")], TIMEOUT, (0, 1), "one of them"),
    "NCCL's abort": ([watchdog(0) + summary("n1", {0: -6, 1: -15})], TIMEOUT, (1,), "likely"),
    "NCCL's abort under srun": ([watchdog(1) + "srun: error: n2: task 1: Aborted\n"], TIMEOUT, (0,), "likely"),
    "NCCL's counts": ([watchdog(0) + dump_signal(1, 5) + dump_signal(2, 4)], TIMEOUT, (2,), "number 5"),
    "counts of another group": ([watchdog(0, 7) + dump_signal(1, 4) + dump_signal(2, 4)], TIMEOUT, (1, 2), "likely"),
    "the timeout is in another log": ([dump_signal(2, 5) + dump_signal(3, 4)], TIMEOUT, (3,), "Rank 0 timed out"),
    "named by PyTorch": ([raised(NAMING)], TIMEOUT, (1, 3), "as PyTorch says"),
    "a gap in the prefixes": ([timeouts(0, 1, 3)], TIMEOUT, (2,), "likely"),
    "a rank that spoke earlier": (["[rank1]: hello\n" + STEPS + timeouts(0)], TIMEOUT, (1,), "likely"),
    "one has lost its peer": ([timeouts(0) + LOST], TIMEOUT, (1,), "likely"),
    "all timed out": ([timeouts(0, 1) + summary("n1", {0: 1, 1: 1})], TIMEOUT, None, "no rank that did not wait"),
    "no rank is known": ([raised(GLOO)], TIMEOUT, None, "does not say"),
    "one node's log": ([timeouts(2) + summary("n2", {2: 1, 3: -15})], TIMEOUT, (3,), "likely"),
    "two nodes' logs": ([timeouts(0, 1), timeouts(3) + summary("n2", {3: 1, 2: -9})], TIMEOUT, (2,), "likely"),
    "srun's labels": (["".join(raised(CLIENTS, f"{n}: ") for n in range(3))], "rendezvous-failed", (3,), "rank 3"),
    "a label that is a node's": ([raised(GLOO, "0: ") + summary("n1", {1: 1, 0: -15})], TIMEOUT, (0,), "Rank 1 timed"),
    "nobody is known to be missing": (
        [raised(CLIENTS)],
        "rendezvous-failed",
        None,
        "expects 4 ranks, and 3 had joined",
    ),
    "an exception in another log": (
        [timeouts(0), raised("KeyError: 1", "[rank1]: ")],
        "program-error",
        (1,),
        "KeyError",
    ),
    "a kill on another node": ([timeouts(0), summary("n2", {1: -9})], "oom-kill", (1,), "SIGKILL"),
    "a survived exception": ([raised("OSError: upload") + STEPS + timeouts(1)], TIMEOUT, (0,), "likely"),
    "a victim's later exception": ([timeouts(1) + raised("OSError: x", "[rank1]: ")], TIMEOUT, (0,), "likely"),
    "the watch saw it": ([STUCK + STEPS + timeouts(0, 3) + DIED_FIRST], "rank-stuck", (1,), "data.py:12"),
    "the watch ended it": ([SEVERAL + summary("n1", {0: -9})], "rank-stuck", (1, 3), "stopped"),
    "it never joined": ([NOT_JOINED + raised(CLIENTS)], "rank-stuck", (3,), "3 of 4"),
    "until the time limit": ([STUCK + TIME_LIMIT], "rank-stuck", (1,), "holds up"),
    "it went on, and timed out": ([STUCK + timeouts(1)], TIMEOUT, (0,), "likely"),
    "it went on, and another failed": ([STUCK + raised("KeyError: 1", "[rank0]: ")], "program-error", None, "KeyError"),
    "a deadlock": (["mpilaunch: warning: all wait [deadlock]\n" + timeouts(1)], "deadlock", None, "all wait"),
}


@pytest.mark.parametrize("name", JOBS)
def test_the_culprit_at_any_block_boundary(name):
    texts, rule, candidates, words = JOBS[name]
    dice = random.Random(name)
    for size in (logs.BLOCK, *(dice.randrange(200, 6000) for _ in range(3))):
        (first, *others), culprit, *_ = story(*texts, size=size)
        assert (first.rule, culprit and culprit.ranks) == (rule, candidates)
        assert words in first.message
        assert candidates in (None, first.ranks)
        assert not {"rank-failed", "fatal-signal", "program-error"} & {finding.rule for finding in others}


def test_the_watch_gives_the_host_and_the_line():
    assert story(STUCK).culprit == ((1,), ("n2",), "data.py:12")
    assert story(SEVERAL).culprit == ((1, 3), ("n1", "n2"), "")
    two_late = NOT_JOINED.replace(" [", "; rank 2 on n1 is in main (a.py:3) [")
    assert story(two_late).culprit.ranks == (2, 3)


@pytest.mark.parametrize(
    ("cause", "is_timeout"),
    [
        (GLOO, True),
        (CLIENTS, True),
        (NAMING, True),
        ("DistBackendError: [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=5)", True),
        ("DistBackendError: NCCL error in: NCCLUtils.cpp:77, invalid usage", False),
        ("RuntimeError: DataLoader timed out after 5 seconds", False),
        ("TimeoutError: timed out", False),
    ],
)
def test_only_a_wait_for_other_ranks_makes_a_victim(cause, is_timeout):
    assert blame.has_timed_out(Failure("", 0, "n1", 9, 0, cause=cause)) is is_timeout
