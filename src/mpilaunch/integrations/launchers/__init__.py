"""The registry of launchers."""

from __future__ import annotations

import os
from collections.abc import Mapping

from mpilaunch.integrations.launchers import (
    accelerate,
    charmrun,
    deepspeed,
    flux,
    horovod,
    hydra,
    jsrun,
    mpiexec,
    mvapich,
    open_mpi,
    pals,
    pmi,
    program,
    srun,
    torchrun,
)
from mpilaunch.integrations.launchers.base import Launcher
from mpilaunch.integrations.machine import Machine
from mpilaunch.model.facts import Facts
from mpilaunch.model.program import Command, Program
from mpilaunch.model.rank import Rank

OWN_PROGRAM = program.OwnProgram()
# A process has the variables of every launcher above it, and counts as a rank of the first one here.
# So the innermost come first: torchrun runs under srun, and mpirun starts its daemons through srun.
ALL: tuple[Launcher, ...] = (
    deepspeed.DeepSpeed(),
    torchrun.Torchrun(),
    accelerate.Accelerate(),
    open_mpi.OpenMpiRanks(),
    open_mpi.Orte(),
    open_mpi.Prte(),
    open_mpi.Prun(),
    mvapich.Mvapich(),
    horovod.Horovodrun(),
    hydra.Hydra(),
    mpiexec.Mpiexec(),
    pals.Pals(),
    charmrun.Charmrun(),
    jsrun.Jsrun(),
    flux.FluxRun(),
    srun.Srun(),
    pmi.Pmi(),
    pmi.Pmix(),
    OWN_PROGRAM,
)
_BY_NAME = {launcher.name: launcher for launcher in ALL}
_NONE = Launcher()

COMMANDS = tuple(dict.fromkeys(command for launcher in ALL for command in launcher.commands))
PROCESS_NAMES = tuple(name for launcher in ALL for name in launcher.process_names)
REMOTE_PROCESS_NAMES = tuple(name for launcher in ALL if launcher.is_remote for name in launcher.process_names)
MPIRUN_NAMES = tuple(name for launcher in ALL if launcher.is_mpirun for name in launcher.process_names)
DAEMON_NAMES = tuple(name for launcher in ALL for name in launcher.daemon_names)
RANK_IDENTITY = pmi.RANK_IDENTITY
CONNECTION_VARIABLE = pmi.CONNECTION_VARIABLE
may_connect = pmi.may_connect


def get(name: str) -> Launcher:
    """Without a name, one that claims nothing and changes nothing."""
    return _BY_NAME.get(name, _NONE)


def of(facts: Facts) -> Launcher:
    """The one that the job's MPI will meet: the command, or else the one that started this rank."""
    return get(facts.command.launcher or facts.rank.launcher)


def behind(command: str, path: str, machine: Machine) -> Launcher:
    """The launcher that a command or a process stands for. Where several share it, its file tells, if it has one."""
    candidates = [launcher for launcher in ALL if command in launcher.commands]
    candidates = candidates or [launcher for launcher in ALL if command in launcher.process_names]
    if len(candidates) > 1 and path:
        directory, name = os.path.split(machine.real_path(path))
        named = [launcher for launcher in candidates if launcher.real_name and launcher.real_name in name]
        beside = [
            launcher
            for launcher in candidates
            if launcher.companion and machine.exists(f"{directory}/{launcher.companion}")
        ]
        if named or len(beside) == 1:
            return (named or beside)[0]
    return next((launcher for launcher in candidates if not launcher.companion), candidates[0])


def alone(command: Command, program: Program, environ: Mapping[str, str]) -> list[str]:
    """The words that start one of a command's programs without its launcher."""
    arguments = get(command.launcher).python_words(command, program, environ)
    return ["python", *arguments] if arguments else command.words_of(program)


def read_rank(environ: Mapping[str, str]) -> Rank:
    """What the variables alone say. Any child of a rank has them too."""
    found = [(launcher, info) for launcher in ALL if (info := launcher.read_rank(pmi.with_rank(environ)))]
    if not found:
        return Rank()
    (launcher, info), *outer = found
    if launcher.proof_variable and launcher.proof_variable not in environ:
        copied = [pair for pair in outer if pair[1].rank == info.rank and pair[1].size in (info.size, None)]
        launcher = copied[0][0] if copied else launcher
    return Rank(launcher.name, info, pmi.protocols(environ))


def is_identity(variable: str) -> bool:
    """Whether it tells a process which rank of which job it is."""
    return any(
        variable in launcher.identity_variables or variable.startswith(launcher.identity_prefixes) for launcher in ALL
    )


def varies_by_rank(variable: str) -> bool:
    """Whether a launcher gives each rank its own value, which no plan depends on but through the rank's number."""
    return is_identity(variable) or any(
        variable in (*(launcher.rank_variables or ()), *launcher.rank_details) for launcher in ALL
    )
