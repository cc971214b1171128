"""Writing the hook scripts. They stay valid for every later release, so they use only documented flags."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence

import mpilaunch
from mpilaunch.errors import Error
from mpilaunch.integrations.schedulers.base import Hooks
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import commands, files

SECONDS = {"prolog": 20, "task-prolog": 10, "epilog": 120}
_SIGNATURE = "# Written by `mpilaunch slurm install`; run that again to change it."
_CHAINED = r'\] \|\| (.+?) "\$@" \|\| status='  # the quoted path in a line that `script` wrote


def script(hook: str, options: Sequence[str], chained: Sequence[str]) -> str:
    timeout = files.which("timeout", {"PATH": "/usr/bin:/bin"})
    # The hook keeps its own time; this is for an interpreter that hangs before it has started.
    limit = [timeout, "-s", "KILL", str(SECONDS[hook] + 10)] if timeout else []
    words = [*limit, sys.executable, "-I", "-m", "mpilaunch", "slurm", hook, *options]
    # Slurm reads a task prolog's stderr as commands too.
    ours = [f"{{ {shlex.join(words)} </dev/null; }} {'' if hook == 'task-prolog' else '>/dev/null '}2>/dev/null"]
    theirs = [f'[ "$status" != 0 ] || {shlex.quote(path)} "$@" || status=$?' for path in chained]
    # The site's exports must come last to win; its epilog must come first, while the job's files are there.
    steps = ours + theirs if hook == "task-prolog" else theirs + ours
    return "\n".join(["#!/bin/sh", _SIGNATURE, "status=0", *steps, 'exit "$status"', ""])


def install(
    hooks: Hooks, directory: str, options: Sequence[str], chains: Mapping[str, list[str]], environ: Mapping[str, str]
) -> list[str]:
    """Return what to put in the scheduler's configuration."""
    paths = {hook: os.path.join(directory, hook) for hook in hooks.settings}
    if any(char.isspace() or char in "#*?[" for char in directory):
        raise Error(f"{hooks.configuration_name} cannot name '{directory}'; choose a path without spaces or wildcards")
    for hook, path in paths.items():
        _check_hook(hooks, hook, path, chains[hook], environ)
    _check_install(directory)
    umask = os.umask(0o022)
    try:
        os.makedirs(directory, exist_ok=True)
        for hook, path in paths.items():
            _replace(path, script(hook, options, chains[hook]))
    finally:
        os.umask(umask)
    lines = [f"{hooks.settings[hook]}={path}" for hook, path in paths.items()]
    return [f"# In {hooks.configuration_name}, in place of any lines with these keys:", *lines, "", *hooks.advice]


def _replace(path: str, text: str) -> None:
    """The scheduler may run the script at any moment, and half of one would drain the node."""
    fd = os.open(f"{path}.new", os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o755)
    with open(fd, "wb") as file:
        file.write(os.fsencode(text))
    os.replace(f"{path}.new", path)


def _check_hook(hooks: Hooks, hook: str, path: str, chain: list[str], environ: Mapping[str, str]) -> None:
    """No hook of the site's may stop running."""
    if os.path.lexists(path) and _SIGNATURE.encode() not in files.head(path, 256):
        raise Error(f"{path} is not mpilaunch's; choose another --dir, and pass it as --chain-{hook}")
    for chained in chain:
        is_executable = os.path.isfile(chained) and os.access(chained, os.X_OK)
        if not is_executable or os.path.realpath(chained) == os.path.realpath(path):
            raise Error(f"--chain-{hook}: {chained} must be the site's own executable hook")
    if chain:
        return
    if before := re.findall(_CHAINED, os.fsdecode(files.head(path, 2**16)), re.DOTALL):
        again = " ".join(f"--chain-{hook} {word}" for word in before)
        raise Error(
            f"{path} runs a hook of the site's, which would stop running; add {again}",
            f"to drop it, write --chain-{hook} /bin/true",
        )
    current = hooks.configured(hook, LocalMachine(environ))
    if current and current != path:
        setting = f"{hooks.configuration_name} has {hooks.settings[hook]}={current}"
        raise Error(f"{setting}, which would stop running; add --chain-{hook} {current}")


def _check_install(directory: str) -> None:
    check = [sys.executable, "-I", "-c", "import mpilaunch, yaml; print('importable')"]
    if "importable\n" not in (commands.output_of(check, {}, 60) or ""):
        raise Error(
            "the hooks cannot use PYTHONPATH or a user's packages; install mpilaunch into a virtual environment"
        )
    for path in (directory, sys.executable, os.path.dirname(mpilaunch.__file__)) if os.geteuid() == 0 else ():
        weak = files.not_roots(path)
        if weak:
            raise Error(
                f"root will run what is in {path}, but others can change {weak}; use a place that only root can"
            )
