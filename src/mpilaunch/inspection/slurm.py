"""Which MPI plugins srun has, and which one it would use. Nothing here contacts the controller."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mpilaunch.inspection import library
from mpilaunch.inspection.command import Command
from mpilaunch.state.cache import Cache
from mpilaunch.system import files

_CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")
_CREDENTIALS = ("/run/munge/munge.socket.2", "/run/slurm/sack.socket")


class Plugins(NamedTuple):
    chosen: str = ""  # by --mpi or SLURM_MPI_TYPE
    default: str = ""  # the site's; empty if it is unknown
    offered: tuple[str, ...] = ()


def gather(command: Command, environ: Mapping[str, str], cache: Cache, seconds: float) -> Plugins:
    srun = files.which(command.head.argv[0], environ)
    path = configuration(srun, environ)

    def ask() -> tuple[list[str], Iterable[str] | None]:
        listing = library.output_of([srun, "--mpi=list"], environ, seconds) or ""
        names = re.findall(r"^(?:srun:)?\s+(\w+)$", listing, re.MULTILINE)
        return names, [srun, path] if names else None

    return Plugins(
        chosen=command.value("mpi") or environ.get("SLURM_MPI_TYPE", ""),
        default=(setting(path, "MpiDefault").rpartition("/")[2].lower() or "none") if path else "",
        offered=tuple(cache.ask(["plugins", os.path.abspath(srun), path], ask, seconds)),
    )


def configuration(srun: str, environ: Mapping[str, str]) -> str:
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(srun or "/usr/bin/srun")))
    return next(
        filter(os.path.isfile, [environ.get("SLURM_CONF", ""), f"{prefix}/etc/slurm.conf", *_CONFIGURATIONS]), ""
    )


def is_set_up(environ: Mapping[str, str]) -> bool:
    """The distribution's sbatch needs a configuration, or a credential to fetch one. Another may have its own."""
    sbatch = files.which("sbatch", environ)
    return bool(
        (sbatch and os.path.realpath(sbatch) != "/usr/bin/sbatch")
        or configuration(sbatch, environ)
        or any(map(environ.get, ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_JWT")))
        or any(map(os.path.exists, _CREDENTIALS))
    )


def setting(path: str, key: str, depth: int = 0) -> str:
    found = ""
    text = os.fsdecode(files.head(path, 2**22))
    for value, include in re.findall(rf"^[ \t]*(?:{key}[ \t]*=[ \t]*([^\s#]+)|Include\s+(\S+))", text, re.I | re.M):
        if include and depth < 4:
            found = setting(os.path.join(os.path.dirname(path), include), key, depth + 1) or found
        found = value or found
    return found
