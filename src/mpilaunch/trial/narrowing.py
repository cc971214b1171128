"""Finding which of the user's settings keeps MPI from starting, by trying the launch without some of them.

First a set is sought without which the trial passes. That set is then halved for as long as it still
does. Whatever is named in the end was left out of a trial that passed, so it is never a guess.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.facts import Facts
from mpilaunch.model.program import InspectedProgram, Library, Program, SuspectSetting, Variables
from mpilaunch.model.request import Profile
from mpilaunch.model.trial import Culprits, Trial
from mpilaunch.state.machine import LocalMachine
from mpilaunch.text import plural
from mpilaunch.trial import running, trial_design

_SHORTEST_LIMIT = 2  # seconds; a trial that takes this long, and three times as long as one that passed, hangs
_LEAST_TIME = 0.2  # for which a trial is still worth starting
_PREFIXES = (
    *"UCX_ UCC_ UCM_ HCOLL_ FI_ PSM HFI_ IPATH_ RDMAV_ IBV_ MLX4_ MLX5_ HWLOC_ PMI_ PMI2_ MPI_ MPI4PY_".split(),
    *"LD_ MALLOC_ GLIBC_TUNABLES".split(),
    *(prefix for library in mpi.ALL for prefix in library.variable_prefixes),
    *(prefix for launcher in launchers.ALL for prefix in launcher.variable_prefixes),
)
# These say where things are installed, so a working launch often needs them.
_BASIC_ENDINGS = ("_PATH", "_PREFIX", "_ROOT", "_HOME", "_LIBMPI", "_MPIABI", "DIR")
_CONSENT = tuple(name for library in mpi.ALL for name in library.root_consent)
# Files under HOME of libraries that several MPIs use, and the prefix that makes a variable of a line's name.
_HOME_FILES = {"ucx.conf": "", ".pmix/mca-params.conf": "PMIX_MCA_"}


class _OutOfTime(Exception):
    pass


class Narrowing:
    def __init__(
        self,
        facts: Facts,
        inspected: InspectedProgram,
        profile: Profile,
        *,
        everywhere: bool = False,
        tell: Callable[[str], None] = lambda step: None,
    ) -> None:
        self._facts, self._inspected, self._profile = facts, inspected, profile
        self._everywhere, self._tell = everywhere, tell
        self._suspects: list[SuspectSetting] = []
        self._results: dict[frozenset[SuspectSetting], Trial] = {}
        self._best: list[SuspectSetting] = []
        self._until = self._limit = 0.0

    def culprits(self, failed: Trial, seconds: float) -> Culprits | None:
        """The smallest set that was found in that time, if MPI starts without any."""
        self._suspects = gather_suspects(self._facts, self._inspected, failed.library or self._inspected.library)
        self._until, self._limit = time.monotonic() + seconds, min(seconds / 3, self._profile["verify.timeout"])
        try:
            for candidate in self._candidates(failed):
                if self._passes(candidate):
                    self._needed(candidate, [])
                    return Culprits(tuple(self._best), is_smallest=True)
        except _OutOfTime:
            pass
        return Culprits(tuple(self._best), is_smallest=len(self._best) == 1) if self._best else None

    def _candidates(self, failed: Trial) -> Iterator[list[SuspectSetting]]:
        """Sets without which MPI may start. Some settings are needed, so leaving out all may fail too."""
        tuning = [suspect for suspect in self._suspects if not suspect.is_basic]
        yield tuning
        yield self._suspects
        attempts = [self._results.get(frozenset(left_out)) for left_out in (tuning, self._suspects)]
        if all(_is_same_failure(trial, failed) for trial in attempts if trial):
            return  # the settings make no difference
        for suspect in self._suspects:
            if suspect.is_basic:
                yield [suspect]
        size = len(tuning)
        while size > 1:
            size = (size + 1) // 2
            yield from (tuning[start : start + size] for start in range(0, len(tuning), size))

    def _needed(self, candidates: Sequence[SuspectSetting], others: Sequence[SuspectSetting]) -> list[SuspectSetting]:
        """Those of the candidates that have to go. MPI starts without the candidates and the others."""
        if len(candidates) == 1:
            return list(candidates)
        first, second = candidates[: len(candidates) // 2], candidates[len(candidates) // 2 :]
        for half in (first, second):
            if self._passes([*others, *half]):
                return self._needed(half, others)
        of_first = self._needed(first, [*others, *second])
        return of_first + self._needed(second, [*others, *of_first])

    def _passes(self, removed: Sequence[SuspectSetting]) -> bool:
        key = frozenset(removed)
        if not key:
            return False
        if key not in self._results:
            self._results[key] = self._try(key)
        result = self._results[key]
        if result.passed:
            self._limit = max(_SHORTEST_LIMIT, 3 * result.seconds)
            if not self._best or len(key) < len(self._best):
                self._best = [suspect for suspect in self._suspects if suspect in key]
        return result.passed

    def _try(self, removed: frozenset[SuspectSetting]) -> Trial:
        left = self._until - time.monotonic()
        if left < _LEAST_TIME:
            raise _OutOfTime
        self._tell(f"trial {len(self._results) + 1}, without {plural(len(removed), 'setting')}")
        facts, inspected = without_suspects(self._facts, self._inspected, self._suspects, removed)
        designed = trial_design.design(facts, inspected, everywhere=self._everywhere)
        if not designed:
            return Trial(status=1)
        limited = self._profile.changed({"verify.timeout": min(self._limit, left)}, "narrowing")
        # Only the messages of the first two are compared, so only those must be whole.
        tries = running.TRIES if len(self._results) < 2 and not self._best else 1
        result = running.run(facts, designed, limited, tries=tries)[0]
        if result.status is None and left < self._limit:
            raise _OutOfTime
        return result


def _is_same_failure(one: Trial, other: Trial) -> bool:
    """Apart from pids, addresses and the order of the ranks' lines."""

    def words(trial: Trial) -> set[str]:
        return set(re.findall(r"\b[A-Za-z_]{4,}\b", " ".join([trial.absent, *trial.remarks])))

    if one.status is None or other.status is None:
        return one.status == other.status
    return one.status == other.status and len(words(one) ^ words(other)) <= len(words(other)) / 10


def gather_suspects(facts: Facts, inspected: InspectedProgram, library: Library | None) -> list[SuspectSetting]:
    command = facts.command
    variables = {**facts.environ, **dict(command.head.variables), **dict(inspected.program.variables)}
    found = [
        SuspectSetting(name, value, is_basic=name.endswith(_BASIC_ENDINGS))
        for name, value in variables.items()
        if name.startswith(_PREFIXES) and name not in _CONSENT and name not in facts.inherited
    ]
    for option in command.options:
        if option.name in launchers.of(facts).setting_options.split() and option.values:
            found.append(SuspectSetting(option.values[0].partition("=")[0], "", option=option))
    # Files are left out by way of another HOME, in which `uv run` and its like would not find their environment.
    if not (command.head.selectors or inspected.program.selectors):
        found += _in_home_files(LocalMachine(variables))
        found += mpi.get(library.vendor if library else "").settings_in_files(facts, library)
    return found


def _in_home_files(machine: LocalMachine) -> Iterator[SuspectSetting]:
    for name, prefix in _HOME_FILES.items():
        path = f"{machine.home}/{name}"
        for line in machine.text(path).splitlines():
            key, equals, value = (part.strip() for part in line.partition("#")[0].partition("="))
            if equals and key.isidentifier():
                yield SuspectSetting(key, value, file=path, variable=prefix + key)


def without_suspects(
    facts: Facts, inspected: InspectedProgram, everything: Sequence[SuspectSetting], removed: Collection[SuspectSetting]
) -> tuple[Facts, InspectedProgram]:
    """The facts as they would be if the user had not made these settings."""
    names = {suspect.name for suspect in removed if not suspect.option and not suspect.file}
    options = {suspect.option for suspect in removed}

    def kept(variables: Variables) -> Variables:
        return tuple(pair for pair in variables if pair[0] not in names)

    def stripped(program: Program) -> Program:
        return program._replace(variables=kept(program.variables))

    environ = {name: value for name, value in facts.environ.items() if name not in names}
    if any(suspect.file for suspect in removed):
        environ = _without_files(
            environ, [suspect for suspect in everything if suspect.file and suspect not in removed]
        )
    command = facts.command._replace(
        head=stripped(facts.command.head),
        options=tuple(option for option in facts.command.options if option not in options),
    )
    # A plan repeats some of the user's parameters, to merge its own with them.
    gone = {suspect.name for suspect in removed}
    parameters = {
        name: parameter for name, parameter in facts.parameters.items() if gone.isdisjoint((name, parameter.source))
    }
    changed = facts._replace(environ=environ, command=command, parameters=parameters)
    return changed, inspected._replace(program=stripped(inspected.program))


def _without_files(environ: dict[str, str], kept_lines: Sequence[SuspectSetting]) -> dict[str, str]:
    """No file is read, and the lines that stay become variables. The user's files are never changed."""
    lines = {suspect.variable: suspect.value for suspect in kept_lines}
    packages = {"PYTHONUSERBASE": f"{LocalMachine(environ).home}/.local"}
    switches = {name: value for library in mpi.ALL for name, value in library.no_files_variables.items()}
    return {**lines, **packages, **environ, **switches, "HOME": "/"}
