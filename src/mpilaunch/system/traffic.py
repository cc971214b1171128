"""A running job's network traffic: how much there is, and with which hosts. Nothing here sends any."""

from __future__ import annotations

import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress

from mpilaunch.model.watch import Interface
from mpilaunch.system import files, linux, processes, sockets

_SOCK_DIAG, _BY_FAMILY, _DUMP_REQUEST = 4, 20, 0x301
_ERROR = 2
_ESTABLISHED, _TCP_INFO = 1 << 1, 2
_HEADER, _MESSAGE = struct.Struct("IHHII"), struct.Struct("68xI")  # the second ends in the socket's inode
_BYTE_COUNTS = struct.Struct("120xQQ")  # of struct tcp_info: acknowledged, and received
_GET_FLAGS, _GET_ADDRESS, _GET_MASK, _GET_MTU = 0x8913, 0x8915, 0x891B, 0x8921
_IS_UP, _IS_LOOPBACK = 0x1, 0x8
_RETRIES = 3  # a busy network may lose one or two packets in a row
_RDMA = "/sys/class/infiniband"
_RDMA_COUNTERS = {  # each with the bytes that it counts as one; for a packet, that is a guess
    "counters/port_xmit_data": 4,
    "counters/port_rcv_data": 4,
    "hw_counters/tx_bytes": 1,
    "hw_counters/rx_bytes": 1,
    "hw_counters/sent_pkts": 1024,
    "hw_counters/rcvd_pkts": 1024,
}


def tcp_bytes() -> dict[int, int]:
    """By inode, the bytes that each connection has carried. Raises OSError if the kernel will not tell."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        for body in _connections(family):
            at = _MESSAGE.size
            while at < len(body):
                length, kind = struct.unpack_from("HH", body, at)
                if kind == _TCP_INFO:
                    found[_MESSAGE.unpack_from(body)[0]] = sum(_BYTE_COUNTS.unpack_from(body, at + 4))
                at += _aligned(length)
    return found


def _aligned(length: int) -> int:
    return max(4, (length + 3) & ~3)


def _connections(family: int) -> Iterator[bytes]:
    """The kernel's sock_diag interface, which is what `ss -i` reads. /proc has no such counters."""
    request = struct.pack("BBBxI48x", family, socket.IPPROTO_TCP, 1 << (_TCP_INFO - 1), _ESTABLISHED)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _SOCK_DIAG) as kernel:
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _BY_FAMILY, _DUMP_REQUEST, 0, 0) + request)
        while True:
            reply, at = kernel.recv(2**16), 0
            while at < len(reply):
                length, kind, *_ = _HEADER.unpack_from(reply, at)
                if kind == _ERROR and family == socket.AF_INET:  # for IPv6 it only means that there is none
                    raise OSError("sock_diag is not available")
                if kind != _BY_FAMILY:
                    return
                yield reply[at + _HEADER.size : at + length]
                at += _aligned(length)


def remote_addresses(pids: Iterable[int]) -> tuple[str, ...]:
    """Of the other hosts that these processes are connected to."""
    held = {target for pid in pids for target in processes.descriptors(pid).values() if target.startswith("socket:")}
    if not held:
        return ()
    links = [
        socket
        for socket in sockets.table()
        if f"socket:[{socket.inode}]" in held and socket.state == sockets.ESTABLISHED
    ]
    peers = [address_of(socket.peer_address) for socket in links if socket.peer_address != socket.address]
    return tuple(dict.fromkeys(str(peer) for peer in peers if not peer.is_loopback))


def unanswered(pids: Iterable[int]) -> dict[int, tuple[str, ...]]:
    """Return the addresses to which each of those processes sends again and again."""
    failing = {f"socket:[{link.inode}]": link for link in sockets.table() if link.retries >= _RETRIES}
    held = {pid: processes.descriptors(pid).values() for pid in pids if failing}
    return {
        pid: tuple(str(address_of(failing[target].peer_address)) for target in targets if target in failing)
        for pid, targets in held.items()
    }


def interfaces() -> tuple[Interface, ...]:
    """Those that are up with an IPv4 address, except the loopback. psutil would stay in the agent's memory."""
    found = []
    for name in sockets.interface_names():
        with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as handle:
            flags, address, mask, mtu = (
                fcntl.ioctl(handle, request, struct.pack("40s", os.fsencode(name)))[16:24]
                for request in (_GET_FLAGS, _GET_ADDRESS, _GET_MASK, _GET_MTU)
            )
            if struct.unpack_from("H", flags)[0] & (_IS_UP | _IS_LOOPBACK) == _IS_UP:
                written = f"{socket.inet_ntoa(address[4:])}/{socket.inet_ntoa(mask[4:])}"
                found.append(Interface(name, written, struct.unpack_from("i", mtu)[0]))
    return tuple(found)


def address_of(written: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    words = [int(written[at : at + 8], 16) for at in range(0, len(written), 8)]
    address = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
    return getattr(address, "ipv4_mapped", None) or address


def rdma_bytes() -> int | None:
    """Return the bytes that all ports of this node have carried, other jobs' too. None if no port has a counter."""
    ports = [
        f"{_RDMA}/{card}/ports/{port}"
        for card in files.entries(_RDMA)
        for port in files.entries(f"{_RDMA}/{card}/ports")
    ]
    values = [(linux.read(f"{port}/{name}").strip(), unit) for port in ports for name, unit in _RDMA_COUNTERS.items()]
    counts = [int(value) * unit for value, unit in values if value.isdigit()]
    return sum(counts) if counts else None
