"""Checks of how a job is about to start, from facts alone. An error needs proof, and a program that uses MPI."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from mpilaunch.inspection.library import Library
from mpilaunch.inspection.targets import CERTAIN, UNUSED
from mpilaunch.model.facts import Facts, Subject
from mpilaunch.model.finding import Finding, finding
from mpilaunch.rules import pairing
from mpilaunch.text import shell_line


def check(facts: Facts, environ: Mapping[str, str]) -> list[Finding]:
    found = list(_size(facts))
    for subject in facts.subjects if not found else ():
        found += _subject(facts, subject, environ)
    return found


def severity(facts: Facts, subject: Subject) -> str:
    return "error" if subject.target.use == CERTAIN or facts.expect else "warning"


def unverified(facts: Facts, why: str) -> Finding:
    """Never a pass, so it fails --expect N; but the job may run."""
    level = "error" if facts.expect and facts.expect > 1 else "info"
    return finding("unverified", level, "MPI's start-up is unverified", why)


def _size(facts: Facts) -> Iterator[Finding]:
    if facts.expect is None:
        return
    if facts.size is None:
        fix = "give the launcher a number of ranks, as with -n 4 or --nproc-per-node 4"
        yield finding("unverified", "error", "--expect cannot be checked: the number of ranks is unknown", fix=fix)
    elif facts.size != facts.expect:
        expected, actual = (f"{n} ranks" if n > 1 else "a singleton" for n in (facts.expect, facts.size))
        line = shell_line(["mpilaunch", "mpirun", "-n", str(facts.expect), *facts.command.argv])
        fix = f"run: {line}" if facts.position == "singleton" else ""
        yield finding("unexpected-size", "error", f"expected {expected}, but this starts {actual}", fix=fix)


def _subject(facts: Facts, subject: Subject, environ: Mapping[str, str]) -> Iterator[Finding]:
    target, library = subject.target, subject.library
    family = facts.command.family or facts.place.launcher
    if not target.visible:
        yield from [unverified(facts, target.evidence)] * bool(family)
    elif family == "torchrun" or (facts.command.launcher and not facts.command.launcher.mpi):
        # Inside an mpirun, one worker may well be the MPI rank; and Horovod can do without MPI.
        if target.use == CERTAIN and "horovod" not in target.evidence and not facts.place.protocols:
            yield from _without_mpi(facts, subject, family)
    elif not family or (target.use == UNUSED and not facts.expect):
        return
    elif target.binary and not subject.libmpi:
        yield unverified(facts, f"{target.binary} does not link libmpi")
    elif facts.command.family != "mpirun":  # that one is simply tried
        starter = facts.starter(environ)
        works = pairing.works(library, starter, environ) if library else None
        if library and works is False and facts.size != 1:
            yield _mismatch(facts, subject, library, starter)
        elif works is None:
            why = f"{library.label} is not known to work under {family}" if library else "its MPI library is unknown"
            yield unverified(facts, why)


def _without_mpi(facts: Facts, subject: Subject, family: str) -> Iterator[Finding]:
    if facts.size != 1:
        message = f"{family} does not start MPI, so each process would be rank 0 of 1"
        line = shell_line(["mpilaunch", "mpirun", "-n", str(facts.size or 2), *_program(facts, subject)])
        level = "error" if facts.size else "warning"
        yield finding("launcher-mismatch", level, message, subject.target.evidence, fix=f"run: {line}")


def _mismatch(facts: Facts, subject: Subject, library: Library, starter: str) -> Finding:
    if starter in ("openmpi", "hydra"):
        launcher = "Open MPI's mpirun" if starter == "openmpi" else "Hydra"
        return launcher_mismatch(facts, subject, library, f"{launcher} started this process")
    wanted = pairing.plugin(library)
    if facts.position == "rank":
        words = ["srun", f"--mpi={wanted}", "-n", str(facts.size or 2), "mpilaunch", *facts.command.argv]
        fix = f"run: {shell_line(words)}"
    elif wanted in facts.plugins.offered:
        argv, option = list(facts.command.argv), facts.command.option("mpi")
        at = option.at if option else len(argv) - len(facts.command.head.argv) + 1
        argv[at : at + len(option.words if option else ())] = [f"--mpi={wanted}"]
        fix = f"run: {shell_line(['mpilaunch', *argv])}"
    else:
        fix = f"this srun has no {wanted} plugin; in an allocation, {_relaunch(facts, subject, library)}"
    message = f"with srun's '{starter}' plugin, this program's MPI would abort or run as singletons"
    evidence = filter(None, (subject.target.evidence, f"it loads {library.label}, which needs {wanted}"))
    return finding("srun-pmi-mismatch", severity(facts, subject), message, *evidence, fix=fix)


def launcher_mismatch(facts: Facts, subject: Subject, library: Library, *observed: str) -> Finding:
    message = "the launcher and the program's MPI library cannot talk to each other"
    evidence = filter(None, (subject.target.evidence, f"it loads {library.label}", *observed))
    fix = _relaunch(facts, subject, library)
    return finding("launcher-mismatch", severity(facts, subject), message, *evidence, fix=fix)


def _relaunch(facts: Facts, subject: Subject, library: Library) -> str:
    if not library.launcher:
        return f"use the mpirun that came with {library.label}"
    words = ["mpilaunch", library.launcher, "-n", str(facts.size or 2), *_program(facts, subject)]
    return f"run: {shell_line(words)}"


def _program(facts: Facts, subject: Subject) -> list[str]:
    program, launcher = subject.target.program, facts.command.launcher
    if launcher and launcher.python:
        return ["python", *["-m"] * bool(facts.command.option("m", "module")), *program.argv]
    return list(facts.command.argv[program.at : program.end])
