"""A subcommand that `--nodes` sends to each node, and what comes back."""

from typing import NamedTuple


class RemoteCommand(NamedTuple):
    words: tuple[str, ...]
    seconds: float
    environ: dict[str, str]
    directory: str


class Reply(NamedTuple):
    status: int = 0
    output: str = ""
    problem: str = ""  # why there is no output to go by
    remark: str = ""  # what ssh or the scheduler has said of that
