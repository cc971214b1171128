"""A finding is about its job. No test may produce one whose message is only its rule's general text."""

import json
import re

from mpilaunch.model.catalogue import RULES

_PRINTED = re.compile(r"(?:error|warning|info): (.*) \[([a-z-]+)\]$", re.MULTILINE)
_IN_JSON = re.compile(r'"rule": "([a-z-]+)",\s*"severity": "\w+",\s*"message": (".*?[^\\]"),')
_FILLERS = ("One possible cause, which this log does not prove",)


def is_general(rule, message):
    rest = message.lower()
    for text in (RULES[rule].what, RULES[rule].why, RULES[rule].fix, *_FILLERS) if rule in RULES else ():
        rest = rest.replace(text.lower().rstrip("."), "")
    return not re.search(r"\w", rest)


def in_output(text):
    """Return the general findings among those that were printed, as text or as JSON."""
    found = [(rule, message) for message, rule in _PRINTED.findall(text)]
    found += [(rule, json.loads(message)) for rule, message in _IN_JSON.findall(text)]
    return [(rule, message) for rule, message in found if is_general(rule, message)]
