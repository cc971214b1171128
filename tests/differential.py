"""Generated launches, each run bare and wrapped on the test cluster. A job that works bare must do the same wrapped.

A launch is made from its seed alone, so one that differs can be run again by itself.
"""

import random
import re
import shlex
import shutil
import subprocess
import threading
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import NamedTuple, Optional

import psutil

import harness
from batch import PLUGINS, SLURMD
from cluster import Cluster
from harness import MPIS, Job, write
from matrix import compile_hello
from sandbox import OTHER_SLURM, STACKS, WORK


def lines(text):
    return [line.strip() for line in text.replace("|", "\n").splitlines() if line.strip()]


_OPEN_MPI = lines("""
    --oversubscribe | --bind-to none | --map-by slot | --map-by node | --rank-by slot | --tag-output | -v | -x GIVEN=x
    -x HOME | --mca btl self,tcp | --mca btl ^tcp | --mca pml ob1 | --mca mtl ^ofi | --mca btl_tcp_if_exclude lo
    --mca invented_parameter 1 | --tune ../tcp.tune | --tune ../words.tune | --wdir /mnt | --stdin none | --timeout 900
    --report-bindings | --use-hwthread-cpus | --path /usr/bin | --allow-run-as-root | --merge-stderr-to-stdout
    -H localhost:2 | -H head:2 | -H n1,n2 | --hostfile ../hosts | --machinefile ../here | --report-pid pid""")
OPTIONS = {
    "ompi4": _OPEN_MPI
    + lines("""-q | -d | -oversubscribe | -qv | --mca btl self,vader | --gmca btl self,tcp | -am ../tcp.conf
        --mca orte_tmpdir_base /var/tmp | --mca rmaps_rank_file_path ../ranks | --rankfile ../ranks | --prefix /usr
        --mca orte_launch_agent /usr/bin/orted | --mca mca_base_env_list GIVEN=list | --mca orte_local_tmpdir_base /tmp
        --mca btl_vader_single_copy_mechanism none | --noprefix"""),
    "ompi5": _OPEN_MPI
    + lines("""--oversub | --map-by :OVERSUBSCRIBE | --bind-to=none | --mca btl self,sm | --output tag | --noprefix
        --prtemca prte_tmpdir_base /var/tmp | --pmixmca gds hash | --tmpdir /var/tmp | --map-by rankfile:file=../ranks
        --prtemca plm ssh | --rank-by fill
        --runtime-options show-progress=0 | --prtemca prte_local_tmpdir_base /var/tmp"""),
    "mpich": lines("""-l | -prepend-rank | -genv GIVEN x | -genv GIVEN=y | -env GIVEN z | -genvall | -genvnone
        -genvlist PATH,GIVEN | -envnone | -ppn 1 | -bind-to none | -bind-to core | -map-by core | -wdir /mnt
        -launcher fork | -launcher ssh | -bootstrap ssh | -rmk user | -iface lo | -localhost head
        -hosts localhost | -hosts n1,n2 | -hostlist n1,n2 | -f ../plain-hosts | -machinefile ../plain-hosts | -usize 4
        -outfile-pattern out.%r | -errfile err | -disable-auto-cleanup | -demux select | -pmi-port | -disable-x
        -configfile ../missing | -genv MPIR_CVAR_NOLOCAL 1 | -genv TMPDIR /var/tmp | -prepend-pattern %r:"""),
    "srun": lines("""-l | -u | -lu | -N 1 | -N2 | -lN 2 | --nodes=1-2 | --wckey test | --mincpus 1 | --comment -n
        --part main | -p main | -J name | -t 30 | -K | -K1 | --nice | --nice=5 | --overlap | -Q | --cpu_bind=none
        -c 1 | -w n2 | -x n1 | --export=ALL,GIVEN=x | --export=NONE | -D /mnt | -o out.%t | -i none | -m cyclic
        --ntasks-per-node 2 | --exact | --propagate=NOFILE | --open-mode append | -W 60 | --mem 10"""),
}
# A site's own script takes these away before it starts the real launcher, as a newer version would take them.
INVENTED = lines("--site-switch | --site-value echo | --site-value -n | --site-pair a b | --site-value=3 | -Y 7")
_SITE_SCRIPT = """#!/bin/bash
words=()
while [ $# -gt 0 ]; do
  case $1 in
    --site-switch | --site-value=*) shift ;;
    --site-value | -Y) shift 2 ;;
    --site-pair) shift 3 ;;
    *) words+=("$1"); shift ;;
  esac
done
exec %s "${words[@]}"
"""
_REAL_LAUNCHERS = {
    "ompi4": "/usr/bin/orterun",
    "ompi5": f"{STACKS}/ompi5/bin/mpirun",
    "mpich": f"{STACKS}/mpich/bin/mpiexec.hydra",
    "srun": f"{OTHER_SLURM or '/usr'}/bin/srun",
}
_SITE_NAMES = {"ompi4": "orterun", "ompi5": "prterun", "mpich": "mpiexec.hydra", "srun": "srun"}
_MPILAUNCH = f"{STACKS}/bin/mpilaunch"  # ssh gives a rank another PATH
_LONG_DIRECTORY = WORK / ("long" * 12)
VARIABLES = lines(f"""
    GIVEN=outside | TMPDIR=/var/tmp | TMPDIR={_LONG_DIRECTORY} | TMPDIR= | TMP=/dev/shm | HOME=/missing | LANG=C.UTF-8
    JOB_ID=7 | RANK=3 | WORLD_SIZE=9 | PET_NNODES=2 | INVENTED_HOSTFILE=/missing | OMP_NUM_THREADS=3 | PYTHONPATH=/mnt
    HWLOC_COMPONENTS=-opencl | HWLOC_COMPONENTS=linux,stop | FI_PROVIDER=tcp | UCX_TLS=self,sm | DISPLAY=:9
    OMPI_MCA_btl=self,tcp | OMPI_MCA_btl=^openib | OMPI_MCA_pml=ob1 | OMPI_MCA_mtl=^psm | OMPI_MCA_invented=1
    OMPI_MCA_mca_base_envar_file_prefix={WORK}/tcp.tune | OMPI_MCA_mca_base_param_files={WORK}/tcp.conf
    OMPI_MCA_orte_tmpdir_base=/var/tmp | OMPI_MCA_orte_remote_tmpdir_base=/var/tmp | PRTE_MCA_prte_invented=1
    OMPI_MCA_orte_default_hostfile={WORK}/hosts | PRTE_MCA_prte_default_hostfile={WORK}/hosts | PMIX_MCA_gds=hash
    OMPI_MCA_rmaps_base_oversubscribe=1 | OMPI_MCA_rmaps_base_no_oversubscribe=1 | OMPI_MCA_plm_rsh_agent=ssh
    HYDRA_HOST_FILE={WORK}/plain-hosts | HYDRA_CONFIG_FILE={WORK}/hydra.conf | COBALT_NODEFILE={WORK}/plain-hosts
    HYDRA_BOOTSTRAP=ssh | HYDRA_LAUNCHER=fork | HYDRA_INVENTED=1 | MPIEXEC_TIMEOUT=900 | MPIR_CVAR_NOLOCAL=1
    SLURM_LABELIO=1 | SLURM_EXPORT_ENV=ALL | POSIXLY_CORRECT=1 | SHELLOPTS=noglob | CDPATH=/mnt | IFS=x""")
PROFILES = ["", "", "", "-p gpu-node", "-p cpu-node", "-p ci", "-p container", "--set tmpdir.mode=private"]
MODES = ["", "", "", "--exec", "--timeout 1h", "--report report.json", "--verify never", "--verify always"]
PREFIXES = ["", "", "", "", "", "env GIVEN=prefix", "nice -n 1", "timeout 900", "stdbuf -oL", "env -u HOME"]
ARGUMENTS = ["-n", "3", "--", "", "a b", "$HOME", "*", "it's", '"', "--help", "-H", "x=y", "é", "\\", "sbatch", ";"]
_FILES = {
    "tcp.tune": "--mca btl self,tcp\n",
    "words.tune": "-x GIVEN=tuned --mca pml ob1\n",
    "tcp.conf": "btl = self,tcp\n",
    "hosts": "n1 slots=1\nn2 slots=1\n",
    "here": "head slots=2\n",
    "plain-hosts": "n1\nn2\n",
    "ranks": "rank 0=n1 slot=0\nrank 1=n2 slot=0\n",
    "hydra.conf": f"-f {WORK}/plain-hosts\n",
    "witness.sh": '#!/bin/sh\necho "witness: given $GIVEN$(printf " [%s]" "$@")"\nexit $1\n',
    "witness.py": """import os, sys
from mpi4py import MPI
world = MPI.COMM_WORLD
os.write(1, f"witness: rank {world.rank} of {world.size} sum {world.allreduce(1)} {sys.argv[1:]}\\n".encode())
MPI.Finalize()
sys.exit(int(sys.argv[1]))
""",
}
# Slurm places a job on whatever is free, so two runs are alike only while nothing else is in its queue.
_SLURM = threading.Lock()


class Launch(NamedTuple):
    stack: str
    variables: dict
    bare: list
    wrapped: list
    status: int  # with which the program exits

    @property
    def uses_slurm(self):
        return bool(re.search("srun|salloc", " ".join(self.bare)))

    def __str__(self):
        return f"[{self.stack}] {shlex.join([*map('='.join, self.variables.items()), *self.wrapped])}"


class Result(NamedTuple):
    status: Optional[int]  # None if it hung
    output: list  # it holds each rank's world size, host and arguments
    transports: list
    rules: list  # that mpilaunch named
    err: str


def generate(seed):
    dice = random.Random(seed)
    stack = dice.choices(MPIS, (1, 1, 2))[0]
    kind = dice.choices((stack, "srun", None), (15, 2, 3))[0]
    status = dice.choices((0, 3), (9, 1))[0]
    programs = ([f"{WORK}/witness-{stack}"], [f"{WORK}/witness.sh"], [f"{STACKS}/{stack}/bin/python", "../witness.py"])
    prefix, witness = dice.choice(PREFIXES).split(), dice.choices(programs, (12, 7, 1))[0]
    if kind and witness[0].endswith(".sh"):  # without MPI_Finalize, one rank's failure could cut the other short
        status = 0
    program = [*prefix, *witness, str(status), *dice.choices(ARGUMENTS, k=dice.randrange(3))]
    launcher = _launcher(dice, kind, stack) if kind else []
    before = ["salloc", "-Q", "-O", "-n", "2", "-N", dice.choice("12")] if dice.random() < 0.06 else []
    wrapper = [_MPILAUNCH, *dice.choice(PROFILES).split(), *dice.choice(MODES).split(), "--"]
    outside, inside = dice.choices(((wrapper, []), ([], wrapper), (wrapper, [_MPILAUNCH, "--"])), (7, 2, 1))[0]
    if "--path" in launcher:  # Open MPI 5 would look for mpilaunch there too
        outside, inside = wrapper, []
    variables = dict(each.split("=", 1) for each in dice.sample(VARIABLES, dice.randrange(4)))
    if dice.random() < 0.1:  # as from a job script, where mpilaunch sees no launcher
        launcher = ["sh", "-c", '"$@"', "sh", *launcher]
    bare, wrapped = [*before, *launcher, *program], [*before, *outside, *launcher, *inside, *program]
    return Launch(stack, variables, bare, wrapped, status)


def _launcher(dice, kind, stack):
    options = dice.sample(OPTIONS[kind], dice.randrange(4))
    options.append(f"{dice.choice(('-n', '--ntasks' if kind == 'srun' else '-np'))} {dice.choice('122')}")
    if kind == "srun":
        options.append(f"--mpi={PLUGINS[stack]}")
    name = "srun" if kind == "srun" else dice.choice(("mpirun", "mpiexec"))
    if dice.random() < 0.15:
        options.append(dice.choice(INVENTED))
        name = f"{WORK}/site/{kind}/{_SITE_NAMES[kind]}"
    dice.shuffle(options)
    return [name, *" ".join(options).split()]


def furnish(freezer):
    """Call this once in a sandbox, before any comparison."""
    Cluster(freezer).start_sshd().start_slurm(slurmd_environment=SLURMD)
    for stack in MPIS:
        compile_hello(stack, "witness.c", f"witness-{stack}")
    for name, text in _FILES.items():
        write(name, text)
    for kind, real in _REAL_LAUNCHERS.items():
        write(f"site/{kind}/{_SITE_NAMES[kind]}", _SITE_SCRIPT % real)
    _LONG_DIRECTORY.mkdir()
    _LONG_DIRECTORY.chmod(0o1777)


def _run(launch, argv, directory, patience):
    directory.mkdir()
    directory.chmod(0o777)
    job = Job(argv, launch.stack, "alice", launch.variables, cwd=directory)
    with suppress(subprocess.TimeoutExpired):
        job.process.wait(patience)
    status = job.status
    if status is None:
        with suppress(psutil.NoSuchProcess):
            job.kill_tree()
        if launch.uses_slurm:  # its allocation would hold up the next launches
            harness.run("scancel --user alice")
    out = job.out + "".join(map(harness.printed_to, directory.glob("out.*")))
    err = job.err + harness.printed_to(directory / "err")
    shutil.rmtree(directory)
    if launch.uses_slurm:  # it passes over a node on which the last job is still ending
        out = re.sub(r" on n\d ", " on a node ", out)
    # A launcher's own labels hold job numbers and process ids, and ranks print in any order.
    output = sorted(re.findall(r"witness: .*", out))
    transports = sorted(set(re.findall(r"(?:component|Using) (\w+) (?:selected\n|btl)", out + err)))
    rules = sorted(set(re.findall(r"mpilaunch: (?:warning|error): .*\[(.+)\]", out + err)))
    remarks = re.sub(r".*(?:mca: |select: |btl:).*\n", "", err)
    return Result(status, output, transports, rules, remarks[-1500:])


def _compare_once(launch, directory):
    bare = _run(launch, launch.bare, directory, harness.PATIENCE / 4)
    if bare.status is None:
        return "hangs bare", str(launch)
    wrapped = _run(launch, launch.wrapped, directory, harness.PATIENCE * 2)
    report = f"{launch}\n  bare:    {bare[:3]}\n  wrapped: {wrapped[:4]}\n{wrapped.err}"
    if {"own-trouble", "changes-dropped"} & set(wrapped.rules):
        return "differs", report
    if wrapped[:3] == bare[:3]:
        return "same" if bare.output else "fails both ways", ""
    if bare.output and bare.status == launch.status:
        return "differs", report
    if wrapped.output and wrapped.status == launch.status:
        return "repaired", ""
    return ("differs", report) if wrapped.status in (0, None) else ("fails both ways", "")


def compare(seed):
    """Return a verdict, and a report if the two runs differed.

    Launchers fail now and then by themselves, so a difference that does not come again is only called unsteady.
    """
    launch, directory = generate(seed), Path(WORK, f"launch-{seed}")
    with _SLURM if launch.uses_slurm else nullcontext():
        verdict, report = _compare_once(launch, directory)
        if verdict == "differs" and _compare_once(launch, directory)[0] != "differs":
            verdict = "unsteady"
    return verdict, report and f"{verdict}, seed {seed}: {report}"
