"""Hosts' names and free ports. No other host is contacted, except by the resolver."""

from __future__ import annotations

import errno
import socket
from contextlib import suppress

from mpilaunch.system import deadline, linux

_RESOLVER_SECONDS = 3
_reserved: list[socket.socket] = []


def addresses(hostname: str) -> tuple[str, ...] | None:
    """Empty if the name does not resolve; None if the resolver did not answer in time."""

    def ask() -> str:
        try:
            return " ".join(dict.fromkeys(str(address[4][0]) for address in socket.getaddrinfo(hostname, None)))
        except (OSError, UnicodeError):
            return ""

    with deadline.extended(_RESOLVER_SECONDS + 1):
        answer = linux.in_child(ask, _RESOLVER_SECONDS)
    return None if answer is None else tuple(answer.split())


def free_port(port: int = 0) -> int | None:
    """That port, or with 0 any, if a server could listen on it as PyTorch's does.

    This does not listen itself, since a rank that is waiting for that server would connect.
    """
    for family in (socket.AF_INET6, socket.AF_INET):
        try:
            with socket.socket(family) as server:
                server.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if family == socket.AF_INET6:
                    server.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
                server.bind(("", port))
                return int(server.getsockname()[1])
        except (OSError, OverflowError, ValueError) as error:
            if getattr(error, "errno", 0) == errno.EADDRINUSE:
                return None
    return port


def reserve_port() -> int:
    """A port that the kernel gives nobody else while this process lives, but that a server may still take.

    The socket never listens. PyTorch's store and gRPC bind with SO_REUSEADDR, which is allowed beside it.
    """
    holder = socket.socket()
    holder.bind(("", 0))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    _reserved.append(holder)
    return int(holder.getsockname()[1])


def is_own(host: str) -> bool:
    """Whether a name or an address leads to this host."""
    return any(map(is_own_address, addresses(host) or ()))


def is_own_address(address: str) -> bool:
    with suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
        trial.bind((address, 0))
        return True
    return False


def host_name(address: str) -> str:
    """ssh knows a host's key under its name. Without one, the address."""
    with suppress(OSError):
        return socket.gethostbyaddr(address)[0]
    return address
