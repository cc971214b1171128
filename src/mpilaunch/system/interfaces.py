"""The network interfaces, from /proc. Unlike /sys, that is right in any network namespace."""

from __future__ import annotations

import os

from mpilaunch.system import linux

_BRIDGES = ("docker", "virbr", "podman", "cni", "lxcbr", "lxdbr")  # these have the same address on every host


def names() -> tuple[str, ...]:
    rows = os.fsdecode(linux.read("/proc/self/net/dev")).splitlines()[2:]
    return tuple(row.partition(":")[0].strip() for row in rows)


def has_address() -> bool:
    """Whether one is up with an IPv4 address. A loopback that is down has no route."""
    path = "/proc/net/fib_trie"
    return b"LOCAL" in linux.read(path, 2**16) or not os.access(path, os.R_OK)


def private_bridges() -> tuple[str, ...]:
    routes = os.fsdecode(linux.read("/proc/net/route")).splitlines()[1:]
    return tuple(sorted({route.split()[0] for route in routes if route.startswith(_BRIDGES)}))
