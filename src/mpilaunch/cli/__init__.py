"""The command's entry point. It imports nothing until sys.path is safe, and then only what this call needs."""

import gc
import os
import sys

from mpilaunch import __version__

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def main() -> "NoReturn":
    if not sys.flags.isolated:
        # Under `python -m mpilaunch`, the job's PYTHONPATH and working directory may hold a yaml.py. They go last
        # rather than away, since a modulefile may provide our own dependencies through PYTHONPATH.
        listed = os.environ.get("PYTHONPATH")
        theirs = {"", *map(os.path.abspath, listed.split(os.pathsep) if listed else ()), *sys.path[:1]}
        theirs.discard(os.path.dirname(os.__file__))
        sys.path.sort(key=theirs.__contains__)

    import signal

    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # which would print a traceback
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.disable()  # imports leave no garbage, and searching for it takes a twentieth of a launch
    words = sys.argv[1:]
    if words == ["--version"]:  # this is asked in front of every forwarded rank
        print(f"mpilaunch {__version__}")
        sys.exit(0)
    is_forwarded = bool(words) and words[0].partition("=")[0] == "--forwarded" and "--" in words[:-1]

    def load(module: str) -> None:
        """A broken install on another node must not cost the job."""
        try:
            __import__(module)
        except Exception:
            if is_forwarded:
                _exec_bare(words[words.index("--") + 1 :])
            raise

    load("mpilaunch.cli.early")
    from mpilaunch.cli import early

    early.main(words)
    load("mpilaunch.cli.dispatch")
    if is_forwarded:
        load("mpilaunch.cli.forwarded")
    from mpilaunch.cli import dispatch

    dispatch.main(words)


def _exec_bare(argv: list[str]) -> "NoReturn":
    import signal

    from mpilaunch.system import original_environ

    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores them, and the job would inherit that
        signal.signal(number, signal.SIG_DFL)
    os.execvpe(argv[0], argv, original_environ.restore(dict(os.environ)))
