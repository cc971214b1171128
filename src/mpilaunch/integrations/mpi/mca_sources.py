"""Reading the Open MPI parameters that are already set: by a flag, a variable or a file."""

from __future__ import annotations

import os
import shlex
from collections.abc import Sequence

from mpilaunch.integrations.machine import Machine, is_this_host
from mpilaunch.integrations.mpi import mca
from mpilaunch.model.program import Command, Parameter

FILE = "openmpi-mca-params.conf"
FLAGS = ("mca", "gmca", "omca", "gomca", "prtemca")
TUNED = "--tune"  # among a job's parameters, this name says that a file of command-line words is in use
_LAUNCHERS = ("orterun", "prterun", "prun", "mpiexec")
_TUNE_PARAMETERS = ("mca_base_envar_file_prefix", "mca_base_param_file_prefix")


def read(command: Command, own_files: Sequence[str], machine: Machine) -> dict[str, Parameter]:
    """By name without a prefix. Later sources replace earlier ones, as in Open MPI."""
    is_launcher = command.launcher in _LAUNCHERS
    found = _default_hosts(_system_directory(command, machine), machine) if is_launcher else {}
    for path in _standard_files(command, own_files, machine):
        found |= _from_file(path, machine)
    given = _from_variables(machine) | (_from_flags(command) if is_launcher else {})
    for path in _tune_files(command, found | given):
        found[TUNED] = Parameter(path, path)
        # Open MPI also looks for a relative name in directories of its own.
        found |= _from_file(path, machine) if machine.is_file(path) else {mca.UNREAD: Parameter("", path)}
    if command.unknown and is_launcher:
        found[mca.UNREAD] = Parameter("", command.unknown)
    return found | given


def files(command: Command, own_files: Sequence[str], machine: Machine) -> list[str]:
    return _standard_files(command, own_files, machine) + _tune_files(command, read(command, own_files, machine))


def _from_variables(machine: Machine) -> dict[str, Parameter]:
    variables = machine.environ.items()
    return {name.split("_", 2)[2]: Parameter(value, name) for name, value in variables if name.startswith(mca.PREFIXES)}


def _from_flags(command: Command) -> dict[str, Parameter]:
    found: dict[str, Parameter] = {}
    for option in command.options:
        if option.name in FLAGS and len(option.values) == 2:
            found[option.values[0]] = Parameter(option.values[1], option.words[0])
        elif option.name == "x":
            found["-x"] = Parameter("", "-x")
        elif option.name == "tmpdir":
            found["orte_tmpdir_base"] = Parameter("".join(option.values), option.words[0])
    return found


def _from_file(path: str, machine: Machine) -> dict[str, Parameter]:
    """A line is `NAME = VALUE`, or holds words such as `--mca NAME VALUE` and `-x NAME`."""
    found: dict[str, Parameter] = {}
    for line in machine.text(path).splitlines():
        text = line.partition("#")[0].strip()
        name, equals, value = text.partition("=")
        if text.startswith("-"):
            found |= _from_words(text, path)
        elif equals:
            found[name.strip()] = Parameter(value.strip().strip('"'), path)
    return found


def _from_words(line: str, path: str) -> dict[str, Parameter]:
    found: dict[str, Parameter] = {}
    try:
        words = shlex.split(line)
    except ValueError:
        return {mca.UNREAD: Parameter("", path)}
    while words:
        if words[0].lstrip("-") in FLAGS and len(words) >= 3:
            found[words[1]] = Parameter(words[2], path)
            del words[:3]
        elif words[0].lstrip("-") == "x" and len(words) >= 2:
            found["-x"] = Parameter("", path)
            del words[:2]
        else:
            return found | {mca.UNREAD: Parameter("", path)}
    return found


def _tune_files(command: Command, parameters: dict[str, Parameter]) -> list[str]:
    lists = [parameters[name].value for name in _TUNE_PARAMETERS if name in parameters]
    if command.launcher in _LAUNCHERS:
        lists += [value for option in command.options if option.name in ("tune", "am") for value in option.values]
    return [path for listed in lists for path in listed.split(",") if path]


def _standard_files(command: Command, own_files: Sequence[str], machine: Machine) -> list[str]:
    """Lowest precedence first. The own files are those of the job's libraries, where these are known."""
    given = _from_variables(machine) | _from_flags(command)
    for name in ("mca_base_param_files", "mca_param_files"):
        if name in given and given[name].value:
            return given[name].value.split(",")[::-1]
    etc = _system_directory(command, machine)
    system = [f"{etc}/{FILE}", f"{etc}/prte-mca-params.conf"] if etc else []
    users = [f"{machine.home}/{name}/mca-params.conf" for name in (".openmpi", ".prte")]
    overrides = [f"{etc}/openmpi-mca-params-override.conf"] if etc else []
    return [*system, *own_files, *users, *overrides]


def _default_hosts(etc: str, machine: Machine) -> dict[str, Parameter]:
    """The install's own hostfile acts as if a parameter named it, once it lists another node."""
    if not etc:
        return {}
    for path in (f"{etc}/openmpi-default-hostfile", f"{etc}/prte-default-hostfile"):
        lines = (line.partition("#")[0].split() for line in machine.text(path).splitlines())
        if not all(is_this_host(words[0], machine.hostname) for words in lines if words):
            return {"orte_default_hostfile": Parameter(path, path)}
    return {}


def _system_directory(command: Command, machine: Machine) -> str:
    """The `etc` of the install that the job most likely uses: its command's own, else that of mpirun."""
    own, mpirun = (os.path.dirname(os.path.dirname(machine.which(word))) for word in (command.head.argv[0], "mpirun"))
    if own == "/usr" and command.launcher not in _LAUNCHERS:  # any system program is there
        own = ""
    prefixes = [prefix for prefix in (machine.environ.get("OPAL_PREFIX"), own, mpirun, "/usr") if prefix]
    return next(filter(None, (install_directory(prefix, machine) for prefix in prefixes)), "")


def install_directory(prefix: str, machine: Machine) -> str:
    """Where an install keeps its parameter file. Debian and Red Hat have moved it."""
    moved = {"/usr": "/etc/openmpi", "/usr/lib64/openmpi": f"/etc/openmpi-{machine.architecture}"}
    directory = moved.get(prefix, f"{prefix}/etc")
    return directory if machine.is_file(f"{directory}/{FILE}") else ""
