"""What each fatal signal means, and what can be done about it."""

from __future__ import annotations

import signal
from typing import NamedTuple


class Meaning(NamedTuple):
    cause: str
    fix: str = ""


DEBUG_PYTHON = "run it again with PYTHONFAULTHANDLER=1, which shows the Python line"
DEBUG_COMPILED = "build it with -g, and run it under gdb"
_REBUILD = "build it on the node that runs it, or without -march=native; for a package, take a more generic build"
FATAL = {
    signal.SIGSEGV: Meaning("it touched memory that is not its own", DEBUG_COMPILED),
    signal.SIGBUS: Meaning(
        "it touched a mapped file that is cut short, or has no room",
        "look at `df /dev/shm`, and at whether its program, libraries or data were replaced while it ran",
    ),
    signal.SIGILL: Meaning("it was probably built for another processor", _REBUILD),
    signal.SIGFPE: Meaning("it divided by zero", DEBUG_COMPILED),
    signal.SIGABRT: Meaning("it gave up, and may have said why"),
    signal.SIGKILL: Meaning("someone, or the kernel, killed it"),
    signal.SIGXCPU: Meaning("it used more CPU time than `ulimit -t` allows", "raise that limit, or use a compute node"),
    signal.SIGXFSZ: Meaning("it wrote a larger file than `ulimit -f` allows", "raise that limit"),
    signal.SIGSYS: Meaning("a seccomp filter forbade a system call"),
}


def fix_for(number: int, *, is_python: bool) -> str:
    fix = FATAL[signal.Signals(number)].fix
    return DEBUG_PYTHON if is_python and fix == DEBUG_COMPILED else fix
