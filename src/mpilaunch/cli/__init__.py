"""The command's entry point. It imports nothing until sys.path is safe, and then only what this call needs."""

import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn


def main() -> "NoReturn":
    load()()


def load() -> "Callable[[], NoReturn]":
    """Return what runs the command. For a rank that takes the node's plan, this does not return."""
    if not sys.flags.isolated:
        # Under `python -m mpilaunch`, the job's PYTHONPATH and working directory may hold a yaml.py. They go last
        # rather than away, since a modulefile may provide our own dependencies through PYTHONPATH.
        listed = os.environ.get("PYTHONPATH")
        theirs = {"", *map(os.path.abspath, listed.split(os.pathsep) if listed else ()), *sys.path[:1]}
        theirs.discard(os.path.dirname(os.__file__))
        sys.path.sort(key=theirs.__contains__)
    gc.disable()  # imports leave no garbage, and searching for it takes a twentieth of a launch

    from mpilaunch.front import rank

    rank.main(sys.argv[1:])

    from mpilaunch.cli import dispatch

    return dispatch.load(sys.argv[1:])
