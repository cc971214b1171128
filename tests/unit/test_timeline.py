"""The judge and its policy, on timelines.

Those in tests/timelines were recorded from real jobs with tests/jobs/record_timeline.py; its README says where.
The changes that are made to them here are invented.
"""

import math

import pytest

from mpilaunch.model.watch import Blocker, Collectives, Failure, Task, Wait
from mpilaunch.watch import nccl, policy
from mpilaunch.watch.policy import Limits
from recorded_snapshots import TIMELINES, timeline

ENDING = Limits(on_deadlock="end", on_stuck="end")


def changed(snapshots, change, rank=None):
    """`change` gets a rank and the snapshot's number, and returns the fields that are to differ."""

    def ranks(answer, index):
        return tuple(own._replace(**change(own, index)) if rank in (None, own.rank) else own for own in answer.ranks)

    return [
        snapshot._replace(answers=tuple(answer._replace(ranks=ranks(answer, index)) for answer in snapshot.answers))
        for index, snapshot in enumerate(snapshots)
    ]


def with_answer(snapshots, change):
    return [
        snapshot._replace(answers=(snapshot.answers[0]._replace(**change(index)),))
        for index, snapshot in enumerate(snapshots)
    ]


def outcome(snapshots, limits=ENDING):
    verdict = policy.decide(snapshots, limits).verdict
    return verdict and (verdict.finding.rule, verdict.finding.ranks, verdict.status)


STUCK, DEADLOCK = ("rank-stuck", (1,), 124), ("deadlock", (0, 1), 124)
STATEMENT = ("rank-stuck", (1,), None)
RECORDED = {  # after watch.silence, and after watch.patience
    "mpi-lock": (STUCK, STUCK),
    "mpi-lock-beside-threads": (STATEMENT, STATEMENT),  # one of them may yet release the lock
    "mpi-stopped": (STUCK, STUCK),
    "mpi-computes": (None, STATEMENT),
    "mpi-sleeps": (None, STATEMENT),
    "mpi-diverged": (DEADLOCK, DEADLOCK),
    "gloo-loader": (STUCK, STUCK),
}


@pytest.mark.parametrize("name", RECORDED)
def test_a_recorded_job_gets_its_verdict_when_that_is_due(name):
    assert outcome(timeline(name, 20)) is None
    assert (outcome(timeline(name, 70)), outcome(timeline(name, 310))) == RECORDED[name]


def test_every_recording_is_judged():
    assert {path.stem for path in TIMELINES.glob("*.json")} == RECORDED.keys()


@pytest.mark.parametrize("name", RECORDED)
def test_a_rank_whose_call_returns_gets_on(name):
    assert outcome(changed(timeline(name, 310), lambda _, index: {"mark": str(index)}, rank=0)) is None


def test_pulses_stand_for_half_of_the_time():
    snapshots = timeline("mpi-lock", 32)
    assert outcome(snapshots) is None and policy.decide(snapshots, ENDING).pause == 28
    assert outcome(changed(snapshots, lambda *_: {"still_since": -30})) == STUCK
    assert outcome(changed(timeline("mpi-lock", 20), lambda *_: {"still_since": -300})) is None


def thread(index, wait, *, wakeups=0, cpu=0):
    return Task(7, "python", cpu * index, wakeups * index, wait=wait, runs_program=True)


@pytest.mark.parametrize(
    ("fields", "early", "late"),
    [
        ({"wait": Wait(Blocker.LOCK)}, DEADLOCK, DEADLOCK),
        (
            {"wait": Wait(Blocker.TIMER, is_short=True), "wakeups": 30},
            ("deadlock", (0, 1), None),
            ("deadlock", (0, 1), None),
        ),
        ({"wait": Wait(Blocker.TIMER)}, None, STATEMENT),
        ({"wait": Wait(), "cpu": 30}, None, STATEMENT),
    ],
    ids=["idle", "polls", "sleeps", "computes"],
)
def test_a_thread_delays_a_verdict_or_forbids_ending_and_hides_nothing(fields, early, late):
    for seconds, expected in ((70, early), (310, late)):
        snapshots = changed(
            timeline("mpi-diverged", seconds), lambda _, index: {"threads": (thread(index, **fields),)}, rank=1
        )
        assert outcome(snapshots) == expected


def test_a_thread_that_spins_in_every_rank_delays_nothing():
    snapshots = changed(timeline("mpi-lock"), lambda _, index: {"threads": (thread(index, Wait(), cpu=30),)})
    assert outcome(snapshots) == STATEMENT


@pytest.mark.parametrize(
    ("counted", "status"),
    [(lambda index: 900 * index, 124), (lambda index: 10**9 * index, None), (lambda _: None, None)],
)
def test_a_busy_or_uncounted_fabric_forbids_ending_a_deadlock_between_nodes(counted, status):
    snapshots = changed(timeline("mpi-diverged"), lambda *_: {"host": "n2"}, rank=1)
    assert outcome(with_answer(snapshots, lambda index: {"fabric_bytes": counted(index)})) == (
        "deadlock",
        (0, 1),
        status,
    )


def test_ranks_that_may_be_talking_over_rdma_are_not_ended_even_on_one_node():
    def with_rdma(rank, _):
        return {"counters": rank.counters._replace(has_rdma=True)}

    def busy(snapshots):
        return with_answer(snapshots, lambda index: {"fabric_bytes": 10**9 * index})

    diverged = changed(timeline("mpi-diverged"), with_rdma)
    assert outcome(diverged) == DEADLOCK
    assert outcome(busy(diverged)) == ("deadlock", (0, 1), None)
    frames = diverged[0].answers[0].ranks[0].frames
    on_one_line = changed(diverged, lambda *_: {"frames": frames})
    assert outcome(on_one_line) == DEADLOCK
    assert outcome(busy(on_one_line)) is None


def test_data_that_moves_in_one_call_is_only_stated():
    def sending(rank, index):
        return {"counters": rank.counters._replace(tcp=10**9 * index)}

    assert outcome(changed(timeline("mpi-diverged"), sending)) is None
    assert outcome(changed(timeline("mpi-diverged", 310), sending)) == ("rank-stuck", (0, 1), None)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [
        (lambda _: None, ("deadlock", (0, 1), None)),
        (lambda _: Collectives("same", are_uneven=True), DEADLOCK),
        (lambda index: Collectives(str(index), are_uneven=True), None),
    ],
    ids=["unknown", "uneven", "growing"],
)
def test_a_wait_for_a_gpu_counts_only_beside_nccls_counts(counts, expected):
    snapshots = changed(timeline("mpi-diverged"), lambda *_: {"is_on_gpu": True})
    assert outcome(with_answer(snapshots, lambda index: {"collectives": counts(index)})) == expected


def test_a_job_with_a_part_that_is_not_seen_is_told_of_and_never_ended():
    snapshots = [
        snapshot._replace(answers=(snapshot.answers[0]._replace(ranks=snapshot.answers[0].ranks[:1]),))
        for snapshot in timeline("mpi-lock")
    ]
    verdict = policy.decide(snapshots, ENDING._replace(stall=1)).verdict
    assert (verdict.finding.rule, verdict.status) == ("watch-incomplete", None)
    assert "rank 1 cannot be seen" in verdict.finding.message


def test_a_rank_that_has_ended_between_two_looks_was_getting_on():
    *earlier, last = timeline("mpi-diverged")
    first, second = last.answers[0].ranks
    left = Failure(second.launch, 1, second.host, second.pid, 0, status=0)
    assert (
        outcome([*earlier, last._replace(answers=(last.answers[0]._replace(ranks=(first,), failures=(left,)),))])
        is None
    )


def test_a_prefetching_thread_that_every_rank_has_is_no_helper_where_it_is_at_work():
    def prefetcher(rank, index):
        own = thread(index, Wait(), cpu=30) if rank.rank else thread(index, Wait(Blocker.LOCK))
        return {"threads": (own,), "counters": rank.counters._replace(cpu=own.cpu)}

    assert outcome(changed(timeline("mpi-lock"), prefetcher), ENDING._replace(stall=60)) is None


def test_a_pipe_may_be_written_from_outside_the_job():
    snapshots = changed(timeline("mpi-lock"), lambda *_: {"wait": Wait(Blocker.PIPE, path="/data/in")}, rank=1)
    assert outcome(snapshots) == STATEMENT


def test_a_rank_that_waits_for_gradients_beside_one_that_does_not_may_have_had_more_batches():
    snapshots = changed(timeline("mpi-diverged"), lambda *_: {"call": "backward"}, rank=0)
    found = policy.decide(snapshots, Limits()).verdict.finding
    assert "rank 0 is waiting for gradients in backward()" in found.message and "numbers of batches" in found.fix


def test_each_place_is_told_once_and_a_job_hears_of_three():
    snapshots, told = timeline("mpi-computes", 310), set()
    for line in range(4):
        moved = changed(snapshots, lambda *_, line=line: {"where": f"job.py:{line}"}, rank=0)
        verdict = policy.decide(moved, Limits(), told).verdict
        assert bool(verdict) == (line < 3)
        told |= {verdict.place} if verdict else set()
        assert policy.decide(moved, Limits(), told) == (None, math.inf)


@pytest.mark.parametrize("limits", [Limits(on_stuck="off"), Limits(silence=math.inf, patience=math.inf)])
def test_it_can_be_switched_off_while_a_stall_timeout_still_ends_the_job(limits):
    assert outcome(timeline("mpi-lock", 310), limits) is None
    assert outcome(timeline("mpi-lock", 310), limits._replace(stall=300)) == STUCK


def test_ranks_in_the_same_call_on_different_nodes_point_to_the_network():
    snapshots = timeline("mpi-diverged")
    first = snapshots[0].answers[0].ranks[0]
    snapshots = changed(snapshots, lambda *_: {"host": "n2", "frames": first.frames}, rank=1)
    assert "look at the network" in policy.decide(snapshots, Limits()).verdict.finding.fix


# In the form of NCCL's manual, with invented numbers.
GROUPED = """\
#0-0 (27a079b828ff1a75) MISMATCH
  Communicator ranks have different AllReduce operation counts
  6 ranks have launched up to operation 50
  2 ranks have launched up to operation 49
  Rank 0 -- GPU 0 managed by process 700 on node 10.0.0.1
  Rank 2 -- GPU 2 managed by process 702 on node 10.0.0.1
  Rank 5 has not launched any operations -- GPU 5 managed by process 705 on node 10.0.0.1
"""


def test_nccls_text_names_the_ranks_that_are_behind():
    assert nccl.parse(GROUPED)[1:] == (True, (700, 702, 705))
    assert nccl.parse("Communicators... (0.00s)\n")[1:] == (False, ())
    assert nccl.parse('{"communicators": [{"ranks": 3}]}') is None
