"""Why ranks that all wait may never have reached each other: their numbers, their meeting place, or the network.

This file is pure. Each check compares what the ranks or their nodes say, and names what disagrees.
"""

from __future__ import annotations

import ipaddress
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.watch import Interface, JobSnapshot, Meeting, RankView
from mpilaunch.watch import stack_tree

_RECEIVING = ("Recv", "Mrecv", "Probe", "Mprobe", "recv")  # a rank in these has not tried to reach anyone
_FRAMEWORK_SETTING = "GLOO_SOCKET_IFNAME={0} NCCL_SOCKET_IFNAME={0}"
_NAMED = 3
_Networks = Mapping[str, Sequence[Interface]]  # by host


class Obstacle(NamedTuple):
    sentence: str
    fix: str
    is_proven: bool = True


def obstacle(snapshot: JobSnapshot, ranks: Sequence[RankView]) -> Obstacle | None:
    """The ranks are those of one launch."""
    hosts = {rank.host for rank in ranks}
    networks = {answer.host: answer.interfaces for answer in snapshot.answers if answer.host in hosts}
    if all(rank.meeting for rank in ranks) and (found := _in_meeting(ranks)):
        return found
    if len(hosts) == 1:
        return None
    has_fabric = any(answer.fabric_bytes != 0 for answer in snapshot.answers)
    return _unanswered(ranks, networks) or (None if has_fabric else _shared_address(ranks, networks))


def _in_meeting(ranks: Sequence[RankView]) -> Obstacle | None:
    """Compare what the ranks have given init_process_group with what was started."""
    sizes, started = _grouped(ranks, lambda meeting: meeting.size), ranks[0].size or len(ranks)
    use_variables = "leave rank and world_size out of init_process_group, so that it takes RANK and WORLD_SIZE"
    if len(sizes) > 1:
        return Obstacle(f"the ranks disagree on world_size: {_listed(sizes)}", "give every rank the same world_size")
    if sizes and (size := int(next(iter(sizes)))) != started:
        if not ranks[0].size:  # the others may be on nodes that we do not know of
            sentence = f"the program waits for world_size={size} ranks, and {started} are seen"
            return Obstacle(sentence, f"start the other ranks, or pass world_size={started}")
        sentence = (
            f"the program passes world_size={size}, but {launchers.get(ranks[0].launcher).title} started {started}"
        )
        return Obstacle(sentence, f"start {size} ranks, or {use_variables}")
    for number, own in _grouped(ranks, lambda meeting: meeting.rank).items():
        if len(own) > 1:
            return Obstacle(f"{_numbered(own)} each pass rank={number}", use_variables)
    places = _grouped(ranks, lambda meeting: meeting.place)
    if len({place.rpartition(":")[2] for place in places}) > 1:
        return Obstacle(f"the ranks meet at different ports: {_listed(places)}", "give every rank the same MASTER_PORT")
    first = next((rank.host for rank in ranks if rank.rank == 0), "")
    for place, own in places.items():
        if first and _is_loopback(place.rpartition(":")[0]) and (astray := [r for r in own if r.host != first]):
            sentence = f"{_numbered(astray)} on {_hosts(astray)} cannot find rank 0 at {place}, since it is on {first}"
            return Obstacle(sentence, f"set MASTER_ADDR={first}, and do not set it in the program")
    return None


def _grouped(ranks: Iterable[RankView], value_of: Callable[[Meeting], object]) -> dict[str, list[RankView]]:
    """Return the ranks by that value of their meetings, without those where it is unknown."""
    groups: dict[str, list[RankView]] = {}
    for rank in ranks:
        if rank.meeting and (value := value_of(rank.meeting)) not in (None, ""):
            groups.setdefault(str(value), []).append(rank)
    return groups


def _listed(groups: dict[str, list[RankView]]) -> str:
    return "; ".join(f"{value} in {_numbered(own)}" for value, own in list(groups.items())[:_NAMED])


def _numbered(ranks: Iterable[RankView]) -> str:
    return stack_tree.numbered(rank.rank for rank in ranks)


def _hosts(ranks: Iterable[RankView]) -> str:
    return stack_tree.folded(rank.host for rank in ranks)


def _is_loopback(host: str) -> bool:
    return host in ("localhost", "::1", "0.0.0.0") or host.startswith("127.")


def _unanswered(ranks: Sequence[RankView], networks: _Networks) -> Obstacle | None:
    """A rank sends again and again to another of the job's nodes."""
    owners = {_address(own): (host, own) for host, interfaces in networks.items() for own in interfaces}
    for rank in ranks:
        for peer in rank.links.unanswered:
            if peer not in owners:
                continue
            host, theirs = owners[peer]
            sentence = f"rank {rank.rank} on {rank.host} gets no answer from {peer}, which is {theirs.name} on {host}"
            ours = next((own for own in networks[rank.host] if _network(own) == _network(theirs)), None)
            if ours and ours.mtu != theirs.mtu:
                sentence += f"; its MTU is {theirs.mtu} there, and {ours.mtu} on {rank.host}"
                return Obstacle(sentence, "ask the administrators for the same MTU on all nodes")
            if not ours:
                sentence += f"; {rank.host} is not in that network"
            others = [name for name in _common(networks) if name != theirs.name]
            choice = f"set {_setting(rank, others[0])}, or " if others else ""
            return Obstacle(sentence, f"{choice}have the firewall on {host} let the other nodes in")
    return None


def _shared_address(ranks: Sequence[RankView], networks: _Networks) -> Obstacle | None:
    """Several nodes have one address, as on Docker's bridge. A rank that dials it reaches its own node.

    That leaves no trace, so it counts only for a library that uses all interfaces, and has not been told otherwise.
    """
    senders = [rank for rank in ranks if not rank.call.startswith(_RECEIVING) and rank.links.uses_all_interfaces]
    holders: dict[str, dict[str, str]] = {}
    for host, interfaces in networks.items():
        for own in interfaces:
            holders.setdefault(_address(own), {})[host] = own.name
    shared = next(((address, names) for address, names in holders.items() if len(names) > 1), None)
    if not (senders and shared and (common := _common(networks))):
        return None
    address, names = shared
    name = ", ".join(dict.fromkeys(names.values()))
    sentence = (
        f"{name} has the address {address} on each of {stack_tree.folded(names)}, and {senders[0].library} may use it"
    )
    return Obstacle(f"{sentence} to reach the others", f"set {_setting(senders[0], common[0])}", is_proven=False)


def _common(networks: _Networks) -> list[str]:
    """Return the interfaces that put all nodes into one network, each with an address of its own."""
    named: dict[str, list[Interface]] = {}
    for own in (own for interfaces in networks.values() for own in interfaces):
        named.setdefault(own.name, []).append(own)
    return [
        name
        for name, same in named.items()
        if len(set(map(_address, same))) == len(networks) and len(set(map(_network, same))) == 1
    ]


def _address(interface: Interface) -> str:
    return interface.address.partition("/")[0]


def _network(interface: Interface) -> object:
    return ipaddress.ip_interface(interface.address).network


def _setting(rank: RankView, interface: str) -> str:
    is_in_mpi = rank.frames and rank.frames[-1].function.startswith("MPI")
    return (mpi.get(rank.library).interface_setting if is_in_mpi else _FRAMEWORK_SETTING).format(interface)
