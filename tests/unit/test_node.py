"""Checks as pure functions of a node's facts. All of these machines are invented."""

import random
import resource

import pytest

from mpilaunch import units
from mpilaunch.checks import preflight
from mpilaunch.facts import command, gather, hints
from mpilaunch.integrations import launchers
from mpilaunch.integrations.gpus import nvidia
from mpilaunch.model.enums import Hint, Position
from mpilaunch.model.facts import Facts
from mpilaunch.model.machine import SHM, Cpus, Disk, Gpu, Host, Node, Port
from mpilaunch.model.plan import Plan
from mpilaunch.plan import tuning
from mpilaunch.profile import lookup
from mpilaunch.state.cache import Cache
from mpilaunch.state.machine import LocalMachine

LIMITS = {"nofile": 65536, "memlock": resource.RLIM_INFINITY}
DGX = Node(
    cpus=Cpus(frozenset(range(256)), 256, None, 128),
    has_fabric=True,
    has_rdma=True,
    gpus=tuple(Gpu(f"GPU-{n}", frozenset(range(n // 4 * 128, n // 4 * 128 + 128))) for n in range(8)),
    bridges=("docker0",),
    addresses=("10.0.0.1",),
    launcher_prefix="/opt/ompi",
    library_prefix="/opt/ompi",
)
LAPTOP = Node(cpus=Cpus(frozenset(range(8)), 8, None, 4), bridges=("docker0",), addresses=("127.0.1.1",))
BATCH = {"SLURM_JOB_ID": "1", "SLURM_NNODES": "1", "SLURM_NTASKS": "1"}


def alarms(line, machine, environ=None, **limits):
    here = Host("a", "", "", 1000, True, {name: (soft, soft) for name, soft in (LIMITS | limits).items()})
    profile, environ = lookup.from_defaults("default", {}), environ or {}
    parsed = command.parse(line.replace("mpirun", "prterun").split(), profile, environ)
    position, launcher = Position.LAUNCHER if parsed.launcher else Position.SINGLETON, launchers.get(parsed.launcher)
    hinted = gather.hints_of(parsed, position, profile, environ, Cache("")).hints
    facts = Facts("0" * 12, "0" * 12, position, parsed, environ, here, {SHM: Disk(SHM)}, hints=hinted, local_size=1)
    if parsed.launcher:
        facts = facts._replace(reach=launcher.reach(facts, LocalMachine(environ)), size=launcher.size(parsed, environ))
        facts = facts._replace(local_size=launcher.local_size(facts, environ))
    return [
        each.rule
        for each in preflight.check_node(facts, machine, Plan(parsed.argv, environ))
        if each.severity != "info"
    ]


@pytest.mark.parametrize(
    ("line", "machine", "more", "expected"),
    [
        ("mpirun -n 8 app", DGX, {}, []),
        ("mpirun -n 16 -H a:8,b:8 app", DGX, {}, []),
        ("torchrun --nproc-per-node 8 t.py", DGX, {}, []),
        ("mpirun -n 4 app", LAPTOP, {"nofile": 1024, "memlock": 2**16}, []),
        ("mpirun -n 8 --use-hwthread-cpus app", LAPTOP, {}, []),
        ("mpirun -n 8 app", LAPTOP, {}, ["not-enough-slots"]),
        ("mpirun -n 2 -H a,b app", LAPTOP, {}, ["wrong-interface"]),
        ("torchrun --nnodes 2 t.py", LAPTOP, {}, ["hostname-unresolvable"]),
        ("mpirun -n 2 -H a,b app", DGX, {"memlock": 2**23}, ["memlock-low"]),
        ("mpirun -n 8 app", DGX, {"nofile": 40}, ["nofile-low"]),
        ("torchrun --nproc-per-node 9 t.py", DGX, {}, ["gpu-visibility"]),
        ("python -c 'import lightning; lightning.Trainer().fit(model)'", DGX, {"environ": BATCH}, ["slurm-task-count"]),
        ("pip install lightning", DGX, {"environ": BATCH}, []),
        ("python lightning_train.py", DGX, {"environ": BATCH | {"SLURM_JOB_NAME": "bash"}}, []),
        ("python -c lightning.Trainer(plugins=LightningEnvironment())", DGX, {"environ": BATCH}, []),
        ("mpirun -n 2 app", DGX._replace(library_prefix="/opt/hpcx"), {}, ["mixed-install"]),
        ("torchrun t.py", DGX._replace(port=Port(29500, True, "x", 1)), {}, ["master-port-in-use"]),
    ],
)
def test_checks(line, machine, more, expected):
    assert alarms(line, machine, **more) == expected


@pytest.mark.parametrize(
    ("script", "shares"),
    [
        ("work & pid=$!", True),
        ("work & sleep 5\nwait", True),
        ("$MPIRUN ./solver", True),
        ('prepare && "${MPI_EXEC}" ./solver', True),
        ("$TOOL -n 4 ./solver", True),
        ("ibrun ./solver", True),
        ("seq 8 | parallel work", True),
        ("mpilaunch --profile ci \\\n  -n 2 ./solver", True),
        ("cd $RUN_DIR && work >log 2>&1", False),
        ("$PYTHON train.py --mode parallel --out $RUN", False),
    ],
)
def test_which_scripts_may_use_the_rest_of_an_allocation(script, shares):
    assert (Hint.SHARES_ALLOCATION in hints.search(script, {}).hints) == shares


def test_thread_shares():
    node_of_64 = Cpus(frozenset(range(64)), 64)
    assert (
        tuning.share_of_threads(node_of_64, 8, is_rank=False)
        == tuning.share_of_threads(node_of_64, 8, is_rank=True)
        == 8
    )
    assert tuning.share_of_threads(node_of_64._replace(quota=16.5), 8, is_rank=False) == 2
    assert tuning.share_of_threads(node_of_64._replace(own=frozenset(range(32))), 8, is_rank=True) == 8, (
        "bound to a socket"
    )
    assert tuning.share_of_threads(node_of_64._replace(own=frozenset(range(8))), 8, is_rank=True) == 8, (
        "bound to its own cores"
    )
    assert tuning.share_of_threads(node_of_64, 100, is_rank=False) == 1


def test_ranks_get_distinct_and_near_gpus_in_any_order():
    dice = random.Random(1)
    for _ in range(50):
        taken = []
        for rank in dice.sample(range(8), 8):
            own = frozenset([rank % 2 * 128 + rank])
            taken.append(tuning.choose_gpu(DGX.gpus, own, rank, taken))
            assert int(taken[-1][4:]) // 4 == rank % 2
        assert len(set(taken)) == 8


def test_visible_gpus():
    def names(listed):
        present = [Gpu(str(index), uuid=f"GPU-{index}") for index in range(8)]
        return [gpu.name for gpu in nvidia.select(present, listed)]

    assert (len(names(None)), names(""), names("-1")) == (8, [], [])
    assert names("2,GPU-5,9,0") == ["2", "5"]


def test_cpu_lists_round_trip():
    dice = random.Random(1)
    for _ in range(200):
        chosen = frozenset(dice.sample(range(40), dice.randrange(40)))
        assert units.parse_ranges(units.format_ranges(chosen)) == chosen
