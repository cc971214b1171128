"""Asking hosts how many cores and GPUs they have, before there is a job."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mpilaunch.cluster import ask
from mpilaunch.inspection import resources
from mpilaunch.model import codec
from mpilaunch.model.start import Resources
from mpilaunch.system import commands, files

OPTION = "--resources"
_TAG = "mpilaunch-resources "
_SECONDS = 15


def own_line(environ: Mapping[str, str]) -> str:
    return _TAG + json.dumps(codec.encode(resources.gather(environ)))


def of(hosts: Sequence[str], environ: Mapping[str, str]) -> dict[str, Resources]:
    """A host that is slow, dead or lacks mpilaunch is left out."""
    argv = ask.ssh_command([files.own_command() or "mpilaunch", OPTION], hosts, _SECONDS)
    found = {}
    for line in commands.partial_output(argv, environ, 4 * _SECONDS).splitlines():
        host, _, answer = line.partition(f": {_TAG}")
        with suppress(AttributeError, TypeError, ValueError):
            found[host] = codec.decode(Resources, json.loads(answer))
    return found
