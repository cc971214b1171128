"""Run by the job's own Python, for python.abort_on_exception and python.stacks.

It must load in any Python, and import nothing that the job would notice.
"""

import os
import sys


def _offer_stacks(number):  # type: (int) -> None
    """faulthandler works even while a rank waits inside MPI."""
    import faulthandler
    import fcntl

    if hasattr(os, "memfd_create"):
        low = os.memfd_create("mpilaunch-stack")
    else:  # conda's Pythons
        import ctypes

        low = ctypes.CDLL(None).memfd_create(b"mpilaunch-stack", 1)
    try:
        faulthandler.register(number, fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, 200))  # clear of the job's own numbers
    finally:
        os.close(low)


def abort_on_exception():  # type: () -> None
    """After an uncaught exception an mpi4py rank waits in MPI_Finalize for ranks that wait for it. This
    has it call MPI_Abort at exit instead. `sys.exit` never reaches an excepthook, so it changes nothing."""
    show = sys.excepthook

    def hook(kind, error, traceback):  # type: (type[BaseException], BaseException, Any) -> None
        show(kind, error, traceback)
        mpi = sys.modules.get("mpi4py.MPI")
        # Libraries call the hook for exceptions that the program survives.
        fatal = getattr(sys, "last_value", None) is error
        if not mpi or not fatal or hasattr(sys, "ps1") or sys.flags.inspect:
            return
        if mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
            from mpi4py.run import set_abort_status

            set_abort_status(error)

    sys.excepthook = hook


def _make_way():  # type: () -> None
    """Leave sys.path as it would have been, and run the sitecustomize that this one hides."""
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        if getattr(error, "name", __name__) != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)
        if os.environ.get("MPILAUNCH_ABORT"):
            abort_on_exception()
        try:  # noqa: SIM105 (contextlib would be one more import)
            _offer_stacks(int(os.environ["MPILAUNCH_STACKS"]))
        except Exception:
            pass


TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any  # noqa: F401

if __name__ == "sitecustomize":
    _make_way()
