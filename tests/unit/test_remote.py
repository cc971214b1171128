"""The framing of replies, and a call's limits. A script stands in for srun."""

import os
import threading
import time

import pytest

from mpilaunch.cli import question
from mpilaunch.errors import Error
from mpilaunch.model.machine import Allocation
from mpilaunch.model.watch import Answer, Question
from mpilaunch.nodes import ask, remote
from mpilaunch.system import commands

LONG = os.urandom(2000).hex()
JOB = ask.Nodes(((Allocation(scheduler="slurm", id="7"), "far[1-2]"),))


def received(lines, hosts):
    inbox = remote.Inbox(lambda value: value)
    for line in lines:
        inbox.read(line, hosts)
    return inbox


def stand_in_for_srun(directory, script):
    (directory / "srun").write_text(f"#!/bin/sh\n{script}\n")
    (directory / "srun").chmod(0o755)
    return {"PATH": f"{directory}:/usr/bin:/bin"}


def test_a_reply_of_any_length_arrives():
    for length in range(1500):
        assert received(remote.reply_lines(LONG[:length], "n1"), {"n1"}).replies == {"n1": LONG[:length]}


def test_the_replies_in_a_step_may_be_mixed_with_each_other_and_with_noise():
    pairs = zip(remote.reply_lines([LONG, 1], "n1.site"), remote.reply_lines([LONG, 2], "n2"))
    lines = [line for pair in pairs for line in (*pair, "srun: warning", "")]
    assert received(lines, {"n1", "n2.site"}).replies == {"n1": [LONG, 1], "n2.site": [LONG, 2]}


def test_over_ssh_a_node_goes_by_the_name_that_it_was_called():
    lines = [*(f"10.0.0.1: {line}" for line in remote.reply_lines(LONG, "n1")), "n2: ssh: no route"]
    inbox = received(lines, {"10.0.0.1", "n2"})
    assert (inbox.replies, inbox.remarks) == ({"10.0.0.1": LONG}, {"n2": "ssh: no route"})


def test_a_reply_that_is_cut_short_is_none():
    *start, last = remote.reply_lines(LONG, "n1")
    assert received(start, {"n1"}).replies == received([*start, last[:-8]], {"n1"}).replies == {}


@pytest.mark.parametrize(
    "value",
    [["other", None], {"jobs": []}, ["command", {"words": ["run"], "seconds": 1, "environ": {}, "directory": "/"}]],
)
def test_a_request_that_a_node_does_not_know_is_refused(value):
    with pytest.raises(Error, match="cannot read the question"):
        question.serve(remote.reply_lines(value, "n1")[0].split()[-1], {})


def test_a_node_that_is_late_is_unknown_and_the_others_count(tmp_path, monkeypatch):
    monkeypatch.setattr(remote, "_SILENT_SECONDS", 2)
    (line,) = remote.reply_lines(ask.encode_answer(Answer("far1")), "far1")
    answers = ask.everyone(Question(), JOB, stand_in_for_srun(tmp_path, f"echo {line}; exec sleep 60"))
    assert [(answer.host, bool(answer.problem)) for answer in answers] == [("far1", False), ("far2", True)]


def test_another_thread_can_stop_a_question(tmp_path):
    environ = stand_in_for_srun(tmp_path, "exec sleep 60")
    thread = threading.Thread(target=ask.everyone, args=(Question(), JOB, environ))
    thread.start()
    while thread.is_alive() and not commands.end_all():
        time.sleep(0.01)
    thread.join(10)
    assert not thread.is_alive() and not commands.end_all()
