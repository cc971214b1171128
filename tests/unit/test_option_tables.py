"""The option tables against the installed launchers, and the reader against examples and generated lines.

No launcher here is given a program, so nothing is started.
"""

import os
import random
import re
import subprocess
from pathlib import Path

import pytest

from mpilaunch.front import node_plan
from mpilaunch.integrations import launchers, prefixes, schedulers
from mpilaunch.integrations.syntax import occupied, read_options

LAUNCHERS = {each.name: each for each in launchers.ALL if each.commands}
SYNTAX = {name: each.syntax for name, each in (LAUNCHERS | prefixes.PREFIXES).items()}
STACKS = Path(os.environ.get("MPILAUNCH_TEST_STACKS", "/opt/mpilaunch-tests"))
SLURMS = ["/usr", *filter(None, [os.environ.get("MPILAUNCH_TEST_SLURM")])]
ENDS_AT_ONCE = {"h", "help", "usage", "V", "version", "info"}


def counts(table):
    """How many following words each option takes."""
    syntax = SYNTAX[table]
    lists = {0: f"{syntax.switches} {syntax.optional}", 1: syntax.values, 2: syntax.pairs}
    return {name: count for count, names in lists.items() for name in names.split()}


def read(table, line):
    argv = tuple(line.split() if isinstance(line, str) else line)
    return read_options(SYNTAX[table], argv, 0, len(argv))


@pytest.fixture
def ask(tmp_path):
    """Runs a launcher and returns all that it says."""
    (tmp_path / "slurm.conf").write_text("ClusterName=none\nSlurmctldHost=localhost\n")

    def ask(program, *arguments):
        prefix = Path(program).parent.parent
        variables = {"PATH": f"{prefix}/bin:/usr/bin:/bin", "HOME": tmp_path, "TMPDIR": tmp_path, "COLUMNS": "200"}
        variables |= {"SLURM_CONF": tmp_path / "slurm.conf", "I_MPI_ROOT": prefix, "HWLOC_COMPONENTS": "-gl"}
        variables |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
        if prefix.name == "ompi5":  # where prterun finds its messages
            variables |= {"PRTE_PREFIX": prefix, "PMIX_PREFIX": prefix}
        done = subprocess.run(
            [program, *arguments], env=variables, cwd=tmp_path, input="", capture_output=True, text=True, timeout=60
        )
        return done.stdout + done.stderr

    return ask


def check_counts(table, found, at_least):
    assert len(found) >= at_least, "the help text has changed its form"
    known = counts(table)
    unreadable = SYNTAX[table].unreadable.split()
    assert {name: count for name, count in found.items() if known.get(name) != count and name not in unreadable} == {}


def plain(option):
    return option.lstrip("-").replace("_", "-")


# The installed launchers


@pytest.mark.parametrize("prefix", SLURMS)
def test_srun(ask, prefix):
    """The help text omits some values, so srun's own complaint says which options need one."""
    srun = f"{prefix}/bin/srun"
    words = set(re.findall(r"(?<![\w-])(--[a-z][\w-]+|-[A-Za-z]\b)", ask(srun, "--help") + ask(srun, "--usage")))
    answers = {word: ask(srun, word) for word in words if plain(word) not in ENDS_AT_ONCE}
    found = {
        plain(word): int("requires an argument" in answer)
        for word, answer in answers.items()
        if not re.search("unrecognized option|invalid option|is ambiguous", answer)
    }
    check_counts("srun", found, at_least=120)


def test_open_mpi_4(ask):
    lines = re.findall(r"^ {0,3}(-\S+)((?: <arg\d>)*)", ask("/usr/bin/mpirun.openmpi", "--help", "all"), re.MULTILINE)
    found = {plain(word): values.count("<") for words, values in lines for word in words.split("|")}
    check_counts("orterun", found, at_least=90)


@pytest.mark.parametrize("program", ["mpirun", "prterun"])
def test_open_mpi_5(ask, program):
    """mpirun's --help only points to a man page. The file behind prterun's has a section for each option."""
    launcher = STACKS / "ompi5/bin" / program
    sections = re.findall(r"^\[([\w-]+)\]", (STACKS / "ompi5/share/prte/help-prterun.txt").read_text(), re.MULTILINE)
    found = {}
    for name in {*sections, *SYNTAX["prterun"].pairs.split()} - ENDS_AT_ONCE:
        option = f"--{name}" if len(name) > 1 else f"-{name}"
        for count in range(3):  # --version is obeyed once the option has all its values
            answer = ask(launcher, option, *["prte"] * count, "--version")
            if "unrecognized option" in answer:
                break
            if "Report bugs" in answer:
                expanded = read("prterun", [option, "a", "b"]).options
                found[expanded[0].name if expanded else name] = count
                break
    check_counts("prterun", found, at_least=60)


@pytest.mark.parametrize(("stack", "at_least"), [("mpich", 40), ("impi", 35)])
def test_hydra(ask, stack, at_least):
    """The help text omits most values. An option that takes one swallows the -info after it."""
    mpiexec = STACKS / stack / "bin/mpiexec.hydra"
    lines = re.findall(r"^ +(-[\w/-]+)( \{name\} \{value\})?", ask(mpiexec, "--help"), re.MULTILINE)
    found = {}
    for words, pair in lines:
        for word in words.split("/"):
            answer = ask(mpiexec, word, "-info")
            if "unrecognized argument" in answer:  # Intel's help lists an option that it no longer has
                continue
            is_switch = "build details" in answer or "not compiled in" in answer
            found[plain(word)] = 2 if pair else 0 if is_switch else 1
    check_counts("hydra", found, at_least)


def test_torchrun(ask):
    text = ask(STACKS / "torch/bin/python", "-m", "torch.distributed.launch", "--help")
    lines = re.findall(r"^  (-\S.*?)(?:  |$)", text, re.MULTILINE)
    forms = [form.split() for line in lines for form in line.split(", ")]
    check_counts("torchrun", {plain(form[0]): len(form) - 1 for form in forms}, at_least=30)


# The tables themselves


@pytest.mark.parametrize("table", SYNTAX)
def test_each_name_is_plain_and_listed_once(table):
    syntax = SYNTAX[table]
    names = f"{syntax.switches} {syntax.values} {syntax.pairs} {syntax.optional} {syntax.unreadable}".split()
    assert sorted(names) == sorted(set(map(plain, names)))


@pytest.mark.parametrize("table", LAUNCHERS)
def test_a_launchers_lists_name_only_options_of_its_syntax(table):
    """A misspelled name would never match. Launchers with one title share their lists, so any of them may have it."""
    launcher = LAUNCHERS[table]
    family = [name for name, each in LAUNCHERS.items() if each.title == launcher.title]
    known = {option for name in family for option in (*counts(name), *SYNTAX[name].unreadable.split())}
    lists = [getattr(launcher, name) for name in dir(launcher) if name.endswith("_options")]
    assert {option for each in lists if isinstance(each, str) for option in each.split()} - known == set()


# The reader


@pytest.mark.parametrize(
    ("table", "line", "expected"),
    [
        ("srun", "-n 2 --wckey test", "n=2 wckey=test"),
        ("srun", "--mincpus 1", "mincpus=1"),
        ("srun", "-lN2", "l N=2"),
        ("srun", "-lN 2 -u", "l N=2 u"),
        ("srun", "--part x --cpu_bind=cores", "partition=x cpu-bind=cores"),
        ("srun", "--ntasks=2 --", "ntasks=2"),
        ("srun", "--pty --nice -K --exclusive=user -K1", "pty nice K exclusive=user K=1"),
        ("srun", "-J -- --comment -n", "J=-- comment=-n"),
        ("srun", "--k", "kill-on-bad-exit"),
        ("orterun", "-d", "d"),
        ("orterun", "-np 2 --mca btl self -oversubscribe", "np=2 mca=btl,self oversubscribe"),
        ("orterun", "-qnx 2 A=B --c 1", "q n=2 x=A=B c=1"),
        ("prterun", "-np=2 -oversub --prtemca a b --", "np=2 oversubscribe prtemca=a,b"),
        ("prun", "-np 2 -n2 -xA=B", "np=2 n=2 x=A=B"),
        ("hydra", "-hosts n1,n2 -outfile /dir/o", "hosts=n1,n2 outfile=/dir/o"),
        ("hydra", "-env A=B -genv C D -genv=E=F=G -env=H I", "env=A,B genv=C,D genv=E,F=G env=H,I"),
        ("hydra", "--NP=2 -N 3 -l", "np=2 n=3 l"),
        ("mpiexec", "-n 2 --ppn 1 --depth 8 --env A=B --mca a=b c", "n=2 ppn=1 depth=8 env=A,B mca=a=b,c"),
        ("torchrun", "--nnode=2 --nproc_per_node 4 -r=3 -mt3", "nnodes=2 nproc-per-node=4 r=3 m t=3"),
        ("accelerate", "--mpirun_hostfile=F --multi_gpu", "mpirun-hostfile=F multi-gpu"),
        ("horovodrun", "-np 2 -hostfile F -Ha:2", "np=2 hostfile=F H=a:2"),
        ("flux", "-N2 -o pmi=pmix -xl", "N=2 o=pmi=pmix x l"),
        ("jsrun", "-n6 --tasks_per_rs 1 -h /dir", "n=6 tasks-per-rs=1 h=/dir"),
        ("nice", "-19 --5", "n=19 n=-5"),
        ("valgrind", "-q --tool=none", "q tool=none"),
    ],
)
def test_examples(table, line, expected):
    reading = read(table, f"{line} app -n 9")
    assert (reading.at, reading.unknown) == (len(line.split()), "")
    assert [f"{o.name}={','.join(o.values)}" if o.values else o.name for o in reading.options] == expected.split()


@pytest.mark.parametrize(
    ("table", "line"),
    [
        ("srun", "--invented x app"),
        ("srun", "--nt 2 app"),
        ("srun", "--n 2 app"),
        ("srun", "-lY app"),
        ("srun", "--label=1 app"),
        ("srun", "- app"),
        ("srun", "--=1 app"),
        ("srun", "-ln"),
        ("orterun", "--np=2 app"),
        ("orterun", "-n2 app"),
        ("orterun", "--oversub app"),
        ("orterun", "--mca btl"),
        ("prterun", "-new-option x app"),
        ("prterun", "-q app"),
        ("prterun", "--display-topo app"),
        ("prterun", "--display-t app"),
        ("hydra", "-- app"),
        ("hydra", "-n2 app"),
        ("hydra", "-trace app"),
        ("hydra", "-env A"),
        ("mpiexec", "-d 8 app"),
        ("mpiexec", "-s app"),
        ("mpiexec", "--dvm app"),
        ("accelerate", "--num_proc 2 app"),
        ("env", "-S app"),
    ],
)
def test_reading_stops_at_what_is_not_understood(table, line):
    assert read(table, line) == ((), 0, line.split()[0])


def test_a_cluster_is_split_into_words_that_stand_alone():
    options = read("srun", "-n 4 -lN2 -uc 3 app").options
    assert [option.words for option in options] == [("-n", "4"), ("-l",), ("-N2",), ("-u",), ("-c", "3")]
    assert [list(occupied(option, options)) for option in options] == [[0, 1], [2], [2], [3, 4], [3, 4]]


def test_a_value_is_not_taken_from_beyond_the_end():
    assert read_options(SYNTAX["srun"], ("srun", "-l", "-n", ":", "app"), 1, 3)[1:] == (2, "-n")


def spell(rng, table, name):
    """One of the ways to write an option, and its values."""
    style, known = SYNTAX[table].style, counts(table)
    values = tuple(str(rng.randrange(100)) for _ in range(known[name]))
    if len(name) == 1:
        word = style.sign + name
        attach = style.attaches and values and rng.random() < 0.5
        return ([word + values[0]] if attach else [word, *values]), values
    if style.abbreviates:
        others = {*known, *SYNTAX[table].unreadable.split()} - {name}
        starts = [name[:length] for length in range(2, len(name))]
        name = rng.choice([name, *(start for start in starts if not any(other.startswith(start) for other in others))])
    word = style.sign * rng.choice([1, 2] if style.any_dashes else [2]) + name
    if style.equals and len(values) == 1 and rng.random() < 0.5:
        return [f"{word}={values[0]}"], values
    return [word, *values], values


@pytest.mark.parametrize("table", [name for name in SYNTAX if counts(name)])
def test_generated_lines_are_read_back(table):
    rng = random.Random(table)
    for _ in range(40):
        argv, expected = [], []
        for name in rng.choices(sorted(counts(table)), k=rng.randrange(6)):
            words, values = spell(rng, table, name)
            expected.append((name, values, len(argv)))
            argv += words
        invented = SYNTAX[table].style.sign * 2 + "zz-invented"
        for tail, unknown in ((["app", "-n"], ""), ([invented, "app"], invented)):
            reading = read(table, argv + tail)
            assert [(option.name, option.values, option.at) for option in reading.options] == expected, argv
            assert (reading.at, reading.unknown) == (len(argv), unknown), argv


@pytest.mark.parametrize("table", SYNTAX)
def test_any_words_are_read_consistently(table):
    rng = random.Random(table)
    sign = SYNTAX[table].style.sign
    names = sorted(counts(table))
    pieces = [*rng.sample(names, min(len(names), 8)), *(name for name in names if len(name) == 1), "=", "2", "é", " "]
    for _ in range(200):
        argv = [
            sign * rng.choice([0, 1, 1, 1, 2]) + "".join(rng.choices(pieces, k=rng.choice([0, 1, 1, 2, 3])))
            for _ in range(rng.randrange(6))
        ]
        reading = read(table, argv)
        covered = sorted({at for option in reading.options for at in occupied(option, reading.options)})
        assert covered == list(range(len(covered))), argv
        assert argv[len(covered) : reading.at] in ([], [sign * 2]), argv
        assert reading.unknown in ("", *argv[reading.at : reading.at + 1]), argv
        for option in reading.options:
            assert read(table, option.words) == ((option._replace(at=0),), len(option.words), ""), argv


def test_the_short_list_of_rank_starters_agrees_with_the_registry():
    parents = (each.task_parent for each in schedulers.ALL if each.task_parent)
    known = (*launchers.PROCESS_NAMES, *launchers.DAEMON_NAMES, *parents)
    assert [name for name in node_plan.STARTERS if not name.startswith(known)] == []
