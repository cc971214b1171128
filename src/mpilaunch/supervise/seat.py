"""How the ranks of one launch on a node agree which of them is the first, and how the others talk to it.

The seat is a Unix socket with an abstract name. So the kernel lets only one process have it, and frees it when that
one dies, and no file is left. Anyone may take any such name, so each side checks that the other is its sibling.

Every rank reads this file from the install, and so it imports next to nothing (supervise/lent_code.py).
"""

from __future__ import annotations

import _socket  # `socket` would add a third to the time that a further rank spends on imports
import fcntl
import marshal
import os
import sys
import zlib
from contextlib import suppress

from mpilaunch.integrations import rank_starters

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# What a further rank says.
STARTED = "started"  # with the pid of its command
ENDED = "ended"  # with its command's wait status
DONE = "done"  # with that status; it leaves the cleaning to the keeper
JOINED = "joined"  # it holds the job's record itself from now on
LEFT = "left"  # it has no plan that it can use, and makes its own
# What the keeper says, besides its answers.
WAKE = "wake"

_PLAN_SECONDS = 10
_BACKLOG = 4096
_FIRST_DESCRIPTOR = 200  # a stale PMI_FD may name a low one, and the socket would pass for the launcher's
_LENGTH_BYTES = 4
_FD_BYTES = 4

# Like a descriptor, it belongs to the process. It is taken before the code that uses it has been loaded.
_listener: _socket.socket | None = None


class Channel:
    """Messages of plain values. A failure reads as the end of the connection."""

    def __init__(self, connection: _socket.socket) -> None:
        self._connection = connection
        self.fd = connection.fileno()

    @property
    def peer(self) -> int | None:
        """The pid of the process at the other end, if it is this user's."""
        credentials = self._connection.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
        pid, uid, _ = memoryview(credentials).cast("I")
        return pid if uid == os.geteuid() else None

    def send(self, message: Any, seconds: float = 1) -> None:
        data = marshal.dumps(message)
        try:
            self._connection.settimeout(seconds)
            self._connection.sendall(len(data).to_bytes(_LENGTH_BYTES, "big") + data, _socket.MSG_NOSIGNAL)
        except OSError:
            with suppress(OSError):  # the other side must not wait for the rest of the message
                self._connection.shutdown(_socket.SHUT_WR)

    def receive(self, seconds: float) -> Any:
        """None if nothing has come in that time, or the other side has gone."""
        with suppress(OSError):
            self._connection.settimeout(seconds)
            return marshal.loads(self._read(int.from_bytes(self._read(_LENGTH_BYTES), "big")))
        return None

    def send_file(self, fd: int | None) -> None:
        """As a descriptor, so that the sender need not wait until a large file has been read."""
        rights = [] if fd is None else [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, fd.to_bytes(_FD_BYTES, sys.byteorder))]
        try:
            self._connection.sendmsg([b"!"], rights, _socket.MSG_NOSIGNAL)
        except OSError:  # the kernel limits the descriptors that are on their way
            with suppress(OSError):
                self._connection.send(b"!", _socket.MSG_NOSIGNAL)

    def receive_file(self, seconds: float) -> bytes | None:
        """Its contents, which are empty if there was none to send. None as for `receive`."""
        with suppress(OSError):
            self._connection.settimeout(seconds)
            mark, rights, _, _ = self._connection.recvmsg(1, _socket.CMSG_LEN(_FD_BYTES), _socket.MSG_CMSG_CLOEXEC)
            if not rights:
                return b"" if mark else None
            with open(int.from_bytes(rights[0][2], sys.byteorder), "rb") as file:
                # All receivers share its position, which pread leaves alone.
                return os.pread(file.fileno(), os.fstat(file.fileno()).st_size, 0)
        return None

    def _read(self, count: int) -> bytes:
        data = b""
        while len(data) < count:
            if not (more := self._connection.recv(count - len(data))):
                raise ConnectionResetError
            data += more
        return data

    def close(self) -> None:
        self._connection.close()


def take(words: list[str]) -> tuple[Channel, bytes, dict[str, Any]] | None:
    """Become the first of the ranks that have these arguments, or get code and orders from the one that is."""
    global _listener
    # A /proc that belongs to another PID namespace would name the wrong processes.
    if sys.platform != "linux" or os.readlink("/proc/self") != str(os.getpid()):
        return None
    parent = os.getppid()
    if not _status(parent, "Name").startswith(rank_starters.NAMES):
        return None
    # After `exec mpilaunch` the shell's children are ours, and it takes the full code to tell them from the job's.
    with suppress(ChildProcessError):
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        return None
    command = zlib.crc32(os.fsencode("\0".join(words)))
    name = f"\0mpilaunch {os.geteuid()} {os.readlink('/proc/self/ns/pid')} {parent} {command}"
    own = _new_socket()
    try:
        own.bind(name)
    except OSError:
        return _ask_first_rank(own, name, parent)
    own.listen(_BACKLOG)
    _listener = own
    return None


def _status(pid: int, field: str) -> str:
    with suppress(OSError), open(f"/proc/{pid}/status", "rb") as status:
        for line in status:
            name, _, value = os.fsdecode(line).partition(":")
            if name == field:
                return value.strip()
    return ""


def _new_socket() -> _socket.socket:
    low = _socket.socket(_socket.AF_UNIX)
    try:
        return _socket.socket(fileno=fcntl.fcntl(low.fileno(), fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR))
    finally:
        low.close()


def _ask_first_rank(own: _socket.socket, name: str, parent: int) -> tuple[Channel, bytes, dict[str, Any]] | None:
    own.setblocking(False)
    channel = Channel(own)
    if own.connect_ex(name) == 0 and (first := channel.peer) and _status(first, "PPid") == str(parent):
        code = channel.receive_file(_PLAN_SECONDS)
        if code is not None and (orders := channel.receive(_PLAN_SECONDS)):
            return channel, code, orders
        leave(channel)
    channel.close()
    return None


def leave(channel: Channel) -> None:
    """For a further rank that will make its own plan after all."""
    channel.send((LEFT, None))
    channel.close()


def held() -> int | None:
    """The listening descriptor, if this process has the seat."""
    return _listener.fileno() if _listener else None


def accept() -> Channel:
    import socket  # only the keeper pays for this import

    assert _listener
    with socket.fromfd(_listener.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as listener:
        return Channel(listener.accept()[0])


def give_up() -> None:
    """Unless a fork of ours still has it, the ranks that are waiting go on by themselves."""
    global _listener
    if _listener:
        _listener.close()
        _listener = None
