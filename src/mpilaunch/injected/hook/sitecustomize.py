"""The hook in a rank's own Python, which tells mpilaunch of the exception that has ended the program.

It gets there through PYTHONPATH, and first of all takes itself out again, so the program and its children see the
variables and the sys.path that they would see bare. Then it only adds: exit handlers, and descriptors above 200.
It replaces nothing, since every stand-in for a part of Python is found out by some library. plan/python.py says who
gets it. It must load in any Python, and import as little as it can.
"""

import os
import sys

# MPILAUNCH_HOOK lists what is wanted of it, with commas in between.
VARIABLE = "MPILAUNCH_HOOK"
EXCEPTION = "exception"  # pass a fatal exception up to the nearest mpilaunch
RANK = "rank"  # keep what the watch needs of a rank
ABORT = "abort"
OUR_TRACER, ANY_TRACER = "our-tracer", "any-tracer"
LAUNCHER = "launcher"  # this Python is the launcher, and its children are the ranks
WAS_EMPTY = "was-empty"  # PYTHONPATH was set, to nothing
AGENT = "agent="  # before the pid of an agent that is not among this process's ancestors

DIRECTORY = os.path.dirname(os.path.abspath(__file__))
_FIRST_DESCRIPTOR = 200  # clear of the job's own numbers
_LONGEST_TEXT, _MOST_CAUSES, _MOST_FRAMES = 2000, 4, 40
_LONGEST_TRACEBACK = 16000
_SHORTEST_SECRET = 4
_PASSED_UP_BYTES = 2**18
_PR_SET_PTRACER = 0x59616D61
_FIRST_ARGUMENTS = list(getattr(sys, "argv", ()))  # a program may take out those that it has parsed


def path_without_hook(listed, wanted, directory):  # type: (str, list[str], str) -> str | None
    """Return PYTHONPATH as it was before that directory was added. None means that it was not set."""
    entries = [entry for entry in listed.split(":") if entry != directory]
    return ":".join(entries) if entries or WAS_EMPTY in wanted else None


def _leave_environment():  # type: () -> list[str]
    """Return what is wanted of this process."""
    wanted = os.environ.pop(VARIABLE, "").split(",")
    if LAUNCHER in wanted:
        os.environ[VARIABLE] = ",".join(word for word in wanted if word != LAUNCHER)
        return []
    original = path_without_hook(os.environ.pop("PYTHONPATH", DIRECTORY), wanted, DIRECTORY)
    if original is not None:
        os.environ["PYTHONPATH"] = original
    return wanted


def _memory_file(name):  # type: (str) -> int
    if hasattr(os, "memfd_create"):
        return _moved_up(os.memfd_create(name))
    import ctypes  # conda's Pythons lack that function

    return _moved_up(ctypes.CDLL(None).memfd_create(name.encode(), 1))


def _moved_up(low):  # type: (int) -> int
    import fcntl

    try:
        return fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR)
    finally:
        os.close(low)


def _fatal_exception():  # type: () -> Any
    """Return the exception that has ended the program, if one has. pytest also sets sys.last_value, for its tests."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None or hasattr(sys, "ps1") or sys.flags.inspect:
        return None
    outermost = traceback.tb_frame
    is_program = outermost.f_back is None and outermost.f_code.co_name in ("<module>", "_run_module_as_main")
    return sys.last_value if is_program else None


def _describe(error):  # type: (BaseException) -> str
    text = str(error).strip()
    # Half of a secret would not be recognised, so only whole words stay.
    if type(error).__name__ == "ProcessRaisedException":  # PyTorch's, with a child's traceback, whose end matters most
        first, _, rest = text.partition("\n")
        text = first + "\n" + (rest[-_LONGEST_TRACEBACK:].partition("\n")[2])
    elif len(text) > _LONGEST_TEXT:
        text = text[:_LONGEST_TEXT].rpartition(" ")[0]
    return type(error).__name__ + (": " + text if text else "")


def _note(error):  # type: (BaseException | None) -> bytes
    """Return the line that processes/notes.py reads."""
    from time import time

    chain = []  # type: list[str]
    while error is not None and len(chain) < _MOST_CAUSES:
        chain.append(_describe(error))
        error = error.__cause__
    frames, traceback = [], sys.last_traceback  # type: (list[tuple[str, int]], Any)
    while traceback:
        frames.insert(0, (traceback.tb_frame.f_code.co_filename, traceback.tb_lineno))
        traceback = traceback.tb_next
    variables, arguments = _quoted_in("\n".join(chain))
    return (
        "\nnote " + ascii((os.getpid(), time(), chain, frames[:_MOST_FRAMES], variables, arguments)) + "\n"
    ).encode()


def _quoted_in(text):  # type: (str) -> tuple[dict[str, str], list[str]]
    """Return the variables and arguments of which the text may have a part, so that their secrets can be hidden.

    The mpilaunch that reads the note may know none of them: it may stand in front of a daemon on another node, and
    the program may have read a .env file.
    """

    def is_quoted(value):  # type: (str) -> bool
        # Importing `re` could run a file of the user's that has the name of one of its modules.
        runs = "".join(char if char.isalnum() else " " for char in value).split()
        parts = [run for run in runs if len(run) >= _SHORTEST_SECRET]
        parts += [value, value.partition("=")[2], value.rpartition("@")[0].rpartition(":")[2]]
        return any(part and part in text for part in parts)

    arguments = []  # type: list[str]
    words = _FIRST_ARGUMENTS + ([] if sys.argv == _FIRST_ARGUMENTS else [str(word) for word in sys.argv])
    for at, word in enumerate(words):
        # Only an option or a name makes a word a secret, so a list of thousands of files stays out of the note.
        is_named = "=" in word or ":" in word or any(before.startswith("-") for before in words[max(at - 2, 0) : at])
        if is_named and is_quoted(word):
            arguments += words[max(at - 2, 0) : at + 1]
            arguments.append("")  # so that it names nothing that follows
    variables = {name: value for name, value in os.environ.items() if is_quoted(value)}
    return variables, arguments


def _on_fatal_exception(act):  # type: (Callable[[BaseException], None]) -> None
    """Exit handlers run before mpi4py calls MPI_Finalize, in which a failed rank may wait for ever."""
    import atexit

    pid = os.getpid()

    def at_exit():  # type: () -> None
        try:
            error = _fatal_exception()
            if error is not None and os.getpid() == pid:
                act(error)
        except Exception:
            pass

    atexit.register(at_exit)


def _keep_notes():  # type: () -> None
    """mpilaunch holds this file open, and so can read it after the rank has died."""
    notes = _memory_file("mpilaunch-notes")
    identity = os.fstat(notes)

    def write(error):  # type: (BaseException) -> None
        # The program may have closed the file, and reused its number.
        if os.path.samestat(os.fstat(notes), identity) and not isinstance(error, KeyboardInterrupt):
            os.write(notes, _note(error))

    _on_fatal_exception(write)
    if "PMI_RANK" in os.environ:
        # This pipe closes at our death, before the launcher's connection does: the highest descriptor goes first.
        unused, lifeline = os.pipe()
        os.close(unused)
        lifeline = _moved_up(lifeline)
        os.write(notes, ("lifeline " + str(lifeline) + " " + str(os.fstat(lifeline).st_ino) + "\n").encode())


def _keep_variables():  # type: () -> None
    """They tell mpilaunch which rank this is, and setproctitle overwrites those that /proc shows."""
    with open("/proc/self/environ", "rb") as variables:
        block, copy = variables.read(), _memory_file("mpilaunch-variables")
    if os.write(copy, block) < len(block):  # under `ulimit -f`; a part would mislead
        os.close(copy)


def _ancestors():  # type: () -> Iterator[tuple[int, bytes]]
    """Yield their pids and names, the nearest first."""
    pid = os.getppid()
    while pid > 0:
        try:
            with open("/proc/" + str(pid) + "/stat", "rb") as stat:
                head, _, tail = stat.read().rpartition(b") ")
        except OSError:  # other users' processes may be hidden
            return
        yield pid, head.partition(b"(")[2]
        pid = int(tail.split()[1])


def _exceptions_file(agents):  # type: (list[int]) -> str
    for pid in agents + [ancestor for ancestor, _ in _ancestors()]:
        directory = "/proc/" + str(pid) + "/fd/"
        for name in os.listdir(directory) if os.access(directory, os.R_OK) else ():
            try:
                if os.readlink(directory + name).startswith("/memfd:mpilaunch-exceptions"):
                    return directory + name
            except OSError:  # it has been closed meanwhile
                pass
    return ""


def _pass_up(error, agents):  # type: (BaseException, list[int]) -> None
    """Add the note to a file in the memory of the nearest mpilaunch above, which may not have seen this process."""
    if isinstance(error, KeyboardInterrupt) or os.path.samestat(os.fstat(2), os.stat(os.devnull)):
        return
    with open(_exceptions_file(agents), "ab", buffering=0) as file:
        if file.tell() > _PASSED_UP_BYTES:  # only the latest are read
            file.truncate(0)
        file.write(_note(error))


def _group():  # type: () -> str
    """Return whether the program has ever joined torch.distributed. Raises an error where that cannot be told.

    These variables outlast destroy_process_group(), which nothing public does.
    """
    state = vars(sys.modules["torch.distributed.distributed_c10d"])
    accelerate = sys.modules.get("accelerate.state")
    is_only_process = accelerate and accelerate.PartialState._shared_state.get("num_processes") == 1
    if state["_backend"] in (None, "undefined") and state["_default_pg_init_method"] is None:
        return "none" if is_only_process or _has_been_made(sys.modules["torch.optim"].Optimizer) else "unneeded"
    return "ignored" if is_only_process else "joined"


def _has_been_made(optimizer):  # type: (type) -> bool
    """PyTorch marks the `step` of a class of optimizers when the first of them is made."""
    is_marked = hasattr(vars(optimizer).get("step"), "hooked")
    return is_marked or any(map(_has_been_made, optimizer.__subclasses__()))


def _tell_of_group(agents):  # type: (list[int]) -> None
    """A short job may join and leave again without being seen from outside."""
    import atexit

    pid = os.getpid()

    def at_exit():  # type: () -> None
        try:
            line = "\ngroup " + str(pid) + " " + _group() + "\n"
            if os.getpid() == pid:
                with open(_exceptions_file(agents), "ab", buffering=0) as file:
                    file.write(line.encode())
        except Exception:
            pass

    atexit.register(at_exit)


def _admit_tracer(anyone, agents):  # type: (bool, list[int]) -> None
    """Under Yama's mode 1 only an ancestor may read a process, and mpilaunch reads stacks through a helper of its own.

    So name mpilaunch, which admits its descendants too. An MPI library that admits everyone does so later, and wins.
    """
    with open("/proc/sys/kernel/yama/ptrace_scope", "rb") as scope:
        if scope.read().strip() != b"1":
            return
    tracers = [-1] if anyone else agents or [pid for pid, name in _ancestors() if name == b"mpilaunch"]
    if tracers:
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PTRACER, ctypes.c_ulong(tracers[-1]), 0, 0, 0)


def abort_on_exception():  # type: () -> None
    """Have mpi4py call MPI_Abort at exit, in place of MPI_Finalize. `sys.exit` is no exception in this sense."""

    def abort(error):  # type: (BaseException) -> None
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_initialized() and not mpi.Is_finalized() and mpi.COMM_WORLD.Get_size() > 1:
            from mpi4py.run import set_abort_status

            set_abort_status(error)

    _on_fatal_exception(abort)


def _install(wanted):  # type: (list[str]) -> None
    agents = [int(word[len(AGENT) :]) for word in wanted if word.startswith(AGENT)]
    steps = [
        (EXCEPTION, lambda: _on_fatal_exception(lambda error: _pass_up(error, agents))),
        (EXCEPTION, lambda: _tell_of_group(agents)),
        (RANK, _keep_notes),
        (RANK, _keep_variables),
        (ABORT, abort_on_exception),
        (OUR_TRACER, lambda: _admit_tracer(False, agents)),
        (ANY_TRACER, lambda: _admit_tracer(True, agents)),
    ]  # type: list[tuple[str, Callable[[], None]]]
    for word, step in steps:
        try:
            if word in wanted and sys.version_info[0] > 2:
                step()
        except Exception:  # this Python or this kernel lacks something
            pass


TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator  # noqa: F401
    from typing import Any  # noqa: F401

if __name__ == "sitecustomize":
    _install(_leave_environment())
    sys.path[:] = [entry for entry in sys.path if entry != DIRECTORY]
    sys.path_importer_cache.pop(DIRECTORY, None)
    # Run the sitecustomize that this one has hidden. If there is none, site.py gets the error that it would get bare.
    _this = sys.modules.pop(__name__)  # Python 2 empties a module that nobody holds
    __import__(__name__)
