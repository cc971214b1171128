"""What a rank's native frames say of it."""

import pytest

from mpilaunch.watch import calls
from mpilaunch.watch.calls import NativeFrame


@pytest.mark.parametrize("driver", ["librxe-rdmav34.so", "libbnxt_re-rdmav34.so", "libmlx5.so.1", "libmana.so.1"])
def test_a_rank_that_polls_its_card_in_an_mpi_call_waits(driver):
    frames = [
        NativeFrame("main", "main.c", 9, "/home/a/program"),
        NativeFrame("PMPI_Barrier", "", 0, "/usr/lib/libmpi.so.40"),
        NativeFrame("", "", 0, f"/usr/lib/{driver}"),
    ]
    call = calls.call_in(frames, [], is_asleep=False)
    assert (call.name, call.waits) == ("Barrier", True)
