"""A glance at two real processes, which stand in for ranks and move when they are told to."""

import subprocess

from mpilaunch.model.watch import RankView
from mpilaunch.watch.progress import Glance


def test_a_full_glance_sees_a_later_ranks_output_after_an_earlier_ones():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen("cat", **pipes) as first, subprocess.Popen("cat", **pipes) as second:
        ranks = [RankView("a", number, 2, "n1", each.pid, "srun") for number, each in enumerate((first, second))]
        glance = Glance(stops_early=False)
        for process in (second, first, second):
            process.stdin.write(b"x")
            process.stdout.read(1)
            assert glance.sees_movement(ranks, [])
