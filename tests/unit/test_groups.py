"""Finding the ranks that a program has started itself. All processes are invented, and start in their pids' order."""

from mpilaunch.processes import groups
from mpilaunch.processes.groups import Candidate, LauncherTask, Stage

PARENT = Candidate(1, 0, 1)
LIGHTNING = {"NODE_RANK": "0", "WORLD_SIZE": "3", "MASTER_PORT": "4"}
SECOND_OF_TWO_TASKS = LauncherTask("step", 1, 2)


def child(pid, stage=Stage.NONE, to=(), **fields):
    """It is connected to those pids."""
    ends = {"own_ends": frozenset([f"end {pid}"]), "far_ends": frozenset(f"end {other}" for other in to)}
    return Candidate(pid, 1, pid, stage=stage, **{"is_worker": True, **ends, **fields})


def started(pid, stage=Stage.NONE, argv=("python", "train.py"), **environ):
    return Candidate(pid, 1, pid, environ, argv, stage)


def pair(first):
    return [child(first, Stage.JOINED, [first + 1], has_store=True), child(first + 1, Stage.JOINED, [first])]


def places(*children, task=LauncherTask(), **options):  # noqa: B008
    return groups.places([PARENT, *children], task, "n1", **options)


def found(*children, **options):
    return {pid: (place.rank, place.size) for pid, place in places(*children, **options).items()}


def test_connected_children_are_ranks_and_their_idle_siblings_are_not():
    assert found(child(2), *pair(3), child(5)) == {3: (0, 2), 4: (1, 2)}


def test_two_groups_at_once_are_two_launches():
    launches = [place.launch for _, place in sorted(places(*pair(2), *pair(4)).items())]
    assert launches[0] == launches[1] != launches[2] == launches[3]


def test_children_that_each_meet_only_themselves_are_no_ranks():
    assert not found(*(child(pid, Stage.JOINED, [pid], has_store=True) for pid in (2, 3)))


def test_a_late_sibling_is_a_rank_but_no_pool_or_manager_is():
    waiting = child(3, Stage.SERVING, [3], has_store=True)
    helpers = [child(2), child(5, queues=frozenset("q")), child(6, is_manager=True)]
    assert found(waiting, child(4), *helpers) == {3: (0, 2), 4: (1, 2)}


def test_rank_0_may_be_the_late_one():
    assert found(child(2), child(3, Stage.JOINING), child(4, Stage.JOINING)) == {2: (0, 3), 3: (1, 3), 4: (2, 3)}


def test_the_size_is_unknown_if_there_may_be_more_ranks():
    assert found(pair(2)[0], child(3, Stage.JOINED, [2, 99])) == {2: (0, None), 3: (1, None)}
    assert found(child(2, Stage.SERVING, [2]), child(3, Stage.JOINING, [2])) == {2: (0, None), 3: (1, None)}


def test_a_replacement_takes_the_free_number():
    settled = places(*pair(2))
    after = places(child(3, Stage.JOINED, [4], settled=settled[3]), child(4, Stage.JOINED, [3]))
    assert after == {3: settled[3], 4: settled[2]}


def test_a_group_that_grows_is_numbered_anew():
    early = [child(pid, Stage.JOINED, [99]) for pid in (3, 4)]
    settled = places(*early, task=SECOND_OF_TWO_TASKS)
    grown = [child(2, Stage.JOINED, [99]), *(process._replace(settled=settled[process.pid]) for process in early)]
    assert found(*grown, task=SECOND_OF_TWO_TASKS) == {2: (3, 6), 3: (4, 6), 4: (5, 6)}


def test_a_sibling_that_has_reached_the_store_is_a_rank():
    assert found(*pair(2), child(4, to=[2]))[4][0] == 2


def test_the_groups_of_connected_tasks_are_one_launch():
    children = [child(pid, Stage.JOINED, [99]) for pid in (2, 3)]
    assert found(*children, task=SECOND_OF_TWO_TASKS) == {2: (2, 4), 3: (3, 4)}
    assert places(*children, task=SECOND_OF_TWO_TASKS)[2].launch == "step"


def test_each_task_of_a_farm_has_a_launch_of_its_own():
    place = places(*pair(2), task=SECOND_OF_TWO_TASKS)[2]
    assert (place.rank, place.size) == (0, 2) and place.launch != "step"


def test_the_helpers_of_a_launchers_rank_are_no_ranks():
    assert not found(*pair(2), task=SECOND_OF_TWO_TASKS, is_own_rank=True)


def test_lightnings_parent_is_rank_0_before_it_has_joined():
    children = [started(pid, LOCAL_RANK=str(pid - 1), **LIGHTNING) for pid in (2, 3)]
    logger = started(4, argv=("wandb-core",), LOCAL_RANK="0", **LIGHTNING)
    assert found(*children, logger) == {1: (0, 3), 2: (1, 3), 3: (2, 3)}


def test_a_loop_gives_the_numbers_but_a_farm_has_no_ranks():
    assert not found(started(2, RANK="1", WORLD_SIZE="4"), started(3, RANK="0", WORLD_SIZE="4"))
    loop = [started(2, RANK="1", WORLD_SIZE="4"), started(3, Stage.SERVING, RANK="0", WORLD_SIZE="4")]
    assert found(*loop) == {2: (1, 4), 3: (0, 4)}


def test_inherited_variables_make_no_ranks():
    assert not found(*(started(pid, RANK="1", WORLD_SIZE="2", MASTER_ADDR="n1") for pid in (2, 3)))
