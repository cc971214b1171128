"""Reading a command line: prefixes, the launcher and its options, and the programs that it starts."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence

from mpilaunch.integrations import launchers, prefixes, schedulers
from mpilaunch.integrations.launchers.base import Launcher
from mpilaunch.integrations.machine import Machine
from mpilaunch.integrations.prefixes import Prefix
from mpilaunch.integrations.syntax import read_options
from mpilaunch.model.program import Command, ParsedOption, Program
from mpilaunch.model.request import Profile
from mpilaunch.state.machine import LocalMachine
from mpilaunch.text import whole_number


def is_python(word: str) -> bool:
    return os.path.basename(word).rstrip("0123456789.t") in ("python", "pypy")


def parse(words: Sequence[str], profile: Profile, environ: Mapping[str, str]) -> Command:
    """The environment tells which of several launchers a name such as `mpirun` stands for."""
    return _Parser(tuple(words), profile).command(environ)


def first_selector(words: Sequence[str], profile: Profile) -> tuple[Prefix | None, int]:
    """The first prefix that chooses an environment, and where the command after it begins."""
    return _Parser(tuple(words), profile).first_selector()


class _Parser:
    def __init__(self, argv: tuple[str, ...], profile: Profile) -> None:
        self.argv = argv
        self.launchers = {name: name for name in launchers.COMMANDS} | profile.table("commands.launchers")
        added = {name: prefixes.described(options) for name, options in profile.table("commands.prefixes").items()}
        self.prefixes = prefixes.PREFIXES | added
        self.containers = (*prefixes.CONTAINERS, *profile["commands.containers"])

    def command(self, environ: Mapping[str, str]) -> Command:
        head = self._program(0, len(self.argv))
        command = Command(self.argv, head, (head,))
        name, length = self._launcher_name(head.argv)
        if name:
            launcher = self._launcher(name, head, LocalMachine({**environ, **dict(head.variables)}))
            command = self._launch(command, launcher, len(self.argv) - len(head.argv) + length)
        names = [os.path.basename(program.argv[0]) for program in command.programs if program.argv]
        starts_container = launchers.get(command.launcher).starts_container(command)
        return command._replace(
            container=starts_container or any(name in self.containers for name in names),
            submits=any(name in (*schedulers.SUBMIT_COMMANDS, *prefixes.REMOTE_SHELLS) for name in names),
        )

    def first_selector(self) -> tuple[Prefix | None, int]:
        at, end = 0, len(self.argv)
        while found := self._prefix(at, end, before_module=True):
            prefix, _, at = found
            if prefix.selects:
                return prefix, at
        return None, 0

    def _launcher_name(self, argv: Sequence[str]) -> tuple[str, int]:
        """Its name in the table, and how many words it takes up, as in `python -u -m torch.distributed.run`."""
        start = 0
        if argv and is_python(argv[0]):
            start = next((at for at in range(1, len(argv)) if not argv[at].startswith("-")), 0)
            if argv[start - 1] != "-m":
                return "", 0
        name, length = _known_name(argv[start:], self.launchers)
        return name, start + length

    def _launcher(self, name: str, head: Program, machine: Machine) -> Launcher:
        # Behind `uv run` and the like, the file is looked up in an environment that we cannot see.
        path = "" if head.selectors else machine.which(head.argv[0])
        return launchers.behind(self.launchers[name], path, machine)

    def _launch(self, command: Command, launcher: Launcher, at: int) -> Command:
        argv = self.argv
        command = command._replace(launcher=launcher.name, is_remote=launcher.is_remote)
        separators = [index for index in range(at, len(argv)) if argv[index] == ":" and launcher.separates_programs]
        options: list[ParsedOption] = []
        programs, sizes = [], []
        for end in (*separators, len(argv)):
            reading = read_options(launcher.syntax, argv, at, end)
            options += reading.options
            if reading.unknown:
                hidden = Program(hidden=f"{reading.unknown} is no option of {launcher.title} that mpilaunch knows")
                return command._replace(options=tuple(options), programs=(hidden,), unknown=reading.unknown)
            sizes.append(whole_number(command._replace(options=reading.options).value(*launcher.size_options.split())))
            whole = Program(argv[reading.at : end], reading.at, end)
            programs.append(whole if launcher.runs_python else self._program(reading.at, end))
            at = end + 1
        command = command._replace(options=tuple(options), exported=launcher.exported(options))
        if listing := command.option(*launcher.program_file_options.split()):
            return command._replace(programs=(Program(hidden=f"{listing.words[0]} lists the programs in a file"),))
        ranks = sum(filter(None, sizes)) if all(sizes) else None
        return command._replace(programs=tuple(programs), ranks=ranks)

    def _program(self, at: int, end: int) -> Program:
        """A prefix that is not understood, or has nothing after it, is the program itself."""
        argv = self.argv
        program = Program(at=at, end=end)
        while found := self._prefix(at, end):
            prefix, options_end, after = found
            assignments = argv[options_end:after] if prefix.assigns else ()
            # After `env -i` or `uv run`, only running the same words shows what the program will get.
            changes_more = prefix.assigns and options_end > at + 1
            if prefix.selects or changes_more or (assignments and program.selectors):
                program = program._replace(selectors=program.selectors + argv[at:after])
            else:
                pairs = (word.partition("=")[::2] for word in assignments)
                program = program._replace(variables=(*program.variables, *pairs))
            at = after
        return program._replace(argv=argv[at:end])

    def _prefix(self, at: int, end: int, *, before_module: bool = False) -> tuple[Prefix, int, int] | None:
        """The prefix that begins there, where its options end, and where its command begins."""
        name, length = _known_name(self.argv[at:end], self.prefixes)
        if not name:
            return None
        prefix = self.prefixes[name]
        reading = read_options(prefix.syntax, self.argv, at + length, end)
        # What a prefix's option means does not matter, and --name=value cannot take the next word.
        while reading.unknown.startswith("--") and "=" in reading.unknown:
            reading = read_options(prefix.syntax, self.argv, reading.at + 1, end)
        is_module = before_module and prefix.script_option and reading.unknown in prefixes.MODULE_OPTIONS
        if reading.unknown and not is_module:
            return None
        after = reading.at + prefix.operands
        while prefix.assigns and after < end and "=" in self.argv[after]:
            after += 1
        return (prefix, reading.at, after) if after < end else None


def _known_name(argv: Sequence[str], known: Collection[str]) -> tuple[str, int]:
    """The table's name for a command, such as "env" or "uv run", and the number of its words."""
    name = os.path.basename(argv[0]) if argv else ""
    if len(argv) > 1 and f"{name} {argv[1]}" in known:
        return f"{name} {argv[1]}", 2
    return (name, 1) if name in known else ("", 0)
