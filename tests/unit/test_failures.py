"""What a node's agents tell each other of ranks' ends. The failures are invented."""

import os
import time

from mpilaunch.model.watch import Failure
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
