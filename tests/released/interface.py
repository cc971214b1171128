"""Prints what the released version offers, as JSON. Only that version's Python can run it."""

import importlib
import json

from mpilaunch.slurm import install

import mpilaunch
from mpilaunch.cli import dispatch, profile
from mpilaunch.profile import schema
from mpilaunch.rules import catalogue

options = {name: importlib.import_module(f"mpilaunch.cli.{name}").OPTIONS for name in dispatch.COMMANDS}
interface = {
    "options": {name: [each._asdict() for each in found] for name, found in options.items()},
    "actions": {"profile": profile.ACTIONS, "slurm": ["install", *install.SETTINGS]},
    "rules": list(catalogue.RULES),
    "keys": list(schema.KEYS),
    "names": [*mpilaunch.__all__, "__version__"],
    "rank_info": mpilaunch.rank_info()._fields,
}
print(json.dumps(interface))
