"""Turns copies of threads' stacks into frames. mpilaunch's own Python runs this file, in a process of its own.

It reads a JSON list of processes with samples of their threads, and prints one line of JSON for each. Python frames
come from pystack, which reads them without stopping the process. Native frames come from elfutils' libdw, of which
pystack brings a copy. No variable's value is passed on, except the path of a lock file that a library is polling,
and the numbers and the place with which a rank waits to meet the others.
"""

import base64
import ctypes
import json
import mmap
import os
import re
import sys
from contextlib import suppress
from ctypes import CFUNCTYPE, POINTER, byref, c_bool, c_char_p, c_int, c_uint64, c_void_p
from typing import Any

MAX_FRAMES = 200
TRIES = 3
FINALIZE = re.compile("P?MPI_Finalize")
MACHINE = os.uname().machine
SIGNATURE_MASK = -2  # libdw takes it as this register from version 0.192, and an older one only refuses it
NEXT_THREAD = CFUNCTYPE(c_int, c_void_p, c_void_p, POINTER(c_void_p))
READ_WORD = CFUNCTYPE(c_bool, c_void_p, c_uint64, POINTER(c_uint64), c_void_p)
SET_REGISTERS = CFUNCTYPE(c_bool, c_void_p, c_void_p)
ON_FRAME = CFUNCTYPE(c_int, c_void_p, c_void_p)


def python_frames(pid: int) -> "dict[int, list[list[Any]]]":
    """Of each thread, the outermost first. A running interpreter may change them while they are read."""
    for _ in range(TRIES):
        try:
            return {
                thread: [[frame.code.scope, frame.code.filename, frame.code.location.lineno] for frame in frames]
                for thread, frames in pystack_frames(pid, with_locals=False).items()
            }
        except ImportError:
            raise
        except Exception:  # or it has gone, or is not ours to read
            continue
    return {}


def is_forbidden(pid: int) -> bool:
    """Opening a process's memory takes the same right as tracing it."""
    try:
        os.close(os.open(f"/proc/{pid}/mem", os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def pystack_frames(pid: int, *, with_locals: bool) -> "dict[int, list[Any]]":
    from pystack.engine import get_process_threads

    found: dict[int, list[Any]] = {}
    for thread in get_process_threads(pid, stop_process=False, locals=with_locals):
        frame, frames = thread.first_frame, found.setdefault(thread.tid, [])
        while frame:
            if not frame.is_shim:
                frames.append(frame)
            frame = frame.next
    return found


def polled_lock(pid: int, frames: "list[list[Any]]", locks: "dict[str, str]") -> str:
    """Return the path of the lock that those frames poll. `locks` names the variable that has it, for each library."""
    variable = next((name for part, name in locks.items() if frames and part in frames[-1][1]), "")
    if variable:
        with suppress(Exception):
            for frame in reversed(pystack_frames(pid, with_locals=True)[pid]):
                if value := frame.locals.get(variable) or frame.arguments.get(variable):
                    return str(value).strip('"')
    return ""


def meeting(pid: int, frames: "list[list[Any]]", function: str, variables: "list[str]") -> "dict[str, str] | None":
    """Return the innermost value of each variable within that function, or None if the frames are not in it."""
    if all(frame[0].rpartition(".")[2] != function for frame in frames):
        return None
    found: dict[str, str] = {}
    with suppress(Exception):
        for frame in reversed(pystack_frames(pid, with_locals=True)[pid]):
            values = {**frame.arguments, **frame.locals}
            found = {name: str(values[name]).strip('"') for name in variables if name in values} | found
            if frame.code.scope.rpartition(".")[2] == function:
                break
    return found


def load_libdw() -> ctypes.CDLL:
    try:
        import pystack.engine  # noqa: F401
    except ImportError:
        return ctypes.CDLL("libdw.so.1")
    with open("/proc/self/maps") as maps:
        return ctypes.CDLL(next((line[line.index("/") :].strip() for line in maps if "/libdw" in line), "libdw.so.1"))


def signature_mask(pid: int) -> int:
    """Return the bits of a return address in which ARM64 may keep a signature. They lie above every real address.

    The kernel tells them only of a stopped thread, and a sleeping one is never stopped.
    """
    if MACHINE != "aarch64":
        return 0
    try:
        with open(f"/proc/{pid}/maps", "rb") as maps:
            ends = [int(line.split()[0].partition(b"-")[2], 16) - 1 for line in maps]
    except OSError:  # it has gone
        return 0
    highest = max((end for end in ends if end < 2**63), default=2**64 - 1)
    return (1 << 64) - (1 << highest.bit_length())


def native_frames(libdw: ctypes.CDLL, pid: int, sample: "dict[str, Any]", wanted: "list[int]") -> "list[list[Any]]":
    """Function, source file, line, library and the wanted registers' values; the outermost first."""
    pages = {int(address): base64.b64decode(text) for address, text in sample["stack"].items()}
    for name in ("dwfl_begin", "dwfl_addrmodule", "dwfl_module_getsrc"):
        getattr(libdw, name).restype = c_void_p
    for name in ("dwfl_module_addrname", "dwfl_module_info", "dwfl_lineinfo"):
        getattr(libdw, name).restype = c_char_p
    finders = (libdw.dwfl_linux_proc_find_elf, libdw.dwfl_build_id_find_debuginfo)
    settings = (c_void_p * 4)(*(ctypes.cast(finder, c_void_p) for finder in finders))
    session = c_void_p(libdw.dwfl_begin(settings))
    mask = signature_mask(pid)
    addresses: list[int] = []
    registers: list[list[int]] = []

    def next_thread(_session: int, _argument: int, thread: Any) -> int:
        is_first, thread[0] = not thread[0], 1
        return int(pid) if is_first else 0

    def read_word(_session: int, address: int, result: Any, _argument: int) -> bool:
        offset = address % mmap.PAGESIZE
        word = pages.get(address - offset, b"")[offset : offset + 8]
        result[0] = int.from_bytes(word, sys.byteorder)
        return len(word) == 8

    def set_registers(thread: int, _argument: int) -> bool:
        for number, value in sample["registers"].items():
            libdw.dwfl_thread_state_registers(c_void_p(thread), int(number), 1, byref(c_uint64(value)))
        if mask:
            libdw.dwfl_thread_state_registers(c_void_p(thread), SIGNATURE_MASK, 1, byref(c_uint64(mask)))
        libdw.dwfl_thread_state_register_pc(c_void_p(thread), c_uint64(sample["program_counter"]))
        return True

    def on_frame(frame: int, _argument: int) -> int:
        address, is_innermost = c_uint64(), c_bool()
        if libdw.dwfl_frame_pc(c_void_p(frame), byref(address), byref(is_innermost)):
            # An outer frame holds the address after its call, which may belong to the next line.
            addresses.append(address.value if is_innermost.value else address.value - 1)
            registers.append([register(libdw, frame, number) for number in wanted])
        return int(len(addresses) >= MAX_FRAMES)

    kept = (NEXT_THREAD(next_thread), None, READ_WORD(read_word), SET_REGISTERS(set_registers), None, None)
    callbacks = (c_void_p * 6)(*(ctypes.cast(callback, c_void_p) if callback else None for callback in kept))
    try:
        libdw.dwfl_linux_proc_report(session, pid)
        libdw.dwfl_report_end(session, None, None)
        if libdw.dwfl_attach_state(session, None, pid, callbacks, None):
            libdw.dwfl_getthread_frames(session, pid, ON_FRAME(on_frame), None)
        frames: list[list[Any]] = [
            [*describe(libdw, session, address), values] for address, values in zip(addresses, registers)
        ][::-1]
        is_whole = any(frame[0] == "_start" or FINALIZE.fullmatch(frame[0]) for frame in frames)
        return frames if is_whole or not frames else [*lost_finalize(libdw, session, pid, pages), *frames]
    finally:
        libdw.dwfl_end(session)


def register(libdw: ctypes.CDLL, frame: int, number: int) -> int:
    """Return 0 if it is not known. Before version 0.188, libdw tells none."""
    value = c_uint64()
    is_known = hasattr(libdw, "dwfl_frame_reg") and not libdw.dwfl_frame_reg(c_void_p(frame), number, byref(value))
    return value.value if is_known else 0


def lost_finalize(libdw: ctypes.CDLL, session: c_void_p, pid: int, pages: "dict[int, bytes]") -> "list[list[Any]]":
    """Return the frame of MPI_Finalize, if the stack holds an address inside it.

    The unwinding of a sleeping thread ends at the first function that needs a register which /proc does not show.
    Any other address that is found this way may be left from an earlier call, but MPI_Finalize is called only once.
    """
    with open(f"/proc/{pid}/maps") as maps:
        rows = [line.split() for line in maps if "/libmpi" in line]
    code = [range(*(int(bound, 16) for bound in row[0].split("-"))) for row in rows if "x" in row[1]]
    unsigned = ~signature_mask(pid)
    words = {word & unsigned for page in pages.values() for word in memoryview(page).cast("Q")} if code else set()
    for word in words:
        if any(word in span for span in code):
            # A pointer to the function itself names its first byte, and a return address comes after a call.
            frame, before = describe(libdw, session, word), describe(libdw, session, word - 1)
            if frame == before and FINALIZE.fullmatch(frame[0]):
                return [frame]
    return []


def describe(libdw: ctypes.CDLL, session: c_void_p, address: int) -> "list[Any]":
    module = c_void_p(libdw.dwfl_addrmodule(session, c_uint64(address)))
    if not module:
        return ["", "", 0, ""]
    library = libdw.dwfl_module_info(module, None, None, None, None, None, None, None) or b""
    function = libdw.dwfl_module_addrname(module, c_uint64(address)) or b""
    source, line = b"", c_int()
    # Reading a library's line table takes long, and only the program's own lines are shown.
    if b".so" not in library and (row := libdw.dwfl_module_getsrc(module, c_uint64(address))):
        source = libdw.dwfl_lineinfo(c_void_p(row), None, byref(line), None, None, None) or b""
    return [
        demangled(function).decode(errors="replace"),
        source.decode(errors="replace"),
        line.value,
        library.decode(errors="replace"),
    ]


def demangled(name: bytes) -> bytes:
    """A C++ function's name as it was written, without the types of its arguments."""
    if not name.startswith(b"_Z"):
        return name
    try:
        demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    except (OSError, AttributeError):
        return name
    demangle.restype = c_char_p
    written: bytes = demangle(name, None, None, byref(c_int())) or name
    return re.sub(rb"\([^()]*\)(?: const)?(?: \[clone .*)?$", b"", written)


def main() -> None:
    try:
        libdw: ctypes.CDLL | None = load_libdw()
    except OSError:
        libdw = None
    request = json.load(sys.stdin)
    for process in request["processes"]:
        pid = process["pid"]
        found: dict[str, Any] = {"pid": pid, "python": {}, "native": {}, "lock": "", "meeting": None, "remarks": []}
        if libdw:
            for thread, sample in process["samples"].items():
                found["native"][thread] = native_frames(libdw, pid, sample, request["registers"])
        else:
            found["remarks"].append("native frames need pystack or elfutils' libdw, and neither is installed")
        try:
            if process["is_python"]:
                found["python"] = python_frames(pid)
                found["lock"] = polled_lock(pid, found["python"].get(pid, []), request["locks"])
                found["meeting"] = meeting(pid, found["python"].get(pid, []), *request["meeting"])
        except ImportError:
            found["remarks"].append("Python frames need pystack, which is not installed beside mpilaunch")
        found["is_unreadable"] = process["is_python"] and not found["python"] and is_forbidden(pid)
        print(json.dumps(found), flush=True)
