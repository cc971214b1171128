"""The command lines of `mpilaunch -n`, for invented nodes and allocations."""

import pytest

from mpilaunch.choose import launch_line
from mpilaunch.errors import Error
from mpilaunch.integrations import frameworks
from mpilaunch.model.program import InspectedProgram, Program
from mpilaunch.model.rank import RankInfo
from mpilaunch.model.start import Core, InstalledLauncher, ProgramKind, Resources, Slots, Survey, Wanted
from mpilaunch.profile import lookup

SRUN, TORCHRUN, PRTE = (InstalledLauncher(name, (name,)) for name in ("srun", "torchrun", "prterun"))
TWO_NODES = (Slots("n1", 4, 4), Slots("n2", 4, 4))


def made(wanted, *, argv=("app",), options=(), environ=(), **found):
    program = InspectedProgram(Program(argv))
    here = Resources((Core(frozenset([0])), Core(frozenset([1]))))
    found = {"mpiruns": (PRTE,), "framework_launcher": TORCHRUN, **found}
    if "allocation" in found:
        found.setdefault("site_launcher", SRUN)
    survey = Survey(wanted, argv, dict(environ), "n1", program, "", here, **found)
    return launch_line.make(
        survey, lookup.from_defaults("site", {}).changed({"launcher.options": list(options)}, "site")
    )


def line(*arguments, **named):
    return " ".join(made(*arguments, **named).argv)


def test_the_sites_options_go_to_the_sites_launcher_alone():
    site = {"options": ["--cpu-bind=cores"], "allocation": TWO_NODES}
    assert line(Wanted(2, kind=ProgramKind.TORCH), **site).endswith("--cpu-bind=cores app")
    assert line(Wanted(1, kind=ProgramKind.TORCH), **site) == "torchrun --standalone --nproc-per-node=1 --no-python app"


@pytest.mark.parametrize(
    ("site", "wanted"),
    [
        (SRUN, Wanted(hosts=(Slots("n1", 2, 2), Slots("n2", 1, 1)), kind=ProgramKind.MPI)),
        (InstalledLauncher("mpiexec", ("mpiexec",)), Wanted(2, per_node=2, kind=ProgramKind.MPI)),
        (InstalledLauncher("deepspeed", ("deepspeed",)), Wanted(2, kind=ProgramKind.TORCH)),
    ],
)
def test_the_sites_launcher_is_neither_misused_nor_passed_over(site, wanted):
    with pytest.raises(Error, match="cannot tell"):
        made(wanted, site_launcher=site)


def test_srun_is_told_what_it_would_do_otherwise():
    def words(wanted, **environ):
        return made(wanted, allocation=TWO_NODES, environ=environ).argv

    mpi, torch = Wanted(kind=ProgramKind.MPI), Wanted(kind=ProgramKind.TORCH)
    assert "--distribution=plane=3" in words(Wanted(4, per_node=3, kind=ProgramKind.MPI))
    assert "--export=ALL" in words(mpi, SLURM_EXPORT_ENV="NONE") and "--export=ALL" not in words(mpi)
    assert words(torch, SLURM_GPUS_PER_TASK="1")[:4] == ("env", "-u", "SLURM_GPUS_PER_TASK", "srun")
    assert words(mpi, SLURM_GPUS_PER_TASK="1")[0] == "srun"
    assert words(torch, SLURM_GPUS_PER_TASK="1", SLURM_GPU_BIND="closest")[0] == "srun"


def test_an_allocation_keeps_its_order_and_its_own_tasks_fit():
    backwards = Wanted(2, hosts=(Slots("n2", 0, 0), Slots("n1", 0, 0)), kind=ProgramKind.MPI)
    assert list(made(backwards, allocation=TWO_NODES).layout.counts) == ["n1", "n2"]
    overcommitted = made(Wanted(kind=ProgramKind.MPI), allocation=(Slots("n1", 6, 1),))
    assert "--overcommit" in overcommitted.argv and not overcommitted.findings


def test_a_hosts_number_overrules_its_cores():
    wanted = Wanted(hosts=(Slots("localhost", 3, 3),), kind=ProgramKind.MPI)
    assert line(wanted) == "prterun -n 3 --host localhost:3 --bind-to core:overload-allowed app"


def test_torchrun_expands_nothing_in_the_arguments():
    argv = ("app", "a$$", "${local_rank}", "${oc.env:HOME}")
    assert made(Wanted(1, kind=ProgramKind.TORCH), argv=argv).argv[-3:] == ("a$$$$", "$${local_rank}", "${oc.env:HOME}")


def test_the_launchers_number_for_a_node_beats_a_reckoned_one():
    assert frameworks.get("torch").variables(RankInfo(4, 5, 0, 1), 1, "n1", 1, {})["GROUP_RANK"] == 1


def test_the_watch_ends_a_frameworks_job_only_where_the_launcher_cannot():
    hydra, hosts = InstalledLauncher("hydra", ("mpiexec",)), (Slots("n1", 1, 1), Slots("n2", 1, 1))
    assert made(Wanted(hosts=hosts, kind=ProgramKind.TORCH), mpiruns=(hydra,)).watch_ends_on_failure
    assert not made(Wanted(hosts=hosts, kind=ProgramKind.TORCH)).watch_ends_on_failure
    assert not made(Wanted(hosts=hosts, kind=ProgramKind.MPI), mpiruns=(hydra,)).watch_ends_on_failure
