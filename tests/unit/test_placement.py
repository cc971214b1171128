"""The picture of an invented node: two packages, each a NUMA node with four cores of two threads, and a GPU."""

from mpilaunch.choose import placement
from mpilaunch.model.machine import Gpu
from mpilaunch.model.start import Core, Placed, Placement, Resources

CORES = tuple(Core(frozenset([cpu, cpu + 8]), cpu // 4, cpu // 4) for cpu in range(8))
NUMA = [frozenset().union(*(core.cpus for core in CORES if core.numa == number)) for number in (0, 1)]
NODE = Resources(CORES, (Gpu("0", NUMA[0]), Gpu("1", NUMA[1])))


def picture(*ranks):
    return "\n".join(placement.picture([Placement(("n1",), NODE, ranks, "as it is")]))


def test_boxes_span_their_cores_and_crowding_is_marked():
    ranks = (
        Placed(0, frozenset([0]), "0"),
        Placed(1, frozenset([8]), "0"),
        Placed(2, NUMA[1], "1"),
        Placed(3, NUMA[1]),
    )
    assert picture(*ranks) == (
        "n1: 4 ranks, as it is\n"
        "  NUMA 0   CPU    0    1    2    3\n"
        "           rank [0! ]\n"
        "           rank [1! ]\n"
        "           GPU  0 [0-1!]\n"
        "  NUMA 1   CPU    4    5    6    7\n"
        "           rank [       2-3        ]\n"
        "           GPU  1 [2]\n"
        "  ! ranks 0-1 share 1 core"
    )


def test_a_large_node_stays_within_a_terminal():
    cores = tuple(Core(frozenset([cpu]), cpu // 64) for cpu in range(128))
    ranks = tuple(Placed(99_000 + rank, cores[rank % 128].cpus) for rank in range(130))
    lines = placement.picture([Placement(("n1",), Resources(cores), ranks)])
    assert max(map(len, lines)) <= 100 and sum("share 1 core" in line for line in lines) == 2
