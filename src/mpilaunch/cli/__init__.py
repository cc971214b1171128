"""The command's entry point. It imports nothing until sys.path is safe."""

import gc
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> "NoReturn":
    # The job's PYTHONPATH and working directory may hold a yaml.py. They go last rather than away,
    # since a modulefile may provide our own dependencies through PYTHONPATH.
    listed = os.environ.get("PYTHONPATH")
    theirs = {"", *map(os.path.abspath, listed.split(os.pathsep) if listed else ()), *sys.path[:1]}
    theirs.discard(os.path.dirname(os.__file__))
    sys.path.sort(key=theirs.__contains__)

    gc.disable()  # imports leave no garbage, and searching for it takes a twentieth of a launch
    from mpilaunch.cli import dispatch

    dispatch.main(sys.argv[1:])
