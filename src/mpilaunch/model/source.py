"""What is taken from a script's source."""

from typing import NamedTuple

from mpilaunch.model.enums import Hint

MAX_BYTES = 2**23  # no more of a source is read
# Among a source's imports, this name stands for a setting of whether, or which, MPI an import of mpi4py starts.
STEERING = "(steering)"
UNKNOWN = "\x1a"  # in a word of a script, this stands for a part that is known only when the script runs


class Import(NamedTuple):
    name: str  # with leading dots if it is relative
    always: bool  # whenever the file is imported
    as_main: bool  # whenever it is run as the main program
    idle: bool  # the name that it binds is never used


class Found(NamedTuple):
    """What the text of a command line and its scripts suggests."""

    hints: frozenset[Hint] = frozenset()
    parameters: frozenset[str] = frozenset()
    own_defaults: frozenset[str] = frozenset()  # variables for which it has a default, or asks whether they are set
    own_exports: frozenset[str] = frozenset()  # those whose default it always puts into the environment

    def joined(self, other: "Found") -> "Found":
        return Found(
            self.hints | other.hints,
            self.parameters | other.parameters,
            self.own_defaults | other.own_defaults,
            self.own_exports | other.own_exports,
        )

    def adding(self, *hints: Hint) -> "Found":
        return self._replace(hints=self.hints.union(hints))


class PythonProgram(NamedTuple):
    """A main script with its own modules."""

    found: Found
    commands: tuple[str, ...]  # those that it starts, as lines for a shell
    sets_tmpdir: bool
