"""The user's own processes that /proc does not show.

A process that runs under another group, as after `newgrp` or `sg`, may not be examined even by its own user.
If /proc is mounted with `hidepid`, it is not listed either.
"""

from __future__ import annotations

import os
import re

from mpilaunch.system import linux, processes


def may_exist() -> bool:
    options = re.findall(rb"^\S+ /proc proc (\S+)", linux.read("/proc/self/mounts"), re.M)
    return os.geteuid() != 0 and bool(options) and b"hidepid=" in options[-1]


def exists(pid: int) -> bool:
    """Signal 0 is never delivered, but the kernel says whether there is a process of ours to take it."""
    if pid <= 0 or processes.read(pid):
        return False
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError):
        return False
    return True


def may_be_alive(pid: int, start: int) -> bool:
    """For keeping things. A hidden process does not show its start time, so this is no ground for a signal."""
    return processes.is_alive(pid, start) or exists(pid)


def is_of_another_group(pid: int) -> bool:
    found = re.search(rb"\nGid:\s+(\d+)", linux.read(f"/proc/{pid}/status"))
    return found is not None and os.geteuid() != 0 and int(found[1]) != os.getegid()
