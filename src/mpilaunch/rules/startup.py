"""Checks of how a job is about to start."""

from __future__ import annotations

from collections.abc import Mapping

from mpilaunch.facts.model import Facts
from mpilaunch.rules.finding import Finding, finding


def check(facts: Facts, environ: Mapping[str, str], expect: int | str | None) -> list[Finding]:
    if expect is None:
        return []
    size = facts.command.ranks if facts.command.launcher else facts.place.info.size
    if size is None:
        return [finding("unverified", "error", "the number of ranks is not given")]
    if size != (1 if expect == "singleton" else expect):
        return [finding("unexpected-size", "error", f"expected {expect}, but this starts {size}")]
    return []
