"""What the first node tells mpilaunch on another, as one word of its command line.

Only the same version reads it. Anyone can read a command line, so the values that a profile gives variables are never
in that word. They are in a variable, the carrier, which the launcher takes to its ranks. The word only names it.
"""

import json
import zlib
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple, Optional

from mpilaunch.errors import Error
from mpilaunch.model import codec
from mpilaunch.model.enums import Position
from mpilaunch.model.rank import Rendezvous
from mpilaunch.model.request import Delegated
from mpilaunch.version import __version__

_VERSION = "v" + "".join(char if char.isalnum() else "x" for char in __version__)


class Payload(NamedTuple):
    role: Position
    job: str
    profile_name: str
    settings: dict[str, Any]
    delegated: Optional[Delegated] = None
    rendezvous: Optional[Rendezvous] = None
    is_supervised: bool = False
    carrier: str = ""  # the name of the variable that has further settings


def encode(payload: Payload) -> str:
    """Letters, digits and dots only: it passes through shells, and launchers that split and quote."""
    text = json.dumps(codec.encode(payload), separators=(",", ":"))
    return f"{payload.role}.{_VERSION}.{zlib.compress(text.encode()).hex()}"


def decode(word: str) -> Payload:
    with suppress(AttributeError, TypeError, ValueError, zlib.error):
        _, version, packed = word.split(".")
        if version == _VERSION:
            return codec.decode(Payload, json.loads(zlib.decompress(bytes.fromhex(packed))))
    raise Error("the first node has another version of mpilaunch; install the same one on every node")


def for_carrier(settings: Mapping[str, Any]) -> str:
    """In hex, since launchers differ in which characters of a value they pass on."""
    return json.dumps(settings, separators=(",", ":")).encode().hex()


def carried(payload: Payload, environ: Mapping[str, str]) -> dict[str, Any]:
    """The settings in the carrier. There are none if the launcher has not passed it on."""
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(bytes.fromhex(environ[payload.carrier])))
    return {}
