"""Comparing and pruning runs. tests/history has a real entry; each variation of it here is invented."""

import json
from types import SimpleNamespace

import jsonschema
import pytest

from mpilaunch.facts import command
from mpilaunch.history import changes, known, past, program, retention
from mpilaunch.history.packages import Packages
from mpilaunch.history.retention import OTHER, SUCCEEDED, UNFINISHED, Name
from mpilaunch.integrations import schedulers
from mpilaunch.model import codec
from mpilaunch.model.history import Blamed, LoadedLibrary, Run, RunResult
from mpilaunch.profile import lookup
from mpilaunch.system import host
from sandbox import REPOSITORY

ENTRY = json.loads((REPOSITORY / "tests/history/torchrun.json").read_text())
GOOD = codec.decode(Run, ENTRY)
CRASH = Blamed(1, "head", 139, 11)
EXCEPTION = Blamed(1, "head", 1, None, "ddp.py:20", "KeyError: 1")


def varied(run=GOOD, **setup):
    """A table's entries are added to those that it has."""
    merged = {name: getattr(run.setup, name) | part if isinstance(part, dict) else part for name, part in setup.items()}
    return run._replace(setup=run.setup._replace(**merged))


def told(run, *successes, culprit=CRASH, outcome=RunResult.FAILED):
    found = changes.since_success(run._replace(outcome=outcome, status=1, culprit=culprit), successes or [GOOD])
    return found.message.partition("since then: ")[2].split("; ") if found else []


def test_a_stored_entry_still_fits_the_schema_and_is_read():
    jsonschema.validate(ENTRY, json.loads((REPOSITORY / "share/mpilaunch/report.schema.json").read_text()))
    assert (GOOD.outcome, GOOD.setup.size, "torch" in GOOD.setup.loaded_packages) == (RunResult.SUCCEEDED, 2, True)
    assert codec.decode(Run, ENTRY | {"of a later version": 1}) == GOOD and told(GOOD) == []


def test_at_most_five_are_told_and_what_the_failure_names_comes_first():
    variables = {f"OMP_{letter}": "1" for letter in "ABCD"} | {"NCCL_ALGO": "tree"}
    run = varied(packages={"torch": "9.0", "tqdm": "9.0"}, variables=variables, kernel="9.0")
    torch, tqdm = (f"{name} {GOOD.setup.packages[name]} → 9.0" for name in ("torch", "tqdm"))
    assert told(run)[::5] == [torch, "and 3 more"]
    assert told(run, culprit=EXCEPTION._replace(cause="TypeError: tqdm() takes no such argument"))[:2] == [tqdm, torch]
    assert told(run, culprit=None, outcome=RunResult.HUNG)[:2] == [torch, "NCCL_ALGO is new (tree)"]
    assert len(changes.between(GOOD, run)) == 8


def test_what_differs_between_successes_is_left_out():
    first, second, third = (varied(variables={"MKL_NUM_THREADS": count}) for count in "248")
    assert told(third, second) == ["MKL_NUM_THREADS 4 → 8"]
    assert told(third, second, first) == told(first, second, second, first) == []
    old, current, new = (varied(packages={"torch": version}) for version in "123")
    assert (told(new, current, old), told(old, current, old)) == (["torch 2 → 3"], [])


def test_what_was_not_seen_of_both_runs_is_no_difference():
    early = GOOD._replace(
        setup=GOOD.setup._replace(libraries={}, loaded_packages=(), program_variables=None, size=None)
    )
    assert GOOD.setup.libraries and GOOD.setup.program_variables
    assert changes.between(GOOD, early) == changes.between(early, GOOD) == []
    assert told(varied(packages={"black": "25.1"}, settings={"watch.silence": "5s"})) == []


def test_an_allocations_own_values_are_no_difference():
    def batch(number, devices):
        run = varied(variables={"CUDA_VISIBLE_DEVICES": devices, "PYTHONPATH": f"/scratch/{number}/lib"})
        return run._replace(run=run.run._replace(allocation=number))

    assert told(batch("4711", "2,3"), batch("4690", "0,1")) == []
    assert told(batch("4711", "2"), batch("4690", "0,1")) == ["CUDA_VISIBLE_DEVICES 2 devices → 1 device"]


def test_libraries_that_have_moved_together_are_one_difference():
    def under(prefix):
        return varied(libraries={name: LoadedLibrary(f"{prefix}/{name}.so") for name in ("libhwloc", "libmpi", "libz")})

    assert told(under("/new"), under("/old")) == [
        "libmpi /old/libmpi.so → /new/libmpi.so, with 2 more in that directory"
    ]


def test_where_nodes_always_differ_only_a_crashed_culprits_is_told():
    run, *successes = (varied(nodes=(nodes,)) for nodes in ("gpu[16-17]", "gpu[01-02]", "gpu[02,16]"))
    assert told(run, *successes, culprit=CRASH._replace(host="gpu17.site")) == [
        "rank 1 ran on gpu17.site, which no successful run has used"
    ]
    assert told(run, *successes, culprit=CRASH._replace(host="gpu16")) == []
    assert told(run, *successes, culprit=EXCEPTION._replace(host="gpu17")) == []
    assert told(run, successes[0], culprit=None) == ["it had gpu16, gpu17, which no successful run has used"]
    assert told(run, successes[0], varied(nodes=()), culprit=None) == [], "that one's nodes are unknown"


@pytest.mark.parametrize("name", ["OMPI_MCA_orte_precondition_transports", "NCCL_COMM_ID", "MASTER_PORT", "HF_TOKEN"])
def test_a_variable_of_one_run_is_not_recorded(name):
    assert not known.shapes_launch(name)


def test_tensorflows_variables_are_recorded_and_terraforms_are_not():
    names = ("TF_CPP_MIN_LOG_LEVEL", "TF_TOKEN_app_terraform_io", "TF_VAR_connection", "TF_CONFIG")
    assert list(filter(known.shapes_launch, names)) == ["TF_CPP_MIN_LOG_LEVEL"]


def test_a_jobs_own_and_temporary_directories_are_no_difference():
    def batch(number, temporary, size=1):
        libraries = {
            "libsolve": LoadedLibrary(f"/tmp/{temporary}/libsolve.so", size),
            "libz": LoadedLibrary("/lib64/z"),
        }
        run = varied(interpreter=f"/localscratch/alice.{number}.0/env/bin/python", libraries=libraries)
        return run._replace(run=run.run._replace(allocation=number))

    success = batch("64", "tmp.8cSTN2AZfm")
    assert changes.between(success, batch("4711", "tmpk_3x9a0b")) == []
    assert told(batch("4711", "tmp.zMxNHpL88C", 2), success) == [
        "libsolve has been replaced (/tmp/TEMPORARY/libsolve.so)"
    ]


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("srun -N 2 torchrun --nproc-per-node 2 a.py x", "a.py"),
        ("mpirun -n 2 python -m torch.distributed.run a.py x", "a.py"),
        ("mpirun -n 2 ./bind.sh python -u a.py x", "a.py"),
        ("srun bash bind.sh ./solver x", "solver"),
        ("./bind.sh ./data x", "bind.sh"),
        ("./bind.sh --python python3 x", "bind.sh"),
        ("./bind.sh --launcher torchrun --lr 3 x", "bind.sh"),
        ("./bind.sh mpirun -n 2 ./solver x", "solver"),
        ("./solver ./bind.sh x", "solver"),
        ("ncu --set full python a.py x", "a.py"),
        ("python -m cProfile -o out.prof a.py x", "a.py"),
        ("python a.py --then python b.py x", "a.py"),
        ("uv run a.py x", "a.py"),
        ("julia --project a.jl x", "a.jl"),
        ("bash -euo pipefail job.sh x", "job.sh"),
        ("python - x", ""),
        ("bash -s x", ""),
    ],
)
def test_the_program_is_found_behind_launchers_and_wrappers(tmp_path, line, name):
    for file, start in {"bind.sh": "#!/bin/sh\n", "solver": "\x7fELF", "data": "1 2 3"}.items():
        (tmp_path / file).write_text(start)
    profile = lookup.load(None, {})
    facts = SimpleNamespace(command=command.parse(line.split(), profile, {}), environ={})
    code = program.identify(program.find_target(facts, profile, str(tmp_path)), str(tmp_path))
    assert (code.name, code.arguments[-1:]) == ((f"{tmp_path}/{name}", ("x",)) if name else ("", ()))


def test_a_run_from_before_this_nodes_restart_is_over(tmp_path):
    origin = ENTRY["run"] | {"host": host.gather().name, "boot": "an earlier one"}
    (tmp_path / "mpilaunch").mkdir()
    path = tmp_path / "mpilaunch" / str(Name(1, "a" * 12, "b" * 12, "c" * 12, UNFINISHED))
    path.write_text(json.dumps(ENTRY | {"outcome": "unfinished", "run": origin}))
    history = past.History(lookup.load(None, {}), {"XDG_STATE_HOME": str(tmp_path)})
    (row,) = history.rows(history.entries)
    assert (row[4][0], row[5]) == (">", "killed")


def after(runs, keep=200):
    """Return what stays when each of these has written and pruned in turn. A run is its program, batch and state."""
    names = set()
    for started, (key, batch, state) in enumerate(runs):
        own = Name(started, "0" * 12, key, batch, state)
        names.add(own)
        names -= set(retention.surplus(names, own, keep))
        assert own in names and len(names) <= keep
    return names


@pytest.mark.parametrize("has_one_program", [True, False])
def test_an_array_pushes_out_only_its_own_successes(has_one_program):
    others = [(f"other{number}", f"other{number}", state) for number in range(8) for state in (SUCCEEDED, OTHER)]
    array = [("task" if has_one_program else f"task{n}", "array", SUCCEEDED if n % 900 else OTHER) for n in range(3000)]
    names = after([*others, *array], keep=40)
    assert {(name.program, name.batch, name.state) for name in names} >= set(others)
    assert len(names) == 40 and sum((name.batch, name.state) == ("array", OTHER) for name in names) == 4


def test_each_program_of_a_batch_job_keeps_its_last_success():
    steps = [(name, "batch", SUCCEEDED) for name in ("prepare", "train", "evaluate")]
    others = [(f"p{number}", f"p{number}", OTHER) for number in range(50)]
    assert {name.program for name in after([*steps, *others], keep=40)} >= {"prepare", "train", "evaluate"}


def test_a_last_success_outlasts_many_failures_of_many_programs():
    names = after([("old", "old", SUCCEEDED), *((f"p{number}", f"p{number}", OTHER) for number in range(50))], keep=10)
    assert sorted(name.started for name in names) == [0, *range(42, 51)]


def test_a_runs_end_replaces_its_earlier_file():
    running = Name(1, "a" * 12, "b" * 12, "c" * 12, UNFINISHED)
    ended = running._replace(state=OTHER)
    assert retention.surplus([running, ended], ended, 200) == [running]
    assert retention.parse(str(ended)) == ended and retention.parse(f"{ended}.bak") is None


# What Slurm 22.05's sacct printed, with the times counted from 0 and without the batch steps.
ACCOUNTED = """\
4|4|FAILED|1:0|39|41|job.sh
4.0|4.0|COMPLETED|0:0|39|41|mpilaunch
4.1|4.1|FAILED|1:0|41|41|false
6_1|7|FAILED|1:0|56|61|job.sh
6_1.0|7.0|FAILED|1:0|56|61|mpilaunch
6_2|6|COMPLETED|0:0|61|63|job.sh
6_2.0|6.0|COMPLETED|0:0|61|63|mpilaunch
8+0|8|FAILED|1:0|68|74|job.sh
8+0.0|8.0|COMPLETED|0:0|68|70|mpilaunch
8+1|9|FAILED|1:0|68|74|job.sh
8+1.0|9.0|FAILED|1:0|68|74|mpilaunch
1|1|REQUEUED|0:0|81|86|job.sh
1.0|1.0|FAILED|1:0|81|86|mpilaunch
1|1|COMPLETED|0:0|89|91|job.sh
1.0|1.0|COMPLETED|0:0|89|91|mpilaunch
5|5|NODE_FAIL|0:0|147|149|job.sh
5.0|5.0|COMPLETED|0:0|147|149|mpilaunch
"""


@pytest.mark.parametrize(
    ("job", "moment", "said"),
    [
        ("4", 39, ""),
        ("7", 56, "tasks"),
        ("6", 61, ""),
        ("8", 68, "tasks"),
        ("1", 81, "tasks"),
        ("1", 89, ""),
        ("5", 147, "node"),
    ],
    ids=["later step", "element", "its sibling", "component", "before a requeue", "after it", "lost node"],
)
def test_slurms_word_on_a_step_whose_first_node_has_succeeded(job, moment, said):
    machine = SimpleNamespace(
        which=str, real_path=str, output=lambda argv, depends_on: ACCOUNTED if "sacct" in argv else ""
    )
    word = schedulers.get("slurm").proof_of_failure(job, "0", moment, machine)
    assert bool(word) == bool(said) and said in word


def test_an_imported_module_is_traced_to_its_package(tmp_path):
    files = {"beautifulsoup4": "bs4/__init__.py", "google_auth": "google/auth/a.py", "google_api": "google/api/a.py"}
    for name, file in {**files, "json_repair": "json_repair.py", "six": "six.py"}.items():
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info/RECORD").write_text(f"{file},,\n")
    packages = Packages("/nowhere/bin/python", "3.11", {"PYTHONPATH": str(tmp_path)})
    packages.note_imported(["bs4.BeautifulSoup", "google.auth", "json.loads", "six"])
    assert packages.loaded == {"beautifulsoup4", "google-auth", "six"}
