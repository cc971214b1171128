"""Putting one question to all of a job's other nodes: with its scheduler's launcher, or else over ssh.

Each node runs `mpilaunch --question WORD`, and prints one line. There is no daemon, and no port of ours.
A node that is slow, dead or lacks mpilaunch gets an answer that says so.
"""

from __future__ import annotations

import json
import math
import os
import shlex
import zlib
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mpilaunch.integrations import launchers, schedulers
from mpilaunch.model import codec
from mpilaunch.model.machine import Allocation
from mpilaunch.model.watch import Answer, Frame, Question
from mpilaunch.system import commands, files, network

TAG = "mpilaunch-answer"
_SECONDS = 15
_FAN_OUT = 64
_MAX_HOPS = 4  # daemons start each other in a tree, and each knows only its neighbours
_SSH_OPTIONS = "-oBatchMode=yes -oConnectTimeout=10"
_PIECE = 900  # srun may cut a longer line, and put another node's output in between


class Nodes(NamedTuple):
    """Where a job's other nodes are, as far as is known before asking."""

    allocations: tuple[tuple[Allocation, str], ...] = ()  # each with its hosts, as ranges
    hosts: tuple[str, ...] = ()  # addresses, to be reached with ssh
    is_partial: bool = False  # the scheduler has not told where a launcher's ranks are

    def __bool__(self) -> bool:
        return bool(self.allocations or self.hosts)


def expand(ranges: str) -> list[str]:
    from ClusterShell.NodeSet import NodeSet  # a job that never asks does not pay for this import

    return list(NodeSet(ranges))


def everyone(question: Question, nodes: Nodes, wrapper: str, environ: Mapping[str, str]) -> list[Answer]:
    """The answers of all nodes but this one."""
    # With a rank's variables, the helper that carries the question would pass for a rank, and its end for a failure.
    environ = {name: value for name, value in environ.items() if not launchers.varies_by_rank(name)}
    timeout = _SECONDS + (question.grace if question.end_with is not None else 0)
    if not nodes.allocations:
        return _hop_by_hop(_words(question, wrapper), nodes.hosts, environ, timeout)
    answers: list[Answer] = []
    for allocation, ranges in nodes.allocations:
        own = question._replace(allocation=allocation.id)
        answers += _through_scheduler(_words(own, wrapper), allocation, ranges, environ, timeout)
    return without_repeats(answers) if len(nodes.allocations) > 1 else answers


def _hop_by_hop(
    words: Sequence[str], addresses: Sequence[str], environ: Mapping[str, str], timeout: float
) -> list[Answer]:
    """Ask those nodes over ssh, then the peers that they name, and so on."""
    answers = []
    asked = {short(os.uname().nodename)}
    for _ in range(_MAX_HOPS):
        hosts = [host for host in dict.fromkeys(map(network.host_name, addresses)) if short(host) not in asked]
        if not hosts:
            break
        new = _through_ssh(words, hosts, environ, timeout)
        for each in new:
            if short(each.host) not in asked:  # a node may go by several names
                answers.append(each)
                asked.add(short(each.host))
        asked.update(map(short, hosts))
        addresses = [peer for each in new for peer in each.peers]
    return answers


def without_repeats(answers: Iterable[Answer]) -> list[Answer]:
    """A node answers once for each allocation that may be the job's, and may find the same ranks each time."""
    seen: set[tuple[str, int]] = set()
    kept = []
    for answer in answers:
        new = tuple(each for each in answer.ranks if (answer.host, each.pid) not in seen)
        seen.update((answer.host, each.pid) for each in new)
        kept.append(answer._replace(ranks=new))
    return kept


def short(host: str) -> str:
    return host if host.replace(".", "").isdigit() else host.partition(".")[0]


def _words(question: Question, wrapper: str) -> list[str]:
    return [wrapper or "mpilaunch", "--question", pack(codec.encode(question))]


def pack(value: object) -> str:
    return zlib.compress(json.dumps(value).encode()).hex()


def unpack(word: str) -> Any:
    return json.loads(zlib.decompress(bytes.fromhex(word)))


def unpack_question(word: str) -> Question:
    return codec.decode(Question, unpack(word))


def _encode(answer: Answer) -> dict[str, Any]:
    """Most ranks have the same stack, so each stack is sent once."""
    stacks = {frames: index for index, frames in enumerate(dict.fromkeys(each.frames for each in answer.ranks))}
    without_stacks = answer._replace(ranks=tuple(each._replace(frames=()) for each in answer.ranks))
    return {
        "answer": codec.encode(without_stacks),
        "stacks": codec.encode(list(stacks)),
        "stack_of_rank": [stacks[each.frames] for each in answer.ranks],
    }


def _decode(sent: dict[str, Any]) -> Answer:
    answer = codec.decode(Answer, sent["answer"])
    stacks = [tuple(codec.decode(Frame, each) for each in stack) for stack in sent["stacks"]]
    ranks = (rank._replace(frames=stacks[index]) for rank, index in zip(answer.ranks, sent["stack_of_rank"]))
    return answer._replace(ranks=tuple(ranks))


def answer_lines(answer: Answer) -> list[str]:
    return pieces(_encode(answer), os.urandom(6).hex())


def pieces(value: object, sender: str) -> list[str]:
    """Numbered lines, each of which says whose it is. Only the last is short, if need be empty."""
    packed = pack(value)
    starts = range(0, len(packed) + 1, _PIECE)
    return [f"{TAG} {sender} {number} {packed[at : at + _PIECE]}" for number, at in enumerate(starts)]


def is_last_piece(line: str) -> bool:
    return TAG in line and len(line.rpartition(" ")[2]) < _PIECE


def assembled(lines: Iterable[str]) -> list[Any]:
    """The values among whatever else the nodes have printed. One that lacks a piece is left out."""
    found: dict[str, dict[int, str]] = {}
    for words in (line.partition(TAG)[2].split() for line in lines):
        if len(words) == 3 and words[1].isdigit():
            found.setdefault(words[0], {})[int(words[1])] = words[2]
    values = []
    for own in found.values():
        with suppress(ValueError, zlib.error):
            values.append(unpack("".join(piece for _, piece in sorted(own.items()))))
    return values


def parse(output: str) -> list[Answer]:
    answers = []
    for value in assembled(output.splitlines()):
        with suppress(AttributeError, LookupError, TypeError, ValueError):
            answers.append(_decode(value))
    return answers


def _through_scheduler(
    words: Sequence[str], allocation: Allocation, ranges: str, environ: Mapping[str, str], timeout: float
) -> list[Answer]:
    scheduler, hosts, here = schedulers.get(allocation.scheduler), expand(ranges), short(os.uname().nodename)
    if allocation.part is None:
        argv, own = scheduler.on_each_node(allocation, len(hosts), words, environ)
    else:
        # Parts are asked in turn. An order that ended this node's ranks would end us before the next part had it.
        names = (here, short(schedulers.node_name(environ)))
        hosts = [host for host in hosts if short(host) not in names]
        if not hosts:
            return []
        argv, own = scheduler.on_nodes(allocation, hosts, words, environ)
    answers = parse(commands.partial_output([files.which(argv[0], own), *argv[1:]], own, timeout))
    missing = set(map(short, hosts)) - {short(each.host) for each in answers}
    # The scheduler may know a node by another name than its own, so names decide only if answers are missing.
    unknown = _unknown(missing - {here}) if len(answers) < len(hosts) else []
    return [each for each in answers if short(each.host) != here] + unknown


def ssh_command(words: Sequence[str], hosts: Sequence[str], timeout: float) -> list[str]:
    """ClusterShell's clush puts the host's name before each line."""
    options = ["-f", str(_FAN_OUT), "-u", str(timeout), "-o", _SSH_OPTIONS, "--nostdin", "--color=never"]
    clush = files.own_python("from ClusterShell.CLI.Clush import main; main()")
    return [*clush, *options, "-w", ",".join(hosts), shlex.join(words)]


def _through_ssh(
    words: Sequence[str], hosts: Sequence[str], environ: Mapping[str, str], timeout: float
) -> list[Answer]:
    waves = math.ceil(len(hosts) / _FAN_OUT)
    lines = commands.partial_output(
        ssh_command(words, hosts, timeout), environ, min(waves, 4) * timeout + 5
    ).splitlines()
    answered = {line.partition(": ")[0] for line in lines if TAG in line}
    return parse("\n".join(lines)) + _unknown(set(hosts) - answered)


def _unknown(hosts: Iterable[str]) -> list[Answer]:
    return [Answer(host, problem="it did not answer in time, or lacks mpilaunch") for host in sorted(hosts)]
