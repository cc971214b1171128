"""mpilaunch with a fault in one function: faulty.py MODULE:FUNCTION raise|stall ARGUMENT...

With the argument `sanitize` it is a program that calls mpilaunch.sanitize().
"""

import importlib
import sys
import threading

import mpilaunch
from mpilaunch import cli

target, kind = sys.argv[1:3]
del sys.argv[1:3]


def fault(*arguments, **options):
    if kind == "raise":
        raise RuntimeError("as ordered")
    # Waiting for the whole deadline would only take time. Outside a step that has one, this hangs for good.
    threading.current_thread().seconds_left = 0
    threading.Event().wait()


module, function = target.split(":")
owner = importlib.import_module(module if module == "os" else f"mpilaunch.{module}")
assert hasattr(owner, function), target
setattr(owner, function, fault)
if sys.argv[1:] == ["sanitize"]:
    mpilaunch.sanitize()
    print("ran")
    sys.exit(3)
cli.main()
