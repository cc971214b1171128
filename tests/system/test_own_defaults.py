"""A script with its own default keeps it, a chosen directory stays that directory, and called scripts are read."""

import os
import shutil
from pathlib import Path

import pytest

from cluster import NODES, Cluster
from harness import MPIS, TWO, becomes_clean, files, job_environment, leftovers, run, shell, until, worlds, write
from sandbox import STACKS, WORK, mount, tmpfs

DEEP = WORK / ("d" * 90)
OWN_WORK = 'W=${TMPDIR:-$PWD/work}; mkdir -p "$W"; rm -rf "$W"/*; echo "$W"'
EMPTY_IT = 'mkdir -p "$W"; rm -rf "${W:?}"/*; echo "$W"'
PRIVATE = "--set tmpdir.mode=private"


def contents(top):
    return {
        str(path.relative_to(top)): path.is_symlink() or path.is_dir() or path.read_text() for path in top.rglob("*")
    }


@pytest.mark.sample(6)
@pytest.mark.parametrize("name", ["job", "job/", "n" * 80, "n" * 80 + "/"], ids=["short", "short/", "long", "long/"])
@pytest.mark.parametrize(
    "save",
    [
        "cp -r $TMPDIR results/",
        "cp -a $TMPDIR results/kept",
        "mv $TMPDIR results/",
        "tar -C $(dirname $TMPDIR) -cf - $(basename $TMPDIR) | tar -C results -xf -",
        "find $TMPDIR -type f -exec cp {} results \\; ; rm -rf $TMPDIR",
        "python -c 'import shutil, tempfile; shutil.move(tempfile.gettempdir(), \"results\")'",
    ],
)
def test_a_long_tmpdir_is_saved_as_it_is_bare(name, save):
    outcomes = []
    for wrapper in ([], ["mpilaunch"]):
        for directory in (DEEP / name, WORK / "results"):
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
        run(
            [*wrapper, "sh", "-ec", f"echo 42 >$TMPDIR/out; {save}"], env={"TMPDIR": f"{DEEP}/{name}"}
        ).quietly_succeeds()
        outcomes.append((contents(WORK / "results"), contents(DEEP)))
    assert outcomes[0] == outcomes[1] and "42\n" in outcomes[0][0].values()
    assert leftovers() == []


@pytest.mark.parametrize("name", ["job", "n" * 80], ids=["short", "long"])
def test_sockets_work_in_a_tmpdir_that_is_copied(name):
    (DEEP / name).mkdir(parents=True)
    script = "python $JOBS/manager.py; echo 42 >$TMPDIR/out; cp -r $TMPDIR results"
    assert "AF_UNIX path too long" in run(["sh", "-ec", script], env={"TMPDIR": f"{DEEP}/{name}"}).err
    job = run(["mpilaunch", "sh", "-ec", script], env={"TMPDIR": f"{DEEP}/{name}"}).succeeds()
    assert ("[tmpdir-too-long]" in job.err) == (name != "job")
    shutil.rmtree(DEEP)
    assert (job.out, Path("results/out").read_text(), leftovers()) == ("manager 1\n", "42\n", [])


CALLS = {
    "direct": OWN_WORK,
    "source": ". ./lib/inner.sh",
    "beside": '"$(dirname "$0")/lib/inner.sh"',
    "variable": 'DIR=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd); bash $DIR/lib/inner.sh',
    "path": "export PATH=$PWD/lib:$PATH; timeout 60 tool",
    "make": "make -s -C lib",
    "subprocess": "python lib/calls.py",
    "module": "python lib/imports.py",
    "computed": "./lib/$(echo hs.renni | rev)",
    "written": "rev <lib/reversed >new.sh; sh new.sh",
    "tested": 'if [ -n "$TMPDIR" ]; then W=$TMPDIR/w; else W=work; fi; echo $W',
    "copied": 'W=$TMPDIR; [ -z "$W" ] && W=work; mkdir -p $W; rm -rf $W/*; echo $W',
    "assigned": ": ${TMPDIR:=$PWD/work}; mkdir -p $TMPDIR; rm -rf $TMPDIR/*; echo $TMPDIR",
    "second": f"W=${{1:-$TMPDIR}}; W=${{W:-$PWD/work}}; {EMPTY_IT}",
    "missing": f'W=${{SCRATCH:-$TMPDIR}}; [ -d "$W" ] || W=$PWD/work; {EMPTY_IT}',
    "function": f'pick() {{ echo "${{1:-$PWD/work}}"; }}; W=$(pick "$TMPDIR"); {EMPTY_IT}',
    "indirect": f'W=work; for v in SCRATCH TMPDIR; do [ -z "${{!v}}" ] || W=${{!v}}; done; {EMPTY_IT}',
    "listed": f"if env | grep -q ^TMPDIR=; then W=$TMPDIR; else W=work; fi; {EMPTY_IT}",
    "compared": f'if [ "x$TMPDIR" = x ]; then W=work; else W=$TMPDIR; fi; {EMPTY_IT}',
    "unexported": 'set -e; TMPDIR=$(mktemp -d); rm -rf "$TMPDIR"; rm "$(mktemp)"; echo ok',
    "keywords": """python -c 'import os; print(os.getenv(default="work", key="TMPDIR"))'""",
    "csh": "csh -f lib/inner.csh",
}


@pytest.mark.parametrize("options", ["", PRIVATE], ids=["auto", "private"])
def test_a_script_with_its_own_default_keeps_it(options):
    for name in ("inner.sh", "tool"):
        write(f"lib/{name}", f"#!/bin/sh\n{OWN_WORK}\n")
    write("lib/reversed", OWN_WORK[::-1] + "\n")
    write("lib/inner.csh", "if (! $?TMPDIR) setenv TMPDIR work\necho $TMPDIR/x\n")
    write("lib/Makefile", "TMPDIR ?= work\nall:\n\t@echo $(TMPDIR)/x\n")
    write("lib/calls.py", "import os, subprocess\nsubprocess.run([os.path.join(os.path.dirname(__file__), 'tool')])")
    write("lib/imports.py", "import settings\nprint(settings.WORK)")
    write("lib/settings.py", "import os\nWORK = os.getenv('TMPDIR') or 'work'")
    precious = write("/tmp/precious", "another job's")
    for name, line in CALLS.items():
        write("run.sh", f"#!/bin/bash\n{line}\n")
        bare = run("./run.sh").quietly_succeeds()
        assert run(f"mpilaunch {options} ./run.sh").quietly_succeeds().out == bare.out, name
        assert precious.exists(), name


def test_a_script_that_counts_on_tmpdir_gets_one_that_it_may_empty():
    precious = write("/tmp/precious", "another job's")
    assert run("mpilaunch printenv TMPDIR").out == "/tmp\n"
    assert run("mpilaunch sh -c '$UNKNOWN true; echo $TMPDIR/x'").quietly_succeeds().out == "/tmp/x\n"
    # `:?` keeps a regression from emptying the root directory, which the sandbox shares with the machine.
    run("mpilaunch sh -c 'touch $TMPDIR/a; rm -rf ${TMPDIR:?}/*'").quietly_succeeds()
    assert files() == [str(precious)]
    write("helper.sh", f"#!/bin/sh\n{OWN_WORK} >/dev/null\n")
    job = run("mpilaunch sh -c './helper.sh; echo 42 >${TMPDIR:?}/result; echo $TMPDIR'").succeeds()
    run("mpilaunch clean --older-than 0").succeeds()
    assert "[tmpdir-disputed]" in job.err
    assert precious.exists() and Path(job.out.strip(), "result").read_text() == "42\n"


@pytest.mark.parametrize(
    "removal",
    [
        "/bin/rm -rf $TMPDIR",
        "\\rm -rf $TMPDIR",
        "nice rm -rf $TMPDIR",
        'RM="rm -rf"; $RM $TMPDIR',
        "W=${1:-$TMPDIR}; rm -rf $W",
        "clear() { rm -rf $1; }; clear $TMPDIR",
    ],
)
def test_removing_an_unset_tmpdir_never_reaches_tmp(removal):
    precious = write("/tmp/precious", "another job's")
    write("run.sh", f"#!/bin/bash\n{removal}\n")
    for wrapper in ("", "mpilaunch"):
        run(f"{wrapper} ./run.sh").succeeds()
        assert precious.exists()


# Nothing in it shows what it does with its argument. Without one, it clears nothing.
CLEARER = """#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int main(int argc, char **argv) {
    char *path = strstr(argv[argc - 1], "/tmp"), line[999];
    return path && snprintf(line, sizeof line, "find %s -mindepth 1 -delete", path) && system(line);
}
"""


def build_clearer():
    run(f"cc -o tool {write('tool.c', CLEARER)}").succeeds()


def test_a_program_that_is_handed_tmpdir_does_not_empty_tmp():
    build_clearer()
    precious = write("/tmp/precious", "another job's")
    write("main.py", "import os, subprocess\nsubprocess.run(['./tool', os.environ['TMPDIR']], check=True)")
    for line in ("./tool --scratch $TMPDIR", "./tool --scratch=$TMPDIR", "W=$TMPDIR; ./tool $W", "python main.py"):
        write("run.sh", f"#!/bin/sh\n{line}\n")
        assert (run("./run.sh").status, precious.exists()) == (line == "python main.py", True)
        run("mpilaunch ./run.sh").quietly_succeeds()
        assert files() == [str(precious)], line
    assert run("mpilaunch sh -c 'echo $TMPDIR'").out == "/tmp\n"
    cache = run("mpilaunch sh -c './tool $TMPDIR; echo $TORCHINDUCTOR_CACHE_DIR'").out
    assert cache == "/tmp/torchinductor_root\n"
    run("./run.sh", env={"TMPDIR": "/tmp"}).succeeds()
    assert not precious.exists(), "the tool does clear what it is given"


def test_a_container_gets_no_tmpdir_that_it_may_lack():
    write("bin/apptainer", '#!/bin/sh\nshift 2\nexec "$@"\n')
    line = "bin/apptainer exec image sh -c 'basename x$TMPDIR'"
    for wrapper in ("", "mpilaunch"):
        assert run(f"{wrapper} {line}").quietly_succeeds().out == "x\n"


@pytest.mark.sample(1)
@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS[:2])
def test_a_tmpdir_that_does_not_reach_a_node_does_not_become_tmp_there(freezer, stack):
    cluster = Cluster(freezer).start_sshd()
    build_clearer()
    cluster.on("n2", "install -o alice /dev/null /tmp/precious").succeeds()
    rank = write(WORK / "rank.sh", f"#!/bin/sh\n{WORK}/tool $TMPDIR\n")
    for wrapper in ("", "mpilaunch"):
        run(f"{wrapper} mpirun -H n2 -n 1 {rank}", stack, "alice", {"TMPDIR": "/var/tmp"}).succeeds()
        cluster.on("n2", "test -e /tmp/precious").succeeds()


def test_a_link_into_a_long_tmpdir_outlasts_the_job():
    (DEEP / "job").mkdir(parents=True)
    for wrapper in ([], ["mpilaunch"]):
        script = "echo 42 >$TMPDIR/out; ln -sfn $TMPDIR/out latest"
        run([*wrapper, "sh", "-ec", script], env={"TMPDIR": f"{DEEP}/job"}).quietly_succeeds()
        assert Path("latest").read_text() == "42\n"


def test_other_variables_keep_their_defaults_too():
    medium = WORK / ("m" * 50)
    names = ("RAY_TMPDIR", "HWLOC_COMPONENTS", "OMPI_MCA_orte_tmpdir_base", "OMP_NUM_THREADS")
    line = ["sh", "-c", "echo " + " ".join(f"${{{name}:-own}}" for name in names)]
    for wrapper in ([], ["mpilaunch", "-p", "gpu-node"]):
        assert run([*wrapper, *line], env={"TMPDIR": str(medium)}).quietly_succeeds().out == "own own own own\n"
    assert "TMPDIR" not in job_environment("--set env.leave=TMPDIR")


@pytest.mark.slow
def test_a_script_that_exports_its_own_port_keeps_it():
    write("own.sh", "#!/bin/sh\nexport MASTER_PORT=${MASTER_PORT:-29511}\necho $MASTER_PORT\n")
    for wrapper in ("", "mpilaunch --set frameworks.env=torch"):
        assert run(f"{wrapper} mpirun -n 2 ./own.sh", "mpich").succeeds().out == "29511\n" * 2


@pytest.mark.sample(2)
@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
def test_ranks_on_other_nodes_keep_their_default(freezer, stack):
    Cluster(freezer).start_sshd()
    rank = write(WORK / "rank.sh", "#!/bin/sh\necho ${TMPDIR:-own} ${HWLOC_COMPONENTS:-own}\n")
    line = f"mpirun {'-hosts' if stack == 'mpich' else '-H'} n1,n2 -n 2 {rank}"
    for wrapper in ("", "mpilaunch", f"mpilaunch {PRIVATE}"):
        assert run(f"{wrapper} {line}", stack, "alice").succeeds().out == "own own\n" * 2


@pytest.mark.sample(2)
@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
def test_ranks_on_other_nodes_do_not_empty_tmp(freezer, stack):
    cluster = Cluster(freezer).start_sshd()
    cluster.on("n2", "install -o alice /dev/null /tmp/precious").succeeds()
    rank = write(WORK / "rank.sh", "#!/bin/sh\nrm -rf $TMPDIR\n")
    line = f"mpirun {'-hosts' if stack == 'mpich' else '-H'} n1,n2 -n 2 {rank}"
    for wrapper in ("", "mpilaunch"):
        run(f"{wrapper} {line}", stack, "alice").succeeds()
        cluster.on("n2", "test -e /tmp/precious").succeeds()


def handing_on(last_line=""):
    """A rank that gets a directory of its own, and fails if that is missing."""
    return write(WORK / "rank.sh", f"#!/bin/sh -e\ncd $TMPDIR\n{last_line}\n")


@pytest.mark.sample(2)
@pytest.mark.slow
@pytest.mark.parametrize("launcher", [*MPIS, "srun"])
def test_the_tmpdir_of_a_job_on_several_nodes_stays_only_with_files(freezer, launcher):
    cluster = Cluster(freezer).start_slurm() if launcher == "srun" else Cluster(freezer).start_sshd()
    starts = {"srun": "srun -N 2", "mpich": "mpirun -hosts n1:2,n2:2"}
    start = starts.get(launcher, "mpirun --bind-to none -H n1:2,n2:2")
    stack = "mpich" if launcher == "srun" else launcher
    # The odd ranks need the directory after the even ones have ended.
    late = "sleep $(( (OMPI_COMM_WORLD_RANK + PMI_RANK + SLURM_PROCID) % 2 )); ls -d $TMPDIR"
    line = f"{start} -n 4 {handing_on(late)}"
    for wrapper in ("", "mpilaunch"):
        cluster.on("n1", f"{wrapper} {line}", "alice", stack).quietly_succeeds()
        cluster.becomes_clean()
    handing_on('[ "$(uname -n)" = n1 ] || echo 42 >result')
    cluster.on("n1", f"mpilaunch {line}", "alice", stack).quietly_succeeds()
    until(lambda: len(cluster.leftovers()) == 2, cluster.leftovers)
    cluster.on("n2", "mpilaunch clean --older-than 0; grep 42 /tmp/tmp.*/result", "alice").succeeds()


@pytest.mark.slow
@pytest.mark.parametrize("cleaner", ["clean", "epilog"])
def test_a_later_step_finds_the_tmpdir_of_an_earlier_one(freezer, cleaner):
    cluster = Cluster(freezer).start_sshd()
    run("mpilaunch slurm install --dir /mnt/hooks --log /mnt/log").succeeds()
    cluster.start_slurm(*["Epilog=/mnt/hooks/epilog"] * (cleaner == "epilog"))
    steps = f"mpilaunch srun {handing_on()}\nssh n2 {STACKS}/bin/mpilaunch clean -q\nssh n2 test -d $TMPDIR/"
    write("steps.sh", f"#!/bin/sh -e\n{steps}\n")
    for wrapper in ("", "mpilaunch"):
        cluster.on("n1", f"{wrapper} salloc -Q -N 2 ./steps.sh", "alice").succeeds()
    if cleaner == "clean":
        assert any("/tmp/tmp." in path for path in cluster.files("n2"))
        for node in NODES:
            cluster.on(node, "mpilaunch clean --older-than 0", "alice").succeeds()
    cluster.becomes_clean()


@pytest.mark.sample(3)
@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS)
@pytest.mark.parametrize("fault", ["full", "read-only"])
def test_a_tmpdir_that_holds_input_is_not_swapped(stack, fault):
    tmpfs("/mnt/stage", "size=1m")
    write("/mnt/stage/input", "x" * (2**20 if fault == "full" else 1))
    if fault == "read-only":
        mount("-o", "remount,ro", "/mnt/stage")
    staged = {"TMPDIR": "/mnt/stage"}
    run("sh -c 'test -s $TMPDIR/input'", env=staged).succeeds()
    rank = "test -s $TMPDIR/input && exec python $JOBS/hello.py"
    job = run(["mpilaunch", "mpirun", "-n", "2", "sh", "-c", rank], stack, env=staged).succeeds()
    assert worlds(job) == TWO and "[tmpdir-unusable]" in job.err
    assert (leftovers(), os.listdir("/mnt/stage")) == ([], ["input"])


@pytest.mark.parametrize("call", ["./inner.sh", "./$(echo hs.renni | rev)"], ids=["followed", "computed"])
def test_a_topology_in_a_called_script_applies(call):
    run("lstopo-no-graphics -i 'package:2 core:8 pu:1' big.xml").succeeds()
    write("inner.sh", "#!/bin/sh\nexport HWLOC_XMLFILE=big.xml\nhwloc-calc --number-of core all\n")
    write("outer.sh", f"#!/bin/sh\n{call}\n")
    for wrapper in ("", "mpilaunch"):
        assert run(f"{wrapper} ./outer.sh").quietly_succeeds().out == "16\n"
    assert run("mpilaunch printenv HWLOC_COMPONENTS").out == "-gl\n"


@pytest.mark.slow
@pytest.mark.parametrize("stack", MPIS[:2])
@pytest.mark.parametrize("call", ["./inner.sh", "./$(echo hs.renni | rev)"], ids=["followed", "computed"])
def test_a_rival_parameter_in_a_called_script_works(stack, call):
    rivals = ("orte_local_tmpdir_base", "orte_tmpdir_base")
    write("inner.sh", "#!/bin/sh -e\n" + "".join(f"mpirun --mca {name} /var/tmp -n 1 echo ran\n" for name in rivals))
    write("outer.sh", f"#!/bin/sh\n{call}\n")
    assert shell("./outer.sh", stack).succeeds().out == "ran\n" * 2
    assert shell("mpilaunch ./outer.sh", stack).quietly_succeeds().out == "ran\n" * 2
    becomes_clean()
