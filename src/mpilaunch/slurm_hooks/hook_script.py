"""The text of a hook's shell script: writing it, and reading it back.

An installed script stays valid for every later release, so it uses only documented flags. It is read back from
its commands and not from a comment, since earlier releases wrote none.
"""

from __future__ import annotations

import os
import re
import shlex
import sys
from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from mpilaunch.slurm_hooks import hook_failures, job_tmpdir
from mpilaunch.system import files

# A step that waits for a node's prolog fails after Slurm's MessageTimeout, which is 10 s by default.
SECONDS = {"prolog": 6, "task-prolog": 10, "epilog": 120}
_START_SECONDS = 2
_SIGNATURE = "# Written by `mpilaunch slurm install`; run that again to change it."
_WORD = r"(?:'[^']*'|\"'\"|[^\s'\"])+"  # as shlex.quote writes one
_CHAINED = rf'\] \|\| (?:matching )?({_WORD}) "\$@" \|\| status='
_COMMAND = rf"({_WORD}) -I -m mpilaunch slurm [\w-]+((?: {_WORD})*?) </dev/null"

# As Slurm runs a pattern: in reverse order, until one fails. This script itself may be among the matches.
_MATCHING = """\
matching() (IFS=; LC_ALL=C; in_reverse $1)
in_reverse() {
  [ $# != 0 ] || return 0
  (shift; in_reverse "$@") && { [ ! -e "$1" ] || [ "$1" -ef "$0" ] || "$1"; }
}"""

# A job that was submitted from inside another has that job's private TMPDIR, which does not last and is not on its
# nodes. This is undone in the shell, so that it also holds where mpilaunch is broken, only logs or is switched off.
_FORGET_TMPDIR = """\
case $TMPDIR in */mpilaunch-[0-9]*/????????????.tmp)
  read -r parent </proc/$PPID/cmdline
  case "$parent step ${SLURM_STEP_ID:--}" in "slurmstepd: [$SLURM_JOB_ID.batch"*|*" step -"*)
    TMPDIR=/tmp; echo export TMPDIR=/tmp
  esac
esac 2>/dev/null"""

# mpilaunch logs its own trouble and exits 0, so any other status means that it did not start, or was killed.
_REPORT = """\
report() (
  PATH=/usr/bin:/bin
  text() {{ printf %s "$1" | tail -n 1 | tr -cd ' -~' | tr '"\\\\' "'/" | cut -c 1-300; }}
  line=$(printf '{{"version": 1, "time": "%s", "host": "%s", "by": "{hook}", "event": "failure", ' \\
    "$(date -u +%Y-%m-%dT%H:%M:%SZ)" "$(text "$(uname -n)")"
  printf '"user": "%s", "job": "%s", "message": "failed: mpilaunch did not start or finish (status %s): %s"}}' \\
    "$(text "$SLURM_JOB_USER")" "$(text "$SLURM_JOB_ID")" "$1" "$(text "$said")")
{destinations}
) >/dev/null 2>&1"""
_COUNT = f'  umask 022; mkdir -p {job_tmpdir.RUN} && echo "$(date +%s) {{hook}}" >>"{hook_failures.PREFIX}$(uname -n)"'
_TO_FILE = """\
  log={log}; umask 027
  [ ! -h "$log" ] && {{ [ ! -e "$log" ] || {{ [ -f "$log" ] && [ -O "$log" ]; }}; }} && printf '%s\\n' "$line" >>"$log" ||"""  # noqa: E501
_TO_SYSLOG = '  timeout 2 logger -t mpilaunch -p daemon.err -- "$line"'


class InstalledHook(NamedTuple):
    python: str
    options: list[str]
    chained: list[str]
    reports_failures: bool
    kill_seconds: int | None  # after which it ends a Python that hangs


def seconds(hook: str, time_limit: int | None) -> int:
    """How long a hook may work. Half of the scheduler's limit is left for the site's own hooks."""
    if time_limit is None:
        return SECONDS[hook]
    return max(min(SECONDS[hook], time_limit // 2 - _START_SECONDS), 1)


def is_pattern(path: str) -> bool:
    return any(char in path for char in "*?[") and not os.path.lexists(path)


def names(entry: str, path: str) -> bool:
    """Whether a file's name, or a pattern, in a configuration leads to that path."""
    directory, name = os.path.split(entry)
    if not is_pattern(entry):
        return os.path.realpath(entry) == os.path.realpath(path)
    matches = [os.path.join(directory, entry) for entry in files.entries(directory) if fnmatchcase(entry, name)]
    is_matched = entry.count("/") == path.count("/") and fnmatchcase(path, entry)
    return is_matched or os.path.realpath(path) in map(os.path.realpath, matches)


def text(hook: str, options: Sequence[str], chained: Sequence[str], time_limit: int | None) -> str:
    timeout = files.which("timeout", {"PATH": "/usr/bin:/bin"})
    # The hook keeps its own time; this is for an interpreter that hangs before it has started.
    limit = [timeout, "-s", "KILL", str(seconds(hook, time_limit) + _START_SECONDS)] if timeout else []
    command = shlex.join([*limit, sys.executable, "-I", "-m", "mpilaunch", "slurm", hook, *options])
    theirs = [
        f'[ "$status" != 0 ] || {"matching " if is_pattern(path) else ""}{shlex.quote(path)} "$@" || status=$?'
        for path in chained
    ]
    if hook == "task-prolog":
        # Slurm reads its stderr as commands too. The site's exports must come last to win.
        ours = f"{{ said=$( {command} </dev/null 2>&1 >&3 3>&-) || report $?; }} 3>&1 2>/dev/null"
        # Where sh is bash, it takes its options from the job's SHELLOPTS.
        steps = ["set +eu", _FORGET_TMPDIR, ours, *theirs]
        destinations = [_TO_SYSLOG]
    else:
        # The site's epilog must come first, while the job's files are there. Its prolog may mount the disk.
        steps = [*theirs, f"{{ said=$( {command} </dev/null 2>&1 >/dev/null) || report $?; }} 2>/dev/null"]
        logs = [_TO_FILE.format(log=shlex.quote(path)) for name, path in zip(options, options[1:]) if name == "--log"]
        destinations = [_COUNT.format(hook=hook), *logs, _TO_SYSLOG]
    functions = [_REPORT.format(hook=hook, destinations="\n".join(destinations))]
    if any(map(is_pattern, chained)):
        functions.append(_MATCHING)
    return "\n".join(["#!/bin/sh", _SIGNATURE, *functions, "status=0", *steps, 'exit "$status"', ""])


def read(path: str) -> InstalledHook | None:
    """None unless some version of `install` wrote the file."""
    script = os.fsdecode(files.head(path, 2**16))
    if _SIGNATURE not in script[:256]:
        return None
    chained = [shlex.split(word)[0] for word in re.findall(_CHAINED, script)]
    command = re.search(_COMMAND, script.partition("\nstatus=0\n")[2])
    python, *options = shlex.split(command[1] + command[2]) if command else [""]
    limit = re.search(r"/timeout -s KILL (\d{1,9}) ", script)
    return InstalledHook(python, options, chained, "report $?" in script, int(limit[1]) if limit else None)
