"""`mpilaunch --question WORD`: what one node runs on the others."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Callable, Mapping
from typing import Any

from mpilaunch.errors import Error
from mpilaunch.facts import node
from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model import codec
from mpilaunch.model.remote_command import RemoteCommand, Reply
from mpilaunch.model.watch import Question
from mpilaunch.nodes import ask, remote
from mpilaunch.system import files
from mpilaunch.watch import answer

_COMMANDS = ("doctor", "ps", "clean")


def serve(word: str, environ: Mapping[str, str]) -> None:
    """Reply to a request, on the node that is asked."""
    try:
        work = _work_for(*remote.unpack(word), environ=environ)
    except remote.UNREADABLE:
        raise Error("cannot read the question; install the same mpilaunch on every node") from None
    remote.reply(work, environ)


def _work_for(kind: str, body: Any, *, environ: Mapping[str, str]) -> Callable[[], object]:
    if kind == ask.QUESTION:
        question = codec.decode(Question, body)
        return lambda: ask.encode_answer(answer.to(question))
    if kind == ask.COMMAND and (command := codec.decode(RemoteCommand, body)).words[0] in _COMMANDS:
        return lambda: codec.encode(_run_here(command, environ))
    if kind == ask.RESOURCES:
        return lambda: codec.encode(node.gather_resources(environ))
    raise ValueError(kind)


def _run_here(command: RemoteCommand, environ: Mapping[str, str]) -> Reply:
    # The step that we run in is not the command's, which must not take itself for a rank.
    own = {
        name: value
        for name, value in environ.items()
        if not (schedulers.is_own_variable(name) or launchers.is_identity(name))
    }
    try:
        done = subprocess.run(
            [files.own_command(), *command.words],
            env=own | schedulers.placement_variables(environ) | command.environ,
            cwd=command.directory if os.access(files.real_path(command.directory), os.X_OK) else "/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=command.seconds,
        )
    except subprocess.TimeoutExpired:
        return ask.TOO_SLOW
    said = os.fsdecode(done.stderr).partition("\n")[0].removeprefix("mpilaunch: ")
    problem = "" if done.returncode in (0, 1) and done.stdout else said or f"status {done.returncode}"
    return Reply(done.returncode, os.fsdecode(done.stdout), problem)
