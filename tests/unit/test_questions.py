"""How often a week of a job asks the other nodes. Under Slurm each question is a step, of which a job has 40,000.

The clock and the pulses are invented. The snapshots are recorded ones.
"""

import math
from types import SimpleNamespace

import pytest

from mpilaunch.model.watch import Activity
from mpilaunch.nodes.ask import Nodes
from mpilaunch.watch import hangs
from mpilaunch.watch.policy import Limits
from mpilaunch.watch.view import ClusterView
from recorded_snapshots import timeline

WEEK = 7 * 24 * 3600


class Job:
    """Stands for the clock, the view and the pulses. In each cycle, the leading node's rank first works, then waits."""

    members = anchors = lone_ranks = ()
    running_launchers = frozenset()
    has_traffic = asks_scheduler = False
    loses = None  # what has stopped answering

    def __init__(self, works, waits):
        self.works, self.cycle = works, works + waits
        self.now, self.questions, self.deadlocked_at = 0.0, 0, math.inf
        self.healthy, self.deadlocked = timeline("mpi-computes")[0], timeline("mpi-diverged")[0]
        self.local_ranks = list(self.healthy.answers[0].ranks[:1])

    @property
    def quiet_since(self):
        return min(self.deadlocked_at, self.now - self.now % self.cycle)

    def rest_since(self, share):
        since = min(self.deadlocked_at, self.quiet_since + self.works)
        return since if since <= self.now else math.inf

    def since(self, rank):
        return self.rest_since(1) if self.rest_since(1) < math.inf else None

    def snapshot(self, launches, *, is_everywhere):
        self.questions += is_everywhere
        recorded = self.deadlocked if self.now >= self.deadlocked_at else self.healthy
        (answer,) = recorded.answers
        first, *others = answer.ranks
        if recorded is self.healthy:
            others = [rank._replace(mark=str(self.now)) for rank in others]
        here, there = answer._replace(ranks=(first,)), answer._replace(host="n2", ranks=tuple(others))
        if not is_everywhere or self.loses == "scheduler":
            return recorded._replace(time=self.now, answers=(here,), is_partial=True)
        if self.loses == "node":
            there = there._replace(ranks=(), problem="it did not answer")
        return recorded._replace(time=self.now, answers=(here, there))

    def take(self, *arguments, **options):
        pass

    peek = learn = take


def watched(monkeypatch, job):
    monkeypatch.setattr(hangs, "time", SimpleNamespace(monotonic=lambda: job.now, time=lambda: job.now))
    monkeypatch.setattr(hangs, "Pulses", lambda hint_seconds: job)
    return hangs.HangCheck(job, Limits())


def verdicts(check, job, seconds):
    end = job.now + seconds
    while job.now < end:
        if verdict := check.step():
            yield verdict
        job.now += check.pause


@pytest.mark.parametrize(("works", "waits"), [(15, 45), (10, 610), (60, 7200), (WEEK, 0)])
def test_a_week_asks_seldom_however_the_leading_node_waits(monkeypatch, works, waits):
    job = Job(works, waits)
    said = list(verdicts(watched(monkeypatch, job), job, WEEK))
    assert all(verdict.status is None and verdict.finding.rule == "rank-stuck" for verdict in said)
    assert 0 < job.questions < 1500


def test_a_job_that_has_often_been_asked_is_still_told_of_its_deadlock(monkeypatch):
    job = Job(15, 45)
    check = watched(monkeypatch, job)
    assert not list(verdicts(check, job, WEEK / 7))
    assert job.questions > 200
    job.deadlocked_at = job.now
    assert [verdict.finding.rule for verdict in verdicts(check, job, 120)] == ["deadlock"]


@pytest.mark.parametrize("has_traffic", [False, True])
@pytest.mark.parametrize("loses", [None, "node", "scheduler"])
def test_a_look_that_sees_less_of_the_job_does_not_replace_a_known_deadlock(monkeypatch, loses, has_traffic):
    job = Job(0, WEEK)
    job.deadlocked_at = 0
    check = watched(monkeypatch, job)
    said, recorded = [], []
    while job.now < 3600:
        said += [verdict.finding.rule for verdict in verdicts(check, job, 1)]
        recorded += [record.finding.rule for record in check.hang_records.all()]
        if said:
            job.loses, job.has_traffic = loses, has_traffic
    assert said == ["deadlock"]
    assert set(recorded) == {"deadlock"}


@pytest.mark.parametrize("loses", ["node", "scheduler"])
def test_a_deadlock_that_has_not_been_told_yet_is_kept_for_the_last_words(monkeypatch, loses):
    """Questions fail most often as a job ends."""
    job = Job(0, WEEK)
    job.deadlocked_at = 0
    check = watched(monkeypatch, job)
    assert not list(verdicts(check, job, 10))
    job.loses = loses
    assert [verdict.finding.rule for verdict in verdicts(check, job, 300)] == ["watch-incomplete"]
    assert [(record.finding.rule, record.woke) for record in check.hang_records.all()] == [("deadlock", None)]


class ResumingJob(Job):
    """Its ranks are always in calls, so only snapshots show that they have moved."""

    is_moving = False

    def snapshot(self, launches, *, is_everywhere):
        snapshot = super().snapshot(launches, is_everywhere=is_everywhere)
        if not self.is_moving:
            return snapshot
        answers = (
            answer._replace(ranks=tuple(rank._replace(mark=str(self.now)) for rank in answer.ranks))
            for answer in snapshot.answers
        )
        return snapshot._replace(answers=tuple(answers))


@pytest.mark.parametrize(("loses", "has_traffic"), [(None, True), ("node", False), ("scheduler", False)])
def test_a_look_that_sees_less_of_the_job_ends_a_hang_if_it_shows_movement(monkeypatch, loses, has_traffic):
    job = ResumingJob(0, WEEK)
    job.deadlocked_at = 0
    check = watched(monkeypatch, job)
    assert [verdict.finding.rule for verdict in verdicts(check, job, 70)] == ["deadlock"]
    job.is_moving, job.loses, job.has_traffic = True, loses, has_traffic
    assert not list(verdicts(check, job, 600))
    assert check.hang_records.current is None


class FlakyJob(Job):
    """Of its three other nodes, another one is silent at each question."""

    def snapshot(self, launches, *, is_everywhere):
        self.questions += is_everywhere
        (answer,) = self.deadlocked.answers
        first, second = answer.ranks[:2]
        answers = [answer._replace(ranks=(first._replace(size=4),))]
        for number in (1, 2, 3) if is_everywhere else ():
            host = f"n{number + 1}"
            there = answer._replace(host=host, ranks=(second._replace(host=host, rank=number, size=4),))
            is_silent = number == 1 + self.questions % 3
            answers.append(there._replace(ranks=(), problem="it did not answer") if is_silent else there)
        return self.deadlocked._replace(time=self.now, answers=tuple(answers), is_partial=not is_everywhere)


def test_nodes_that_take_turns_at_silence_are_asked_seldom(monkeypatch):
    job = FlakyJob(0, WEEK)
    job.deadlocked_at = 0
    list(verdicts(watched(monkeypatch, job), job, WEEK / 7))
    assert 0 < job.questions < 400


class RemoteJob(Job):
    """The leading node has no rank. The samples go through the real view, to invented nodes."""

    has_other_nodes = True
    _question = None
    sample_elsewhere = ClusterView.sample_elsewhere
    start_again = Job.take

    def __init__(self):
        super().__init__(0, WEEK)
        self.deadlocked_at, self.local_ranks = 0, []

    def _nodes(self):
        return Nodes(is_partial=self.loses == "scheduler")

    def _ask_others(self, question, known):
        return self.snapshot([], is_everywhere=True).answers[1:]

    def snapshot(self, launches, *, is_everywhere):
        (answer,) = self.deadlocked.answers
        there = answer._replace(host="n2", ranks=tuple(rank._replace(host="n2") for rank in answer.ranks))
        others = {None: (there,), "node": (there._replace(ranks=(), problem="it did not answer"),), "scheduler": ()}
        answers = (answer._replace(ranks=()), *others[self.loses])
        return self.deadlocked._replace(time=self.now, answers=answers, is_partial=self.loses == "scheduler")


@pytest.mark.parametrize("loses", ["node", "scheduler"])
def test_silence_is_no_movement_where_the_leading_node_has_no_rank(monkeypatch, loses):
    job = RemoteJob()
    check = watched(monkeypatch, job)
    assert [verdict.finding.rule for verdict in verdicts(check, job, 120)] == ["deadlock"]
    job.loses = loses
    assert not list(verdicts(check, job, 3600))
    assert [(record.finding.rule, record.woke) for record in check.hang_records.all()] == [("deadlock", None)]
    assert not check.has_resumed()


def test_a_hang_ends_with_its_launcher_though_the_next_one_waits_in_the_queue(monkeypatch):
    job = RemoteJob()
    job.running_launchers = frozenset({6})
    check = watched(monkeypatch, job)
    assert [verdict.finding.rule for verdict in verdicts(check, job, 120)] == ["deadlock"]
    job.loses, job.running_launchers = "scheduler", frozenset({7})
    assert not list(verdicts(check, job, 600))
    assert check.hang_records.current is None and not check.remote_ranks


class HeldUpJob(Job):
    """On each of two nodes one rank computes, and from some time on two others wait."""

    quiet_since = 0

    def rest_since(self, share):
        return self.works if share < 1 and self.now >= self.works else math.inf

    def since(self, rank):
        return self.works if rank.activity is Activity.WAITING and self.now >= self.works else None

    def snapshot(self, launches, *, is_everywhere):
        (answer,) = self.healthy.answers
        waiting, working = answer.ranks
        working = working._replace(counters=working.counters._replace(cpu=self.now))
        answers = []
        for first, host in [(0, answer.host), (3, "n2")][: 1 + is_everywhere]:
            numbered = enumerate((waiting, waiting, working), first)
            ranks = tuple(rank._replace(rank=number, pid=100 + number, host=host, size=6) for number, rank in numbered)
            answers.append(answer._replace(host=host, ranks=ranks))
        return self.healthy._replace(time=self.now, answers=tuple(answers), is_partial=not is_everywhere)


@pytest.mark.parametrize("works", [0, 100, 200])
def test_early_looks_at_one_node_do_not_delay_the_statement_of_a_hold_up_on_several(monkeypatch, works):
    job = HeldUpJob(works, WEEK)
    said = verdicts(watched(monkeypatch, job), job, works + Limits().patience + 10)
    assert [verdict.finding.rule for verdict in said] == ["rank-stuck"]


def test_a_call_that_is_seen_to_return_puts_the_next_sample_off(monkeypatch):
    job = Job(WEEK, 0)
    check = watched(monkeypatch, job)
    assert not list(verdicts(check, job, 20))
    check.step()
    usual = check.pause
    check.peek()
    assert check.pause == usual
    job.peek = lambda: True
    check.peek()
    assert check.pause > 1.5 * usual
