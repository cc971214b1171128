"""The drill calls a fault seen only if the report names its rank and line."""

from pathlib import Path

import pytest

from mpilaunch.doctor import drill_score
from mpilaunch.injected import drill

DEADLOCK, STUCK, CRASH = drill_score.FAULTS


def report(rule, message="", **fields):
    return {"findings": [{"rule": rule, "severity": "warning", "message": message, "evidence": []}], **fields}


@pytest.mark.parametrize(
    ("fault", "document", "expected"),
    [
        (STUCK, report("rank-stuck", culprit={"rank": 1, "where": "a.py:7"}), (True, True, True)),
        (STUCK, report("rank-stuck", culprit={"rank": 1, "where": "a.py:71"}), (True, True, False)),
        (STUCK, report("rank-stuck", culprit=None), (True, False, False)),
        (STUCK, report("deadlock"), (False, None, None)),
        (CRASH, report("rank-failed", first_failure={"rank": 0, "where": "a.py:7"}), (True, False, True)),
        (DEADLOCK, report("deadlock", "rank 0 is in Barrier (a.py:5); rank 1 in recv (a.py:7)"), (True, None, True)),
        (DEADLOCK, report("deadlock", "rank 0 is in Barrier (a.py:5); rank 1 in recv"), (True, None, False)),
    ],
)
def test_the_score(fault, document, expected):
    places = {1: {"a.py:7"}} if fault.field else {0: {"a.py:5"}, 1: {"a.py:7"}}
    seen = drill_score.score(fault, places, document)
    assert seen[:3] == expected
    assert seen.is_complete == (False not in expected) == (not seen.reason)


def test_a_blind_spot_is_the_reason():
    seen = drill_score.score(STUCK, {}, report("watch-incomplete", "no stack can be read"))
    assert seen.reason == "no stack can be read [watch-incomplete]"


@pytest.mark.parametrize("name", ["drill_mpi.c", "drill_mpi4py.py", "drill_torch.py"])
def test_each_program_marks_its_faults(name):
    source = Path(drill.__file__).with_name(name).read_text()
    marked = [sorted(drill_score.marked_places(name, source, fault)) for fault in drill_score.FAULTS]
    assert marked == [[0, 1], [1], [1] if name.endswith(".py") else []]
