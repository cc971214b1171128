"""When two snapshots of a job prove that it stands still. All facts here are invented."""

import pytest

from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Recovery
from mpilaunch.model.watch import Activity, Answer, Failure, Frame, JobSnapshot, JoinState, RankView
from mpilaunch.processes import blame
from mpilaunch.watch import calls, exits, hang_findings, judging, timeline
from mpilaunch.watch.timeline import HangState

WAITING = RankView("a", 0, 2, "n1", 10, "srun", join_state=JoinState.JOINED, activity=Activity.WAITING, call="Recv")
BOTH = Answer("n1", (WAITING, WAITING._replace(rank=1, pid=11)))


def judge(before, after, **more):
    """Return the launches that cannot go on, and whether the job is idle."""
    snapshots = JobSnapshot(0, before, **more), JobSnapshot(10, after, **more)
    halted = [
        found.launch
        for found in timeline.judge(snapshots, 10)
        if found.state in (HangState.DEADLOCKED, HangState.FAILED)
    ]
    return halted, timeline.idle_seconds(snapshots) == 10


def said_of(answers):
    snapshots = JobSnapshot(0, answers), JobSnapshot(60, answers)
    (found,) = timeline.judge(snapshots, 60)
    return hang_findings.of(snapshots[1], found)


def test_ranks_that_all_stay_waiting_are_deadlocked():
    assert judge([BOTH], [BOTH]) == (["a"], True)


def test_a_rank_that_cannot_be_found_may_be_the_busy_one():
    half = Answer("n1", (WAITING,))
    assert judge([half], [half]) == ([], False)


@pytest.mark.parametrize("other", [Answer("n2", problem="no answer"), Answer("n2", other_cpu=5)])
def test_another_node_may_be_at_work(other):
    assert judge([BOTH, Answer("n2")], [BOTH, other]) == ([], False)


def test_ranks_may_wait_for_another_launch():
    asleep = WAITING._replace(launch="b", host="n2", activity=Activity.SLEEPING, call="")
    answers = [BOTH, Answer("n2", (asleep, asleep._replace(rank=1, pid=11)))]
    assert judge(answers, answers) == ([], True)


@pytest.mark.parametrize(("call", "may_go_on"), [("Recv", False), ("Init", True), ("Comm_spawn", True), ("MPI", True)])
def test_a_slow_start_or_a_nameless_call_may_yet_pass(call, may_go_on):
    answers = [BOTH._replace(ranks=(WAITING._replace(call=call), BOTH.ranks[1]))]
    (found,) = timeline.judge([JobSnapshot(0, answers), JobSnapshot(10, answers)], 10)
    assert bool(found.may_pass) == may_go_on


def without_rank_1(status, call="Recv"):
    return [
        Answer("n1", (WAITING._replace(call=call),)),
        Answer("n2", failures=(Failure("a", 1, "n2", 11, 0, status),)),
    ]


def test_a_rank_may_be_slow_to_finalize_after_the_others_have_left():
    assert judge(without_rank_1(0), without_rank_1(0))[0] == ["a"]
    assert judge(without_rank_1(0, "Finalize"), without_rank_1(0, "Finalize"))[0] == []


def test_a_term_is_a_failure_if_the_others_live_on():
    assert said_of(without_rank_1(-15)).message.startswith("rank 1 on n2 died first: SIGTERM")


def test_a_failure_on_another_node_is_not_that_of_a_rank_with_the_same_pid():
    helper = Failure("a", 1, "n2", WAITING.pid, 0, 1, "ValueError", "helper.py:3")
    assert said_of([BOTH, Answer("n2", failures=(helper,))]).rule == "deadlock"


def test_a_rank_that_open_mpi_aborts_for_a_lost_peer_has_followed_whatever_the_clocks_say():
    aborted, crashed = Failure("a", 0, "n1", 10, 4, 14, library="Open MPI"), Failure("a", 1, "n2", 11, 5, -11)
    assert blame.first_failure([aborted, crashed]) == crashed
    assert blame.first_failure([aborted]) == aborted
    chosen = aborted._replace(cause="sys.exit(14)")
    assert blame.first_failure([chosen, crashed]) == chosen
    of_mpich = aborted._replace(library="MPICH")
    assert blame.first_failure([of_mpich, crashed]) == of_mpich


def test_a_connection_of_the_programs_own_is_not_a_lost_peer():
    download = Failure("a", 1, "n1", 11, 5, 1, "ConnectionResetError: [Errno 104] Connection reset by peer")
    gloo = Failure("a", 0, "n2", 10, 4, 1, "RuntimeError: [pair.cc:534] Read error: Connection reset by peer")
    crash = Failure("a", 2, "n2", 12, 6, -11)
    assert blame.first_failure([gloo, download]) == download
    assert blame.first_failure([gloo, download, crash]) == crash


@pytest.mark.parametrize(
    ("function", "innermost", "call"),
    [
        ("PMPI_Barrier", "libuct_ib_mlx5.so.0", "Barrier"),
        ("PMPI_Recv_c", "libverbs-1.12-fi.so", "Recv"),
        ("mpi_recv_f08ts_", "libmlx5.so.1", "Recv"),
        ("PMPI_Allreduce", "libsolver.so", ""),
    ],
)
def test_a_rank_may_spin_in_the_driver_of_its_fabric(function, innermost, call):
    native = [["main", "", 0, "/app"], [function, "", 0, "/lib/libmpi.so.12"], ["", "", 0, f"/lib/{innermost}"]]
    assert calls.call_in([calls.NativeFrame(*frame) for frame in native], [], is_asleep=False).name == call


def test_a_task_that_no_node_of_the_allocation_has_is_gone():
    def is_whole(rank, *others):
        return judging.is_whole(JobSnapshot(0, [Answer("n1", (rank,)), *others], is_of_allocation=True), "a")

    assert is_whole(WAITING, Answer("n2"))
    assert not is_whole(WAITING, Answer("n2", problem="no answer"))
    assert not is_whole(WAITING._replace(call="Init"), Answer("n2"))
    assert not is_whole(WAITING._replace(launcher="torchrun"), Answer("n2"))


@pytest.mark.parametrize("activity", [Activity.WAITING, Activity.SLEEPING])
def test_a_missing_rank_is_not_gone_while_a_process_without_variables_may_be_it(activity):
    def judged(has_lost_environ):
        answers = [
            Answer("n1", (WAITING._replace(activity=activity),)),
            Answer("n2", has_lost_environ=has_lost_environ),
        ]
        return any(judge(answers, answers, is_of_allocation=True))

    assert judged(has_lost_environ=False) and not judged(has_lost_environ=True)


def test_idle_ranks_are_no_stall_while_the_scheduler_has_not_named_all_nodes():
    def is_stall(is_partial):
        answers = [Answer("n1", (WAITING._replace(activity=Activity.SLEEPING),))]
        return judge(answers, answers, is_partial=is_partial)[1]

    assert is_stall(is_partial=False) and not is_stall(is_partial=True)


@pytest.mark.parametrize("root", ["/envs/torch/lib/python3.11", "/usr/lib64/python3.9"])
@pytest.mark.parametrize(
    ("modules", "is_background"),
    [
        ("+tqdm/_monitor.py threading.py", True),
        ("logging/handlers.py queue.py threading.py", True),
        ("+wandb/sdk/lib/asyncio_manager.py asyncio/base_events.py selectors.py", True),
        ("+opentelemetry/sdk/metrics/_internal/export/__init__.py threading.py", True),
        ("+torch/utils/data/_utils/pin_memory.py multiprocessing/queues.py selectors.py", True),
        ("multiprocessing/pool.py multiprocessing/connection.py selectors.py", True),
        ("+decorator.py +IPython/core/history.py threading.py", True),
        ("threading.py", False),  # a Timer
        ("+sentry_sdk/integrations/threading.py threading.py", False),
        ("asyncio/base_events.py selectors.py", False),
        ("multiprocessing/pool.py http/client.py socket.py", False),
        ("concurrent/futures/thread.py +torch/distributed/checkpoint/state_dict_saver.py threading.py", False),
        ("+solver/watchdog.py multiprocessing/queues.py selectors.py", False),
        ("+solver/logging/relay.py selectors.py", False),
    ],
)
def test_a_thread_is_judged_by_the_module_that_it_runs(root, modules, is_background):
    """A plus stands for site-packages."""
    names = [f"{root}/{name.replace('+', 'site-packages/')}" for name in ("threading.py", *modules.split())]
    frames = [Frame("run", name, 1) for name in names]
    assert calls.is_background(frames) == is_background
    assert not calls.is_background([*frames, Frame("run", "/home/alice/train.py", 1)])


@pytest.mark.parametrize(
    ("launcher", "words", "goes_on"),
    [
        ("srun", "-N2 -k", True),
        ("srun", "-lK0", True),
        ("srun", "--kill-on-bad=0", True),
        ("srun", "--no-kill -N2", True),
        ("srun", "--no-kill=off -K1 -Jwork", False),
        ("srun", "--no-kill=no", False),
        ("openmpi", "--runtime-options ERROR-NONZERO=false", True),
        ("openmpi", "--prtemca state_base_error_non_zero_exit 0", True),
        ("hydra", "HYDRA_CONFIG_FILE=options", True),
    ],
)
def test_a_launcher_can_be_told_in_many_ways_to_go_on_without_a_rank(launcher, words, goes_on):
    recovery = launchers.get(launcher).recovery([launcher, *words.split()], {})
    assert recovery is (Recovery.GOES_ON if goes_on else Recovery.NONE)


def test_only_a_rank_that_is_lost_for_good_ends_a_frameworks_job():
    task = Failure("a", 1, "n2", 11, 5, 1, is_task=True)
    below_script = Failure("a", 1, "n2", 12, 4, 1, "ValueError")
    assert exits.fatal_failure([task]) == task
    assert exits.fatal_failure([task, below_script]) == below_script
    for harmless in (below_script, task._replace(is_alive=True), task._replace(status=0), task._replace(status=None)):
        assert not exits.fatal_failure([harmless])
