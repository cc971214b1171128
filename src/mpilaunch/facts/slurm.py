"""Which MPI plugins srun has, and which one it would use. Nothing here contacts the controller."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from mpilaunch.cache import Cache
from mpilaunch.facts import files, library
from mpilaunch.facts.command import Command

_CONFIGURATIONS = ("/etc/slurm/slurm.conf", "/etc/slurm-llnl/slurm.conf", "/run/slurm/conf/slurm.conf")


class Plugins(NamedTuple):
    chosen: str = ""  # by --mpi or SLURM_MPI_TYPE
    default: str = ""  # the site's; empty if it is unknown
    offered: tuple[str, ...] = ()


def gather(command: Command, environ: Mapping[str, str], cache: Cache, seconds: float) -> Plugins:
    srun = files.which(command.head.argv[0], environ)
    prefix = os.path.dirname(os.path.dirname(os.path.realpath(srun)))
    paths = [environ.get("SLURM_CONF", ""), f"{prefix}/etc/slurm.conf", *_CONFIGURATIONS]
    configuration = next(filter(os.path.isfile, paths), "")

    def ask() -> tuple[list[str], Iterable[str] | None]:
        listing = library.output_of([srun, "--mpi=list"], environ, seconds) or ""
        names = re.findall(r"^(?:srun:)?\s+(\w+)$", listing, re.MULTILINE)
        return names, [srun, configuration] if names else None

    return Plugins(
        chosen=command.value("mpi") or environ.get("SLURM_MPI_TYPE", ""),
        default=(_default(configuration) or "none") if configuration else "",
        offered=tuple(cache.ask(["plugins", os.path.abspath(srun), configuration], ask, seconds)),
    )


def _default(path: str, depth: int = 0) -> str:
    found = ""
    text = os.fsdecode(files.head(path, 2**22))
    for setting, include in re.findall(r"^\s*(?:MpiDefault\s*=\s*([\w/]+)|Include\s+(\S+))", text, re.I | re.M):
        if include and depth < 4:
            found = _default(os.path.join(os.path.dirname(path), include), depth + 1) or found
        found = setting.rpartition("/")[2].lower() or found
    return found
