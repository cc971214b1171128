"""The names of the history's files, and which of them stay.

A name holds all that pruning needs, so that one listing of the directory is enough and no file is read. Every writer
comes to nearly the same answer, and removing a file twice does no harm, so there is no lock.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

UNFINISHED, SUCCEEDED, OTHER = "open", "ok", "end"
_NAME = r"(\d{13,16})-([0-9a-f]{12})-([0-9a-f]{12})-([0-9a-f]{12})-(open|ok|end)\.json"


class Name(NamedTuple):
    started: int  # in milliseconds
    job: str
    program: str
    batch: str  # stands for its job array, or its allocation; outside any, for its program's file or its directory
    state: str

    def __str__(self) -> str:
        return f"{self.started:013d}-{self.job}-{self.program}-{self.batch}-{self.state}.json"


def parse(file_name: str) -> Name | None:
    found = re.fullmatch(_NAME, file_name)
    return Name(int(found[1]), found[2], found[3], found[4], found[5]) if found else None


def current(names: Iterable[Name]) -> list[Name]:
    """Return one for each run, the newest first. For a moment, a run that has ended has its earlier file too."""
    ordered = sorted(names, key=lambda name: name.state != UNFINISHED)
    return sorted({(name.started, name.job): name for name in ordered}.values(), reverse=True)


def surplus(names: Iterable[Name], own: Name, keep: int) -> list[Name]:
    """Return those that must go, so that no more than `keep` stay.

    Those stay first: the one just written; each program's last success, for up to half of the places; and the newest
    quarter's worth of each program's or batch's successes, and of its failures. Among equals, the newer stays.
    """
    known = set(names)
    newest_first = current(known)
    last_successes = {name.program: name for name in reversed(newest_first) if name.state == SUCCEEDED}
    # A batch job has a few programs, but an array's tasks may each have one of their own.
    of_batches: dict[str, list[Name]] = {}
    for name in sorted(last_successes.values(), reverse=True):
        of_batches.setdefault(name.batch, []).append(name)
    few = [name for own_programs in of_batches.values() for name in own_programs[: max(keep // 10, 1)]]
    spared = set(sorted(few, reverse=True)[: max(keep // 2, 1)])
    counts: Counter[tuple[str, str]] = Counter()
    beyond_share = set()
    for name in newest_first:
        groups = {(name.program, name.state), (name.batch, name.state)}
        counts.update(groups)
        if max(counts[group] for group in groups) > max(keep // 4, 1):
            beyond_share.add(name)
    staying = sorted(newest_first, key=lambda name: (name != own, name not in spared, name in beyond_share))
    return sorted(known - set(staying[:keep]))
