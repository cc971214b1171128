"""Filling the Survey for `mpilaunch -n`: the program, the launchers that are installed, and the nodes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from mpilaunch.errors import Error
from mpilaunch.facts import command, node, packages, pools, programs
from mpilaunch.integrations import frameworks, launchers, mpi, schedulers
from mpilaunch.model.enums import MpiUse
from mpilaunch.model.program import Command, InspectedProgram
from mpilaunch.model.request import Profile
from mpilaunch.model.start import InstalledLauncher, ProgramKind, Survey, Wanted
from mpilaunch.processes import identity
from mpilaunch.state.cache import Cache
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import files, linux, processes
from mpilaunch.text import first

_MPIRUNS = tuple(dict.fromkeys(name for launcher in launchers.ALL if launcher.is_mpirun for name in launcher.commands))


def survey(wanted: Wanted, argv: Sequence[str], environ: dict[str, str], profile: Profile, cache: Cache) -> Survey:
    parsed = command.parse(argv, profile, environ)
    _check(parsed, environ)
    timeout = profile["verify.timeout"]
    machine = LocalMachine(environ, cache, timeout)
    program = programs.thoroughly(parsed, environ, cache, timeout, is_mpi=wanted.kind is ProgramKind.MPI)
    library = program.library
    given = environ | dict(parsed.head.variables)
    scheduler = schedulers.get(schedulers.allocation(environ).scheduler)
    allocation = scheduler.with_cpus(scheduler.slots(machine), machine)
    beside = os.path.dirname(files.which(program.python[0], given)) if program.python else ""

    path = "" if parsed.head.selectors else files.which(parsed.head.argv[0], given)
    schedulers_words = first(launchers.get(scheduler.launcher).commands).split()

    def installed(*words: str) -> InstalledLauncher | None:
        return _installed(words, machine, profile) if machine.which(first(words)) else None

    if profile["launcher.command"] and not machine.which(profile["launcher.command"]):
        origin = profile.origin("launcher.command")
        raise Error(f"{origin}: {profile['launcher.command']} is not found; check its spelling and PATH")
    may_be_framework = wanted.kind is ProgramKind.TORCH or (program.framework and not wanted.kind)
    python = packages.Interpreter(program.python or ["python3"], given, cache, timeout)
    return Survey(
        wanted,
        parsed.argv,
        environ,
        machine.hostname,
        program,
        path,
        node.gather_resources(given),
        allocation=allocation,
        has_chosen_tasks=bool(allocation) and scheduler.has_chosen_tasks(environ),
        own_threads=scheduler.own_threads(given),
        as_pool=pools.with_runner(program, path) if program.use is not MpiUse.UNUSED else (),
        is_batch_script=bool(allocation) and _is_batch_script(scheduler.task_parent, environ),
        site_launcher=installed(profile["launcher.command"] or ""),
        scheduler_launcher=installed(*schedulers_words) if allocation else None,
        framework_launcher=_framework_launcher(program, python, beside, machine) if may_be_framework else None,
        for_other_nodes=mpi.get(library.vendor).variables_for_other_nodes(library, machine) if library else {},
        mpiruns=_mpiruns(program, beside, machine),
    )


def _is_batch_script(task_parent: str, environ: Mapping[str, str]) -> bool:
    """Whether we run in an allocation's own shell. In a container, a new step would not see what we see."""
    below = os.getpid()
    for ancestor in () if launchers.read_rank(environ).launcher else processes.ancestors():
        if ancestor.name == task_parent:
            return linux.read_link(f"/proc/{below}/ns/mnt") == linux.read_link("/proc/self/ns/mnt")
        below = ancestor.pid
    return False


def _check(parsed: Command, environ: Mapping[str, str]) -> None:
    name = os.path.basename(parsed.head.argv[0])
    if parsed.launcher:
        title = launchers.get(parsed.launcher).title
        raise Error(f"-n chooses the launcher, but the command already has one, {title}; leave out one of the two")
    if parsed.submits:
        raise Error(f"{name} runs its command elsewhere; put `mpilaunch -n` inside that command or its script")
    own = identity.gather(environ)
    if (own.info.size or 0) > 1:
        title = launchers.get(own.launcher).title
        raise Error(f"{title} has started {own.info.size} copies of mpilaunch; leave out -n, or that launcher")


def _installed(words: Sequence[str], machine: LocalMachine, profile: Profile) -> InstalledLauncher:
    parsed = command.parse([*words, "program"], profile, machine.environ)
    return InstalledLauncher(parsed.launcher, tuple(words), launchers.get(parsed.launcher).plugins(parsed, machine))


def _framework_launcher(
    program: InspectedProgram, python: packages.Interpreter, beside: str, machine: LocalMachine
) -> InstalledLauncher | None:
    """That of the program's own environment, since another's may be of another version, or lack the framework."""
    framework = frameworks.get(program.framework.name) if program.framework else frameworks.ALL[0]
    launcher = launchers.get(framework.launcher)
    if not launcher.commands:
        return None
    script, module = launcher.commands[:2]
    own = f"{beside}/{script}" if beside else machine.which(script)
    if files.is_file(own):
        return InstalledLauncher(launcher.name, (own,))
    has_module = python.locate([module.partition(".")[0]])
    return InstalledLauncher(launcher.name, (*python.words, "-m", module)) if has_module else None


def _mpiruns(program: InspectedProgram, beside: str, machine: LocalMachine) -> tuple[InstalledLauncher, ...]:
    """Any in PATH may fit, not only the first."""
    own = [program.library.launcher] if program.library and program.library.launcher else []
    directories = [beside, *machine.environ.get("PATH", os.defpath).split(":")]
    paths = [*own, *(f"{directory}/{name}" for directory in directories if directory for name in _MPIRUNS)]
    found = [os.path.abspath(path) for path in paths if files.is_file(path) and os.access(path, os.X_OK)]
    return tuple(
        InstalledLauncher(launchers.behind(os.path.basename(path), path, machine).name, (path,))
        for path in dict.fromkeys(found)
    )
