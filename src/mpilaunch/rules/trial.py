"""Judging a trial of MPI's start-up."""

from __future__ import annotations

import signal
from collections.abc import Mapping
from typing import NamedTuple

from mpilaunch import units
from mpilaunch.inspection.library import Library
from mpilaunch.model.facts import Facts, Subject
from mpilaunch.model.finding import Finding, finding
from mpilaunch.rules import pairing, startup
from mpilaunch.system.disks import SHM

# A program that names one of these may put right, before MPI_Init, what the trial ran into.
_SELF_TUNING = ("OMPI_MCA_", "PMIX_MCA_", "HWLOC_", "UCX_", "FI_PROVIDER", "I_MPI_", "MPIR_CVAR_", "mpi4py.rc")
_NO_SHM, _ENOUGH_SHM = 2**20, 2**28


class Trial(NamedTuple):
    status: int | None  # None if it had to be ended
    seconds: float = 0
    asked: int = 1  # the number of ranks
    faithful: bool = True  # false if it ran here while the job will run elsewhere
    sizes: tuple[int, ...] = ()  # the size of the world that each finished rank saw
    library: Library | None = None  # known once a rank has come as far as MPI_Init
    absent: str = ""  # why MPI could not even be loaded
    remarks: tuple[str, ...] = ()
    x_waits: tuple[str, ...] = ()  # connections to ports that hwloc takes for X servers
    waits: tuple[str, ...] = ()
    idle: bool = False
    launcher_only: bool = False  # no rank had been started

    @property
    def stuck(self) -> bool:
        """In MPI itself. An interpreter that is still importing may just be on a slow file system."""
        return self.idle and (bool(self.library) or self.launcher_only)


def judge(facts: Facts, subject: Subject, trial: Trial, environ: Mapping[str, str]) -> Finding | None:
    """None is a pass."""
    if trial.status == 0 and trial.sizes == (trial.asked,) * trial.asked:
        return None
    from mpilaunch.diagnose import logs

    level = startup.severity(facts, subject)
    if trial.library and trial.asked > 1 and facts.command.family == "mpirun":
        if 1 in trial.sizes:
            return startup.launcher_mismatch(facts, subject, trial.library, "in a trial, each rank was rank 0 of 1")
        if trial.status is not None and pairing.works(trial.library, facts.starter(environ), environ) is False:
            return startup.launcher_mismatch(facts, subject, trial.library, "in a trial, MPI_Init failed")
    known = logs.likeliest(trial.remarks) if trial.status else None
    if known and known.rule == "run-as-root":
        return finding("run-as-root", level, "Open MPI's mpirun refuses to run as root")
    # Only the launcher is past the program's influence.
    tunes = any(word in facts.text.partition("\n")[2] + " ".join(subject.target.program.argv) for word in _SELF_TUNING)
    if not trial.faithful or (tunes and (trial.library or not facts.command.launcher)):
        level = "warning"
    if trial.x_waits:
        return finding("hwloc-gl", level, "MPI's start-up hangs on a listener that is no X server", *trial.x_waits)
    if trial.status != 0 and facts.node and not facts.node.has_address:
        return finding("no-network-interface", level, "MPI cannot start while no network interface is up")
    shm = facts.disks[SHM]
    # Hydra may report the TERM that it sent to the other rank instead.
    is_bus_error = trial.status == 128 + signal.SIGBUS or any("Bus error" in line for line in trial.remarks)
    if trial.status and trial.library and not shm.missing and shm.free < (_ENOUGH_SHM if is_bus_error else _NO_SHM):
        message = f"a trial of MPI's start-up dies while {SHM} has only {units.format_size(shm.free)} free"
        return finding("shm-too-small", level, message)
    if known and (trial.faithful or facts.expect):
        return known._replace(severity=level, message="a trial of MPI's start-up failed", evidence=trial.remarks[:8])
    if trial.status is None:
        message = f"a trial of MPI's start-up did not finish in {units.format_duration(trial.seconds)}"
        if trial.stuck or not facts.expect:
            return finding("startup-hang", level if trial.stuck else "warning", message, *trial.waits)
        return startup.unverified(facts, message)
    if trial.library and not trial.absent and (trial.faithful or facts.expect):
        message = f"a minimal program fails with {trial.library.label}"
        return finding("startup-failure", "error" if facts.expect else level, message, *trial.remarks[:24])
    return startup.unverified(facts, trial.absent or " ".join(trial.remarks[:3]) or "the trial did not start")
