"""When two looks at a job prove that it stands still. All facts here are invented."""

import pytest

from mpilaunch.model.watch import Activity, Answer, Bond, RankView
from mpilaunch.rules import running
from mpilaunch.rules.running import Look

WAITING = RankView("a", 0, 2, "n1", 10, "srun", bond=Bond.JOINED, activity=Activity.WAITING, call="Recv")
BOTH = Answer("n1", (WAITING, WAITING._replace(rank=1, pid=11)))


def judge(before, after):
    looks = Look(0, before), Look(10, after)
    return running.deadlocked(*looks), running.stays_idle(*looks)


def test_ranks_that_all_stay_waiting_are_deadlocked():
    assert judge([BOTH], [BOTH]) == (["a"], True)


def test_a_rank_that_cannot_be_found_may_be_the_busy_one():
    half = Answer("n1", (WAITING,))
    assert judge([half], [half]) == ([], False)


@pytest.mark.parametrize("other", [Answer("n2", problem="no answer"), Answer("n2", other_cpu=5)])
def test_another_node_may_be_at_work(other):
    assert judge([BOTH, Answer("n2")], [BOTH, other]) == ([], False)


def test_ranks_may_wait_for_another_launch():
    asleep = WAITING._replace(launch="b", activity=Activity.SLEEPING, call="")
    answers = [BOTH, Answer("n2", (asleep, asleep._replace(rank=1, pid=11)))]
    assert judge(answers, answers) == ([], True)


@pytest.mark.parametrize(("call", "may_go_on"), [("Recv", False), ("Init", True), ("Comm_spawn", True), ("MPI", True)])
def test_a_slow_start_or_a_nameless_call_may_yet_pass(call, may_go_on):
    assert running.may_go_on(Look(0, [Answer("n1", (WAITING._replace(call=call),))]), "a") == may_go_on
