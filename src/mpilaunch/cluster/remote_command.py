"""Running `doctor`, `ps` or `clean` on many nodes, the same way as a job's nodes are asked (see ask.py).

Each node says at once that it has begun, and later what the command printed. So a dead node costs a short wait
even where the work itself may take long. The command travels as one word of hex digits, which no shell can misread.
"""

from __future__ import annotations

import math
import os
import selectors
import signal
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from mpilaunch.cluster import ask
from mpilaunch.front import own_process
from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model import codec
from mpilaunch.model.machine import Allocation
from mpilaunch.model.remote_command import RemoteCommand, Reply
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import files, linux
from mpilaunch.text import shortened

PREFIX = "command."  # tells it from a question of the watch
COMMANDS = ("doctor", "ps", "clean")
# These decide which MPI and which profile a node looks at. None is a secret, since anyone can read a command line.
_FORWARDED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "MPILAUNCH_PROFILE", "MPILAUNCH_PROFILE_PATH")
_BEGUN = "mpilaunch-begun"
_SILENT_SECONDS = 15
_MAX_SINGLE_STEPS = 64


def carry_out(word: str, environ: Mapping[str, str]) -> None:
    """On the node that is asked."""
    command = codec.decode(RemoteCommand, ask.unpack(word.removeprefix(PREFIX)))
    if command.words[0] not in COMMANDS:
        raise ValueError
    name = schedulers.node_name(environ) or os.uname().nodename
    os.write(1, f"\n{_BEGUN} {name}\n".encode())
    # The step that we run in is not the command's, which must not take itself for a rank.
    own = {
        variable: value
        for variable, value in environ.items()
        if not (schedulers.is_own_variable(variable) or launchers.is_identity(variable))
    }
    own |= schedulers.placement_variables(environ) | command.environ
    try:
        done = subprocess.run(
            [files.own_command(), *command.words],
            env=own,
            cwd=command.directory if os.access(files.real_path(command.directory), os.X_OK) else "/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=command.seconds,
        )
        said = os.fsdecode(done.stderr).partition("\n")[0].removeprefix("mpilaunch: ")
        problem = "" if done.returncode in (0, 1) and done.stdout else said or f"status {done.returncode}"
        reply = Reply(done.returncode, os.fsdecode(done.stdout), problem)
    except subprocess.TimeoutExpired:
        reply = Reply(problem="it did not finish in time")
    for line in ask.pieces(codec.encode(reply), name):
        os.write(1, f"\n{line}\n".encode())


def everywhere(
    words: Sequence[str],
    seconds: float,
    routes: Mapping[str, Allocation],
    environ: Mapping[str, str],
    tell: Callable[[str], None],
) -> dict[str, Reply]:
    """Each node's reply. Its route is the allocation through whose scheduler it is reached; without one, ssh."""
    forwarded = {name: environ[name] for name in _FORWARDED if name in environ}
    command = RemoteCommand(tuple(words), seconds, forwarded, linux.read_link("/proc/self/cwd") or "/")
    argv = [files.own_command() or "mpilaunch", "--question", PREFIX + ask.pack(codec.encode(command))]
    groups: dict[Allocation, list[str]] = {}
    round_ = _Round(argv, seconds, environ)
    try:
        for host, allocation in routes.items():
            if ask.short(host) == ask.short(os.uname().nodename):
                round_.start(argv, environ, [host])
            else:
                groups.setdefault(allocation, []).append(host)
        for allocation, hosts in groups.items():
            round_.send(allocation, hosts)
        round_.wait(lambda count: tell(f"{count} of {len(routes)} nodes have answered"), len(routes))
    finally:
        round_.end()
    return {host: round_.replies.get(host) or round_.in_place_of_reply(host) for host in routes}


class _Messenger:
    """One ssh fan-out, one step of the scheduler's, or the command on this node."""

    def __init__(self, process: subprocess.Popen[bytes], hosts: list[str], allocation: Allocation | None) -> None:
        self.process, self.allocation = process, allocation
        # Each host under its short and its full name, since a node may give either.
        self.hosts = {**{ask.short(host): host for host in hosts}, **{host: host for host in hosts}}
        self.unread = b""


class _Round:
    def __init__(self, argv: list[str], seconds: float, environ: Mapping[str, str]) -> None:
        self._argv, self._seconds, self._environ = argv, seconds, environ
        self._selector = selectors.DefaultSelector()
        self._messengers: list[_Messenger] = []
        self._lines: dict[str, list[str]] = {}
        self._remarks: dict[str, str] = {}
        self._begun: dict[str, float] = {}
        self._last_news = time.monotonic()
        self.replies: dict[str, Reply] = {}

    def send(self, allocation: Allocation, hosts: list[str]) -> None:
        if allocation.id:
            scheduler = schedulers.get(allocation.scheduler)
            argv, environ = scheduler.on_nodes(allocation, hosts, self._argv, self._environ)
            self.start([LocalMachine(environ).which(argv[0]) or argv[0], *argv[1:]], environ, hosts, allocation)
        else:
            self.start(ask.ssh_command(self._argv, hosts, self._seconds + _SILENT_SECONDS), self._environ, hosts)

    def start(
        self, argv: Sequence[str], environ: Mapping[str, str], hosts: list[str], allocation: Allocation | None = None
    ) -> None:
        parent = os.getpid()
        try:
            process = subprocess.Popen(
                argv,
                env=environ,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,
                preexec_fn=lambda: own_process.die_with(parent),
            )
        except OSError as error:
            self._remarks |= dict.fromkeys(hosts, f"{argv[0]}: {error.strerror}")
            return
        assert process.stdout
        self._messengers.append(_Messenger(process, hosts, allocation))
        self._selector.register(process.stdout, selectors.EVENT_READ, self._messengers[-1])

    def wait(self, tell: Callable[[int], None], total: int) -> None:
        while self._selector.get_map() and len(self.replies) < total:
            tell(len(self.replies))
            working = [began + self._seconds for host, began in self._begun.items() if host not in self.replies]
            left = max([self._last_news, *working]) + _SILENT_SECONDS - time.monotonic()
            if left <= 0:
                return
            for key, _ in self._selector.select(left):
                if data := os.read(key.fd, 2**16):
                    *lines, key.data.unread = (key.data.unread + data).split(b"\n")
                    for line in lines:
                        self._hear(key.data, os.fsdecode(line))
                else:
                    self._selector.unregister(key.fileobj)
                    self._ask_singly(key.data)

    def _hear(self, messenger: _Messenger, line: str) -> None:
        """The fan-out over ssh puts the node's name before each line. In a step, the node gives its own."""
        label, _, rest = line.partition(": ")
        words = (rest if label in messenger.hosts else line).split()
        named = label if label in messenger.hosts else ask.short("".join(words[1:2]))
        only = set(messenger.hosts.values())
        host = only.pop() if len(only) == 1 else messenger.hosts.get(named)
        if not host or not words:
            return
        if words[0] not in (_BEGUN, ask.TAG):
            if host not in self._remarks:  # ssh may have given this node up, and gone on to one that was waiting
                self._last_news = time.monotonic()
            self._remarks[host] = " ".join(words)
            return
        self._last_news = time.monotonic()
        self._begun.setdefault(host, self._last_news)
        self._lines.setdefault(host, []).append(line)
        if ask.is_last_piece(line):
            for whole in ask.assembled(self._lines[host]):
                with suppress(AttributeError, TypeError):
                    self.replies[host] = codec.decode(Reply, whole)

    def _ask_singly(self, ended: _Messenger) -> None:
        """A scheduler may give a step up on all of its nodes, because one of them is down."""
        hosts = set(ended.hosts.values())
        if ended.allocation and len(hosts) > 1:
            missing = sorted(hosts - set(self.replies))
            size = max(1, math.ceil(len(missing) / _MAX_SINGLE_STEPS))
            for at in range(0, len(missing), size):
                self.send(ended.allocation, missing[at : at + size])

    def in_place_of_reply(self, host: str) -> Reply:
        if host in self._begun:
            return Reply(problem="it did not finish in time")
        return Reply(problem="it did not answer", remark=shortened(self._remarks.get(host, ""), 160))

    def end(self) -> None:
        """A step that has done its work is given a moment to end by itself, or it would count as cancelled."""
        until = time.monotonic() + 1
        for each in self._messengers:
            with suppress(subprocess.TimeoutExpired):
                each.process.wait(max(until - time.monotonic(), 0))
            if each.process.returncode is None:
                os.killpg(each.process.pid, signal.SIGKILL)
                each.process.wait()
