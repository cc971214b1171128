"""How a job ended, and what became of the things that it left."""

from typing import NamedTuple, Optional

from mpilaunch.model.enums import ItemKind
from mpilaunch.model.finding import Finding
from mpilaunch.model.watch import Failure


class Item(NamedTuple):
    """A process or a file that cleaning has judged."""

    kind: ItemKind
    name: str
    removed: bool
    reason: str
    uid: int
    bytes: int = 0
    pid: Optional[int] = None
    is_spared: bool = False  # a private TMPDIR that stays on request, or because its job failed


class Outcome(NamedTuple):
    status: int  # negative for a signal to die of
    findings: tuple[Finding, ...] = ()
    items: tuple[Item, ...] = ()
    seconds: float = 0  # from the command's start to its end
    first_failure: Optional[Failure] = None
