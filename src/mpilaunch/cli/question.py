"""`mpilaunch --question WORD`: what one of a job's nodes runs on the others to see their part of it.

`--nodes` runs it too, with a subcommand for its word.
"""

from __future__ import annotations

import os
import zlib

from mpilaunch.cluster import ask, remote_command
from mpilaunch.diagnose import answer
from mpilaunch.errors import Error


def main(word: str, environ: dict[str, str]) -> int:
    try:
        if word.startswith(remote_command.PREFIX):
            remote_command.carry_out(word, environ)
            return 0
        question = ask.unpack_question(word)
    except (AttributeError, IndexError, TypeError, ValueError, zlib.error):
        raise Error("cannot read the question; install the same mpilaunch on every node") from None
    for line in ask.answer_lines(answer.to(question)):
        os.write(1, f"\n{line}\n".encode())
    return 0
