"""`mpilaunch -n`: its options, and what it adds to a run's output."""

from __future__ import annotations

import shlex
from typing import NamedTuple, NoReturn

from mpilaunch import masking
from mpilaunch.choose import composing, placement
from mpilaunch.choose.composing import Composed
from mpilaunch.cli.options import Given
from mpilaunch.facts import execute
from mpilaunch.integrations import host_lists, launchers
from mpilaunch.model.facts import Facts
from mpilaunch.model.request import Profile
from mpilaunch.model.start import Placement, ProgramKind, Slots, Wanted
from mpilaunch.text import whole_number

INSIDE = "--inside"  # the prefix that has started this mpilaunch, for showing the launch
_MAX_RANKS = 10_000_000


def compose(
    given: Given,
    words: list[str],
    argv: list[str],
    environ: dict[str, str],
    profile: Profile,
) -> Composed:
    """`words` are all of mpilaunch's, of which `argv` is the end."""
    wanted = Wanted(
        given.parsed("--np", lambda text: None if text == "auto" else _count(text, "a number of ranks, or auto")),
        given.parsed("--per-node", lambda text: _count(text, "a number of ranks")),
        given.parsed("--hosts", _hosts) or (),
        given.parsed("--as", _kind),
    )
    selector, rest = composing.split_at_selector(argv, profile)
    if selector:
        _start_inside(selector, words[: len(words) - len(argv)], rest, given, environ)
    return composing.compose(wanted, argv, environ, profile, dry_run="--dry-run" in given)


def _start_inside(
    selector: list[str],
    options: list[str],
    rest: list[str],
    given: Given,
    environ: dict[str, str],
) -> NoReturn:
    """Its Python, its library and its launcher can be seen only from inside. It is entered once, for all ranks."""
    shown = " ".join(filter(None, (given.last(INSIDE), shlex.join(selector))))
    own = options[:-1] if options[-1:] == ["--"] else options
    execute.exec_job([*selector, *composing.own_words(), *own, f"{INSIDE}={shown}", "--", *rest], environ)


def _count(text: str, what: str) -> int:
    count = whole_number(text)
    if not count:
        raise ValueError(f"'{text}' is not {what}")
    if count > _MAX_RANKS:
        raise ValueError(f"at most {_MAX_RANKS} ranks can be started")
    return count


def _kind(text: str) -> ProgramKind:
    if text.lower() not in list(ProgramKind):
        raise ValueError(f"'{text}' is neither mpi nor torch")
    return ProgramKind(text.lower())


def _hosts(text: str) -> tuple[Slots, ...]:
    """A host that is named twice has the sum of its slots, as for an mpirun."""
    if "/" in text:
        raise ValueError(f'it takes names, and no file; try --hosts "$(paste -sd, {shlex.quote(text)})"')
    given: dict[str, list[int]] = {}
    for part in host_lists.parts(text):
        ranges, colon, count = part.partition(":")
        for host in host_lists.expand(ranges):
            given.setdefault(host, []).append(_count(count, "a number of ranks") if colon else 0)
        if len(given) > host_lists.MAX_HOSTS:
            raise ValueError(f"a list may have at most {host_lists.MAX_HOSTS} hosts")
    if not given:
        raise ValueError("it names no host; write it like n1,n2 or gpu[001-128]")
    sums = {
        host: sum(count or 1 for count in counts) if len(counts) > 1 else counts[0] for host, counts in given.items()
    }
    return tuple(Slots(host, count, count) for host, count in sums.items())


class Shown(NamedTuple):
    """The launch, for --dry-run and -v."""

    composed: Composed
    given: Given

    def line(self) -> str:
        """As it can be pasted. Under an MPI's launcher, a framework still needs mpilaunch for its variables."""
        survey, made, profile = self.composed
        words, names = list(made.argv), profile["frameworks.env"]
        is_framework = made.kind is ProgramKind.TORCH or survey.program.framework
        if names and is_framework and launchers.get(made.launcher).starts_mpi:
            words = ["mpilaunch", "--set", f"frameworks.env={','.join(names)}", *words]
        if made.variables:
            words = ["env", *map("=".join, made.variables.items()), *words]
        return " ".join(filter(None, (self.given.last(INSIDE), masking.command_line(words))))

    def heading(self) -> list[str]:
        made = self.composed.start
        return [f"launch: {self.line()}", f"kind: {made.kind}, since {made.reason}"]

    def picture(self, facts: Facts) -> list[str]:
        return placement.picture(self._placements(facts))

    def document(self, facts: Facts) -> dict[str, object]:
        made = self.composed.start
        return {
            "line": self.line(),
            "command": masking.masked_words(made.argv),
            "kind": made.kind,
            "ranks": made.layout.ranks,
            "hosts": made.layout.counts,
            "placement": list(map(placement.document, self._placements(facts))),
        }

    def _placements(self, facts: Facts) -> list[Placement]:
        survey, made, profile = self.composed
        return placement.of_launch(made.layout.counts, survey, facts, profile)
