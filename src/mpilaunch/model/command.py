"""A command line, taken apart."""

from typing import NamedTuple, Optional

Variables = tuple[tuple[str, str], ...]


class Option(NamedTuple):
    name: str  # in full, and without dashes
    values: tuple[str, ...]
    words: tuple[str, ...]  # words that mean this option alone
    at: int  # where it begins in the command line


class Program(NamedTuple):
    """What is left when prefixes such as `env` and `nice` are taken off."""

    argv: tuple[str, ...] = ()
    at: int = 0  # where its prefixes begin in the command line
    end: int = 0
    selectors: tuple[str, ...] = ()  # the words of prefixes that choose its environment, such as `uv run`
    variables: Variables = ()  # set by `env`
    hidden: str = ""  # why it cannot be seen


class Command(NamedTuple):
    argv: tuple[str, ...]
    head: Program  # the launcher, if there is one
    programs: tuple[Program, ...]
    launcher: str = ""  # its name in integrations.launchers
    options: tuple[Option, ...] = ()
    ranks: Optional[int] = None
    exported: Variables = ()  # what the launcher's options add to the ranks' environment
    is_remote: bool = False  # the launcher hands the job to a scheduler or a server
    container: bool = False
    submits: bool = False  # it submits a job, or logs in to another host
    unknown: str = ""  # the first word that was not understood; what follows it may mean anything

    def option(self, *names: str) -> Optional[Option]:
        """The last one with any of these names."""
        return next((option for option in reversed(self.options) if option.name in names), None)

    def value(self, *names: str) -> str:
        option = self.option(*names)
        return option.values[0] if option and option.values else ""

    def words_of(self, program: Program) -> list[str]:
        """With its prefixes."""
        return list(self.argv[program.at : program.end])

    def added_variables(self, program: Program) -> dict[str, str]:
        """What `env` and the launcher's options set for that program."""
        return dict((*self.head.variables, *self.exported, *program.variables))
