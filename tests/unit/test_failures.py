"""What a node's agents tell each other of ranks' ends. The failures are invented."""

import os
import signal
import time

import pytest

from mpilaunch.model.watch import Failure
from mpilaunch.processes import blame
from mpilaunch.state.cache import Cache
from mpilaunch.watch.rank_ends import RankEnds


def test_no_cached_answer_pushes_a_failure_out(tmp_path):
    state_dir = str(tmp_path / f"mpilaunch-{os.geteuid()}")
    failure, cache = Failure("launch", 1, "n1", 7, time.time(), 3), Cache(state_dir)
    RankEnds(state_dir).add_failure(["launch", "job"], failure)
    for number in range(500):
        cache.put(number, "answer", None)
    assert (cache.get(0), cache.get(499)) == (None, "answer")
    assert RankEnds(state_dir).failures(["job"]) == [failure]


def test_what_several_agents_have_seen_of_one_rank_is_one_failure(tmp_path):
    ends = RankEnds(str(tmp_path / f"mpilaunch-{os.geteuid()}"))
    raised = Failure("launch", 1, "n1", 7, time.time(), 1, "ValueError", "job.py:3", is_alive=True)
    for seen in (raised, raised._replace(time=raised.time + 1, status=-15, cause="", where="", is_alive=False)):
        ends.add_failure(["launch"], seen)
    assert ends.failures(["launch"]) == [raised._replace(is_alive=False)]


@pytest.mark.parametrize(
    ("earlier", "later", "rank"),
    [
        ({"status": 1}, {"status": -signal.SIGSEGV}, 1),
        ({"status": -signal.SIGABRT}, {"status": -signal.SIGBUS}, 1),
        ({"status": 1}, {"status": -signal.SIGKILL, "cause": "the kernel killed it for want of memory"}, 1),
        ({"status": 1}, {"status": -signal.SIGSEGV, "time": 11.0}, 0),
        ({"status": 1}, {"status": -signal.SIGSEGV, "launch": "another"}, 0),
        ({"status": 1}, {"status": -signal.SIGKILL}, 0),  # srun --kill-on-bad-exit
        ({"status": 1}, {"status": -signal.SIGABRT}, 0),  # a library that has lost its peer
        ({"status": 1, "cause": "KeyError: 1"}, {"status": -signal.SIGSEGV}, 0),
        ({"status": -signal.SIGFPE}, {"status": -signal.SIGSEGV}, 0),
    ],
)
def test_a_rank_that_exits_as_its_peer_crashes_is_not_named_in_its_place(earlier, later, rank):
    first, second = Failure("launch", 0, "n1", 7, 10.0), Failure("launch", 1, "n2", 8, 10.004)
    assert blame.first_failure([first._replace(**earlier), second._replace(**later)]).rank == rank
