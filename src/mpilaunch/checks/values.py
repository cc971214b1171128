"""Settings that name an interface, a device or a transport which this node does not have.

A site may set one for all jobs, and most of those never use it. So it is an `info`, unless this job
shows that it will; after a failure, the post-mortem brings it up.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.enums import Hint, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Misfit, finding
from mpilaunch.model.machine import Node
from mpilaunch.text import shortened


class _Reading(NamedTuple):
    """How a library reads a list of names."""

    interfaces: bool = True
    devices: bool = False
    by_prefix: bool = False  # unless the list begins with `=`
    needs_all: bool = False  # else one name that exists is enough


_DEVICES = _Reading(interfaces=False, devices=True)
# Variables, and parameters of an MPI.
_NAMING = {
    "GLOO_SOCKET_IFNAME": _Reading(needs_all=True),
    "TP_SOCKET_IFNAME": _Reading(),
    "NCCL_SOCKET_IFNAME": _Reading(by_prefix=True),
    "NCCL_IB_HCA": _DEVICES._replace(by_prefix=True),
    "UCX_NET_DEVICES": _Reading(devices=True),
    "FI_TCP_IFACE": _Reading(by_prefix=True),
    "FI_SOCKETS_IFACE": _Reading(by_prefix=True),
    "FI_VERBS_IFACE": _Reading(by_prefix=True),
    "HYDRA_IFACE": _Reading(),
    "I_MPI_HYDRA_IFACE": _Reading(),
    "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE": _Reading(),
    "btl_tcp_if_include": _Reading(),
    "oob_tcp_if_include": _Reading(),
    "prte_if_include": _Reading(),
    "btl_openib_if_include": _DEVICES,
}
# The transports that need a fabric.
_TRANSPORTS = {
    "UCX_TLS": r"ib|(?:rc|ud|dc)(?:_\w+)?|ugni\w*",
    "FI_PROVIDER": r"(?:verbs|efa|psm2?|opx|cxi|gni|usnic|mlx)(?:;.*)?",
    "I_MPI_OFI_PROVIDER": r"verbs|efa|psm2|mlx",
    "NCCL_NET": r"IB",
}
_HELPING_TRANSPORTS = r"self|cuda\w*|rocm\w*|gdr_copy"  # these alone reach no other rank
_NETWORK_FAILURES = (
    "peers-unreachable",
    "fabric-unavailable",
    "no-network-interface",
    "wrong-interface",
    "no-way-back",
)
_NOT_OF_MPI = ("NCCL_", "GLOO_", "TP_")
_NO_NAME = re.compile(r"all|auto|.*[*?\[/].*|[\d.]+")  # a pattern, a subnet or an address


def misfits(facts: Facts, node: Node, environ: Mapping[str, str]) -> Iterator[Misfit]:
    for name, reading in _NAMING.items():
        if name in environ:
            yield from _named(facts, node, name, name, environ[name], reading)
        elif given := facts.parameters.get(name):
            yield from _named(facts, node, name, given.label(name), given.value, reading)
    if node.rdma_devices == () and not node.has_fabric:
        yield from _transports(environ)
    for library in mpi.ALL:
        yield from library.misfits(facts, node, environ)


def _named(facts: Facts, node: Node, name: str, label: str, value: str, reading: _Reading) -> Iterator[Misfit]:
    is_unknown = (reading.interfaces and not node.interfaces) or (reading.devices and node.rdma_devices is None)
    wanted = [word.strip().partition(":")[0] for word in value.removeprefix("=").split(",") if word.strip()]
    if is_unknown or not wanted or value.startswith("^") or any(map(_NO_NAME.fullmatch, wanted)):
        return
    present = [
        *(node.interfaces if reading.interfaces else ()),
        *((node.rdma_devices or ()) if reading.devices else ()),
    ]
    by_prefix = reading.by_prefix and not value.startswith("=")
    absent = [
        word for word in wanted if not any(name.startswith(word) if by_prefix else name == word for name in present)
    ]
    if not absent or (len(absent) < len(wanted) and not reading.needs_all):
        return
    message = f"{label} names {shortened(', '.join(absent))}, which {facts.host.name} does not have"
    evidence = f"it has {shortened(', '.join(present))}" if present else "it has no RDMA device"
    fix = f"unset {label}" if label.isidentifier() else f"leave out {label}"
    fix += ", or name one of those" if present else ""
    level = Severity.WARNING if _will_be_used(facts, name) else Severity.INFO
    yield Misfit(
        (name, label),
        finding("no-such-device", level, message, evidence, fix=fix),
        _NETWORK_FAILURES,
        not name.startswith(_NOT_OF_MPI),
    )


def _will_be_used(facts: Facts, variable: str) -> bool:
    """An MPI's own settings need no guess, since a trial tells."""
    launcher = launchers.get(facts.command.launcher)
    is_elsewhere = facts.command.container or facts.command.is_remote or (launcher.is_mpirun and facts.spans_nodes)
    is_typed = variable in facts.command.added_variables(facts.command.programs[0])
    if is_elsewhere or (Hint.SETS_INTERFACE in facts.hints and not is_typed):
        return False
    if variable == "NCCL_SOCKET_IFNAME":
        return Hint.GPU_PER_RANK in facts.hints
    is_training = not launchers.of(facts).starts_mpi and Hint.GPU_PER_RANK not in facts.hints
    return variable == "GLOO_SOCKET_IFNAME" and (Hint.GLOO in facts.hints or is_training)


def _transports(environ: Mapping[str, str]) -> Iterator[Misfit]:
    for name, pattern in _TRANSPORTS.items():
        listed = [word for word in environ.get(name, "").split(",") if not re.fullmatch(_HELPING_TRANSPORTS, word)]
        if listed and all(re.fullmatch(pattern, word) for word in listed):
            message = f"{name} allows only {', '.join(listed)}, but this node has no fabric"
            found = finding("fabric-unavailable", Severity.INFO, message, fix=f"unset {name} on this node")
            yield Misfit((name,), found, _NETWORK_FAILURES, not name.startswith(_NOT_OF_MPI))
