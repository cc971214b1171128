"""`mpilaunch --forwarded PAYLOAD -- COMMAND`: what the first node starts on the others.

Whatever is wrong here, the command runs: without mpilaunch on this node it would have.
"""

from __future__ import annotations

from mpilaunch.errors import Error
from mpilaunch.launch import sequence
from mpilaunch.model.request import Request
from mpilaunch.profile import travel
from mpilaunch.state import marker
from mpilaunch.supervise import execute
from mpilaunch.text import say

_PARAMETER_FLAGS = ("-mca", "--mca", "--prtemca")


def main(payload: str, argv: list[str], environ: dict[str, str]) -> int:
    signals = execute.take_signals()
    try:
        role, profile = travel.decode(payload)
        words = _without_foreign_paths(argv) if role == travel.DAEMON else argv
        return sequence.run(Request(words, environ, profile, role=role), signals)
    except Error as error:
        if error.status:  # the command cannot be run, by us or by anyone
            raise
        say(*error.lines, "running without mpilaunch on this node")
    return execute.become(argv, environ, signals)


def _without_foreign_paths(argv: list[str]) -> list[str]:
    """Open MPI passes the starting node's parameters as arguments, which would beat this node's own."""
    words = list(argv)
    for at in reversed(range(len(words) - 2)):
        value = "".join(words[at + 2 : at + 3]).strip('"')
        if words[at] in _PARAMETER_FLAGS and "/mpilaunch-" in value and marker.is_job_id(value.rpartition("/")[2][:12]):
            del words[at : at + 3]
    return words
