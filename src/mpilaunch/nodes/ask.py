"""The three requests that a node can send to others. remote.py carries them, and cli/question.py replies.

- `everyone` puts a question of the watch to a job's nodes.
- `run_command` runs `doctor`, `ps` or `clean` for `--nodes`.
- `resources` asks hosts for their cores and GPUs, before there is a job.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from mpilaunch.integrations import schedulers
from mpilaunch.model import codec
from mpilaunch.model.machine import Allocation
from mpilaunch.model.remote_command import RemoteCommand, Reply
from mpilaunch.model.start import Resources
from mpilaunch.model.watch import Answer, Frame, Question
from mpilaunch.nodes.remote import RemoteCall
from mpilaunch.nodes.shells import RemoteShell
from mpilaunch.system import linux, network
from mpilaunch.text import short_host, shortened

QUESTION, COMMAND, RESOURCES = "question", "command", "resources"
_STRAGGLER_SECONDS = 10  # after a sample, to find where a node's busiest rank works
_MAX_HOPS = 4  # daemons start each other in a tree, and each knows only its neighbours
# These decide which MPI and which profile a node looks at. None is a secret, since anyone can read a command line.
_FORWARDED = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "MPILAUNCH_PROFILE", "MPILAUNCH_PROFILE_PATH")
TOO_SLOW = Reply(problem="it did not finish in time")


class Nodes(NamedTuple):
    """Where a job's other nodes are, as far as is known before asking."""

    allocations: tuple[tuple[Allocation, str], ...] = ()  # each with its hosts, as ranges
    hosts: tuple[str, ...] = ()  # the addresses that the launchers are connected to
    is_partial: bool = False  # the scheduler has not told where a launcher's ranks are
    shells: tuple[RemoteShell, ...] = ()  # with which the launchers have reached those hosts

    def __bool__(self) -> bool:
        return bool(self.allocations or self.hosts or self.shells)


def everyone(question: Question, nodes: Nodes, environ: Mapping[str, str]) -> list[Answer]:
    """Return the answers of all nodes but this one. A node that gives none gets one that says so."""
    if not nodes.allocations:
        return _hop_by_hop(question, nodes, environ)
    answers: list[Answer] = []
    for allocation, ranges in nodes.allocations:
        answers += _in_allocation(question._replace(allocation=allocation.id), allocation, ranges, environ)
    return without_repeats(answers) if len(nodes.allocations) > 1 else answers


def _call(question: Question, environ: Mapping[str, str]) -> RemoteCall[Answer]:
    seconds = (
        question.grace
        if question.end_with is not None
        else question.sample_seconds and question.sample_seconds + _STRAGGLER_SECONDS
    )
    return RemoteCall([QUESTION, codec.encode(question)], decode_answer, environ, seconds)


def _hop_by_hop(question: Question, nodes: Nodes, environ: Mapping[str, str]) -> list[Answer]:
    """Ask the nodes that the launcher has reached, in its way, then the peers that they name, and so on."""
    answers = []
    asked, addresses = {short_host(os.uname().nodename)}, list(nodes.hosts)
    shells = {shell.host: shell for shell in nodes.shells}
    pattern = next((shell for shell in nodes.shells if shell.ends_in_host), None)
    # An address need not have the name that the launcher has used. If each has a shell, none is asked for itself.
    known = set(addresses) if len(addresses) <= len(shells) else set()
    hosts = list(shells)
    for _ in range(_MAX_HOPS):
        if not hosts:
            new = [address for address in dict.fromkeys(addresses) if address not in known]
            known.update(new)
            names = (network.host_name(address) for address in new if not network.is_own_address(address))
            hosts = [host for host in dict.fromkeys(names) if short_host(host) not in asked]
            shells = {host: pattern.to(host) for host in hosts} if pattern else {}
        if not hosts:
            break
        replies = _call(question, environ).once(hosts, shells=shells)
        for answer in (*replies.values(), *_unknown(hosts - replies.keys())):
            if short_host(answer.host) not in asked:  # a node may go by several names
                answers.append(answer)
                asked.add(short_host(answer.host))
        asked.update(map(short_host, hosts))
        addresses += [peer for answer in replies.values() for peer in answer.peers]
        hosts = []
    return answers


def _in_allocation(question: Question, allocation: Allocation, ranges: str, environ: Mapping[str, str]) -> list[Answer]:
    from ClusterShell.NodeSet import NodeSet  # a job that never asks does not pay for this import

    hosts, here = list(NodeSet(ranges)), short_host(os.uname().nodename)
    if allocation.part is not None:
        # Parts are asked in turn. An order that ended this node's ranks would end us before the next part had it.
        hosts = [host for host in hosts if short_host(host) not in (here, short_host(schedulers.node_name(environ)))]
        if not hosts:
            return []
    replies = _call(question._replace(asked_from=os.uname().nodename), environ).once(hosts, allocation)
    # The scheduler may know a node by another name than its own, so names decide only if answers are missing.
    missing = set(map(short_host, hosts - replies.keys())) - {here} if len(replies) < len(hosts) else ()
    return [answer for answer in replies.values() if short_host(answer.host) != here] + _unknown(missing)


def _unknown(hosts: Iterable[str]) -> list[Answer]:
    return [Answer(host, problem="it did not answer in time, or lacks mpilaunch") for host in sorted(hosts)]


def without_repeats(answers: Iterable[Answer]) -> list[Answer]:
    """A node answers once for each allocation that may be the job's, and may find the same ranks each time."""
    seen: set[tuple[str, int]] = set()
    kept = []
    for answer in answers:
        new = tuple(rank for rank in answer.ranks if (answer.host, rank.pid) not in seen)
        seen.update((answer.host, rank.pid) for rank in new)
        kept.append(answer._replace(ranks=new))
    return kept


def encode_answer(answer: Answer) -> dict[str, Any]:
    """Most ranks have the same stack, so each stack is sent once."""
    stacks = {frames: index for index, frames in enumerate(dict.fromkeys(rank.frames for rank in answer.ranks))}
    without_stacks = answer._replace(ranks=tuple(rank._replace(frames=()) for rank in answer.ranks))
    return {
        "answer": codec.encode(without_stacks),
        "stacks": codec.encode(list(stacks)),
        "stack_of_rank": [stacks[rank.frames] for rank in answer.ranks],
    }


def decode_answer(sent: dict[str, Any]) -> Answer:
    answer = codec.decode(Answer, sent["answer"])
    stacks = [tuple(codec.decode(Frame, frame) for frame in stack) for stack in sent["stacks"]]
    ranks = (rank._replace(frames=stacks[index]) for rank, index in zip(answer.ranks, sent["stack_of_rank"]))
    return answer._replace(ranks=tuple(ranks))


def run_command(
    words: Sequence[str],
    seconds: float,
    routes: Mapping[str, Allocation],
    environ: Mapping[str, str],
    tell: Callable[[str], None],
) -> dict[str, Reply]:
    """Return a reply for each host. That of a node which gave none says why."""
    forwarded = {name: environ[name] for name in _FORWARDED if name in environ}
    command = RemoteCommand(tuple(words), seconds, forwarded, linux.read_link("/proc/self/cwd") or "/")
    call = RemoteCall([COMMAND, codec.encode(command)], partial(codec.decode, Reply), environ, seconds)
    replies = call.persistently(routes, lambda count: tell(f"{count} of {len(routes)} nodes have answered"))

    def in_place_of_reply(host: str) -> Reply:
        if host in call.inbox.begun:
            return TOO_SLOW
        return Reply(problem="it did not answer", remark=shortened(call.inbox.remarks.get(host, ""), 160))

    return {host: replies.get(host) or in_place_of_reply(host) for host in routes}


def resources(hosts: Sequence[str], environ: Mapping[str, str]) -> dict[str, Resources]:
    """Return each host's cores and GPUs. A host that is slow, dead or lacks mpilaunch is left out."""
    return RemoteCall([RESOURCES, None], partial(codec.decode, Resources), environ).once(hosts)
