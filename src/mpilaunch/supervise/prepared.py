"""What a launch hands to those who will clean up after its job."""

from __future__ import annotations

from typing import NamedTuple

from mpilaunch.model.leftovers import Segment
from mpilaunch.model.machine import Host
from mpilaunch.state.record import Launch, Record


class Prepared(NamedTuple):
    record: Record
    launch: Launch
    host: Host
    segments: tuple[Segment, ...]
    locks: list[int]  # descriptors of the job's directories
