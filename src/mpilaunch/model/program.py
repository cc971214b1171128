"""A command line taken apart, and what is known of its programs without running them."""

from typing import NamedTuple, Optional

from mpilaunch.model.enums import Hint, MpiUse

Variables = tuple[tuple[str, str], ...]
MAX_BYTES = 2**23  # no more of a source is read
# Among a source's imports, this name stands for a setting of whether, or which, MPI an import of mpi4py starts.
STEERING = "(steering)"
UNKNOWN = "\x1a"  # in a word of a script, this stands for a part that is known only when the script runs


class ParsedOption(NamedTuple):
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
    options: tuple[ParsedOption, ...] = ()
    ranks: Optional[int] = None
    exported: Variables = ()  # what the launcher's options add to the ranks' environment
    is_remote: bool = False  # the launcher hands the job to a scheduler or a server
    container: bool = False
    submits: bool = False  # it submits a job, or logs in to another host
    unknown: str = ""  # the first word that was not understood; what follows it may mean anything

    @property
    def asks_for_help(self) -> bool:
        return any(word in ("-h", "-help", "--help", "--version") for program in self.programs for word in program.argv)

    def option(self, *names: str) -> Optional[ParsedOption]:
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


class Library(NamedTuple):
    """An installed MPI library."""

    vendor: str  # its name in integrations.mpi; empty if it is none of those
    major: int
    path: str
    plain: bool  # built with nothing beyond its usual way of reaching a launcher
    launcher: str  # the mpirun that came with it, if one was found
    hwloc: str = ""  # the libhwloc that it loads
    parameters: str = ""  # its own parameter file, if one was found
    lacks_munge: bool = False  # it has loaded a PMIx that was built without it

    @property
    def label(self) -> str:
        return f"{self.vendor} {self.major} ({self.path})" if self.vendor else self.path


class FrameworkUse(NamedTuple):
    name: str  # in integrations.frameworks
    evidence: str
    spawns: bool = False  # the program starts its own workers


class InspectedProgram(NamedTuple):
    program: Program
    python: tuple[str, ...] = ()  # the words that start its interpreter
    binary: str = ""
    use: MpiUse = MpiUse.UNUSED
    evidence: str = ""  # of its use of MPI; or, if it is neither Python nor a binary, why it is unknown
    has_other_transport: bool = False  # it uses MPI through a package that can also do without
    libmpi: str = ""  # of a compiled program
    steps: tuple[str, ...] = ()  # a Python program's imports that decide its library, as injected/probe.py takes them
    library: Optional[Library] = None
    modules: tuple[str, ...] = ()  # the files of its own that a Python program imports
    framework: Optional[FrameworkUse] = None
    unread: str = ""  # why nothing of a Python program could be read

    @property
    def visible(self) -> bool:
        return bool(self.python or self.binary)

    @property
    def can_be_tried(self) -> bool:
        return bool(self.python or self.libmpi)


class Parameter(NamedTuple):
    """A setting of an MPI library."""

    value: str
    source: str  # a variable, a launcher's option or a file

    def label(self, name: str) -> str:
        if "/" in self.source:
            return f"{name} in {self.source}"
        return f"{self.source} {name}" if self.source.startswith("-") else self.source


class SuspectSetting(NamedTuple):
    """A setting of the user's that a trial can do without: a variable, a launcher's option, or a line in a file."""

    name: str
    value: str
    is_basic: bool = False  # a working launch may well need it
    option: Optional[ParsedOption] = None
    file: str = ""
    variable: str = ""  # the one that has the same effect as the line in that file


class Plugins(NamedTuple):
    """The ways in which a launcher can talk to MPI_Init, where it has a choice."""

    chosen: str = ""  # by the user
    default: str = ""  # the site's; empty if it is unknown
    offered: tuple[str, ...] = ()


class Import(NamedTuple):
    name: str  # with leading dots if it is relative
    always: bool  # whenever the file is imported
    as_main: bool  # whenever it is run as the main program
    idle: bool  # the name that it binds is never used


class TextHints(NamedTuple):
    """What the text of a command line and its scripts suggests."""

    hints: frozenset[Hint] = frozenset()
    parameters: frozenset[str] = frozenset()
    own_defaults: frozenset[str] = frozenset()  # variables for which it has a default, or asks whether they are set
    own_exports: frozenset[str] = frozenset()  # those whose default it always puts into the environment

    def joined(self, other: "TextHints") -> "TextHints":
        return TextHints(
            self.hints | other.hints,
            self.parameters | other.parameters,
            self.own_defaults | other.own_defaults,
            self.own_exports | other.own_exports,
        )

    def adding(self, *hints: Hint) -> "TextHints":
        return self._replace(hints=self.hints.union(hints))


class PythonProgram(NamedTuple):
    """A main script with its own modules."""

    found: TextHints
    commands: tuple[str, ...]  # those that it starts, as lines for a shell
    sets_tmpdir: bool
