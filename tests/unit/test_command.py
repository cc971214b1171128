import random
import shlex

import pytest

from mpilaunch.cli import run
from mpilaunch.facts import command, imports, programs
from mpilaunch.integrations import launchers, prefixes
from mpilaunch.plan import tuning
from mpilaunch.profile import lookup
from mpilaunch.state.cache import Cache

ADDED = {"commands.launchers.siterun": "srun", "commands.prefixes.tracer": "--out,-l", "commands.containers": "sarus"}
PROFILE = lookup.from_defaults("test", {}, [(key, value, "test") for key, value in ADDED.items()])


def parse(line):
    """Without a PATH, mpirun and mpiexec are of unknown make."""
    return command.parse(shlex.split(line), PROFILE, {"PATH": "/nowhere"})


@pytest.mark.parametrize(
    ("line", "launcher", "ranks", "programs"),
    [
        ("python train.py -n 4", "", None, ["python train.py -n 4"]),
        ("env", "", None, ["env"]),
        ("/opt/bin/mpirun --mca a b -x A=1 --map-by ppr:2:node -np 8 ./a -n 3", "mpiexec", 8, ["./a -n 3"]),
        ("mpiexec -genv A B -env C=D -ppn 2 -n 4 ./a", "mpiexec", 4, ["./a"]),
        ("mpirun -n 1 ./a x : -n 3 numactl -N 0 ./b", "mpiexec", 4, ["./a x", "./b"]),
        ("mpirun ./a", "mpiexec", None, ["./a"]),
        ("srun -N2 -n8 --gres=gpu:4 -c 6 -u nsys profile -o out --stats=true ./a", "srun", 8, ["./a"]),
        ("siterun --ntasks 3 tracer --out f -v ./a", "srun", 3, ["./a"]),
        ("conda run -n ml --no-capture-output mpirun -n 2 python a.py", "mpiexec", 2, ["python a.py"]),
        ("timeout -k 5 1h mpirun -n 2 pixi run -e gpu python a.py", "mpiexec", 2, ["python a.py"]),
        ("mpirun -n 2 mpilaunch run -p ci -v -- ./a", "mpiexec", 2, ["./a"]),
        ("torchrun --nnodes 2 --nproc_per_node=4 --standalone a.py --lr 1", "torchrun", 8, ["a.py --lr 1"]),
        ("torchrun --nproc-per-node gpu a.py", "torchrun", None, ["a.py"]),
        ("python3.11 -u -m torch.distributed.run --nproc-per-node 2 a.py", "torchrun", 2, ["a.py"]),
        ("horovodrun -np 4 -H a:2,b:2 python a.py", "horovodrun", 4, ["python a.py"]),
        ("deepspeed --num_gpus 8 a.py", "deepspeed", 8, ["a.py"]),
        ("accelerate launch --num_processes 4 --num_machines 2 a.py", "accelerate", 4, ["a.py"]),
        ("flux run -N2 -n4 ./a", "flux", 4, ["./a"]),
        ("srun -lN 2 --part x --wckey test --mincpus 1 -n2 ./a", "srun", 2, ["./a"]),
        ("orterun -d -n 2 ./a", "orterun", 2, ["./a"]),
        ("mpiexec.hydra -hosts n1,n2 -outfile /dir/o -n 2 echo hi", "hydra", 2, ["echo hi"]),
        ("mpilaunch --stall-timeout 1m --report r.json srun -n 2 ./a", "srun", 2, ["./a"]),
        ("srun -n 2 --invented word ./a", "srun", None, [""]),
        ("nice --invented word srun -n 2 ./a", "", None, ["nice --invented word srun -n 2 ./a"]),
        ("mpirun --app file", "mpiexec", None, [""]),
    ],
)
def test_command_lines(line, launcher, ranks, programs):
    parsed = parse(line)
    assert (parsed.launcher, launchers.get(parsed.launcher).size(parsed, {})) == (launcher, ranks)
    assert [" ".join(program.argv) for program in parsed.programs] == programs


def test_mpilaunch_knows_its_own_options_as_a_prefix():
    syntax = prefixes.PREFIXES["mpilaunch"].syntax
    for option in run.OPTIONS:
        names = {spelling.lstrip("-") for spelling in (option.name, option.short) if spelling}
        assert names <= set(f"{syntax.values if option.value else syntax.switches} {syntax.unreadable}".split())


def test_containers_and_submitters():
    assert all(parse(line).container for line in ("sarus run x", "srun apptainer exec x", "srun --container-image=x a"))
    for line in ("env A=1 sbatch job.sh", "flux submit ./a", "flux batch job.sh", "qrsh ./a", "ssh other ./a"):
        assert parse(line).submits
    assert not parse("flux run ./a").submits


def test_the_program_is_found_behind_any_options_and_no_line_breaks_the_parser():
    dice = random.Random(1)
    options = ["--mca a b", "-x A", "--bind-to core", "--oversubscribe", "--map-by=node", "-genv A B", "-l"]
    prefixes = ["env A=1", "nice -n 3", "taskset 0x3", "uv run --with x", "stdbuf -oL", "time -v"]
    for _ in range(500):
        before = " ".join(dice.sample(prefixes, dice.randint(0, 2)))
        middle = " ".join(dice.sample([*options, "-n 6"], len(options) + 1) + dice.sample(prefixes, dice.randint(0, 3)))
        parsed = parse(f"{before} mpirun {middle} ./a -n 9")
        assert (parsed.ranks, parsed.programs[0].argv) == (6, ("./a", "-n", "9"))
        words = f"{before} mpirun srun python -m : -- - {middle}".split()
        soup = dice.choices(words, k=dice.randint(1, 6))
        assert command.parse(soup, PROFILE, {}).argv == tuple(soup)


@pytest.mark.parametrize(
    ("source", "level"),
    [
        ("from mpi4py import MPI", "certain"),
        ("try:\n import mpi4py.MPI\nexcept ImportError: pass", "certain"),
        ("import horovod.torch as hvd\nhvd.init()", "certain"),
        ("def main():\n from mpi4py import MPI\nif __name__ == '__main__': exit(main())", "certain"),
        ("import torch\nfrom mpi4py import MPI\nMPI.COMM_WORLD", "certain"),
        ("import torch\nfrom mpi4py import MPI", "possible"),
        ("import mpi4py", "possible"),
        ("if args.mpi:\n from mpi4py import MPI", "possible"),
        ("if __name__ == '__main__' and '--mpi' in sys.argv:\n from mpi4py import MPI", "possible"),
        ("if __name__ != '__main__':\n from mpi4py import MPI", "possible"),
        ("def main():\n from mpi4py import MPI\nargs.mpi and main()", "possible"),
        ("def main():\n if args.serial: return\n from mpi4py import MPI\nmain()", "possible"),
        ("if args.serial: sys.exit(work())\nfrom mpi4py import MPI", "possible"),
        ("try:\n import cupy\n from mpi4py import MPI\nexcept ImportError: pass", "possible"),
        ("".join(f"def f{n}(): f{n + 1}()\n" for n in range(1100)) + "def f1100(): import mpi4py.MPI\nf0()", "certain"),
        ("def unused():\n from mpi4py import MPI", "possible"),
        ("from mpi4py import MPI\nnewer syntax", "possible"),
        ("'''\nfrom mpi4py import MPI\n'''", "unused"),
    ],
    ids=lambda value: value[:50],
)
def test_use_of_mpi(source, level):
    assert imports.of(imports.EntryPoint("c", source), imports.ModuleRoots([]), Cache("")).level == level


# Written from the launchers' documentation, not recorded: none of these is installed for the tests.
@pytest.mark.parametrize(
    ("variables", "info"),
    [
        ("RANK=5 WORLD_SIZE=8 LOCAL_RANK=1 LOCAL_WORLD_SIZE=4 SLURM_STEP_ID=0 SLURM_PROCID=1", (5, 8, 1, 4)),
        ("FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4 FLUX_TASK_LOCAL_ID=1 PMI_RANK=3", (3, 4, 1, None)),
        ("PALS_RANKID=2 PALS_LOCAL_RANKID=0 PALS_LOCAL_SIZE=2", (2, None, 0, 2)),
        (
            "JSM_NAMESPACE_RANK=1 JSM_NAMESPACE_SIZE=2 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=2",
            (1, 2, 1, 2),
        ),
        ("SLURM_STEP_ID=-5 SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1, 0, 1)),
        ("SLURM_STEP_ID=4294967290 SLURM_PROCID=0 SLURM_NTASKS=8", (0, 1, 0, 1)),
        ("RANK=first OMPI_COMM_WORLD_RANK=x", (0, 1, 0, 1)),
    ],
)
def test_rank_variables(variables, info):
    assert launchers.read_rank(dict(word.split("=") for word in variables.split())).info == info


def test_hwloc_lists_keep_the_users_items_and_gain_ours_once():
    dice = random.Random(1)
    for _ in range(300):
        theirs = dice.sample(["x86", "-x86", "linux", "gl", "-gl", "-opencl", "stop"], dice.randint(0, 4))
        ours = dice.sample(["gl", "opencl", "cuda"], dice.randint(1, 3))
        merged = tuning.merge_components({"HWLOC_COMPONENTS": ",".join(theirs)}, ours)
        assert [item for item in merged.split(",") if item in theirs] == theirs
        assert all(merged.split(",").count(f"-{name}") == 1 for name in ours if name not in theirs)
        assert tuning.merge_components({"HWLOC_COMPONENTS": merged}, ours) == merged


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--check-hash-based-pycs never -I p.py", (["-I"], "", "p.py")),
        ("-X dev -W error -Em pdb", (["-E"], "m", "pdb")),
        ("-I -- -S.py", (["-I"], "", "-S.py")),
    ],
)
def test_an_options_value_is_not_taken_for_pythons_script(line, expected):
    assert programs.python_arguments(line.split()) == expected
