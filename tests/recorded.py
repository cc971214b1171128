"""Recorded launches. In tests/cases, NAME.json holds one's facts and profile, and NAME.txt the plan that they give."""

import json
import re

from mpilaunch.facts import judge
from mpilaunch.model import codec
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Request, Setting
from mpilaunch.output import messages
from mpilaunch.plan import payload
from mpilaunch.profile import lookup
from sandbox import REPOSITORY

DIRECTORY = REPOSITORY / "tests/cases"
NAMES = sorted(path.stem for path in DIRECTORY.glob("*.json"))


def recording(name):
    return json.loads((DIRECTORY / f"{name}.json").read_text())


def judged(name):
    case = recording(name)
    facts = codec.decode(Facts, case["facts"])
    settings = {key: Setting(*setting) for key, setting in case["settings"].items()}
    request = Request(list(facts.command.argv), facts.environ, lookup.from_defaults(case["profile"], settings))
    return judge.from_facts(request, facts)


def text(name):
    """As --dry-run prints it, but with the settings for other nodes unpacked."""
    facts, plan, findings = judged(name)
    lines = messages.plan_lines(facts, plan, recording(name)["profile"])
    lines += [line for each in findings for line in each.lines()]
    packed = r"\b(?:rank|daemon)\.1\.[0-9a-f]+"
    return re.sub(packed, lambda found: _unpacked(found[0]), "\n".join([*lines, ""]))


def _unpacked(word):
    *always, rendezvous, is_supervised, _ = payload.decode(word)
    return json.dumps([*always, rendezvous, is_supervised] if rendezvous or is_supervised else always)


def save(name, case):
    """One fact to a line, so that a new recording gives a readable difference."""
    facts = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in case["facts"].items())
    rest = "".join(f"{json.dumps(key)}: {json.dumps(value)},\n " for key, value in case.items() if key != "facts")
    (DIRECTORY / f"{name}.json").write_text(f'{{{rest}"facts": {{\n{facts}\n}}}}\n')
