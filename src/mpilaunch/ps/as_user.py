"""Root's look into another user's job, taken with that user's rights.

A job's processes decide which files are read for their stacks, and which nodes are asked. Root must trust neither.
"""

from __future__ import annotations

import os
import pwd
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress

from mpilaunch.system import files

_SECONDS = 60
_KEPT = ("PATH", "LANG", "SLURM_CONF")


def output_of(uid: int, words: Sequence[str], environ: Mapping[str, str]) -> str:
    """What mpilaunch prints for that user; empty if it fails. The user could have tampered with it."""
    with suppress(KeyError, OSError, subprocess.SubprocessError):
        user = pwd.getpwuid(uid)
        done = subprocess.run(
            [files.own_command(), *words],
            env={**{name: environ[name] for name in _KEPT if name in environ}, "HOME": user.pw_dir},
            user=uid,
            group=user.pw_gid,
            extra_groups=os.getgrouplist(user.pw_name, user.pw_gid),
            cwd="/",
            start_new_session=True,  # away from root's terminal
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_SECONDS,
        )
        return os.fsdecode(done.stdout)
    return ""
