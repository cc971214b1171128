"""Where ranks are: from samples of their main threads to frames, and the call that each one waits in."""

from __future__ import annotations

import base64
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mpilaunch.model.watch import Activity, Frame, RankView
from mpilaunch.processes import waits
from mpilaunch.processes.notes import INSTALLED_FILES, LIBRARY_ROOT
from mpilaunch.state.cache import Cache
from mpilaunch.system import commands, files, linux, memory, processes, threads

_SPIN_SECONDS = 0.05
_TURN_SECONDS = 3
_KERNEL_LOOKS, _KERNEL_TICKS = 40, 25
_HELPER_SECONDS, _HELPER_SECONDS_EACH = 20, 1
_FRAMES = 24
_MPI_CALL = re.compile(r"(?:P?MPIX?_|p?mpi_(?=\w+_$)|ompi_mpi_(?=finalize))([A-Za-z]\w*?)(?:_c|_f08(?:ts)?)?_*")
# The calls that wait for other ranks. In any other, such as Test, Get or File_write, a rank may well be working.
_WAITING = re.compile(
    r"(?:Send|[SR]send|Recv|Mrecv)(?!_init)|Probe|Mprobe|Wait|Barrier|Bcast|All(?!oc)|Gather|Scatter|Reduce(?!_local)"
    r"|Scan|Exscan|Neighbor_|Comm_(?:accept|connect|join|spawn|dup|split|create|disconnect|free)|Intercomm_"
    r"|Cart_(?:create|sub)|(?:Dist_g|G)raph_create|Win_(?:fence|wait|start|lock|create|allocate|free)"
    r"|Lookup_name|Init(?:_thread)?$|Finalize$|MPI$"
)
_MPI_LIBRARIES = re.compile(r"/(?:libmpi|libopen-pal|libopen-rte|mca_|libpmi|libuc[pts]\b|libfabric|libpsm)[^/]*$")
# What MPI calls while it waits: the system's libraries, libfabric's providers, UCX's modules and the fabrics' drivers.
_BENEATH_MPI = re.compile(
    r"/(?:libc[.-]|libpthread|librt[.-]|libevent|ld-linux|lib[\w.-]+-fi[.-]|libuc[ctsm][._-]|libibverbs|librdmacm"
    r"|libmlx\d|libefa|libcxi|libhfi|libhcoll|libocoms|hmca_|libsharp|libxpmem|libportals)[^/]*$|^\[vdso"
)
_FINALIZING = re.compile(r"^(?:Py_FinalizeEx|Py_Exit|MPI\w*_[Ff]inalize\w*)$")
_INTERPRETER = re.compile(r"/(?:lib)?python\d[^/]*$")
_FRAMEWORK_FILES = re.compile(r"/torch/(?:distributed/(?!checkpoint/|elastic/)|nn/parallel/)")
_FRAMEWORK_WAITS = re.compile(r"c10d.*(?:Work|Reducer).*(?:wait|finalize_backward)")
_FRAMEWORK_START = "init_process_group"
# What comes before a module's own path says nothing of it: an environment may well be called "torch".
_BEFORE_MODULE = re.compile(f"^.*(?:{LIBRARY_ROOT})")
# These run a thread's function for whoever has started it.
_THREAD_RUNNERS = re.compile(
    r"threading\.py|concurrent/futures/thread\.py|multiprocessing/pool\.py|decorator(?:\.py|/)|<decorator-gen"
    r"|ipykernel/ipkernel\.py|sentry_sdk/integrations/|debugpy/.*/pydev_monkey\.py"
)
# These libraries' threads log, monitor or pass data on. They never call the program to send a message.
_BACKGROUND_FILES = re.compile(
    r"(?:IPython|clearml|comet_ml|debugpy|ipykernel|logging|loguru|(?:joblib/externals/)?loky|mlflow|multiprocessing"
    r"|neptune|opentelemetry|rich|sentry_sdk|tensorboardX?|torch/(?:_inductor|profiler|utils)|tqdm|wandb)/"
    r"|concurrent/futures/process\.py"
)
_STARTS = ("_start", "__libc_start_main", "__libc_start_call_main")
_FORBIDDEN = "stacks cannot be read: ptrace is forbidden by seccomp or Yama (for its mode 1, see watch.any_tracer)"
_NCCL_THREADS = "pt_nccl"  # how PyTorch names its watchdogs
_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # the first one that is set counts
_ON = "PyTorch's flight recorder knows NCCL's collectives: once NCCL times out, give its dumps to torchfrtrace"
_OFF = "PyTorch's flight recorder would know NCCL's collectives, but {}=0 switches it off"


class Stack(NamedTuple):
    activity: Activity
    call: str = ""
    where: str = ""
    frames: tuple[Frame, ...] = ()
    may_wake: bool = False


class Stacks(NamedTuple):
    by_pid: dict[int, Stack]
    remarks: list[str]  # on what could not be had
    lacks_ptrace: bool


class _NativeFrame(NamedTuple):
    """As injected/unwind.py prints it."""

    function: str
    source: str
    line: int
    library: str


class _Caught(NamedTuple):
    activity: Activity  # as far as the scheduler shows it
    sample: threads.Sample | None = None
    stays_asleep: bool = False
    is_forbidden: bool = False


def may_all_wait(pids: Sequence[int]) -> bool:
    """A look that costs next to nothing: false if one of them is seen to run code that is not MPI's."""
    for pid in pids:
        caught = _catch([pid])[pid]
        if caught.activity is Activity.STOPPED:
            return False
        if caught.activity is Activity.WORKING and not caught.is_forbidden:
            at = caught.sample.program_counter if caught.sample else 0
            path = next((mapping.path for mapping in memory.mappings(pid) if mapping.start <= at < mapping.end), "")
            if not _is_mpi_or_beneath(path):
                return False
    return True


def _is_mpi_or_beneath(library: str) -> bool:
    return bool(_MPI_LIBRARIES.search(library) or _BENEATH_MPI.search(library))


def read(pids: Sequence[int]) -> Stacks:
    caught = _catch(pids)
    unwound = _unwind(caught)
    remarks = [remark for stack in unwound.values() for remark in stack["remarks"]]
    lacks_ptrace = any(sample.is_forbidden for sample in caught.values())
    if lacks_ptrace:
        remarks.append(_FORBIDDEN)
    found = {}
    for pid in pids:
        own = unwound.get(pid, {})
        stack = _interpret(pid, caught[pid], own)
        found[pid] = stack._replace(may_wake=_may_wake(pid, stack, own))
    return Stacks(found, list(dict.fromkeys(remarks)), lacks_ptrace)


def _may_wake(pid: int, stack: Stack, unwound: Mapping[str, Any]) -> bool:
    # mpi4py finalizes after the interpreter has shut down. Its daemon threads are still there, but never run again.
    if stack.call == "Finalize" and not unwound.get("python") and _has_interpreter(pid):
        return False
    theirs = _programs_threads(unwound["threads"]) if "threads" in unwound else threads.in_executable(pid)
    return threads.one_will_wake(pid, theirs)


def python_frames(pids: Sequence[int]) -> dict[int, tuple[Frame, ...]]:
    """Return the main threads' frames of those that run Python. None of them is stopped."""
    unwound = _unwind({pid: _Caught(Activity.UNKNOWN) for pid in pids if _has_interpreter(pid)})
    return {pid: tuple(_shortened([Frame(*frame) for frame in found["python"]])) for pid, found in unwound.items()}


def _shortened(frames: list[Frame]) -> list[Frame]:
    return frames if len(frames) <= _FRAMES else [*frames[: _FRAMES // 2], Frame("..."), *frames[-_FRAMES // 2 :]]


def _programs_threads(files_of: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the Python threads that run the program's code, or may call it, as a timer or an event loop does."""
    return [tid for tid, names in files_of.items() if names and not _is_background(names)]


def _is_background(names: Sequence[str]) -> bool:
    """A thread belongs to its outermost function. Any thread may be passing through a logger or a queue."""
    modules = [_BEFORE_MODULE.sub("", name) for name in names]
    owner = next((module for module in modules if not _THREAD_RUNNERS.match(module)), "")
    return all(map(INSTALLED_FILES.search, names)) and bool(_BACKGROUND_FILES.match(owner))


def _catch(pids: Sequence[int]) -> dict[int, _Caught]:
    """Watchers take turns: to one of them, a rank that another stops for a moment would seem to sleep."""
    with Cache.existing().turn(["catching ranks"], _TURN_SECONDS):
        return _catch_alone(pids)


def _catch_alone(pids: Sequence[int]) -> dict[int, _Caught]:
    before = {pid: threads.status(pid) for pid in pids}
    in_kernel = _working_in_kernel(pids)
    caught = {}
    for pid in pids:
        now = threads.status(pid)
        is_steady = now.sleeps == before[pid].sleeps and now.state == before[pid].state
        spins = is_steady and now.state == "R"
        activity = Activity.WORKING if spins or now.state == "D" else Activity.SLEEPING
        if now.state in "Tt" or now.is_traced:
            caught[pid] = _Caught(Activity.STOPPED)
        elif spins and pid in in_kernel:
            caught[pid] = _Caught(activity)
        else:
            try:
                caught[pid] = _Caught(activity, threads.sample(pid, spins=spins), is_steady and now.state == "S")
            except OSError:
                caught[pid] = _Caught(activity, is_forbidden=True)
    return caught


def _working_in_kernel(pids: Sequence[int]) -> set[int]:
    """Those whose time all goes into long system calls. A stop would make such a read or write return early."""
    before = {pid: threads.ticks(pid) for pid in pids}
    left, system = set(pids), dict[int, int]()
    for _ in range(_KERNEL_LOOKS):
        time.sleep(_SPIN_SECONDS)
        left = {pid for pid in left if threads.status(pid).state == "R" and threads.ticks(pid).user == before[pid].user}
        system = {pid: threads.ticks(pid).system - before[pid].system for pid in left}
        if all(ticks >= _KERNEL_TICKS for ticks in system.values()):
            break
    return {pid for pid, ticks in system.items() if ticks > 2}  # with fewer, it has hardly been given the CPU


def _unwind(caught: Mapping[int, _Caught]) -> dict[int, dict[str, Any]]:
    """A helper does it, since a crash in a library that reads debug information must not take the job with it."""
    samples = []
    for pid, each in caught.items():
        sample = each.sample or threads.Sample(0, {}, {})
        stack = {address: base64.b64encode(page).decode() for address, page in sample.stack.items()}
        samples.append({**sample._asdict(), "pid": pid, "stack": stack, "is_python": _has_interpreter(pid)})
    # Without the user's variables, it cannot be told to fetch debug information over the network.
    argv = files.own_python("from mpilaunch.injected import unwind; unwind.main()")
    timeout = _HELPER_SECONDS + _HELPER_SECONDS_EACH * len(samples)
    output = commands.output_of(argv, {}, timeout, json.dumps(samples).encode()) if samples else ""
    lines = [json.loads(line) for line in (output or "").splitlines() if line.startswith('{"pid"')]
    return {line["pid"]: line for line in lines}


def _has_interpreter(pid: int) -> bool:
    return _runs_python(pid) or b"/libpython" in processes.maps(pid)


def _runs_python(pid: int) -> bool:
    return "python" in os.path.basename(linux.read_link(f"/proc/{pid}/exe"))


def _interpret(pid: int, caught: _Caught, unwound: Mapping[str, Any]) -> Stack:
    python = [Frame(*fields) for fields in unwound.get("python", ())]
    native = [_NativeFrame(*fields) for fields in unwound.get("native", ())]
    depth, call = _communication_call(native, python)
    if python:
        frames = python
    elif call:
        # A Python rank that waits in MPI_Finalize has left its program, and the interpreter's frames say nothing.
        frames = _from_main([frame for frame in native[:depth] if not _INTERPRETER.search(frame.library)])
    else:
        frames = _from_main(native)
    programs_own = [frame for frame in frames if frame.line and not INSTALLED_FILES.search(frame.file)]
    where = programs_own[-1].place if programs_own else ""
    frames = _shortened(frames)
    if caught.activity is Activity.STOPPED:
        return Stack(Activity.STOPPED, "", where, tuple(frames))
    if call and _WAITING.match(call):
        return Stack(Activity.WAITING, call, where, (*frames, Frame(f"MPI_{call}" if call != "MPI" else call)))
    # A framework's call returns at once unless it sleeps, so only a thread that stays asleep there is waiting.
    in_framework = bool(python and _FRAMEWORK_FILES.search(python[-1].file))
    if caught.stays_asleep and (in_framework or any(_FRAMEWORK_WAITS.search(frame.function) for frame in native)):
        call = python[-1].function if in_framework else "wait"
        is_starting = any(frame.function == _FRAMEWORK_START for frame in python)
        return Stack(Activity.WAITING, _FRAMEWORK_START if is_starting else call, where, tuple(frames))
    if not python and caught.activity is Activity.SLEEPING and (process := processes.read(pid)):
        frames.append(Frame(waits.kernel_function(process) or "asleep"))
    return Stack(Activity.UNKNOWN if caught.is_forbidden else caught.activity, "", where, tuple(frames))


def _from_main(native: Sequence[_NativeFrame]) -> list[Frame]:
    """Without the C library's start-up code."""
    after_starts = [index + 1 for index, frame in enumerate(native) if frame.function in _STARTS]
    own = native[max(after_starts, default=0) :]
    return [Frame(frame.function or "?", frame.source or frame.library, frame.line) for frame in own]


def _communication_call(native: Sequence[_NativeFrame], python: Sequence[Frame]) -> tuple[int, str]:
    """How deep the outermost frame of MPI's is, and the name of that call, such as "Barrier"."""
    depth = next((index for index, frame in enumerate(native) if _MPI_LIBRARIES.search(frame.library)), None)
    if depth is None or not all(_is_mpi_or_beneath(frame.library) for frame in native[depth:]):
        return 0, ""  # MPI may have called back into the program, as for a reduction of its own
    names = (_MPI_CALL.fullmatch(frame.function) for frame in native[depth:])
    # A call that ends in a jump leaves no frame, and a sleeping thread's outer frames may be lost.
    is_finalizing = any(_FINALIZING.search(frame.function) for frame in native)
    call = next((name[1].capitalize() for name in names if name), "Finalize" if is_finalizing else "MPI")
    # This is how mpi4py's recv() waits.
    return depth, "Recv" if call == "Mprobe" and python else call


def flight_recorder_remarks(ranks: Sequence[RankView]) -> list[str]:
    for rank in ranks:
        if any(name.startswith(_NCCL_THREADS) for name in threads.names(rank.pid)):
            environ = processes.environ(rank.pid)
            setting = next((name for name in _BUFFER_SIZES if name in environ), "")
            return [_OFF.format(setting) if environ.get(setting) == "0" else _ON]
    return []
