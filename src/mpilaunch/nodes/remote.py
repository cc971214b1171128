"""Sending one request to other nodes, and collecting their replies. ask.py has the kinds of request.

A carrier is the local process that reaches the nodes: a step of the scheduler's, ClusterShell's fan-out over ssh, or
the launcher's own remote shell. It runs `mpilaunch --question WORD` on each, so there is no daemon, and no port of
ours. The request travels as one word of hex digits, which no shell can misread.

A node says at once that it has begun, and later sends its reply in numbered lines. So a dead node costs a short wait
even where the work itself may take long. A node that is slow, lacks mpilaunch or cannot read the request has no reply.
"""

from __future__ import annotations

import errno
import json
import math
import os
import select
import shlex
import time
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar

from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model.machine import Allocation
from mpilaunch.nodes.shells import RemoteShell
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import commands, deadline, files
from mpilaunch.text import short_host

if TYPE_CHECKING:
    from subprocess import Popen

Value = TypeVar("Value")
OPTION = "--question"
UNREADABLE = (AttributeError, LookupError, TypeError, ValueError, zlib.error)
_TAG = "mpilaunch-answer"
_PIECE = 900  # srun may cut a longer line, and put another node's output in between
_SILENT_SECONDS = 15  # what a node gets beyond the time for its work
_EXIT_SECONDS = 1
_FAN_OUT = 64
_MAX_WAVES = 4
_CLUSH_SECONDS = 5  # to start and to end
_MAX_SINGLE_STEPS = 64
_SSH_OPTIONS = "-oBatchMode=yes -oConnectTimeout=10"


def _pack(value: object) -> str:
    return zlib.compress(json.dumps(value).encode()).hex()


def unpack(word: str) -> Any:
    return json.loads(zlib.decompress(bytes.fromhex(word)))


def reply_lines(value: object, sender: str) -> list[str]:
    packed = _pack(value)
    pieces = [packed[at : at + _PIECE] for at in range(0, len(packed), _PIECE)]
    return [f"{_TAG} {sender} {number} {len(pieces)} {piece}" for number, piece in enumerate(pieces)]


def reply(work: Callable[[], object], environ: Mapping[str, str]) -> None:
    """On the node that is asked, send what the work returns."""
    sender = schedulers.node_name(environ) or os.uname().nodename
    os.write(1, f"\n{_TAG} {sender}\n".encode())
    for line in reply_lines(work(), sender):
        os.write(1, f"\n{line}\n".encode())


class Inbox(Generic[Value]):
    """What the nodes have sent, by host."""

    def __init__(self, decode: Callable[[Any], Value]) -> None:
        self._decode = decode
        self._pieces: dict[str, dict[int, str]] = {}
        self.replies: dict[str, Value] = {}
        self.begun: dict[str, float] = {}
        self.remarks: dict[str, str] = {}  # the last thing that ssh or the scheduler has said of a node
        self.last_news = time.monotonic()

    def read(self, line: str, hosts: Collection[str]) -> None:
        """Take a line from the carrier for those hosts. ssh's has the host before it, and in a step a node gives it."""
        label, _, rest = line.partition(": ")
        host, text = (label, rest) if label in hosts else (next(iter(hosts)) if len(hosts) == 1 else "", line)
        if words := text.partition(_TAG)[2].split():
            self._read_piece(host or _listed_as(words[0], hosts), words[1:])
        elif host and text.strip():
            if host not in self.remarks:  # ssh may have given this node up, and gone on to one that was waiting
                self.last_news = time.monotonic()
            self.remarks[host] = " ".join(text.split())

    def _read_piece(self, host: str, words: list[str]) -> None:
        self.last_news = time.monotonic()
        self.begun.setdefault(host, self.last_news)
        if not words:  # it has begun, perhaps for the second time
            self._pieces.pop(host, None)
            return
        with suppress(*UNREADABLE):
            number, count, piece = words
            pieces = self._pieces.setdefault(host, {})
            pieces[int(number)] = piece
            if len(pieces) == int(count):
                self.replies[host] = self._decode(unpack("".join(pieces[at] for at in sorted(pieces))))


def _listed_as(name: str, hosts: Collection[str]) -> str:
    """Return the host that a node's name stands for. Either may have a domain that the other lacks."""
    return name if name in hosts else next((host for host in hosts if short_host(host) == short_host(name)), name)


def _without_rank(environ: Mapping[str, str]) -> dict[str, str]:
    """With a rank's variables, a carrier would pass for a rank, and its end for a failure."""
    return {name: value for name, value in environ.items() if not launchers.varies_by_rank(name)}


class _Carrier(NamedTuple):
    hosts: frozenset[str]
    allocation: Allocation | None  # of a step
    unread: bytearray


class RemoteCall(Generic[Value]):
    """One request, whose work may take a node that many seconds. `commands.end_all` stops it from another thread."""

    def __init__(
        self, request: object, decode: Callable[[Any], Value], environ: Mapping[str, str], seconds: float = 0
    ) -> None:
        self._words = [files.own_command() or "mpilaunch", OPTION, _pack(request)]
        self._environ, self._seconds = environ, seconds
        self._carrier_environ = _without_rank(environ)
        self._timeout = seconds + _SILENT_SECONDS
        self._started: list[Popen[bytes]] = []
        self._open: dict[int, _Carrier] = {}  # by the descriptor of its output
        self.inbox = Inbox(decode)

    def once(
        self, hosts: Sequence[str], allocation: Allocation | None = None, shells: Mapping[str, RemoteShell] = {}
    ) -> dict[str, Value]:
        """Return the replies that come within a fixed time: by a step in the allocation, a host's shell, or else ssh.

        For a step, the hosts are all of the allocation's, or any of those in a part of a heterogeneous one.
        """
        waiting = {host: shell for host, shell in shells.items() if not shell.is_plain_ssh}
        try:
            if allocation:
                self._start_step(hosts, allocation, is_on_all=allocation.part is None)
                seconds = self._timeout
            else:
                if plain := [host for host in hosts if host not in waiting]:
                    self._start_ssh(plain)
                seconds = min(math.ceil(len(hosts) / _FAN_OUT), _MAX_WAVES) * self._timeout + _CLUSH_SECONDS
            until = time.monotonic() + seconds
            while (self._open or waiting) and (left := until - time.monotonic()) > 0:
                if waiting and len(self._open) < _FAN_OUT:
                    host, shell = waiting.popitem()
                    self._start(shell.running(shlex.join(self._words)), _without_rank(shell.environ), [host])
                else:
                    self._receive(left)
        finally:
            self._end(patience=0 if self._open else _EXIT_SECONDS)
        return self.inbox.replies

    def persistently(self, routes: Mapping[str, Allocation], tell: Callable[[int], None]) -> dict[str, Value]:
        """Return the replies, waiting for as long as any node has news or is at work. `tell` gets their number so far.

        A host's route is the allocation through whose scheduler it is reached. An empty one means ssh.
        """
        inbox = self.inbox
        try:
            self._start_all(routes)
            while self._open and not inbox.replies.keys() >= routes.keys():
                tell(len(inbox.replies))
                working = [began + self._seconds for host, began in inbox.begun.items() if host not in inbox.replies]
                left = max([inbox.last_news, *working]) + _SILENT_SECONDS - time.monotonic()
                if left <= 0:
                    break
                for ended in self._receive(left):
                    self._retry_singly(ended)
        finally:
            self._end(patience=_EXIT_SECONDS)
        return inbox.replies

    def _start_all(self, routes: Mapping[str, Allocation]) -> None:
        groups: dict[Allocation, list[str]] = {}
        for host, allocation in routes.items():
            if short_host(host) == short_host(os.uname().nodename):
                self._start(self._words, self._environ, [host])
            else:
                groups.setdefault(allocation, []).append(host)
        for allocation, hosts in groups.items():
            if allocation.id:
                self._start_step(hosts, allocation)
            else:
                self._start_ssh(hosts)

    def _retry_singly(self, ended: _Carrier) -> None:
        """A scheduler may give a step up on all of its nodes, because one of them is down."""
        if ended.allocation and len(ended.hosts) > 1:
            missing = sorted(ended.hosts - self.inbox.replies.keys())
            size = max(1, math.ceil(len(missing) / _MAX_SINGLE_STEPS))
            for at in range(0, len(missing), size):
                self._start_step(missing[at : at + size], ended.allocation)

    def _start_step(self, hosts: Sequence[str], allocation: Allocation, *, is_on_all: bool = False) -> None:
        scheduler = schedulers.get(allocation.scheduler)
        machine = LocalMachine(self._carrier_environ)
        if is_on_all:
            argv, environ = scheduler.on_each_node(allocation, len(hosts), self._words, machine)
        else:
            argv, environ = scheduler.on_nodes(allocation, hosts, self._words, machine)
        self._start(argv, environ, hosts, allocation)

    def _start_ssh(self, hosts: Sequence[str]) -> None:
        clush = files.own_python("from ClusterShell.CLI.Clush import main; main()")
        options = ["-f", str(_FAN_OUT), "-u", str(self._timeout), "-o", _SSH_OPTIONS, "--nostdin", "--color=never"]
        self._start([*clush, *options, "-w", ",".join(hosts), shlex.join(self._words)], self._carrier_environ, hosts)

    def _start(
        self, argv: Sequence[str], environ: Mapping[str, str], hosts: Sequence[str], step_in: Allocation | None = None
    ) -> None:
        try:
            # The path is empty if a directory on PATH does not answer, and a search by exec would then hang.
            if not (path := files.which(argv[0], environ)):
                raise OSError(errno.ENOENT, os.strerror(errno.ENOENT))
            process = commands.start([path, *argv[1:]], environ)
        except OSError as error:
            self.inbox.remarks |= dict.fromkeys(hosts, f"{argv[0]}: {error.strerror}")
            return
        assert process.stdout
        self._started.append(process)
        self._open[process.stdout.fileno()] = _Carrier(frozenset(hosts), step_in, bytearray())

    def _receive(self, seconds: float) -> list[_Carrier]:
        """Wait at most that long for output, and read it. Return the carriers whose output has ended."""
        poll, ended = select.poll(), []
        for fd in self._open:
            poll.register(fd, select.POLLIN)
        with deadline.extended(seconds):
            ready = poll.poll(1000 * min(seconds, commands.LONGEST_WAIT))
        for fd, _ in ready:
            carrier, data = self._open[fd], os.read(fd, 2**16)
            *lines, carrier.unread[:] = (carrier.unread + data).split(b"\n")
            for line in lines:
                self.inbox.read(os.fsdecode(bytes(line)), carrier.hosts)
            if not data:
                ended.append(self._open.pop(fd))
        return ended

    def _end(self, patience: float) -> None:
        """A step that has done its work is given a moment to end by itself, or it would count as cancelled."""
        until = time.monotonic() + patience
        for process in self._started:
            commands.finish(process, until - time.monotonic())
