"""The schema as JSON Schema, with which editors complete and check a profile."""

from __future__ import annotations

from typing import Any

from mpilaunch.profile import schema
from mpilaunch.profile.values import Kind

_SCALAR = {"type": ["string", "number", "boolean", "null"]}


def json_schema() -> dict[str, Any]:
    root: dict[str, Any] = _section() | {"patternProperties": {"^x-": {}}}
    for dotted, key in schema.KEYS.items():
        *sections, name = dotted.split(".")
        described = _value(key.kind)
        if key.names:
            described = {**_section(), "additionalProperties": described, "propertyNames": key.names.json or {}}
        elif key.default is not None:
            described["default"] = key.default
        parent = root["properties"].setdefault(sections[0], _section()) if sections else root
        # The reader takes `tmpdir.mode: auto` as well as the nested form.
        parent["properties"][name] = root["properties"][dotted] = {**described, "description": key.help}
    return {"$schema": "http://json-schema.org/draft-07/schema#", "title": "mpilaunch profile", **root}


def _section() -> dict[str, Any]:
    return {"type": ["object", "null"], "properties": {}, "additionalProperties": False}


def _value(kind: Kind) -> dict[str, Any]:
    """YAML 1.1 reads `off` as false and `64` as a number, so text is checked only where it is text."""
    one = {**_SCALAR, **(kind.json or {})}
    if "enum" in one:
        # The reader takes any case, but a schema has to list each spelling.
        words = [word for word in one["enum"] if isinstance(word, str) and word.islower()]
        one["enum"] = [*one["enum"], *map(str.capitalize, words), *map(str.upper, words)]
        one["enum"] = [*one["enum"], False, None] if "off" in one["enum"] else [*one["enum"], None]
    return {"anyOf": [{"type": "array", "items": one}, _SCALAR]} if kind.many else one
