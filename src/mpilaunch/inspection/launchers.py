"""What is known about launchers, command prefixes and container runtimes. Profiles add to it.

Options are written without their dashes. Those that are not listed are taken to have no value.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple


class Launcher(NamedTuple):
    family: str
    ranks: str  # options that give the number of ranks
    hosts: str = ""  # options that name other nodes
    values: str = ""  # other options with one value
    pairs: str = ""  # options with two values
    mpi: bool = True  # whether it gives its processes an MPI world
    python: bool = False  # whether its program is a script for its own interpreter
    joins: bool = False  # whether short options take their value without a space: -n4


class Prefix(NamedTuple):
    values: str = ""
    operands: int = 0  # words between its options and the command
    selects: bool = False  # whether it chooses the environment, and so the interpreter and library


class Table(NamedTuple):
    launchers: dict[str, Launcher]
    prefixes: dict[str, Prefix]
    containers: tuple[str, ...]


# One row for Open MPI and Hydra, since both are called mpirun and mpiexec.
_MPIRUN = Launcher(
    "mpirun",
    ranks="n np c",
    hosts="H host hosts hostfile machinefile machine f default-hostfile rankfile rf dvm dvm-uri hnp",
    values="""N npernode npersocket ppn perhost ppr grr x wdir wd gwdir path gpath prefix map-by bind-to rank-by
        membind binding cpu-set cpu-list cpus-per-proc cpus-per-rank slot-list app configfile tune am timeout
        output output-filename output-directory xml-file xterm stdin report-uri report-pid ompi-server tmpdir
        launch-agent launcher launcher-exec bootstrap bootstrap-exec rmk iface localhost demux topolib genvlist
        envlist genvexcl envexcl outfile-pattern errfile-pattern prepend-pattern usize gpus-per-proc display
        runtime-options with-ft personality preload-files max-restarts max-vm-size nameserver s d depth""",
    pairs="mca gmca omca prtemca pmixmca gpmixmca env genv",
)
_SRUN = Launcher(
    "srun",
    ranks="n ntasks",
    values="""A account b begin B extra-node-info c cpus-per-task C constraint d dependency D chdir e error
        G gpus i input J job-name L licenses m distribution M clusters N nodes o output p partition q qos
        r relative S core-spec t time T threads w nodelist W wait x exclude F nodefile mpi mem mem-per-cpu
        mem-per-gpu gres gres-flags gpus-per-node gpus-per-task gpu-bind cpus-per-gpu cpu-bind cpu_bind mem-bind
        hint ntasks-per-node ntasks-per-core ntasks-per-socket ntasks-per-gpu threads-per-core export jobid
        reservation signal comment open-mode task-prolog task-epilog prolog epilog het-group mail-type mail-user
        network tmp time-min switches container container-image container-mounts container-name
        container-workdir""",
    joins=True,
)
_TORCHRUN = Launcher(
    "torchrun",
    ranks="nproc-per-node",
    values="""nnodes node-rank master-addr master-port rdzv-backend rdzv-endpoint rdzv-id rdzv-conf max-restarts
        monitor-interval start-method role log-dir r redirects t tee local-ranks-filter local-addr logs-specs""",
    mpi=False,
    python=True,
)
LAUNCHERS = {
    **dict.fromkeys(("mpirun", "mpiexec", "orterun", "prterun", "mpiexec.hydra"), _MPIRUN),
    **{f"{name}.{mpi}": _MPIRUN for name in ("mpirun", "mpiexec") for mpi in ("openmpi", "mpich")},
    "srun": _SRUN,
    **dict.fromkeys(("torchrun", "torch.distributed.run", "torch.distributed.launch"), _TORCHRUN),
    "horovodrun": Launcher(
        "horovodrun",
        ranks="np num-proc",
        hosts="H hosts hostfile host-discovery-script",
        values="p ssh-port i ssh-identity-file start-timeout network-interface mpi-args config-file min-np max-np",
    ),
    "deepspeed": Launcher(
        "deepspeed",
        ranks="num-gpus num-accelerators",
        hosts="H hostfile",
        values="i include e exclude num-nodes node-rank master-port master-addr launcher launcher-args ssh-port",
        mpi=False,
        python=True,
    ),
    "accelerate launch": Launcher(
        "accelerate",
        ranks="num-processes",
        hosts="main-process-ip",
        values="""config-file num-machines machine-rank main-process-port mixed-precision gpu-ids dynamo-backend
            num-cpu-threads-per-process gradient-accumulation-steps deepspeed-config-file rdzv-backend""",
        mpi=False,
        python=True,
    ),
    "flux run": Launcher("flux", "n ntasks", values="N nodes c cores-per-task g gpus-per-task o t", joins=True),
    "jsrun": Launcher("jsrun", "p np", values="n nrs a tasks-per-rs c cpu-per-rs g gpu-per-rs r b d", joins=True),
    "prun": _MPIRUN._replace(family="prun"),
}
# These hand the job to a scheduler or a server, so it may run on any node.
REMOTE_FAMILIES = ("srun", "flux", "jsrun", "prun")
NODE_COUNT_OPTIONS = ("nnodes", "num-nodes", "num-machines")
SUBMITTERS = ("sbatch", "salloc", "qsub", "bsub", "ssh")


_CONDA = Prefix("n name p prefix cwd r root-prefix", selects=True)
PREFIXES = {
    "env": Prefix("u unset C chdir"),
    "nohup": Prefix(),
    "nice": Prefix("n adjustment"),
    "ionice": Prefix("c class n classdata"),
    "time": Prefix("o output f format"),
    "timeout": Prefix("s signal k kill-after", operands=1),
    "stdbuf": Prefix("i o e input output error"),
    "taskset": Prefix(operands=1),
    "numactl": Prefix("i interleave m membind N cpunodebind C physcpubind p preferred"),
    "nsys profile": Prefix(
        "o output t trace f force-overwrite c capture-range s sample d duration y delay w show-output x stats"
    ),
    "perf stat": Prefix("e event o output r repeat x"),
    "perf record": Prefix("e event o output F freq"),
    "strace": Prefix("e o s"),
    "valgrind": Prefix(),
    "mpilaunch": Prefix("p profile set expect verify skip timeout grace"),
    "uv run": Prefix(
        "p python w with with-requirements extra group project directory package env-file index", selects=True
    ),
    "pixi run": Prefix("e environment manifest-path", selects=True),
    "poetry run": Prefix(selects=True),
    **dict.fromkeys(("conda run", "mamba run", "micromamba run"), _CONDA),
}
CONTAINERS = (
    "apptainer",
    "singularity",
    "docker",
    "podman",
    "podman-hpc",
    "enroot",
    "shifter",
    "bwrap",
    "ch-run",
)


def table(launchers: Mapping[str, str], prefixes: Mapping[str, Iterable[str]], containers: Iterable[str]) -> Table:
    """The built-in knowledge plus a profile's."""
    return Table(
        LAUNCHERS | {name: LAUNCHERS[like] for name, like in launchers.items()},
        PREFIXES | {name: Prefix(" ".join(map(plain, values))) for name, values in prefixes.items()},
        (*CONTAINERS, *containers),
    )


def plain(option: str) -> str:
    return option.lstrip("-").replace("_", "-")
