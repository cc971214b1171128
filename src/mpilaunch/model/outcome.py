"""How a job ended, and what became of the things that it left."""

import math
from collections.abc import Callable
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
    is_trouble: bool = False  # it stays because judging it raised an error


class Ending(NamedTuple):
    """What is known of a failed job when its post-mortem begins."""

    status: int
    seconds: float = 0
    first_failure: Optional[Failure] = None
    rules: tuple[str, ...] = ()  # of what has been said about it
    was_interrupted: bool = False
    began: float = math.inf  # by the wall clock


# Looks at the job's other nodes. It is also given the job's last words.
NodeComparison = Callable[[Ending, str], list[Finding]]


class Outcome(NamedTuple):
    status: int  # negative for a signal to die of
    findings: tuple[Finding, ...] = ()
    items: tuple[Item, ...] = ()
    seconds: float = 0  # from the command's start to its end
    first_failure: Optional[Failure] = None
    culprit: Optional[Failure] = None  # the rank that the others waited for, or else the first failure
    samples: int = 0  # how often the watch has looked at its ranks for progress
    was_interrupted: bool = False  # someone has asked it to end
    is_status_known: bool = True  # only a parent is sure to learn it
