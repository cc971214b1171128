"""A thread's registers and stack, taken without disturbing it.

py-spy, pystack and gdb stop every thread of a process, and a thread that sleeps in epoll_wait then gets
EINTR. So a sleeping thread is never stopped here: /proc says where it is. A thread that spins is stopped
alone, for as long as it takes to copy its stack. The unwinding is done later, from that copy.

All of this needs the right to trace the process. Under Yama's mode 1 only an ancestor has it, which is why
it is done in the agent's own process, and not in a helper; watch/stack_requests.py serves the others.
"""

from __future__ import annotations

import ctypes
import errno
import mmap
import os
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from mpilaunch.system import files, linux, memory, stops
from mpilaunch.system.memory import AddressSpace

_SEIZE, _INTERRUPT, _DETACH = 0x4206, 0x4207, 17
_GET_SIGNAL, _GET_REGISTERS, _SET_REGISTERS = 0x4202, 0x4204, 0x4205
_GENERAL_REGISTERS = 1
_EVENT_STOP = 128
_ANY_THREAD = 0x40000000  # waitpid's __WALL
_RESTART, _RESTART_UNLESS_HANDLED = 513, 514  # the kernel's ERESTARTNOINTR and ERESTARTNOHAND
_ENDLESS_DEVICES = ("/dev/urandom", "/dev/random", "/dev/zero")
_STACK_BYTES, _RED_ZONE = 2**18, 128
_MINUS = 2**64
_SEIZE_TRIES = 3
_CATCHING_TRIES, _CATCHING_SECONDS = 80, 1
_DYING_SECONDS = 5
_STATUS_FIELD = re.compile(rb"\n(State|TracerPid|(?:non)?voluntary_ctxt_switches):\s*(\w+)")


class _Restart(NamedTuple):
    """What it takes to have a system call made again."""

    result: int  # this and the arguments are places in the kernel's order of registers
    arguments: tuple[int, int, int]
    read: int  # the numbers of those calls
    getrandom: int


class _Architecture(NamedTuple):
    order: tuple[int, ...]  # for each register in DWARF's order, its place in the kernel's
    stack_pointer: int  # in DWARF's order
    saved: tuple[int, ...]  # in DWARF's order: the registers that a function keeps for its caller
    program_counter: int  # this and the rest are places in the kernel's order
    call_number: int
    sched_yield: int  # the number of that call
    restart: _Restart | None = None


ARCHITECTURE = {
    "x86_64": _Architecture(
        order=(10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16),
        stack_pointer=7,
        saved=(3, 6, 12, 13, 14, 15),
        program_counter=16,
        call_number=15,
        sched_yield=24,
        restart=_Restart(result=10, arguments=(14, 13, 12), read=0, getrandom=318),
    ),
    "aarch64": _Architecture(
        order=tuple(range(32)),
        stack_pointer=31,
        saved=tuple(range(19, 30)),
        program_counter=32,
        call_number=8,
        sched_yield=124,
    ),
}.get(os.uname().machine)
_libc = ctypes.CDLL(None, use_errno=True)


class Sample(NamedTuple):
    program_counter: int
    registers: dict[int, int]  # by DWARF's numbers
    stack: dict[int, bytes]  # its pages, by address
    stack_pointer: int = 0
    is_yielding: bool = False  # it has just called sched_yield

    def words(self) -> Iterator[int]:
        """Yield the words of its stack, the innermost first."""
        for address, page in self.stack.items():
            yield from memoryview(page).cast("Q")[max(self.stack_pointer - address, 0) // 8 :]

    def contents(self, start: int, size: int) -> bytes:
        """Return that part of its stack, up to the first page that is not resident."""
        first = address = start - start % mmap.PAGESIZE
        pages = []
        while address < start + size and address in self.stack:
            pages.append(self.stack[address])
            address += mmap.PAGESIZE
        return b"".join(pages)[start - first :][:size]


class Status(NamedTuple):
    state: str
    sleeps: int  # how often it has given up the CPU to wait
    preemptions: int  # how often it has given it up while it could run
    is_traced: bool


def status(thread: int) -> Status:
    """A main thread's id is its process's pid."""
    fields = dict(_STATUS_FIELD.findall(linux.read(f"/proc/{thread}/task/{thread}/status")))
    is_traced = fields.get(b"TracerPid", b"0") != b"0"
    switches = (int(fields.get(kind + b"voluntary_ctxt_switches", 0)) for kind in (b"", b"non"))
    return Status(fields.get(b"State", b"X")[:1].decode(), next(switches), next(switches), is_traced)


class Ticks(NamedTuple):
    user: int
    system: int


def ticks(thread: int) -> Ticks:
    fields = linux.read(f"/proc/{thread}/task/{thread}/stat").rpartition(b")")[2].split()
    return Ticks(*map(int, fields[11:13] or (0, 0)))


def others(pid: int) -> dict[int, str]:
    """Return the names of all its threads but the main one, by their ids."""
    ids = [thread for thread in map(int, files.entries(f"/proc/{pid}/task")) if thread != pid]
    return {thread: os.fsdecode(linux.read(f"/proc/{pid}/task/{thread}/comm")).strip() for thread in ids}


def names(pid: int) -> set[str]:
    with suppress(OSError):
        tids = os.listdir(f"/proc/{pid}/task")
        return {os.fsdecode(linux.read(f"/proc/{pid}/task/{tid}/comm")).strip() for tid in tids}
    return set()


def sample(thread: int, space: AddressSpace, *, spins: bool) -> Sample | None:
    """Return None if it could not be caught. Raises PermissionError if tracing is forbidden."""
    if not ARCHITECTURE:
        return None
    with suppress(FileNotFoundError, ProcessLookupError):
        if not spins:
            return _while_asleep(thread, space, ARCHITECTURE)
        with stops.postponed():
            return _while_stopped(thread, space, ARCHITECTURE)
    return None


def _while_asleep(thread: int, space: AddressSpace, architecture: _Architecture) -> Sample | None:
    """Only two registers are known, so the unwinding may end early."""
    # One that polls between short sleeps, as Open MPI does in MPI_Finalize, is seldom asleep on a busy node.
    until, earlier_sleeps = time.monotonic() + _CATCHING_SECONDS, -1
    while time.monotonic() < until and (sleeps := status(thread).sleeps) != earlier_sleeps:
        earlier_sleeps = sleeps
        for _ in range(_CATCHING_TRIES):
            with open(f"/proc/{thread}/syscall", "rb") as file:
                words = file.read().split()
            if len(words) > 2:
                pointer, program_counter = (int(word, 16) for word in words[-2:])
                stack = _stack(thread, pointer, space)
                return Sample(program_counter, {architecture.stack_pointer: pointer}, stack, pointer)
            time.sleep(0.0005)
    return None


def _stack(thread: int, pointer: int, space: AddressSpace) -> dict[int, bytes]:
    """The next mapping may be another thread's stack, or a device's. The stack may have grown since `space`."""
    mapping = space.mapping_at(pointer) or AddressSpace(thread).mapping_at(pointer)
    end = min(pointer + _STACK_BYTES, mapping.end) if mapping else pointer
    return dict(memory.resident(thread, pointer - _RED_ZONE, end))


def _ptrace(request: int, pid: int, address: int = 0, data: object = None) -> None:
    if _libc.ptrace(ctypes.c_long(request), ctypes.c_long(pid), ctypes.c_void_p(address), data):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _while_stopped(pid: int, space: AddressSpace, architecture: _Architecture) -> Sample | None:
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
        if not intercepted and _mark_for_restart(pid, values, architecture):
            _ptrace(_SET_REGISTERS, pid, _GENERAL_REGISTERS, vector)
        registers = {dwarf: values[place] for dwarf, place in enumerate(architecture.order)}
        pointer, is_yielding = (
            registers[architecture.stack_pointer],
            values[architecture.call_number] == architecture.sched_yield,
        )
        return Sample(
            values[architecture.program_counter], registers, _stack(pid, pointer, space), pointer, is_yielding
        )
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


def _mark_for_restart(thread: int, values: ctypes.Array[ctypes.c_uint64], architecture: _Architecture) -> bool:
    """The thread may have entered a system call since we looked. One that the stop has cut short is made again."""
    number, restart = values[architecture.call_number], architecture.restart
    if not restart or number >= 2**63:
        return False
    result = values[restart.result]
    if result == _MINUS - errno.EINTR:
        values[restart.result] = _MINUS - _RESTART_UNLESS_HANDLED
    elif 0 < result < _endless_bytes(thread, number, [values[place] for place in restart.arguments], restart):
        values[restart.result] = _MINUS - _RESTART
    return values[restart.result] != result


def _endless_bytes(thread: int, number: int, arguments: Sequence[int], restart: _Restart) -> int:
    """Return how many bytes that call asks of a source which loses nothing if it is read again; else 0."""
    if number == restart.getrandom:
        return arguments[1]
    is_endless = number == restart.read and linux.read_link(f"/proc/{thread}/fd/{arguments[0]}") in _ENDLESS_DEVICES
    return arguments[2] if is_endless else 0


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
        while not _is_our_child(pid) and not os.waitpid(pid, os.WNOHANG | _ANY_THREAD)[0] and time.monotonic() < until:
            time.sleep(0.01)


def _is_our_child(pid: int) -> bool:
    """Only a main thread is reaped as a child."""
    fields = linux.read(f"/proc/{pid}/status")
    return b"\nPPid:\t%d\n" % os.getpid() in fields and b"\nTgid:\t%d\n" % pid in fields
