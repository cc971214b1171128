"""What a job lacks on some of its nodes. Nodes differ in many ways, so only what the job is seen to use is named."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mpilaunch.integrations import launchers
from mpilaunch.model.enums import Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.trial import Needs, NodeReport, Provided
from mpilaunch.watch import stack_tree

_SHOWN = 6


class _Difference(NamedTuple):
    text: str
    variable: str = ""  # forwarding it would mend that


def check(
    facts: Facts, needs: Needs, reports: Sequence[NodeReport], libraries: Sequence[Provided], failed_host: str
) -> list[Finding]:
    """The libraries are those that some node misses, and that this one finds through its library path."""
    hosts: dict[_Difference, list[str]] = {}
    for report in reports:
        has_failed = report.host == failed_host
        for difference in dict.fromkeys(_differences(needs, report, libraries, has_failed=has_failed)):
            hosts.setdefault(difference, []).append(report.host)
    if not hosts:
        return []
    launcher = launchers.of(facts)
    lines = [f"on {stack_tree.folded(own)}, {difference.text}" for difference, own in hosts.items()][:_SHOWN]
    lost = list(dict.fromkeys(difference.variable for difference in hosts if difference.variable))
    if lost and (setting := launcher.withholds_environment(facts.command, facts.environ)):
        lines.append(f"with {setting}, {launcher.title} does not pass on your variables")
    fix = f"add: {launcher.forwarding(lost)}" if lost and launcher.forwarding(lost) else ""
    found = finding("nodes-differ", Severity.WARNING, lines[0], *lines[1:], fix=fix)
    return [found._replace(hosts=tuple(sorted({host for own in hosts.values() for host in own})))]


def _differences(
    needs: Needs, report: NodeReport, libraries: Sequence[Provided], *, has_failed: bool
) -> Iterator[_Difference]:
    for name, here in needs.programs.items():
        there = report.programs.get(name, here)
        is_lost = "/" not in name and os.path.dirname(here) not in report.search_paths["PATH"]
        if is_lost and there != here and not _are_both_the_systems(here, there):
            found = f"is {there}, not {here}" if there else "is not found"
            yield _Difference(f"{name} {found}: PATH did not arrive", "PATH")
        elif not there:
            yield _Difference(f"there is no {here}")
    on_path = {provided.name: provided for provided in libraries}
    for name in report.missing_libraries:
        yield _unprovided(on_path[name], report) if name in on_path else _Difference(f"{name} is not installed")
    for provided in needs.provided:
        if (
            provided.directory not in report.search_paths[provided.variable]
            or provided.directory in report.missing_files
        ):
            yield _unprovided(provided, report)
    for path in report.missing_files:
        if path == needs.directory:
            yield _Difference(f"the working directory, {path}, is missing")
        elif path in needs.files:
            yield _Difference(f"{path} is missing")
    for name in report.missing_variables:
        if name in needs.variables or has_failed:
            yield _Difference(f"{name} did not arrive", name)


def _are_both_the_systems(here: str, there: str) -> bool:
    """/bin is usually a link to /usr/bin."""
    return here.removeprefix("/usr") == there.removeprefix("/usr")


def _unprovided(needed: Provided, report: NodeReport) -> _Difference:
    name, variable, directory = needed
    if directory in report.search_paths[variable]:
        return _Difference(f"{name} does not load: it is missing from {directory}")
    return _Difference(f"{name} does not load: {variable} did not arrive, which here leads to {directory}", variable)
