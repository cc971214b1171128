"""What is taken from a Python source."""

from typing import NamedTuple

MAX_BYTES = 2**23  # no more of a source is read
# Among a source's imports, this name stands for a setting of whether, or which, MPI an import of mpi4py starts.
STEERING = "(steering)"


class Import(NamedTuple):
    name: str  # with leading dots if it is relative
    always: bool  # whenever the file is imported
    as_main: bool  # whenever it is run as the main program
    idle: bool  # the name that it binds is never used
