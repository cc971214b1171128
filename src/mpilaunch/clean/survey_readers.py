"""Who could still open a segment whose creator is dead, and which nobody has open.

PyTorch: a tensor's receiver first connects to the torch_shm_manager with which the sender has registered the segment.
So a segment can be read exactly as long as that manager lives, whether or not the receiver has imported torch yet.
The manager removes it itself, two seconds after its last client has gone.

joblib: loky's resource tracker does the same for folders and semaphores. The workers open those by name, and do so
even if the tracker has been killed.

OpenMP: a runtime only ever opens the file that has its own pid in the name.

A profile's patterns: nothing is known, so any program that was there when the file was made may have been told of it.
"""

from __future__ import annotations

import os
import re
import time
from functools import cache
from typing import NamedTuple

from mpilaunch.clean import kinds, survey_processes
from mpilaunch.model.leftovers import Readers, Segment
from mpilaunch.processes import roles
from mpilaunch.processes.snapshot import ProcessSnapshot
from mpilaunch.system import hidden, linux, memory, processes
from mpilaunch.system.processes import Process

_SLACK_SECONDS = 60  # a file's time and a process's age come from different clocks
_LARGEST_REGISTRY = 2**26


class Reader(NamedTuple):
    label: str = ""
    is_certain: bool = False  # it knows of this very file, and is not merely one that might


class ReaderSearch:
    def __init__(self, snapshot: ProcessSnapshot) -> None:
        self._snapshot = snapshot
        self._candidates: dict[tuple[Readers, bytes, int], list[Process]] = {}
        self._command_line = cache(lambda pid: linux.read(f"/proc/{pid}/cmdline", 1024))
        self._registries: dict[int, bytes | None] = {}

    def reader(self, path: str, status: os.stat_result, kind: Segment) -> Reader:
        if kind.readers is Readers.NOBODY:
            return Reader()
        age = time.time() - status.st_ctime
        possible = Reader("a process that /proc hides" if hidden.may_exist() else "")
        for process in self._of_kind(kind, status.st_uid):
            is_registrar = self._is_registrar(process, kind)
            registry = self._registry(process) if is_registrar else None
            if registry is None:
                # A registrar starts before the first file that it is told of. An orphan may be the creator's child.
                is_heir = not is_registrar and survey_processes.looks_adopted(self._snapshot, process)
                if is_heir or process.age + _SLACK_SECONDS > age:
                    possible = Reader(process.label)
            elif os.fsencode(os.path.basename(path).removeprefix("sem.")) + b"\0" in registry:
                return Reader(process.label, is_certain=True)
        return possible

    def _of_kind(self, kind: Segment, uid: int) -> list[Process]:
        key = (kind.readers, kind.registrar, uid)
        if key not in self._candidates:
            us = {os.getpid(), *(ancestor.pid for ancestor in processes.ancestors())}
            others = [process for process in self._snapshot.owned_by(uid) if process.pid not in us]
            self._candidates[key] = [process for process in others if self._may_read(process, kind)]
        return self._candidates[key]

    def _may_read(self, process: Process, kind: Segment) -> bool:
        if kind.readers is Readers.ANYONE:
            is_login = process.terminal and process.session == process.pid and process.name in kinds.SHELLS
            return not (is_login or process.name.startswith(kinds.BYSTANDERS))
        if self._is_registrar(process, kind):
            return True
        is_orphan = kind.readers is Readers.WORKERS and survey_processes.looks_adopted(self._snapshot, process)
        return is_orphan and roles.is_worker(process)

    def _is_registrar(self, process: Process, kind: Segment) -> bool:
        return bool(kind.registrar and re.search(kind.registrar, self._command_line(process.pid)))

    def _registry(self, registrar: Process) -> bytes | None:
        """Return its private memory, which has the name of each file that it knows. None if a part cannot be read."""
        if registrar.pid not in self._registries:
            self._registries[registrar.pid] = memory.private_contents(registrar.pid, _LARGEST_REGISTRY)
        return self._registries[registrar.pid]
