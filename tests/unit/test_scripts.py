"""Following a command into its scripts. Nothing is run."""

import os
import re

import pytest

from mpilaunch.facts import command, gather
from mpilaunch.model.enums import Hint, Position
from mpilaunch.profile import lookup
from mpilaunch.state.cache import Cache

PROFILE = lookup.from_defaults("default", {})
FILES = {
    "lib/inner.sh": "#!/bin/sh\nexport HWLOC_XMLFILE=x\n",
    "lib/tool": "#!/bin/sh\n. ${0%/*}/inner.sh\n",
    "lib/cycle.sh": ". lib/cycle.sh; sh lib/cycle.sh; . lib/inner.sh\n",
    "lib/relative.sh": '. "$(dirname "${BASH_SOURCE[0]}")/inner.sh"\n',
    "lib/forward.sh": '#!/bin/sh\nshift\nexec "$@"\n',
    "lib/Makefile": "SCRIPT := ./inner.sh\nall: other\n\t@$(SCRIPT) $@\n",
    "lib/module.py": "import os\nos.environ['HWLOC_XMLFILE'] = 'x'\n",
    "lib/path.py": "from pathlib import Path\nfrom subprocess import run\nrun([Path(__file__).parent / 'tool'])\n",
    "lib/system.py": "import os, sys\nos.system(f'sh lib/inner.sh {sys.argv[1]}')\n",
    "lib/default.sh": "#!/bin/sh\nexport TMPDIR=${TMPDIR:-work}\n",
    "lib/needs.sh": "#!/bin/sh\nrm -rf $TMPDIR/*\n",
}


@pytest.fixture
def found(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lib").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def of(text, name="run.sh"):
        (tmp_path / name).write_text(text)
        environ = {"PATH": os.defpath, "HOME": str(tmp_path)}
        parsed = command.parse(["python" if name.endswith(".py") else "bash", name], PROFILE, environ)
        return gather.hints_of(parsed, Position.SINGLETON, PROFILE, environ, Cache(""))

    return of


@pytest.mark.parametrize(
    "text",
    [
        "source lib/relative.sh",
        "bash -eo pipefail ~/lib/inner.sh >log 2>&1 &",
        "cd lib && ./tool",
        'HERE="$(cd -- "$(dirname -- "$(readlink -f "$0")")" >/dev/null && pwd)"\n"$HERE"/lib/tool',
        "PATH=$PWD/lib:$PATH\nnice -n 1 env A=b tool",
        "for step in lib/in*.sh; do . $step; done",
        "case $1 in\n  a|b) true ;;\n  *) lib/tool ;;\nesac",
        "stage() {\n  lib/tool\n}\nif [[ -d lib && ! -f x ]]; then stage; fi",
        "n=$((1 + 2)); (( n > 1 )) && result=`lib/tool`",
        "bash <<EOF\nlib/tool\nEOF\ncat <<'EOF'\nit's no command\nEOF",
        "sh -c 'lib/tool \"$1\"' sh x",
        'command=(lib/tool -v)\n"${command[@]}"',
        "mpirun -n $N --bind-to none lib/tool",
        "echo a | xargs -n 1 lib/tool",
        "trap 'lib/tool' EXIT",
        "lib/forward.sh skipped bash lib/inner.sh",
        ". lib/cycle.sh",
        "sh <lib/inner.sh",
        "make -C lib",
        "python lib/path.py",
        "python3 -u lib/system.py",
        "PYTHONPATH=lib python -m module",
        "torchrun --nproc-per-node 2 lib/module.py",
    ],
)
def test_calls_that_are_followed(found, text):
    assert found(text).hints & {Hint.SETS_TOPOLOGY, Hint.UNFOLLOWED} == {Hint.SETS_TOPOLOGY}


@pytest.mark.parametrize(
    "text",
    [
        "$UNSET/x.sh",
        "./not-written-yet",
        "module load gcc",
        'eval "$(conda shell.bash hook)"',
        "export $(cat settings | xargs)",
        "cat x | sh",
        'run() { "$@"; }',
        "echo 'never closed",
        "python -c 'import subprocess, sys; subprocess.run(sys.argv[1:])'",
        "true\n" * 5000,
    ],
    ids=lambda text: text[:30],
)
def test_calls_that_cannot_be_followed(found, text):
    assert Hint.UNFOLLOWED in found(text).hints


@pytest.mark.parametrize(
    ("text", "has_default", "needs"),
    [
        ("echo $TMPDIR # ${TMPDIR:-x}", False, False),
        ("rm -rf $TMPDIR/*", False, True),
        ("cd $TMPDIR", False, True),
        ("cat >new.sh <<'EOF'\nrm -rf $TMPDIR/*\nEOF\nsh new.sh", False, True),
        ("bash $ROOT/lib/needs.sh", False, True),
        ("lib/n$REST.sh", False, True),
        ("W=$TMPDIR; cp a $W/", False, True),
        ("[ -f $TMPDIR/x ]", False, True),
        ("W=${1:-$TMPDIR}; rm -rf $W/*", False, True),
        ("clear() { rm -rf $1/*; }; clear $TMPDIR", False, False),
        ("TMPDIR=$(mktemp -d); rm -rf $TMPDIR/*", True, False),
        ("echo ${TMPDIR-x}", True, False),
        ("[[ -v TMPDIR ]] && cp a $TMPDIR/", True, False),
        ('if test -d "$TMPDIR"; then\n lib/needs.sh\nfi', True, False),
        ('[ -n "$TMPDIR" ] || exit 1\nlib/needs.sh', True, False),
        ('if [ "$TMPDIR" = "" ]; then TMPDIR=x; fi; rm -rf $TMPDIR/*', True, False),
        ("W=$TMPDIR; W=${W:-x}; rm -rf $W/*", True, False),
        (". lib/default.sh; rm -rf $TMPDIR/*", True, False),
        ("lib/default.sh; rm -rf $TMPDIR/*", True, True),
        ('[ -d "$TMPDIR" ] || mkdir "$TMPDIR"\nrm -rf $TMPDIR/*', True, True),
    ],
)
def test_how_a_shell_script_treats_tmpdir(found, text, has_default, needs):
    assert ("TMPDIR" in found(text).own_defaults, Hint.NEEDS_TMPDIR in found(text).hints) == (has_default, needs)


@pytest.mark.parametrize(
    ("text", "has_default"),
    [
        ("x = os.environ.get('TMPDIR', 'work')", True),
        ("from os import getenv\nx = getenv('TMPDIR')", True),
        ("env = os.environ.copy()\nif 'TMPDIR' not in env: pass", True),
        ("os.environ.setdefault('TMPDIR', 'work')", True),
        ("try:\n  x = os.environ['TMPDIR']\nexcept KeyError:\n  x = 'work'", True),
        ("for name in ('SCRATCH', 'TMPDIR'):\n  if name in os.environ: pass", True),
        ("os.system('cd ${TMPDIR:-work}')", True),
        ("print(os.environ.get('TMPDIR'))", False),
        ("x = os.environ['TMPDIR']  # os.environ.get('TMPDIR', 'work')", False),
    ],
)
def test_how_a_python_program_treats_tmpdir(found, text, has_default):
    assert ("TMPDIR" in found(f"import os\n{text}\n", "main.py").own_defaults) == has_default


HARMLESS_IN_A_SHELL = r"""
echo $TMPDIR; printf '%s' "${TMPDIR}" >&2; printenv TMPDIR
ls -l $TMPDIR 2>/dev/null; df -h $TMPDIR | tail -1; mkdir -p $TMPDIR
if [ -w $TMPDIR ] && [[ $TMPDIR = /tmp ]]; then true; fi
W=$(mktemp -d -p "$TMPDIR"); rm -rf $W
tool --scratch=$TMPDIR/run "$TMPDIR"/out* ${TMPDIR%/}/.cache $TMPDIR/$$
W=$TMPDIR/run; rm -rf $W/*
tool $TMPDIR_OF_MINE
"""
HANDED_ON_IN_A_SHELL = r"""
tool --scratch $TMPDIR
tool --scratch="${TMPDIR}/"
W=$TMPDIR; tool $W
W=$(realpath $TMPDIR)
export SCRATCH=$TMPDIR
SCRATCH=$TMPDIR ls
cd $TMPDIR
rm -rf $TMPDIR/*.dat
rm -rf $TMPDIR/$NAME
tool $TMPDIR/.
tool $TMPDIR/run $TMPDIR
tool $(printenv TMPDIR)
echo $TMPDIR | xargs tool
echo "scratch = $TMPDIR" >settings
echo $(tool $TMPDIR)
where() { echo $TMPDIR; }; tool $(where)
tool <<EOF\nscratch $TMPDIR\nEOF
perl -e 'tool($ENV{TMPDIR})'
"""
HARMLESS_IN_PYTHON = """
print("in", T, f"in {T}, with {x}", "in " + T)
tool(os.path.join(T, "run"), T + "/run", f"--scratch={T}/run", Path(T) / "run", Path(T, ".cache"))
tool(tempfile.mkdtemp(dir=T))
assert os.path.isdir(T) and T == "/tmp"
"""
HANDED_ON_IN_PYTHON = """
tool(T)
tool(scratch=Path(T))
work = T
tool(f"--scratch={T}")
tool(T + "/")
tool(os.path.join(T, name))
tool(Path(T).glob("*"))
subprocess.run(["tool", T])
tool(os.path.expandvars("$TMPDIR"))
"""


def rows(harmless, handed_on):
    return [(line, text is handed_on) for text in (harmless, handed_on) for line in text.strip().splitlines()]


@pytest.mark.parametrize(("line", "may_empty"), rows(HARMLESS_IN_A_SHELL, HANDED_ON_IN_A_SHELL))
def test_which_commands_may_empty_tmpdir(found, line, may_empty):
    assert (Hint.MAY_EMPTY_TMPDIR in found(line.replace(r"\n", "\n")).hints) == may_empty


@pytest.mark.parametrize(("line", "may_empty"), rows(HARMLESS_IN_PYTHON, HANDED_ON_IN_PYTHON))
def test_which_python_statements_may_empty_tmpdir(found, line, may_empty):
    text = "import os, subprocess\n" + re.sub(r"\bT\b", "os.environ['TMPDIR']", line)
    assert (Hint.MAY_EMPTY_TMPDIR in found(text, "main.py").hints) == may_empty


def test_a_called_script_gives_no_hint_that_makes_mpilaunch_do_more(found):
    found("echo nccl sbatch", "called.sh")
    assert found("sh called.sh").hints & {Hint.GPU_PER_RANK, Hint.SUBMITS_JOBS} == {Hint.SUBMITS_JOBS}
