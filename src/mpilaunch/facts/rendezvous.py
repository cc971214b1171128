"""Where a training framework's rank 0 will listen. All ranks must come to the same answer, without a word between them.

A port is reserved on rank 0's node if a single process there can choose for all: mpilaunch in front of the launcher,
or the first rank of a job on one node. Otherwise each rank derives it from a number that no other running launch
on the launcher's host has, such as the launcher's own port.
"""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch import text
from mpilaunch.integrations import frameworks, launchers, schedulers
from mpilaunch.integrations.machine import is_this_host
from mpilaunch.model.facts import Facts
from mpilaunch.model.rank import Rendezvous
from mpilaunch.processes import identity
from mpilaunch.state.cache import Cache
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import network

_LOOPBACK = "127.0.0.1"
# Derived ports lie below those that the kernel hands out. It gives listeners odd ones, and with an odd span
# no two of those lead to the same port.
_FIRST_PORT, _SPAN = 10000, 22767
_TURN_SECONDS = 10
_AGREED_SECONDS = 86400  # a rank's script may take that long to come to mpilaunch


def gather(facts: Facts, given: Rendezvous | None, environ: Mapping[str, str], cache: Cache) -> Rendezvous | None:
    """`given` is what mpilaunch in front of the launcher has found."""
    launcher = launchers.of(facts)
    if not facts.is_rank:
        if not launcher.wraps_ranks:
            return None
        first = launcher.first_host(facts, LocalMachine(environ))
        return Rendezvous(
            facts.host.name if is_this_host(first, facts.host.name) else first, _reserve(), facts.host.name
        )
    # A training launcher has set the variables, and so has an outer mpilaunch in this same rank.
    if not launcher.starts_mpi or (facts.job in facts.outer and _has_been_set(facts)):
        return None
    if facts.size and facts.size == facts.local_size:
        if given and given.reserved_on == facts.host.name:
            return given._replace(address=_LOOPBACK)
        return Rendezvous(_LOOPBACK, _agreed_here(facts, cache) or _derived(_own_number(facts, environ)))
    found = _across_nodes(facts, given, environ)
    return found._replace(address=_on_network(found.address, facts, environ))


def _has_been_set(facts: Facts) -> bool:
    return any(name in facts.inherited for framework in frameworks.ALL for name in framework.meeting_variables)


def _reserve() -> dict[str, int]:
    return {name: network.reserve_port() for name in frameworks.NAMES}


def _agreed_here(facts: Facts, cache: Cache) -> dict[str, int] | None:
    """None if the ranks have no file to agree through."""
    key = ["ports", facts.job]
    if not facts.rank.node_key:
        return None
    with cache.turn(key, _TURN_SECONDS):
        if not cache.get(key):
            cache.put(key, _reserve(), None, _AGREED_SECONDS)
        ports: dict[str, int] | None = cache.get(key)
    return ports


def _across_nodes(facts: Facts, given: Rendezvous | None, environ: Mapping[str, str]) -> Rendezvous:
    launcher = launchers.of(facts)
    origin = launcher.origin(environ, identity.launchers_above())
    known = origin.first_host or (given.address if given else "")
    address = known or schedulers.get(facts.allocation.scheduler).first_host(LocalMachine(environ)) or origin.host
    if given and is_this_host(address, given.reserved_on):
        return given._replace(address=address)
    ports = _derived(min(given.ports.values()) if given else _own_number(facts, environ))
    found = Rendezvous(address, ports)
    return found._replace(doubt=_doubt(found, facts, is_known=bool(known))) if facts.rank.info.rank == 0 else found


def _on_network(node: str, facts: Facts, environ: Mapping[str, str]) -> str:
    """A scheduler's name for a node need not be a host's. One that resolves stays, and so costs no question."""
    scheduler = schedulers.get(facts.allocation.scheduler)
    if not (node and scheduler.name) or network.addresses(node) != ():
        return node
    names = scheduler.addresses(node, LocalMachine(scheduler.client_environment(environ)))
    return next((name for name in names if network.addresses(name)), node)


def _own_number(facts: Facts, environ: Mapping[str, str]) -> int:
    launcher = launchers.of(facts)
    return launcher.origin(environ, identity.launchers_above()).number or int(text.digest(facts.rank.job_key), 16)


def _derived(number: int) -> dict[str, int]:
    step = _SPAN // len(frameworks.NAMES)
    return {name: _FIRST_PORT + (number + at * step) % _SPAN for at, name in enumerate(frameworks.NAMES)}


def _doubt(found: Rendezvous, facts: Facts, *, is_known: bool) -> str:
    """Only rank 0 can tell that the others will look for it in vain."""
    if not found.address:
        return f"{launchers.of(facts).title} does not tell them where it runs"
    is_known |= found.address == schedulers.node_name(facts.environ)
    if not (is_known or is_this_host(found.address, facts.host.name) or network.is_own(found.address)):
        return f"they will look on {found.address}, but it runs on {facts.host.name}"
    taken = [port for port in found.ports.values() if network.free_port(port) is None]
    return f"port {taken[0]} is in use on {facts.host.name}" if taken else ""
