"""Checks of how a job is about to start, from facts alone. An error needs proof, and a program that uses MPI."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from mpilaunch import masking
from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.enums import Hint, MpiUse, Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding, finding
from mpilaunch.model.program import InspectedProgram, Library


def check(facts: Facts, environ: Mapping[str, str]) -> list[Finding]:
    return list(_size(facts)) or [
        finding for program in facts.programs for finding in _program(facts, program, environ)
    ]


def severity(facts: Facts, inspected: InspectedProgram) -> Severity:
    """Of a fault that matters only if the program starts MPI."""
    return Severity.WARNING if may_do_without_mpi(facts, inspected) else Severity.ERROR


def may_do_without_mpi(facts: Facts, inspected: InspectedProgram) -> bool:
    """Then nothing is said before the job, since the watch tells if MPI does start and the ranks run alone.

    --expect speaks of MPI's ranks, unless the program has a framework to join them.
    """
    return inspected.use is not MpiUse.CERTAIN and not (facts.expect and not inspected.framework)


def unverified(facts: Facts, why: str) -> Finding:
    """It is no pass. It fails --expect N, unless the running job can be checked instead."""
    level = Severity.ERROR if facts.expect and facts.expect > 1 and not facts.is_watched else Severity.INFO
    return finding("unverified", level, "MPI's start-up is unverified", why)


def _size(facts: Facts) -> Iterator[Finding]:
    # A script may start a launcher, and a launcher may choose the number itself. The watch will see.
    is_hidden = facts.position is Position.SINGLETON and (not facts.is_visible or Hint.STARTS_LAUNCHER in facts.hints)
    if facts.expect is None or (facts.is_watched and (facts.size is None or is_hidden)):
        return
    if facts.size is None:
        message = "--expect cannot be checked: the number of ranks is unknown"
        fix = "give the launcher a number of ranks, as with -n 4 or --nproc-per-node 4"
        yield finding("unverified", Severity.ERROR, message, facts.command.programs[0].hidden, fix=fix)
    elif facts.size != facts.expect:
        expected, actual = (f"{n} ranks" if n > 1 else "a singleton" for n in (facts.expect, facts.size))
        line = masking.command_line(["mpilaunch", "-n", str(facts.expect), *facts.command.argv])
        fix = f"run: {line}" if facts.position is Position.SINGLETON else ""
        yield finding("unexpected-size", Severity.ERROR, f"expected {expected}, but this starts {actual}", fix=fix)


def _program(facts: Facts, inspected: InspectedProgram, environ: Mapping[str, str]) -> Iterator[Finding]:
    launcher, library = launchers.of(facts), inspected.library
    if facts.position is Position.SINGLETON:
        return
    if not inspected.visible:
        yield unverified(facts, inspected.evidence)
    elif not launcher.starts_mpi:
        yield from _without_mpi(facts, inspected, environ)
    elif inspected.use is MpiUse.UNUSED and not facts.expect:
        return
    elif inspected.binary and not inspected.libmpi:
        yield unverified(facts, f"{inspected.binary} does not link libmpi")
    elif facts.is_rank or not launcher.is_mpirun:  # an mpirun is simply tried
        works = mpi.works(library, launcher.starter(facts, environ), environ) if library else None
        if library and works is False and facts.size != 1:
            found = mismatch(facts, inspected, library, environ)
            yield found._replace(severity=Severity.INFO) if may_do_without_mpi(facts, inspected) else found
        elif library and works is None:
            yield unverified(facts, f"{library.label} is not known to work under {launcher.title}")
        elif not library:
            yield unverified(facts, "its MPI library is unknown")


def _without_mpi(facts: Facts, inspected: InspectedProgram, environ: Mapping[str, str]) -> Iterator[Finding]:
    launcher = launchers.of(facts)
    # Inside an mpirun, one worker may well be the MPI rank.
    if inspected.use is not MpiUse.CERTAIN or inspected.has_other_transport or facts.rank.protocols or facts.size == 1:
        return
    if launcher.may_start_mpirun:
        yield unverified(facts, f"{launcher.title} starts MPI only if its settings have it use an mpirun")
        return
    message = f"{launcher.title} does not start MPI, so each process would be rank 0 of 1"
    level = Severity.ERROR if facts.size else Severity.WARNING
    yield finding("launcher-mismatch", level, message, inspected.evidence, fix=_relaunch(facts, inspected, environ))


def mismatch(
    facts: Facts, inspected: InspectedProgram, library: Library, environ: Mapping[str, str], observed: str = ""
) -> Finding:
    found = launchers.of(facts).mismatch(facts, library, environ, _relaunch(facts, inspected, environ))
    evidence = (inspected.evidence, *found.evidence, observed)
    return finding(found.rule, severity(facts, inspected), found.message, *evidence, fix=found.fix)


def _relaunch(facts: Facts, inspected: InspectedProgram, environ: Mapping[str, str]) -> str:
    """The fix that starts the same program, and leaves the choice of its launcher to mpilaunch."""
    command = facts.command
    selectors = command.head.selectors if command.launcher else ()
    program = launchers.alone(command, inspected.program, environ)
    kind = [] if inspected.use is MpiUse.CERTAIN else ["--as", "mpi"]
    return f"run: {masking.command_line(['mpilaunch', '-n', str(facts.size or 'auto'), *kind, *selectors, *program])}"
