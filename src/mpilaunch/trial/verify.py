"""Checking MPI's start-up before the job, and remembering a pass."""

from __future__ import annotations

from mpilaunch.checks import startup
from mpilaunch.facts import judge, library
from mpilaunch.facts.judge import Judged
from mpilaunch.integrations import launchers, mpi
from mpilaunch.model.enums import MpiUse, Position, Severity
from mpilaunch.model.facts import Facts
from mpilaunch.model.finding import Finding
from mpilaunch.model.program import InspectedProgram
from mpilaunch.model.request import Request
from mpilaunch.state.cache import Cache
from mpilaunch.state.machine import LocalMachine
from mpilaunch.system import linux, sockets
from mpilaunch.trial import trial_design

_TUNING_PREFIXES = (
    *("HWLOC_", "UCX_", "FI_", "PSM", "MPI4PY_", "MPI_"),
    *(prefix for library in mpi.ALL for prefix in library.variable_prefixes),
    *(prefix for launcher in launchers.ALL for prefix in launcher.variable_prefixes),
)


def verify(request: Request, judged: Judged) -> Judged:
    facts, plan, _ = judged
    everywhere, cache = request.profile["verify.mode"] == "always", Cache(plan.state_dir)
    found: list[Finding] = []
    for inspected in facts.programs:
        if not _is_wanted(facts, inspected, request):
            continue
        designed = trial_design.design(facts, inspected, everywhere=everywhere)
        if not designed:
            continue
        key = _key(judged, inspected, designed.argv)
        if not everywhere and cache.get(key):
            continue
        from mpilaunch.trial import control  # most launches find a pass in the cache, and do not pay for this import

        # The trial is still made, since mpilaunch's own changes must not be what keeps MPI from starting.
        is_aside = startup.may_do_without_mpi(facts, inspected) and not everywhere
        verdict = control.try_out(judged, inspected, designed, request.profile, seeks_cause=not is_aside)
        if not verdict.fault:
            _remember_pass(judged, inspected, designed.argv, verdict.output, cache, key)
        elif verdict.is_ours:
            # That is a new fact, so the plan is made once more.
            again = judge.from_facts(request, facts._replace(changes_break_mpi=True))
            return again.adding(request, [verdict.fault])
        elif not verdict.was_chance:
            found.append(verdict.fault._replace(severity=Severity.INFO) if is_aside else verdict.fault)
    return judged.adding(request, found)


def _is_wanted(facts: Facts, inspected: InspectedProgram, request: Request) -> bool:
    """Never inside a rank, where MPI_Init can be called only once; nor where it could hang beyond killing."""
    if not inspected.can_be_tried or facts.is_rank or facts.stalled:
        return False
    if request.profile["verify.mode"] == "always" or (facts.expect or 0) > 1:
        return True
    return inspected.use is MpiUse.CERTAIN or (inspected.use is MpiUse.POSSIBLE and facts.position is Position.LAUNCHER)


def _key(judged: Judged, inspected: InspectedProgram, argv: list[str]) -> list[object]:
    """A pass holds only while all of this, and the files that it loaded, stay the same."""
    facts, environ = judged.facts, judged.plan.environ
    own = {
        change.name: change.previous
        for change in judged.plan.changes
        if change.name.endswith(trial_design.ONE_JOB_ONLY)
    }
    tuning = sorted(
        (name, own.get(name, value.replace(facts.job, "")))
        for name, value in environ.items()
        if name.startswith(_TUNING_PREFIXES)
    )
    listeners = []
    if "-gl" not in environ.get("HWLOC_COMPONENTS", "").split(","):
        listeners = [
            socket for socket in sockets.table() if socket.port in sockets.X_PORTS and socket.state == sockets.LISTEN
        ]
    machine = [facts.host.boot, facts.host.name, linux.read_link("/proc/self/ns/net"), listeners]
    project = bool(library.selectors(facts.command, inspected))
    return ["pass", library.lookup_key(argv, environ, project=project), tuning, machine]


def _remember_pass(
    judged: Judged, inspected: InspectedProgram, argv: list[str], output: str, cache: Cache, key: object
) -> None:
    facts, environ = judged.facts, judged.plan.environ
    # srun cuts long lines and may interleave the pieces. Without this line, the pass cannot be kept.
    loaded = next((report for report in library.reports(output) if report["stage"] == "loaded"), None)
    if not loaded:
        return
    files = library.dependencies(loaded, environ, project=bool(library.selectors(facts.command, inspected)))
    files += library.programs_among(argv, environ)
    for vendor in mpi.ALL:
        files += vendor.parameter_files(facts.command, facts.libraries, LocalMachine(environ))
    cache.put(key, True, files)
