"""Loading the snapshots of real jobs that are kept in tests/timelines."""

import json
from pathlib import Path

from mpilaunch.model import codec
from mpilaunch.model.watch import JobSnapshot

TIMELINES = Path(__file__).parent / "timelines"


def timeline(name, seconds=70):
    """Return its snapshots, spread over that time."""
    snapshots = [
        codec.decode(JobSnapshot, snapshot) for snapshot in json.loads((TIMELINES / f"{name}.json").read_text())
    ]
    return [snapshot._replace(time=seconds * index / (len(snapshots) - 1)) for index, snapshot in enumerate(snapshots)]
