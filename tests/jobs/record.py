"""Stands in for mpilaunch, and writes the facts and the profile that it would plan from to facts.json."""

import json
import os

from mpilaunch import cli
from mpilaunch.model import codec
from mpilaunch.model.request import DEFAULT_ORIGIN
from mpilaunch.plan import planner


def record(facts, profile):
    if facts.rank.info.rank == 0:
        chosen = {key: setting for key, setting in profile.settings.items() if setting.origin != DEFAULT_ORIGIN}
        with open("facts.json", "w") as file:
            json.dump({"profile": profile.name, "settings": chosen, "facts": codec.encode(facts)}, file)
    os._exit(0)


planner.make = record
cli.main()
