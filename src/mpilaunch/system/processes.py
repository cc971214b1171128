"""Processes, read from /proc.

Every launch runs this code, so it does without psutil, whose import takes longer than starting Python.
The proofs also need fields that psutil lacks, such as a process's flags.
"""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from mpilaunch.front.inheritance import parse_environ
from mpilaunch.system import deadline, linux

_EXITING, _FORKED_WITHOUT_EXEC, _KERNEL_THREAD = 0x4, 0x40, 0x200000
_ENVIRON_BYTES = 2**23
TICKS = os.sysconf("SC_CLK_TCK")


class Process(NamedTuple):
    pid: int
    name: str
    state: str
    ppid: int
    group: int
    session: int
    terminal: int
    flags: int
    cpu: int
    threads: int
    start: int
    ignores_hangup: bool
    status: int
    lacks_environ: bool  # its environment is empty, or not ours to read

    @property
    def alive(self) -> bool:
        # A process whose first thread has ended shows as a zombie while the others run on.
        return self.state not in "ZX" or self.threads > 1

    @property
    def is_fork(self) -> bool:
        return bool(self.flags & _FORKED_WITHOUT_EXEC)

    @property
    def is_exiting(self) -> bool:
        """It has lost its environment by now, but may hold files for seconds more."""
        return bool(self.flags & _EXITING)

    @property
    def is_asleep(self) -> bool:
        """The state is only the first thread's, so this is known only where there is no other."""
        return self.state == "S" and self.threads == 1

    @property
    def age(self) -> float:
        return age_of(self.start)

    @property
    def label(self) -> str:
        return f"{self.name} (pid {self.pid})"


def age_of(start: int) -> float:
    """Seconds since a process started, by a clock that nobody can set."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) - start / TICKS


def ticks() -> int:
    """The present, in the unit of a process's start."""
    return int(time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS)


def visible() -> bool:
    """A /proc that belongs to another PID namespace would name the wrong processes."""
    return linux.read_link("/proc/self") == str(os.getpid())


def read(pid: int) -> Process | None:
    head, _, tail = linux.read(f"/proc/{pid}/stat", 4096).rpartition(b")")
    field = tail.split()
    if len(field) < 50:
        return None
    return Process(
        pid=pid,
        name=os.fsdecode(head.partition(b"(")[2]),
        state=field[0].decode(),
        ppid=int(field[1]),
        group=int(field[2]),
        session=int(field[3]),
        terminal=int(field[4]),
        flags=int(field[6]),
        cpu=int(field[11]) + int(field[12]),
        threads=int(field[17]),
        start=int(field[19]),
        ignores_hangup=bool(int(field[30]) & 1),
        status=int(field[49]),
        # The environment's bounds are equal during an exec too, but the end of the code is set only after it.
        lacks_environ=field[23] != b"0" and field[47] == field[48],
    )


def is_alive(pid: int, start: int) -> bool:
    found = read(pid)
    return found is not None and found.start == start and found.alive


def wait_gone(waited: Iterable[Process], timeout: float) -> list[Process]:
    """Return those that are still alive after the timeout."""
    until = time.monotonic() + timeout
    pause = 0.001
    left = list(waited)
    while (left := [process for process in left if is_alive(process.pid, process.start)]) and time.monotonic() < until:
        deadline.renew()
        time.sleep(pause)
        pause = min(pause * 1.2, 0.1)
    return left


def table(known: Iterable[Process] = ()) -> dict[int, Process]:
    """The known ones are taken as they are, and not read again."""
    found: dict[str, Process | None] = {str(process.pid): process for process in known}
    for _ in range(5):
        new = {name: read(int(name)) for name in os.listdir("/proc") if name.isdigit() and name not in found}
        found |= new
        # One that ended while we read may have forked first, as a daemon does.
        if all(process and process.alive for process in new.values()):
            break
    live = {process.pid: process for process in found.values() if process and process.alive}
    # A parent that ended after its child was read has passed the child on.
    return live | {p.pid: read(p.pid) or p for p in live.values() if p.ppid and p.ppid not in live}


def descendants(*roots: int) -> set[int]:
    """With the roots. Where the kernel lists each thread's children, this needs no look at other processes."""
    has_lists = os.path.exists(f"/proc/self/task/{os.getpid()}/children")
    everyone = [] if has_lists else table().values()
    found = list(roots)
    for pid in found:
        found += _listed_children(pid) if has_lists else [process.pid for process in everyone if process.ppid == pid]
    return set(found)


def _listed_children(pid: int) -> list[int]:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return []
    return [int(child) for thread in threads for child in linux.read(f"/proc/{pid}/task/{thread}/children").split()]


def ancestors(of: int = 0) -> Iterator[Process]:
    """A process's parent, its parent and so on, as far as /proc shows them. By default, ours."""
    pid = os.getppid()
    if of:
        first = read(of)
        pid = first.ppid if first else 0
    while pid and (process := read(pid)):
        yield process
        pid = process.ppid


def argv(pid: int) -> list[str]:
    return os.fsdecode(linux.read(f"/proc/{pid}/cmdline")).rstrip("\0").split("\0")


def _environ_block(pid: int) -> bytes:
    """It reads as empty during an exec, and a job's last act is often to start `nohup ... &`."""
    for _ in range(1000):
        block = linux.read(f"/proc/{pid}/environ", _ENVIRON_BYTES)  # in one piece: an exec would cut it short
        process = None if block else read(pid)
        if not process or process.flags & (_EXITING | _KERNEL_THREAD) or process.lacks_environ:
            break
        time.sleep(0.001)
    return block


def environ(pid: int) -> dict[str, str]:
    """The environment that a process was started with; later changes do not show."""
    return parse_environ(_environ_block(pid))


def intact_environ(pid: int) -> dict[str, str]:
    """Empty if the process has overwritten it, or its beginning, with a title and padding."""
    block = _environ_block(pid)
    last_entry = block[:-1].rpartition(b"\0")[2]
    has_zeros = block.startswith(b"\0") or b"\0\0" in block  # as setproctitle leaves them
    has_spaces = last_entry.endswith(b" ") and b"=" not in last_entry  # as Perl does
    return {} if has_zeros or has_spaces else parse_environ(block)


def maps(pid: int) -> bytes:
    return linux.read(f"/proc/{pid}/maps")


def descriptors(pid: int | str) -> dict[int, str]:
    try:
        names = os.listdir(f"/proc/{pid}/fd")
    except OSError:
        return {}
    return {int(name): linux.read_link(f"/proc/{pid}/fd/{name}") for name in names}


def open_descriptor(pid: int, fd: int, target: str) -> int | None:
    """Open another process's file for reading, if its descriptor still leads to that target.

    The process may reuse the number at any time, and opening one of its other files could disturb it or block us.
    """
    try:
        handle = os.open(f"/proc/{pid}/fd/{fd}", os.O_PATH)  # this only holds on to the file
    except OSError:
        return None
    try:
        path = f"/proc/self/fd/{handle}"
        return os.open(path, os.O_RDONLY | os.O_NONBLOCK) if linux.read_link(path) == target else None
    except OSError:
        return None
    finally:
        os.close(handle)


def open_memory_file(pid: int, name: str) -> int | None:
    """Open the file of that name that the process has in its memory, if it has one."""
    named = {fd: target for fd, target in descriptors(pid).items() if target.startswith(f"/memfd:{name}")}
    opened = (open_descriptor(pid, fd, target) for fd, target in named.items())
    return next((fd for fd in opened if fd is not None), None)


def read_memory_file(pid: int, name: str) -> bytes:
    if (fd := open_memory_file(pid, name)) is None:
        return b""
    with open(fd, "rb") as file:
        return file.read()


def identity(pid: int) -> tuple[int | None, list[int]]:
    """The real uid, and the pid in each namespace from ours inwards."""
    status = linux.read(f"/proc/{pid}/status")

    def numbers(name: bytes) -> list[int]:
        return [int(word) for word in status.partition(b"\n" + name)[2].partition(b"\n")[0].split()]

    uids = numbers(b"Uid:")
    return (uids[0] if uids else None), numbers(b"NSpid:") or [pid]


def last_pid() -> int:
    return int((linux.read("/proc/loadavg").split() or [b"0"])[-1])
