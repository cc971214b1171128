"""Loading the looks at real jobs that are kept in tests/timelines."""

import json
from pathlib import Path

from mpilaunch.model import codec
from mpilaunch.model.watch import Look

TIMELINES = Path(__file__).parent / "timelines"


def timeline(name, seconds=70):
    """Return its looks, spread over that time."""
    looks = [codec.decode(Look, look) for look in json.loads((TIMELINES / f"{name}.json").read_text())]
    return [look._replace(time=seconds * index / (len(looks) - 1)) for index, look in enumerate(looks)]
