"""Reading a stack: the call that a thread is in, whose code each frame is, and how it is shown."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from mpilaunch.model.watch import INSTALLED_FILES, LIBRARY_ROOT, Frame

BACKWARD, GPU, FINALIZE, UNNAMED, FRAMEWORK_START = "backward", "GPU", "Finalize", "MPI", "init_process_group"
_MOST_FRAMES = 24

_MPI_CALL = re.compile(r"(?:P?MPIX?_|p?mpi_(?=\w+_$)|ompi_mpi_(?=finalize))([A-Za-z]\w*?)(?:_c|_f08(?:ts)?)?_*")
# The calls that wait for other ranks. In any other, such as Get or File_write, a rank may well be working.
_WAITING = re.compile(
    r"(?:Send|[SR]send|Recv|Mrecv)(?!_init)|Probe|Mprobe|Wait|Barrier|Bcast|All(?!oc)|Gather|Scatter|Reduce(?!_local)"
    r"|Scan|Exscan|Neighbor_|Comm_(?:accept|connect|join|spawn|dup|split|create|disconnect|free)|Intercomm_"
    r"|Cart_(?:create|sub)|(?:Dist_g|G)raph_create|Win_(?:fence|wait|start|complete|lock|create|allocate|free)"
    r"|File_(?:open|close|set_|sync|preallocate|seek_shared|\w+_all|\w+_ordered)|Buffer_detach"
    r"|Lookup_name|Init(?:_thread)?$|Finalize$|MPI$"
)
_POLLING_CALLS = "Test|Testall|Testany|Testsome|Iprobe|Improbe|Win_test|Request_get_status|Get_status"
_POLLING = re.compile(_POLLING_CALLS)
POLLING_SOURCE = re.compile(rf"(?:\.|\bMPI_)(?:{_POLLING_CALLS})\s*\(".encode(), re.IGNORECASE)
FRAMEWORK_POLLING_SOURCE = re.compile(rb"\.is_completed\(")

_MPI_LIBRARIES = re.compile(
    r"/(?:libmpi|libopen-pal|libopen-rte|(?:lib)?mca_|libpmi|libuc[pts]\b|libfabric|libpsm)[^/]*$"
)
_GPU_LIBRARIES = re.compile(r"/(?:libcuda\.|libcudart|lib[nr]ccl|libamdhip|libhsa-runtime|libze_)[^/]*$")
_SYSTEM_LIBRARIES = re.compile(r"/(?:libc[.-]|libpthread|librt[.-]|libstdc\+\+|ld-linux)[^/]*$|^\[vdso")
# What MPI calls while it waits: libfabric's providers, UCX's modules and the fabrics' drivers.
_BENEATH_MPI = re.compile(
    r"/(?:libevent|lib[\w.-]+-fi[.-]|libuc[ctsm][._-]|libibverbs|librdmacm"
    r"|lib\w+-rdmav\d|libmana\b|libhns\b"  # rdma-core names its drivers so, except those that have an API of their own
    r"|libmlx\d|libefa|libcxi|libhfi|libhcoll|libocoms|hmca_|libsharp|libxpmem|libportals)[^/]*$"
)
_OPENMP_LIBRARIES = re.compile(r"/lib(?:gomp|omp|iomp5|nvomp)[^/]*$")
_FRAMEWORK_LIBRARIES = re.compile(r"/(?:libtorch|libc10|libgloo)[^/]*$")
_INTERPRETER = re.compile(r"/(?:lib)?python\d[^/]*$")
_FINALIZING = re.compile(r"^(?:Py_FinalizeEx|Py_Exit|MPI\w*_[Ff]inalize\w*)$")
_STARTS = ("_start", "__libc_start_main", "__libc_start_call_main", "start_thread", "clone", "__clone", "__clone3")

_FRAMEWORK_FILES = re.compile(r"/torch/(?:distributed/(?!checkpoint/|elastic/)|nn/parallel/)")
_FRAMEWORK_WAITS = re.compile(r"c10d.*(?:Work|Reducer|Store).*(?:wait|finalize_backward)")
_BACKWARD_FILES = re.compile(r"/torch/autograd/(?:graph|__init__)\.py$")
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
    r"|concurrent/futures/process\.py|lightning[/_]fabric/strategies/launchers/"
)
BACKGROUND_THREADS = ("pt_nccl", "pt_tcpstore", "NCCL ", "cuda")  # how the names of such native threads begin
AUTOGRAD_THREADS = "pt_autograd"
# A process that is in nothing but these has no task, and one that is in them has given its workers one.
_POOL_FILES = re.compile(
    r"multiprocessing/(?!synchronize)|concurrent/futures/|(?:joblib|loky)/|subprocess\.py"
    r"|torch/(?:multiprocessing/|_inductor/compile_worker/|utils/data/(?:dataloader|_utils/worker)\.py)|torchdata/"
)
_WAITING_FILES = re.compile(r"selectors\.py|threading\.py|queue\.py|multiprocessing/synchronize\.py|<")
_LOADER_FILES = "torch/utils/data/"
_JOINING = ("join", "_wait_for_tstate_lock", "_shutdown", "result")
# Libraries that poll a lock file, each with the variable that has its path, or that of its directory.
POLLED_LOCKS = {"/filelock/": "lock_filename", "/torch/utils/file_baton.py": "build_directory"}
_UNSHOWN_FILES = re.compile(r"<frozen (?:importlib|runpy)|importlib/|runpy\.py|contextlib\.py|decorator\.py|<decorator")
_UNSHOWN_FUNCTIONS = re.compile(r"(?:^|\.)_*(?:wrapp(?:er|ed)\w*|decorate\w*|inner|call_impl|fn)$")


class NativeFrame(NamedTuple):
    """As injected/unwind.py prints it."""

    function: str
    source: str
    line: int
    library: str
    registers: Sequence[int] = ()  # the stack pointer, and those that its callee has kept for it; 0 where unknown


class Call(NamedTuple):
    name: str = ""  # such as "Barrier"; empty outside communication
    depth: int = 0  # of its outermost native frame, or 0 if that is unknown
    waits: bool = False
    is_mpi: bool = False
    is_on_gpu: bool = False

    @property
    def polls(self) -> bool:
        return bool(_POLLING.fullmatch(self.name))


def is_system(library: str) -> bool:
    return bool(_SYSTEM_LIBRARIES.search(library))


def is_communication(library: str) -> bool:
    """Return whether a thread that runs in it may only be waiting, for other ranks or for its GPU."""
    return any(pattern.search(library) for pattern in (_MPI_LIBRARIES, _BENEATH_MPI, _GPU_LIBRARIES))


def may_wait_in(library: str) -> bool:
    """Return whether a thread that spins in it may be waiting, even if only for the other threads of its team."""
    return is_communication(library) or is_openmp(library)


def is_gpu(library: str) -> bool:
    return bool(_GPU_LIBRARIES.search(library))


def is_openmp(library: str) -> bool:
    return bool(_OPENMP_LIBRARIES.search(library))


def is_framework(library: str) -> bool:
    return bool(_FRAMEWORK_LIBRARIES.search(library))


def is_interpreter(library: str) -> bool:
    return bool(_INTERPRETER.search(library))


def call_in(native: Sequence[NativeFrame], python: Sequence[Frame], *, is_asleep: bool) -> Call:
    """A framework's call returns at once unless it sleeps, so only a thread that sleeps there is waiting."""
    return (
        _mpi_call(native, python)
        or _gpu_call(native, python)
        or (is_asleep and _framework_call(native, python))
        or Call()
    )


def _outermost(native: Sequence[NativeFrame], libraries: re.Pattern[str]) -> int | None:
    """None also if the library has called back into the program, as MPI does for a reduction of the user's."""
    depth = next((index for index, frame in enumerate(native) if libraries.search(frame.library)), None)
    is_inside = depth is not None and all(
        is_communication(frame.library) or is_system(frame.library) for frame in native[depth:]
    )
    return depth if is_inside else None


def _mpi_call(native: Sequence[NativeFrame], python: Sequence[Frame]) -> Call | None:
    if (depth := _outermost(native, _MPI_LIBRARIES)) is None:
        return None
    names = (_MPI_CALL.fullmatch(frame.function) for frame in native[depth:])
    # A call that ends in a jump leaves no frame, and a sleeping thread's outer frames may be lost.
    is_finalizing = any(_FINALIZING.search(frame.function) for frame in native)
    name = next((found[1].capitalize() for found in names if found), FINALIZE if is_finalizing else UNNAMED)
    name = "Recv" if name == "Mprobe" and python else name  # this is how mpi4py's recv() waits
    is_on_gpu = any(_GPU_LIBRARIES.search(frame.library) for frame in native[depth:])
    return Call(name, depth, waits=bool(_WAITING.match(name)), is_mpi=True, is_on_gpu=is_on_gpu)


def _gpu_call(native: Sequence[NativeFrame], python: Sequence[Frame]) -> Call | None:
    """Any of them may wait: a copy for the kernels before it, and a launch for room in the queue."""
    if (depth := _outermost(native, _GPU_LIBRARIES)) is None:
        return None
    return Call(_framework_function(python) or GPU, depth, waits=True, is_on_gpu=True)


def _framework_call(native: Sequence[NativeFrame], python: Sequence[Frame]) -> Call | None:
    depth = next((index for index, frame in enumerate(native) if _FRAMEWORK_WAITS.search(frame.function)), None)
    name = _framework_function(python)
    if depth is None and name in ("", BACKWARD):  # backward() also sleeps while another thread computes
        return None
    is_on_gpu = any("NCCL" in frame.function for frame in native)
    return Call(name or "wait", depth or 0, waits=True, is_on_gpu=is_on_gpu)


def _framework_function(python: Sequence[Frame]) -> str:
    if python and _BACKWARD_FILES.search(python[-1].file):
        return BACKWARD
    if is_joining(python):
        return FRAMEWORK_START
    return python[-1].function.rpartition(".")[2] if python and _FRAMEWORK_FILES.search(python[-1].file) else ""


def leaves_work_to_thread(native: Sequence[NativeFrame], python: Sequence[Frame]) -> bool:
    """Return whether a main thread only waits for another: in OpenMP, in backward(), or to join it."""
    innermost = next((frame for frame in reversed(native) if not is_system(frame.library)), None)
    if innermost and is_openmp(innermost.library):
        return True
    if python:
        libraries_own = [frame.function.rpartition(".")[2] for frame in _below_program(python)]
        return _framework_function(python) == BACKWARD or any(name in _JOINING for name in libraries_own)
    return any("pthread" in frame.function and "join" in frame.function for frame in native)


def waits_on_condition(native: Sequence[NativeFrame]) -> bool:
    """That is how a library waits for its own threads or its GPU. Python's locks are semaphores."""
    return any("pthread_cond" in frame.function or "condition_variable" in frame.function for frame in native)


def _module(frame: Frame) -> str:
    return _BEFORE_MODULE.sub("", frame.file)


def _is_installed(frame: Frame) -> bool:
    return bool(INSTALLED_FILES.search(frame.file))


def _below_program(python: Sequence[Frame]) -> Sequence[Frame]:
    """Return the frames that the program's innermost line has called."""
    own = [index + 1 for index, frame in enumerate(python) if not _is_installed(frame)]
    return python[max(own, default=0) :]


def is_background(python: Sequence[Frame]) -> bool:
    """A thread belongs to its outermost function. Any thread may be passing through a logger or a queue."""
    owner = next((module for module in map(_module, python) if not _THREAD_RUNNERS.match(module)), "")
    return all(map(_is_installed, python)) and bool(_BACKGROUND_FILES.match(owner))


def waits_for_workers(python: Sequence[Frame]) -> bool:
    modules = [module for module in map(_module, _below_program(python)) if not _WAITING_FILES.match(module)]
    return bool(modules and _POOL_FILES.match(modules[-1]))


def is_joining(python: Sequence[Frame]) -> bool:
    return any(frame.function == FRAMEWORK_START for frame in python)


def is_in_loader(python: Sequence[Frame]) -> bool:
    return any(_module(frame).startswith(_LOADER_FILES) for frame in python)


def is_on_queue(python: Sequence[Frame]) -> bool:
    """Return whether the pipe that it waits on is one between the program's own processes."""
    return bool(python) and _module(python[-1]).startswith("multiprocessing/")


def polls_lock(python: Sequence[Frame]) -> bool:
    return any(part in frame.file for frame in _below_program(python) for part in POLLED_LOCKS)


def after_fork(python: Sequence[Frame]) -> Sequence[Frame]:
    """Return a worker's own frames. A fork has all of its parent's above them."""
    starts = [index + 1 for index, frame in enumerate(python) if _module(frame) == "multiprocessing/process.py"]
    return python[max(starts, default=0) :]


def has_task(python: Sequence[Frame]) -> bool:
    """Return whether a worker is in anything but a pool's loop."""
    modules = [_module(frame) for frame in python if not _WAITING_FILES.match(_module(frame))]
    return not (modules and all(map(_is_installed, python)) and all(map(_POOL_FILES.match, modules)))


def program_frames(native: Sequence[NativeFrame], call: Call) -> list[Frame]:
    """Return those between the C library's start-up code and the call."""
    if call.name:
        # A Python rank that waits in MPI_Finalize has left its program, and the interpreter's frames say nothing.
        native = [frame for frame in native[: call.depth] if not is_interpreter(frame.library)]
    after_starts = [index + 1 for index, frame in enumerate(native) if frame.function in _STARTS]
    # pybind11's own functions have names of a thousand characters.
    own = [frame for frame in native[max(after_starts, default=0) :] if not frame.function.startswith("pybind11::")]
    return [Frame(frame.function or "?", frame.source or frame.library, frame.line) for frame in own]


def shown(frames: Sequence[Frame], root: str = "") -> tuple[Frame, ...]:
    """Return them without those of imports and decorators, and with names by which their files can be found.

    The program's files are named from its root directory, which by default is that of the outermost one.
    """
    root = root or root_of(frames)
    kept = [_named(frame, root) for frame in frames if frame is frames[-1] or not _is_plumbing(frame)]
    if len(kept) <= _MOST_FRAMES:
        return tuple(kept)
    # The program's own frames stay, however deep in a library it is.
    inner = len(kept) - _MOST_FRAMES // 2
    outer = [frame for frame in kept[:inner] if not frame.is_library][-_MOST_FRAMES // 2 :]
    return (*outer, Frame("..."), *kept[inner:])


def root_of(frames: Sequence[Frame]) -> str:
    return next((os.path.dirname(frame.file) for frame in frames if frame.line and not _is_installed(frame)), "")


def _is_plumbing(frame: Frame) -> bool:
    return _is_installed(frame) and bool(
        _UNSHOWN_FILES.match(_module(frame)) or _UNSHOWN_FUNCTIONS.search(frame.function)
    )


def _named(frame: Frame, root: str) -> Frame:
    if not frame.line:
        return frame
    if _is_installed(frame):
        name = _module(frame)
    elif frame.file.startswith(f"{root}/") and root:
        name = frame.file[len(root) + 1 :]
    else:
        name = "/".join(frame.file.split("/")[-2:])
    return frame._replace(name=name if "/" in name else "", is_library=_is_installed(frame))


def own_line(frames: Sequence[Frame]) -> Frame | None:
    """Return the innermost of the program's own frames, among those that are shown."""
    return next((frame for frame in reversed(frames) if frame.line and not frame.is_library), None)


def telling_frame(frames: Sequence[Frame]) -> Frame | None:
    """Return the program's own line, or without one the innermost frame."""
    return own_line(frames) or (frames[-1] if frames else None)
