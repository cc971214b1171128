"""A thread's registers and stack, taken without disturbing it.

py-spy, pystack and gdb stop every thread of a process, and a thread that sleeps in epoll_wait then gets
EINTR. So a sleeping thread is never stopped here: /proc says where it is. A thread that spins is stopped
alone, for as long as it takes to copy its stack. The unwinding is done later, from that copy.

All of this needs the right to trace the process. Under Yama's mode 1 only an ancestor has it, which is why
it is done in mpilaunch's own process, and not in a helper.
"""

from __future__ import annotations

import ctypes
import errno
import os
import time
from collections.abc import Container
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.system import files, linux, memory, stops

_SEIZE, _INTERRUPT, _DETACH = 0x4206, 0x4207, 17
_GET_SIGNAL, _GET_REGISTERS, _SET_REGISTERS = 0x4202, 0x4204, 0x4205
_GENERAL_REGISTERS = 1
_EVENT_STOP = 128
_RESTART_UNLESS_HANDLED = 514  # the kernel's ERESTARTNOHAND
_STACK_BYTES = 2**18
_MINUS = 2**64
_SEIZE_TRIES = 3
_CATCHING_TRIES, _CATCHING_SECONDS = 80, 1
_DYING_SECONDS = 5


class _Architecture(NamedTuple):
    order: tuple[int, ...]  # for each register in DWARF's order, its place in the kernel's
    stack_pointer: int  # in DWARF's order
    program_counter: int  # in the kernel's
    passing_waits: tuple[int, ...]  # the numbers of nanosleep, clock_nanosleep, wait4 and waitid
    selects: tuple[int, ...]
    futex: int
    call_number: int | None = None  # these two are the kernel's too; without them, a call cannot be restarted
    call_result: int | None = None


_ARCHITECTURE = {
    "x86_64": _Architecture(
        (10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16), 7, 16, (35, 230, 61, 247), (23, 270), 202, 15, 10
    ),
    "aarch64": _Architecture(tuple(range(32)), 31, 32, (101, 115, 260, 95), (72,), 98),
}.get(os.uname().machine)
_libc = ctypes.CDLL(None, use_errno=True)


class Sample(NamedTuple):
    program_counter: int
    registers: dict[int, int]  # by DWARF's numbers
    stack: dict[int, bytes]  # its pages, by address


class Status(NamedTuple):
    state: str
    sleeps: int  # how often it has given up the CPU to wait
    is_traced: bool


def status(pid: int) -> Status:
    """Of the main thread."""
    lines = (line.partition(b":") for line in linux.read(f"/proc/{pid}/task/{pid}/status").splitlines())
    fields = {name: value.strip() for name, _, value in lines}
    is_traced = fields.get(b"TracerPid", b"0") != b"0"
    return Status(fields.get(b"State", b"X")[:1].decode(), int(fields.get(b"voluntary_ctxt_switches", 0)), is_traced)


class Ticks(NamedTuple):
    user: int
    system: int


def ticks(pid: int) -> Ticks:
    """The main thread's CPU time."""
    fields = linux.read(f"/proc/{pid}/task/{pid}/stat").rpartition(b")")[2].split()
    return Ticks(*map(int, fields[11:13] or (0, 0)))


def one_will_wake(pid: int, programs_own: Container[str]) -> bool:
    """Whether a thread other than the main one waits for a timer, a child or a disk.

    Libraries' own threads wait in poll, epoll_wait or futex, and so do not count. The threads whose ids are given
    count in any call, except while they wait for a lock without a time limit.
    """
    for tid in files.entries(f"/proc/{pid}/task"):
        task = f"/proc/{pid}/task/{tid}"
        is_on_disk = linux.read(f"{task}/stat").rpartition(b")")[2].startswith(b" D")
        call = linux.read(f"{task}/syscall").split()
        number = int(call[0]) if call and call[0].isdigit() else None
        # Before 3.11, Python's sleep() is a select() on no descriptor.
        is_timer = bool(_ARCHITECTURE and number in _ARCHITECTURE.selects and call[1] == b"0x0")
        is_locked = bool(_ARCHITECTURE and number == _ARCHITECTURE.futex and call[4] == b"0x0")
        if tid in programs_own and not is_locked:
            return True
        if tid != str(pid) and (is_on_disk or is_timer or (_ARCHITECTURE and number in _ARCHITECTURE.passing_waits)):
            return True
    return False


def in_executable(pid: int) -> list[str]:
    """The sleeping threads, other than the main one, whose stacks lead back to the program's own code."""
    program, mapped, found = linux.read_link(f"/proc/{pid}/exe"), memory.mappings(pid), []
    code = [
        range(mapping.start, mapping.end)
        for mapping in mapped
        if mapping.path == program and "x" in mapping.permissions
    ]
    for tid in files.entries(f"/proc/{pid}/task"):
        call = linux.read(f"/proc/{pid}/task/{tid}/syscall").split()
        if tid == str(pid) or len(call) < 3:
            continue
        pointer = int(call[-2], 16)
        end = next((mapping.end for mapping in mapped if mapping.start <= pointer < mapping.end), pointer)
        with suppress(OSError):
            pages = memory.resident(pid, pointer, min(end, pointer + _STACK_BYTES))
            words = (word for at, page in pages for word in memoryview(page).cast("Q")[max(pointer - at, 0) // 8 :])
            if any(word in span for word in words for span in code):
                found.append(tid)
    return found


def names(pid: int) -> set[str]:
    with suppress(OSError):
        tids = os.listdir(f"/proc/{pid}/task")
        return {os.fsdecode(linux.read(f"/proc/{pid}/task/{tid}/comm")).strip() for tid in tids}
    return set()


def sample(pid: int, *, spins: bool) -> Sample | None:
    """Of the main thread; None if it could not be caught. Raises PermissionError if tracing is forbidden."""
    if not _ARCHITECTURE:
        return None
    with suppress(FileNotFoundError, ProcessLookupError):
        if not spins:
            return _while_asleep(pid, _ARCHITECTURE)
        with stops.postponed():
            return _while_stopped(pid, _ARCHITECTURE)
    return None


def _while_asleep(pid: int, architecture: _Architecture) -> Sample | None:
    """Only two registers are known, so the unwinding may end early."""
    # One that polls between short sleeps, as Open MPI does in MPI_Finalize, is seldom asleep on a busy node.
    until, earlier_sleeps = time.monotonic() + _CATCHING_SECONDS, -1
    while time.monotonic() < until and (sleeps := status(pid).sleeps) != earlier_sleeps:
        earlier_sleeps = sleeps
        for _ in range(_CATCHING_TRIES):
            with open(f"/proc/{pid}/syscall", "rb") as file:
                words = file.read().split()
            if len(words) > 2:
                stack_pointer, program_counter = (int(word, 16) for word in words[-2:])
                return Sample(program_counter, {architecture.stack_pointer: stack_pointer}, _stack(pid, stack_pointer))
            time.sleep(0.0005)
    return None


def _stack(pid: int, pointer: int) -> dict[int, bytes]:
    pages = {}
    try:
        for address, contents in memory.resident(pid, pointer - 128, pointer + _STACK_BYTES):
            pages[address] = contents
    except OSError as error:
        if error.errno != errno.EIO:  # the range may reach past the stack's end
            raise
    return pages


def _ptrace(request: int, pid: int, address: int = 0, data: object = None) -> None:
    if _libc.ptrace(ctypes.c_long(request), ctypes.c_long(pid), ctypes.c_void_p(address), data):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _while_stopped(pid: int, architecture: _Architecture) -> Sample | None:
    """If we die meanwhile, the kernel lets the thread go on; PTRACE_ATTACH would leave it stopped."""
    values = (ctypes.c_uint64 * 64)()
    vector = (ctypes.c_size_t * 2)(ctypes.addressof(values), ctypes.sizeof(values))
    _seize(pid)
    with suppress(ProcessLookupError):
        _ptrace(_INTERRUPT, pid)
    intercepted = _wait_for_stop(pid)
    if intercepted is None:
        _release_dead(pid)
        return None
    try:
        _ptrace(_GET_REGISTERS, pid, _GENERAL_REGISTERS, vector)
        if not intercepted and _mark_for_restart(values, architecture):
            _ptrace(_SET_REGISTERS, pid, _GENERAL_REGISTERS, vector)
        registers = {dwarf: values[place] for dwarf, place in enumerate(architecture.order)}
        stack = _stack(pid, registers[architecture.stack_pointer])
        return Sample(values[architecture.program_counter], registers, stack)
    finally:
        try:
            _ptrace(_DETACH, pid, 0, ctypes.c_void_p(intercepted))
        except ProcessLookupError:  # it has been killed meanwhile
            _release_dead(pid)


def _seize(pid: int) -> None:
    """The kernel also refuses for a process that is dying, or that another mpilaunch is just looking at."""
    for _ in range(_SEIZE_TRIES):
        with suppress(PermissionError):
            return _ptrace(_SEIZE, pid)
        time.sleep(0.01)
    now = status(pid)
    if now.is_traced or now.state in "ZX":
        raise ProcessLookupError
    return _ptrace(_SEIZE, pid)


def _mark_for_restart(values: ctypes.Array[ctypes.c_uint64], architecture: _Architecture) -> bool:
    """The thread may have begun to sleep since we looked. Then the kernel is to repeat that call, not fail it."""
    number, result = architecture.call_number, architecture.call_result
    if number is None or result is None or values[number] >= 2**63 or values[result] != _MINUS - errno.EINTR:
        return False
    values[result] = _MINUS - _RESTART_UNLESS_HANDLED
    return True


def _wait_for_stop(pid: int) -> int | None:
    """The signal that it was about to get and must be given back, or 0. None if it has died.

    It is polled for, since the thread that reaps our children takes all that waitpid has to say. There is no
    giving up while it lives: it would stop later, and stay stopped.
    """
    info, pause = (ctypes.c_int * 32)(), 0.0001
    while status(pid).state not in "ZX":
        with suppress(ProcessLookupError):
            _ptrace(_GET_SIGNAL, pid, 0, info)
            return 0 if info[2] >> 8 == _EVENT_STOP else int(info[0])
        time.sleep(pause)
        pause = min(pause * 1.5, 0.05)
    return None


def _release_dead(pid: int) -> None:
    """Its own parent hears of its death only after its tracer has."""
    until = time.monotonic() + _DYING_SECONDS
    with suppress(ChildProcessError):
        while not _is_our_child(pid) and not os.waitpid(pid, os.WNOHANG)[0] and time.monotonic() < until:
            time.sleep(0.01)


def _is_our_child(pid: int) -> bool:
    return b"\nPPid:\t%d\n" % os.getpid() in linux.read(f"/proc/{pid}/status")
