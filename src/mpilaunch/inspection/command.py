"""Reading a command line: prefixes, the launcher and its options, and the programs that it starts."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from mpilaunch.inspection import launchers
from mpilaunch.inspection.launchers import Launcher, Table

_LOCAL_NAMES = ("localhost", "127.0.0.1")


class Option(NamedTuple):
    name: str
    values: tuple[str, ...]
    words: tuple[str, ...]  # as typed
    at: int


class Program(NamedTuple):
    """What is left when the prefixes are taken off."""

    argv: tuple[str, ...] = ()
    at: int = 0  # where its prefixes begin in the whole command line
    end: int = 0
    selectors: tuple[str, ...] = ()  # the words of prefixes that choose its environment, such as `uv run`
    variables: tuple[tuple[str, str], ...] = ()  # set by `env`
    hidden: str = ""  # why it cannot be seen through


class Command(NamedTuple):
    argv: tuple[str, ...]
    head: Program  # the launcher, if there is one
    programs: tuple[Program, ...]
    launcher: Launcher | None = None
    options: tuple[Option, ...] = ()
    ranks: int | None = None
    container: bool = False
    submits: bool = False

    @property
    def family(self) -> str:
        return self.launcher.family if self.launcher else ""

    def option(self, *names: str) -> Option | None:
        return next((option for option in reversed(self.options) if option.name in names), None)

    def value(self, *names: str) -> str:
        option = self.option(*names)
        return option.values[0] if option and option.values else ""

    def names_other_nodes(self, hostname: str) -> bool:
        if not self.launcher:
            return False
        for option in self.options:
            value = "".join(option.values)
            if option.name in launchers.NODE_COUNT_OPTIONS and value != "1":
                return True
            hosts = value.split(",") if option.name in self.launcher.hosts.split() else []
            if not is_this_node(hosts, hostname):
                return True
        return False


def is_this_node(hosts: Iterable[str], hostname: str) -> bool:
    return {host.partition(":")[0] for host in hosts} <= {*_LOCAL_NAMES, hostname, hostname.partition(".")[0]}


def parse(words: Sequence[str], table: Table) -> Command:
    argv = tuple(words)
    head = _program(argv, 0, len(argv), table)
    launcher, length = _launcher(head.argv, table)
    if launcher:
        command = _launch(Command(argv, head, (), launcher), len(argv) - len(head.argv) + length, table)
    else:
        command = Command(argv, head, (head,))
    names = [os.path.basename(program.argv[0]) for program in command.programs if program.argv]
    return command._replace(
        container=any(name in table.containers for name in names)
        or any(option.name.startswith("container") for option in command.options),
        submits=any(name in launchers.SUBMITTERS for name in names),
    )


def is_python(word: str) -> bool:
    return os.path.basename(word).rstrip("0123456789.t") in ("python", "pypy")


def _lookup(argv: Sequence[str], known: Mapping[str, object]) -> tuple[str, int]:
    """The table's name for a command, such as "env" or "uv run", and the number of its words."""
    name = os.path.basename(argv[0]) if argv else ""
    if len(argv) > 1 and f"{name} {argv[1]}" in known:
        return f"{name} {argv[1]}", 2
    return (name, 1) if name in known else ("", 0)


def _launcher(argv: Sequence[str], table: Table) -> tuple[Launcher | None, int]:
    start = 0
    if argv and is_python(argv[0]):
        start = next((at for at in range(1, len(argv)) if not argv[at].startswith("-")), 0)
        if argv[start - 1] != "-m":
            return None, 0
    name, length = _lookup(argv[start:], table.launchers)
    return table.launchers.get(name), start + length


def _options(
    argv: tuple[str, ...], at: int, end: int, values: str, pairs: str = "", *, joins: bool
) -> tuple[list[Option], int]:
    """The options from argv[at] on, and where they end."""
    counts = dict.fromkeys(values.split(), 1) | dict.fromkeys(pairs.split(), 2)
    found: list[Option] = []
    while at < end and argv[at].startswith("-"):
        word = argv[at]
        if word == "--":
            return found, at + 1
        name, equals, value = word.partition("=")
        name = launchers.plain(name)
        if joins and len(word) > 2 and word[1] in counts:
            name, equals, value = word[1], "=", word[2:]
        count = 0 if equals else counts.get(name, 0)
        if name in ("env", "genv") and count and at + 1 < end and "=" in argv[at + 1]:
            count = 1  # Hydra takes both `-env A B` and `-env A=B`
        words = argv[at : min(at + 1 + count, end)]
        found.append(Option(name, (value,) if equals else words[1:], words, at))
        at += len(words)
    return found, at


def _program(argv: tuple[str, ...], at: int, end: int, table: Table) -> Program:
    program = Program(at=at, end=end)
    while (found := _lookup(argv[at:end], table.prefixes))[0]:
        name, length = found
        prefix = table.prefixes[name]
        if name == "mpilaunch" and argv[at + 1 : at + 2] == ("run",):
            length += 1
        options, after = _options(argv, at + length, end, prefix.values, joins=True)
        after += prefix.operands
        variables = []
        while name == "env" and after < end and "=" in argv[after]:
            variable, _, value = argv[after].partition("=")
            variables.append((variable, value))
            after += 1
        if after >= end:  # nothing follows, so it is the program itself
            break
        # After `env -i` or `uv run`, only running the same words shows what the program will get.
        if prefix.selects or (name == "env" and options) or (variables and program.selectors):
            program = program._replace(selectors=program.selectors + argv[at:after])
        else:
            program = program._replace(variables=(*program.variables, *variables))
        at = after
    return program._replace(argv=argv[at:end])


def _launch(command: Command, at: int, table: Table) -> Command:
    launcher, argv = command.launcher, command.argv
    assert launcher
    values = f"{launcher.ranks} {launcher.hosts} {launcher.values}"
    ends = [i for i in range(at, len(argv)) if argv[i] == ":" and launcher.family in ("mpirun", "srun")]
    options: list[Option] = []
    programs, counts = [], []
    for end in (*ends, len(argv)):
        own, at = _options(argv, at, end, values, launcher.pairs, joins=launcher.joins)
        options += own
        count = command._replace(options=tuple(own)).value(*launcher.ranks.split())
        counts.append(int(count) if count.isascii() and count.isdigit() and len(count) < 10 else 0)
        programs.append(Program(argv[at:end], at, end) if launcher.python else _program(argv, at, end, table))
        at = end + 1
    command = command._replace(options=tuple(options), programs=tuple(programs))
    listed = command.option("app", "configfile", "multi-prog")
    if listed:
        return command._replace(programs=(Program(hidden=f"{listed.words[0]} lists the programs in a file"),))
    nodes = command.value(*launchers.NODE_COUNT_OPTIONS) if launcher.family != "accelerate" else ""
    if not all(counts) or (nodes and not (nodes.isascii() and nodes.isdigit())):
        return command
    return command._replace(ranks=sum(counts) * int(nodes or 1))
