"""Asks an MPI library what it is, and optionally starts it. The job's own Python runs this file.

    probe.py look|start [STEP...]
    probe.py look|start --linked LIBRARY PROGRAM

A step is MODULE=EXTENSION, either of which may be empty. The steps are the program's imports that load an MPI, in
their order, and the last one's library is asked. Without any, it is mpi4py's. Only loading tells which library that
is: the interpreter's own search path counts, and so does whatever has been loaded before.

It reports each stage as a line of JSON, so that a hang or a crash shows how far it came. It must run in Python 3.5
and later, without mpilaunch.
"""

import ctypes
import importlib.machinery
import json
import os
import sys

TAG = "mpilaunch-probe "
WORDS = ("mpi", "pmi", "open-pal", "hwloc", "fabric", "libucp", "munge")  # in the names of the libraries that matter
MPI4PY = "mpi4py.MPI"


class Loaded(BaseException):
    """Ends an import that has come to MPI. It is no Exception, so that the package does not catch it."""


def report(stage: str, **fields: object) -> None:
    os.write(1, ("\n" + TAG + json.dumps(dict(fields, stage=stage)) + "\n").encode())


def describe(version: str, library: str) -> None:
    """The library that was asked comes first, since another MPI may be loaded too."""
    with open("/proc/self/maps") as maps:
        loaded = sorted({line[line.index("/") :].rstrip("\n") for line in maps if "/" in line})
    loaded = [path for path in loaded if ".so" in path and any(w in os.path.basename(path).lower() for w in WORDS)]
    loaded.sort(key=lambda path: path != os.path.realpath(library))
    report("loaded", version=version.strip("\0 \n"), loaded=loaded, watch=watched(), ranks=rank_variables())


def rank_variables() -> "dict[str, str]":
    """They tell whose launcher this is, where its name does not."""
    return {name: value for name, value in os.environ.items() if "RANK" in name and value.isdigit()}


def watched() -> "list[str]":
    """Installing another mpi4py or MPI changes one of these."""
    import site

    prefixes = (sys.prefix, sys.base_prefix, site.USER_BASE)
    places = [prefix + "/lib" for prefix in prefixes if prefix] + [path for path in sys.path if "-packages" in path]
    return [sys.executable, site.USER_SITE or "", *places]


def library_behind(extension: str) -> str:
    """Load an extension module as an import would, but run none of it. Return the MPI that its calls would go to."""
    try:
        scopes = [ctypes.CDLL(None), *([ctypes.CDLL(extension, sys.getdlopenflags())] if extension else [])]
    except OSError:
        return ""
    # A profiler stands in for MPI_Init, but not for this.
    for function in [scope["PMPI_Init"] for scope in scopes if hasattr(scope, "PMPI_Init")]:
        address = ctypes.cast(function, ctypes.c_void_p).value or 0
        with open("/proc/self/maps") as maps:
            for line in maps:
                start, end = (int(number, 16) for number in line.split()[0].split("-"))
                if start <= address < end and "/" in line:
                    return line[line.index("/") :].rstrip("\n")
    return ""


def load(step: str) -> str:
    """Return the MPI library that the step brings. The import is ended before any code that could start it."""
    module, _, extension = step.partition("=")
    loader = importlib.machinery.ExtensionFileLoader
    create = loader.create_module

    def create_unless_mpi(
        self: "importlib.machinery.ExtensionFileLoader", spec: "importlib.machinery.ModuleSpec"
    ) -> object:
        library = library_behind(spec.origin or "")
        if library:
            raise Loaded(library)
        return create(self, spec)

    loader.create_module = create_unless_mpi  # type: ignore[method-assign,assignment]
    try:
        if module:
            __import__(module)
    except Loaded as loaded:
        return str(loaded)
    except Exception:  # the extension module may still tell
        pass
    finally:
        loader.create_module = create  # type: ignore[method-assign]
    return library_behind(extension) if extension else ""


def through_steps(steps: "list[str]", start: bool) -> None:
    os.environ["MPI4PY_RC_INITIALIZE"] = "0"
    for step in steps[:-1]:
        load(step)
    if steps[-1].partition("=")[0] == MPI4PY:
        through_mpi4py(start)
        return
    library = load(steps[-1])
    if library:
        through_ctypes(library, start)
    else:
        report("absent", error=steps[-1].strip("=") + " loads no MPI library", watch=watched())


def through_mpi4py(start: bool) -> None:
    try:
        import mpi4py

        mpi4py.rc.initialize = False
        from mpi4py import MPI
    except Exception as error:
        report("absent", error=repr(error), watch=watched())
        return
    describe(MPI.Get_library_version(), library_behind(getattr(MPI, "__file__", "")))
    if start:
        MPI.Init_thread()
        world = MPI.COMM_WORLD
        size, total = world.Get_size(), world.allreduce(1)
        MPI.Finalize()
        report("done", size=size, total=total)


def resolve(library: str, program: str) -> str:
    """A launcher may change LD_LIBRARY_PATH for its ranks, and with it what the program loads."""
    import subprocess

    environ = dict(os.environ, PATH="/usr/bin:/bin")
    listing = subprocess.run(["ldd", program], env=environ, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL).stdout
    for line in os.fsdecode(listing).splitlines():
        name, _, found = line.strip().partition(" => /")
        if name == os.path.basename(library) and found:
            return "/" + found.rpartition(" (")[0]
    return library


def through_ctypes(path: str, start: bool) -> None:
    text, length = ctypes.create_string_buffer(16384), ctypes.c_int()
    try:
        mpi = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        mpi.MPI_Get_library_version(text, ctypes.byref(length))
    except (AttributeError, OSError) as error:
        report("absent", error=repr(error), watch=[])
        return
    version = text.value.decode(errors="replace")
    describe(version, path)
    if not start:
        return
    # MPI_COMM_WORLD, MPI_INT and MPI_SUM differ from one ABI to the next.
    if "_abi" in os.path.basename(path):
        handles = [0x101, 0x209, 0x21]
    elif hasattr(mpi, "ompi_mpi_comm_world"):
        names = ("ompi_mpi_comm_world", "ompi_mpi_int", "ompi_mpi_op_sum")
        handles = [ctypes.addressof(ctypes.c_char.in_dll(mpi, name)) for name in names]
    elif any(vendor in version for vendor in ("MPICH", "Intel", "MVAPICH")):
        handles = [0x44000000, 0x4C000405, 0x58000003]
    else:
        report("absent", error="an MPI of an unknown kind", watch=[])
        return
    world, integer, add = map(ctypes.c_void_p, handles)
    size, one, total = ctypes.c_int(), ctypes.c_int(1), ctypes.c_int()
    mpi.MPI_Init(None, None)
    mpi.MPI_Comm_size(world, ctypes.byref(size))
    mpi.MPI_Allreduce(ctypes.byref(one), ctypes.byref(total), 1, integer, add, world)
    mpi.MPI_Finalize()
    report("done", size=size.value, total=total.value)


if __name__ == "__main__":
    if sys.argv[2:3] == ["--linked"]:
        through_ctypes(resolve(*sys.argv[3:]), sys.argv[1] == "start")
    else:
        through_steps(sys.argv[2:] or [MPI4PY], sys.argv[1] == "start")
