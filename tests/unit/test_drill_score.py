"""The drill calls a fault seen only if mpilaunch names its rank and line."""

from pathlib import Path

import pytest

from mpilaunch.doctor import drill_score
from mpilaunch.injected import drill

DEADLOCK, STUCK, CRASH = drill_score.FAULTS


def said(rule, message="x", evidence="y"):
    return f"mpilaunch: error: {message} [{rule}]\nmpilaunch:   {evidence}\n"


@pytest.mark.parametrize(
    ("fault", "output", "report", "expected"),
    [
        (STUCK, said("rank-stuck"), {"culprit": {"rank": 1, "where": "a.py:7"}}, (True, True, True)),
        (STUCK, said("rank-stuck"), {"culprit": {"rank": 1, "where": "a.py:71"}}, (True, True, False)),
        (STUCK, said("rank-stuck"), {"culprit": None}, (True, False, False)),
        (STUCK, said("deadlock"), {}, (False, None, None)),
        (CRASH, said("rank-failed"), {"first_failure": {"rank": 0, "where": "a.py:7"}}, (True, False, True)),
        (DEADLOCK, said("deadlock", "rank 0 is in Barrier (a.py:5)", "main (a.py:7)"), {}, (True, None, True)),
        (DEADLOCK, said("deadlock", "(a.py:5)") + said("time-limit", "x", "main (a.py:7)"), {}, (True, None, False)),
    ],
)
def test_the_score(fault, output, report, expected):
    places = {1: {"a.py:7"}} if fault.field else {0: {"a.py:5"}, 1: {"a.py:7"}}
    seen = drill_score.score(fault, places, output, report)
    assert seen[:3] == expected
    assert seen.is_complete == (False not in expected) == (not seen.reason)


def test_a_blind_spot_is_the_reason():
    output = said("shm-too-small") + said("watch-incomplete", "it stands still", "no stack can be read")
    assert drill_score.score(STUCK, {}, output, {}).reason == "it stands still [watch-incomplete]; no stack can be read"


@pytest.mark.parametrize("name", ["drill_mpi.c", "drill_mpi4py.py", "drill_torch.py"])
def test_each_program_marks_its_faults(name):
    source = Path(drill.__file__).with_name(name).read_text()
    marked = [sorted(drill_score.marked_places(name, source, fault)) for fault in drill_score.FAULTS]
    assert marked == [[0, 1], [1], [1] if name.endswith(".py") else []]
