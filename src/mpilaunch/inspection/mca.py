"""The Open MPI parameters that are already set: by a flag, a variable or a parameter file."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from mpilaunch.inspection.command import Command, is_this_node
from mpilaunch.system import files, host

PREFIXES = ("OMPI_MCA_", "PRTE_MCA_")
FILE = "openmpi-mca-params.conf"
_FLAGS = ("mca", "gmca", "omca", "prtemca")
_SYSTEM_DIRECTORIES = {"/usr": "/etc/openmpi", "/usr/lib64/openmpi": f"/etc/openmpi-{os.uname().machine}"}


class Parameter(NamedTuple):
    value: str
    source: str


def gather(command: Command, environ: Mapping[str, str], own: Sequence[str] = ()) -> dict[str, Parameter]:
    """By name without a prefix; later sources replace earlier ones, as in Open MPI."""
    found = _default_hosts(_system_directory(command, environ)) if command.family == "mpirun" else {}
    for path in parameter_files(command, environ, own):
        for line in os.fsdecode(files.head(path, 2**20)).splitlines():
            name, equals, value = line.partition("#")[0].partition("=")
            if equals:
                found[name.strip()] = Parameter(value.strip().strip('"'), path)
    for name, value in (*environ.items(), *command.head.variables):
        if name.startswith(PREFIXES):
            found[name[len("OMPI_MCA_") :]] = Parameter(value, name)
    for option in command.options:
        if option.name in _FLAGS and len(option.values) == 2:
            found[option.values[0]] = Parameter(option.values[1], option.words[0])
        elif option.name == "x" and command.family == "mpirun":
            found["-x"] = Parameter("", "-x")
        elif option.name == "tmpdir":
            found["orte_tmpdir_base"] = Parameter("".join(option.values), option.words[0])
    return found


def _default_hosts(etc: str) -> dict[str, Parameter]:
    """The install's own hostfile acts as if a parameter named it, once it lists another node."""
    for path in (f"{etc}/openmpi-default-hostfile", f"{etc}/prte-default-hostfile") if etc else ():
        lines = (line.partition("#")[0].split() for line in os.fsdecode(files.head(path, 2**20)).splitlines())
        if not is_this_node((words[0] for words in lines if words), os.uname().nodename):
            return {"orte_default_hostfile": Parameter(path, path)}
    return {}


def parameter_files(command: Command, environ: Mapping[str, str], own: Sequence[str] = ()) -> list[str]:
    """Lowest precedence first. The own ones are those of the job's libraries, where these are known."""
    listed = environ.get("OMPI_MCA_mca_base_param_files") or environ.get("OMPI_MCA_mca_param_files")
    if listed:
        paths = listed.split(",")[::-1]
    else:
        etc = _system_directory(command, environ)
        paths = ([f"{etc}/{FILE}", f"{etc}/prte-mca-params.conf"] if etc else []) + list(own)
        paths += [f"{host.home(environ)}/{name}/mca-params.conf" for name in (".openmpi", ".prte")]
    return paths + [path for path in command.value("tune", "am").split(",") if path]


def _system_directory(command: Command, environ: Mapping[str, str]) -> str:
    """The `etc` of the install that the job most likely uses: its command's own, else that of mpirun."""
    own, mpirun = (
        os.path.dirname(os.path.dirname(files.which(word, environ))) for word in (command.head.argv[0], "mpirun")
    )
    if own == "/usr" and command.family != "mpirun":  # true of any system program
        own = ""
    return next(
        filter(None, map(install_directory, filter(None, (environ.get("OPAL_PREFIX"), own, mpirun, "/usr")))), ""
    )


def install_directory(prefix: str) -> str:
    directory = _SYSTEM_DIRECTORIES.get(prefix, f"{prefix}/etc")
    return directory if os.path.isfile(f"{directory}/{FILE}") else ""
