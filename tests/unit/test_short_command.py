"""How `ps` shortens a long command."""

import pytest

from mpilaunch.ps.jobs import short_command

MPIRUN = "mpirun -n 64 --bind-to core --map-by socket --mca pml ob1"


@pytest.mark.parametrize(
    ("words", "start"),
    [
        (f"{MPIRUN} lmp -in in.lj -m x".split(), "mpirun ... lmp -in in.lj -m x"),
        (f"{MPIRUN} ./solver --post plot.py".split(), "mpirun ... ./solver --post plot.py"),
        (["./solver", *["input"] * 20, "plot.py"], "./solver input input"),
        ("torchrun --nproc-per-node 8 --rdzv-endpoint head:29500 -m app.train".split(), "torchrun ... -m app.train"),
        (["bash", "-c", "echo " + "word " * 99 + "; python a.py"], "bash -c echo word"),
    ],
)
def test_the_program_stays_and_the_line_is_short(words, start):
    assert short_command(words).startswith(start) and len(short_command(words)) <= 60
