"""A profile as one word, for the command line of mpilaunch on another node."""

from __future__ import annotations

import json
import zlib
from typing import Any

from mpilaunch.errors import Error
from mpilaunch.model.profile import Profile, Setting

RANK, DAEMON = "rank", "daemon"


def encode(role: str, name: str, settings: dict[str, Any]) -> str:
    """Letters, digits and dots only: it passes through shells, and launchers that split and quote."""
    packed = zlib.compress(json.dumps([name, settings], separators=(",", ":")).encode())
    return f"{role}.1.{packed.hex()}"


def decode(word: str) -> tuple[str, Profile]:
    try:
        role, version, packed = word.split(".")
        name, settings = json.loads(zlib.decompress(bytes.fromhex(packed)))
        if role not in (RANK, DAEMON) or version != "1":
            raise ValueError
        return role, Profile(name, {key: Setting(value, "the first node") for key, value in settings.items()})
    except (AttributeError, TypeError, ValueError, zlib.error):
        raise Error("cannot read the first node's profile; install the same mpilaunch on every node") from None
