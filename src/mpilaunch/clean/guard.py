"""Confining an error to the one thing that has caused it.

Root reads records, files and processes that any user may have made. Whatever one of them sets off, be it a bug of
ours, that thing is kept and listed with the error, and the work goes on with the next.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from mpilaunch.errors import describe
from mpilaunch.model.enums import ItemKind
from mpilaunch.model.outcome import Item


@contextmanager
def guarded(
    note: Callable[[Item], None], kind: ItemKind, name: str, uid: int, pid: int | None = None
) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        note(Item(kind, name, False, f"it could not be examined: {describe(error)}", uid, pid=pid, is_trouble=True))
