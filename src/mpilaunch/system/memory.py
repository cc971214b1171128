"""Reading another process's memory without changing it.

Reading a page of shared memory that is not resident would allocate it, and could fill /dev/shm. So only
pages that the process's page table has are read.
"""

from __future__ import annotations

import mmap
import os
import zlib
from collections.abc import Iterator
from typing import NamedTuple

from mpilaunch.system import processes

_ENTRY = 8  # bytes for each page in /proc/PID/pagemap; the highest bit says that it is present
_PAGES_AT_ONCE = 2**14
_LARGEST_SCAN = 2**30  # of one mapping, since a sparse window may span terabytes


class Mapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    inode: str
    path: str


def mappings(pid: int, containing: str = "") -> list[Mapping]:
    found = []
    for line in (each for each in os.fsdecode(processes.maps(pid)).splitlines() if containing in each):
        span, permissions, offset, device, inode, *path = line.split(None, 5)
        start, end = (int(address, 16) for address in span.split("-"))
        found.append(Mapping(start, end, permissions, int(offset, 16), f"{device}/{inode}", "".join(path)))
    return found


def resident(pid: int, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """The address and the contents of each resident page. Raises OSError if we may not look."""
    with (
        open(f"/proc/{pid}/pagemap", "rb", buffering=0) as table,
        open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
    ):
        for first in range(start // mmap.PAGESIZE, -(-end // mmap.PAGESIZE), _PAGES_AT_ONCE):
            count = min(_PAGES_AT_ONCE, -(-end // mmap.PAGESIZE) - first)
            entries = memoryview(os.pread(table.fileno(), count * _ENTRY, first * _ENTRY)).cast("Q")
            for page, entry in enumerate(entries, first):
                if entry >> 63:
                    yield page * mmap.PAGESIZE, os.pread(memory.fileno(), mmap.PAGESIZE, page * mmap.PAGESIZE)


def shared_checksum(pid: int, seen: set[tuple[str, int]], pages_each: int) -> int:
    """Of the first resident pages of each shared file that it can write. Pages that were seen before are skipped."""
    checksum = 0
    for each in mappings(pid, " rw-s "):
        # A device's registers must never be read.
        is_device = each.path.startswith(("/dev/", "anon_inode:", "/sys/")) and not each.path.startswith("/dev/shm/")
        if each.permissions != "rw-s" or (is_device and not each.path.startswith("/dev/zero")):
            continue
        pages = resident(pid, each.start, min(each.end, each.start + _LARGEST_SCAN))
        for _, (address, contents) in zip(range(pages_each), pages):
            page = (each.inode, each.offset + address - each.start)
            if page not in seen:
                seen.add(page)
                checksum = zlib.crc32(contents, checksum)
    return checksum
