"""Generated run scripts and Python programs, each run bare and wrapped.

They read, extend, default, save and restore the variables that mpilaunch sets, and they copy, archive, move and clear
their directories. Status, output and the files that are left must be the same. A job is made from its seed alone.

The sandbox shares the machine's root directory. So the jobs run as alice, and none removes a path that could be empty.
"""

import os
import random
import re
import shlex
import shutil
import tarfile
from pathlib import Path
from typing import NamedTuple

from harness import MPIS, run, write
from sandbox import STACKS, USERS, WORK

_MPILAUNCH = f"{STACKS}/bin/mpilaunch"
_BYSTANDER = Path("/tmp/another-jobs-file")
PROFILES = ["", "", "", "-p gpu-node", "-p cpu-node", "-p ci", "--set tmpdir.mode=private"]
MODES = ["", "", "", "--exec", "--timeout 1h", "--verify never"]
# HWLOC_PLUGINS_BLACKLIST is not among them: it is what a job gets whose scripts cannot all be read.
VARIABLES = """TMPDIR RAY_TMPDIR TORCHINDUCTOR_CACHE_DIR PYTHONPATH HWLOC_COMPONENTS
    OMP_NUM_THREADS OMPI_MCA_btl OMPI_MCA_mtl UCX_POSIX_DIR MASTER_PORT""".split()
_DEEP = "d" * 70
TMPDIRS = [
    None,
    None,
    None,
    "t",
    "t/",
    "m" * 30,
    f"{_DEEP}/t",
    f"{_DEEP}/t/",
    f"{_DEEP}/link",
    "n" * 80,
    "n" * 80 + "/",
]

# In a step, @V stands for a variable, and @N for the step's number. No step prints the value of a TMPDIR that is set.
SHELL_STEPS = [
    'X=${@V:-own}; echo "@N $(basename "$(realpath -m -- "$X")")"',
    'echo "@N ${@V+set}"',
    'if [ -z "$@V" ]; then echo "@N unset"; else echo "@N set"; fi',
    'test -n "${@V}" && echo "@N set" || echo "@N unset"',
    'case "${@V:-}" in "") echo "@N empty" ;; *) echo "@N full" ;; esac',
    'OLD=${@V-}; export @V=/var/tmp; env | grep -c "^@V=/var/tmp"; export @V=$OLD; echo "@N ${@V:+restored}"',
    'W=${TMPDIR:-$PWD/work}; mkdir -p "$W"; echo @N >"$W/old"; rm -rf "${W:?}"/*; echo @N >"$W/new@N"',
    'W=$TMPDIR; [ -n "$W" ] || W=scratch; mkdir -p "$W"; echo @N >"$W/file@N"',
    ': "${TMPDIR:=$PWD/tmp}"; export TMPDIR; mkdir -p "$TMPDIR"; echo @N >"$TMPDIR/f@N"; cp -r "$TMPDIR" saved@N',
    'F=$(mktemp); echo @N >"$F"; mv "$F" made@N',
    "(export HWLOC_XMLFILE=$PWD/../big.xml; hwloc-calc --number-of core all)",
    "HWLOC_SYNTHETIC='numa:1 core:5 pu:1' hwloc-calc --number-of core all",
    '(export HWLOC_COMPONENTS=${HWLOC_COMPONENTS:+$HWLOC_COMPONENTS,}-opencl; echo "@N $HWLOC_COMPONENTS")',
    "(export OMP_NUM_THREADS=${OMP_NUM_THREADS:-7}; printenv OMP_NUM_THREADS)",
    "(export PYTHONPATH=$PYTHONPATH:src; python sub/uses.py here there)",
    "PYTHONPATH=${PYTHONPATH:-src} python sub/uses.py there",
    'echo "@N [$PYTHONPATH]"',
]
PYTHON_STEPS = [
    'print(@N, os.path.basename(os.path.realpath(os.environ.get("@V", "own"))))',
    'print(@N, "@V" in os.environ)',
    'print(@N, "set" if os.getenv("@V") else "unset")',
    'saved = os.environ.get("@V")\nos.environ["@V"] = "/var/tmp"\ndel os.environ["@V"]\n'
    'if saved is not None:\n    os.environ["@V"] = saved\nprint(@N, saved is None)',
    'work = os.environ.get("TMPDIR") or "work"\nos.makedirs(work, exist_ok=True)\n'
    'for name in glob.glob(work + "/f*"):\n    os.remove(name)\nopen(work + "/f@N", "w").write("@N")',
    'print(@N, os.environ.setdefault("OMP_NUM_THREADS", "5"))',
    'with tempfile.TemporaryDirectory() as inner:\n    open(inner + "/a", "w").write("@N")\n'
    '    shutil.copytree(inner, "tree@N")',
    'subprocess.run(["hwloc-calc", "--number-of", "core", "all"], env={**os.environ, "HWLOC_XMLFILE": "../big.xml"})',
]
# These need a TMPDIR that the user has chosen.
_FILL = 'mkdir -p "$TMPDIR"; echo @N >"$TMPDIR/out@N"; mkdir -p results@N; '
SHELL_STEPS_WITH_TMPDIR = [
    _FILL + step
    for step in (
        'cp -r "$TMPDIR" results@N/',
        "cp -a $TMPDIR results@N/copy",
        "cp -r ${TMPDIR}/. results@N",
        'tar -cf results@N/all.tar -C "$(dirname "$TMPDIR")" "$(basename "$TMPDIR")"',
        'tar -cf results@N/all.tar -C "$TMPDIR" .',
        'mv "$TMPDIR" results@N/; mkdir -p "$TMPDIR"',
        'mv "$TMPDIR"/out* results@N/',
        'find "$TMPDIR" -name "out*" | wc -l; du -a "$TMPDIR" | grep -c /out',
        'rm -rf "${TMPDIR:?}"/*',
        'rm -rf "${TMPDIR:?}"; mkdir -p "$TMPDIR"',
    )
]
PYTHON_STEPS_WITH_TMPDIR = [
    'top = os.environ["TMPDIR"]\nos.makedirs(top, exist_ok=True)\nopen(top + "/out@N", "w").write("@N")\n' + step
    for step in (
        'shutil.copytree(top, "results@N", symlinks=True)',
        'shutil.move(top, "results@N")\nos.makedirs(top)',
        'shutil.make_archive("results@N", "tar", top)',
        'with tarfile.open("results@N.tar", "w") as archive:\n    archive.add(top, "top")',
    )
]
_PYTHON_HEAD = (
    "import glob, os, shutil, subprocess, sys, tarfile, tempfile\nsys.stdout.reconfigure(line_buffering=True)\n"
)
# @F stands for the called file's name.
SHELL_CALLS = [
    "./@F",
    "bash @F",
    "sh ./@F",
    ". ./@F",
    '"$(dirname "$0")/@F"',
    'HERE=$(cd "$(dirname "$0")" && pwd); $HERE/@F',
    "(PATH=$PWD:$PATH; timeout 600 @F)",
    'step@N() { ./@F "$@"; }; step@N x',
    "for script in @F; do sh $script; done",
    "./$(echo @F | rev | rev)",
    "sh <@F",
    "printf 'all:\\n\\t@./@F\\n' >Makefile; make -s",
]
PYTHON_CALLS = [
    'subprocess.run(["sh", "@F"], check=True)',
    'os.system("./@F")',
    'subprocess.check_call([os.path.join(os.path.dirname(os.path.abspath(__file__)), "@F")])',
    'subprocess.run("./" + "@F".upper().lower(), shell=True)',
]
_FIXTURES = {
    "sub/uses.py": "import sys\nfor name in sys.argv[1:]:\n    print(__import__(name).__name__)\n",
    "here.py": "",
    "src/there.py": "",
    "first-rank": '#!/bin/sh\n[ "$OMPI_COMM_WORLD_RANK$PMI_RANK" -eq 0 ] || exit 0\nexec "$@"\n',
}


class ScriptedJob(NamedTuple):
    stack: str
    files: dict
    tmpdir: str  # relative to the job's directory; None if it is not set
    bare: list
    wrapped: list

    def __str__(self):
        texts = "".join(f"--- {name}\n{text}" for name, text in self.files.items())
        return f"[{self.stack}] TMPDIR={self.tmpdir} {shlex.join(self.wrapped)}\n{texts}"


class Result(NamedTuple):
    status: int
    output: str
    files: dict
    err: str


class _Author:
    def __init__(self, dice, has_tmpdir):
        self.dice, self.has_tmpdir, self.files, self.steps = dice, has_tmpdir, {}, 0

    def script(self, depth, *, is_python):
        """Write a script and those that it calls. Return its name."""
        dice = self.dice
        name = f"s{len(self.files)}" + (".py" if is_python else dice.choice((".sh", ".sh", "")))
        self.files[name] = ""
        steps = [self._step(depth, is_python=is_python) for _ in range(dice.randint(1, 3))]
        head = _PYTHON_HEAD if is_python else f"#!/bin/{dice.choice(('bash', 'sh'))}\n"
        self.files[name] = head + "".join(step + "\n" for step in steps)
        return name

    def _step(self, depth, *, is_python):
        dice = self.dice
        if depth < 2 and dice.random() < 0.35:
            if not is_python and dice.random() < 0.3:
                return f"python {self.script(depth + 1, is_python=True)}"
            called = self.script(depth + 1, is_python=False)
            step = dice.choice(PYTHON_CALLS if is_python else SHELL_CALLS).replace("@F", called)
        elif self.has_tmpdir and dice.random() < 0.5:
            step = dice.choice(PYTHON_STEPS_WITH_TMPDIR if is_python else SHELL_STEPS_WITH_TMPDIR)
        else:
            step = dice.choice(PYTHON_STEPS if is_python else SHELL_STEPS)
        self.steps += 1
        return step.replace("@V", dice.choice(VARIABLES)).replace("@N", str(self.steps))


def generate(seed):
    dice = random.Random(seed)
    stack, tmpdir = dice.choices(MPIS, (1, 1, 3))[0], dice.choice(TMPDIRS)
    author = _Author(dice, has_tmpdir=bool(tmpdir))
    is_python = dice.random() < 0.3
    main = author.script(0, is_python=is_python)
    program = ["python", main] if is_python else dice.choice(([f"./{main}"], ["bash", main], ["sh", "-c", f"./{main}"]))
    launcher = dice.choices(([], ["mpirun", "-n", "1"], ["mpirun", "-n", "2"]), (6, 2, 1))[0]
    if "2" in launcher:
        program = ["./first-rank", *program]
    if launcher and tmpdir and stack != "mpich":  # bare, the job would copy and clear its launcher's own files
        option = ["--mca", "orte_tmpdir_base"] if stack == "ompi4" else ["--prtemca", "prte_tmpdir_base"]
        launcher += [*option, f"/var/tmp/session-{seed}"]
    wrapper = [_MPILAUNCH, *dice.choice(PROFILES).split(), *dice.choice(MODES).split(), "--"]
    outside, inside = dice.choices(((wrapper, []), ([], wrapper), (wrapper, [_MPILAUNCH, "--"])), (7, 2, 1))[0]
    return ScriptedJob(stack, author.files, tmpdir, [*launcher, *program], [*outside, *launcher, *inside, *program])


def furnish(freezer=None):
    """Call this once in a sandbox, before any comparison."""
    run("lstopo-no-graphics -i 'package:2 core:8 pu:1' big.xml").succeeds()


def _contents(path):
    if path.is_symlink():
        return f"link to {os.readlink(path)}"
    if path.suffix == ".tar":
        with tarfile.open(path) as archive:
            return sorted((member.name, member.type, member.size) for member in archive)
    return "directory" if path.is_dir() else path.read_bytes()


def _run(job, argv, directory):
    for name, text in {**_FIXTURES, **job.files}.items():
        write(directory / name, text)
    variables = {"PYTHONDONTWRITEBYTECODE": "1"}
    if job.tmpdir:
        is_link = job.tmpdir.endswith("link")
        write(directory / job.tmpdir.replace("link", "linked") / "input", "staged")
        if is_link:
            (directory / job.tmpdir).symlink_to("linked")
        variables["TMPDIR"] = f"{directory}/{job.tmpdir}"
    _BYSTANDER.touch()
    for path in (_BYSTANDER, directory, *directory.rglob("*")):
        os.chown(path, USERS["alice"], USERS["alice"], follow_symlinks=False)
    ran = run(argv, job.stack, "alice", variables, cwd=directory)
    left = {str(path.relative_to(directory)): _contents(path) for path in directory.rglob("*")}
    shutil.rmtree(directory)
    return Result(ran.status, ran.out, {**left, str(_BYSTANDER): _BYSTANDER.exists()}, ran.err)


def _compare_once(job, directory):
    bare, wrapped = _run(job, job.bare, directory), _run(job, job.wrapped, directory)
    rules = set(re.findall(r"mpilaunch: (?:warning|error): .*\[(.+)\]", wrapped.err))
    if bare[:3] == wrapped[:3] and "own-trouble" not in rules:
        return "same", ""
    # No short path has the name of a directory whose own name is too long, and mpilaunch has said so.
    if "tmpdir-too-long" in rules and job.tmpdir.startswith("n" * 80):
        return "warned", ""
    names = sorted(name for name in {*bare.files, *wrapped.files} if bare.files.get(name) != wrapped.files.get(name))
    return "differs", f"{job}  bare:    {bare[:2]}\n  wrapped: {wrapped[:2]}\n  files: {names}\n{wrapped.err[-1000:]}"


def compare(seed):
    """Return a verdict, and a report if the two runs differed. One that does not differ again is only unsteady."""
    job, directory = generate(seed), WORK / f"job-{seed}"
    verdict, report = _compare_once(job, directory)
    if verdict == "differs" and _compare_once(job, directory)[0] != "differs":
        verdict = "unsteady"
    return verdict, report and f"{verdict}, seed {seed}: {report}"
