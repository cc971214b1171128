"""What the threads of a process are waiting for, read from /proc without waking any of them.

/proc/PID/syscall has a call's arguments, but takes the right to trace the process, which Yama gives only to an
ancestor. /proc/PID/wchan does not, and names only the kind of wait.
"""

from __future__ import annotations

import math
import os
import re
import signal
import struct
import time
from contextlib import suppress
from enum import Enum
from typing import NamedTuple

from mpilaunch.system import files, linux, memory

_NUMBERS = {  # on x86_64 and on aarch64
    "read": (0, 63),
    "write": (1, 64),
    "poll": (7, None),
    "select": (23, None),
    "nanosleep": (35, 101),
    "recvfrom": (45, 207),
    "recvmsg": (47, 212),
    "futex": (202, 98),
    "clock_nanosleep": (230, 115),
    "pselect6": (270, 72),
    "ppoll": (271, 73),
}
_COLUMN = {"x86_64": 0, "aarch64": 1}.get(os.uname().machine)
_CALLS = {numbers[_COLUMN]: name for name, numbers in _NUMBERS.items() if _COLUMN is not None}
# Which argument points to the call's time limit. All these structures begin with the seconds.
_LIMIT_ARGUMENT = {"nanosleep": 0, "clock_nanosleep": 2, "ppoll": 2, "futex": 3, "select": 4, "pselect6": 4}
_TIMER_ABSTIME, _FUTEX_WAIT_BITSET, _FUTEX_COMMAND, _FUTEX_CLOCK_REALTIME = 1, 9, 0x7F, 0x100
_NEGATIVE = 2**31


class Cause(Enum):
    RUNNING = "running"  # or stopped, or waiting for a disk
    READ = "read"
    WRITE = "write"
    LOCK = "lock"
    TIMER = "timer"
    POLL = "poll"
    OTHER = "other"


# Parts of the names of the kernel's functions, which change between its versions.
_KERNEL_FUNCTIONS = (
    ("pipe_read", Cause.READ),
    ("pipe_write", Cause.WRITE),
    ("futex", Cause.LOCK),
    ("nanosleep", Cause.TIMER),
    ("poll", Cause.POLL),
    ("select", Cause.POLL),
)
_CAUSES = {
    **dict.fromkeys(("read", "recvfrom", "recvmsg"), Cause.READ),
    **dict.fromkeys(("nanosleep", "clock_nanosleep"), Cause.TIMER),
    **dict.fromkeys(("poll", "ppoll", "select", "pselect6"), Cause.POLL),
    "write": Cause.WRITE,
    "futex": Cause.LOCK,
}


class Sleep(NamedTuple):
    thread: int
    cause: Cause
    switches: int  # how often it has left a CPU, so that this changes whenever it has run
    seconds: float | None = None  # until it wakes by itself, at most; infinite if it never does; None if unknown
    subject: int | None = None  # the descriptor, or the lock's address; None if that is unknown


def waits(pid: int) -> list[Sleep]:
    """Return one for each thread, the main one first."""
    threads = sorted(map(int, files.entries(f"/proc/{pid}/task")), key=lambda thread: (thread != pid, thread))
    return [wait_of(pid, thread) for thread in threads]


def catches_alarm(pid: int) -> bool:
    """Return whether it has a handler for SIGALRM, and so may be woken by an alarm, which /proc does not show."""
    caught = re.search(rb"SigCgt:\s*(\w+)", linux.read(f"/proc/{pid}/status"))
    return bool(caught and int(caught[1], 16) >> (signal.SIGALRM - 1) & 1)


def wait_of(pid: int, thread: int) -> Sleep:
    task = f"/proc/{pid}/task/{thread}"
    status = linux.read(f"{task}/status")
    switches = sum(map(int, re.findall(rb"ctxt_switches:\s*(\d+)", status)))
    call = linux.read(f"{task}/syscall").split()
    if b"\nState:\tS" not in status or call == [b"running"]:
        return Sleep(thread, Cause.RUNNING, switches)
    name = _CALLS.get(int(call[0])) if len(call) > 6 else None
    if not name:
        function = linux.read(f"{task}/wchan").decode()
        cause = next((cause for part, cause in _KERNEL_FUNCTIONS if part in function), Cause.OTHER)
        return Sleep(thread, cause, switches, math.inf if cause in (Cause.READ, Cause.WRITE) else None)
    arguments = [int(word, 16) for word in call[1:7]]
    # Before 3.11, Python's sleep() is a select() on no descriptor.
    cause = Cause.TIMER if "select" in name and not arguments[0] else _CAUSES[name]
    return Sleep(thread, cause, switches, _seconds(pid, name, arguments), arguments[0])


def _seconds(pid: int, call: str, arguments: list[int]) -> float | None:
    if call == "poll":
        return math.inf if arguments[2] & _NEGATIVE else arguments[2] / 1000
    address = arguments[_LIMIT_ARGUMENT[call]] if call in _LIMIT_ARGUMENT else 0
    if not address:
        return math.inf
    with suppress(OSError, struct.error):
        for start, page in memory.resident(pid, address, address + 1):
            return float(struct.unpack_from("q", page, address - start)[0]) - _present(call, arguments)
    return None


def _present(call: str, arguments: list[int]) -> float:
    """Return the time by the call's clock if its limit is a moment, and 0 if that is a duration."""
    if call == "clock_nanosleep" and arguments[1] & _TIMER_ABSTIME:
        return time.clock_gettime(arguments[0] % _NEGATIVE)
    if call == "futex" and arguments[1] & _FUTEX_COMMAND == _FUTEX_WAIT_BITSET:
        return time.time() if arguments[1] & _FUTEX_CLOCK_REALTIME else time.monotonic()
    return 0
