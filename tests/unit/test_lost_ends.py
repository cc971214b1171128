"""Telling the first failure without any rank's status."""

import os
import socket
import time

import pytest

from mpilaunch.integrations import launchers
from mpilaunch.model.watch import Failure
from mpilaunch.processes import blame
from mpilaunch.watch import hangups, lost_ends

HYDRA, OPEN_MPI = launchers.get("hydra"), launchers.get("openmpi")


def end(rank, when, *, unprompted=False, host="n1"):
    return Failure("launch", rank, host, 100 + rank, when, is_unprompted=unprompted)


@pytest.mark.parametrize(
    ("launcher", "ends", "rank"),
    [
        (HYDRA, [end(0, 1.0), end(1, 1.001, unprompted=True)], 1),
        (HYDRA, [end(0, 1.0), end(1, 2.0)], None),
        (HYDRA, [end(1, 1.0, unprompted=True)], None),
        (HYDRA, [end(0, 1.05, host="n2"), end(1, 1.0, unprompted=True)], 1),
        (HYDRA, [end(0, 0.99, host="n2"), end(1, 1.0, unprompted=True)], None),
        (HYDRA, [end(0, 1.5, unprompted=True, host="n2"), end(1, 1.0, unprompted=True)], None),
        (OPEN_MPI, [end(0, 2.0, unprompted=True), end(1, 1.0, unprompted=True)], 1),
        (OPEN_MPI, [end(0, 1.01, unprompted=True), end(1, 1.0, unprompted=True)], None),
        (OPEN_MPI, [end(0, 2.0, unprompted=True), end(1, 1.0)], None),
        (OPEN_MPI, [end(0, 0.99), end(1, 1.0, unprompted=True, host="n2")], None),
        (OPEN_MPI, [end(0, 1.01)._replace(status=-15), end(1, 1.0, unprompted=True)], None),
        (OPEN_MPI, [end(0, 1.01)._replace(status=14, library="Open MPI"), end(1, 1.0, unprompted=True)], 1),
    ],
)
def test_a_rank_is_first_only_without_a_rival(launcher, ends, rank):
    first = lost_ends.first(ends, 2, launcher)
    assert (first and first.rank) == rank


def test_a_launchers_status_of_a_crash_settles_ends_that_were_noticed_together_on_one_node():
    crashed, other = end(1, 1.0, unprompted=True), end(0, 0.999)
    assert lost_ends.first([other, crashed], 2, OPEN_MPI, 139) == crashed
    for rival, status in (
        (other, 1),
        (other, 137),
        (other._replace(host="n2"), 139),
        (end(0, 1.0, unprompted=True), 139),
    ):
        assert lost_ends.first([rival, crashed], 2, OPEN_MPI, status) is None


def test_a_rank_is_first_if_the_others_have_only_missed_it():
    torchrun, lost = launchers.get("torchrun"), end(1, 2.0)
    raised = end(0, 1.0)._replace(status=1, cause="RuntimeError: Connection closed by peer")
    assert lost_ends.first([raised, lost], 2, torchrun) == lost
    assert lost_ends.first([raised, lost, end(2, 2.1)], 3, torchrun) is None
    assert lost_ends.first([raised._replace(cause="ValueError"), lost], 2, torchrun) is None
    assert lost_ends.first([raised._replace(status=-15, cause=""), lost], 2, torchrun) is None


def test_only_a_launcher_that_passes_one_status_on_gives_the_ranks():
    assert lost_ends.explained(end(1, 1.0, unprompted=True), OPEN_MPI, 139).status == -11
    mixed = lost_ends.explained(end(1, 1.0, unprompted=True), HYDRA, 11)
    assert mixed.status is None and mixed.cause.endswith("Hydra exited with 11, the number of SIGSEGV")


def test_a_status_that_may_be_the_launchers_own_is_not_given_to_the_rank():
    lost = end(1, 1.0, unprompted=True)
    assert [lost_ends.explained(lost, OPEN_MPI, status) for status in (None, 110, 241)] == [None] * 3
    exited = lost_ends.explained(lost, OPEN_MPI, 1)
    assert exited.status is None and exited.cause.endswith("mpirun exited with 1")
    assert "SIGKILL" not in lost_ends.explained(lost, HYDRA, 9).cause


def test_a_bare_exit_may_follow_a_lost_end_just_before_it():
    exited = end(1, 10.0)._replace(status=1)
    assert [lost_ends.may_follow(exited, [end(0, when)]) for when in (1.0, 9.9, 10.1, 11.0)] == [
        False,
        True,
        True,
        False,
    ]
    assert not lost_ends.may_follow(exited._replace(cause="KeyError: 1"), [end(0, 9.9)])


def test_a_kill_after_anothers_term_is_the_launchers():
    killed, terminated = end(0, 2.0)._replace(status=-9), end(1, 1.0)._replace(status=-15)
    assert blame.first_failure([killed, terminated]) is None
    assert blame.first_failure([killed, terminated._replace(time=3.0)]) == killed


def test_a_kill_may_follow_a_lost_end_on_any_node():
    killed = end(0, 1.0)._replace(status=-9, may_be_launchers=True)
    assert lost_ends.may_follow(killed, [end(1, 1.0, host="n2")])
    assert not lost_ends.may_follow(end(0, 1.0)._replace(status=-11), [end(1, 1.0, host="n2")])


@pytest.fixture
def launch(monkeypatch):
    """A quiet daemon with two ranks. This process plays all three, and a rank's pid only labels its link."""
    pairs = [socket.socketpair() for _ in range(2)]
    # The real listing would include the ranks' ends, and pytest's own sockets.
    monkeypatch.setattr(hangups.processes, "descriptors", lambda _: {own.fileno(): "socket:" for own, _ in pairs})
    monkeypatch.setattr(hangups.Link, "is_held", True)
    monkeypatch.setattr(hangups, "_SHORTEST_QUIET", 0)
    watch = hangups.SocketEvents.watch
    monkeypatch.setattr(hangups.SocketEvents, "watch", lambda self, _, *rest: watch(self, os.getpid(), *rest))
    daemon = hangups.Daemon(os.getpid(), kills_at_once=True)
    daemon.watch(hangups.Link(rank, link.fileno(), "") for rank, (_, link) in enumerate(pairs))
    time.sleep(0.001)  # so that the clock has moved
    daemon.step()
    yield daemon, pairs
    daemon.close()
    for pair in pairs:
        for side in pair:
            side.close()


def verdicts(daemon, *, are_links_shared=False):
    return [daemon.was_unprompted(rank, are_links_shared=are_links_shared) for rank in (0, 1)]


def test_the_first_link_to_close_counts_whichever_death_is_noticed_first(launch):
    daemon, pairs = launch
    pairs[1][1].close()
    pairs[0][1].close()
    assert verdicts(daemon) == [False, True]


def test_both_orders_must_agree_where_a_child_may_hold_a_link(launch):
    daemon, pairs = launch
    pairs[1][1].close()
    pairs[0][1].close()
    assert verdicts(daemon, are_links_shared=True) == [False, False]


def test_no_end_is_unprompted_after_the_daemon_has_read_a_message(launch):
    daemon, pairs = launch
    pairs[0][1].send(b"cmd=abort")
    os.read(pairs[0][0].fileno(), 100)
    pairs[1][1].close()
    pairs[0][1].close()
    assert verdicts(daemon) == [False, False]
