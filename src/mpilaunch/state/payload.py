"""What the first node tells mpilaunch on another, as one word of its command line.

The nodes may have different versions, so the format stays. Settings that a version does not know do no harm.
Anyone can read a command line, so the values that a profile gives variables are never in that word. They are in a
variable, the carrier, which the launcher takes to its ranks. The word only names it.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from mpilaunch.errors import Error
from mpilaunch.model import codec
from mpilaunch.model.enums import Position
from mpilaunch.model.rank import Rendezvous
from mpilaunch.model.request import Delegated
from mpilaunch.state import marker

_VERSION = "1"
# These travel as further settings.
_JOB, _DELEGATED, _RENDEZVOUS, _SUPERVISED, _CARRIER = "job", "delegated", "rendezvous", "supervised", "carrier"


class Payload(NamedTuple):
    role: Position
    job: str  # empty from a version that did not send it
    profile_name: str
    settings: dict[str, Any]
    delegated: Delegated | None = None
    rendezvous: Rendezvous | None = None
    is_supervised: bool = False
    carrier: str = ""  # the name of the variable that has further settings


def encode(payload: Payload) -> str:
    """Letters, digits and dots only: it passes through shells, and launchers that split and quote."""
    settings = {**payload.settings, _JOB: payload.job, _DELEGATED: codec.encode(payload.delegated)}
    if payload.rendezvous:
        settings[_RENDEZVOUS] = codec.encode(payload.rendezvous)
    if payload.is_supervised:
        settings[_SUPERVISED] = True
    if payload.carrier:
        settings[_CARRIER] = payload.carrier
    text = json.dumps([payload.profile_name, settings], separators=(",", ":"))
    return f"{payload.role}.{_VERSION}.{zlib.compress(text.encode()).hex()}"


def decode(word: str) -> Payload:
    try:
        role, version, packed = word.split(".")
        name, settings = json.loads(zlib.decompress(bytes.fromhex(packed)))
        if role not in (Position.RANK, Position.DAEMON) or version != _VERSION:
            raise ValueError
        job, delegated = settings.pop(_JOB, ""), codec.decode(Delegated, settings.pop(_DELEGATED, None))
        rendezvous = codec.decode(Rendezvous, settings.pop(_RENDEZVOUS, None))
        is_supervised, carrier = bool(settings.pop(_SUPERVISED, False)), str(settings.pop(_CARRIER, ""))
        job = job if marker.is_job_id(job) else ""
        return Payload(Position(role), job, name, settings, delegated, rendezvous, is_supervised, carrier)
    except (AttributeError, TypeError, ValueError, zlib.error):
        raise Error("cannot read the first node's profile; install the same mpilaunch on every node") from None


def for_carrier(settings: Mapping[str, Any]) -> str:
    """In hex, since launchers differ in which characters of a value they pass on."""
    return json.dumps(settings, separators=(",", ":")).encode().hex()


def carried(payload: Payload, environ: Mapping[str, str]) -> dict[str, Any]:
    """The settings in the carrier. There are none if the launcher has not passed it on."""
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(bytes.fromhex(environ[payload.carrier])))
    return {}
