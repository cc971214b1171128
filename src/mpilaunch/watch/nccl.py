"""Asking NCCL's RAS service which ranks have launched fewer collectives than others.

Since version 2.24 each rank listens for such questions, and any one answers for its whole job. The port is shared by
all of a user's processes, so it is used only if every socket that listens there is held by one of this job's ranks.
"""

from __future__ import annotations

import json
import re
import socket
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress

from mpilaunch import text
from mpilaunch.model.watch import Collectives, RankView
from mpilaunch.system import linux, processes, sockets, threads, traffic

_DEFAULT_PORT = 28028
_SECONDS, _MOST_BYTES = 6, 2**26
# Before version 2.28.7 the second line gets an error, and the report is text.
_REQUESTS = (b"TIMEOUT 2\n", b"SET FORMAT json\n", b"VERBOSE STATUS\n")
_UNEVEN = re.compile(
    r"^ *Communicator ranks have different \w+ operation counts\n((?: *(?:Rank \d+|\d+ ranks) .*\n)+)", re.MULTILINE
)
_COUNT = re.compile(r"launched up to operation (\d+)|not launched any operations")
_PROCESS = re.compile(r"managed by process (\d+)")

_THREADS = "pt_nccl"  # how PyTorch names its watchdogs
_BUFFER_SIZES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")  # the first one that is set counts
_RECORDS = "PyTorch's flight recorder keeps the last collectives: once NCCL times out, give its dumps to torchfrtrace"
_MAY_RECORD = f"{_RECORDS}; before PyTorch 2.11 it is off unless {_BUFFER_SIZES[1]} is set, as to 2000"
_IS_OFF = "PyTorch's flight recorder would keep the last collectives, but {}=0 switches it off"

# For one kind of collective on one communicator: each count, with the pids that are known to have it.
_Counts = dict[int, list[int]]


def ask(ranks: Sequence[RankView]) -> Collectives | None:
    """Return None if those ranks have no such service, or it does not answer."""
    if not (address := _own_address(ranks)):
        return None
    with (
        suppress(OSError),
        socket.create_connection(address, _SECONDS) as connection,
        connection.makefile("rb") as replies,
    ):
        for request in _REQUESTS[:-1]:
            connection.sendall(request)
            replies.readline(1024)
        connection.sendall(_REQUESTS[-1])
        report, until = b"", time.monotonic() + _SECONDS
        while part := replies.read1(2**20):
            report += part
            if time.monotonic() > until or len(report) > _MOST_BYTES:
                return None
        return parse(report.decode(errors="replace"))
    return None


def _own_address(ranks: Sequence[RankView]) -> tuple[str, int] | None:
    pid = ranks[0].pid
    if linux.read_link(f"/proc/{pid}/ns/net") != linux.read_link("/proc/self/ns/net"):
        return None
    port = text.whole_number(processes.environ(pid).get("NCCL_RAS_ADDR", "").rpartition(":")[2]) or _DEFAULT_PORT
    listeners = [found for found in sockets.table() if found.state == sockets.LISTEN and found.port == port]
    held = {target for rank in ranks for target in processes.descriptors(rank.pid).values()} if listeners else set()
    if not listeners or any(f"socket:[{listener.inode}]" not in held for listener in listeners):
        return None
    address = traffic.address_of(listeners[0].address)
    loopback = "127.0.0.1" if address.version == 4 else "::1"
    return loopback if address.is_unspecified else str(address), port


def parse(report: str) -> Collectives | None:
    try:
        counts = list(_of_json(report) if report.lstrip().startswith("{") else _of_text(report))
    except (AttributeError, LookupError, TypeError, ValueError):
        return None
    behind = {pid for own in counts for count, pids in own.items() if count < max(own) for pid in pids}
    digest = text.digest(repr(sorted(sorted((count, sorted(pids)) for count, pids in own.items()) for own in counts)))
    return Collectives(digest, any(len(own) > 1 for own in counts), tuple(sorted(behind)))


def _of_json(report: str) -> Iterator[_Counts]:
    for communicator in json.loads(report)["communicators"]:
        by_kind: dict[str, _Counts] = {}
        for rank in communicator["ranks"]:
            for kind, count in rank["collective_counts"].items():
                by_kind.setdefault(kind, {}).setdefault(int(count), []).append(int(rank["pid"]))
        yield from by_kind.values()


def _of_text(report: str) -> Iterator[_Counts]:
    """It has counts only where they differ. A line with a count may be followed by one for each rank that has it."""
    for lines in _UNEVEN.findall(report):
        counts: _Counts = {}
        pids: list[int] = []
        for line in lines.splitlines():
            if count := _COUNT.search(line):
                pids = counts.setdefault(int(count[1] or 0), [])
            pids += map(int, _PROCESS.findall(line))
        yield counts


def flight_recorder_remarks(ranks: Sequence[RankView]) -> list[str]:
    for rank in ranks:
        if any(name.startswith(_THREADS) for name in threads.names(rank.pid)):
            environ = processes.environ(rank.pid)
            setting = next((name for name in _BUFFER_SIZES if name in environ), "")
            return [_IS_OFF.format(setting) if environ.get(setting) == "0" else _RECORDS if setting else _MAY_RECORD]
    return []
