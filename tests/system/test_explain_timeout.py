"""After a timeout, `explain` agrees with the report of the same job."""

import json
from pathlib import Path

import pytest

from harness import run, shell, write

PROGRAM = """\
import datetime, threading, torch, torch.distributed as dist
dist.init_process_group("gloo")
group = dist.new_group(timeout=datetime.timedelta(seconds=8))
if dist.get_rank() == 1:
    threading.Event().wait()
dist.all_reduce(torch.ones(1), group=group)
"""


@pytest.mark.slow
def test_the_victim_dies_first_and_the_stuck_rank_is_blamed():
    write("train.py", PROGRAM)
    shell("mpilaunch --set watch.silence=1s --report r.json -n 2 python train.py >job.log 2>&1", "torch").wait()
    report = json.loads(Path("r.json").read_text())
    assert (report["first_failure"]["rank"], report["culprit"]["rank"]) == (0, 1)
    told = run("mpilaunch explain --json job.log").succeeds().json
    assert told["culprit"] == {"rank": 1, "host": report["culprit"]["host"], "where": "train.py:5", "candidates": [1]}
    assert [finding["rule"] for finding in told["findings"]][:2] == ["rank-stuck", "collective-timeout"]
    bare = shell("grep -v mpilaunch: job.log | mpilaunch explain --json -").succeeds().json
    assert (bare["culprit"]["rank"], bare["findings"][0]["rule"]) == (1, "collective-timeout")
