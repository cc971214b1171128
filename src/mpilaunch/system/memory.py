"""Reading another process's memory without changing it.

Reading a page of shared memory that is not resident would allocate it, and could fill /dev/shm. So only
pages that the process's page table has are read.
"""

from __future__ import annotations

import bisect
import itertools
import mmap
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from mpilaunch.system import linux, processes

_ENTRY = 8  # bytes for each page in /proc/PID/pagemap; the highest bit says that it is present
_HIGHEST_BYTE = _ENTRY - 1 if sys.byteorder == "little" else 0
_HAS_HIGHEST_BIT = re.compile(rb"[\x80-\xff]")
_PAGES_AT_ONCE = 2**14
# How far into one mapping to search, since a sparse window may span terabytes, and how many of its pages to read.
_LARGEST_SCAN, _READ_PAGES = 2**30, 2**14
_SAMPLED_BYTES, _SAMPLED_PAGES = 2**24, 8


class MemoryMapping(NamedTuple):
    start: int
    end: int
    permissions: str
    offset: int
    inode: str
    path: str


def mappings(pid: int, containing: str = "") -> list[MemoryMapping]:
    return [_mapping(line) for line in os.fsdecode(processes.maps(pid)).splitlines() if containing in line]


def _mapping(line: str) -> MemoryMapping:
    span, permissions, offset, device, inode, *path = line.split(None, 5)
    start, end = (int(address, 16) for address in span.split("-"))
    return MemoryMapping(start, end, permissions, int(offset, 16), f"{device}/{inode}", "".join(path))


class AddressSpace:
    """A process's mappings, as they were when this was made. Of its hundreds, a stack points into only a few."""

    def __init__(self, pid: int) -> None:
        self._lines = os.fsdecode(processes.maps(pid)).splitlines()
        self._starts = [int(line.partition("-")[0], 16) for line in self._lines]
        self._parsed: dict[int, MemoryMapping] = {}

    def mapping_at(self, address: int) -> MemoryMapping | None:
        index = bisect.bisect_right(self._starts, address) - 1
        if index < 0:
            return None
        if index not in self._parsed:
            self._parsed[index] = _mapping(self._lines[index])
        return self._parsed[index] if address < self._parsed[index].end else None

    def code_at(self, address: int) -> str:
        """Return the path of the program or library whose code is there, or nothing."""
        mapping = self.mapping_at(address)
        return mapping.path if mapping and "x" in mapping.permissions else ""


def read(pid: int, start: int, size: int) -> bytes:
    """Only for pages that are known to be resident. Returns nothing if the process has gone."""
    try:
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            return os.pread(memory.fileno(), size, start)
    except OSError:
        return b""


def resident(pid: int, start: int, end: int) -> Iterator[tuple[int, bytes]]:
    """The address and the contents of each resident page. Raises OSError if we may not look."""
    with _opened(pid) as (table, memory):
        for address in _resident_addresses(table, start, end):
            yield address, os.pread(memory, mmap.PAGESIZE, address)


def private_contents(pid: int, limit: int) -> bytes | None:
    """Return all that it has on its heaps. None if that is more than the limit, is partly swapped out or is closed."""
    heaps = [mapping for mapping in mappings(pid, " rw-p ") if mapping.path in ("", "[heap]")]
    pages: list[bytes] = []
    try:
        for heap in heaps:
            if heap.end - heap.start > _LARGEST_SCAN:
                return None
            pages += [page for _, page in itertools.islice(resident(pid, heap.start, heap.end), limit // mmap.PAGESIZE)]
            if len(pages) * mmap.PAGESIZE >= limit:
                return None
    except OSError:
        return None
    is_whole = re.search(rb"\nVmSwap:\s*0 kB", linux.read(f"/proc/{pid}/status"))
    return b"".join(pages) if pages and is_whole else None


def shared_checksums(pid: int, seen: set[tuple[str, int]], *, thorough: bool) -> Iterator[int]:
    """One for each shared file that it can write, of resident pages. Pages that were seen before are skipped."""
    shared = [
        mapping for mapping in mappings(pid, " rw-s ") if mapping.permissions == "rw-s" and not _is_device(mapping.path)
    ]
    with _opened(pid) as (table, memory):
        for mapping in shared:
            checksum = 0
            for address in _first_pages(table, mapping) if thorough else _outer_pages(table, mapping):
                page = (mapping.inode, mapping.offset + address - mapping.start)
                if page not in seen:
                    seen.add(page)
                    checksum = zlib.crc32(os.pread(memory, mmap.PAGESIZE, address), checksum)
            yield checksum


def _is_device(path: str) -> bool:
    """A device's registers must never be read."""
    return path.startswith(("/dev/", "anon_inode:", "/sys/")) and not path.startswith(("/dev/shm/", "/dev/zero"))


def _first_pages(table: int, mapping: MemoryMapping) -> Iterable[int]:
    end = min(mapping.end, mapping.start + _LARGEST_SCAN)
    return itertools.islice(_resident_addresses(table, mapping.start, end), _READ_PAGES)


def _outer_pages(table: int, mapping: MemoryMapping) -> Iterable[int]:
    """A library's queues come first in its segment. Open MPI adds those for its busiest peers last."""
    end = min(mapping.end, mapping.start + _SAMPLED_BYTES)
    addresses = list(_resident_addresses(table, mapping.start, end))
    return addresses[:_SAMPLED_PAGES] + addresses[-_SAMPLED_PAGES:]


@contextmanager
def _opened(pid: int) -> Iterator[tuple[int, int]]:
    """The descriptors of its page table and its memory."""
    with (
        open(f"/proc/{pid}/pagemap", "rb", buffering=0) as table,
        open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
    ):
        yield table.fileno(), memory.fileno()


def _resident_addresses(table: int, start: int, end: int) -> Iterator[int]:
    addresses = range(start - start % mmap.PAGESIZE, end, mmap.PAGESIZE)
    for first in range(0, len(addresses), _PAGES_AT_ONCE):
        part = addresses[first : first + _PAGES_AT_ONCE]
        entries = os.pread(table, len(part) * _ENTRY, part[0] // mmap.PAGESIZE * _ENTRY)
        # A loop over the entries would take a tenth of a second for Intel MPI's sparse gigabyte.
        for present in _HAS_HIGHEST_BIT.finditer(entries[_HIGHEST_BYTE::_ENTRY]):
            yield part[present.start()]
