"""Writing the hook scripts. They stay valid for every later release, so they use only documented flags."""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Mapping, Sequence

import mpilaunch
from mpilaunch.errors import Error
from mpilaunch.inspection import library, slurm
from mpilaunch.system import files

SETTINGS = {"prolog": "Prolog", "task-prolog": "TaskProlog", "epilog": "Epilog"}
SECONDS = {"prolog": 20, "task-prolog": 10, "epilog": 120}
_SIGNATURE = "# Written by `mpilaunch slurm install`; run that again to change it."
_CHAINED = r'\] \|\| (.+?) "\$@" \|\| status='  # the quoted path in a line that `script` wrote
_ADVICE = """
# slurmstepd loads hwloc before any hook runs, and hangs on a listener on ports 6000-6009.
# Put this in slurmd's own environment (/etc/default/slurmd or /etc/sysconfig/slurmd), and restart it:
#   HWLOC_COMPONENTS=-gl"""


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
    directory: str, options: Sequence[str], chains: Mapping[str, list[str]], environ: Mapping[str, str]
) -> list[str]:
    """Return what to put in slurm.conf."""
    paths = {hook: os.path.join(directory, hook) for hook in SETTINGS}
    _check(directory, paths, chains, environ)
    umask = os.umask(0o022)
    try:
        os.makedirs(directory, exist_ok=True)
        for hook, path in paths.items():
            # Slurm may run it at any moment, and half a script would drain the node.
            with open(
                f"{path}.new", "wb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW, 0o755)
            ) as file:
                file.write(os.fsencode(script(hook, options, chains[hook])))
            os.replace(f"{path}.new", path)
    finally:
        os.umask(umask)
    lines = [f"{SETTINGS[hook]}={path}" for hook, path in paths.items()]
    return ["# In slurm.conf, in place of any lines with these keys:", *lines, *_ADVICE.split("\n")]


def _check(directory: str, paths: dict[str, str], chains: Mapping[str, list[str]], environ: Mapping[str, str]) -> None:
    if any(char.isspace() or char in "#*?[" for char in directory):
        raise Error(f"slurm.conf cannot name '{directory}'; choose a path without spaces or wildcards")
    for hook, path in paths.items():
        if os.path.lexists(path) and _SIGNATURE.encode() not in files.head(path, 256):
            raise Error(f"{path} is not mpilaunch's; choose another --dir, and pass it as --chain-{hook}")
        for chained in chains[hook]:
            if not (os.path.isfile(chained) and os.access(chained, os.X_OK)) or os.path.realpath(
                chained
            ) == os.path.realpath(path):
                raise Error(f"--chain-{hook}: {chained} must be the site's own executable hook")
        before = re.findall(_CHAINED, os.fsdecode(files.head(path, 2**16)), re.DOTALL)
        if before and not chains[hook]:
            again = " ".join(f"--chain-{hook} {word}" for word in before)
            raise Error(
                f"{path} runs a hook of the site's, which would stop running; add {again}",
                f"to drop it, write --chain-{hook} /bin/true",
            )
        current = slurm.setting(slurm.configuration("", environ), SETTINGS[hook])
        if current and current != path and not chains[hook]:
            raise Error(
                f"slurm.conf has {SETTINGS[hook]}={current}, which would stop running; add --chain-{hook} {current}"
            )
    check = [sys.executable, "-I", "-c", "import mpilaunch, yaml; print('importable')"]
    if "importable\n" not in (library.output_of(check, {}, 60) or ""):
        raise Error(
            "the hooks cannot use PYTHONPATH or a user's packages; install mpilaunch into a virtual environment"
        )
    for path in (directory, sys.executable, os.path.dirname(mpilaunch.__file__)) if os.geteuid() == 0 else ():
        weak = files.not_roots(path)
        if weak:
            raise Error(
                f"root will run what is in {path}, but others can change {weak}; use a place that only root can"
            )
